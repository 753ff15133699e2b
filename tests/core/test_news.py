"""Who hears when a call becomes unresolved, or is settled."""

import asyncio
import signal

import pytest
from pydantic import BaseModel

import trueact
from tests.core.test_pending import Carrier
from tests.ledger.workers import forked, status_of
from tests.support.bank import Bank, charging
from tests.support.flavours import eventually
from tests.support.telemetry import run_script
from trueact import InDoubt, calls, verified
from trueact._agents.turns import Turn
from trueact.calls import _changes


def in_doubt(charge, **where):
    with trueact.run(**{"conversation": "chat", **where}), pytest.raises(InDoubt) as raised:
        charge("A")
    return raised.value.reference


def next_notice(**where):
    with trueact.run(**{"conversation": "chat", **where}) as run:
        notice = run.notice()
    assert run.outcome == "success"
    return notice.partition(" (reference")[0]


@pytest.fixture
def charge():
    return verified(title="Your payment")(charging(Bank("lost_reply")))


class TestTheNextRun:
    @pytest.mark.parametrize(("applied", "said"), [(True, "went"), (False, "did not go")])
    def test_has_the_news_once(self, charge, applied, said):
        reference = in_doubt(charge, tenant="acme")
        assert next_notice(tenant="acme") == ""
        calls.resolve(reference, applied=applied, reason="Asked the bank.")
        assert next_notice(tenant="globex") + next_notice(tenant="acme", conversation="b") == ""
        assert next_notice(tenant="acme") == f"An update: Your payment {said} through"
        assert next_notice(tenant="acme") == ""

    def test_has_none_if_a_repeat_has_learned_it(self, charge):
        calls.resolve(in_doubt(charge), applied=True, result="receipt-1", reason="Seen.")
        with trueact.run(conversation="chat") as run:
            assert (charge("A"), run.notice()) == ("receipt-1", "")
        assert next_notice() == ""

    @pytest.mark.parametrize(("label", "said"), [("label", "went"), (None, "did not go")])
    def test_hears_how_queued_work_ended(self, flavour, label, said):
        carrier = Carrier()
        buy_label = carrier.tool(flavour, title="The label")
        with trueact.run(conversation="chat"):
            buy_label("A")
        carrier.end(label)
        calls.verify()
        assert next_notice() == f"An update: The label {said} through"

    def test_hears_how_a_finished_tools_queued_step_ended(self):
        carrier = Carrier()
        buy_label = carrier.tool(trueact, title="The label")
        with trueact.run(conversation="chat"):
            verified(name="ship")(lambda order: buy_label(order))("A")
        carrier.end(None)
        calls.verify()
        assert next_notice() == "An update: The label did not go through"

    def test_hears_of_an_undo(self):
        charge = verified(title="Your payment", undo=lambda: None)(charging(Bank()))
        with trueact.run(conversation="chat") as run:
            charge("A")
        calls.undo(run.calls[0].reference, reason="Wrong customer.")
        assert next_notice() == "An update: Your payment was undone"

    def test_hears_nothing_of_a_success_that_was_only_confirmed(self):
        answers = [True, trueact.Unknown()]
        charge = verified(postcondition=lambda: trueact.current().key and answers.pop())(
            charging(Bank())
        )
        with trueact.run(conversation="chat"):
            charge("A")
        assert ([each.state for each in calls.verify()], next_notice()) == (["applied"], "")

    def test_news_waits_for_an_answer_that_has_room_for_it(self, charge):
        class Plain(BaseModel): ...

        calls.resolve(in_doubt(charge), applied=True, reason="Seen.")
        with Turn("2", "chat") as turn:
            assert turn.disclosed(Plain()) == Plain()
        with Turn("3", "chat") as turn:
            assert turn.disclosure("Hello.").startswith("\n\nAn update: Your payment went")


class TestOnChange:
    @pytest.fixture
    def heard(self, monkeypatch):
        monkeypatch.setattr(_changes, "INTERVAL", 0.01)
        return []

    def listen(self, heard):
        trueact.configure(on_change=lambda entry: heard.append((entry.id, entry.state)))

    def test_hears_of_a_doubt_and_of_its_end_and_of_no_healthy_call(self, charge, heard):
        self.listen(heard)
        reference = in_doubt(charge)
        with trueact.run():
            charge("B")
        eventually(lambda: calls.get(reference) and heard)
        calls.resolve(reference, applied=True, reason="Seen.")
        eventually(lambda: len(heard) > 1)
        _changes._herald.announce()
        assert heard == [(reference, "in_doubt"), (reference, "applied")]

    def test_hears_what_happened_while_nobody_listened(self, charge, heard):
        calls.resolve(reference := in_doubt(charge), applied=False, reason="Not there.")
        self.listen(heard)
        eventually(lambda: heard == [(reference, "absent")])

    @pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError])
    def test_hears_again_if_it_raised(self, charge, heard, error):
        async def flaky(entry):
            heard.append(entry.state)
            if len(heard) == 1:
                raise error

        trueact.configure(on_change=flaky, lease=0.2)
        in_doubt(charge)
        eventually(lambda: heard == ["in_doubt"] * 2)

    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    def test_hears_of_a_crash_and_leaves_its_lease_lapsed(self, heard):
        trueact.configure(lease=0.2)
        pay = verified(name="pay")(lambda: signal.raise_signal(signal.SIGKILL))
        assert status_of(forked(pay)) == -signal.SIGKILL
        self.listen(heard)
        eventually(lambda: heard)
        _changes._herald.announce()
        assert ([state for _, state in heard], calls.find()[0].live) == (["running"], False)

    def test_a_script_that_ends_at_once_is_told_first(self):
        script = """
            import contextlib, trueact
            trueact.configure(on_change=lambda entry: print(entry.state))

            @trueact.verified
            def pay():
                raise TimeoutError

            with trueact.run(), contextlib.suppress(trueact.InDoubt):
                pay()
        """
        assert run_script(script)[0] == "in_doubt\n"
