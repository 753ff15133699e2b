"""Asking a person before a recovery, by callback and by each framework's own pause."""

from datetime import UTC, datetime

import pytest

import trueact
from tests.integrations.contract import Use
from tests.integrations.test_conformance import AGENTS
from trueact import Refused, Retry, verified
from trueact.recovery import Dated, Fallback

SALES = [Use("sales", {"region": "north"})]
PAUSING = ["langgraph", "adk", "pydantic_ai"]


class Warehouse:
    """Its regional reads are down. `widened` is its own record of the wider ones."""

    def __init__(self):
        self.widened = []

    def options(self, **more):
        def all_regions(region):
            self.widened.append(region)
            return Dated("all: 9", datetime.now(UTC))

        fallback = Fallback(max_age=600, to=all_regions, changes="scope", **more)
        return {"kind": "read", "retry": Retry(attempts=1), "fallback": fallback}


def down():
    def sales(region: str, token: str = "") -> str:
        """Sales in a region."""
        raise TimeoutError

    return sales


@pytest.fixture
def warehouse():
    return Warehouse()


async def yes_later(question):
    return True


@pytest.mark.parametrize("where", ["fallback", "instrument"])
@pytest.mark.parametrize(
    ("approve", "refusal"),
    [
        (lambda question: True, None),
        (yes_later, None),
        (lambda question: False, "not approved"),
        (lambda question: "no", "not approved"),
        (lambda question: None, "not approved"),
        (lambda question: 1 / 0, "asking failed with ZeroDivisionError"),
        (None, "nobody to ask"),
    ],
)
def test_a_callback(flavour, warehouse, where, approve, refusal):
    if where == "instrument":
        trueact.instrument(approve=approve)
    options = warehouse.options(approve=approve if where == "fallback" else None)
    sales = flavour.verified(**options)(down())
    if refusal is None:
        assert sales("north").value == "all: 9"
    else:
        with pytest.raises(Refused, match=refusal):
            sales("north")
    assert warehouse.widened == ([] if refusal else ["north"])


def test_the_question_says_what_changes_and_keeps_secrets(warehouse):
    asked = []
    with pytest.raises(Refused):
        verified(**warehouse.options(approve=asked.append))(down())("north", "s3cret-token")
    (question,) = asked
    assert all(words in question for words in ("sales", "north", "all_regions", "data is read"))
    assert "s3cret" not in question


def answer(framework, agent, is_yes):
    """Resume, as the application would."""
    if framework == "adk":
        return agent.approve(["Done."], confirmed=is_yes)
    if framework == "pydantic_ai":
        from pydantic_ai import DeferredToolResults

        approvals = {call.tool_call_id: is_yes for call in agent.output.approvals}
        return agent._run(["Done."], deferred_tool_results=DeferredToolResults(approvals=approvals))
    from langgraph.types import Command

    (pause,) = agent.graph.get_state(agent.config).interrupts
    if "yes" not in pause.value:
        return agent.approve(["Done."])
    return agent._run(Command(resume=pause.value["yes"] if is_yes else "no"), ["Done."])


def start(framework, tool, mode="async", **how):
    trueact.instrument(disclose=True)
    agent = AGENTS[framework]([tool], mode=mode, **how)
    assert agent.ask("Report.", [SALES, "Too early."]).answer is None
    return agent


@pytest.mark.parametrize(
    ("framework", "mode", "is_yes"),
    [(name, mode, True) for name in PAUSING for mode in AGENTS[name].modes]
    + [(name, "async", False) for name in PAUSING],
)
def test_the_framework_pauses_and_resumes(warehouse, framework, mode, is_yes):
    agent = start(framework, verified(**warehouse.options())(down()), mode)
    assert warehouse.widened == []
    ended = answer(framework, agent, is_yes)
    assert warehouse.widened == ["north"] * is_yes
    assert ended.answer.startswith("Done.")
    assert ("gave data from all_regions" in ended.answer) == is_yes


@pytest.mark.parametrize("framework", PAUSING)
def test_approving_the_tool_does_not_approve_its_recovery(warehouse, framework):
    agent = start(framework, verified(**warehouse.options())(down()), gated=["sales"])
    asks_again(framework, agent, warehouse, "north")


@pytest.mark.parametrize("framework", PAUSING)
def test_a_yes_covers_only_the_recovery_that_was_asked_about(warehouse, framework):
    read, regions = verified(**warehouse.options())(down()), ["north", "south", "south"]

    def sales(region: str) -> str:
        """Sales, in a region that changes while a person thinks."""
        return str(read(regions.pop(0)))

    agent = start(framework, sales)
    asks_again(framework, agent, warehouse, "south")


def asks_again(framework, agent, warehouse, region):
    resumed = answer(framework, agent, True)
    assert warehouse.widened == []
    if framework == "adk":  # It asks only once for each call.
        assert "nobody to ask" in resumed.results[-1].text
    else:
        assert resumed.answer is None
        assert answer(framework, agent, True).answer
        assert warehouse.widened == [region]


@pytest.mark.parametrize("framework", ["adk", "pydantic_ai"])
def test_approving_a_recovery_does_not_approve_the_tool(warehouse, framework):
    from google.adk.tools import ToolContext
    from pydantic_ai import ApprovalRequired, RunContext

    read, published = verified(**warehouse.options())(down()), []

    def on_adk(region: str, tool_context: ToolContext) -> str:
        read(region)
        if tool_context.tool_confirmation is None:
            tool_context.actions.skip_summarization = True
            return tool_context.request_confirmation(hint="Publish?")
        return published.append(region) or "Published."

    def on_pydantic_ai(ctx: RunContext, region: str) -> str:
        read(region)
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return published.append(region) or "Published."

    tool = on_adk if framework == "adk" else on_pydantic_ai
    tool.__name__ = "sales"
    agent = start(framework, tool)
    assert answer(framework, agent, True).answer is None
    assert published == []
    if framework != "adk":
        assert any(answer(framework, agent, True).answer for _ in range(2))
        assert published == ["north"]


@pytest.mark.parametrize("approve", [None, lambda question: True])
@pytest.mark.parametrize("framework", ["langgraph", "pydantic_ai"])
def test_an_agent_that_cannot_pause_uses_the_callback(warehouse, framework, approve):
    trueact.instrument(approve=approve)
    sales = verified(**warehouse.options())(down())
    if framework == "langgraph":
        from langchain.agents import create_agent

        from tests.integrations.langgraph.scripted import ScriptedModel

        model = ScriptedModel(script=[SALES, "Done."], shown=[])
        create_agent(model, [sales]).invoke({"messages": [("user", "Report.")]})
        (result,) = model.shown
    else:
        from pydantic_ai import Agent

        from tests.integrations.pydantic_ai.adapter import Script

        script = Script(SALES, "Done.")
        Agent(script.model, tools=[sales]).run_sync("Report.")
        (result,) = script.results
    assert ("all: 9" if approve else "nobody to ask") in result.text
    assert warehouse.widened == ["north"] * bool(approve)
