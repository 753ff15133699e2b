"""One test or more for each row of "When two calls are the same" in docs/identity.md."""

import asyncio
import contextlib
import threading
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import uuid4

import pytest
from pydantic import BaseModel, Field

import trueact
from tests.support.asking import requested_as
from tests.support.bank import SETTLE, Bank, Declined, stored
from tests.support.flavours import Flavour, eventually, in_background
from trueact import (
    ConfigError,
    InDoubt,
    Key,
    KeyConflict,
    Refused,
    Repeated,
    ResultLost,
    Retry,
    Unknown,
)
from trueact._runtime import runtimes


def behind_switch(bank):
    """A postcondition that is down until `up` is set."""
    up = threading.Event()
    return up, lambda order: bank.find(order) if up.is_set() else Unknown()


def gated(flavour, bank, **options):
    """A tool that waits for `gate` before it charges."""
    gate, entered = threading.Event(), threading.Event()

    @flavour.verified(**options)
    def charge(order):
        entered.set()
        gate.wait(30)
        return bank.charge(order)

    return charge, gate, entered


class Order(BaseModel):
    sku: str
    count: int = 1


class TestSameRun:
    def test_a_repeat_replays(self, flavour, run):
        bank = Bank()
        charge = bank.tool(flavour)
        assert charge("a") == charge("a") == "receipt-1"
        assert len(bank.charges) == 1
        assert [(call.replayed, call.attempts) for call in run.calls] == [(False, 1), (True, 0)]

    def test_a_resume_replays(self, flavour):
        bank = Bank()
        charge = bank.tool(flavour)
        with contextlib.suppress(RuntimeError), trueact.run("job-1"):
            charge("a")
            raise RuntimeError("the model's provider answered 500")
        with trueact.run("job-1"):
            assert charge("a") == "receipt-1"
        assert len(bank.charges) == 1

    def test_parallel_identical_calls_wait_and_share(self, flavour, run):
        bank = Bank()
        charge, gate, entered = gated(flavour, bank)
        callers = [in_background(charge, "a") for _ in range(8)]
        entered.wait(30)
        threading.Timer(0.1, gate.set).start()
        assert {each.result(30) for each in callers} == {"receipt-1"}
        assert len(bank.requests) == 1

    def test_identical_calls_on_one_event_loop(self, run):
        bank = Bank()

        @trueact.verified
        async def charge(order):
            await asyncio.sleep(0.05)
            return bank.charge(order)

        async def main():
            return await asyncio.gather(*(charge("a") for _ in range(40)))

        assert set(asyncio.run(main())) == {"receipt-1"}

    def test_an_identical_call_is_in_doubt_at_its_deadline(self, flavour, run):
        bank = Bank()
        charge, gate, entered = gated(flavour, bank, retry=Retry(deadline=0.1))
        owner = in_background(charge, "a")
        entered.wait(30)
        with pytest.raises(InDoubt, match="still running"):
            charge("a")
        gate.set()
        assert owner.result(30) == "receipt-1"

    @pytest.mark.parametrize("falsy", [None, 0, "", [], False])
    def test_a_falsy_result_is_a_result(self, flavour, run, falsy):
        bank = Bank()

        @flavour.verified()
        def charge(order):
            bank.charge(order)
            return falsy

        charge("a")
        assert repr(charge("a")) == repr(falsy)
        assert len(bank.charges) == 1

    def test_a_call_id_is_never_the_identity(self, flavour, run):
        bank = Bank()
        charge = bank.tool(flavour)
        for call_id, order in [("call_0", "a"), ("call_1", "a"), ("call_0", "b")]:
            with requested_as(call_id):
                charge(order)
        assert [each.order for each in bank.charges] == ["a", "b"]


class TestArguments:
    @pytest.mark.parametrize(
        ("annotation", "one", "other", "same"),
        [
            (float, 1, 1.0, True),
            (int, "1", 1, True),
            (str, 7, "7", True),
            (Decimal, "1.50", Decimal("1.5"), True),
            (dict, {"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
            (list[int], (1, 2), ["1", 2], True),
            (set[str], ["a", "b"], {"b", "a"}, True),
            (Order, {"sku": "x"}, Order(sku="x", count=1), True),
            (
                datetime,
                datetime(2030, 1, 1, tzinfo=UTC),
                datetime(2030, 1, 1, 1, tzinfo=timezone(timedelta(hours=1))),
                True,
            ),
            (int, "zz", "zz", True),
            (object, 1, True, False),
            (object, 1, "1", False),
            (list[int], [1, 2], [2, 1], False),
            (Order, {"sku": "x", "gift": True}, {"sku": "x"}, False),
            (Decimal, Decimal("1." + "0" * 40 + "1"), Decimal(1), False),
        ],
    )
    def test_are_coerced(self, flavour, run, annotation, one, other, same):
        got = []

        @flavour.verified()
        def send(value: annotation):
            got.append(value)

        send(one)
        send(value=other)
        assert got[0] is one
        assert len(got) == (1 if same else 2)

    def test_a_fresh_default_inside_a_model_does_not_make_a_new_call(self, flavour, run):
        class Ticket(BaseModel):
            title: str
            id: str = Field(default_factory=lambda: uuid4().hex)

        got = []

        @flavour.verified()
        def send(ticket: Ticket):
            got.append(ticket)

        send({"title": "x"})
        send(Ticket(title="x"))
        assert len(got) == 1

    def test_defaults_are_filled_in_and_a_new_one_changes_nothing(self, flavour, run):
        bank = Bank()

        @flavour.verified()
        def charge(order, amount=10):
            return bank.charge(order)

        charge("a", 10.0)

        @flavour.verified()
        def charge(order, amount=10, currency="EUR"):
            return bank.charge(order)

        assert charge("a") == "receipt-1"

    def test_injected_ones_are_left_out(self, flavour, run):
        config = type("RunnableConfig", (dict,), {"__module__": "langchain_core.runnables"})
        bank = Bank()

        @flavour.verified()
        def charge(order, settings: config | None, cancellation_token):
            return bank.charge(order)

        assert charge("a", {"step": 1}, object()) == charge("a", {"step": 2}, object())

    def test_a_name_alone_does_not_make_one_special(self, flavour, run):
        @flavour.verified()
        def subscribe(cls: str, callbacks: list[str]):
            return [cls, *callbacks]

        for cls, url in ["ax", "ay", "by"]:
            assert subscribe(cls, [url]) == [cls, url]

    def test_are_sent_as_they_were_on_entry(self, run):
        @trueact.verified
        async def send(message):
            return message["to"]

        async def main():
            message, sends = {}, []
            for to in "abc":
                message["to"] = to
                sends.append(asyncio.create_task(send(message)))
                await asyncio.sleep(0)
            return await asyncio.gather(*sends)

        assert asyncio.run(main()) == list("abc")

    def test_ignored_ones_are_left_out(self, flavour, run):
        charge = Bank().tool(flavour, key=Key(ignore="memo"))
        assert charge("a", memo="one") == charge("a", memo=object())


class Account:
    def __init__(self, bank, trueact_id=None):
        self.bank, self.trueact_id = bank, trueact_id

    @trueact.verified
    def charge(self, order):
        return self.bank.charge(order)

    @trueact.verified
    async def charge_async(self, order):
        return self.bank.charge(order)

    def call(self, flavour):
        return asyncio.run(self.charge_async("a")) if flavour.is_async else self.charge("a")


@pytest.mark.usefixtures("run")
class TestInstances:
    def test_count_through_trueact_id(self, flavour):
        bank = Bank()
        results = [Account(bank, name).call(flavour) for name in ("eu", "eu", "us")]
        assert results == ["receipt-1", "receipt-1", "receipt-2"]

    def test_two_live_ones_without_it_are_an_error(self, flavour):
        one, other = Account(Bank()), Account(Bank())
        assert one.call(flavour) == one.call(flavour)
        with pytest.raises(ConfigError, match="trueact_id"):
            other.call(flavour)
        assert other.bank.requests == []

    def test_a_successor_of_a_dead_one_is_not(self, flavour):
        bank = Bank()
        results = [Account(bank).call(flavour) for _ in range(2)]
        assert results == ["receipt-1", "receipt-1"]

    def test_nor_if_the_ledgers_thread_is_slow_to_leave(self, monkeypatch):
        has_ended, fulfil = threading.Event(), runtimes._fulfil
        monkeypatch.setattr(runtimes, "_fulfil", lambda *job: (fulfil(*job), has_ended.wait(30)))
        bank, flavour = Bank(), Flavour(is_async=True)
        try:
            assert [Account(bank).call(flavour) for _ in range(2)] == ["receipt-1"] * 2
        finally:
            has_ended.set()

    def test_unless_that_one_held_other_values(self, flavour):
        def pay(region):
            account = Account(Bank())
            account.region = region
            return account.call(flavour)

        pay("eu")
        with pytest.raises(ConfigError, match="trueact_id"):
            pay("us")

    def test_closures_over_different_things_are_an_error(self, flavour):
        one, other = Bank().tool(flavour), Bank().tool(flavour)
        one("a")
        other("b")
        with pytest.raises(ConfigError, match="trueact_id"):
            other("a")

    def test_closures_over_the_same_things_are_one_tool(self):
        def make(bank):
            @trueact.verified
            def charge(order):
                return bank.charge(order)

            return charge

        bank = Bank()
        one, other = make(bank), make(bank)
        assert one("a") == other("a")


@pytest.mark.usefixtures("run")
class TestUndone:
    def tools(self, flavour, bank, **options):
        @flavour.verified()
        def refund(order):
            bank.refund(order)

        return bank.checked_tool(flavour, **options), refund

    def test_book_cancel_book_again(self, flavour):
        bank = Bank()
        charge, refund = self.tools(flavour, bank)
        charge("a")
        refund("a")
        assert charge("a") == charge("a") == "receipt-2"
        assert len(bank.charges) == 1
        assert bank.requests[0][1] != bank.requests[1][1]

    def test_an_undo_that_is_slow_to_show_is_waited_for(self, flavour):
        bank = Bank()
        charge = bank.checked_tool(flavour, settle=1)

        @flavour.verified()
        def refund(order):
            threading.Timer(0.1, bank.refund, [order]).start()

        charge("a")
        refund("a")
        assert charge("a") == "receipt-2"

    def test_not_while_it_holds(self, flavour):
        bank = Bank()
        charge, refund = self.tools(flavour, bank)
        charge("a")
        refund("b")
        assert charge("a") == "receipt-1"

    def test_not_for_one_stale_read(self, flavour, trueact_sandbox):
        bank, answers = Bank(), iter([True, False])
        charge, refund = self.tools(
            flavour, bank, postcondition=lambda: next(answers, True), settle=30
        )
        charge("a")
        refund("b")
        assert charge("a") == "receipt-1"

    def test_not_without_a_write_between(self, flavour):
        bank = Bank()
        charge, refund = self.tools(flavour, bank)
        refund("a")
        charge("a")
        bank.refund("a")
        assert charge("a") == "receipt-1"
        assert len(bank.reads) == 1

    def test_not_for_a_business_key(self, flavour):
        charge, refund = self.tools(flavour, Bank(), key="order")
        charge("a")
        refund("a")
        with pytest.raises(Repeated, match="no longer there"):
            charge("a")

    @pytest.mark.parametrize(
        ("ids", "receipt"),
        [("1 2 1", "receipt-1"), ("1 2 3", "receipt-2"), ("1 1 1", "receipt-2")],
    )
    def test_not_for_a_frameworks_replay(self, flavour, ids, receipt):
        charge, refund = self.tools(flavour, Bank())
        for call_id, tool in zip(ids.split(), (charge, refund, charge), strict=True):
            with requested_as(call_id):
                result = tool("a")
        assert result == receipt

    def test_with_no_settle_it_is_neither_resent_nor_called_a_success(
        self, flavour, trueact_sandbox
    ):
        bank = Bank()
        charge, refund = self.tools(flavour, bank, settle=None)
        charge("a")
        refund("a")
        with pytest.raises(Repeated):
            charge("a")
        assert len(bank.requests) == 1


@pytest.mark.parametrize(
    "second",
    [("r2", "c", "t"), ("r1", "other", "t"), ("r1", "c", "other")],
    ids=["later run", "another conversation", "another tenant"],
)
def test_elsewhere_it_is_a_new_call(flavour, second):
    charge = Bank().tool(flavour)
    with trueact.run("r1", "c", "t"):
        charge("a")
    with trueact.run(*second):
        assert charge("a") == "receipt-2"


def test_namespaces_keep_applications_apart(flavour, monkeypatch):
    charge = Bank().tool(flavour, key="order")
    charge("a")
    monkeypatch.setenv("TRUEACT_NAMESPACE", "other")
    assert charge("a") == "receipt-2"


def test_conversation_scope(flavour):
    charge = Bank().tool(flavour, key=Key(scope="conversation"))
    results = []
    for conversation in "aab":
        with trueact.run(conversation=conversation):
            results.append(charge("a"))
    assert results == ["receipt-1", "receipt-1", "receipt-2"]


def test_an_inner_run_keeps_the_tenant():
    with trueact.run(tenant=7), trueact.run() as inner:
        assert inner.tenant == "7"


class TestAdoption:
    def leave_in_doubt(self, flavour, bank):
        up, check = behind_switch(bank)
        charge = bank.tool(flavour, postcondition=check, settle=0)
        with trueact.run("r1", "chat"), pytest.raises(InDoubt):
            charge("a")
        return charge, up

    @pytest.mark.parametrize(
        ("fault", "receipt"), [("lost_reply", "receipt-1"), ("lost_request", "receipt-2")]
    )
    def test_a_later_run_settles_it(self, flavour, fault, receipt):
        bank = Bank(fault)
        charge, up = self.leave_in_doubt(flavour, bank)
        up.set()
        for run_id in ("r2", "r2", "r1"):
            with trueact.run(run_id, "chat"):
                assert charge("a") == receipt
        assert len(bank.charges) == 1
        assert len({key for _, key in bank.requests}) == 1
        with trueact.run("r3", "chat"):
            charge("a")
        assert len(bank.charges) == 2

    def test_or_is_in_doubt_too(self, flavour):
        bank = Bank("lost_reply")
        charge, _ = self.leave_in_doubt(flavour, bank)
        with trueact.run("r2", "chat"):
            with pytest.raises(InDoubt):
                charge("a")
            with pytest.raises(Refused):
                charge("a", memo="again")
        assert len(bank.requests) == 1

    def test_another_conversation_does_not_adopt(self, flavour):
        charge, up = self.leave_in_doubt(flavour, Bank("lost_reply"))
        up.set()
        with trueact.run("r2", "other"), pytest.raises(Repeated) as repeated:
            charge("a")
        assert repeated.value.result is None
        with trueact.run("r2", "chat"):
            assert charge("a") == "receipt-1"
        with trueact.run("r3", "other"):
            assert charge("a") == "receipt-2"

    def test_a_resumed_run_adopts_what_a_later_one_left(self, flavour):
        bank = Bank(Declined(), "lost_reply")
        charge = bank.tool(flavour)
        for run_id, error in [("r1", Declined), ("r2", InDoubt), ("r1", InDoubt)]:
            with trueact.run(run_id, "chat"), pytest.raises(error):
                charge("a")
        assert len(bank.charges) == 1


class TestRewording:
    def test_is_refused_until_the_doubt_is_resolved(self, flavour, run):
        bank = Bank("lost_reply")
        up, check = behind_switch(bank)
        charge = bank.tool(flavour, postcondition=check, settle=0)
        with pytest.raises(InDoubt) as doubt:
            charge("a", memo="for the lamp")
        with pytest.raises(Refused) as refusal:
            charge("a", memo="lamp")
        assert refusal.value.reference == doubt.value.reference
        assert len(bank.requests) == 1
        up.set()
        charge("a", memo="for the lamp")
        assert charge("b") == "receipt-2"

    def test_two_calls_in_doubt_do_not_block_each_other(self, flavour, run):
        bank, both = Bank("lost_reply", "lost_reply"), threading.Barrier(2)
        up, check = behind_switch(bank)

        @flavour.verified(postcondition=check, settle=0)
        def charge(order):
            both.wait(30)
            return bank.charge(order)

        for call in [in_background(charge, order) for order in "ab"]:
            assert isinstance(call.exception(30), InDoubt)
        up.set()
        assert {charge("a"), charge("b")} == {"receipt-1", "receipt-2"}

    def test_other_tools_runs_and_finished_calls_go_on(self, flavour):
        bank = Bank("ok", "lost_reply")
        charge, other = bank.tool(flavour), bank.tool(flavour, name="other")
        with trueact.run(conversation="chat"):
            charge("done")
            with pytest.raises(InDoubt):
                charge("a")
            assert (charge("done"), other("a")) == ("receipt-1", "receipt-3")
        with trueact.run(conversation="chat"):
            assert charge("b") == "receipt-4"

    def test_a_business_key_tells_calls_apart(self, flavour, run):
        charge = Bank("lost_reply").tool(flavour, key="order")
        with pytest.raises(InDoubt):
            charge("a")
        assert charge("b") == "receipt-2"


class TestBusinessKey:
    @pytest.mark.parametrize("key", ["order", ("order", "amount"), lambda order: order.upper()])
    def test_holds_when_the_job_is_run_again(self, flavour, key):
        bank = Bank()
        charge = bank.tool(flavour, key=key)
        for day in ("monday", "tuesday"):
            with trueact.run(day, tenant="acme"):
                assert charge("a") == "receipt-1"
        with trueact.run(tenant="other"):
            assert charge("a") == "receipt-2"

    def test_needs_no_run(self, flavour, caplog):
        charge = Bank().tool(flavour, key="order")
        assert charge("a") == charge("a")
        assert "no_run" not in caplog.text

    def test_with_no_tenant_another_conversation_does_not_get_the_value(self, flavour):
        bank = Bank()

        @flavour.verified(key="order")
        def typed(order) -> dict:
            return {"receipt": bank.charge(order)}

        charge = bank.tool(flavour, key="order")
        with trueact.run(conversation="ann"):
            charge("a"), typed("b")
        with trueact.run(conversation="bob"):
            with pytest.raises(ResultLost):
                charge("a")
            with pytest.raises(ResultLost):
                typed("b")
        with trueact.run(conversation="ann"):
            assert charge("a") == "receipt-1"
        assert len(bank.charges) == 2

    @pytest.mark.parametrize("first", ["ok", "lost_reply"])
    def test_other_arguments_conflict(self, flavour, first):
        bank = Bank(first)
        charge = bank.tool(flavour, key="order")
        with contextlib.suppress(InDoubt):
            charge("a", 10)
        with pytest.raises(KeyConflict):
            charge("a", 20)
        assert len(bank.requests) == 1

    def test_other_arguments_conflict_with_a_running_call(self, flavour):
        gate = threading.Event()

        @flavour.verified(key="order")
        def charge(order, amount):
            gate.wait(30)

        first = in_background(charge, "a", 10)
        eventually(lambda: stored("running"))
        with pytest.raises(KeyConflict):
            charge("a", 20)
        gate.set()
        first.result(30)

    @pytest.mark.parametrize("first", [Declined(), "lost_request", "no_op"])
    def test_other_arguments_are_a_new_call_once_it_had_no_effect(self, flavour, first):
        bank = Bank(first)
        charge = bank.checked_tool(flavour, key="order", retry=Retry(attempts=1))
        with pytest.raises((Declined, TimeoutError, trueact.NotApplied)):
            charge("a", 10)
        assert charge("a", 20) == "receipt-2"
        assert bank.requests[0][1] != bank.requests[1][1]

    def test_but_not_if_the_failed_call_did_write(self, flavour):
        bank = Bank(("after", Declined()), lag=0.3)
        charge = bank.checked_tool(flavour, key="order", settle=30)
        with pytest.raises(Declined):
            charge("a", 10)
        with pytest.raises(KeyConflict):
            charge("a", 20)
        assert len(bank.charges) == 1

    def test_a_repeat_is_verified_with_the_ignored_arguments_that_were_sent(self, flavour):
        titles, up = [], threading.Event()

        def is_open(title):
            return title in titles if up.is_set() or not titles else Unknown()

        @flavour.verified(key=Key("incident", ignore="title"), postcondition=is_open, settle=0)
        def open_issue(incident, title) -> None:
            titles.append(title)
            raise TimeoutError

        with pytest.raises(InDoubt):
            open_issue(1, "Disk full")
        up.set()
        open_issue(1, "The disk is full")
        assert titles == ["Disk full"]

    @pytest.mark.parametrize("empty", [None, ""])
    def test_an_empty_one_is_an_error(self, flavour, empty):
        with pytest.raises(ConfigError, match="empty"):
            Bank().tool(flavour, key="order")(empty)

    def test_a_narrower_scope_needs_a_run(self, flavour):
        charge = Bank().tool(flavour, key=Key("order", scope="run"))
        with pytest.raises(ConfigError, match="no run is open"):
            charge("a")
        for receipt in ("receipt-1", "receipt-2"):
            with trueact.run():
                assert charge("a") == charge("a") == receipt


class TestNoRun:
    def test_each_call_is_new_and_it_warns_once(self, flavour, caplog):
        charge = Bank().tool(flavour, name=f"charge-{uuid4()}")
        assert [charge("a"), charge("a")] == ["receipt-1", "receipt-2"]
        assert caplog.text.count("trueact.no_run") == 1

    def test_does_not_share_with_an_identical_running_call(self, flavour):
        bank, both = Bank(), threading.Barrier(2)
        charge = flavour.verified()(lambda: (both.wait(30), bank.charge("a"))[1])
        calls = [in_background(charge) for _ in range(2)]
        assert {each.result(30) for each in calls} == {"receipt-1", "receipt-2"}

    @pytest.mark.parametrize("fault", ["lost_reply", "lost_request"])
    def test_settles_a_doubt_and_gets_no_result_of_it(self, flavour, fault):
        bank = Bank(fault)
        up, check = behind_switch(bank)
        charge = bank.tool(flavour, postcondition=check, settle=SETTLE)
        for _ in range(2):
            with pytest.raises(InDoubt):
                charge("a")
        up.set()
        if fault == "lost_request":
            assert charge("a") == "receipt-2"
        for _ in range(2 * (fault == "lost_reply")):  # A loop that retries on any error.
            with pytest.raises(Repeated) as repeated:
                charge("a")
            assert repeated.value.result is None
        assert len(bank.charges) == 1
