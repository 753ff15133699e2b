"""Settling stored calls by their postconditions. Effects are counted at the bank."""

import asyncio
import gc
import threading
import time

import pytest

import trueact
from tests.calls.doubts import DarkBank, dark_tool, in_doubt, orphan, record_of, rewrite
from tests.support.bank import SETTLE, Bank
from tests.support.flavours import eventually, in_background
from trueact import Applied, Conflict, Partial, Retry, Unknown, calls, current, verified
from trueact._decorator import background

AT_ONCE = Retry(deadline=0)


def test_a_lost_reply_is_found_and_a_later_run_gets_it(flavour, store):
    bank, charge = dark_tool(flavour, "lost_reply")
    call = in_doubt(charge, "A", conversation="c")
    bank.is_dark = False
    assert [(each.id, each.state) for each in calls.verify()] == [(call, "applied")]
    assert calls.find() == []
    with trueact.run(conversation="c"):
        assert charge("A") == "receipt-1"
    assert len(bank.requests) == 1


def test_a_lost_request_is_found_absent_and_never_sent(flavour, store):
    bank, charge = dark_tool(flavour, "lost_request")
    call = in_doubt(charge, "A")
    bank.is_dark = False
    assert calls.verify(call)[0].state == "absent"
    assert (len(bank.requests), bank.charges) == (1, [])


def test_a_killed_workers_write_is_given_settle_to_show(flavour):
    bank, charge = dark_tool(flavour, "lost_reply", settle=30)
    call = in_doubt(charge, "A")
    orphan(call, lease=0.3)
    bank.is_dark, bank.charges[0].shows_at = False, time.monotonic() + 1
    assert calls.verify()[0].state == "applied"


def test_calls_wait_out_settle_side_by_side(flavour):
    bank, charge = dark_tool(flavour, *["lost_request"] * 8, settle=2)
    for order in range(8):
        orphan(in_doubt(charge, str(order)))
    bank.is_dark, read, visible = False, [], bank.visible
    bank.visible = lambda order: read.append(order) or visible(order)
    assert [each.state for each in calls.verify()] == ["absent"] * 8
    last_read_of_first = max(n for n, order in enumerate(read) if order == "0")
    assert len(set(read[:last_read_of_first])) > 1


def test_sync_checks_stay_on_the_callers_thread_with_no_loop():
    places = []

    def look():
        places.append(threading.current_thread())
        return asyncio.run(asyncio.sleep(0, Unknown() if len(places) == 2 else len(places) > 2))

    @verified(postcondition=look, retry=AT_ONCE)
    def send():
        raise TimeoutError

    in_doubt(send)
    assert calls.verify()[0].state == "applied"
    assert set(places) == {threading.current_thread()}


def test_verify_async_runs_async_checks_on_the_callers_loop():
    loops = []

    async def look():
        loops.append(asyncio.get_running_loop())
        return Unknown() if len(loops) == 2 else len(loops) > 2

    @verified(postcondition=look, retry=AT_ONCE)
    async def send():
        raise TimeoutError

    async def main():
        with pytest.raises(trueact.InDoubt):
            await send()
        with pytest.raises(trueact.ConfigError, match="verify_async"):
            calls.verify()
        return await calls.verify_async(calls.find()[0].key)

    assert asyncio.run(main())[0].state == "applied"
    assert len(set(loops)) == 1


@pytest.mark.parametrize(("verdict", "state"), [(Partial, "partial"), (Conflict, "conflict")])
def test_nothing_is_repaired(flavour, verdict, state):
    answers, repairs = [Unknown("down")] * 2, []
    look = lambda: answers.pop() if answers else verdict("no label")  # noqa: E731
    bank, charge = dark_tool(
        flavour, "lost_reply", postcondition=look, repair=lambda: repairs.append(1)
    )
    in_doubt(charge, "A")
    (entry,) = calls.verify()
    assert (entry.state, entry.note, repairs, len(bank.requests)) == (state, "no label", [], 1)


def test_without_settle_absence_settles_nothing(flavour):
    bank, charge = dark_tool(flavour, "lost_request", settle=None)
    call = in_doubt(charge, "A")
    rewrite(call, ended_at=time.time() - 3600)
    bank.is_dark = False
    (entry,) = calls.verify()
    assert entry.state == "in_doubt"
    assert "`settle`" in entry.note


def test_a_refuted_success_is_pointed_out(flavour, run):
    bank, charge = dark_tool(flavour, "no_op")
    assert charge("A") == "receipt-0"
    assert calls.verify()[0].state == "unverified"
    bank.is_dark = False
    (entry,) = calls.verify()
    assert (entry.state, entry.note) == ("absent", "its caller was told that it worked")


def test_a_call_that_died_before_sending_is_not_credited_with_an_older_effect(flavour):
    bank = Bank("lost_reply")
    answers = [Unknown("down")] * 2
    charge = bank.tool(
        flavour, postcondition=lambda: answers.pop() if answers else True, retry=AT_ONCE
    )
    orphan(in_doubt(charge, "A"), attempts=0, doubt=False)
    assert [(each.state, each.note) for each in calls.verify()] == [("absent", "it was never sent")]
    assert calls.verify()[0].owed


def test_a_running_call_is_left_to_its_owner():
    trueact.configure(lease=4)
    checks, release = [], threading.Event()

    @verified(postcondition=lambda result: checks.append(1) or True)
    def send():
        release.wait(60)

    sending = in_background(send)
    eventually(calls.find)
    (entry,) = calls.verify()
    assert (entry.state, entry.live, checks) == ("running", True, [])
    release.set()
    sending.result()


def test_repeated_checks_do_not_push_attempts_out_of_the_history(flavour):
    _, charge = dark_tool(flavour, "lost_reply", settle=0.01)
    call = in_doubt(charge, "A")
    for _ in range(3):
        calls.verify()
    assert [kind for _, kind, _ in calls.get(call).history] == ["attempt", "check", "check"]


def test_an_interrupted_verify_lets_go_of_every_call():
    seen = []

    def look(order):
        seen.append(order)
        if len(seen) == 6:
            raise KeyboardInterrupt
        return Unknown("down")

    @verified(postcondition=look, retry=AT_ONCE)
    def send(order):
        raise TimeoutError

    in_doubt(send, "A"), in_doubt(send, "B")
    with pytest.raises(KeyboardInterrupt):
        calls.verify()
    assert [(each.state, each.owner) for each in calls.find()] == [("in_doubt", None)] * 2


def test_the_check_gets_typed_arguments_and_before(flavour):
    got = []

    def look(when, items, **rest):
        got.append((when, items, rest, current().before, current().key))
        return len(got) > 1 or Unknown("down")

    @flavour.verified(postcondition=look, before=lambda: {1, 2}, retry=AT_ONCE)
    def send(when: tuple, /, *items, flag=False, **more):
        raise TimeoutError

    in_doubt(send, (1, b"x"), "a", "b", colour="red")
    assert calls.verify()[0].state == "applied"
    assert got[1] == got[0]


def assert_cannot_check(call, why, **options):
    before = record_of(call)
    (entry,) = calls.verify(call, **options)
    assert entry.note.startswith("cannot be checked")
    assert why in entry.note
    assert record_of(call) == before


@pytest.mark.parametrize(
    ("postcondition", "why"),
    [
        (None, "no postcondition"),
        (lambda result: True, "needs the tool's result"),
        (lambda pin: Unknown("down"), "'pin', which was not stored"),
        (lambda pin=None: Unknown("down"), "'pin', which was not stored"),
        (lambda client: Unknown("down"), "'client', which was not stored"),
        (lambda **everything: Unknown("down"), "which was not stored"),
    ],
)
def test_a_check_that_lacks_something_is_not_run(postcondition, why):
    key = trueact.Key(ignore="client")

    @verified(postcondition=postcondition, secrets="pin", key=key, retry=AT_ONCE, name=why)
    def send(pin, client):
        raise TimeoutError

    assert_cannot_check(in_doubt(send, "1234", object()), why)


def test_a_tool_that_is_not_loaded_is_named(flavour):
    call = in_doubt(dark_tool(flavour, "lost_reply")[1], "A")
    rewrite(call, tool="retired")
    assert_cannot_check(call, "no tool named retired")


def make_charge(bank, trueact_id=None):
    @verified(postcondition=bank.find, settle=SETTLE, retry=AT_ONCE)
    def charge(order):
        return bank.charge(order)

    if trueact_id:
        charge.trueact_id = trueact_id
    return charge


def test_a_closures_call_is_never_checked_against_another_closure():
    ours, theirs = DarkBank("lost_reply"), Bank()
    charge, other = make_charge(ours), make_charge(theirs)
    call = in_doubt(charge, "A")
    assert calls.verify(call)[0].note == "the postcondition could not tell: the bank is down"
    rewrite(call, instance="from another process")
    assert_cannot_check(call, "no trueact_id")
    del charge
    gc.collect()
    assert_cannot_check(call, "no trueact_id")
    assert (theirs.reads, other.__name__) == ([], "charge")


def test_a_closure_is_found_by_its_trueact_id():
    ours, theirs = DarkBank("lost_reply"), Bank()
    tools = [make_charge(theirs, "theirs")]
    call = in_doubt(make_charge(ours, "ours"), "A")
    background._timetable.due.clear()  # Its checks would keep the closure alive.
    assert_cannot_check(call, '"ours" is not loaded')
    tools.append(make_charge(ours, "ours"))
    ours.is_dark = False
    assert (calls.verify()[0].state, theirs.reads) == ("applied", [])


def decorated_twice(order, amount=1):
    raise TimeoutError


def test_one_function_with_two_checks_is_checked_by_neither():
    tools = [
        verified(postcondition=each.find, retry=AT_ONCE)(decorated_twice)
        for each in (Bank(), DarkBank())
    ]
    assert_cannot_check(in_doubt(tools[1], "A"), "cannot be told")


class Drawer:
    def __init__(self, trueact_id, bank):
        self.trueact_id, self.bank = trueact_id, bank

    @verified(postcondition=lambda self, order: self.bank.find(order), settle=SETTLE, retry=AT_ONCE)
    def charge(self, order):
        return self.bank.charge(order)

    @verified(postcondition=lambda order: SHARED.pop(), retry=AT_ONCE)
    def close(self, order):
        raise TimeoutError


SHARED = []


def test_a_method_is_checked_only_with_its_own_instance():
    ours, theirs = Drawer("ours", DarkBank("lost_reply")), Drawer("theirs", Bank())
    call = in_doubt(ours.charge, "A")
    ours.bank.is_dark = False
    assert_cannot_check(call, "takes 'self'", instances=[theirs])
    assert calls.verify(instances=[theirs, Drawer("ours", ours.bank)])[0].state == "applied"
    assert theirs.bank.reads == []


def test_a_check_that_takes_no_self_needs_no_instance():
    SHARED[:] = [Applied("closed"), Unknown("down"), False]
    in_doubt(Drawer(None, None).close, "A")
    assert calls.verify()[0].result == "closed"
