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


def test_it_stays_applied_if_its_caller_has_undone_it_since():
    bank, release = Bank(), threading.Event()
    assert hanging(bank, release)("a") == "receipt-1"
    trueact.verified(bank.refund)("a")
    release.set()
    eventually(lambda: not stored("running"))
    assert (len(stored("applied")), len(bank.requests)) == (2, 1)


@pytest.mark.parametrize(
    ("error", "goes_on"), [(None, False), (TimeoutError, True), (RuntimeError, False)]
)
def test_it_is_listed_if_the_attempt_rolls_its_effect_back(error, goes_on):
    bank, release = Bank(), threading.Event()
    assert hanging(bank, release, error)("a") == "receipt-1"
    if goes_on:
        trueact.verified(name="send_receipt")(lambda order: None)("a")
    bank.refund("a")
    release.set()
    eventually(lambda: not stored("running"))
    assert len(stored("owed")) == 1
