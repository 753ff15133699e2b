"""Which other calls a call in doubt holds back."""

import contextlib
import multiprocessing
import os
import threading
import time

import pytest

import trueact
from tests.ledger.conftest import cluster, pgbouncer, postgres, url, valkey  # noqa: F401
from tests.ledger.stores import on
from tests.ledger.workers import forked
from tests.support.asking import reply
from tests.support.bank import Bank
from tests.support.flavours import eventually, in_background
from trueact import InDoubt, Refused, Repeated, Unknown, calls, verified
from trueact._engine.claim import Claim
from trueact._ledger.memory import MemoryLedger

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def doubt(tool, *args, **kwargs):
    with pytest.raises(InDoubt) as raised:
        tool(*args, **kwargs)
    return raised.value.reference


class TestTheSameCall:
    def test_is_held_across_the_tenant(self, flavour):
        bank = Bank("lost_reply")
        charge = bank.tool(flavour)
        for message in ("first", "second", None):
            with trueact.run(message, tenant="acme"):
                doubt(charge, "a")
        with trueact.run(tenant="globex"):
            assert charge("a") == "receipt-2"

    def test_goes_ahead_elsewhere_once_it_proves_absent(self, flavour):
        bank, up = Bank("lost_request"), threading.Event()
        check = lambda order: bank.find(order) if up.is_set() else Unknown()  # noqa: E731
        charge = bank.tool(flavour, postcondition=check, settle=0)
        with trueact.run():
            doubt(charge, "a")
        up.set()
        with trueact.run():
            assert charge("a") == "receipt-2"
        assert calls.find() == []

    def test_may_be_confirmed_elsewhere_once_it_proves_applied(self):
        bank = Bank("lost_reply")
        charge = verified(name="charge")(lambda order: bank.charge(order))
        with trueact.run():
            calls.resolve(doubt(charge, "a"), applied=True, result="private", reason="seen")
        with trueact.run():
            (told,) = reply((charge, {"order": "a"}))
            assert ("private" in told.value, len(bank.charges)) == (False, 1)
            assert reply((charge, {"order": "a"}))[0].value == "receipt-2"

    def test_that_is_running_elsewhere_holds_nobody_up(self, flavour):
        bank, everyone = Bank(), threading.Barrier(5)
        charge = flavour.verified()(lambda: (everyone.wait(30), bank.charge("a"))[1])

        def user():
            with trueact.run():
                return charge()

        assert len({each.result(30) for each in [in_background(user) for _ in range(5)]}) == 5

    def test_of_an_idempotent_tool_holds_nobody_up(self, flavour):
        charge = Bank(KeyboardInterrupt()).tool(flavour, kind="idempotent")
        with contextlib.suppress(KeyboardInterrupt), trueact.run():
            charge("a")
        with trueact.run():
            assert charge("a") == "receipt-2"

    @pytest.mark.parametrize("is_resolved", [True, False])
    def test_days_later_is_not_swallowed(self, flavour, trueact_sandbox, is_resolved):
        bank, up = Bank("lost_reply"), threading.Event()
        check = lambda order: bank.find(order) if up.is_set() else Unknown()  # noqa: E731
        charge = bank.tool(flavour, postcondition=check, settle=0)
        with trueact.run("monday", "chat"):
            doubt(charge, "a")
        up.set()
        if is_resolved:
            calls.verify()
        trueact_sandbox.sleep(3 * 86400)
        for _ in range(2):
            with trueact.run("thursday", "chat"), pytest.raises(Repeated) as repeated:
                charge("a")
        assert repeated.value.result == "receipt-1"
        with trueact.run("friday", "chat"):
            assert charge("a") == "receipt-2"

    def test_days_after_it_was_settled_goes_ahead_elsewhere(self, flavour, trueact_sandbox):
        charge = Bank("lost_reply").tool(flavour)
        with trueact.run():
            calls.resolve(doubt(charge, "a"), applied=True, reason="seen")
        trueact_sandbox.sleep(86400)
        with trueact.run():
            assert charge("a") == "receipt-2"


@pytest.mark.parametrize(
    ("first", "second", "goes_ahead"),
    [
        ({"order_id": "#W1"}, {"order_id": "#W2"}, True),
        ({"order": 1, "cents": 5}, {"order": 10, "cents": 5}, True),
        ({"to": "ann", "text": "Hi"}, {"to": "bob", "text": "Hi"}, True),
        ({"who": "ann@example.com"}, {"who": "bob@example.com"}, True),
        ({"path": "my files/a.txt"}, {"path": "my files/b.txt"}, True),
        ({"legs": [{"flight_number": "H1"}]}, {"legs": [{"flight_number": "H2"}]}, True),
        ({"board": "b1", "card_id": "c1"}, {"board": "b1", "card_id": "c2"}, True),
        ({"payment_method_id": "p1"}, {"payment_method_id": "p2"}, True),
        ({"order_id": "#W1"}, {"order_id": "w1"}, False),
        ({"order": "A7", "memo": "rent"}, {"order": "A7", "memo": "Q3"}, False),
        ({"order": "A7", "amount": "10"}, {"order": "A7", "amount": "10.00"}, False),
        ({"cents": 5, "card_id": "c1"}, {"cents": 5, "card_id": "c2"}, False),
        ({"order": "A7"}, {"order": "A7", "customer_id": "C1"}, False),
        ({"order": "A7", "idempotency_key": "k1"}, {"order": "A7", "idempotency_key": "k2"}, False),
        (
            {"order": "A7", "cents": 5, "transaction_id": "t1"},
            {"order": "A7", "cents": 5, "transaction_id": "t2"},
            False,
        ),
        ({"cents": 5, "transaction_id": "t1"}, {"cents": 5, "transaction_id": "t2"}, True),
        ({"to": ["ann"]}, {"to": ["ann", "bob"]}, False),
        ({"name": "Ann"}, {"name": "Ann Lee"}, False),
        ({"item": "coffee"}, {"item": "Coffee"}, False),
        ({"room": "A1", "day": "2031-05-01"}, {"room": "A1", "day": "2031-05-01T09:00"}, False),
    ],
)
def test_only_a_call_about_another_subject_goes_ahead(first, second, goes_ahead):
    bank = Bank("lost_reply")
    send = verified(name="send")(lambda **arguments: bank.charge("a"))
    with trueact.run(conversation="chat"):
        doubt(send, **first)
    with trueact.run(conversation="chat"), contextlib.suppress(Refused):
        send(**second)
    assert len(bank.charges) == 1 + goes_ahead


@on("sqlite", "postgres", "valkey")
def test_each_of_several_doubts_holds_its_own_rewording(url):  # noqa: F811
    trueact.configure(ledger=url)
    bank = Bank(*["lost_reply"] * 3)
    charge = verified(name="charge")(lambda order, memo="": bank.charge(order))
    with trueact.run(conversation="chat"):
        references = {order: doubt(charge, order) for order in "abc"}
    with trueact.run(conversation="chat"):
        for order in "abc":
            with pytest.raises(Refused) as refused:
                charge(order, "again")
            assert refused.value.reference == references[order]
        assert charge("d") == "receipt-4"


@on("sqlite", "postgres", "valkey")
@pytest.mark.parametrize(
    ("conversation", "memo", "error"), [("other", "rent", InDoubt), ("chat", "Rent", Refused)]
)
def test_a_call_whose_worker_has_just_died_is_held_too(url, conversation, memo, error):  # noqa: F811
    trueact.configure(ledger=url, lease=1)
    paid, parent = multiprocessing.get_context("fork").Value("i"), os.getpid()

    @verified
    def pay(order, memo):
        paid.value += 1
        if os.getpid() != parent:
            os._exit(1)

    def work():
        with trueact.run("first", "chat"):
            pay("a", "rent")

    forked(work).join(30)
    with trueact.run("second", conversation):
        with pytest.raises(error):
            pay("a", memo)
        pay("b", memo)
    assert paid.value == 2


def test_a_dead_workers_call_stays_held_however_many_follow():
    trueact.configure(lease=0.05)
    parent = os.getpid()
    pay = verified(name="pay")(lambda order, memo: os.getpid() == parent or os._exit(1))

    def work():
        with trueact.run(conversation="chat"):
            pay("a", "rent")

    forked(work).join(30)
    eventually(lambda: not calls.find("running")[0].live)
    trueact.configure(lease=15)
    with trueact.run(conversation="chat"):
        [pay(f"order-{n}", "") for n in range(40)]
    with trueact.run(conversation="chat"), pytest.raises(Refused):
        pay("a", "Rent")


def test_a_slow_answer_from_the_ledger_does_not_make_a_live_call_dead(monkeypatch):
    trueact.configure(ledger="memory://", lease=2)
    sent, answered, told = threading.Event(), threading.Event(), []
    recent, tell = MemoryLedger.recent, Claim.tell

    @verified
    def pay(order):
        sent.set()
        return order == "b" or answered.wait(30)

    def work(order):
        with trueact.run(conversation="chat"):
            return pay(order)

    first = in_background(work, "a")
    sent.wait(30)
    monkeypatch.setattr(MemoryLedger, "recent", lambda *given: time.sleep(2.2) or recent(*given))
    monkeypatch.setattr(Claim, "tell", lambda claim, it: told.append(it) or tell(claim, it))
    work("b")
    answered.set()
    assert first.result()
    assert not any(record.was_left for record in told)


@pytest.mark.parametrize("held", ["token", "question"])
def test_an_object_that_is_built_for_each_message_keeps_its_doubt(held):
    bank = Bank("lost_reply")

    class Tools:
        def __init__(self, value):
            vars(self).update({"account_id": "ann", held: value})

        @verified
        def pay(self, order):
            return bank.charge(order)

    for message in ("first", "second"):
        with trueact.run(conversation="chat"):
            doubt(Tools(message).pay, "a")
    assert len(bank.charges) == 1
