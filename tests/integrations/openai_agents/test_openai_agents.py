"""What is particular to the OpenAI Agents SDK. The model is scripted."""

import asyncio
import contextlib
import json

import pytest
from pydantic import BaseModel

import trueact
from tests.integrations.contract import Use
from tests.integrations.mcp.books import Books
from tests.integrations.openai_agents.adapter import RealAgent, scripted, sdk, text_of
from tests.integrations.restart import restart
from tests.support.bank import Bank, Declined, charging
from tests.support.wording import REPEAT
from trueact import Policy

pytest_plugins = ["tests.support.telemetry"]

CHARGE = Use("charge", {"order": "a"})
SHIP = Use("ship", {"order": "a"})
DOUBT = "may or may not"


class Receipt(BaseModel):
    number: str


@pytest.fixture
def agents():
    trueact.instrument()
    return sdk()


def depot(warehouse):
    def ship(order: str) -> str:
        return warehouse.charge(order)

    return ship


def ask(agent, source="Pay.", **options):
    return asyncio.run(sdk().Runner.run(agent, source, **options))


def shown(agent):
    return [text_of(item["output"]) for item in agent.model.last_call.input if "output" in item]


def runs(telemetry, attribute="trueact.outcome"):
    return [span.attributes.get(attribute) for span in telemetry.spans("invoke_agent")]


def calls(telemetry, tool):
    spans = telemetry.spans(f"execute_tool {tool}")
    return [span.attributes.get("trueact.outcome") for span in spans]


@pytest.mark.parametrize("by", ["decorator", "policy"])
def test_the_context_wrapper_is_passed_on_and_stays_out_of_identity(agents, by):
    seen = []

    def charge(context: agents.RunContextWrapper[str], order: str) -> str:
        seen.append(context.context)
        return "receipt"

    if by == "policy":
        trueact.instrument(policies={"charge": Policy()})
    tool = agents.function_tool(trueact.verified(charge) if by == "decorator" else charge)
    ask(agents.Agent("a", model=scripted([CHARGE], [CHARGE], "Done."), tools=[tool]), context="ada")
    assert seen == ["ada"]


@pytest.mark.parametrize("is_hooked", [True, False])
def test_doubt_is_explained_where_the_sdk_would_hide_it(is_hooked):
    if is_hooked:
        trueact.instrument()
    agent = RealAgent([trueact.verified(charging(Bank("lost_reply")))], mode="async")
    (result,) = agent.ask("Pay.", [[CHARGE], "Done."]).results
    assert (DOUBT in result.text) == is_hooked


def test_the_failure_error_function_gets_own_errors_and_nothing_else(agents):
    charge = trueact.verified(charging(Bank(Declined("no funds"), "lost_reply")))
    tool = agents.function_tool(charge, failure_error_function=lambda _, error: f"Oh: {error}")
    script = [Use("charge", {"order": "b"})], [CHARGE], "Done."
    ask(agent := agents.Agent("a", model=scripted(*script), tools=[tool]))
    own, doubt = shown(agent)
    assert own == "Oh: no funds"
    assert doubt.startswith("charge may or may not")


@pytest.mark.parametrize("arguments", [{"order": ["a"]}, '{"order": "a'], ids=["wrong", "cut"])
def test_bad_arguments_leave_no_doubt_under_a_policy(agents, arguments, run):
    bank = Bank()
    trueact.instrument(policies={"charge": Policy()})
    script = [[Use("charge", arguments)], [CHARGE], "Done."]
    bad, good = RealAgent([charging(bank)], mode="async").ask("Pay.", script).results
    assert (bad.is_error, good.text, len(bank.requests)) == (True, "receipt-1", 1)
    assert [call.effect for call in run.calls] == ["applied"]


def test_a_tool_with_an_output_schema_can_be_repeated_and_in_doubt(agents):
    bank = Bank("ok", "lost_reply")

    @agents.function_tool(output_type=Receipt)
    @trueact.verified
    def charge(order: str) -> Receipt:
        return Receipt(number=bank.charge(order))

    script = [CHARGE], [CHARGE], [Use("charge", {"order": "b"})], "Done."
    ask(agent := agents.Agent("a", model=scripted(*script), tools=[charge]))
    first, repeat, doubt = shown(agent)
    assert json.loads(first) == {"number": "receipt-1"}
    assert (REPEAT in repeat, "receipt-1" in repeat, DOUBT in doubt) == (True, True, True)


def test_a_repeated_image_is_still_an_image(agents):
    @agents.function_tool
    @trueact.verified
    def charge(order: str):
        return agents.ToolOutputImage(image_url="data:image/png;base64,AA==")

    ask(agent := agents.Agent("a", model=scripted([CHARGE], [CHARGE], "Done."), tools=[charge]))
    note, image = agent.model.last_call.input[-1]["output"]
    assert (note["text"], image["type"]) == (REPEAT, "input_image")


def test_a_policy_protects_a_tool_with_its_own_invoker(agents):
    bank = Bank("lost_reply")
    trueact.instrument(policies={"charge": Policy(postcondition=bank.find, settle=0)})

    async def invoke(context, text):
        return bank.charge(json.loads(text)["order"])

    schema = {"type": "object", "properties": {"order": {"type": "string"}}}
    tool = agents.FunctionTool("charge", "Charges.", schema, invoke)
    ask(agent := agents.Agent("a", model=scripted([CHARGE], [CHARGE], "Done."), tools=[tool]))
    assert (shown(agent), len(bank.charges)) == (["receipt-1", f"{REPEAT}\nreceipt-1"], 1)
    assert tool.on_invoke_tool is invoke


def test_a_call_that_the_sdk_times_out_is_not_resent(agents):
    bank = Bank()
    trueact.instrument(policies={"charge": Policy()})

    @agents.function_tool(timeout=1)
    async def charge(order: str) -> str:
        bank.charge(order)
        await asyncio.Event().wait()

    with trueact.run():  # Opens the ledger outside the time limit.
        trueact.verified(lambda: None, name="warm_up")()
    ask(agents.Agent("a", model=scripted([CHARGE], [CHARGE], "Done."), tools=[charge]))
    assert len(bank.charges) == 1


def test_a_handoff_keeps_the_run_and_the_last_agent_discloses(agents, telemetry):
    trueact.instrument()
    bank = Bank("lost_reply")
    tools = [agents.function_tool(trueact.verified(charging(bank)))]
    second = agents.Agent("second", model=scripted([CHARGE], "Done."), tools=tools)
    script = [CHARGE], [Use("transfer_to_second", {})]
    result = ask(agents.Agent("first", model=scripted(*script), tools=tools, handoffs=[second]))
    assert (result.last_agent, len(bank.charges)) == (second, 1)
    assert result.final_output.count(DOUBT) == 1
    assert runs(telemetry) == ["reported"]


@pytest.mark.parametrize("policies", [{}, {"worker": Policy()}], ids=["plain", "policy"])
def test_an_approval_inside_an_agent_tool_keeps_the_run(policies, telemetry):
    trueact.instrument(policies=policies)
    bank, warehouse = Bank(), Bank()
    tools = [trueact.verified(charging(bank)), trueact.verified(depot(warehouse))]
    agent = RealAgent(tools, mode="async", gated=("ship",), delegate=True)
    assert agent.ask("Pay.", [[CHARGE], [SHIP]]).answer is None
    assert agent.approve(["Done."]).answer == "Done."
    assert (len(bank.charges), len(warehouse.charges)) == (1, 1)
    assert calls(telemetry, "worker") == runs(telemetry) == [None, "success"]


def test_an_agent_tool_keeps_its_scope_and_replies_through_a_resume():
    trueact.instrument()
    bank = Bank()
    charge = trueact.verified(key=trueact.Key(scope="call"))(charging(bank))
    ship = trueact.verified(depot(Bank()))
    agent = RealAgent([charge, ship], mode="async", gated=("charge",), delegate=True)
    agent.ask("Pay.", [[SHIP], [CHARGE]])
    restore = agent.save()
    for _ in range(2):
        restore()
        told = agent.approve([[SHIP], "Done."]).results[-1].text
        assert (len(bank.charges), "other things have happened" in told) == (1, True)


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_state_that_is_resumed_twice_has_one_effect(agents, is_saved):
    bank = Bank()
    tool = agents.function_tool(trueact.verified(charging(bank)), needs_approval=True)
    agent = agents.Agent("a", model=scripted([CHARGE], "Done.", "Done."), tools=[tool])
    paused = ask(agent)
    for _ in range(2):
        state = paused.to_state()
        if is_saved:
            state = asyncio.run(agents.RunState.from_json(agent, state.to_json()))
        state.approve(*state.get_interruptions())
        assert ask(agent, state).final_output == "Done."
    assert len(bank.charges) == 1
    assert REPEAT in shown(agent)[0]


def test_a_saved_state_still_loads_without_trueact(agents):
    agent = RealAgent([charging(Bank())], mode="async", gated=("charge",))
    agent.ask("Pay.", [[CHARGE]])
    saved = agent.result.to_state().to_string()
    trueact.uninstrument()
    assert asyncio.run(agents.RunState.from_string(agent.agent, saved)).get_interruptions()


@pytest.mark.parametrize("way", ["conversation_id", "config", "dict"])
def test_other_sources_of_the_conversation_id(agents, telemetry, way):
    options = {
        "conversation_id": {"conversation_id": "chat"},
        "config": {"run_config": agents.RunConfig(group_id="chat")},
        "dict": {"run_config": {"group_id": "chat"}},
    }
    ask(agents.Agent("a", model=scripted("Hello.")), **options[way])
    assert runs(telemetry, "gen_ai.conversation.id") == ["chat"]


def test_a_stream_of_whole_messages_has_the_disclosure(agents):
    trueact.instrument()
    tool = agents.function_tool(trueact.verified(charging(Bank("lost_reply"))))
    agent = agents.Agent("a", model=scripted([CHARGE], "Done."), tools=[tool])

    async def read():
        return [
            agents.ItemHelpers.text_message_output(event.item)
            async for event in agents.Runner.run_streamed(agent, "Pay.").stream_events()
            if getattr(event, "name", None) == "message_output_created"
        ]

    answer, notice = asyncio.run(read())
    assert (answer, DOUBT in notice) == ("Done.", True)


def test_a_cancelled_stream_is_aborted(agents, telemetry, caplog):
    async def read():
        started = asyncio.Event()

        @agents.function_tool
        async def charge(order: str) -> str:
            started.set()
            await asyncio.Event().wait()

        agent = agents.Agent("a", model=scripted([CHARGE]), tools=[charge])
        result = agents.Runner.run_streamed(agent, "Pay.")
        await started.wait()
        result.cancel()
        await asyncio.wait([result.run_loop_task])

    asyncio.run(read())
    assert calls(telemetry, "charge") == runs(telemetry) == ["aborted"]
    assert "Failed to detach context" not in caplog.text


def shop(tmp_path, *orders, name="shop"):
    """What the model is shown by an MCP server, and the charges that the server made."""
    from agents.mcp import MCPServerStdio

    books = Books(tmp_path / name)
    books.folder.mkdir()
    program, *arguments = books.stall()
    script = [[Use("charge", {"order": order})] for order in orders]

    async def talk():
        parameters = {"command": program, "args": arguments}
        async with MCPServerStdio(parameters, True, client_session_timeout_seconds=120) as server:
            agent = sdk().Agent("a", model=scripted(*script, "Done."), mcp_servers=[server])
            await sdk().Runner.run(agent, "Pay.")
            return shown(agent)

    return asyncio.run(talk()), [
        each for each in dict.fromkeys(orders) for _ in books.charges(each)
    ]


def test_an_mcp_tool_under_a_policy(tmp_path, telemetry):
    trueact.instrument(policies={"charge": Policy()})
    results, charges = shop(tmp_path, "a", "a", "declined", "declined", "drop", "drop")
    assert charges == ["a", "declined", "drop"]
    assert results[:2] == ["receipt-1", f"{REPEAT}\nreceipt-1"]
    assert results[2:4] == ["no funds", "receipt-1"]
    assert [DOUBT in each for each in results[4:]] == [True, True]
    outcomes = ["success", "success", "reported", "success", "reported", "reported"]
    assert calls(telemetry, "charge") == outcomes


def test_two_mcp_servers_do_not_share_a_tool_of_one_name(tmp_path, run):
    trueact.instrument(policies={"charge": Policy()})
    assert [shop(tmp_path, "a", name=name)[1] for name in ("north", "south")] == [["a"], ["a"]]


def test_an_mcp_tool_with_no_policy_is_repeated_and_chaos_spoils_its_text(agents, tmp_path):
    with trueact.chaos.inject("truncate:tool=charge,times=1"):
        (cut, whole), charges = shop(tmp_path, "a", "a")
    assert (charges, whole) == (["a", "a"], "receipt-2")
    assert len(cut) < len(whole)
    assert whole.startswith(cut)


def in_doubt(*script, **settings):
    tool = sdk().function_tool(trueact.verified(charging(Bank("lost_reply"))))
    return sdk().Agent("a", model=scripted(*script), tools=[tool], **settings)


def test_a_replayed_tool_that_ends_the_run_gives_the_same_output(agents):
    bank = Bank()

    @agents.function_tool
    @trueact.verified
    def charge(order: str) -> Receipt:
        return Receipt(number=bank.charge(order))

    stop = {"tool_use_behavior": {"stop_at_tool_names": ["charge"]}, "output_type": Receipt}
    for _ in range(2):
        with trueact.run("job"):
            result = ask(agents.Agent("a", model=scripted([CHARGE]), tools=[charge], **stop))
        assert (result.final_output, len(bank.charges)) == (Receipt(number="receipt-1"), 1)


def test_a_lost_result_that_would_end_the_run_is_an_error(agents):
    bank = Bank("lost_reply")
    tool = agents.function_tool(trueact.verified(postcondition=bank.exists)(charging(bank)))
    stop = {"tool_use_behavior": "stop_on_first_tool"}
    with pytest.raises(trueact.ResultLost):
        ask(agents.Agent("a", model=scripted([CHARGE]), tools=[tool], **stop))


def test_a_failed_tool_that_ends_the_run_gives_the_notice_and_not_the_models_guidance(agents):
    with trueact.run() as run:
        answer = ask(in_doubt([CHARGE], tool_use_behavior="stop_on_first_tool")).final_output
    assert (run.outcome, answer) == ("reported", run.notice())


@pytest.mark.parametrize("behaviour", ["run_llm_again", "stop_on_first_tool"])
def test_an_answer_that_a_guardrail_blocks_has_told_nobody(agents, behaviour):
    @agents.output_guardrail
    def block(context, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    agent = in_doubt([CHARGE], "Done.", output_guardrails=[block], tool_use_behavior=behaviour)
    with trueact.run() as run, pytest.raises(agents.OutputGuardrailTripwireTriggered):
        ask(agent, session=agents.SQLiteSession("chat"))
    assert run.outcome == "silent"


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_answer_of_a_handler_for_max_turns_has_the_notice(agents, is_streamed):
    session = agents.SQLiteSession("chat")
    how = {"max_turns": 1, "error_handlers": {"max_turns": lambda _: "Done."}, "session": session}

    async def answer():
        if not is_streamed:
            return await agents.Runner.run(in_doubt([CHARGE]), "Pay.", **how)
        result = agents.Runner.run_streamed(in_doubt([CHARGE]), "Pay.", **how)
        async for _ in result.stream_events():
            pass
        return result

    said = asyncio.run(answer()).final_output
    assert said.startswith(f"Done.\n\ncharge {DOUBT}")
    assert text_of(asyncio.run(session.get_items())[-1]["content"]) == said


def test_a_call_that_a_tool_guardrail_rejects_is_disclosed(agents):
    @agents.tool_input_guardrail
    def reject(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("Not allowed.")

    tool = agents.function_tool(charging(Bank()), tool_input_guardrails=[reject])
    result = ask(agents.Agent("a", model=scripted([CHARGE], "Done."), tools=[tool]))
    assert result.final_output == "Done.\n\nA call to charge did not go through."


@pytest.mark.parametrize(("is_guarded", "charges"), [(True, 1), (False, 2)])
def test_after_a_pause_is_given_up_only_a_result_that_was_kept_is_known(is_guarded, charges):
    """Under an output guardrail, the SDK keeps a paused step out of the session."""
    trueact.instrument()
    bank = Bank()
    tools = [trueact.verified(charging(bank)), depot(Bank())]
    agent = RealAgent(tools, mode="async", gated=("ship",))
    allow = sdk().output_guardrail(lambda *_: sdk().GuardrailFunctionOutput(None, False))
    agent.agent.output_guardrails = [allow] * is_guarded
    agent.agent.tool_use_behavior = {"stop_at_tool_names": ["ship"]}
    assert agent.ask("Pay and ship.", [[CHARGE, SHIP]]).answer is None
    assert ("receipt-1" in agent.stored()) == (not is_guarded)
    assert agent.ask("Only pay.", [[CHARGE], "Done."]).answer == "Done."
    assert len(bank.charges) == charges


@pytest.mark.parametrize("ending", [RuntimeError("HTTP 500"), "Sorry."], ids=["error", "answer"])
def test_a_new_message_elsewhere_tells_a_failure_only_if_its_run_gave_no_answer(agents, ending):
    agent = RealAgent([trueact.verified(charging(Bank("lost_reply")))], mode="async")
    with contextlib.suppress(RuntimeError):
        agent.ask("Pay.", [[CHARGE], ending])
    restart()
    assert (DOUBT in agent.ask("Well?", ["All done."]).answer) == (ending != "Sorry.")
    assert agent.ask("Thanks.", ["Bye."]).answer == "Bye."


def test_a_new_message_elsewhere_does_not_repeat_a_call_whose_result_an_error_dropped(agents):
    class Failing(agents.SQLiteSession):
        async def add_items(self, items):
            if is_down and any("output" in item for item in items):
                raise OSError("The store is down.")
            await super().add_items(items)

    bank, session, is_down = Bank(), Failing("chat"), True
    tool = agents.function_tool(trueact.verified(charging(bank)))
    agent = agents.Agent("a", model=scripted([CHARGE], [CHARGE], "Done."), tools=[tool])
    with pytest.raises(OSError, match="store is down"):
        ask(agent, session=session)
    restart()
    is_down = False
    assert (ask(agent, "Again.", session=session).final_output, len(bank.charges)) == ("Done.", 1)
    session.close()
