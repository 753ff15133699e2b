"""A tool loses one reply, sends something else that lands, and returns in its own words."""

import pytest
import requests

import trueact
from tests.wire.services import LOST
from trueact import InDoubt, Repeated, Unknown, calls, verified
from trueact._wire.writes import Write, watching

pytestmark = pytest.mark.usefixtures("trueact_sandbox")


def refunds(service):
    return sum(each.target == "/refunds" for each in service.effects)


def refund_tool(service, **options):
    service.reset(LOST)

    @verified(**options)
    def refund(order):
        try:
            requests.post(f"{service.url}/refunds", json=order, timeout=30)
            return "Refunded."
        except requests.RequestException:
            requests.post(f"{service.url}/alerts", timeout=30)
            return "That did not work, and the team knows."

    with trueact.run("first", conversation="ann") as run:
        refund("A1")
    assert (run.calls[0].effect, refunds(service)) == ("unverified", 1)
    return refund, run.calls[0].reference


@pytest.mark.parametrize("conversation", ["ann", "bob"])
def test_no_other_run_sends_it_again_until_it_is_settled(service, conversation):
    refund, reference = refund_tool(service)
    for turn in ("second", "third"):
        with trueact.run(turn, conversation=conversation), pytest.raises(InDoubt):
            refund("A1")
    assert refunds(service) == 1
    calls.resolve(reference, applied=True, reason="Seen at the bank")
    with trueact.run("fourth", conversation=conversation):
        assert refund("A1") == "Refunded."


def test_its_own_run_replays_it_and_another_order_goes_ahead(service):
    refund, _ = refund_tool(service)
    with trueact.run("first", conversation="ann"):
        assert "did not work" in refund("A1")
    with trueact.run("second", conversation="ann"):
        assert refund("B2") == "Refunded."
    assert refunds(service) == 2


def test_a_postcondition_that_can_be_read_again_settles_it(service):
    can_read = []

    def holds():
        return bool(trueact.current().key and refunds(service)) if can_read else Unknown()

    refund, reference = refund_tool(service, postcondition=holds, settle=0)
    can_read.append(True)
    with trueact.run("second", conversation="ann"), pytest.raises(Repeated, match="older request"):
        refund("A1")
    assert (calls.get(reference).state, refunds(service)) == ("applied", 1)


def test_long_after_it_is_a_new_request_and_old_ones_hide_no_new_doubt(service, monkeypatch):
    monkeypatch.setattr("trueact._engine.holds.MAX_HISTORY", 3)
    refund, _ = refund_tool(service)
    with monkeypatch.context() as days_pass:
        days_pass.setattr("trueact._engine.holds.FRESH", -1.0)
        for _ in range(5):
            service.reset(LOST)
            with trueact.run() as run:
                refund("A1")
            assert refunds(service) == 1
    with trueact.run(), pytest.raises(InDoubt) as raised:
        refund("A1")
    assert raised.value.reference == run.calls[0].reference


def test_a_request_that_is_only_still_under_way_holds_nothing(service):
    @verified
    def unlock():
        watching().begin(Write("POST", "hooks"), is_http=True)
        requests.post(f"{service.url}/unlock", timeout=30)

    for _ in range(2):
        with trueact.run():
            unlock()
    assert len(service.effects) == 2
