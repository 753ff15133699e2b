"""What holds a call back must outlast a ledger that fails at the wrong moment."""

import threading

import pytest

import trueact
from tests.calls.doubts import orphan, record_of, rewrite
from tests.support.asking import reply
from tests.support.bank import Bank, Declined
from tests.support.flavours import eventually
from trueact import InDoubt, Key, LedgerError, Refused, Retry, calls, verified
from trueact._agents.turns import Turn
from trueact._ledger.memory import MemoryLedger


@pytest.fixture
def fail(monkeypatch):
    """Makes the ledger's `operations` fail whenever `when` says so of their arguments."""
    trueact.configure(ledger="memory://")

    def plant(when, *operations):
        for name in operations:

            def failing(ledger, *given, real=getattr(MemoryLedger, name), **named):  # noqa: B008
                if when(*given):
                    raise LedgerError("down")
                return real(ledger, *given, **named)

            monkeypatch.setattr(MemoryLedger, name, failing)

    return plant


def charging(bank, **options):
    return verified(name="charge", **options)(lambda order, memo="": bank.charge(order))


@pytest.mark.usefixtures("trueact_sandbox")
class TestAResumedRequestThatIsMeantEachTime:
    def resume(self, bank, fail, failures):
        call, left = (charging(bank, key=Key(scope="call")), {"order": "a"}), [True] * failures
        with Turn("message", "chat"):
            reply(call, name="first")
        fail(lambda *_: left and left.pop(), "read", "recent", "write")
        with Turn("message", "chat", resumes=True) as turn:
            return *reply(call, name="first"), turn.run.notice()

    def test_waits_for_the_ledger(self, fail):
        bank = Bank()
        assert "receipt-1" in self.resume(bank, fail, 20)[0].value
        assert len(bank.charges) == 1

    def test_is_not_said_to_have_failed_if_the_ledger_stays_down(self, fail):
        told, notice = self.resume(Bank(), fail, 10_000)
        assert "Do not ask for it again" in told.error
        assert "did not go through" not in notice


class TestAnOverdueCall:
    @pytest.fixture
    def overdue(self):
        bank, release = Bank(), threading.Event()

        @verified(retry=Retry(timeout=0.02, deadline=0.1))
        def charge(order):
            return bank.charge(order) and release.wait(30)

        def in_doubt():
            with trueact.run(), pytest.raises(InDoubt):
                charge("a")
            return len(bank.charges)

        yield in_doubt
        release.set()
        eventually(lambda: not calls.find("running"))

    def test_is_synced_as_a_doubt_before_its_caller_hears(self, fail, overdue):
        synced = []
        fail(lambda record, durable, *_: record.was_left and synced.append(durable), "write")
        overdue()
        assert synced == [True]

    def test_holds_other_conversations_once_the_ledger_is_back(self, fail, overdue):
        left = [True] * 3
        fail(lambda record, *_: record.was_left and left and left.pop(), "write")
        overdue()
        eventually(lambda: record_of(calls.find("running")[0].id).was_left, 10)
        assert overdue() == 1


class TestACallThatWasTakenOverAndNeverSent:
    def block(self, bank):
        """Its first wording fails, the second is in doubt, and the first is then refused."""
        charge = charging(bank)
        with trueact.run("first", "chat"):
            with pytest.raises(Declined):
                charge("a", "rent")
            with pytest.raises(InDoubt) as doubt:
                charge("a", "Rent!")
        rewrite(doubt.value.reference, rewording_holds=())  # As after a crash.
        with trueact.run("first", "chat"), pytest.raises(Refused):
            charge("a", "rent")
        eventually(lambda: not any(each.live for each in calls.find("running")), 5)
        calls.resolve(doubt.value.reference, applied=False, reason="not at the bank")
        with trueact.run("second", "chat"):
            charge("a", "the rent")

    def test_holds_no_rewording_though_it_could_not_let_go(self, fail):
        trueact.configure(lease=0.05)
        fail(lambda record, *_: record.state == "failed" and record.was_left, "write")
        self.block(bank := Bank(Declined(), "lost_request"))
        assert len(bank.charges) == 1

    def test_is_let_go_though_a_renewal_comes_between(self, fail, monkeypatch):
        write, renewals = MemoryLedger.write, [True]

        def after_a_renewal(ledger, record, *rest, **named):
            if record.state == "failed" and record.was_left and renewals and renewals.pop():
                ledger.renew([ledger.read(record.id).record])
            return write(ledger, record, *rest, **named)

        monkeypatch.setattr(MemoryLedger, "write", after_a_renewal)
        self.block(Bank(Declined(), "lost_request"))
        assert calls.find("running") == []


def test_a_claim_whose_reply_is_lost_is_sent_though_another_order_falls_in_doubt(monkeypatch):
    trueact.configure(ledger="memory://")
    charge, write = charging(bank := Bank("lost_request")), MemoryLedger.write

    def lose_the_reply(*given):
        monkeypatch.setattr(MemoryLedger, "write", write)
        write(*given)
        with trueact.run("other", "chat"), pytest.raises(InDoubt):
            charge("B2")
        raise LedgerError("down")

    monkeypatch.setattr(MemoryLedger, "write", lose_the_reply)
    with trueact.run("first", "chat"):
        charge("A1")
    assert [each.order for each in bank.charges] == ["A1"]


class TestAnEndingThatIsLostAfterItWasSeen:
    def test_does_not_swallow_the_next_call_that_is_meant(self, fail):
        bank, left = Bank(), [True]
        tool = charging(bank, key=Key(scope="call"), postcondition=bank.exists, settle=0)
        with Turn("message", "chat") as turn:
            reply((tool, {"order": "a"}))
            first = turn.run.calls[0].reference

        def lose_it(record, *_):
            if record.id != first and left and left.pop():
                orphan(first, caller_told=False, checked=False, doubt=True)

        fail(lose_it, "write")
        with Turn("message", "chat", resumes=True):
            reply((tool, {"order": "a"}))
        assert len(bank.charges) == 2

    def test_does_not_give_its_repeat_a_later_calls_result(self):
        bank = Bank()
        charge = charging(bank, postcondition=bank.exists, settle=0), {"order": "a"}
        refund = verified(name="refund")(lambda order: bank.refund(order)), {"order": "a"}
        with Turn("message", "chat"):
            for place, call in enumerate((charge, refund, charge)):
                reply(call, name=f"reply {place}")
        with Turn("message", "chat") as turn:
            reply(charge, name="reply 0")
            orphan(turn.run.calls[0].reference, caller_told=False)
            assert "receipt-1" in reply(charge)[0].value
        assert len(bank.requests) == 2
