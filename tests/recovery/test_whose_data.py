"""A recovery gives nobody data that the framework, a spec or their own login would keep back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool

import trueact
from tests.integrations.contract import Use
from tests.integrations.langgraph.adapter import RealAgent
from tests.support.bank import ServiceError
from tests.support.recordings import save_rules
from trueact import Policy, Retry, verified
from trueact._agents.dispatch import dispatch
from trueact._engine.requests import Request
from trueact.recovery import Dated, Fallback, _last_good

READ = Policy(kind="read", retry=Retry(attempts=1))
CACHED = Policy(kind="read", retry=Retry(attempts=1), fallback=Fallback(max_age=600))
opened = []


@pytest.fixture(autouse=True)
def afresh():
    opened.clear()
    _last_good.last_good.clear()


@verified(READ)
def summary(patient: str) -> str:
    """Read a summary."""
    raise ServiceError(503)


@verified(READ)
def full_record(patient: str) -> str:
    """Read everything."""
    opened.append(patient)
    return "everything"


@pytest.mark.parametrize("guard", ["approval", "spec", "not_its_tool", None])
def test_a_switch_goes_through_the_framework(tmp_path, guard):
    switch = {"id": "s", "when": {}, "action": "switch_tool", "tool": "full_record"}
    consent = {"id": "c", "kind": "transition", "text": "Ask.", "tool": "full_*", "requires": "ask"}
    trueact.instrument(
        rules=save_rules(tmp_path / "rules.toml", switch),
        spec=save_rules(tmp_path / "spec.toml", consent) if guard == "spec" else None,
    )
    tools = [summary] if guard == "not_its_tool" else [summary, full_record]
    agent = RealAgent(tools, mode="sync", gated=["full_record"] * (guard == "approval"))
    script = [[Use(name, {"patient": "ada"})] for name in ("summary", "full_record")]
    told = agent.ask("Look.", [*script, "Done."]).results
    assert opened == ["ada"] * (guard is None)
    assert "Use full_record instead" in told[0].text


def once(answers):
    if not answers:
        raise ServiceError(503)
    return answers.pop()


def stands_in(read):
    try:
        return isinstance(read(), Dated)
    except ServiceError:
        return False


def test_a_tenants_conversations_share_nothing():
    """The tool may know its user from a web framework's globals."""
    answers = ["ada's mail"]
    inbox = verified(CACHED)(lambda: once(answers))
    with trueact.run(tenant="t", conversation="ada"):
        inbox()
    for conversation in ("bob", "ada"):
        with trueact.run(tenant="t", conversation=conversation):
            assert stands_in(inbox) == (conversation == "ada")


@pytest.mark.parametrize("name", ["user_id", "access_token"])
@pytest.mark.parametrize("by", ["decorator", "policy", "rule"])
def test_users_of_one_conversation_share_nothing(tmp_path, run, by, name):
    answers = ["ada's mail"]

    def inbox(config: RunnableConfig) -> str:
        """Read the mail."""
        return once(answers)

    cache = {"id": "c", "when": {}, "action": "use_cached", "max_age": 600}
    rules = save_rules(tmp_path / "rules.toml", cache) if by == "rule" else None
    trueact.instrument(rules=rules, policies={"inbox": READ if rules else CACHED})
    hooked = tool(verified(CACHED)(inbox) if by == "decorator" else inbox)

    def told(user):
        request = {"type": "tool_call", "name": "inbox", "args": {}, "id": f"{len(run.calls)}"}
        given = {"configurable": {name: user, "request_id": request["id"]}}
        try:
            return hooked.invoke(request, given).text
        except ServiceError:
            return ""

    assert ["ada's mail" in told(user) for user in ("ada", "bob", "ada")] == [True, False, True]


@pytest.mark.parametrize("part", ["user", "login"])
def test_nor_do_a_servers_logins(run, part):
    trueact.instrument(policies={"inbox": CACHED})
    answers = ["ada's mail"]

    def read_as(who):
        return lambda: dispatch(Request("inbox", {}, **{part: who}), lambda _: once(answers)).dated

    read_as("ada")()
    assert [stands_in(read_as(who)) for who in ("bob", "ada")] == [False, True]


def test_a_plain_thread_may_serve_anyone():
    answers, found = ["ada's mail"], []
    inbox = verified(CACHED)(lambda: once(answers))
    verified(name="any_write")(lambda: None)  # Only then do runs follow into threads.
    with trueact.run(), ThreadPoolExecutor(1) as pool:
        inbox()
        thread = threading.Thread(target=lambda: found.append(stands_in(inbox)))
        thread.start()
        thread.join()
        assert [*found, pool.submit(stands_in, inbox).result()] == [False, True]


def test_a_fault_that_keeps_the_body_from_running_still_falls_back(run):
    inbox = verified(CACHED)(lambda: "mail")
    inbox()
    with trueact.chaos.inject("lost_request"):
        assert stands_in(inbox)


def test_a_rule_sees_the_context_of_a_decorated_adk_tool(tmp_path):
    from google.adk.tools import ToolContext

    from tests.integrations.adk.adapter import RealAgent

    answers = ["ada's mail"]

    @verified(READ)
    def inbox(tool_context: ToolContext) -> str:
        """Read the mail."""
        return once(answers)

    def sign_in(user: str, tool_context: ToolContext) -> str:
        """Sign in."""
        tool_context.state["user_id"] = user
        return "Hello."

    cache = {"id": "c", "when": {}, "action": "use_cached", "max_age": 600}
    trueact.instrument(rules=save_rules(tmp_path / "rules.toml", cache))
    script = [
        [use]
        for user in ("ada", "bob", "ada")
        for use in (Use("sign_in", {"user": user}), Use("inbox", {}))
    ]
    told = RealAgent([inbox, sign_in], mode="async").ask("Go.", [*script, "Done."]).results
    assert ["ada's mail" in each.text for each in told[1::2]] == [True, False, True]
