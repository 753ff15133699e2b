import pytest

import trueact
from tests.calls.doubts import dark_tool, in_doubt
from tests.support.bank import Bank
from tests.support.flavours import eventually
from trueact import ConfigError, Refused, calls, verified
from trueact._ledger import expiry


def test_a_pause_stops_new_sends_and_not_replays(flavour, store, run):
    bank = Bank()
    charge = bank.tool(flavour)
    charge("A")
    calls.pause(charge.function, reason="incident 7", by="ana")
    assert list(calls.paused().values()) == ["by ana: incident 7"]
    assert charge("A") == "receipt-1"
    with pytest.raises(Refused, match="paused"):
        charge("B")
    calls.purge(0, tool="another")
    assert (len(bank.requests), len(calls.find("all"))) == (1, 1)
    calls.resume("charge")
    assert (charge("B"), calls.paused()) == ("receipt-2", {})


def test_a_pause_stops_a_resend_that_is_under_way(flavour, run):
    bank = Bank("lost_request")
    charge = bank.checked_tool(
        flavour, postcondition=lambda: bool(bank.requests and calls.pause(charge.function))
    )
    with pytest.raises(Refused, match="paused"):
        charge("A")
    assert len(bank.requests) == 1


def test_a_pause_keeps_to_its_namespace_and_outlasts_a_purge(flavour):
    charge = Bank().tool(flavour, key="order")
    calls.pause(charge.function)
    calls.purge(0)
    with pytest.raises(Refused):
        charge("A")
    trueact.configure(namespace="other")
    assert (charge("A"), calls.paused()) == ("receipt-1", {})


def test_a_wrong_name_pauses_and_resumes_nothing():
    @verified(name="refund_booking")
    def refund(): ...

    @verified(kind="read", name="look_at_order")
    def look(): ...

    with pytest.raises(calls.NotFound, match="Did you mean 'refund_booking'"):
        calls.pause("refund_bokking")
    with pytest.raises(ConfigError, match="is a read"):
        calls.pause(look)
    assert calls.paused() == {}
    calls.pause("next_release", force=True)
    with pytest.raises(calls.NotFound, match="Paused: next_release"):
        calls.resume("next_relase")


def test_purge_keeps_all_that_prevents_a_duplicate(flavour, store):
    bank = Bank("lost_reply", "lost_reply")
    charge, keyed = bank.tool(flavour), bank.tool(flavour, key="order", name="charge_by_order")
    doubted, untold = in_doubt(charge, "A"), in_doubt(charge, "B", conversation="c")
    calls.resolve(untold, applied=True, result="receipt-2", reason="seen")
    with trueact.run():
        charge("C"), keyed("D")
    assert calls.purge() == calls.purge(3600) == 0
    assert calls.purge(0) == 2
    assert calls.purge(0) == 0
    assert [each.id for each in calls.find()] == [doubted]
    assert [each.arguments.get("order") for each in calls.find("applied")] == ["B", None]
    with trueact.run(conversation="c"):
        charge("B")
        with pytest.raises(trueact.ResultLost):
            keyed("D")
    assert len(bank.requests) == 4


def test_purge_goes_by_the_retention(flavour, run, monkeypatch):
    monkeypatch.setattr(expiry, "sweep_all", lambda *_: None)
    trueact.configure(retention=0.01)
    Bank().tool(flavour)("A")
    eventually(calls.purge)
    assert calls.find("all") == []


def test_purge_keeps_a_runs_link_to_the_call_that_it_adopted(flavour):
    bank, charge = dark_tool(flavour, "lost_reply")
    for run in ("first", "second"):
        with trueact.run(run, conversation="c"), pytest.raises(trueact.InDoubt):
            charge("A")
    calls.purge(0)
    bank.is_dark = False
    for run in ("first", "second"):
        with trueact.run(run, conversation="c"):
            charge("A")
    assert len(bank.charges) == 1


def test_purge_keeps_the_steps_of_a_call_whose_caller_was_never_told():
    bank, stops = Bank(), [KeyboardInterrupt]
    charge = verified(name="charge_a_step")(lambda order: bank.charge(order))

    @verified(kind="idempotent", postcondition=lambda: bool(bank.charges))
    def check_out():
        charge("goods")
        if stops:
            raise stops.pop()

    with trueact.run("r"), pytest.raises(KeyboardInterrupt):
        check_out()
    assert [each.state for each in calls.verify()] == ["applied"]
    calls.purge(0)
    with trueact.run("r"):
        check_out()
    assert len(bank.charges) == 1
