"""Code that LangGraph runs again, and its branches and inner graphs."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware, wrap_tool_call
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.types import Command, RetryPolicy, Send, interrupt

import trueact
from tests.integrations.contract import Use
from tests.integrations.covering import covering
from tests.integrations.langgraph.scripted import ScriptedModel
from tests.integrations.langgraph.test_langgraph import (
    THREAD,
    charging,
    hooked,
    invoke,
    pay,
    prebuilt,
)
from tests.integrations.restart import restart
from tests.integrations.test_identity import CREDIT, EACH_CALL, OFF, ON, kinds, switching
from tests.support.bank import Bank
from trueact import Policy, Repeated, verified
from trueact_langgraph import TrueactMiddleware

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)
either_key = pytest.mark.parametrize("key", [None, EACH_CALL], ids=["default", "each_call"])


class State(TypedDict):
    said: Annotated[list, operator.add]


def chain(*nodes, saver=None, **options):
    graph, last = StateGraph(State), START
    for at, node in enumerate(nodes):
        graph.add_node(f"n{at}", node, **options).add_edge(last, f"n{at}")
        last = f"n{at}"
    return graph.compile(saver)


def saying(function, *args):
    """A node that makes one call, and notes its result or that it was `Repeated`."""

    def node(state):
        try:
            return {"said": [function(*args)]}
        except Repeated:
            return {"said": ["repeated"]}

    return node


def failing_once():
    failures = [ConnectionError()]

    def fail(state=None):
        if failures:
            raise failures.pop()

    return fail


def blinking(light, key, then):
    switch = verified(key=key, postcondition=lambda on: light[-1:] == [on], settle=0)
    switch = switch(switching(light))

    def blink(state=None):
        switch(True), switch(False), switch(True)
        then()
        switch(False)

    return blink


# Code that is run again


@covering(
    ["flavour"],
    way=["resume", "update_state", "time_travel", "subgraph"],
    flavour=["sync", "async"],
    key=[None, EACH_CALL],
)
def test_a_resumed_node_is_replayed_in_order(instrumented, flavour, key, way):
    light = []
    node = blinking(light, key, lambda: interrupt("Go on?"))
    if flavour.is_async:
        blink = node

        async def node(state):
            blink()

    graph = chain(chain(node) if way == "subgraph" else node, saver=InMemorySaver())
    invoke(flavour, graph, {"said": []}, THREAD)
    paused = graph.get_state(THREAD).config
    if way == "update_state":
        graph.update_state(THREAD, {"said": ["edited"]})
    if way in ("update_state", "time_travel"):
        invoke(flavour, graph, None, paused if way == "time_travel" else THREAD)
    restart()
    invoke(flavour, graph, Command(resume=True), THREAD)
    assert light == [True, False] * 2


@either_key
@pytest.mark.parametrize("what", ["node", "subgraph", "task", "entrypoint"])
def test_what_a_retry_policy_runs_again_is_replayed_in_order(instrumented, key, what):
    light = []
    blink = blinking(light, key, failing_once())
    if what in ("node", "subgraph"):
        graph = chain(blink if what == "node" else chain(blink), retry_policy=AT_ONCE)
    else:
        step = task(blink, retry_policy=AT_ONCE if what == "task" else None)

        @entrypoint(retry_policy=AT_ONCE if what == "entrypoint" else None)
        def graph(given):
            return step().result()

    graph.invoke({"said": []})
    assert light == [True, False] * 2


def test_a_retried_entrypoint_replays_the_tasks_that_it_had_finished(instrumented, flavour):
    light, fail = [], failing_once()
    switch = task(verified(key=EACH_CALL)(switching(light)))

    def blink(given):
        [switch(on).result() for on in (True, True, False)]
        fail()

    async def blink_async(given):
        [await switch(on) for on in (True, True, False)]
        fail()

    invoke(flavour, entrypoint(retry_policy=AT_ONCE)(blink_async if flavour.is_async else blink), 1)
    assert light == [True, True, False]


def test_a_node_that_waits_for_eight_days_is_replayed(instrumented, trueact_sandbox):
    light = []
    graph = chain(blinking(light, None, lambda: interrupt("Go on?")), saver=InMemorySaver())
    with trueact.run("job"):  # Still open while the person thinks.
        graph.invoke({"said": []}, THREAD)
        trueact_sandbox.sleep(8 * 86400)
        assert trueact.calls.purge() == 0
        graph.invoke(Command(resume=True), THREAD)
    assert light == [True, False] * 2


def test_a_model_that_loops_across_a_crash_never_confirms():
    bank, charge = Bank(), [Use("charge", {"order": "a"})]
    script = [charge, RuntimeError("HTTP 500"), charge, charge, "Done."]
    agent = prebuilt("instrument", [charging(bank)], script, checkpointer=InMemorySaver())
    with pytest.raises(RuntimeError):
        agent.invoke(pay(), THREAD)
    agent.invoke(None, THREAD)
    assert len(bank.charges) == 1


# Code that asks anew


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_later_node_is_no_replay(instrumented, is_paused):
    light = []
    switch = verified(switching(light))
    wait = lambda state: interrupt("Go on?") and None if is_paused else None  # noqa: E731
    nodes = saying(switch, True), saying(switch, False), wait, saying(switch, True)
    graph = chain(*nodes, saver=InMemorySaver())
    state = graph.invoke({"said": []}, THREAD)
    state = graph.invoke(Command(resume=True), THREAD) if is_paused else state
    assert (light, state["said"]) == ([True, False], ["on", "off", "repeated"])


def test_each_round_of_a_loop_asks_anew(instrumented):
    bank = Bank()
    charge = bank_tool(bank, key=EACH_CALL)

    def node(state):
        receipt = charge("a")
        interrupt("Again?")
        return Command(update={"said": [receipt]}, goto="n0" if len(state["said"]) < 2 else END)

    graph = chain(node, saver=InMemorySaver())
    for given in ({"said": []}, *[Command(resume=True)] * 3):
        state = graph.invoke(given, THREAD)
    assert state["said"] == ["receipt-1", "receipt-2", "receipt-3"]


def bank_tool(bank, **options):
    @verified(**options)
    def charge(order: str) -> str:
        return bank.charge(order)

    return charge


# Branches


@pytest.mark.parametrize("way", ["send", "edges"])
def test_a_branch_is_a_scope_through_a_resume(instrumented, flavour, way):
    bank = Bank()
    say = saying(bank_tool(bank), "a")

    def branch(state):
        said = say(state)
        interrupt("Go on?")
        return said

    graph = StateGraph(State).add_node("left", branch).add_node("right", branch)
    if way == "send":
        graph.add_conditional_edges(START, lambda state: [Send("left", state)] * 2)
    else:
        graph.add_edge(START, "left").add_edge(START, "right")
    graph = graph.compile(InMemorySaver())
    for pause in invoke(flavour, graph, {"said": []}, THREAD)["__interrupt__"]:
        restart()
        state = invoke(flavour, graph, Command(resume={pause.id: True}), THREAD)
    assert (len(bank.charges), sorted(state["said"])) == (1, ["receipt-1", "repeated"])


@pytest.mark.parametrize("is_parallel", [False, True], ids=["in_turn", "at_once"])
def test_tasks_are_branches_only_side_by_side(instrumented, is_parallel):
    bank = Bank()
    say = saying(bank_tool(bank), "a")

    @task
    async def branch():
        return say(None)["said"][0]

    @entrypoint()
    async def graph(given):
        started = (branch() for _ in range(3))
        return [await each for each in (list(started) if is_parallel else started)]

    again = "repeated" if is_parallel else "receipt-1"
    assert (sorted(asyncio.run(graph.ainvoke(1))), len(bank.charges)) == (
        ["receipt-1", again, again],
        1,
    )


def test_plain_subgraphs_in_sequence_are_no_scopes(instrumented):
    bank = Bank()
    inner = chain(saying(bank_tool(bank), "a"))
    state = chain(inner, lambda state: inner.invoke({"said": []})).invoke({"said": []})
    assert state["said"] == ["receipt-1"] * 2


class Shop(MessagesState):
    shop: str


def crediting(credits, source):
    def from_state(order: str, state: Annotated[dict, InjectedState]) -> str:
        return credits.append(state["shop"])

    def from_field(order: str, shop: Annotated[str, InjectedState("shop")]) -> str:
        return credits.append(shop)

    def from_config(order: str, settings: RunnableConfig) -> str:
        return credits.append(settings["configurable"]["shop"])

    def from_runtime(order: str, runtime: ToolRuntime) -> str:
        return credits.append(runtime.config["configurable"]["shop"])

    return locals()[f"from_{source}"]


def clerk_of(form, credits, source, by):
    function = crediting(credits, source)
    function = verified(function) if by == "decorator" else function
    options = {"policies": {"credit": Policy()}}
    if form == "instrument":
        trueact.instrument(**options)
    middleware = [TrueactMiddleware(**options)] if form == "native" else []
    tools = [tool("credit", description="Credit a shop.")(function)]

    def build():
        model = ScriptedModel(script=[[CREDIT], "Done."])
        return create_agent(model, tools, middleware=middleware, state_schema=Shop)

    return lambda shop: build().invoke(pay() | {"shop": shop}, {"configurable": {"shop": shop}})


@covering(
    source=["state", "field", "config", "runtime"],
    by=["decorator", "policy"],
    form=["instrument", "native"],
)
def test_the_applications_context_tells_sub_agents_apart_and_langgraphs_does_not(form, by, source):
    credits = []
    clerk = clerk_of(form, credits, source, by)

    @tool
    def make_amends(shop: str) -> str:
        """Credit a shop."""
        return clerk(shop)["messages"][-2].text

    script = [[Use("make_amends", {"shop": shop})] for shop in ("north", "south", "south")]
    options = {"policies": {"credit": Policy()}, "checkpointer": InMemorySaver()}
    state = prebuilt(form, [make_amends], [*script, "Done."], **options).invoke(pay(), THREAD)
    assert credits == ["north", "south"]
    assert "by another agent" in state["messages"][-2].text


@pytest.mark.parametrize("way", ["send", "loop", "tasks"])
def test_each_agent_that_a_graph_starts_is_a_scope(way):
    credits, shops = [], ["north", "south", "south"]
    clerk = clerk_of("instrument", credits, "state", "decorator")
    if way == "send":
        graph = StateGraph(State).add_node("clerk", lambda shop: clerk(shop) and None)
        graph.add_conditional_edges(START, lambda state: [Send("clerk", each) for each in shops])
        graph = graph.compile()
    elif way == "loop":
        graph = chain(lambda state: [*map(clerk, shops)] and None)
    else:

        @task
        def work(shop):
            clerk(shop)

        @entrypoint()
        def graph(given):
            return [each.result() for each in [*map(work, shops)]]

    graph.invoke({"said": []})
    assert sorted(credits) == shops[:2]


# Replies


@hooked
@pytest.mark.parametrize("retrier", ["on_errors", "always"])
def test_a_retry_middleware_never_confirms(form, retrier):
    light = []
    if form == "instrument":
        trueact.instrument()

    @wrap_tool_call
    def thrice(request, handler):
        return [handler(request) for _ in range(3)][-1]

    middleware = [TrueactMiddleware()] if form == "native" else []
    middleware.append(thrice if retrier == "always" else ToolRetryMiddleware(initial_delay=0))
    model = ScriptedModel(script=[[ON], [OFF], [ON], "Done."])
    create_agent(model, [tool(verified(switching(light)))], middleware=middleware).invoke(pay())
    assert (light, kinds(model.shown)[-1]) == ([True, False], "repeated")


@pytest.mark.parametrize("where", ["one_node", "two_nodes"])
def test_a_model_confirms_in_a_tool_loop_of_the_users_own(instrumented, where):
    light = []
    switch = tool(verified(switching(light)))
    model = ScriptedModel(script=[[ON], [OFF], [ON], [ON], "Done."])

    def ask(state):
        return {"said": [model.invoke(state["said"])]}

    def use(state):
        return {"said": [switch.invoke(call) for call in state["said"][-1].tool_calls]}

    def loop(state):
        while model.script:
            state["said"] += ask(state)["said"]
            state["said"] += use(state)["said"]

    (chain(loop) if where == "one_node" else chain(*[ask, use] * 5)).invoke({"said": ["Blink."]})
    assert light == [True, False, True]
    assert kinds(model.shown) == ["done", "done", "repeated", "done"]


@hooked
def test_a_tool_with_an_artifact_is_told_repeated_in_words(form):
    light = []

    @tool(response_format="content_and_artifact")
    @verified
    def switch(on: bool) -> tuple[str, dict]:
        """Switch the light."""
        light.append(on)
        return "switched", {"on": on}

    agent = prebuilt(form, [switch], [[ON], [OFF], [ON], "Done."])
    told = asyncio.run(agent.ainvoke(pay()))["messages"][-2]
    assert (light, told.status, told.artifact) == ([True, False], "success", None)
    assert "was done earlier" in told.text
