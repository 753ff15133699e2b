"""AutoGen's own traps, on a scripted model. The conformance suite has the rest."""

import asyncio
import contextlib
import json
import threading
from types import SimpleNamespace

import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent, UserProxyAgent
from autogen_agentchat.base import Response
from autogen_agentchat.conditions import TextMentionTermination
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat, Swarm
from autogen_agentchat.tools import AgentTool
from autogen_core import CancellationToken, SingleThreadedAgentRuntime
from autogen_core.tools import (
    BaseStreamTool,
    FunctionTool,
    StaticWorkbench,
    TextResultContent,
    ToolOverride,
    ToolResult,
    Workbench,
)
from pydantic import BaseModel

import trueact
from tests.integrations.autogen.model import ScriptedModel
from tests.integrations.contract import Use
from tests.integrations.examples import run_example
from tests.integrations.restart import restart
from tests.support.bank import Bank
from tests.support.flavours import eventually
from tests.support.model_server import ModelServer, Reply, ToolCall
from tests.support.wording import REPEAT
from trueact import ConfigError, Policy, Retry
from trueact_autogen import TrueactWorkbench

pytest_plugins = ["tests.support.telemetry"]

CHARGE = [Use("charge", {"order": "a"})]
DOUBT = "may or may not"


class Form:
    """Builds agents with `instrument`, with the native workbench, or with no hooks."""

    def __init__(self, name):
        self.name, self.workbench = name, None

    def agent(self, tools, *script, name="clerk", options=None, **settings):
        if self.name == "instrument":
            trueact.instrument(**options or {})
        if self.name == "native":
            tools = self.workbench = TrueactWorkbench(tools, **options or {})
        given = {"workbench" if isinstance(tools, Workbench) else "tools": tools}
        self.model = ScriptedModel(*script)
        return AssistantAgent(name, self.model, max_tool_iterations=9, **given, **settings)

    def watch(self, runner):
        return self.workbench.watch(runner) if self.workbench else runner


@pytest.fixture(params=["instrument", "native"])
def form(request):
    return Form(request.param)


@pytest.fixture(params=["instrument", "native", "bare"])
def any_form(request):
    return Form(request.param)


def wait(awaitable):
    return asyncio.run(asyncio.wait_for(awaitable, 60))


def charging(bank, **options):
    @trueact.verified(**options)
    def charge(order: str) -> str:
        return bank.charge(order)

    return charge


def runs(telemetry, attribute="trueact.run.id"):
    spans = [
        each for each in telemetry.spans("invoke_agent") if "trueact.run.id" in each.attributes
    ]
    return [each.attributes.get(attribute) for each in spans]


# Teams


@pytest.mark.parametrize("runtime", ["embedded", "started"])
def test_a_team_is_one_run_for_each_message(any_form, runtime):
    bank = Bank()

    async def main():
        outside = SingleThreadedAgentRuntime() if runtime == "started" else None
        if outside:
            outside.start()
        script = [CHARGE, "Done."] * 2
        members = [any_form.agent([charging(bank)], *script, name=name) for name in "ab"]
        team = any_form.watch(RoundRobinGroupChat(members, max_turns=2, runtime=outside))
        counts = []
        for _ in range(2):
            await team.run(task="Pay.")
            counts.append(len(bank.charges))
        if outside:
            await outside.stop_when_idle()
        return counts

    assert wait(main()) == ([2, 4] if any_form.name == "bare" else [1, 2])


def test_two_teams_on_one_runtime_keep_their_users_runs_apart(form, telemetry):
    bank, runtime = Bank(), SingleThreadedAgentRuntime()

    async def serve(user):
        inner = RoundRobinGroupChat(
            [form.agent([charge], CHARGE, CHARGE, "Done.")], max_turns=1, runtime=runtime
        )
        team = form.watch(RoundRobinGroupChat([inner], max_turns=1, runtime=runtime))
        with trueact.run(user) as run:
            await team.run(task="Pay.")
        return [call.replayed for call in run.calls]

    async def main():
        runtime.start()
        replays = await asyncio.gather(serve("ada"), serve("bob"))
        await runtime.stop_when_idle()
        return replays

    charge = charging(bank)
    assert wait(main()) == [[False, True]] * 2
    assert len(bank.charges) == 2
    assert sorted(runs(telemetry)) == ["ada", "bob"]


def test_a_handoff_is_untouched_and_only_the_last_speaker_discloses(form):
    handoff = [Use("transfer_to_closer", {})]
    options = {"disclose": True, "policies": {"*": Policy()}}
    closer = form.agent([], "All done.", name="closer", options=options)
    clerk = form.agent([charging(Bank())], CHARGE, handoff, handoffs=["closer"], options=options)
    team = form.watch(Swarm([clerk, closer], max_turns=2))

    async def main():
        return [event async for event in team.run_stream(task="Pay.")]

    with trueact.chaos.inject("lost_reply") as chaos:
        *events, result = wait(main())
    assert chaos.fired == ["lost_reply"]
    assert events == result.messages
    handed, answer = events[-2:]
    assert (handed.target, DOUBT in handed.content) == ("closer", False)
    assert answer.content.startswith(f"All done.\n\ncharge {DOUBT}")


def test_a_run_with_no_task_goes_on_with_the_last_one(form):
    bank = Bank()
    agent = form.agent([charging(bank)], *[CHARGE, "Done."] * 2)
    team = form.watch(RoundRobinGroupChat([agent], max_turns=1))

    async def main():
        await team.run(task="Pay.")
        await team.run()

    wait(main())
    assert (len(bank.charges), "receipt-1" in form.model.results[1].text) == (1, True)


def test_what_a_user_proxy_says_comes_between_two_calls(form):
    bank = Bank()
    user = UserProxyAgent("user", input_func=lambda _: "Once more.")
    agent = form.agent([charging(bank)], CHARGE, "Paid.", CHARGE, CHARGE, "Done.")
    wait(form.watch(RoundRobinGroupChat([agent, user], max_turns=3)).run(task="Pay."))
    assert (len(bank.charges), "was done earlier" in form.model.results[1].text) == (2, True)


@pytest.mark.parametrize("way", ["member", "agent_tool"])
def test_another_agents_identical_call_is_repeated_and_may_be_confirmed(form, way):
    bank = Bank()
    tools = [charging(bank)]
    second, model = form.agent(tools, CHARGE, CHARGE, "Done.", name="second"), form.model
    if way == "member":
        runner = RoundRobinGroupChat([form.agent(tools, CHARGE, "Done."), second], max_turns=2)
    else:
        tools.append(AgentTool(form.watch(second)))
        runner = form.agent(tools, CHARGE, [Use("second", {"task": "Pay."})], "Done.")
    wait(form.watch(runner).run(task="Pay."))
    assert (len(bank.charges), "by another agent" in model.results[0].text) == (2, True)


def test_a_workbench_for_mcp_is_known_by_its_servers_address(form):
    sent = []

    class Remote(Workbench):  # `McpWorkbench` needs mcp 1.
        start = stop = reset = save_state = load_state = None

        def __init__(self, url):
            self.server_params = SimpleNamespace(url=url, headers=None)

        async def list_tools(self):
            return [{"name": "charge", "parameters": {}}]

        async def call_tool(self, name, **_):
            sent.append(self.server_params.url.rpartition("/")[2])
            return ToolResult(name=name, result=[TextResultContent(content="paid")])

    for stage in ("staging", "production", "staging"):
        options = {"policies": {"charge": Policy(key="order")}}
        agent = form.agent(Remote(f"http://127.0.0.1/{stage}"), CHARGE, "Done.", options=options)
        wait(form.watch(agent).run(task="Pay."))
    assert sent == ["staging", "production"]


def test_a_streaming_tool_with_a_typed_result_is_told_repeated_in_words(form):
    class Switching(BaseModel):
        on: bool

    class Switch(BaseStreamTool):
        async def run(self, args, cancellation_token):
            raise NotImplementedError

        async def run_stream(self, args, cancellation_token):
            light.append(args.on)
            yield args

    light, script = [], [[Use("switch", {"on": on})] for on in (True, False, True)]
    tools = [Switch(Switching, Switching, "switch", "Switch the light.")]
    agent = form.agent(tools, *script, "Done.", options={"policies": {"switch": Policy()}})
    wait(form.watch(agent).run(task="Blink."))
    told = form.model.results[-1]
    assert (light, "was done earlier" in told.text, told.is_error) == ([True, False], True, False)


def test_a_run_with_no_task_is_new_where_a_user_proxy_speaks(form):
    bank = Bank()
    user = UserProxyAgent("user", input_func=lambda _: "Pay.")
    agent = form.agent([charging(bank)], *[CHARGE, "Done."] * 2)
    team = form.watch(
        RoundRobinGroupChat([user, agent], termination_condition=TextMentionTermination("Done"))
    )

    async def main():
        await team.run()
        await team.run()

    wait(main())
    assert len(bank.charges) == 2


# Conversations


@pytest.mark.parametrize("as_team", [False, True])
@pytest.mark.parametrize("between", ["nothing", "reset", "load_state"])
def test_a_conversation_lasts_until_the_history_is_replaced(form, as_team, between):
    bank = Bank()
    charge = charging(bank, key=trueact.Key("order", scope="conversation"))
    runner = form.agent([charge], *[CHARGE, "Done."] * 2)
    runner = form.watch(RoundRobinGroupChat([runner], max_turns=1) if as_team else runner)

    async def main():
        fresh = await runner.save_state()
        await runner.run(task="Pay.")
        if between == "reset":
            await (runner.reset() if as_team else runner.on_reset(CancellationToken()))
        elif between == "load_state":
            await runner.load_state(fresh)
        await runner.run(task="Pay again.")

    wait(main())
    assert len(bank.charges) == (1 if between == "nothing" else 2)


def test_doubt_carries_into_the_next_message(form):
    bank = Bank("lost_reply")
    agent = form.watch(form.agent([charging(bank)], *[CHARGE, "Done."] * 2))
    for message in ("Pay.", "Try again."):
        wait(agent.run(task=message))
    assert len(bank.charges) == 1


@pytest.mark.parametrize(("second", "charges"), [("Pay.", 1), ("Pay once more.", 2)])
def test_the_same_message_after_an_exception_is_a_retry(form, second, charges):
    bank = Bank()
    script = CHARGE, RuntimeError("HTTP 500"), CHARGE, "Done."
    agent = form.watch(form.agent([charging(bank)], *script))
    with pytest.raises(RuntimeError, match="HTTP 500"):
        wait(agent.run(task="Pay."))
    wait(agent.run(task=second))
    assert len(bank.charges) == charges


# Ways to run an agent


def test_on_messages_ends_its_run_before_it_returns(form, telemetry):
    tools = [charging(Bank("lost_reply"))]
    agent = form.watch(form.agent(tools, CHARGE, "Done.", options={"disclose": True}))

    async def main():
        message = TextMessage(content="Pay.", source="user")
        response = await agent.on_messages([message], CancellationToken())
        return response.chat_message.content.count(DOUBT), runs(telemetry, "trueact.outcome")

    assert wait(main()) == (1, ["reported"])


def test_a_stream_closed_early_from_another_task_is_aborted_quietly(form, telemetry, caplog):
    agent = form.watch(form.agent([charging(Bank())], CHARGE, "Done."))

    async def main():
        events = agent.run_stream(task="Pay.")
        await anext(events), await anext(events)
        await asyncio.create_task(events.aclose())

    wait(main())
    assert runs(telemetry, "trueact.outcome") == ["aborted"]
    assert "Failed to detach context" not in caplog.text


def test_a_teams_saved_state_has_the_notice_wherever_it_has_the_answer(form):
    listener = form.agent([], name="listener")
    clerk = form.agent([charging(Bank("lost_reply"))], CHARGE, "Done.")
    team = form.watch(RoundRobinGroupChat([clerk, listener], max_turns=1))

    async def main():
        await team.run(task="Pay.")
        return json.dumps(await team.save_state(), default=str)

    saved = wait(main())
    # The speaker's history, the team's thread, and what the other member has yet to read.
    assert saved.count("Done.") == saved.count(f"Done.\\n\\ncharge {DOUBT}") == 3


def test_a_summary_of_tools_is_followed_in_the_history_by_its_notice():
    trueact.instrument()
    agent = AssistantAgent("clerk", ScriptedModel(CHARGE), tools=[charging(Bank("lost_reply"))])
    answer = wait(agent.run(task="Pay.")).messages[-1].content
    stored = wait(agent.model_context.get_messages())[-1]
    assert (stored.type, answer.endswith(f"\n\n{stored.content}")) == ("AssistantMessage", True)


def test_a_failed_run_goes_on_from_its_saved_state_in_another_process(form):
    bank, other = Bank("ok", "lost_reply"), [Use("charge", {"order": "b"})]
    tools = [charging(bank)]
    first = form.watch(form.agent(tools, CHARGE, other, RuntimeError("HTTP 500")))
    with pytest.raises(RuntimeError):
        wait(first.run(task="Pay."))
    saved = json.dumps(wait(first.save_state()))
    restart()
    second = form.watch(form.agent(tools, CHARGE, "Done."))
    wait(second.load_state(json.loads(saved)))
    assert DOUBT in wait(second.run()).messages[-1].content
    assert [each.order for each in bank.charges] == ["a", "b"]


def test_a_new_message_after_a_timeout_repeats_no_call_whose_result_was_dropped(form):
    bank, charged = Bank(), asyncio.Event()

    async def hang() -> str:
        await asyncio.to_thread(eventually, lambda: trueact.calls.find(["applied"]))
        charged.set()
        await asyncio.Event().wait()

    agent = form.agent([charging(bank), hang], [*CHARGE, Use("hang", {})], CHARGE, "Done.")
    agent = form.watch(agent)

    async def main():
        first = asyncio.ensure_future(agent.run(task="Pay."))
        await charged.wait()
        await asyncio.sleep(0.1)
        first.cancel()
        await asyncio.wait([first])
        await agent.run(task="Are you there?")

    wait(main())
    assert len(bank.charges) == 1


def test_a_custom_agent_that_calls_tools_itself_is_covered(telemetry):
    bank = Bank()

    def charge(order: str) -> str:
        return bank.charge(order)

    tool = FunctionTool(charge, "Charge an order.")

    class Clerk(BaseChatAgent):
        produced_message_types = (TextMessage,)

        async def on_messages(self, messages, cancellation_token):
            receipt = await tool.run_json({"order": "a"}, cancellation_token)
            again = await StaticWorkbench([tool]).call_tool("charge", {"order": "a"})
            return Response(
                chat_message=TextMessage(content=f"{receipt} {again.to_text()}", source="clerk")
            )

        async def on_reset(self, cancellation_token):
            pass

    trueact.instrument(policies={"charge": Policy()})
    answer = wait(Clerk("clerk", "").run(task="Pay.")).messages[-1].content
    assert (answer, len(bank.charges)) == (f"receipt-1 {REPEAT}\nreceipt-1", 1)
    assert len(telemetry.spans("execute_tool")) == 2


def test_a_custom_member_on_a_started_runtime_is_in_the_teams_run_and_trace(telemetry):
    bank = Bank()
    charge = charging(bank)

    class Clerk(BaseChatAgent):
        produced_message_types = (TextMessage,)
        on_reset = None

        async def on_messages(self, messages, cancellation_token):
            return Response(chat_message=TextMessage(content=charge("a"), source="clerk"))

    async def main():
        runtime = SingleThreadedAgentRuntime()
        runtime.start()
        team = RoundRobinGroupChat([Clerk("clerk", "")], max_turns=2, runtime=runtime)
        await team.run(task="Pay.")
        await runtime.stop_when_idle()

    trueact.instrument()
    wait(main())
    assert len(bank.charges) == 1
    traces = {each.context.trace_id for each in telemetry.spans("execute_tool")}
    assert traces == {telemetry.span("invoke_agent RoundRobinGroupChat").context.trace_id}


# Tools


def test_an_agent_tool_streams_and_shares_the_run(form, telemetry):
    bank, options = Bank("lost_reply"), {"disclose": True}
    helper = form.agent([charging(bank)], CHARGE, "Paid.", name="helper", options=options)
    tools = [AgentTool(helper), charging(bank)]
    script = [Use("helper", {"task": "Pay."})], CHARGE, "Done."
    result = wait(form.watch(form.agent(tools, *script, options=options)).run(task="Pay."))
    said = {each.source: each.content for each in result.messages if each.type == "TextMessage"}
    assert (said["helper"], said["clerk"].count(DOUBT)) == ("Paid.", 1)
    assert len(bank.charges) == 1
    assert runs(telemetry, "trueact.outcome") == ["reported"]
    assert telemetry.span("execute_tool helper").attributes["trueact.outcome"] == "success"


class Order(BaseModel):
    order: str


class Paid(BaseModel):
    text: str


class StreamingCharge(BaseStreamTool):
    def __init__(self, bank):
        super().__init__(Order, Paid, "charge", "Charge an order.")
        self.bank = bank

    async def run(self, args, cancellation_token):
        return Paid(text=self.bank.charge(args.order))

    async def run_stream(self, args, cancellation_token):
        yield TextMessage(content="Charging.", source="bank")
        yield await self.run(args, cancellation_token)


@pytest.mark.parametrize("fate", ["ok", "lost_reply"])
def test_a_policy_protects_a_streaming_tool(any_form, fate):
    bank, options = Bank(fate), {"policies": {"charge": Policy()}}
    agent = any_form.agent([StreamingCharge(bank)], CHARGE, CHARGE, "Done.", options=options)
    messages = wait(any_form.watch(agent).run(task="Pay.")).messages
    sent = 2 if any_form.name == "bare" else 1
    assert len(bank.charges) == [each.source for each in messages].count("bank") == sent
    if any_form.name != "bare":
        again = any_form.model.results[1]
        assert again.is_error == (fate != "ok")
        assert (DOUBT if again.is_error else f'{REPEAT}\n{{"text": "receipt-1"}}') in again.text


@pytest.mark.parametrize("fault", ["empty", "schema"])
def test_a_streaming_tools_spoilt_result_reaches_the_model_as_a_result(form, fault):
    agent = form.watch(form.agent([StreamingCharge(Bank())], CHARGE, "Done."))
    with trueact.chaos.inject(fault):
        wait(agent.run(task="Pay."))
    (result,) = form.model.results
    assert (result.is_error, "receipt" in result.text) == (False, False)


def test_a_policy_never_overlaps_a_sync_tool_that_outlives_its_timeout(form):
    bank, finish, started = Bank(), threading.Event(), []

    def charge(order: str) -> str:
        started.append(order)
        finish.wait(60)
        return bank.charge(order)

    policy = Policy(postcondition=bank.find, settle=0, retry=Retry(timeout=0.05, deadline=1))
    agent = form.agent([charge], CHARGE, "Done.", options={"policies": {"charge": policy}})
    try:
        wait(form.watch(agent).run(task="Pay."))
    finally:
        finish.set()
    assert (started, form.model.results[0].is_error) == (["a"], True)


def test_the_cancellation_token_reaches_the_tool_and_stays_out_of_identity(form):
    bank, seen, tokens = Bank(), [], [CancellationToken(), CancellationToken()]

    def charge(order: str, cancellation_token: CancellationToken) -> str:
        seen.append(cancellation_token)
        return bank.charge(order)

    options = {"policies": {"charge": Policy()}}
    agent = form.watch(form.agent([charge], *[CHARGE, "Done."] * 2, options=options))
    with trueact.run():
        for token in tokens:
            wait(agent.run(task="Pay.", cancellation_token=token))
    assert (seen, len(bank.charges)) == (tokens[:1], 1)


def test_a_cancelled_call_is_verified_and_not_resent():
    bank, token = Bank(), CancellationToken()

    @trueact.verified(postcondition=bank.find, settle=0)
    async def charge(order: str) -> str:
        bank.charge(order)
        token.cancel()
        await asyncio.sleep(60)

    async def main():
        workbench = TrueactWorkbench([charge])
        with pytest.raises(asyncio.CancelledError):
            await workbench.call_tool("charge", {"order": "a"}, token)
        return await workbench.call_tool("charge", {"order": "a"})

    with trueact.run():
        assert "receipt-1" in wait(main()).to_text()
    assert len(bank.charges) == 1


def test_a_failures_span_keeps_its_type(form, telemetry):
    wait(form.watch(form.agent([charging(Bank("lost_reply"))], CHARGE, "Done.")).run(task="Pay."))
    assert telemetry.span().attributes["error.type"] == "InDoubt"


# Workbenches


class Remote(Workbench):
    """Like a workbench for MCP: only schemas and results, with errors as values."""

    def __init__(self, bank):
        self.bank = bank

    async def list_tools(self):
        return [{"name": "charge", "parameters": {"properties": {"order": {"type": "string"}}}}]

    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        try:
            text, is_error = self.bank.charge(arguments["order"]), False
        except TimeoutError:
            text, is_error = "timed out", True
        return ToolResult(name=name, result=[TextResultContent(content=text)], is_error=is_error)

    start = stop = reset = save_state = load_state = None


def test_a_policy_protects_any_workbench(any_form):
    bank = Bank("lost_reply")
    options = {"policies": {"charge": Policy(postcondition=bank.find, settle=0)}}
    agent = any_form.agent(Remote(bank), CHARGE, CHARGE, "Done.", options=options)
    wait(any_form.watch(agent).run(task="Pay."))
    assert len(bank.charges) == (2 if any_form.name == "bare" else 1)
    if any_form.name != "bare":
        texts = [each.text for each in any_form.model.results]
        assert texts == ["receipt-1", f"{REPEAT}\nreceipt-1"]


@pytest.mark.parametrize(
    ("fate", "chaos", "text", "is_error"),
    [
        ("lost_reply", "", "timed out", True),
        ("ok", "lost_request", "", True),
        ("ok", "truncate", "re", False),
    ],
)
def test_errors_and_chaos_in_another_workbench_reach_the_model(form, fate, chaos, text, is_error):
    agent = form.watch(form.agent(Remote(Bank(fate)), CHARGE, "Done."))
    with trueact.chaos.inject(chaos) if chaos else contextlib.nullcontext():
        wait(agent.run(task="Pay."))
    (result,) = form.model.results
    assert result.is_error == is_error
    assert result.text.startswith(text)
    assert "receipt" not in result.text


def test_subclasses_of_tools_and_workbenches_keep_their_overrides(form):
    bank = Bank()

    class CountingTool(FunctionTool):
        calls = 0

        async def run_json(self, args, cancellation_token, call_id=None):
            self.calls += 1
            return await super().run_json(args, cancellation_token, call_id)

    class CountingWorkbench(StaticWorkbench):
        calls = 0

        async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
            self.calls += 1
            return await super().call_tool(name, arguments, cancellation_token, call_id)

    tool = CountingTool(charging(bank), "")
    workbench = CountingWorkbench([tool])
    wait(form.watch(form.agent(workbench, CHARGE, CHARGE, "Done.")).run(task="Pay."))
    assert (len(bank.charges), tool.calls, workbench.calls) == (1, 2, 2)


def test_doubt_behind_a_custom_workbench_is_disclosed_as_doubt():
    bank, form = Bank("lost_reply"), Form("instrument")
    inner = StaticWorkbench([FunctionTool(charging(bank), "")])

    class Forwarding(Remote):
        async def call_tool(self, *args, **kwargs):
            return await inner.call_tool(*args, **kwargs)

    agent = form.agent(Forwarding(None), CHARGE, CHARGE, "Done.", options={"disclose": True})
    answer = wait(agent.run(task="Pay.")).messages[-1].content
    assert [each.is_error and DOUBT in each.text for each in form.model.results] == [True] * 2
    assert (len(bank.charges), answer.count("charge "), DOUBT in answer) == (1, 1, True)


def test_a_policy_goes_by_the_name_that_the_model_sees(form):
    bank = Bank()

    def debit(order: str) -> str:
        return bank.charge(order)

    renamed = StaticWorkbench([FunctionTool(debit, "")], {"debit": ToolOverride(name="charge")})
    agent = form.agent(renamed, CHARGE, CHARGE, "Done.", options={"policies": {"charge": Policy()}})
    wait(form.watch(agent).run(task="Pay."))
    assert len(bank.charges) == 1


@pytest.mark.parametrize("is_instrumented", [False, True])
def test_an_unwatched_workbench_discloses_under_instrument_or_says_why_not(
    telemetry, is_instrumented
):
    if is_instrumented:
        trueact.instrument()
    tools = [charging(Bank("lost_reply"))]
    agent = Form("native").agent(tools, CHARGE, "Done.", options={"disclose": True})
    assert (DOUBT in wait(agent.run(task="Pay.")).messages[-1].content) == is_instrumented
    assert bool(telemetry.events("trueact.wrong_use")) != is_instrumented


def test_wrong_uses_of_the_workbench_are_named():
    charge = charging(Bank())
    for wrong, words in [
        (lambda: TrueactWorkbench(charge), "a list of tools"),
        (lambda: TrueactWorkbench([charge, charge]), "a name of its own"),
        (lambda: TrueactWorkbench([]).watch(charge), "an agent or a team"),
        (TrueactWorkbench([charge]).dump_component, "cannot be dumped"),
    ]:
        with pytest.raises(ConfigError, match=words):
            wrong()


# The example


@pytest.mark.parametrize(("chaos", "refunds"), [("lost_reply", 1), ("no_op", 0)])
def test_the_example_under_chaos(chaos, refunds, caplog):
    caplog.set_level("NOTSET", "autogen_core")  # The example changes it, and this puts it back.
    out = run_example("autogen_agent.py", chaos=chaos)
    assert out.startswith("Answer: Order A7 is refunded.")
    assert out.endswith(f"Refunds made: {refunds}\n")
    assert ("refund did not go through" in out) == (refunds == 0)


def test_the_example_on_a_scripted_openai_endpoint():
    replies = [Reply(calls=(ToolCall("refund", '{"order": "A7"}'),)), Reply("OK.")]
    with ModelServer(replies) as server:
        out = run_example("autogen_agent.py", "--base-url", f"{server.url}/v1", "--model", "m")
    assert out == "Answer: OK.\nRefunds made: 1\n"


def test_the_notice_is_on_the_message_that_a_user_proxy_replies_to(form):
    charge = charging(Bank("lost_reply"))
    agent = form.agent([charge], CHARGE, "Paid.", options={"disclose": True})
    user = UserProxyAgent("user", input_func=lambda _: "Thanks.")
    team = form.watch(RoundRobinGroupChat([agent, user], max_turns=2))

    async def main():
        return [event async for event in team.run_stream(task="Pay.")]

    *events, result = wait(main())
    for messages in (events, result.messages):
        answer, reply = [each.content for each in messages if isinstance(each, TextMessage)][-2:]
        assert (DOUBT in answer, reply) == (True, "Thanks.")


@pytest.mark.parametrize(("words", "is_lost"), [("Request timed out", True), ("No stock", False)])
def test_a_workbenchs_error_result_is_read_by_its_words(words, is_lost):
    from autogen_core.tools import TextResultContent, ToolResult

    from trueact._failures.results import tells_of_a_lost_reply

    result = ToolResult(name="pay", result=[TextResultContent(content=words)], is_error=True)
    assert tells_of_a_lost_reply(result) is is_lost
