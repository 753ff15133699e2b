"""What a model reads when it repeats a call that a person has marked as done."""

import pytest

import trueact
from tests.support.bank import Bank, charging
from tests.support.model_calls import call


@pytest.mark.usefixtures("instrumented", "run")
def test_it_is_promised_no_result_that_there_is_not():
    bank = Bank("lost_reply")
    charge = trueact.verified(charging(bank))
    assert call(charge).error
    [doubt] = trueact.calls.find()
    trueact.calls.resolve(doubt.id, applied=True, reason="Seen at the bank.")
    told = call(charge).value
    assert ("not available" in told, "not run again" in told) == (True, True)
    assert (told.count("result"), len(bank.charges)) == (1, 1)
