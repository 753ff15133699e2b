"""An attempt outlives `Retry.timeout`, its effect shows, and its caller goes on."""

import threading

import pytest

import trueact
from tests.support.bank import Bank, stored
from tests.support.flavours import eventually
from trueact import Retry

pytestmark = pytest.mark.usefixtures("run")


def hanging(bank, release, error=None):
    @trueact.verified(postcondition=bank.find, settle=0, retry=Retry(timeout=0.02))
    def charge(order):
        receipt = bank.charge(order)
        release.wait(30)
        if error:
            raise error
        return receipt

    return charge


@pytest.mark.parametrize("error", [None, TimeoutError])
def test_it_is_unverified_if_its_caller_may_have_undone_it_since(error):
    bank, release = Bank(), threading.Event()
    assert hanging(bank, release, error)("a") == "receipt-1"
    trueact.verified(bank.refund)("a")
    release.set()
    eventually(lambda: not stored("running"))
    assert (len(stored("unverified")), len(bank.requests)) == (1, 1)


@pytest.mark.parametrize("error", [None, TimeoutError, RuntimeError])
def test_it_is_owed_if_the_attempt_rolls_its_effect_back(error):
    bank, release = Bank(), threading.Event()
    assert hanging(bank, release, error)("a") == "receipt-1"
    bank.refund("a")
    release.set()
    eventually(lambda: not stored("running"))
    assert len(stored("owed")) == 1


def test_a_run_that_is_entered_again_matches_the_calls_after_it_in_order():
    bank, release = Bank(), threading.Event()
    key, retry = trueact.Key(scope="call"), Retry(timeout=0.2)

    @trueact.verified(postcondition=bank.find, settle=0, key=key, retry=retry)
    def charge(order):
        receipt = bank.charge(order)
        return (receipt != "receipt-1" or release.wait(30)) and receipt

    receipts = []
    for count in 1, 2, 2:
        with trueact.run("job", "chat"):
            receipts = [charge("a") for _ in range(count)]
    release.set()
    eventually(lambda: not stored("running"))
    assert (receipts, len(bank.charges)) == (["receipt-1", "receipt-2"], 2)
