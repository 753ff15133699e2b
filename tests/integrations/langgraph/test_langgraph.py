"""LangGraph's own traps, on real graphs with a scripted model."""

import asyncio
import contextlib
import operator
import os
import signal
import sqlite3
from typing import Annotated, TypedDict

import pytest
import wrapt
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, Tool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, interrupt

import trueact
from tests.integrations.contract import Use
from tests.integrations.examples import run_example
from tests.integrations.langgraph.scripted import ScriptedModel
from tests.ledger.workers import forked, status_of
from tests.support.bank import Bank
from tests.support.flavours import eventually
from tests.support.model_server import ModelServer, Reply, ToolCall
from tests.support.wording import REPEAT
from trueact import ConfigError, InDoubt, Policy, TrueactError
from trueact_langgraph import TrueactMiddleware, tool_wrappers

pytest_plugins = ["tests.support.telemetry"]

CHARGE = Use("charge", {"order": "a"})
TWICE = [[CHARGE], [CHARGE], "Done."]
THREAD = {"configurable": {"thread_id": "chat"}}
DOUBT = "may or may not"

hooked = pytest.mark.parametrize("form", ["instrument", "native"])
and_bare = pytest.mark.parametrize("form", ["instrument", "native", "bare"])


def pay():
    return {"messages": [("user", "Pay.")]}


def charging(bank, form="instrument"):
    def charge(order: str) -> str:
        """Charge an order."""
        return bank.charge(order)

    return tool(charge if form == "bare" else trueact.verified(charge))


def effects(form):
    return 2 if form == "bare" else 1


def hand_built(form, tools, script, *, retry_policy=None, policies=None, **compiling):
    if form == "instrument":
        trueact.instrument(policies=policies)
    model = ScriptedModel(script=list(script))
    node = ToolNode(tools, **tool_wrappers(policies=policies) if form == "native" else {})
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
    graph.add_node("tools", node, retry_policy=retry_policy)
    graph.add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", tools_condition).compile(**compiling)


def prebuilt(form, tools, script, *, checkpointer=None, **options):
    if form == "instrument":
        trueact.instrument(**options)
    middleware = [TrueactMiddleware(**options)] if form == "native" else []
    model = ScriptedModel(script=list(script))
    return create_agent(model, tools, middleware=middleware, checkpointer=checkpointer)


def invoke(flavour, graph, *args, **kwargs):
    if flavour.is_async:
        return asyncio.run(graph.ainvoke(*args, **kwargs))
    return graph.invoke(*args, **kwargs)


def results(state):
    return [message for message in state["messages"] if message.type == "tool"]


def runs(telemetry, attribute="trueact.outcome"):
    return [span.attributes.get(attribute) for span in telemetry.spans("invoke_agent")]


def confirming(bank):
    @tool
    @trueact.verified
    def confirm() -> str:
        """Ask a person, once the charge is made."""
        eventually(lambda: bank.requests)
        return interrupt("Go on?")

    return confirm


# Replays


@and_bare
def test_a_sibling_of_an_interrupt_is_replayed_on_resume(form, flavour):
    bank = Bank()
    tools, script = [charging(bank, form), confirming(bank)], [[CHARGE, Use("confirm", {})], "Ok."]
    graph = hand_built(form, tools, script, checkpointer=InMemorySaver())
    assert "__interrupt__" in invoke(flavour, graph, pay(), THREAD)
    charged, confirmed = results(invoke(flavour, graph, Command(resume="yes"), THREAD))
    assert len(bank.charges) == effects(form)
    assert (charged.text.split()[0], confirmed.text) == (f"receipt-{effects(form)}", "yes")


@and_bare
def test_a_sibling_of_an_error_is_replayed_under_a_retry_policy(form, flavour):
    bank, errors = Bank(), [ConnectionError()]

    @tool
    def flaky() -> str:
        """Fail the first time, once the charge is made."""
        eventually(lambda: bank.charges)
        if errors:
            raise errors.pop()
        return "fine"

    tools, script = [charging(bank, form), flaky], [[CHARGE, Use("flaky", {})], "Done."]
    graph = hand_built(form, tools, script, retry_policy=RetryPolicy(initial_interval=0, jitter=0))
    assert invoke(flavour, graph, pay())["messages"][-1].text == "Done."
    assert len(bank.charges) == effects(form)


@and_bare
def test_a_retry_policy_does_not_resend_a_call_in_doubt(form):
    bank = Bank(("after", ConnectionResetError()))
    retry = RetryPolicy(initial_interval=0, jitter=0)
    graph = hand_built(form, [charging(bank, form)], [[CHARGE], "Done."], retry_policy=retry)
    graph.invoke(pay())
    assert len(bank.charges) == effects(form)


@and_bare
def test_a_process_killed_mid_tool_resumes_from_its_checkpointer(form, tmp_path, monkeypatch):
    # The oldest LangGraph's tests import this file, and lack that package.
    from langgraph.checkpoint.sqlite import SqliteSaver

    monkeypatch.setenv("TRUEACT_LEASE", "1")
    charges = tmp_path / "charges"

    def work(is_first):
        def charge(order: str) -> str:
            """Charge an order."""
            with charges.open("a") as records:
                print(order, file=records)
            if is_first:
                os.kill(os.getpid(), signal.SIGKILL)
            return "receipt"

        if form != "bare":
            charge = trueact.verified(postcondition=lambda: charges.exists(), settle=0)(charge)
        if form == "instrument":
            trueact.instrument()
        agent = create_agent(
            ScriptedModel(script=[[CHARGE]] if is_first else [[CHARGE], "Done."]),
            [tool(charge)],
            middleware=[TrueactMiddleware()] if form == "native" else [],
            checkpointer=SqliteSaver(sqlite3.connect(tmp_path / "graph", check_same_thread=False)),
        )
        state = agent.invoke(pay() if is_first else None, THREAD, durability="sync")
        assert [each.status for each in state["messages"] if each.type == "tool"] == ["success"] * 2

    assert (status_of(forked(work, True)), charges.read_text()) == (-signal.SIGKILL, "a\n")
    # The resume runs the call again, and then the model asks for it once more.
    assert status_of(forked(work, False)) == 0
    assert charges.read_text() == "a\n" * (3 if form == "bare" else 1)


@and_bare
def test_a_subgraph_that_pauses_resumes_in_its_parents_run(form, flavour):
    bank = Bank()
    tools, script = [charging(bank, form), confirming(bank)], [[CHARGE, Use("confirm", {})], "Ok."]
    parent = StateGraph(MessagesState).add_node("inner", hand_built(form, tools, script))
    graph = parent.add_edge(START, "inner").compile(InMemorySaver())
    invoke(flavour, graph, pay(), THREAD)
    assert invoke(flavour, graph, Command(resume="yes"), THREAD)["messages"][-1].text == "Ok."
    assert len(bank.charges) == effects(form)


# Which run


@hooked
@pytest.mark.parametrize("build", [hand_built, prebuilt])
def test_with_no_thread_each_invocation_is_one_run(form, build):
    bank = Bank()
    graph = build(form, [charging(bank)], TWICE * 2)
    reused = {"messages": [HumanMessage("Pay.", id="1")]}
    for count in (1, 2):
        graph.invoke(reused)
        assert len(bank.charges) == count


@pytest.mark.parametrize("form", ["instrument", "bare"])
def test_a_graph_with_no_messages_keeps_its_run_across_edits_and_resumes(form, flavour, telemetry):
    class State(TypedDict):
        order: str
        note: str

    bank = Bank()
    charge = charging(bank, form).func

    def node(state):
        charge(state["order"])
        return {"note": interrupt("Go on?")}

    graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(InMemorySaver())
    if form == "instrument":
        trueact.instrument(disclose=True)
    for message in (1, 2):
        invoke(flavour, graph, {"order": "a"}, THREAD)
        graph.update_state(THREAD, {"note": "edited"}, as_node=START)
        invoke(flavour, graph, None, THREAD)
        assert invoke(flavour, graph, Command(resume="yes"), THREAD)["note"] == "yes"
        assert len(bank.charges) == message * (3 if form == "bare" else 1)
    assert runs(telemetry) == ([] if form == "bare" else [None, None, "success"] * 2)


def test_a_task_of_the_functional_api_is_in_its_entrypoints_run():
    bank = Bank()

    @task
    def step(order):
        return charging(bank).func(order), interrupt("Go on?")

    @entrypoint(InMemorySaver())
    def flow(order):
        return step(order).result()

    trueact.instrument()
    flow.invoke("a", THREAD)
    assert list(flow.invoke(Command(resume="yes"), THREAD)) == ["receipt-1", "yes"]


@pytest.mark.parametrize("how", ["update_state", "command"])
def test_a_message_that_does_not_come_as_input_is_still_a_new_run(how):
    bank = Bank()
    graph = hand_built("instrument", [charging(bank)], TWICE * 2, checkpointer=InMemorySaver())
    graph.invoke(pay(), THREAD)
    if how == "command":
        graph.invoke(Command(update=pay(), goto="model"), THREAD)
    else:
        graph.update_state(THREAD, pay(), as_node=START)
        graph.invoke(None, THREAD)
    assert len(bank.charges) == 2


def test_a_server_that_sends_the_input_again_under_its_run_id_resumes():
    bank = Bank()
    script = [[CHARGE], RuntimeError("HTTP 500"), [CHARGE], "Done.", *TWICE]
    graph = hand_built("instrument", [charging(bank)], script, checkpointer=InMemorySaver())
    with pytest.raises(RuntimeError):
        graph.invoke(pay(), THREAD | {"metadata": {"run_id": "first"}})
    graph.invoke(pay(), THREAD | {"metadata": {"run_id": "first"}})
    assert len(bank.charges) == 1
    graph.invoke(pay(), THREAD | {"metadata": {"run_id": "second"}})
    assert len(bank.charges) == 2


def test_a_breakpoint_is_a_pause_in_any_stream_mode(telemetry):
    saving = {"checkpointer": InMemorySaver(), "interrupt_before": ["tools"]}
    graph = hand_built("instrument", [charging(Bank())], [[CHARGE], "Done."], **saving)
    for given in (pay(), None):
        list(graph.stream(given, THREAD, stream_mode="custom"))
    assert runs(telemetry) == [None, "success"]
    assert len(set(runs(telemetry, "trueact.run.id"))) == 1


def test_a_stream_that_is_left_early_or_closed_by_another_task_is_aborted(telemetry, caplog):
    graph = prebuilt("instrument", [charging(Bank())], [[CHARGE]] * 2)

    async def leave():
        stream = graph.astream(pay())
        await anext(stream)
        await asyncio.create_task(stream.aclose())

    asyncio.run(leave())
    with contextlib.closing(graph.stream(pay())) as stream:
        next(stream)
    assert runs(telemetry) == ["aborted"] * 2
    assert "Failed to detach" not in caplog.text


@pytest.mark.parametrize("kind", [list, CallbackManager.configure], ids=["list", "manager"])
def test_the_callers_callbacks_and_config_are_kept(kind):
    class Listener(BaseCallbackHandler):
        def on_tool_end(self, output, **_):
            heard.append(output.text)

    heard = []
    config = {"callbacks": kind([Listener()]), "metadata": {"team": "a"}}
    prebuilt("instrument", [charging(Bank())], TWICE).invoke(pay(), config)
    assert heard == ["receipt-1", f"receipt-1\n\n{REPEAT}"]
    assert config["metadata"] == {"team": "a"}
    assert len(getattr(config["callbacks"], "handlers", config["callbacks"])) == 1


# Results and arguments


RESULTS = {
    "message": lambda text, call: ToolMessage(text, tool_call_id=call, id="fixed"),
    "command": lambda text, call: Command(
        update={"messages": [ToolMessage(text, tool_call_id=call)]}
    ),
    "dicts": lambda text, call: Command(
        update={"messages": [{"role": "tool", "content": text, "tool_call_id": call}]}
    ),
    "blocks": lambda text, call: [{"type": "text", "text": text}],
}


@hooked
@pytest.mark.parametrize("kind", RESULTS)
def test_a_stored_result_is_replayed_under_the_new_call_id(form, kind):
    bank = Bank()

    @tool
    @trueact.verified
    def charge(order: str, call: Annotated[str, InjectedToolCallId]):
        """Charge an order."""
        return RESULTS[kind](bank.charge(order), call)

    script = [*([Use("charge", {"order": "a"}, call)] for call in ("one", "two")), "Done."]
    assert [
        (each.tool_call_id, each.text)
        for each in results(prebuilt(form, [charge], script).invoke(pay()))
    ] == [("one", "receipt-1"), ("two", f"receipt-1\n\n{REPEAT}")]


@hooked
def test_an_artifact_is_replayed_and_an_error_needs_none(form):
    bank = Bank("ok", "lost_reply")

    @tool(response_format="content_and_artifact")
    @trueact.verified
    def charge(order: str) -> tuple[str, dict]:
        """Charge an order."""
        return bank.charge(order), {"pdf": b"%PDF"}

    script = [[CHARGE], [CHARGE], [Use("charge", {"order": "b"})], "Done."]
    _, repeat, failure = results(prebuilt(form, [charge], script).invoke(pay()))
    assert (repeat.artifact, REPEAT in repeat.text) == ({"pdf": b"%PDF"}, True)
    assert (failure.status, DOUBT in failure.text) == ("error", True)


@hooked
@pytest.mark.parametrize("by", ["decorator", "policy"])
def test_injected_arguments_arrive_and_stay_out_of_identity(form, by, flavour):
    seen = []

    def charge(
        order: str,
        history: Annotated[list, InjectedState("messages")],
        call: Annotated[str, InjectedToolCallId],
        settings: RunnableConfig,
        runtime: ToolRuntime,
    ) -> str:
        """Charge an order."""
        seen.append(
            (len(history), settings["configurable"]["thread_id"], call == runtime.tool_call_id)
        )
        return "receipt"

    if by == "decorator":
        graph = hand_built(form, [tool(trueact.verified(charge))], TWICE)
    else:
        graph = hand_built(form, [tool(charge)], TWICE, policies={"charge": Policy()})
    invoke(flavour, graph, pay(), THREAD)
    assert seen == [(2, "chat", True)]


@hooked
def test_a_policy_protects_every_class_of_tool(form, flavour):
    class Counting(BaseTool):
        name: str = "counting"
        description: str = "Count."
        count: int = 0

        def _run(self, order: str, run_manager=None) -> str:
            self.count += run_manager is not None
            return order

    sent, counting = [], Counting()
    schema = {"type": "object", "properties": {}, "additionalProperties": True}
    tools = [
        counting,
        Tool("simple", sent.append, "Send."),
        StructuredTool(
            name="loose", args_schema=schema, func=lambda **given: sent.append(given["order"])
        ),
    ]
    script = [[Use(each.name, {"order": order})] for each in tools for order in "aba"]
    invoke(flavour, prebuilt(form, tools, [*script, "Done."], policies={"*": Policy()}), pay())
    assert (counting.count, sent) == (2, list("abab"))


@hooked
def test_bad_arguments_and_unknown_tools_are_left_to_langgraph(form):
    bank = Bank()
    script = [[Use("charge", {}), Use("missing", {})], "Done."]
    state = prebuilt(form, [charging(bank)], script).invoke(pay())
    assert ([each.status for each in results(state)], bank.requests) == (["error"] * 2, [])


def test_code_that_calls_a_tool_with_no_call_id_gets_values_and_exceptions(run):
    trueact.instrument(policies={"charge": Policy()})
    for form, error in [("instrument", InDoubt), ("bare", TrueactError)]:
        charge = charging(Bank("ok", "lost_reply"), form)
        assert [charge.invoke({"order": "a"}), charge.invoke("a")] == ["receipt-1"] * 2
        with pytest.raises(error, match=DOUBT):
            charge.invoke({"order": "b"})


def test_another_librarys_patch_on_the_same_method_runs_once(monkeypatch):
    seen = []

    def theirs(wrapped, instance, args, kwargs):
        seen.append(instance.name)
        return wrapped(*args, **kwargs)

    monkeypatch.setattr(BaseTool, "run", wrapt.FunctionWrapper(vars(BaseTool)["run"], theirs))
    state = prebuilt("instrument", [charging(Bank())], TWICE).invoke(pay())
    trueact.uninstrument()
    assert (seen, REPEAT in results(state)[1].text) == (["charge"] * 2, True)


def test_the_decorator_above_tool_is_refused():
    with pytest.raises(ConfigError, match="below the framework's own decorator"):
        trueact.verified(charging(Bank(), "bare"))


# Disclosure


def failing(form, script=([CHARGE], "Done."), **settings):
    return prebuilt(form, [charging(Bank("lost_reply"))], script, disclose=True, **settings)


@hooked
@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("subgraphs", [False, True])
def test_each_stream_mode_ends_with_the_notice(form, version, subgraphs):
    modes = {"values": [], "updates": [], "messages": []}
    how = {"stream_mode": list(modes), "version": version, "subgraphs": subgraphs}
    for event in failing(form).stream(pay(), **how):
        mode, payload = (event["type"], event["data"]) if version == "v2" else event[-2:]
        assert version == "v2" or len(event) == 2 + subgraphs
        modes[mode].append(payload)
    (update,) = modes["updates"][-1].values()
    streamed = "".join(chunk.text for chunk, _ in modes["messages"] if chunk.type != "tool")
    assert streamed.startswith(f"Done.\n\ncharge {DOUBT}")
    assert update["messages"][-1].text == modes["values"][-1]["messages"][-1].text == streamed


@hooked
@pytest.mark.filterwarnings("ignore:.*v3")
def test_the_newer_interfaces_carry_the_notice(form):
    assert DOUBT in failing(form).invoke(pay(), version="v2").value["messages"][-1].text
    stream = failing(form).stream_events(pay(), version="v3")
    assert DOUBT in "".join(str(message.text) for message in stream.messages)
    assert DOUBT in stream.output["messages"][-1].text


@hooked
def test_astream_events_has_the_notice_among_the_models_tokens_and_in_the_output(form):
    async def collect():
        return [event async for event in failing(form).astream_events(pay())]

    events = asyncio.run(collect())
    tokens = [e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream"]
    assert "".join(tokens).count(DOUBT) == 1
    assert events[-1]["data"]["output"]["messages"][-1].text == "".join(tokens)


@hooked
def test_a_failure_before_an_error_is_disclosed_after_the_resume(form):
    graph = failing(form, [[CHARGE], RuntimeError(), "Done."], checkpointer=InMemorySaver())
    with pytest.raises(RuntimeError):
        graph.invoke(pay(), THREAD)
    assert DOUBT in graph.invoke(None, THREAD)["messages"][-1].text


@hooked
def test_a_failure_beside_an_interrupt_is_disclosed_after_the_resume(form, flavour):
    bank = Bank("lost_reply")
    tools, script = [charging(bank), confirming(bank)], [[CHARGE, Use("confirm", {})], "Done."]
    graph = prebuilt(form, tools, script, checkpointer=InMemorySaver(), disclose=True)
    invoke(flavour, graph, pay(), THREAD)
    assert DOUBT in invoke(flavour, graph, Command(resume="yes"), THREAD)["messages"][-1].text


def test_a_run_with_no_answer_to_add_to_stays_silent(telemetry):
    class State(TypedDict):
        log: Annotated[list, operator.add]

    def node(state):
        with contextlib.suppress(InDoubt):
            charging(Bank("lost_reply")).func("a")
        return {"log": ["done"]}

    trueact.instrument(disclose=True)
    graph = StateGraph(State).add_node(node).add_edge(START, "node").compile()
    assert graph.invoke({"log": []}) == {"log": ["done"]}
    assert runs(telemetry) == ["silent"]


# The example


def test_the_example_tells_of_a_refund_that_chaos_dropped():
    out = run_example("langgraph_agent.py", chaos="no_op")
    assert "Order A7 is refunded.\n\nrefund did not go through" in out
    assert out.endswith("Refunds at the shop: 0\n")


def test_the_example_refunds_once_under_chaos_on_an_openai_compatible_endpoint():
    asking = Reply(calls=(ToolCall("refund", '{"order": "A7"}', "call_0"),))
    with ModelServer([asking, asking, Reply("Refunded.")]) as server:
        arguments = "--base-url", f"{server.url}/v1", "--model", "tiny"
        out = run_example("langgraph_agent.py", *arguments, chaos="lost_reply")
    assert out == "Refunded.\nRefunds at the shop: 1\n"
    assert (server.requests[0].model, server.requests[0].body["max_tokens"]) == ("tiny", 64)


def test_an_undecorated_tools_failure_is_not_made_good_by_another_order():
    trueact.instrument()
    bank, script = Bank(), [[CHARGE], [Use("charge", {"order": "b"})], "Done."]
    with trueact.chaos.inject("no_op:times=1"), trueact.run() as run:
        create_agent(ScriptedModel(script=script), [charging(bank, "bare")]).invoke(pay())
    assert (len(bank.charges), run.outcome) == (1, "silent")


def test_an_undecorated_tool_takes_any_value_and_keeps_an_inner_errors_type():
    class Array:
        def __ne__(self, other):
            raise ValueError("The truth value is ambiguous.")

    inner = charging(Bank("lost_reply"))

    @tool
    def outer(rows: object) -> str:
        """Charge."""
        return inner.invoke({"order": "a"})

    trueact.instrument()
    with pytest.raises(InDoubt):
        outer.invoke({"rows": Array()})


@pytest.mark.parametrize("fault", ["empty", "truncate", "corrupt"])
def test_a_spoilt_artifact_or_command_reaches_the_model(fault):
    @tool(response_format="content_and_artifact")
    def search() -> tuple:
        """Search."""
        return "some text", [1]

    @tool
    def note(call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Take a note."""
        return Command(update={"messages": [ToolMessage("some text", tool_call_id=call_id)]})

    trueact.instrument()
    model = ScriptedModel(script=[[Use("search", {})], [Use("note", {})], "Done."])
    with trueact.chaos.inject(fault):
        state = create_agent(model, [search, note]).invoke(pay())
    assert [message.text == "some text" for message in results(state)] == [False, False]
