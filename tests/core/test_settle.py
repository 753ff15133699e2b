"""`settle` holds when a clock is set, and is not trusted below the lag that has been seen."""

import contextlib
import time

import pytest

import trueact
from tests.support.bank import Bank
from trueact import InDoubt, NotApplied, Retry, TrueactError
from trueact._runtime import clock

HOUR = 3600


@pytest.fixture
def set_clock(monkeypatch):
    """Moves the ledger's clock, and this worker's too unless it is on another machine."""

    def by(seconds, is_elsewhere=False):
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + seconds)
        if is_elsewhere:
            monkeypatch.setattr(clock.current, "boot", "another")
        else:
            monkeypatch.setattr(clock.current, "now", time.time)

    return by


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_step_forward_does_not_skip_settle(flavour, run, set_clock, is_elsewhere):
    bank = Bank("lost_reply", lag=30)
    charge = bank.checked_tool(flavour, settle=60, retry=Retry(deadline=0.02))
    with pytest.raises(InDoubt):
        charge("A")
    set_clock(HOUR, is_elsewhere)
    with pytest.raises(InDoubt):
        charge("A")
    assert len(bank.charges) == 1


def test_a_step_back_does_not_bring_a_providers_key_back(flavour, run, set_clock):
    bank = Bank("lost_reply")  # By the second call it has forgotten the key.
    charge = bank.tool(flavour, kind="keyed", provider_ttl=0.05, retry=Retry(attempts=1))
    with pytest.raises(InDoubt):
        charge("A")
    time.sleep(0.06)
    set_clock(-HOUR)
    with pytest.raises(InDoubt):
        charge("A")
    assert len(bank.charges) == 1


@pytest.mark.parametrize("step", [0, -HOUR])
def test_a_lag_that_was_once_seen_is_waited_out_by_every_worker(flavour, run, set_clock, step):
    bank = Bank("ok", "lost_reply", lag=0.3)
    charge = bank.checked_tool(flavour, settle=0.02)
    with pytest.raises(NotApplied):
        charge("A1")
    time.sleep(0.4)
    set_clock(step)
    assert charge("A1") == "receipt-1"
    in_another_process = bank.checked_tool(flavour, settle=0.02)
    assert in_another_process("B2") == "receipt-2"
    assert len(bank.charges) == 2


def test_a_duplicate_that_the_postcondition_finds_teaches_the_same(flavour, run):
    bank = Bank("lost_reply", "ok", "lost_reply", lag=600)

    def find(order):
        for each in bank.charges if len(bank.charges) == 2 else ():
            each.shows_at = 0
        return bank.find(order)

    charge = bank.checked_tool(flavour, postcondition=find, settle=0.02)
    with pytest.raises(trueact.Conflicted):
        charge("A1")
    bank.lag = 0.07  # Less than that took, with its back-off.
    assert charge("B2") == "receipt-3"


@pytest.mark.parametrize(("kind", "level"), [("write", "WARNING"), ("keyed", "INFO")])
def test_every_resend_is_logged(flavour, run, caplog, kind, level):
    caplog.set_level("INFO", "trueact")
    charge = Bank("lost_request").checked_tool(flavour, settle=0, kind=kind)
    with contextlib.suppress(TrueactError):
        charge("A")
    (logged,) = (each for each in caplog.records if "trueact.resend" in each.message)
    assert (logged.levelname, run.calls[0].reference in logged.message) == (level, True)


def test_a_slow_read_that_ends_after_settle_is_followed_by_one_that_counts(
    flavour, run, trueact_sandbox
):
    bank = Bank("no_op")

    def find(order):
        trueact_sandbox.sleep(20)
        return trueact.current().key and bank.find(order)

    charge = bank.tool(flavour, postcondition=find, settle=10, retry=Retry(deadline=15))
    with pytest.raises(NotApplied):
        charge("A")
    assert (len(bank.reads), len(bank.requests)) == (2, 1)
