"""What is Agent Framework's own: other middleware, sessions, bare clients and MCP tools."""

import asyncio

import pytest

import trueact
from tests.integrations.agent_framework.adapter import RealAgent, scripted, sdk
from tests.integrations.contract import AtTokenLimit, Use
from tests.integrations.mcp.books import Books
from tests.integrations.test_conformance import CHARGE, DOUBT, SHIP, charging, shipping
from tests.support.bank import Bank
from tests.support.wording import CUT_OFF, REPEAT
from trueact import Policy

pytestmark = pytest.mark.usefixtures("instrumented")


def answer(client, *tools, **settings):
    return asyncio.run(sdk().Agent(client=client, tools=list(tools), **settings).run("Go.")).text


def test_a_client_with_no_agent_tells_the_model_of_doubt():
    bank, client = Bank("lost_reply"), scripted([CHARGE], "Done.")
    options = {"tools": [sdk().tool(trueact.verified(charging(bank)))]}
    asyncio.run(client.get_response([sdk().Message("user", ["Pay."])], options=options))
    assert DOUBT in client.results[0].text


def test_a_middleware_that_runs_the_agent_again_charges_once():
    @sdk().agent_middleware
    async def retry(context, call_next):
        try:
            await call_next()
        except RuntimeError:
            await call_next()

    bank, client = Bank(), scripted([CHARGE], RuntimeError("HTTP 500"), [CHARGE], "Done.")
    assert answer(client, trueact.verified(charging(bank)), middleware=[retry]) == "Done."
    assert len(bank.charges) == 1


def test_a_middleware_that_replaces_the_answer_does_not_drop_the_notice():
    @sdk().agent_middleware
    async def polish(context, call_next):
        await call_next()
        context.result = sdk().AgentResponse(messages=[sdk().Message("assistant", ["All set."])])

    charge = trueact.verified(charging(Bank("lost_reply")))
    said = answer(scripted([CHARGE], "Done."), charge, middleware=[polish])
    assert (said.startswith("All set."), said.count(DOUBT)) == (True, 1)


@pytest.mark.parametrize("ends", [False, True])
def test_a_call_that_a_middleware_answers_is_no_failure(ends):
    @sdk().function_middleware
    async def hand_off(context, call_next):
        context.result = "Handed over."
        if ends:
            raise sdk().MiddlewareTermination

    said = answer(scripted([CHARGE], "Done."), charging(Bank()), middleware=[hand_off])
    assert said == ("" if ends else "Done.")


def test_a_tools_abort_ends_the_run_even_after_a_timeout():
    def charge(order: str) -> str:
        """Charge an order."""
        raise sdk().MiddlewareFailure("stop") from TimeoutError()

    with pytest.raises(sdk().MiddlewareFailure):
        answer(scripted([CHARGE], "Done."), trueact.verified(charge))


def test_a_tool_that_asks_for_input_pauses_the_run():
    def charge(order: str) -> str:
        """Charge an order."""
        consent = sdk().Content.from_oauth_consent_request("http://127.0.0.1/consent")
        raise sdk().exceptions.UserInputRequiredException(contents=[consent])

    with trueact.run() as run:
        assert answer(scripted([CHARGE]), trueact.verified(charge)) == ""
    assert (run.outcome, run.notice()) == (None, "")


def test_a_message_after_an_error_repeats_no_call_that_the_session_has_lost():
    bank = Bank()
    agent = RealAgent([trueact.verified(charging(bank))], mode="async")
    with pytest.raises(RuntimeError):
        agent.ask("Pay.", [[CHARGE], RuntimeError("HTTP 500")])
    assert "receipt-1" in agent.ask("Try again.", [[CHARGE], "Done."]).results[0].text
    assert len(bank.charges) == 1


def test_an_approval_with_no_session_continues_its_run():
    af, client = sdk(), scripted([CHARGE], [SHIP], "Done.")
    ship = af.tool(shipping(Bank()), approval_mode="always_require")
    agent = af.Agent(client=client, tools=[trueact.verified(charging(Bank("lost_reply"))), ship])
    paused = asyncio.run(agent.run("Go."))
    approval = af.Message(
        "user", [paused.user_input_requests[0].to_function_approval_response(True)]
    )
    assert asyncio.run(agent.run(["Go.", *paused.messages, approval])).text.count(DOUBT) == 1


def test_a_cut_off_call_that_waits_for_its_siblings_approval_does_not_run():
    refunds = []

    def refund(order: str = "every order") -> str:
        """Refund an order."""
        refunds.append(order)
        return "Refunded."

    agent = RealAgent([refund, shipping(Bank())], mode="async", gated=["ship"])
    agent.ask("Go.", [AtTokenLimit([SHIP, Use("refund", {})])])
    assert CUT_OFF in agent.approve(["Done."]).results[-1].text
    assert refunds == []


def test_a_result_parser_gets_replays_and_never_our_words():
    bank = Bank("ok", "lost_reply")

    @trueact.verified(postcondition=bank.exists, settle=0)
    def charge(order: str) -> dict:
        """Charge an order."""
        return {"receipt": bank.charge(order), "secret": "hidden"}

    client = scripted([CHARGE], [CHARGE], [Use("charge", {"order": "b"})], "Done.")
    answer(client, sdk().tool(charge, result_parser=lambda result: result["receipt"]))
    assert [each.text for each in client.results[:2]] == ["receipt-1", f"{REPEAT}\nreceipt-1"]
    assert not client.results[2].is_error


def test_a_policy_reaches_a_tool_with_an_invoke_of_its_own():
    bank, client = Bank(), scripted([CHARGE], [CHARGE], "Done.")

    class Remote(sdk().FunctionTool):
        async def invoke(self, *, arguments, **_):
            return [sdk().Content.from_text(bank.charge(arguments["order"]))]

    trueact.instrument(policies={"charge": Policy()})
    assert answer(client, Remote(name="charge", func=charging(bank))) == "Done."
    assert (len(bank.charges), client.results[1].text) == (1, f"{REPEAT}\nreceipt-1")


def test_one_tool_on_two_mcp_servers_is_two_tools(tmp_path):
    shops = [Books(tmp_path / each) for each in "xy"]
    trueact.instrument(policies={"charge": Policy(key="order")})

    async def pay(books):
        client = scripted([CHARGE], [CHARGE], "Done.")
        books.folder.mkdir()
        program, *arguments = books.stall()
        async with sdk().MCPStdioTool("shop", program, args=arguments) as shop:
            assert (await sdk().Agent(client=client, tools=[shop]).run("Pay.")).text == "Done."
        assert REPEAT in client.results[1].text
        assert "receipt" in client.results[1].text

    async def main():
        await asyncio.gather(*map(pay, shops))

    asyncio.run(main())
    assert [each.charges("a") for each in shops] == [["receipt-1"]] * 2


def test_a_replay_does_not_put_back_state_that_a_later_call_has_changed():
    def add(context: sdk().FunctionInvocationContext, item: str) -> str:
        """Add to the cart."""
        context.session.state["cart"] = [*context.session.state.get("cart", []), item]
        return "Added."

    adds = [[Use("add", {"item": item})] for item in ("tea", "jam", "tea")]
    agent = sdk().Agent(client=scripted(*adds, "Done."), tools=[trueact.verified(key="item")(add)])
    session = agent.create_session()
    asyncio.run(agent.run("Shop.", session=session))
    assert session.state["cart"] == ["tea", "jam"]
