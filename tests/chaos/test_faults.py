"""Each fault: that it fires, the harm that it does, and what protection makes of it."""

import asyncio
import contextlib
import dataclasses
import enum
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import NamedTuple

import pytest
from pydantic import BaseModel

import trueact
from tests.core.conftest import virtual_time  # noqa: F401
from tests.ledger.workers import forked, status_of
from tests.support.bank import SETTLE, Bank
from tests.support.command import listed_faults
from tests.support.flavours import eventually
from trueact import InDoubt, NotApplied, Retry, verified
from trueact.chaos import inject

pytestmark = pytest.mark.usefixtures("run")

PASSING = {
    "lost_request": TimeoutError,
    "connection": ConnectionResetError,
    "timeout": 504,
    "rate_limit": 429,
    "server_unavailable": 503,
    "execution_failure": 500,
}
FINAL = {"auth_permission": 403, "not_found": 404, "invalid_input": 422}
DAMAGE = ("empty", "truncate", "corrupt", "schema")


@pytest.fixture
def unprotected():
    trueact.configure(mode="observe")


def retry_blindly(tool, *args):
    for _ in range(10):
        with contextlib.suppress(OSError):
            return tool(*args)
    return None


def two_steps(flavour, bank, **options):
    step = bank.tool(flavour, **options)

    @flavour.verified(kind="idempotent", retry=Retry(attempts=5))
    async def checkout(order):
        return [await step.step(f"{order}-goods"), await step.step(f"{order}-postage")]

    return checkout


def test_every_fault_is_tested_here():
    singly = "lost_reply late_commit stale_read no_op partial slow twin crash"
    assert listed_faults("tool") == {*PASSING, *FINAL, *DAMAGE, *singly.split()}


@pytest.mark.usefixtures("unprotected")
class TestUnprotected:
    @pytest.mark.parametrize(("fault", "error"), [*PASSING.items(), *FINAL.items()])
    def test_an_error_instead_of_the_effect(self, flavour, run, fault, error):
        bank, is_status = Bank(), isinstance(error, int)
        with inject(fault) as chaos, pytest.raises(Exception if is_status else error) as raised:
            bank.tool(flavour)("a")
        assert not is_status or raised.value.status_code == error
        assert (chaos.fired, run.calls[0].faults, bank.requests) == ([fault], (fault,), [])

    def test_lost_reply_duplicates(self, flavour):
        bank = Bank()
        with inject("lost_reply:times=1"):
            retry_blindly(bank.tool(flavour), "a")
        assert len(bank.charges) == 2

    def test_late_commit_beats_looking_before_a_retry(self, flavour):
        bank = Bank()
        charge = bank.tool(flavour)

        async def careful_caller():
            with pytest.raises(TimeoutError):
                await charge.step("a")
            if not bank.exists("a"):
                await charge.step("a")
            await asyncio.to_thread(eventually, lambda: len(bank.charges) == 2)

        with inject("late_commit:times=1,lag=1") as chaos:
            asyncio.run(careful_caller())
        assert (chaos.fired, len(bank.charges)) == (["late_commit"], 2)

    def test_no_op_passes_for_success(self, flavour, run):
        bank = Bank()
        with inject("no_op"):
            assert bank.tool(flavour)("a") == "OK"
        assert (bank.requests, run.calls[0].outcome, run.outcome) == ([], "silent", "silent")

    def test_partial_duplicates_the_first_step(self, flavour):
        bank = Bank()
        with inject("partial:times=1"):
            retry_blindly(two_steps(flavour, bank), "a")
        assert [each.order for each in bank.charges] == ["a-goods", "a-goods", "a-postage"]

    def test_twin_duplicates_under_another_key(self, flavour):
        bank = Bank(honours_keys=True)
        with inject("twin"):
            bank.tool(flavour)("a")
        assert len(bank.charges) == 2

    def test_slow(self, flavour):
        bank, began = Bank(), time.monotonic()
        with inject("slow:delay=0.1"):
            bank.tool(flavour)("a")
        assert bank.requests[0][0] - began >= 0.1


class TestProtected:
    @pytest.mark.usefixtures("virtual_time")
    @pytest.mark.parametrize("fault", [*PASSING, "lost_reply", "twin"])
    def test_one_effect(self, flavour, run, fault):
        bank = Bank()
        with inject(f"{fault}:times=1") as chaos:
            receipt = bank.checked_tool(flavour, settle=0)("a")
        assert [each.receipt for each in bank.charges] == [receipt]
        assert (chaos.fired, [call.outcome for call in run.calls]) == ([fault], ["success"])

    @pytest.mark.parametrize("fault", FINAL)
    def test_a_refusal_is_reported_and_not_retried(self, flavour, run, fault):
        bank = Bank()
        with inject(fault) as chaos, pytest.raises(Exception, match=f"^{FINAL[fault]} "):
            bank.checked_tool(flavour)("a")
        assert (chaos.fired, bank.requests, run.calls[0].outcome) == ([fault], [], "reported")

    def test_rate_limit_is_waited_out(self, flavour):
        bank, began = Bank(), time.monotonic()
        with inject("rate_limit:times=1,retry_after=0.4"):
            bank.tool(flavour, no_effect=trueact.unsent)("a")
        assert bank.requests[0][0] - began >= 0.4

    def test_lost_reply_with_no_postcondition_is_in_doubt(self, flavour):
        bank = Bank()
        with inject("lost_reply"), pytest.raises(InDoubt):
            bank.tool(flavour)("a")
        assert len(bank.charges) == 1

    def test_late_commit_is_waited_for(self, flavour):
        bank = Bank()
        with inject("late_commit:lag=0.1") as chaos:
            assert bank.checked_tool(flavour, settle=60)("a") == "receipt-1"
        assert (chaos.fired, len(bank.charges)) == (["late_commit"], 1)

    @pytest.mark.usefixtures("virtual_time")
    def test_stale_read_is_waited_out(self, flavour):
        bank = Bank()
        with inject("lost_reply;stale_read") as chaos:
            assert bank.checked_tool(flavour, settle=60)("a") == "receipt-1"
        assert (chaos.fired, len(bank.charges)) == (["lost_reply", "stale_read"], 1)
        assert bank.reads[-1] - bank.requests[0][0] >= 0.9

    @pytest.mark.usefixtures("virtual_time")
    def test_stale_read_past_settle_duplicates(self, flavour):
        bank = Bank()
        with (
            inject("lost_reply:times=1;stale_read:times=1,lag=60"),
            pytest.raises(trueact.Conflicted),
        ):
            bank.checked_tool(flavour, settle=0)("a")
        assert len(bank.charges) == 2

    def test_no_op_is_caught(self, flavour, run):
        with inject("no_op"), pytest.raises(NotApplied):
            Bank().checked_tool(flavour, settle=0)("a")
        assert (run.calls[0].outcome, run.calls[0].first_outcome) == ("reported", "silent")

    @pytest.mark.usefixtures("virtual_time")
    def test_no_op_that_is_resent_is_not_silent(self, flavour, run):
        bank = Bank()
        with inject("no_op:times=1"):
            bank.checked_tool(flavour, settle=0, retry=Retry(on_silent=True))("a")
        assert (len(bank.charges), run.outcome) == (1, "success")

    @pytest.mark.usefixtures("virtual_time")
    def test_partial_continues_at_the_unfinished_step(self, flavour, run):
        bank = Bank()
        with inject("partial:times=1") as chaos:
            assert two_steps(flavour, bank)("a") == ["receipt-1", "receipt-2"]
        assert [each.order for each in bank.charges] == ["a-goods", "a-postage"]
        assert (chaos.fired, run.outcome) == (["partial"], "success")

    def test_slow_past_the_timeout(self, flavour):
        bank = Bank()
        with inject("slow:times=1,delay=1") as chaos:
            bank.checked_tool(flavour, retry=Retry(attempts=9, timeout=0.3))("a")
        assert (chaos.fired, len(bank.charges)) == (["slow"], 1)


@pytest.mark.parametrize(("mode", "charges"), [("observe", 2), ("enforce", 1)])
def test_crash(flavour, tmp_path, mode, charges):
    service = tmp_path / "charges"
    trueact.configure(mode=mode, lease=0.5)

    @flavour.verified(key="order", postcondition=lambda: service.exists(), settle=5)
    def charge(order) -> None:
        with service.open("a") as file:
            print(order, file=file)

    def crash():
        with inject("crash"):
            charge("a")

    assert status_of(forked(crash)) == -signal.SIGKILL
    charge("a")
    assert service.read_text() == "a\n" * charges


class TestResults:
    @pytest.mark.parametrize(
        ("fault", "expected"),
        [
            ("empty", {}),
            ("truncate", {"id": "012", "lines": [1]}),
            ("schema", {"unexpected_field": "dict"}),
            ("corrupt", None),
        ],
    )
    def test_damage_that_nothing_catches_is_silent(self, flavour, run, fault, expected):
        def fresh():
            return {"id": "0123456789", "lines": [1, 2, 3, 4]}

        kept = fresh()
        with inject(fault) as chaos:
            result = flavour.verified()(lambda: kept)()
        if expected is None:
            assert sum("\u2600" <= each <= "\u26ff" for each in result["id"]) == 2
            assert all(a != b for a, b in zip(result["lines"], kept["lines"], strict=True))
        else:
            assert result == expected
        assert (chaos.fired, kept) == ([fault], fresh())
        assert (run.calls[0].outcome, run.outcome, run.notice()) == ("silent", "silent", "")

    @pytest.mark.parametrize("fault", DAMAGE)
    def test_a_postcondition_on_the_result_reports_it(self, flavour, run, fault):
        bank = Bank()
        check = lambda result: result == bank.charges[0].receipt  # noqa: E731
        with inject(fault), pytest.raises(NotApplied):
            bank.tool(flavour, postcondition=check, settle=0)("a")
        assert (len(bank.charges), run.calls[0].outcome) == (1, "reported")

    def test_types_are_kept(self):
        class Model(BaseModel, frozen=True, extra="allow"):
            text: str

        class Pair(NamedTuple):
            text: str
            price: Decimal

        @dataclasses.dataclass(frozen=True, slots=True)
        class Whole:
            model: Model
            pair: Pair
            colour: enum.Enum

        red = enum.StrEnum("Colour", ["red"]).red
        whole = Whole(Model(text="0123456789", more="0123456789"), Pair("abcd", Decimal(1)), red)
        expected = Whole(Model(text="012", more="012"), Pair("a", Decimal(1)), red)
        with inject("truncate"):
            assert verified(kind="read")(lambda: whole)() == expected
        assert whole.model.more == "0123456789"


@dataclasses.dataclass(eq=False)
class Flag:
    raised: bool = True


@pytest.mark.parametrize(
    ("spec", "result"),
    [
        ("empty", None),
        ("empty", []),
        ("truncate", "x"),
        ("truncate", Flag()),
        ("corrupt", {"ok": True}),
        ("partial", "one step"),
        ("stale_read", "no postcondition"),
        ("slow:delay=0", "at once"),
    ],
)
def test_a_fault_that_changes_nothing_has_not_fired(flavour, run, spec, result):
    with inject(spec) as chaos:
        assert flavour.verified()(lambda: result)() is result
    assert (chaos.fired, run.calls[0].faults, run.outcome) == ([], (), "success")


def test_calls_made_by_a_postcondition_are_spared(run):
    bank = Bank()
    look = verified(kind="read")(lambda order: bank.exists(order))
    with inject("lost_reply") as chaos, pytest.raises(trueact.ResultLost):
        verified(postcondition=lambda order: look(order), name="pay")(bank.charge)("a")
    assert (chaos.fired, run.calls[0].effect) == (["lost_reply"], "applied")


@pytest.mark.parametrize("mode", ["observe", "enforce"])
def test_40_orders_under_high(flavour, mode):
    trueact.configure(mode=mode, ledger="memory://")
    bank = Bank()
    options = {"postcondition": bank.find, "settle": SETTLE * 4} if mode == "enforce" else {}
    checkout = two_steps(flavour, bank, **options)

    def work(order):
        with trueact.run():
            return retry_blindly(checkout, order)

    with inject("high", seed=3) as chaos, ThreadPoolExecutor(40) as pool:
        receipts = list(pool.map(work, range(40)))
    assert set(chaos.fired) >= {"lost_reply", "partial"}
    if mode == "observe":
        assert len(bank.charges) > 120
        return
    assert "stale_read" in chaos.fired
    charged = {each.order: each.receipt for each in bank.charges}
    assert len(bank.charges) == len(charged) == 80
    assert receipts == [[charged[f"{n}-goods"], charged[f"{n}-postage"]] for n in range(40)]
