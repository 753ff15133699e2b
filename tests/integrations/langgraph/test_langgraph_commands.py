"""A replayed `Command` leaves its update in the state exactly once."""

import operator
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

import trueact
from tests.integrations.contract import Use
from tests.integrations.langgraph.scripted import ScriptedModel
from trueact._engine.context import model_call_id, setting


class Cart(MessagesState):
    bought: Annotated[list, operator.add]
    spent: Annotated[int, operator.add]
    page: Annotated[str, lambda old, new: new]


@pytest.fixture(params=["instrument", "policy", "bare"])
def shop(request):
    """Gives a graph that carries out these replies, each a list of call ids, and the orders."""
    orders = []

    def buy(item: str, call: Annotated[str, InjectedToolCallId]) -> Command:
        """Buy."""
        orders.append(item)
        said = [ToolMessage("Bought.", tool_call_id=call)]
        page = {"page": "receipt"} if item == "tea" else {}
        return Command(update={"bought": [item], "spent": 5, "messages": said, **page})

    if request.param != "bare":
        trueact.instrument(policies={"buy": trueact.Policy()} if request.param == "policy" else {})
    tools = ToolNode([tool(buy if request.param == "policy" else trueact.verified(buy))])

    def graph(*replies, item="tea", after=lambda: None):
        def run_tools(state, config):
            updates = tools.invoke(state, config)
            after()
            return updates

        built, last = StateGraph(Cart), START
        for at, ids in enumerate(replies):
            calls = [{"name": "buy", "args": {"item": item}, "id": id} for id in ids]
            asked = {"messages": [AIMessage("", tool_calls=calls)], "page": "shop"}
            built.add_node(f"ask{at}", lambda _, asked=asked: asked)
            built.add_node(f"do{at}", run_tools).add_edge(last, f"ask{at}")
            built.add_edge(f"ask{at}", last := f"do{at}")
        return built.compile(InMemorySaver())

    yield graph
    assert len(orders) == 1


BUY, THREAD = {"messages": [HumanMessage("Buy.")]}, {"configurable": {"thread_id": "t"}}


def play(graph, given=BUY):
    with trueact.run("job"):
        state = graph.invoke(given, THREAD)
    answered = [each.tool_call_id for each in state["messages"] if isinstance(each, ToolMessage)]
    return len(state["bought"]), state["spent"], "".join(answered), state["page"]


def test_a_models_repeat_adds_nothing_and_sets_the_rest_again(shop):
    assert play(shop("a", "b", "c")) == (1, 5, "abc", "receipt")


def test_nor_does_a_reply_that_asks_twice(shop):
    assert play(shop("ab", item="milk")) == (1, 5, "ab", "shop")


@pytest.mark.parametrize("replies", [["a", "b"], ["ab"]])
def test_an_update_that_a_crash_lost_is_applied(shop, replies):
    crashes = [RuntimeError("crash")]

    def crash():
        if crashes:
            raise crashes.pop()

    graph = shop(*replies, item="milk", after=crash)
    with pytest.raises(RuntimeError, match="crash"):
        play(graph)
    assert play(graph, None) == (1, 5, "ab", "shop")


def test_a_job_that_starts_afresh_gets_it_once(shop):
    play(shop("a"))
    assert play(shop("b", "c")) == (1, 5, "bc", "receipt")


@pytest.mark.parametrize("script", [["a", "b"], ["ab"]])
def test_create_agent_gives_each_call_a_task_of_its_own(instrumented, script):
    class State(AgentState):
        bought: Annotated[list, operator.add]

    @tool
    @trueact.verified
    def buy(call: Annotated[str, InjectedToolCallId]) -> Command:
        """Buy."""
        said = {"role": "tool", "content": "Bought.", "tool_call_id": call}
        return Command(update={"bought": ["tea"], "messages": [said]})

    model = ScriptedModel(script=[*([Use("buy", {}, id) for id in ids] for ids in script), "Done."])
    assert create_agent(model, [buy], state_schema=State).invoke(BUY)["bought"] == ["tea"]


def test_another_calls_message_in_a_hand_offs_history_proves_nothing(run):
    asked = AIMessage("", tool_calls=[{"name": "find", "args": {}, "id": "earlier"}])
    history = [asked, ToolMessage("Found.", tool_call_id="earlier")]
    buy = trueact.verified(name="buy")(lambda: Command(update={"bought": [1], "messages": history}))

    def node(_):
        buy()  # A crash loses this one.
        with setting(model_call_id, "a"):
            return buy()

    graph = StateGraph(Cart).add_node("buy", node).add_edge(START, "buy").compile()
    assert graph.invoke({"messages": history})["bought"] == [1]
