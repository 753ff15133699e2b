"""The user hears of what went wrong, once, and of nothing else, on each real framework."""

import contextlib
import functools

import pytest
from pydantic import BaseModel

import trueact
from tests.core.test_pending import Carrier
from tests.core.test_sagas import Shop
from tests.integrations import test_conformance
from tests.integrations.contract import COLLEAGUE, Data, HandOff, Use
from tests.integrations.restart import restart
from tests.integrations.test_conformance import (
    CHARGE,
    DOUBT,
    HOOKED,
    OTHER_CHARGE,
    SHIP,
    charging,
    outcomes,
    run_spans,
    shipping,
)
from tests.support.bank import Bank, Declined
from trueact import Policy

pytest_plugins = ["tests.support.telemetry"]

rigs = functools.partial(test_conformance.rigs, forms=["instrument"])
NOT_DONE = "did not go through"


class Plain(BaseModel):
    text: str


class WithNotice(Plain):
    notice: str = ""


def in_doubt(rig):
    return rig.verified()(charging(Bank("lost_reply")))


def times_stored(agent, answer):
    return sum(each.count(answer.removeprefix("Done.").strip()) for each in agent.stored())


# Where the notice goes


@rigs(forms=(*HOOKED, "both"), every="mode form")
def test_a_failure_is_added_to_that_answer_alone_and_is_stored_with_it(rig, telemetry):
    agent = rig.agent(in_doubt(rig))
    answer = agent.ask("Pay.", [[CHARGE], "Done."]).answer
    assert answer.startswith("Done.\n\ncharge ")
    assert answer.count(DOUBT) == 1
    if "history" in agent.abilities:
        assert agent.stored()[-1].endswith(answer.removeprefix("Done.").strip())
        assert times_stored(agent, answer) == 1
    assert agent.ask("Pay for b.", [[OTHER_CHARGE], "Done."]).answer == "Done."
    assert outcomes(run_spans(telemetry)) == ["reported", "success"]


@rigs(forms=HOOKED, needs="sub_agent", every="form")
def test_a_sub_agents_failure_is_disclosed(rig, telemetry):
    agent = rig.agent(in_doubt(rig), delegate=True)
    assert agent.ask("Pay.", [[CHARGE], "Done."]).answer.count(DOUBT) == 1
    assert outcomes(run_spans(telemetry)) == ["reported"]


@rigs(needs="hand_off")
def test_a_failure_before_a_hand_off_is_disclosed_after_it(rig):
    answer = rig.agent(in_doubt(rig), colleague=True).ask("Pay.", [[CHARGE], HandOff()]).answer
    assert (answer.startswith(COLLEAGUE), answer.count(DOUBT)) == (True, 1)


@rigs(forms=HOOKED, said={"told": "Sorry, it failed.", "untold": "Done."})
def test_a_judge_decides_whether_the_answer_told_the_user(rig, telemetry, said):
    asked = []

    def judge(answer, notice):
        asked.append((answer, DOUBT in notice))
        return "Sorry" in answer

    agent = rig.agent(in_doubt(rig), options={"judge": judge})
    assert (DOUBT in agent.ask("Pay.", [[CHARGE], said]).answer) == (said == "Done.")
    assert asked == [(said, True)]
    assert outcomes(run_spans(telemetry)) == ["reported"]


# Structured answers


@rigs(needs="structured", every="mode")
def test_a_structured_answer_has_the_notice_in_its_field(rig, telemetry):
    agent = rig.agent(in_doubt(rig), output=WithNotice)
    answer = agent.ask("Pay.", [[CHARGE], Data({"text": "Done."})]).answer
    assert (answer.text, answer.notice.count(DOUBT)) == ("Done.", 1)
    healthy = agent.ask("Pay for b.", [[OTHER_CHARGE], Data({"text": "Done."})]).answer
    assert healthy == WithNotice(text="Done.")
    assert outcomes(run_spans(telemetry)) == ["reported", "success"]


@rigs(needs="structured", every="mode")
def test_a_structured_answer_with_no_place_for_the_notice_is_an_error(rig, telemetry):
    agent = rig.agent(in_doubt(rig), output=Plain)
    with pytest.raises(trueact.Undisclosed) as raised:
        agent.ask("Pay.", [[CHARGE], Data({"text": "Done."})])
    assert (raised.value.answer, DOUBT in raised.value.notice) == (Plain(text="Done."), True)
    assert outcomes(run_spans(telemetry)) == ["aborted"]


# Pauses


@rigs(forms=HOOKED, needs="approval", between={"here": lambda: None, "restarted": restart})
def test_a_failure_before_a_pause_is_disclosed_after_it(rig, between, telemetry):
    agent = rig.agent(in_doubt(rig), rig.verified()(shipping(Bank())), gated=("ship",))
    assert agent.ask("Pay and ship.", [[CHARGE], [SHIP]]).answer is None
    between()
    answer = agent.approve(["Done."]).answer
    assert (answer.count(DOUBT), NOT_DONE in answer) == (1, False)
    assert outcomes(run_spans(telemetry))[-1] == "reported"


@rigs(forms=HOOKED, needs="approval")
def test_so_it_is_when_each_request_opens_a_run_for_its_tenant(rig):
    agent = rig.agent(in_doubt(rig), rig.verified()(shipping(Bank())), gated=("ship",))
    with trueact.run(tenant="acme"):
        agent.ask("Pay and ship.", [[CHARGE], [SHIP]])
    restart()
    with trueact.run(tenant="acme"):
        assert agent.approve(["Done."]).answer.count(DOUBT) == 1


@rigs(needs="interjection")
def test_a_failure_before_a_pause_is_disclosed_to_a_user_who_types_instead(rig):
    agent = rig.agent(in_doubt(rig), rig.verified()(shipping(Bank())), gated=("ship",))
    assert agent.ask("Pay and ship.", [[CHARGE], [SHIP]]).answer is None
    restart()
    assert agent.ask("Do not ship.", ["Done."]).answer.count(DOUBT) == 1
    assert agent.ask("Thanks.", ["Goodbye."]).answer == "Goodbye."


@rigs(forms=HOOKED, needs="approval", every="case", confirmed={"approved": True, "declined": False})
def test_a_persons_decision_is_no_failure(rig, confirmed, telemetry):
    warehouse = Bank()
    agent = rig.agent(rig.verified()(shipping(warehouse)), gated=("ship",))
    agent.ask("Ship.", [[SHIP]])
    assert agent.approve(["As you wish."], confirmed=confirmed).answer == "As you wish."
    assert len(warehouse.charges) == confirmed
    assert outcomes(run_spans(telemetry))[-1] == "success"


# What counts as a failure


def finding(error):
    def find_order(order: str) -> dict:
        """Look an order up."""
        if order == "A7":
            return {"status": "shipped"}
        if error is None:
            return {"error": "No such order. Ids are upper case."}
        raise error

    return find_order


LOOKUPS = [[Use("find_order", {"order": order})] for order in ("a7", "A7")]


@rigs(engine=True)
def test_a_corrected_lookup_is_no_failure(rig, telemetry):
    agent = rig.agent(rig.verified(kind="read")(finding(None)))
    assert agent.ask("Where is it?", [*LOOKUPS, "It shipped."]).answer == "It shipped."
    assert outcomes(run_spans(telemetry)) == ["success"]


@rigs(engine=True)
def test_a_read_that_timed_out_is_not_mended_by_a_read_of_something_else(rig, telemetry):
    policy = Policy(kind="read", retry=trueact.Retry(attempts=1))
    agent = rig.agent(trueact.verified(policy)(finding(TimeoutError())))
    assert "find_order" in agent.ask("Where are they?", [*LOOKUPS, "Both shipped."]).answer
    assert outcomes(run_spans(telemetry)) == ["reported"]


@rigs(engine=True)
def test_a_key_conflict_is_not_mended_by_a_replay(rig, telemetry):
    bank = Bank()
    agent = rig.agent(rig.verified(key="order")(charging(bank)))
    agent.ask("Pay 10.", [[CHARGE], "Done."])
    more = Use("charge", {"order": "a", "amount": 90})
    assert agent.ask("Pay 90.", [[more], [CHARGE], "Done."]).answer.startswith("Done.\n\ncharge ")
    assert (len(bank.charges), outcomes(run_spans(telemetry))) == (1, ["success", "reported"])


@rigs()
def test_a_call_to_a_tool_that_does_not_exist_counts_against_the_run(rig):
    agent, answer = rig.agent(rig.verified()(charging(Bank()))), None
    with trueact.run() as run, contextlib.suppress(Exception):  # A framework may give up.
        answer = agent.ask("Pay.", [[Use("wire_money", {"order": "a"})], "Done."]).answer
    assert answer is None or NOT_DONE in answer
    assert (run.notice().count(NOT_DONE), "wire_money" in run.notice()) == (1, False)


@rigs(needs="limit")
def test_a_call_that_a_limit_stops_counts_against_the_run(rig):
    bank, warehouse, answer = Bank(), Bank(), None
    tools = rig.verified()(charging(bank)), rig.verified()(shipping(warehouse))
    with trueact.run() as run, contextlib.suppress(Exception):  # A framework may give up.
        answer = rig.agent(*tools, limit=1).ask("Pay.", [[CHARGE], [SHIP], "Done."]).answer
    assert (len(bank.charges), len(warehouse.charges)) == (1, 0)
    assert answer is None or answer.count(NOT_DONE) == 1
    assert run.notice() == f"A call to ship {NOT_DONE}."


@rigs(forms=HOOKED, needs="hand_off")
def test_a_hand_off_is_no_failure(rig, telemetry):
    agent = rig.agent(rig.verified()(charging(Bank())), colleague=True)
    assert agent.ask("Pay.", [[CHARGE], HandOff()]).answer == COLLEAGUE
    assert outcomes(run_spans(telemetry)) == ["success"]


# Protection is never silently absent


@rigs(needs="decorator")
def test_verified_above_the_frameworks_decorator_is_refused(rig):
    tool = rig.kind.decorator()
    with pytest.raises(trueact.ConfigError, match="below"):

        @trueact.verified
        @tool
        def charge(order: str) -> str:
            """Charge an order."""


@rigs(forms=HOOKED)
def test_a_policy_that_matches_no_tool_is_warned_of_and_one_that_does_is_not(rig, caplog):
    typo = f"charge_{rig.framework}_{rig.form}"  # Each is warned of once.
    options = {"policies": {typo: Policy(), "ship": Policy()}}
    rig.agent(charging(Bank()), shipping(Bank()), options=options).ask("Pay.", [[CHARGE], "Done."])
    warnings = [each for each in caplog.messages if "policy_unmatched" in each]
    assert [typo in each for each in warnings] == [True]


@rigs(engine=True)
def test_a_repeated_write_that_nothing_protects_is_warned_of(rig, caplog):
    charge = charging(Bank())
    charge.__name__ = f"charge_on_{rig.framework}"  # Each is warned of once.
    use = Use(charge.__name__, {"order": "a"})
    rig.agent(charge).ask("Pay.", [[use], [use], "Done."])
    assert sum("unprotected_repeat" in each for each in caplog.messages) == 1


# Work that ends later


@rigs(forms=HOOKED)
def test_a_model_is_told_that_pending_work_is_not_done_and_the_next_answer_has_the_news(rig):
    carrier = Carrier()

    @rig.verified(postcondition=carrier.find, title="The label")
    def ship(order: str) -> Plain:
        """Ship an order."""
        return Plain(text=carrier.buy_label(order))

    agent = rig.agent(ship)
    transcript = agent.ask("Ship.", [[SHIP], [SHIP], "Done."])
    for told in transcript.results:
        assert ("is not done yet" in told.text, "job-1" in told.text) == (True, True)
        assert not told.is_error
    assert (len(transcript.results), transcript.answer, carrier.sent) == (2, "Done.", 1)
    if "conversation" in agent.abilities:
        carrier.end("label")
        trueact.calls.verify()
        answers = [agent.ask("And now?", ["Hello."]).answer for _ in range(2)]
        assert answers[0].startswith("Hello.\n\nAn update: The label went through")
        assert answers[1] == "Hello."


@rigs(needs="question")
@pytest.mark.parametrize("is_approved", [True, False])
def test_a_saga_in_a_tool_is_still_its_own_after_a_question(rig, is_approved):
    shop = Shop(trueact)
    credit, label = shop.tool("credit"), shop.tool("label")

    def pay(invoice, ask):
        with contextlib.suppress(Declined), trueact.saga():
            credit(invoice)
            if not ask():
                raise Declined
            return label(invoice)
        return "Error: declined"

    agent = rig.agent(rig.kind.with_question(pay))
    agent.ask("Pay.", [[Use("pay", {"invoice": "a"})]])
    answer = agent.decide(["Done."], {"a": is_approved}).answer
    if rig.framework == "pydantic_ai" and not is_approved:  # It does not run the tool again.
        (paused,) = trueact.calls.find()
        trueact.calls.undo(paused.id, reason="Declined.")
    elif rig.framework == "langgraph":
        assert (len(shop.log), answer == "Done.") == (2, is_approved)
    standing = shop.log.count("credit") - shop.log.count("uncredit"), shop.log.count("label")
    assert (standing, trueact.calls.find()) == ((is_approved, is_approved), [])
