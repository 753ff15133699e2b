"""Workflow nodes that ADK runs again, and its branches."""

import asyncio

import pytest

import trueact
from tests.integrations.adk.adapter import RealAgent, said
from tests.integrations.adk.test_adk import CHARGE, build, scripted, toolset_of  # noqa: F401
from tests.integrations.contract import Use
from tests.integrations.mcp.books import Books
from tests.integrations.restart import restart
from tests.integrations.test_identity import CREDIT, EACH_CALL, kinds, switching
from tests.support.bank import Bank, charging
from trueact import Policy, Repeated, verified

either_key = pytest.mark.parametrize("key", [None, EACH_CALL], ids=["default", "each_call"])


@pytest.fixture
def flow(build):  # noqa: F811
    from google.adk.workflow import Workflow

    def flow(*edges, **settings):
        return build(root=lambda _: Workflow(name="flow", edges=list(edges)), **settings)

    return flow


def node(name, function, **options):
    from google.adk.workflow import FunctionNode

    return FunctionNode(name=name, func=function, **options)


def saying(name, said, function, *args):
    def call():
        try:
            said.append(function(*args))
        except Repeated:
            said.append("repeated")

    return node(name, call)


def checked(light, key):
    check = verified(key=key, postcondition=lambda on: light[-1:] == [on], settle=0)
    return check(switching(light))


@either_key
def test_a_retried_node_is_replayed_in_order(flow, key):
    from google.adk.workflow import RetryConfig

    light, failures = [], [ConnectionError()]
    switch = checked(light, key)

    def blink():
        switch(True), switch(False), switch(True)
        if failures:
            raise failures.pop()
        switch(False)

    retry = RetryConfig(max_attempts=2, initial_delay=0, jitter=0)
    flow(("START", node("blink", blink, retry_config=retry))).ask("Blink.", [])
    assert light == [True, False] * 2


@either_key
def test_a_node_that_resumes_after_eight_days_is_replayed_in_order(flow, key, trueact_sandbox):
    from google.adk.events import RequestInput

    light = []
    switch = checked(light, key)

    async def blink(ctx):
        switch(True), switch(False), switch(True)
        if not ctx.resume_inputs:
            yield RequestInput(interrupt_id="go", message="Go on?")
            return
        switch(False)

    agent = flow(("START", node("blink", blink, rerun_on_resume=True)), resumable=True)
    agent.ask("Blink.", [])
    trueact_sandbox.sleep(8 * 86400)
    assert trueact.calls.purge() == 0
    restart()
    answer = {"id": "go", "name": "adk_request_input", "response": {"result": "yes"}}
    agent.send([], new_message=said(function_response=answer))
    assert light == [True, False] * 2


def test_a_later_node_is_no_replay_and_no_scope(flow):
    light, said = [], []
    switch = verified(switching(light))
    steps = enumerate((True, True, False, True))
    flow(("START", *(saying(f"n{at}", said, switch, on) for at, on in steps))).ask("Blink.", [])
    assert (light, said) == ([True, False], ["on", "on", "off", "repeated"])


def test_each_round_of_a_loop_asks_anew(flow):
    bank = Bank()
    charge = verified(key=EACH_CALL)(charging(bank))
    paying = node("pay", lambda: charge("a"))

    async def loop(ctx):
        for _ in range(3):
            await ctx.run_node(paying)

    flow(("START", node("loop", loop, rerun_on_resume=True))).ask("Pay thrice.", [])
    assert len(bank.charges) == 3


def test_a_retried_tool_node_is_a_replay(flow):
    from google.adk.plugins import BasePlugin
    from google.adk.tools import FunctionTool
    from google.adk.workflow import RetryConfig
    from google.adk.workflow import node as as_node

    bank, failures = Bank(), [ConnectionError()]

    class FailsOnce(BasePlugin):
        async def after_tool_callback(self, **_):
            if failures:
                raise failures.pop()

    charge = FunctionTool(verified(key=EACH_CALL)(charging(bank)))
    charge = as_node(charge, retry_config=RetryConfig(max_attempts=2, initial_delay=0, jitter=0))
    edge = "START", node("order", lambda: {"order": "a"}), charge
    flow(edge, plugins=[FailsOnce(name="fails")]).ask("Pay.", [])
    assert (len(bank.charges), failures) == (1, [])


def test_each_lane_of_a_fan_out_is_a_scope(flow):
    bank, said = Bank(), []
    charge = verified(charging(bank))
    flow(("START", tuple(saying(name, said, charge, "a") for name in "xy"))).ask("Pay.", [])
    assert (len(bank.charges), sorted(said)) == (1, ["receipt-1", "repeated"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("way", ["parallel", "workflow", "single_turn", "sequence"])
def test_agents_that_do_not_see_each_others_calls_are_scopes(build, way):  # noqa: F811
    from google.adk.agents import LlmAgent, ParallelAgent, SequentialAgent
    from google.adk.workflow import Workflow

    bank, use = Bank(), Use("charge", CHARGE.arguments, "call_0")
    charge, mode = verified(charging(bank)), "single_turn" if way == "single_turn" else None
    models = {name: scripted([use], "Done.") for name in "xy"}
    agents = [LlmAgent(name=n, model=m, tools=[charge], mode=mode) for n, m in models.items()]
    if way == "workflow":
        root = Workflow(name="flow", edges=[("START", *agents)])
    elif way == "single_turn":
        script = [[Use(name, {"request": "Pay."})] for name in models]
        root = LlmAgent(name="boss", model=scripted(*script, "Done."), sub_agents=agents)
    else:
        root = (ParallelAgent if way == "parallel" else SequentialAgent)(
            name="r", sub_agents=agents
        )
    build(root=lambda _: root).ask("Pay.", [])
    told = sorted(kinds(each for model in models.values() for each in model.shown))
    assert (len(bank.charges), told[1]) == (1, "replayed" if way == "sequence" else "repeated")


def test_an_mcp_call_that_was_stored_with_no_server_is_still_found(monkeypatch, tmp_path):
    from trueact_adk import _tools

    trueact.instrument(policies={"charge": Policy(key="order")})
    books = Books(tmp_path)
    toolset = toolset_of(books)

    async def main():
        try:
            with monkeypatch.context() as before_the_upgrade:
                before_the_upgrade.setattr(_tools, "_with_server", lambda request, _: request)
                await RealAgent([toolset]).work([[CHARGE], "Done."])
            await RealAgent([toolset]).work([[CHARGE], "Done."])
        finally:
            await toolset.close()

    asyncio.run(main())
    assert len(books.charges("a")) == 1


@pytest.mark.parametrize("kind", ["function", "class"])
def test_the_sessions_user_is_whom_a_policys_tool_is_for(build, kind):  # noqa: F811
    from google.adk.tools import BaseTool
    from google.genai.types import FunctionDeclaration

    class Credit(BaseTool):
        def _get_declaration(self):
            return FunctionDeclaration(name=self.name)

        async def run_async(self, *, args, tool_context):
            return credits.append(tool_context.user_id) or "credited"

    credits, told = [], []
    tool = RealAgent.with_context(lambda given, order: credits.append("ann") or "credited")
    tool = tool if kind == "function" else Credit(name="credit", description="Credit the user.")
    for user, chat in [("ann", "monday"), ("ann", "tuesday"), ("bo", "monday")]:
        options = {"policies": {"credit": Policy(key="order")}}
        agent = build(tool, options=options, user=user, conversation=chat)
        told += agent.ask("Credit me.", [[CREDIT], "Done."]).results
    assert (credits, kinds(told)) == (["ann"], ["done", "replayed", "error"])
