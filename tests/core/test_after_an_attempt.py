"""One test or more for each row of "What happens after an attempt" in docs/guarantee.md."""

import asyncio
import itertools
import threading
import time

import pytest

import trueact
from tests.support.bank import SETTLE, Bank, Declined, stored
from tests.support.flavours import eventually, in_background
from trueact import (
    Applied,
    Conflict,
    Conflicted,
    InDoubt,
    NotApplied,
    Partial,
    PartlyApplied,
    ResultLost,
    Retry,
    Unknown,
    current,
)

pytestmark = pytest.mark.usefixtures("run")


class Throttled(Exception):
    status_code = 429

    def __init__(self, retry_after):
        self.headers = {"Retry-After": str(retry_after)}


def test_without_protection_a_retry_duplicates_and_a_no_op_passes():
    bank = Bank("lost_reply", "ok", "no_op")
    with pytest.raises(TimeoutError):
        bank.charge("a")
    bank.charge("a")
    assert bank.charge("b") == "receipt-0"
    assert [charge.order for charge in bank.charges] == ["a", "a"]


@pytest.mark.usefixtures("virtual_time")
class TestReturned:
    def test_holding_costs_one_read(self, flavour, run):
        bank = Bank()
        assert bank.checked_tool(flavour, settle=600)("a") == "receipt-1"
        assert (len(bank.charges), len(bank.reads)) == (1, 1)
        assert (run.calls[0].outcome, run.calls[0].effect) == ("success", "applied")

    def test_with_no_postcondition(self, flavour):
        assert Bank().tool(flavour)("a") == "receipt-1"
        assert len(stored("applied")) == 1

    def test_a_lagging_read_is_waited_out(self, flavour):
        bank = Bank(lag=0.1)
        assert bank.checked_tool(flavour, settle=30)("a") == "receipt-1"
        assert len(bank.charges) == 1

    @pytest.mark.parametrize("check", [lambda: Unknown("down"), lambda: 1, lambda: 1 / 0])
    def test_unknown_is_unverified(self, flavour, run, check):
        assert Bank().tool(flavour, postcondition=check, settle=600)("a") == "receipt-1"
        assert run.calls[0].effect == "unverified"
        assert len(stored("unverified")) == 1

    @pytest.mark.parametrize("first", ["ok", "no_op"])
    def test_a_repeat_of_an_unverified_call_checks_again(self, flavour, first):
        bank, answers = Bank(first), iter([Unknown()] * 3)
        charge = bank.checked_tool(
            flavour, postcondition=lambda order: next(answers, None) or bank.find(order)
        )
        assert charge("a") == charge("a")
        if first == "ok":
            assert charge("a") == "receipt-1"
        else:
            with pytest.raises(NotApplied):
                charge("a")
        assert (len(bank.requests), stored("unverified")) == (1, [])

    def test_a_broken_postcondition_is_logged_as_an_error(self, flavour, caplog):
        Bank().tool(flavour, postcondition=lambda: "yes")("a")
        assert any(r.levelname == "ERROR" and "returned str" in r.message for r in caplog.records)

    def test_unknown_does_not_outvote_an_earlier_absent(self, flavour):
        answers = iter([False, False])
        charge = Bank("no_op").tool(flavour, postcondition=lambda: next(answers), settle=SETTLE)
        with pytest.raises(InDoubt):
            charge("a")

    def test_absent_is_not_resent(self, flavour, run):
        bank = Bank("no_op")
        with pytest.raises(NotApplied):
            bank.checked_tool(flavour)("a")
        assert len(bank.requests) == 1
        assert bank.reads[-1] - bank.requests[0][0] >= SETTLE
        assert (run.calls[0].outcome, run.calls[0].first_outcome) == ("reported", "silent")

    def test_on_silent_resends(self, flavour):
        bank = Bank("no_op")
        assert bank.checked_tool(flavour, retry=Retry(on_silent=True))("a") == "receipt-2"
        assert len(bank.charges) == 1

    def test_a_repeat_after_not_applied_verifies_and_then_runs(self, flavour):
        bank = Bank("no_op")
        charge = bank.checked_tool(flavour)
        with pytest.raises(NotApplied):
            charge("a")
        reads = len(bank.reads)
        assert charge("a") == "receipt-2"
        assert bank.reads[reads] < bank.requests[1][0]

    def test_a_repeat_after_not_applied_finds_a_very_late_effect(self, flavour, caplog):
        bank = Bank(lag=600)
        charge = bank.checked_tool(flavour)
        with pytest.raises(NotApplied):
            charge("a")
        bank.charges[0].shows_at = 0
        assert charge("a") == "receipt-1"
        assert len(bank.requests) == 1
        assert "slow_effect" in caplog.text

    def test_the_postcondition_can_take_the_result(self, flavour):
        charge = Bank().tool(flavour, postcondition=lambda result: result == "other", settle=0)
        with pytest.raises(NotApplied):
            charge("a")


@pytest.mark.usefixtures("virtual_time")
class TestAmbiguous:
    def test_holding_recovers_the_result(self, flavour, run):
        bank = Bank("lost_reply", lag=0.05)
        assert bank.checked_tool(flavour, settle=30)("a") == "receipt-1"
        assert len(bank.requests) == 1
        assert (run.calls[0].outcome, run.calls[0].first_outcome) == ("success", "reported")

    def test_absent_is_resent_under_the_same_key_after_settle(self, flavour):
        bank = Bank("lost_request")
        assert bank.checked_tool(flavour, settle=0.4)("a") == "receipt-2"
        (first, first_key), (second, second_key) = bank.requests
        assert first_key == second_key
        assert len(first_key) == 36
        assert any(first + 0.4 <= read < second for read in bank.reads)

    def test_a_read_counts_from_when_it_began(self, flavour, trueact_sandbox):
        bank = Bank("lost_reply", lag=0.1)

        def slow_read(order):
            seen = bank.find(order)
            trueact_sandbox.sleep(0.4)
            return seen

        bank.tool(flavour, postcondition=slow_read, settle=0.3)("a")
        assert len(bank.charges) == 1

    def test_settle_counts_from_when_the_attempt_ended(self, flavour):
        bank = Bank("lost_reply", lag=0.1)

        @flavour.verified(postcondition=bank.find, settle=0.3)
        async def charge(order):
            await flavour.sleep(0.4)
            return bank.charge(order)

        charge("a")
        assert len(bank.charges) == 1

    def test_the_last_exception_comes_out_when_attempts_run_out(self, flavour, run):
        last = ConnectionResetError("second")
        bank = Bank("lost_request", last)
        with pytest.raises(ConnectionResetError) as caught:
            bank.checked_tool(flavour, retry=Retry(attempts=2))("a")
        assert caught.value is last
        assert (run.calls[0].effect, run.calls[0].attempts) == ("absent", 2)

    @pytest.mark.parametrize("check", [None, lambda: Unknown("down"), lambda result: True])
    def test_no_way_to_tell_is_in_doubt(self, flavour, run, check):
        bank = Bank("lost_reply")
        charge = bank.tool(flavour, postcondition=check, settle=SETTLE)
        for _ in range(2):
            with pytest.raises(InDoubt):
                charge("a")
        assert len(bank.requests) == 1
        assert run.calls[0].effect == "unknown"
        assert [record.id for record in stored("in_doubt")] == [run.calls[0].reference]

    def test_in_doubt_names_its_cause_and_what_to_do(self, flavour):
        with pytest.raises(InDoubt) as caught:
            Bank("lost_reply").tool(flavour)("a")
        error = caught.value
        assert isinstance(error.__cause__, TimeoutError)
        assert "may or may not" in str(error)
        assert error.reference in str(error)
        assert "postcondition=" in error.__notes__[0]

    def test_a_check_that_is_briefly_down_is_waited_out(self, flavour):
        answers = iter([False, *[Unknown()] * 3, Applied("found")])
        charge = Bank("lost_reply").tool(flavour, postcondition=lambda: next(answers), settle=30)
        assert charge("a") == "found"

    def test_with_no_settle_absence_is_in_doubt_after_five_seconds(self, flavour, trueact_sandbox):
        bank, began, reads = Bank("lost_request"), trueact_sandbox.now(), []

        def find(order):
            reads.append(trueact_sandbox.now())
            return bank.find(order)

        with pytest.raises(InDoubt, match="settle"):
            bank.tool(flavour, postcondition=find)("a")
        assert len(bank.requests) == 1
        assert reads[-1] - began >= 5

    def test_with_no_settle_a_returned_absence_is_in_doubt_too(self, flavour):
        bank = Bank("no_op")
        charge = bank.checked_tool(flavour, settle=None, retry=Retry(on_silent=True))
        for _ in range(2):
            with pytest.raises(InDoubt, match="settle"):
                charge("a")
        assert len(bank.requests) == 1

    def test_a_deadline_before_settle_is_in_doubt(self, flavour):
        bank = Bank("lost_request")
        with pytest.raises(InDoubt, match="time ran out"):
            bank.checked_tool(flavour, settle=600, retry=Retry(deadline=0.1))("a")
        assert len(bank.requests) == 1

    def test_a_deadline_never_stops_a_running_body(self, flavour):
        @flavour.verified(retry=Retry(deadline=0.01), postcondition=lambda: True)
        async def slow():
            await flavour.sleep(0.1)
            return "done"

        assert slow() == "done"

    def test_retry_after_is_honoured(self, flavour):
        bank = Bank(Throttled(0.5))
        bank.checked_tool(flavour, settle=0)("a")
        assert bank.requests[1][0] - bank.requests[0][0] >= 0.5

    def test_retry_after_beyond_the_deadline_stops(self, flavour):
        bank = Bank(Throttled(3600))
        with pytest.raises(Throttled):
            bank.checked_tool(flavour, settle=0)("a")
        assert len(bank.requests) == 1

    def test_on_adds_ambiguous_errors(self, flavour):
        bank = Bank(Declined())
        assert bank.checked_tool(flavour, retry=Retry(on=Declined))("a") == "receipt-2"

    def test_a_timeout_anywhere_in_the_chain_counts(self, flavour):
        @flavour.verified()
        def wrapped():
            try:
                raise TimeoutError
            except TimeoutError:
                raise Declined from None

        with pytest.raises(InDoubt):
            wrapped()

    def test_a_timeout_that_the_caller_is_handling_does_not(self, flavour):
        charge = Bank(Declined()).tool(flavour)
        try:
            raise TimeoutError
        except TimeoutError:
            with pytest.raises(Declined):
                charge("a")

    def test_current_describes_each_attempt(self, flavour):
        bank, seen = Bank("lost_request"), []

        @flavour.verified(postcondition=bank.find, settle=0, before=lambda order: {"n": 7})
        def charge(order):
            seen.append(current())
            return bank.charge(order)

        charge("a")
        assert [(each.attempt, each.before) for each in seen] == [(1, {"n": 7}), (2, {"n": 7})]
        assert seen[0].first_sent_at == seen[1].first_sent_at
        assert abs(seen[0].first_sent_at.timestamp() - time.time()) < 60

    def test_a_resend_and_the_checks_get_the_arguments_as_they_were(self, flavour):
        sent, checked = [], []

        def check(items):
            checked.append(list(items))
            return len(sent) == 2

        @flavour.verified(postcondition=check, settle=0)
        def drain(items, /, *more, **named):
            sent.append((list(items), more, named))
            items.clear()
            if len(sent) == 1:
                raise TimeoutError

        drain([1, 2], 3, x=4)
        assert sent == [([1, 2], (3,), {"x": 4})] * 2
        assert checked == [[1, 2]] * 3


@pytest.mark.usefixtures("virtual_time")
class TestLostResult:
    def tool(self, flavour, annotation):
        sent = []

        def send():
            sent.append(1)
            raise TimeoutError

        send.__annotations__["return"] = annotation
        return flavour.verified(postcondition=lambda: bool(sent))(send)

    def test_none(self, flavour):
        assert self.tool(flavour, None)() is None

    @pytest.mark.parametrize("annotation", [str, str | None, dict])
    def test_result_lost(self, flavour, run, annotation):
        with pytest.raises(ResultLost, match="succeeded"):
            self.tool(flavour, annotation)()
        assert run.outcome == "success"


@pytest.mark.usefixtures("virtual_time")
class TestOwnError:
    def test_applied_recovers_the_result(self, flavour):
        bank = Bank(("after", Declined()))
        assert bank.checked_tool(flavour)("a") == "receipt-1"

    def test_a_bare_true_may_come_from_an_older_identical_call(self, flavour):
        with pytest.raises(Declined):
            Bank(Declined()).tool(flavour, postcondition=lambda: True, settle=SETTLE)("a")

    def test_a_repeat_does_not_believe_that_true_either(self, flavour):
        bank = Bank(Declined())
        charge = bank.tool(flavour, postcondition=lambda: True, settle=SETTLE)
        for error in (Declined, InDoubt):
            with pytest.raises(error):
                charge("a")
        assert len(bank.requests) == 1

    def test_after_a_plain_rejection_the_repeat_gets_the_error_again(self, flavour):
        class Taken(Exception):
            status_code = 422

        charge = Bank(Taken(), Taken()).tool(flavour, postcondition=lambda: True, settle=SETTLE)
        for _ in range(2):
            with pytest.raises(Taken):
                charge("a")

    def test_a_true_that_came_only_later_is_believed(self, flavour):
        bank = Bank(("after", Declined()), lag=600)
        charge = bank.tool(flavour, postcondition=bank.exists, settle=30)
        with pytest.raises(Declined):
            charge("a")
        bank.charges[0].shows_at = 0
        with pytest.raises(ResultLost):
            charge("a")

    def test_is_not_retried_and_costs_one_read(self, flavour):
        error = Declined()
        bank = Bank(error)
        with pytest.raises(Declined) as caught:
            bank.checked_tool(flavour, settle=600)("a")
        assert caught.value is error
        assert not hasattr(error, "__notes__")
        assert (len(bank.requests), len(bank.reads)) == (1, 1)

    def test_a_repeat_verifies_through_settle_and_then_runs(self, flavour):
        bank = Bank(Declined())
        charge = bank.checked_tool(flavour)
        with pytest.raises(Declined):
            charge("a")
        assert charge("a") == "receipt-2"
        assert bank.requests[1][0] - bank.requests[0][0] >= SETTLE

    def test_a_repeat_finds_a_write_that_the_error_hid(self, flavour):
        bank = Bank(("after", Declined()), lag=0.3)
        charge = bank.checked_tool(flavour, settle=30)
        with pytest.raises(Declined):
            charge("a")
        assert charge("a") == "receipt-1"
        assert len(bank.charges) == 1

    def test_a_repeat_with_no_settle_reads_once(self, flavour):
        bank = Bank(Declined())
        charge = bank.checked_tool(flavour, settle=None)
        with pytest.raises(Declined):
            charge("a")
        assert charge("a") == "receipt-2"
        assert len(bank.reads) == 3

    @pytest.mark.parametrize("check", [None, lambda result: True])
    def test_with_no_check_it_is_taken_at_its_word(self, flavour, check):
        charge = Bank(Declined()).tool(flavour, postcondition=check)
        with pytest.raises(Declined):
            charge("a")
        assert charge("a") == "receipt-2"

    @pytest.mark.parametrize("slip", [KeyError, IndexError, AttributeError, TypeError, "pydantic"])
    def test_with_no_check_a_slip_is_in_doubt(self, flavour, slip):
        if slip == "pydantic":
            import pydantic

            error = pytest.raises(ValueError, pydantic.TypeAdapter(int).validate_python, "x").value  # noqa: RUF061
        else:
            error = slip("id")
        bank = Bank(("after", error))
        charge = bank.tool(flavour)
        with pytest.raises(type(error)) as caught:
            charge("a")
        assert caught.value is error
        with pytest.raises(InDoubt):
            charge("a")
        assert len(bank.charges) == 1

    def test_stop_iteration_comes_out_unchanged(self):
        @trueact.verified
        def first():
            return next(iter([]))

        with pytest.raises(StopIteration):
            first()

    def test_an_exception_with_required_arguments_is_stored_as_data(self, flavour):
        class Odd(Exception):
            def __init__(self, code, *, why):
                super().__init__(f"{code}: {why}")

        with pytest.raises(Odd, match="7: no"):
            Bank(Odd(7, why="no")).tool(flavour)("a")
        assert stored("failed")[0].history[0][2] == "error: Odd"

    @pytest.mark.parametrize(
        ("value", "failed"),
        [
            ({"success": False}, None),
            ({"ok": False}, None),
            ({"isError": True, "content": []}, None),
            ("Error: no seats", lambda reply: reply.startswith("Error")),
        ],
    )
    def test_an_error_value_is_returned_and_not_stored_as_success(
        self, flavour, run, value, failed
    ):
        replies = [value, "booked"]

        @flavour.verified(failed=failed)
        def book():
            return replies.pop(0)

        assert book() is value
        assert (run.calls[0].outcome, run.calls[0].error) == ("reported", "tool_error")
        assert book() == "booked"


@pytest.mark.usefixtures("virtual_time")
class TestNoEffect:
    def test_is_released_without_asking(self, flavour):
        class SerializationFailure(Exception):
            pass

        bank = Bank(SerializationFailure())
        charge = bank.checked_tool(flavour, no_effect=SerializationFailure, settle=600)
        with pytest.raises(SerializationFailure):
            charge("a")
        assert (len(bank.requests), bank.reads) == (1, [])
        assert charge("a") == "receipt-2"
        assert len(bank.reads) == 1

    def test_is_retried_if_also_ambiguous(self, flavour):
        bank = Bank(ConnectionRefusedError(), Throttled(0))
        assert bank.tool(flavour, no_effect=trueact.unsent)("a") == "receipt-3"
        assert len({key for _, key in bank.requests}) == 1

    def test_a_timeout_that_the_caller_is_handling_does_not_spoil_it(self, flavour):
        bank = Bank(ConnectionRefusedError())
        try:
            raise TimeoutError
        except TimeoutError:
            assert bank.tool(flavour, no_effect=trueact.unsent)("a") == "receipt-2"

    def test_does_not_clear_an_earlier_maybe(self, flavour):
        bank = Bank("lost_reply", ConnectionRefusedError(), ConnectionRefusedError())
        with pytest.raises(InDoubt):
            bank.tool(flavour, kind="keyed", no_effect=ConnectionRefusedError)("a")

    def test_a_refused_fallback_does_not_clear_the_timeout_before_it(self, flavour):
        bank = Bank("lost_reply", ConnectionRefusedError())

        @flavour.verified(no_effect=ConnectionRefusedError)
        def charge(order):
            try:
                return bank.charge(order)
            except TimeoutError:
                return bank.charge(order)

        with pytest.raises(InDoubt):
            charge("a")
        assert len(bank.charges) == 1

    def test_a_definite_rejection_frees_the_provider_key(self, flavour):
        bank = Bank(Declined(), ValueError())
        charge = bank.tool(flavour, kind="keyed", no_effect=Declined)
        for error in (Declined, ValueError):
            with pytest.raises(error):
                charge("a")
        charge("a")
        first, second, third = (key for _, key in bank.requests)
        assert first != second == third


class Signup:
    """A service whose write has two halves."""

    def __init__(self, error=None):
        self.accounts, self.welcomes, self.error = 0, 0, error

    def check(self):
        return True if self.welcomes else Partial("no welcome mail") if self.accounts else False

    def welcome(self):
        self.welcomes += 1

    def tool(self, flavour, **options):
        @flavour.verified(**{"postcondition": self.check, "settle": SETTLE, **options})
        def sign_up(user) -> None:
            self.accounts += 1
            if self.error:
                raise self.error

        return sign_up


@pytest.mark.parametrize("error", [None, TimeoutError(), Declined()])
@pytest.mark.usefixtures("virtual_time")
class TestPartialAndConflict:
    def test_repair_finishes_it(self, flavour, error):
        service = Signup(error)
        service.tool(flavour, repair=service.welcome)("ann")
        assert (service.accounts, service.welcomes) == (1, 1)

    def test_the_whole_tool_is_never_resent(self, flavour, error):
        service = Signup(error)
        sign_up = service.tool(flavour, retry=Retry(on_silent=True))
        with pytest.raises(PartlyApplied, match="no welcome mail"):
            sign_up("ann")
        service.accounts = 0  # Even a later "absent" does not make half an effect go away.
        with pytest.raises(PartlyApplied):
            sign_up("ann")
        assert service.accounts == 0

    def test_a_repeat_verifies_and_repairs(self, flavour, error):
        service = Signup(error)
        repairs = iter([lambda: 1 / 0, service.welcome])
        sign_up = service.tool(flavour, repair=lambda: next(repairs)())
        with pytest.raises(PartlyApplied):
            sign_up("ann")
        sign_up("ann")
        assert (service.accounts, service.welcomes) == (1, 1)

    def test_a_half_that_is_only_late_is_not_repaired(self, flavour, error):
        service, looks = Signup(error), itertools.count()

        def check():
            if service.accounts and next(looks) == 2:
                service.welcome()
            return service.check()

        service.tool(flavour, postcondition=check, repair=service.welcome, settle=30)("ann")
        assert service.welcomes == 1

    def test_with_no_settle_nothing_is_repaired(self, flavour, error):
        service = Signup(error)
        with pytest.raises(PartlyApplied):
            service.tool(flavour, repair=service.welcome, settle=None)("ann")
        assert service.welcomes == 0

    def test_conflict_stops(self, flavour, error, run):
        service = Signup(error)
        sign_up = service.tool(flavour, postcondition=lambda: Conflict("there twice"))
        for _ in range(2):
            with pytest.raises(Conflicted, match="there twice"):
                sign_up("ann")
        assert service.accounts == 1
        assert run.calls[0].effect == "conflict"


@pytest.mark.usefixtures("virtual_time")
class TestKinds:
    def test_keyed_resends_freely(self, flavour):
        bank = Bank("lost_reply", "lost_request", honours_keys=True)
        assert bank.tool(flavour, kind="keyed")("a") == "receipt-1"
        assert (len(bank.requests), len(bank.charges)) == (3, 1)

    def test_keyed_ends_in_doubt_even_if_absent(self, flavour):
        bank = Bank(*["lost_request"] * 2, honours_keys=True)
        charge = bank.checked_tool(flavour, kind="keyed", retry=Retry(attempts=2))
        with pytest.raises(InDoubt):
            charge("a")
        assert charge("a") == "receipt-3"

    def test_keyed_is_a_plain_write_after_provider_ttl(self, flavour):
        bank = Bank("lost_reply")
        charge = bank.tool(flavour, kind="keyed", provider_ttl=0.05)
        for _ in range(2):
            with pytest.raises(InDoubt):
                charge("a")
            time.sleep(0.05)
        assert len(bank.requests) == 1

    def test_keyed_keeps_its_doubt_through_a_later_own_error(self, flavour):
        with pytest.raises(InDoubt):
            Bank("lost_reply", Declined()).tool(flavour, kind="keyed")("a")

    @pytest.mark.parametrize("kind", ["idempotent", "read"])
    def test_harmless_kinds_retry_and_never_replay(self, flavour, kind):
        bank = Bank("lost_reply")
        tool = bank.tool(flavour, kind=kind)
        assert [tool("a"), tool("a")] == ["receipt-2", "receipt-3"]
        first, second, third = (key for _, key in bank.requests)
        assert first == second != third

    @pytest.mark.parametrize("kind", ["idempotent", "read"])
    def test_harmless_kinds_end_in_their_own_exception(self, flavour, kind):
        with pytest.raises(TimeoutError):
            Bank(*["lost_reply"] * 2).tool(flavour, kind=kind, retry=Retry(attempts=2))("a")

    def test_a_read_needs_no_ledger_and_no_plain_arguments(self, flavour, monkeypatch):
        monkeypatch.setenv("TRUEACT_LEDGER", "nonsense")
        assert Bank().tool(flavour, kind="read")(object()) == "receipt-1"


class TestCutOff:
    def test_ctrl_c_comes_out_at_once_and_the_repeat_verifies(self, flavour, run):
        bank = Bank(("after", KeyboardInterrupt()))
        charge = bank.checked_tool(flavour)
        with pytest.raises(KeyboardInterrupt):
            charge("a")
        assert bank.reads == []
        assert (run.calls[0].outcome, run.calls[0].effect) == ("aborted", "unknown")
        assert len(stored("in_doubt")) == 1
        assert charge("a") == "receipt-1"
        assert len(bank.charges) == 1

    def test_a_clean_up_that_raises_does_not_hide_the_doubt(self, flavour, run):
        bank = Bank(("after", KeyboardInterrupt()))

        @flavour.verified()
        def charge(order):
            try:
                bank.charge(order)
            finally:
                raise Declined

        for _ in range(2):
            with pytest.raises(InDoubt):
                charge("a")
        assert len(bank.charges) == 1

    def test_cancellation(self):
        bank = Bank()

        @trueact.verified(postcondition=bank.find, settle=SETTLE)
        async def charge(order):
            bank.charge(order)
            await asyncio.Event().wait()

        async def main():
            task = asyncio.create_task(charge("a"))
            while not bank.charges:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert bank.reads == []
            return await charge("a")

        assert asyncio.run(main()) == "receipt-1"
        assert len(bank.charges) == 1

    @pytest.mark.parametrize("turns", range(8))
    def test_cancellation_at_any_point_leaves_one_effect(self, turns):
        bank = Bank()

        @trueact.verified(postcondition=bank.find, settle=0, retry=Retry(deadline=10))
        async def charge(order):
            await asyncio.sleep(0)
            return bank.charge(order)

        async def main():
            task = asyncio.create_task(charge("a"))
            for _ in range(turns):
                await asyncio.sleep(0.0005 * turns)
            task.cancel()
            await asyncio.wait([task])
            return await charge("a")

        assert asyncio.run(main()) == "receipt-1"
        assert len(bank.charges) == 1

    def test_ctrl_c_during_back_off_leaves_a_state_that_recovers(self, flavour, monkeypatch):
        async def interrupt(self, seconds):
            raise KeyboardInterrupt

        bank = Bank("lost_request")
        charge = bank.checked_tool(flavour, settle=0, retry=Retry(deadline=5))
        with monkeypatch.context() as patched:
            for runtime in ("Blocking", "EventLoop"):
                patched.setattr(f"trueact._runtime.runtimes.{runtime}.sleep", interrupt)
            with pytest.raises(KeyboardInterrupt):
                charge("a")
        assert stored("running") == []
        assert charge("a") == "receipt-2"


class TestTimeout:
    def hanging(self, bank, release, writes_first=False, **options):
        @trueact.verified(**{"retry": Retry(timeout=0.05, deadline=0.6), **options})
        def charge(order):
            receipt = bank.charge(order) if writes_first else None
            release.wait(30)
            return receipt or bank.charge(order)

        return charge

    @pytest.mark.parametrize("kind", ["write", "keyed", "idempotent"])
    def test_a_thread_that_outlives_it_is_never_overlapped(self, kind):
        bank, release = Bank(), threading.Event()
        charge = self.hanging(bank, release, postcondition=bank.find, settle=0, kind=kind)
        for _ in range(2):
            with pytest.raises(InDoubt, match="still running"):
                charge("a")
        release.set()
        eventually(lambda: stored("applied"))
        assert len(bank.requests) == 1

    def test_its_late_result_is_recorded(self):
        bank, release = Bank(), threading.Event()
        charge = self.hanging(bank, release)
        with pytest.raises(InDoubt):
            charge("a")
        with pytest.raises(trueact.Refused):
            charge("A")
        release.set()
        eventually(lambda: stored("applied"))
        assert charge("a") == "receipt-1"

    def test_the_caller_goes_once_the_effect_shows(self):
        bank, release = Bank(), threading.Event()
        charge = self.hanging(bank, release, writes_first=True, postcondition=bank.find)
        assert charge("a") == charge("a") == "receipt-1"
        release.set()

    def test_no_effect_does_not_cover_it(self):
        @trueact.verified(no_effect=TimeoutError, retry=Retry(timeout=0.01))
        async def slow():
            await asyncio.sleep(30)

        with pytest.raises(InDoubt):
            asyncio.run(slow())

    def test_an_async_attempt_is_cancelled_and_verified(self):
        bank = Bank()

        @trueact.verified(postcondition=bank.find, settle=0, retry=Retry(timeout=0.3))
        async def charge(order):
            await asyncio.sleep(30 if current().attempt == 1 else 0)
            return bank.charge(order)

        assert asyncio.run(charge("a")) == "receipt-1"

    def test_a_postcondition_that_times_out_is_unknown(self, flavour, run):
        release = threading.Event()
        options = {"postcondition": lambda: release.wait(30), "retry": Retry(timeout=0.3)}
        assert Bank().tool(flavour, **options)("a") == "receipt-1"
        release.set()
        assert run.calls[0].effect == "unverified"

    def test_without_it_everything_stays_on_the_callers_thread(self):
        threads = []

        def note():
            threads.append(threading.get_ident())
            return True if len(threads) != 4 else Partial()

        options = dict.fromkeys(["precondition", "before", "postcondition", "repair"], note)
        trueact.verified(**options, settle=0)(note)()
        assert threads == [threading.get_ident()] * 6

    def test_sync_callbacks_of_an_async_tool_leave_the_loop_free(self):
        loop_ran = threading.Event()

        @trueact.verified(postcondition=lambda result: loop_ran.wait(30), settle=0)
        async def send():
            asyncio.get_running_loop().call_later(0.05, loop_ran.set)

        assert in_background(asyncio.run, send()).result(20) is None


GraphBubbleUp = type("GraphBubbleUp", (Exception,), {"__module__": "langgraph.errors"})


@pytest.mark.usefixtures("virtual_time")
class TestPause:
    def test_passes_through_and_runs_on_resume(self, flavour, run):
        pause = GraphBubbleUp()
        bank = Bank(pause)
        charge = bank.checked_tool(flavour, settle=600)
        with pytest.raises(GraphBubbleUp) as caught:
            charge("a")
        assert caught.value is pause
        assert (len(bank.requests), bank.reads, run.calls[0].outcome) == (1, [], None)
        assert charge("a") == "receipt-2"

    def test_is_done_on_resume_if_the_postcondition_holds(self, flavour):
        bank = Bank(("after", GraphBubbleUp()))
        charge = bank.checked_tool(flavour)
        with pytest.raises(GraphBubbleUp):
            charge("a")
        assert charge("a") == "receipt-1"

    def test_with_an_ambiguous_cause_keeps_its_doubt(self, flavour):
        pause = GraphBubbleUp()
        pause.__cause__ = TimeoutError()
        charge = Bank(("after", pause)).tool(flavour)
        with pytest.raises(GraphBubbleUp):
            charge("a")
        with pytest.raises(InDoubt):
            charge("a")


class TestPreconditionAndBefore:
    @pytest.mark.parametrize("answer", [lambda: False, lambda: None, lambda: 1, lambda: 1 / 0])
    def test_anything_but_true_refuses(self, flavour, answer):
        bank = Bank()
        with pytest.raises(trueact.Refused):
            bank.tool(flavour, precondition=answer)("a")
        assert bank.requests == []

    def test_refuses_a_replay_too_and_can_say_why(self, flavour):
        answers = iter([True, "not your order"])
        charge = Bank().tool(flavour, precondition=lambda order: next(answers))
        charge("a")
        with pytest.raises(trueact.Refused, match="not your order"):
            charge("a")

    def test_before_is_stored_and_tells_this_effect_from_an_older_identical_one(self, flavour):
        bank, up = Bank("ok", "lost_request"), False
        bank.charge("a")
        befores = []

        def count(order):
            befores.append(len(bank.charges))
            return befores[-1]

        def grew(order):
            return len(bank.charges) > current().before if up else Unknown()

        charge = bank.tool(flavour, before=count, postcondition=grew, settle=0)
        with pytest.raises(InDoubt):
            charge("a")
        up = True
        assert charge("a") == charge("a") == "receipt-3"
        assert (len(bank.charges), befores) == (2, [1])

    def test_a_failing_before_sends_nothing_and_can_be_repeated(self, flavour):
        bank, answers = Bank(), iter([lambda: 1 / 0, object, int])
        charge = bank.tool(flavour, before=lambda: next(answers)())
        with pytest.raises(ZeroDivisionError):
            charge("a")
        with pytest.raises(trueact.ConfigError, match="plain data"):
            charge("a")
        assert charge("a") == "receipt-1"
