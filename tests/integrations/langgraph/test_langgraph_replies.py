"""The model hook, with the real `ChatOpenAI` against a loopback server."""

import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command
from pydantic import BaseModel

import trueact
from tests.integrations.contract import AtTokenLimit, Use
from tests.integrations.covering import covering
from tests.integrations.langgraph.scripted import ScriptedModel
from tests.support.model_server import ModelServer, Reply, ToolCall
from tests.support.wording import CUT_OFF
from trueact.models import Guard
from trueact_langgraph import TrueactMiddleware, tool_wrappers

ASK = {"messages": [("user", "Pay.")]}
SIBLING = ToolCall("pay", '{"amount": 7}')
CUT = Reply(calls=(SIBLING, ToolCall("pay", '{"amount": 12')), finish="length")
WHOLE = Reply(calls=(ToolCall("pay", '{"amount": 1250}'),))
DONE = Reply("It has been paid.")
HOOKED = ["instrument", "native"]
ALL_FORMS = [*HOOKED, "both"]
APIS = {
    "chat": {},
    "blocks": {"output_version": "v1"},
    "responses": {"use_responses_api": True},
    "cached": {"cache": InMemoryCache},
}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool
    def pay(amount: int = 100) -> str:
        """Pay."""
        paid.append(amount)
        return "Paid."

    return pay


def client(server, **settings):
    settings = {name: value() if callable(value) else value for name, value in settings.items()}
    url = f"{server.url}/v1"
    return ChatOpenAI(model="m", base_url=url, api_key="k", max_retries=0, **settings)


def hooks(form, **options):
    if form in ("instrument", "both"):
        trueact.instrument(**options)
    return [TrueactMiddleware(**options)] if form in ("native", "both") else []


def heard_by_user(graph, way):
    if way == "invoke":
        return graph.invoke(ASK)["messages"][-1].text
    if way == "v3":
        return "".join(str(each.text) for each in graph.stream_events(ASK, version="v3").messages)

    async def collect():
        return [each async for each in graph.astream(ASK, stream_mode="messages")]

    events = (
        graph.stream(ASK, stream_mode="messages") if way == "stream" else asyncio.run(collect())
    )
    return "".join(message.text for message, _ in events if message.type != "tool")


def graph_of(model_node, tool_node):
    graph = StateGraph(MessagesState).add_node("model", model_node).add_node("tools", tool_node)
    graph.add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", tools_condition).compile()


@pytest.mark.filterwarnings("ignore:.*v3")
@covering(api=APIS, way=["invoke", "astream", "v3"], form=HOOKED)
def test_a_cut_call_is_answered_and_its_sibling_runs(form, way, api, pay, paid):
    with ModelServer([CUT, WHOLE, DONE]) as server:
        agent = create_agent(client(server, **APIS[api]), [pay], middleware=hooks(form))
        assert heard_by_user(agent, way) == DONE.text
    assert paid == [7, 1250]
    assert server.requests[1].tool_results == ["Paid.", CUT_OFF]
    sent = json.dumps(server.requests[1].body)
    assert (sent.count("trueact_cut_off"), '\\"amount\\": 12' in sent) == (1, False)


def test_without_the_hook_a_stream_pays_the_cut_amount(pay, paid):
    with ModelServer([CUT, DONE]) as server:
        heard_by_user(create_agent(client(server), [pay]), "stream")
    assert sorted(paid) == [7, 12]


@pytest.mark.parametrize("form", ["instrument", "native"])
@pytest.mark.parametrize("arguments", ["", '{"amount": 12'])
def test_a_stream_that_dies_runs_nothing(form, arguments, pay, paid):
    with ModelServer([Reply(calls=(ToolCall("pay", arguments),), finish="broken"), DONE]) as server:
        heard_by_user(create_agent(client(server), [pay], middleware=hooks(form)), "stream")
    assert (paid, server.requests[1].tool_results) == ([], [CUT_OFF])


@covering(tools=["node", "own_calls", "own_arguments"], is_async=[False, True])
def test_a_hand_built_graph_that_streams_its_model(tools, is_async, pay, paid):
    def speak(state):
        first, *rest = model.stream(state["messages"])
        return {"messages": [first + rest]}

    async def speak_async(state):
        first, *rest = [chunk async for chunk in model.astream(state["messages"])]
        return {"messages": [first + rest]}

    def act(state):
        calls = state["messages"][-1].tool_calls
        if tools == "own_calls":
            return {"messages": [pay.invoke(call) for call in calls]}
        return {
            "messages": [ToolMessage(pay.invoke(c["args"]), tool_call_id=c["id"]) for c in calls]
        }

    with ModelServer([CUT, WHOLE, DONE]) as server:
        model = client(server).bind_tools([pay])
        trueact.instrument()
        node = ToolNode([pay]) if tools == "node" else act
        graph = graph_of(RunnableLambda(speak, speak_async), node)
        assert heard_by_user(graph, "astream" if is_async else "stream") == DONE.text
    assert (paid, server.requests[1].tool_results) == ([7, 1250], ["Paid.", CUT_OFF])


class Order(BaseModel):
    amount: int = 100


CUT_ORDER = Reply(calls=(ToolCall("Order", '{"amount": 12'),))


@pytest.mark.parametrize("schema", [Order, Order.model_json_schema()], ids=["model", "json"])
@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_cut_structured_output_raises(schema, way):
    trueact.instrument()
    with ModelServer(CUT_ORDER) as server:
        model = client(server).with_structured_output(schema, method="function_calling")
        with pytest.raises(OutputParserException, match="cut off"):
            list(getattr(model, way)("Order."))


@covering(form=ALL_FORMS, has_tools=[False, True])
def test_a_cut_structured_response_is_asked_for_again(form, has_tools, pay):
    with ModelServer([CUT_ORDER, Reply(calls=(ToolCall("Order", '{"amount": 1250}'),))]) as server:
        settings = {"response_format": ToolStrategy(Order), "middleware": hooks(form)}
        state = create_agent(client(server), [pay] * has_tools, **settings).invoke(ASK)
    assert state["structured_response"] == Order(amount=1250)
    assert CUT_OFF in server.requests[1].tool_results[0]


@pytest.mark.parametrize("use", [lambda args: args.get("amount", 100), lambda args: Order(**args)])
@pytest.mark.parametrize("way", ["invoke", "stream", "resume"])
def test_a_node_that_reads_cut_arguments_itself_raises(use, way):
    def speak(state):
        first, *rest = model.stream("Order.") if way == "stream" else [model.invoke("Order.")]
        return {"messages": [sum(rest, first)]}

    def act(state):
        use(state["messages"][-1].tool_calls[0]["args"])

    trueact.instrument()
    graph = StateGraph(MessagesState).add_sequence([speak, act]).add_edge(START, "speak")
    graph = graph.compile(InMemorySaver(), interrupt_before=["act"] * (way == "resume"))
    config = {"configurable": {"thread_id": "t"}}
    with ModelServer(CUT_ORDER) as server:
        model = client(server).bind_tools([Order])
        if way == "resume":
            graph.invoke(ASK, config)
        with pytest.raises(trueact.Refused, match="cut off"):
            graph.invoke(None if way == "resume" else ASK, config)


def test_a_client_may_unpack_a_cut_call_in_the_history(pay):
    seen = []

    class Unpacking(ScriptedModel):
        def _generate(self, messages, *args, **kwargs):
            seen.extend({**c["args"]} for m in messages for c in getattr(m, "tool_calls", ()))
            return super()._generate(messages, *args, **kwargs)

    trueact.instrument()
    create_agent(Unpacking(script=[AtTokenLimit([Use("pay", {})]), "No."]), [pay]).invoke(ASK)
    assert seen == [{"trueact_cut_off": True}]


def test_tool_wrappers_alone_refuse_a_call_at_the_token_limit(pay, paid):
    with ModelServer([CUT, DONE]) as server:
        model = client(server).bind_tools([pay])
        node = ToolNode([pay], **tool_wrappers())
        graph = graph_of(lambda state: {"messages": [model.invoke(state["messages"])]}, node)
        heard_by_user(graph, "stream")
    assert (paid, server.requests[1].tool_results) == ([7], ["Paid.", CUT_OFF])


@pytest.mark.filterwarnings("ignore:.*v3")
@pytest.mark.parametrize("form", ["instrument", "native", "both"])
@pytest.mark.parametrize("way", ["stream", "v3"])
def test_a_rejected_reply_is_neither_streamed_nor_cached(form, way):
    with ModelServer([Reply("It has b", finish="length"), DONE]) as server:
        model = client(server, cache=InMemoryCache)
        agent = create_agent(model, middleware=hooks(form, guard=True))
        assert [heard_by_user(agent, each) for each in (way, "invoke")] == [DONE.text] * 2
    assert len(server.requests) == 2


@covering(first=["same_class", "other_class"], way=["invoke", "astream"], form=HOOKED)
def test_a_fallback_gets_the_same_tools(form, way, first, pay, paid):
    with ModelServer((503, {}, b"{}")) as down, ModelServer([WHOLE, DONE]) as spare:
        scripted = ScriptedModel(script=[TimeoutError(), TimeoutError()])
        model = client(down) if first == "same_class" else scripted
        guard = Guard(1, fallbacks=[client(spare).bind(temperature=0.5)])
        agent = create_agent(model, [pay], middleware=hooks(form, guard=guard))
        assert heard_by_user(agent, way) == DONE.text
    body = spare.requests[0].body
    assert (paid, body["tools"][0]["function"]["name"], body["temperature"]) == ([1250], "pay", 0.5)


@covering(form=ALL_FORMS, way=["invoke", "stream"], api=["chat", "responses"])
def test_a_fault_fires_once_above_a_real_client(form, api, way):
    with ModelServer(DONE) as server, trueact.chaos.inject("llm_truncate") as chaos:
        agent = create_agent(client(server, **APIS[api]), middleware=hooks(form))
        assert heard_by_user(agent, way) == "It ha"
    assert chaos.fired == ["llm_truncate"]


def test_a_sound_stream_stays_live_and_its_chunks_are_the_models_own():
    made = []

    class Watched(ScriptedModel):
        def _stream(self, *args, **kwargs):
            for chunk in super()._stream(*args, **kwargs):
                made.append(chunk.message)
                yield chunk

    trueact.instrument()
    stream = Watched(script=["Paid."]).stream("Pay.")
    assert next(stream) is made[0]
    assert len(made) == 1
    stream.close()

    class Counting(BaseCallbackHandler):
        def on_llm_new_token(self, *_, **__):
            progress.append(len(made))

    made, progress = [], []
    model = Watched(script=[[Use("pay", {}), Use("pay", {"amount": 7})]])
    model.invoke("Pay.", {"callbacks": [Counting()]}, stream=True)
    assert progress[:3] == [1, 2, 3]


@pytest.mark.parametrize("mode", ["batch", "per_call"])
@pytest.mark.parametrize("form", ["instrument", "native"])
def test_approving_a_cut_call_does_not_run_it(form, mode, pay, paid):
    model = ScriptedModel(script=[AtTokenLimit([Use("pay", {})]), "I could not."])
    settings = {"interrupt_mode": mode} if mode == "per_call" else {}
    middleware = [*hooks(form), HumanInTheLoopMiddleware({"pay": True}, **settings)]
    agent = create_agent(model, [pay], middleware=middleware, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    state = agent.invoke(ASK, config)
    if (form, mode) == ("native", "batch"):
        state = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config)
    assert state["messages"][-1].text == "I could not.\n\nA call to pay did not go through."
    assert not paid


@pytest.mark.parametrize("form", ["instrument", "native"])
def test_a_rejected_call_counts_when_the_model_hides_its_tools(form, pay):
    class Plain(GenericFakeChatModel):
        def bind_tools(self, tools, **_):
            return self

    call = {"name": "pay", "args": {"amount": "plenty"}, "id": "1"}
    model = Plain(messages=iter([AIMessage("", tool_calls=[call]), "Paid."]))
    with trueact.run() as run:
        create_agent(model, [pay], middleware=hooks(form)).invoke(ASK)
    assert run.outcome == "reported"


def test_the_middleware_says_so_when_it_cannot_guard_a_model():
    agent = create_agent(
        RunnableLambda(lambda _: AIMessage("Hi.")), middleware=hooks("native", guard=True)
    )
    with pytest.raises(trueact.ConfigError, match="cannot guard a RunnableLambda"):
        agent.invoke(ASK)
