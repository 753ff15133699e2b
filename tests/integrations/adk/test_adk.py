"""ADK's own traps. The conformance suite covers what all frameworks share."""

import asyncio
import functools
import json
import threading

import pytest

import trueact
from tests.integrations.adk.adapter import RealAgent, said, text_of
from tests.integrations.adk.scripted import Scripted
from tests.integrations.contract import Use
from tests.integrations.covering import covering
from tests.integrations.examples import run_example
from tests.integrations.mcp.books import Books
from tests.support.bank import Bank, charging
from tests.support.wording import REPEAT
from trueact import Policy, verified

pytest_plugins = ["tests.support.telemetry"]

CHARGE, SHIP = Use("charge", {"order": "a"}), Use("ship", {"order": "a"})
DOUBT = "may or may not"
FORMS = ["instrument", "plugin"]


@pytest.fixture(params=FORMS)
def build(request):
    def build(*tools, options=None, **settings):
        if request.param == "plugin":
            return RealAgent(tools, native=options or {}, **settings)
        trueact.instrument(**options or {})
        return RealAgent(tools, **settings)

    return build


def runs(telemetry):
    spans = telemetry.spans("invoke_agent")
    return [span.attributes for span in spans if "trueact.run.id" in span.attributes]


def outcomes(telemetry):
    return [run.get("trueact.outcome") for run in runs(telemetry)]


def scripted(*script):
    return Scripted(script=list(script))


# Pauses and resumes


@covering(
    ["build"],
    gate=["flag", "predicate", "context", "context_and_policy"],
    resumable=[False, True],
    build=FORMS,
)
def test_a_gated_and_an_ungated_call_run_once_each(build, telemetry, gate, resumable):
    from google.adk.tools import FunctionTool, ToolContext

    bank, warehouse, checked = Bank(), Bank(), []

    def has_shipped(order, result=None):
        checked.append(result)
        return warehouse.exists(order)

    def ship(order: str, asker: ToolContext) -> str:
        """Ship an order."""
        if not asker.tool_confirmation:
            asker.request_confirmation(hint="Ship it?")
            asker.actions.skip_summarization = True
            return "placeholder"
        return warehouse.charge(order)

    policy = Policy(postcondition=has_shipped, settle=0)
    ask = {"flag": True, "predicate": lambda order, asker: True}.get(gate, False)
    function = ship if gate == "context_and_policy" else verified(policy)(ship)
    agent = build(
        verified(charging(bank)),
        FunctionTool(function, require_confirmation=ask),
        options={"policies": {"ship": policy}, "disclose": True},
        resumable=resumable,
    )
    assert agent.ask("Pay and ship.", [[CHARGE, SHIP]]).answer is None
    assert (len(bank.charges), len(warehouse.charges), any(checked)) == (1, 0, False)

    repeats = [] if ask else [[SHIP]]  # ADK's own gate would ask again.
    transcript = agent.approve([*repeats, "Done."])
    assert (len(bank.charges), len(warehouse.charges), transcript.answer) == (1, 1, "Done.")
    replayed = [each.text for each in transcript.results if REPEAT in each.text]
    assert ["receipt-1" in text for text in replayed] == [True] * len(repeats)
    assert "placeholder" not in checked
    assert outcomes(telemetry) == [None, "success"]
    assert len({run["trueact.run.id"] for run in runs(telemetry)}) == 1


@pytest.mark.parametrize("by", ["decorator", "policy"])
def test_the_placeholder_of_a_tool_that_asks_for_a_login_is_not_stored(build, telemetry, by):
    from fastapi.openapi.models import APIKey
    from google.adk.auth import AuthConfig
    from google.adk.tools import ToolContext

    bank = Bank()
    login = AuthConfig(auth_scheme=APIKey(**{"in": "header", "name": "key"}))

    def charge(order: str, context: ToolContext) -> str:
        """Charge an order."""
        if context.get_auth_response(login) is None:
            context.request_credential(login)
            return "placeholder"
        return bank.charge(order)

    tool = verified(charge) if by == "decorator" else charge
    agent = build(tool, options={"policies": {"charge": Policy()}})
    assert agent.ask("Pay.", [[CHARGE]]).answer is None
    request = [call for event in agent.events for call in event.get_function_calls()][-1]
    secret = {"authType": "apiKey", "apiKey": "made-up"}
    config = request.args["authConfig"] | {"exchangedAuthCredential": secret}
    reply = said(function_response={"id": request.id, "name": request.name, "response": config})
    assert agent.send(["Done."], new_message=reply).answer == "Done."
    assert (len(bank.charges), outcomes(telemetry)) == (1, [None, "success"])


def test_a_rejected_call_does_not_run(build):
    bank = Bank()
    agent = build(verified(charging(bank)), gated=("charge",))
    agent.ask("Pay.", [[CHARGE]])
    assert agent.approve(["I did not."], confirmed=False).answer == "I did not."
    assert not bank.requests


class Death(BaseException):
    """Stands for the end of the process."""


@pytest.mark.parametrize("is_protected", [True, False])
def test_a_resumable_app_that_is_cut_off_mid_tool_charges_once(telemetry, is_protected):
    bank = Bank()

    async def charge(order: str) -> str:
        """Charge an order."""
        receipt = bank.charge(order)
        if not saved:
            saved.append(await sessions.get_session(app_name="shop", **agent.ids))
            raise Death
        return receipt

    if is_protected:
        trueact.instrument()
        charge = verified(postcondition=bank.exists, settle=0)(charge)
    saved, agent = [], RealAgent([charge], resumable=True)
    sessions = agent.runner.session_service
    with pytest.raises(Death):
        agent.ask("Pay.", [[CHARGE]])
    sessions.sessions["shop"]["ada"]["chat"] = saved[0]  # What a crash would have left.

    invocation = saved[0].events[-1].invocation_id
    assert agent.send(["Done."], invocation_id=invocation).answer == "Done."
    assert len(bank.charges) == (1 if is_protected else 2)
    assert [run["trueact.run.id"] for run in runs(telemetry)] == [invocation] * 2 * is_protected


def test_each_reply_to_an_agent_in_task_mode_is_a_new_run(build):
    bank = Bank()
    agent = build(verified(charging(bank)), root=lambda clerk: clerk.clone({"mode": "task"}))
    invocations = set()
    for _ in range(2):
        agent.ask("Pay.", [[CHARGE], "Anything else?"])
        invocations |= {event.invocation_id for event in agent.events}
    assert (len(invocations), len(bank.charges)) == (1, 2)


# Identity


@pytest.mark.parametrize("by", ["decorator", "policy"])
def test_the_context_under_any_name_and_unvalidated_arguments_leave_identity_alone(build, by):
    from google.adk.tools import ToolContext

    seen = []

    def charge(amount: int, whatever: ToolContext, memo: str = "") -> str:
        """Charge an amount."""
        seen.append((amount, whatever.function_call_id))
        return "receipt"

    tool = verified(charge) if by == "decorator" else charge
    uses = [{"amount": "1"}, {"amount": 1, "memo": ""}, {"amount": 1.0}, {"amount": 2}]
    script = [[Use("charge", each, id=f"call_{n}")] for n, each in enumerate(uses)]
    build(tool, options={"policies": {"charge": Policy()}}).ask("Pay.", [*script, "Done."])
    assert seen == [("1", "call_0"), (2, "call_3")]


@pytest.mark.parametrize(
    ("first", "second", "charges"),
    [
        ({}, {}, 1),
        ({}, {"user": "bob"}, 2),
        ({}, {"app": "other"}, 2),
        ({"user": "a/b", "conversation": "c"}, {"user": "a", "conversation": "b/c"}, 2),
    ],
)
def test_sessions_that_share_only_an_id_stay_apart(build, first, second, charges):
    bank = Bank()
    charge = verified(key=trueact.Key("order", scope="conversation"))(charging(bank))
    for owner in (first, second):
        build(charge, **owner).ask("Pay.", [[CHARGE], "Done."])
    assert len(bank.charges) == charges


# Several agents


@pytest.mark.parametrize("way", ["transfer", "agent_tool", "agent_tool_without_plugins"])
def test_agents_that_work_on_one_message_share_its_run(build, telemetry, way):
    from google.adk.agents import LlmAgent
    from google.adk.tools import AgentTool

    bank = Bank()
    charge = charging(bank)

    def root(clerk):
        if way == "transfer":
            model = scripted([CHARGE], [Use("transfer_to_agent", {"agent_name": "clerk"})])
            return LlmAgent(name="boss", model=model, tools=[charge], sub_agents=[clerk])
        model = scripted([CHARGE], [Use("clerk", {"request": "Pay."})], "Done.")
        helper = AgentTool(clerk, include_plugins=way == "agent_tool")
        return LlmAgent(name="boss", model=model, tools=[charge, helper])

    agent = build(charge, root=root, options={"policies": {"charge": Policy()}})
    (result,) = agent.ask("Pay.", [[CHARGE], "Done."]).results
    # After a transfer the clerk has the history. As a tool it has not seen the first call.
    told, outcome = (REPEAT, "success") if way == "transfer" else ("by another agent", "reported")
    assert (len(bank.charges), told in result.text) == (1, True)
    assert outcomes(telemetry) == [outcome]


def test_a_policy_for_every_tool_does_not_replay_a_transfer(build):
    from google.adk.agents import LlmAgent

    def to(name):
        return [Use("transfer_to_agent", {"agent_name": name})]

    def root(clerk):
        model = scripted(to("clerk"), to("clerk"), "The transfer did not happen.")
        return LlmAgent(name="boss", model=model, sub_agents=[clerk])

    agent = build(root=root, options={"policies": {"*": Policy()}})
    assert agent.ask("Pay.", [to("boss"), "Done."]).answer == "Done."


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_last_agent_of_a_sequence_discloses_too(build, telemetry):
    from google.adk.agents import LlmAgent, SequentialAgent

    def root(clerk):
        writer = LlmAgent(name="writer", model=scripted("All done."))
        return SequentialAgent(name="steps", sub_agents=[clerk, writer])

    agent = build(verified(charging(Bank("lost_reply"))), root=root, options={"disclose": True})
    answer = agent.ask("Pay.", [[CHARGE], "Paid."]).answer
    assert (answer.startswith("All done."), answer.count(DOUBT)) == (True, 1)
    assert outcomes(telemetry) == ["reported"]


def test_a_workflows_tool_node_is_protected_and_its_failure_disclosed(build, telemetry):
    from google.adk.tools import FunctionTool
    from google.adk.workflow import Workflow

    bank = Bank("lost_reply")

    def order(node_input):
        return {"order": "a"}

    flow = Workflow(name="flow", edges=[("START", order, FunctionTool(charging(bank)))])
    agent = build(root=lambda _: flow, options={"policies": {"charge": Policy()}, "disclose": True})
    assert agent.ask("Pay.", []).answer.count(DOUBT) == 1
    assert (len(bank.charges), outcomes(telemetry)) == (1, ["reported"])


@pytest.mark.parametrize("is_data", [False, True])
def test_the_notice_is_in_the_output_key_of_a_workflows_agent(is_data):
    from google.adk.workflow import Workflow

    from tests.integrations.adk.test_adk_sessions import WithNotice

    def root(clerk):
        clerk.output_key, clerk.output_schema = "said", WithNotice if is_data else None
        return Workflow(name="flow", edges=[("START", clerk)])

    agent = RealAgent([verified(charging(Bank("lost_reply")))], root=root, native={})
    answer = agent.ask("Pay.", [[CHARGE], '{"text": "Done."}' if is_data else "Done."]).answer
    assert answer.count(DOUBT) == str(agent.session().state["said"]).count(DOUBT) == 1
    assert agent.stored()[-1] == answer


def test_a_workflows_tool_node_raises_for_a_lost_result(build):
    from google.adk.tools import FunctionTool
    from google.adk.workflow import Workflow

    bank = Bank("lost_reply")
    charge = FunctionTool(verified(postcondition=bank.exists, settle=0)(charging(bank)))

    def order(node_input):
        return {"order": "a"}

    flow = Workflow(name="flow", edges=[("START", order, charge)])
    with pytest.raises(trueact.ResultLost):
        build(root=lambda _: flow).ask("Pay.", [])
    assert len(bank.charges) == 1


def test_a_workflows_replayed_node_takes_the_route_that_it_took():
    from google.adk.agents import Context
    from google.adk.workflow import Workflow

    bank, shipped = Bank(), []

    @verified
    def pay(ctx: Context) -> str:
        ctx.route = "paid"
        return bank.charge("a")

    def ship(node_input):
        shipped.append(node_input)

    for _ in range(2):
        flow = Workflow(name="flow", edges=[("START", pay), (pay, {"paid": ship})])
        with trueact.run("job"):
            RealAgent([], root=lambda _, flow=flow: flow).ask("Pay.", [])
    assert shipped == ["receipt-1"] * 2


# Errors and the event loop


@pytest.mark.parametrize("is_hooked", [True, False])
def test_a_failure_does_not_cancel_its_parallel_sibling(is_hooked):
    bank, warehouse = Bank("lost_reply"), Bank()

    async def ship(order: str) -> str:
        """Ship an order, well after the charge has failed."""
        while not (is_hooked and run.calls):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        return warehouse.charge(order)

    agent = RealAgent([verified(charging(bank)), ship], native={} if is_hooked else None)
    with trueact.run() as run:
        if is_hooked:
            results = agent.ask("Pay and ship.", [[SHIP, CHARGE], "Done."]).results
            assert [each.is_error for each in results] == [False, True]
        else:
            with pytest.raises(trueact.InDoubt):
                agent.ask("Pay and ship.", [[SHIP, CHARGE], "Done."])
    assert len(warehouse.charges) == is_hooked


@pytest.mark.parametrize("form", ["function", "partial", "thread_pool"])
def test_a_sync_tool_that_waits_out_settle_leaves_the_event_loop_free(build, form):
    from google.adk.agents.run_config import RunConfig, ToolThreadPoolConfig

    bank, loops, threads = Bank("lost_request"), [], []

    def find(order):
        threads.append(threading.current_thread().name)
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loops[0]).result(20)
        return bank.find(order)

    async def locate() -> None:
        """Find the event loop."""
        loops.append(asyncio.get_running_loop())

    charge = verified(postcondition=find, settle=0.2)(charging(bank))
    if form == "partial":
        charge = functools.update_wrapper(functools.partial(charge), charge)
        del charge.__wrapped__
    pool = ToolThreadPoolConfig() if form == "thread_pool" else None
    results = (
        build(charge, locate)
        .send(
            [[Use("locate", {})], [CHARGE], "Done."],
            new_message=said(text="Pay."),
            run_config=RunConfig(tool_thread_pool_config=pool),
        )
        .results
    )
    assert (len(bank.requests), len(bank.charges), results[-1].is_error) == (2, 1, False)
    assert {name.startswith("adk_tool") for name in threads} == {form == "thread_pool"}


@pytest.mark.parametrize("by", ["decorator", "policy", "neither"])
def test_a_result_with_a_truthy_error_is_a_failure(build, telemetry, by):
    replies = [{"error": "no funds"}, {"error": None, "receipt": 1}]

    def charge(order: str) -> dict:
        """Charge an order."""
        return replies.pop(0)

    options = {"policies": {"charge": Policy()} if by == "policy" else {}}
    agent = build(verified(charge) if by == "decorator" else charge, options=options)
    results = agent.ask("Pay.", [[CHARGE], [CHARGE], "Done."]).results
    assert [json.loads(each.text) for each in results] == [
        {"error": "no funds"},
        {"error": None, "receipt": 1},
    ]
    spans = telemetry.spans("execute_tool")
    assert [span.attributes["trueact.outcome"] for span in spans] == ["reported", "success"]


def test_a_call_that_lacks_an_argument_gets_adks_own_answer(build):
    bank = Bank()
    agent = build(charging(bank), options={"policies": {"*": Policy()}})
    (result,) = agent.ask("Pay.", [[Use("charge", {})], "Done."]).results
    assert ("mandatory" in result.text, bank.requests) == (True, [])


def test_an_agents_own_callback_still_stops_a_tool(build):
    bank = Bank()

    def root(clerk):
        return clerk.clone({"before_tool_callback": lambda **_: {"error": "forbidden"}})

    agent = build(verified(charging(bank)), root=root)
    (result,) = agent.ask("Pay.", [[CHARGE], "Done."]).results
    assert ("forbidden" in result.text, bank.requests) == (True, [])


# Tools that are not plain functions


@pytest.mark.parametrize("kind", ["class", "generator"])
def test_a_policy_protects_other_kinds_of_tool(build, kind):
    from google.adk.tools import BaseTool
    from google.genai.types import FunctionDeclaration

    bank = Bank()

    class Charge(BaseTool):
        def _get_declaration(self):
            amount = {"type": "OBJECT", "properties": {"order": {"type": "INTEGER"}}}
            return FunctionDeclaration(name=self.name, parameters=amount)

        async def run_async(self, *, args, tool_context):
            return bank.charge(args["order"])

    async def charge(order: int):
        """Charge an order."""
        yield bank.charge(order)

    tool = Charge(name="charge", description="Charge an order.") if kind == "class" else charge
    script = [[Use("charge", {"order": 1})], [Use("charge", {"order": "1"})], "Done."]
    results = build(tool, options={"policies": {"charge": Policy()}}).ask("Pay.", script).results
    assert (len(bank.charges), REPEAT in results[-1].text) == (1, True)


def toolset_of(books, **options):
    from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
    from mcp import StdioServerParameters

    program, *arguments = books.stall()
    server = StdioServerParameters(command=program, args=arguments)
    connection = StdioConnectionParams(server_params=server, timeout=90)
    return McpToolset(connection_params=connection, **options)


@covering(["build"], prefix=[None, "bank"], build=FORMS)
def test_a_policy_protects_an_mcp_toolset(build, telemetry, tmp_path, prefix):
    books, name = Books(tmp_path), "bank_charge" if prefix else "charge"
    toolset = toolset_of(books, tool_name_prefix=prefix)
    policy = Policy(postcondition=lambda order: bool(books.charges(order)), settle=0)
    agent = build(toolset, options={"policies": {"*charge": policy}})
    uses = [{"order": "a"}, {"order": "a", "amount": 10}, {"order": "declined"}]
    agent.model.script = [*([Use(name, each)] for each in uses), "Done."]

    async def work():
        async with agent.runner:
            async for _ in agent.runner.run_async(**agent.ids, new_message=said(text="Pay.")):
                pass

    with trueact.chaos.inject("lost_reply:times=1"):
        asyncio.run(work())
    lost, repeated, declined = agent.model.shown
    assert (books.charges("a"), books.charges("declined")) == (["receipt-1"], [])
    assert (lost.is_error, REPEAT in repeated.text) == (False, True)
    assert json.loads(declined.text)["isError"] is True
    spans = telemetry.spans("execute_tool")
    assert [s.attributes["trueact.outcome"] for s in spans] == ["success", "success", "reported"]


# Spans, streams and answers


def test_adks_spans_are_enriched_and_the_merged_one_has_no_outcome(build, telemetry):
    agent = build(verified(charging(Bank())))
    agent.ask("Pay.", [[CHARGE, Use("charge", {"order": "b"})], "Done."])
    spans = telemetry.spans("execute_tool")
    assert [(span.name, span.attributes.get("trueact.outcome")) for span in spans] == [
        ("execute_tool charge", "success"),
        ("execute_tool charge", "success"),
        ("execute_tool (merged)", None),
    ]
    by_id, span = {each.context.span_id: each for each in telemetry.spans()}, spans[0]
    assert span.attributes["gen_ai.tool.type"] == "FunctionTool"
    while not (span.name.startswith("invoke_agent") and "trueact.run.id" in span.attributes):
        span = by_id[span.parent.span_id]
    assert span.attributes["gen_ai.conversation.id"] == "chat"


def test_a_stream_that_is_left_early_does_not_join_the_next_message(build, telemetry, caplog):
    bank = Bank()
    agent = build(verified(charging(bank)))

    async def work():
        streams = []
        for _ in range(2):
            agent.model.script = [[CHARGE], "Done."]
            streams.append(agent.runner.run_async(**agent.ids, new_message=said(text="Pay.")))
            async for event in streams[-1]:
                if event.is_final_response():
                    break
        for stream in streams:
            await asyncio.ensure_future(stream.aclose())

    asyncio.run(work())
    assert (len(bank.charges), outcomes(telemetry)) == (2, ["success"] * 2)
    assert "Failed to detach context" not in caplog.text


@pytest.mark.parametrize("how", ["cancel", "abort_signal"])
def test_a_run_that_is_cut_off_is_aborted(build, telemetry, how):
    signal, tasks = asyncio.Event(), []

    @verified
    async def charge(order: str) -> str:
        """Charge an order."""
        signal.set() if how == "abort_signal" else tasks[0].cancel()
        await asyncio.sleep(100)

    agent = build(charge)
    agent.model.script = [[CHARGE]]

    async def consume():
        message = said(text="Pay.")
        async for _ in agent.runner.run_async(
            **agent.ids, new_message=message, abort_signal=signal
        ):
            pass

    async def work():
        tasks.append(asyncio.create_task(consume()))
        await asyncio.wait(tasks)

    asyncio.run(work())
    assert outcomes(telemetry) == ["aborted"]


def test_the_notice_is_saved_in_the_session_after_other_plugins_and_json_still_parses(build):
    from google.adk.plugins import BasePlugin

    class Replacing(BasePlugin):
        async def on_event_callback(self, *, invocation_context, event):
            return event.model_copy()

    charge = verified(charging(Bank("lost_reply")))
    agent = build(charge, options={"disclose": True}, plugins=[Replacing("replacing")])
    agent.ask("Pay.", [[CHARGE], '{"paid": true}'])
    session = asyncio.run(agent.runner.session_service.get_session(app_name="shop", **agent.ids))
    answer = json.loads(text_of(session.events[-1]))
    assert (answer["paid"], answer["notice"].count(DOUBT)) == (True, 1)


def test_a_plugin_leaves_other_runners_alone_and_outlasts_uninstrument():
    bank = Bank()
    trueact.instrument()
    native = RealAgent([charging(bank)], native={"policies": {"charge": Policy()}})
    trueact.uninstrument()
    for agent, total in ((native, 1), (RealAgent([charging(bank)]), 3)):
        agent.ask("Pay.", [[CHARGE], [CHARGE], "Done."])
        assert len(bank.charges) == total


@pytest.mark.parametrize(
    ("chaos", "refunds", "is_disclosed"), [("lost_reply", 1, False), ("no_op", 0, True)]
)
def test_the_example_under_chaos(chaos, refunds, is_disclosed):
    out = run_example("adk_agent.py", chaos=chaos)
    assert out.endswith(f"Refunds made: {refunds}\n")
    assert ("did not go through" in out) == is_disclosed


def test_the_notice_is_in_the_output_key_and_in_text_that_only_begins_like_json(build):
    charge = verified(charging(Bank("lost_reply")))
    agent = build(charge, options={"disclose": True})
    agent.runner.agent.output_key = "answer"
    agent.ask("Pay.", [[CHARGE], "[Order a](/a) is paid."])
    session = asyncio.run(agent.runner.session_service.get_session(app_name="shop", **agent.ids))
    assert DOUBT in session.events[-1].content.parts[0].text
    assert DOUBT in session.state["answer"]
