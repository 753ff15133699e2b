"""Keeping many leases, and starting no more calls than can be kept."""

import asyncio
import io
import queue
import shutil
import threading
import time

import pytest

import trueact
from tests.ledger.stores import on, proxied
from tests.support.bank import Bank, stored
from tests.support.flavours import eventually, in_background
from trueact import LedgerError
from trueact._engine.claim import Claim
from trueact._ledger.pool import Pool
from trueact._ledger.record import State
from trueact._ledger.urls import current_ledger


@on("postgres", "valkey")
def test_many_calls_keep_their_leases_on_a_distant_ledger(url):
    count, sent = 150, []

    async def main():
        go = asyncio.Event()

        @trueact.verified(key="order")
        async def ship(order: int) -> None:
            sent.append(order)
            await go.wait()

        calls = asyncio.gather(*map(ship, range(count)))
        while len(sent) < count:
            await asyncio.wait([calls], timeout=0.01)
        proxy.delay = 0.02  # One at a time, a round would take twice the lease or more.
        proxy.requests.clear()
        await asyncio.sleep(2)
        trips, proxy.delay = len(proxy.requests), 0
        ledger = current_ledger()
        now, running = ledger.read("").now, list(ledger.scan("", [State.RUNNING]))
        go.set()
        await calls
        assert [each.is_live(now) for each in running] == [True] * count
        assert trips < 30

    with proxied(url) as proxy:
        trueact.configure(ledger=proxy.url, lease=1.5)
        asyncio.run(main())


class Slow:
    """A call in flight on a ledger whose renewals wait for `can_renew`."""

    def __init__(self, monkeypatch):
        trueact.configure(ledger="memory://", lease=0.2)
        self.can_renew, self.can_end = threading.Event(), threading.Event()
        ledger, self.renewals = current_ledger(), 0
        renew = ledger.renew

        def when_allowed(records):
            self.can_renew.wait(30)
            answer = renew(records)
            self.renewals += 1
            return answer

        monkeypatch.setattr(ledger, "renew", when_allowed)
        tool = trueact.verified(lambda order: self.can_end.wait(30), name="slow", key="order")
        self.call = in_background(tool, "slow")
        eventually(lambda: time.monotonic() > ledger.heartbeat._behind_at)


@pytest.fixture
def slow(monkeypatch):
    yield (started := Slow(monkeypatch))
    started.can_renew.set()
    started.can_end.set()


def test_when_behind_a_new_call_is_refused_and_one_in_flight_goes_on(slow, flavour, monkeypatch):
    monkeypatch.setattr("trueact._engine.claim._PAUSES_WHEN_BEHIND", [0.01])
    bank = Bank()
    with trueact.run(), pytest.raises(LedgerError, match=r"not sent.*behind in renewing"):
        bank.tool(flavour)("a")
    assert (bank.requests, len(stored())) == ([], 1)
    slow.can_end.set()
    assert slow.call.result(30) is True
    assert len(stored(State.APPLIED)) == 1


def test_when_behind_a_new_call_waits_for_the_renewal(slow):
    bank = Bank()
    call = in_background(trueact.verified(bank.charge, key="order"), "a")
    time.sleep(0.3)
    assert bank.requests == []
    slow.can_renew.set()
    assert call.result(30) == "receipt-1"


def test_a_renewal_does_not_send_its_owner_to_the_back_of_the_queue(slow, monkeypatch):
    slow.can_renew.set()
    eventually(lambda: slow.renewals > 1)
    ledger, turns, write = current_ledger(), [], Claim._write
    store, late = ledger.write, [True]

    def with_a_late_renewal(entry, *given):
        reply = store(entry, *given)
        if late and not reply.stored and late.pop():
            ledger.renew([reply.record])
        return reply

    monkeypatch.setattr(ledger, "write", with_a_late_renewal)
    monkeypatch.setattr(Claim, "_write", lambda *given: turns.append(1) or write(*given))
    slow.can_end.set()
    slow.call.result(30)
    assert (late, len(turns), len(stored(State.APPLIED))) == ([], 1, 1)


def test_a_call_ends_although_each_wait_for_a_thread_outlasts_a_renewal(slow, monkeypatch):
    slow.can_renew.set()
    ledger, turns, write = current_ledger(), [], Claim._write

    def after_a_renewal():
        before = slow.renewals
        eventually(lambda: slow.renewals > before + 1)

    def queued(claim, record, *given):
        if record.tool == "busy" and record.owner and ledger.heartbeat.keeps(record.owner):
            turns.append(1)
            after_a_renewal()
            if len(turns) == 1:  # Even the second try on the same thread has met a renewal.
                return ledger.read(record.id)
            assert len(turns) < 4
        return write(claim, record, *given)

    monkeypatch.setattr(Claim, "_write", queued)
    bank = Bank()
    tool = trueact.verified(
        bank.charge, name="busy", key="order", postcondition=lambda: bool(bank.charges)
    )
    assert tool("a") == "receipt-1"
    assert len(turns) >= 2


def test_a_thread_that_waits_for_a_connection_is_not_overtaken_for_ever():
    pool, served = Pool(io.BytesIO, size=1), threading.Event()

    def hog():
        while not served.is_set():
            pool.use(lambda _: time.sleep(0.002))

    hogging = in_background(hog)
    try:
        for _ in range(5):
            time.sleep(0.01)
            assert pool.use(lambda connection: connection.closed) is False
    finally:
        served.set()
        hogging.result(30)


def test_closing_a_ledger_stops_its_sweep_so_that_nothing_opens_it_again(tmp_path, monkeypatch):
    folder = tmp_path / "state"
    trueact.configure(ledger=f"sqlite:///{folder}/ledger.db")
    ledger, sweeps = current_ledger(), queue.SimpleQueue()

    def endless(limit, skip):
        sweeps.put(threading.current_thread())
        return ["gone"] * limit

    monkeypatch.setattr(ledger, "expired", endless)
    trueact.verified(key="order")(lambda order: None)("A")
    sweep = sweeps.get(timeout=10)
    ledger.close()
    shutil.rmtree(folder)
    sweep.join(5)
    assert not sweep.is_alive()
    assert not folder.exists()
