"""A campaign takes a tool for a lookup by the same rule as a run does."""

import pytest

from trueact._traces.model import Step
from trueact.campaign._advice import _for_tool


@pytest.mark.parametrize("name", ["crm__get_order", "refund_status", "check_order", "ship"])
def test_a_wrong_guess_still_gets_the_advice_for_a_write(name):
    [change] = _for_tool(Step(kind="tool", name=name, outcome="reported", protection=("none",)))
    assert ("looks like a lookup" in change.problem) == (name != "ship")
    assert "postcondition" in change.remedy
