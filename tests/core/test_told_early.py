"""An attempt outlives `Retry.timeout`, its effect shows, and its caller goes on."""

import threading

import pytest

import trueact
from tests.support.bank import Bank, stored
from tests.support.flavours import eventually
from trueact import Retry

pytestmark = pytest.mark.usefixtures("run")


def hanging(bank, release, fails):
    @trueact.verified(postcondition=bank.find, settle=0, retry=Retry(timeout=0.02))
    def charge(order):
        receipt = bank.charge(order)
        release.wait(30)
        if fails:
            raise TimeoutError
        return receipt

    return charge


@pytest.mark.parametrize("fails", [False, True])
def test_it_stays_applied_if_its_caller_has_undone_it_since(fails):
    bank, release = Bank(), threading.Event()
    assert hanging(bank, release, fails)("a") == "receipt-1"
    trueact.verified(bank.refund)("a")
    release.set()
    eventually(lambda: not stored("running"))
    assert (len(stored("applied")), len(bank.requests)) == (2, 1)


def test_it_is_listed_if_the_attempt_fails_and_its_effect_is_gone():
    bank, release = Bank(), threading.Event()
    assert hanging(bank, release, fails=True)("a") == "receipt-1"
    bank.refund("a")  # As the tool's own rollback would.
    release.set()
    eventually(lambda: not stored("running"))
    assert len(stored("owed")) == 1
