"""Threads, processes, forks and kills on one SQLite ledger. Effects are counted in shop.py."""

import functools
import os
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest

import trueact
from tests.ledger import shop
from tests.support.bank import stored
from tests.support.flavours import eventually
from trueact._engine import registry
from trueact._ledger.heartbeat import Heartbeat

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@pytest.fixture
def start(workers, flavour):
    return functools.partial(workers.start, shop.call, is_async=flavour.is_async)


def go():
    shop.path("go").touch()


def assert_intact():
    with closing(sqlite3.connect(shop.path("ledger.db"))) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


class TestIdenticalCalls:
    def test_without_protection_each_has_an_effect(self, workers):
        for caller in [workers.start(shop.at_once, 4, tool="unprotected") for _ in range(4)]:
            caller.answer()
        assert shop.effects() == ["a"] * 4

    def test_16_threads(self, workers, flavour):
        together = threading.Barrier(16)
        shop.tools(flavour.is_async)  # Made once, for all the threads.

        def call(_):
            together.wait()
            return shop.call("unchecked", is_async=flavour.is_async)

        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(call, range(16)))
        (effect,) = shop.entries("effects")
        assert answers == [effect["receipt"]] * 16

    def test_16_tasks(self, workers):
        answers = shop.gather(16)
        (effect,) = shop.entries("effects")
        assert answers == [effect["receipt"]] * 16

    def test_16_processes_that_also_create_the_file(self, workers):
        callers = [
            workers.start(shop.at_once, 16, tool="unchecked", is_async=n % 2 == 1, lease=60)
            for n in range(16)
        ]
        answers = [each.answer() for each in callers]
        (effect,) = shop.entries("effects")
        assert answers == [effect["receipt"]] * 16
        assert_intact()

    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_children_of_a_process_that_has_the_ledger_open(self, workers, method):
        earlier = shop.call(order="earlier")
        callers = [workers.start(shop.at_once, 2, method=method, lease=60) for _ in range(2)]
        assert len({each.answer() for each in callers} | {shop.call()}) == 1
        assert shop.call(order="earlier") == earlier
        assert shop.effects() == ["earlier", "a"]


class TestKilled:
    def test_after_the_effect_the_repeat_verifies(self, start):
        killed = start(plan={"after a": "die"})
        killed.dies()
        assert len(stored("running")) == 1
        assert start().answer() == killed.receipt
        assert shop.effects() == ["a"]

    @pytest.mark.parametrize(("point", "effects"), [("before a", []), ("after a", ["a"])])
    def test_with_no_postcondition_it_stays_in_doubt(self, start, point, effects):
        start("unchecked", plan={point: "die"}).dies()
        assert [start("unchecked").answer() for _ in range(2)] == ["InDoubt"] * 2
        assert shop.effects() == effects
        assert len(stored("in_doubt")) == 1

    def test_before_the_effect_one_repeat_sends_under_the_same_key(self, start):
        start(plan={"before a": "die"}).dies()
        repeats = [start(lease=60) for _ in range(4)]
        assert len({repeat.answer() for repeat in repeats}) == 1
        assert shop.effects() == ["a"]
        first, second = shop.entries("requests")
        assert first == second

    def test_a_request_that_lands_after_the_lease_is_not_resent(self, start):
        start(plan={"before a": "die"}).dies()
        repeat = start(settle=10)
        eventually(lambda: len(shop.entries("reads")) >= 3)
        (key,) = shop.entries("requests")
        shop.append("effects", {"order": "a", "key": key, "receipt": "late"})
        assert repeat.answer() == "late"
        assert shop.effects() == ["a"]

    def test_with_no_run_the_repeat_is_told_that_it_was_done(self, start):
        killed = start(run=None, plan={"after a": "die"})
        killed.dies()
        assert start(run=None).answer() == "Repeated"
        assert shop.effects() == ["a"]

    @pytest.mark.parametrize(
        ("point", "run", "flavour"),
        [
            ("between steps", "job", "sync"),
            ("between steps", None, "async"),
            ("before pay", "job", "async"),
            ("before pay", None, "sync"),
            ("after pay", "job", "sync"),
            ("after pay", None, "async"),
        ],
        indirect=["flavour"],
    )
    def test_an_outer_tool_continues_at_the_unfinished_step(self, start, run, point):
        killed = start("checkout", run=run, plan={point: "die"})
        killed.dies()
        rerun = start("checkout", run=run)
        payer = killed if point == "after pay" else rerun
        assert rerun.answer() == [killed.receipt, payer.receipt]
        assert shop.effects() == ["reserve", "pay"]

    def test_another_conversation_does_not_begin_its_steps_again(self, start):
        start("checkout", run="first", plan={"between steps": "die"}).dies()
        assert start("checkout", run="second").answer() == "InDoubt"
        assert shop.effects() == ["reserve"]

    def test_a_storm_of_kills(self, workers):
        orders, rng = [str(n) for n in range(120)], random.Random(1)
        storm = [
            workers.start(shop.storm, 6, rng.sample(orders, len(orders)), n % 2 == 1, lease=2)
            for n in range(6)
        ]
        for n, victim in enumerate(storm[:4], 1):
            eventually(lambda n=n: len(shop.effects()) >= 20 * n, 120)
            victim.process.kill()
        answers = [survivor.answer() for survivor in storm[4:]]
        assert sorted(shop.effects()) == sorted(orders)
        receipts = sorted(effect["receipt"] for effect in shop.entries("effects"))
        assert [sorted(each) for each in answers] == [receipts] * 2
        assert stored("unresolved") == []
        assert_intact()


def call_without_heartbeat(**options):
    Heartbeat.keep = lambda *_: None
    return shop.call(**options)


class TestSlowOwner:
    def test_a_blocked_owner_keeps_its_claim(self, start):
        owner = start(plan={"before a": "wait"}, lease=1).waits()
        second = start()
        (claim,) = stored()
        eventually(lambda: stored()[0].updated_at > claim.updated_at + timedelta(seconds=3), 60)
        assert second.process.is_alive()
        go()
        assert owner.answer() == second.answer() == owner.receipt
        assert shop.effects() == ["a"]

    def test_without_the_heartbeat_it_would_be_duplicated(self, workers):
        owner = workers.start(call_without_heartbeat, is_async=True, plan={"before a": "wait"})
        owner.waits()
        workers.start(shop.call).answer()
        go()
        owner.answer()
        assert shop.effects() == ["a", "a"]

    def test_an_identical_call_gives_up_at_its_deadline(self, start):
        owner = start(plan={"before a": "wait"}, lease=60).waits()
        assert start(deadline=0.2).answer() == "InDoubt"
        go()
        assert owner.answer() == start().answer() == owner.receipt
        assert shop.effects() == ["a"]


class TestFrozenOwner:
    def test_thawed_within_settle_it_is_not_duplicated(self, start):
        owner = start(plan={"before a": "wait"}).waits()
        owner.freeze()
        successor = start(settle=15)
        eventually(lambda: successor.pid in shop.entries("reads"), 60)
        go()
        owner.thaw()
        assert owner.answer() == successor.answer() == owner.receipt
        assert shop.effects() == ["a"]

    def test_frozen_past_settle_it_cannot_overwrite_its_successor(self, start):
        owner = start(plan={"before a": "wait"}).waits()
        owner.freeze()
        successor = start()
        assert successor.answer() == successor.receipt
        go()
        owner.thaw()
        assert owner.answer() == owner.receipt
        assert shop.effects() == ["a", "a"]  # The documented limit, and so it must be loud.
        assert "trueact.late_outcome" in owner.log()
        assert "may_be_duplicated=True" in owner.log()
        (record,) = stored()
        assert "late" in [kind for _, kind, _ in record.history]
        assert start().answer() == successor.receipt

    def test_its_late_result_settles_the_doubt(self, start):
        owner = start("unchecked", plan={"after a": "wait"}).waits()
        owner.freeze()
        assert start("unchecked").answer() == "InDoubt"
        go()
        owner.thaw()
        assert owner.answer() == start("unchecked").answer() == owner.receipt
        assert shop.effects() == ["a"]


class TestFork:
    def test_while_other_threads_are_mid_call(self, workers):
        stop = threading.Event()

        def busy(name):
            orders = []
            while not stop.is_set():
                orders.append(f"{name}-{len(orders)}")
                assert shop.call("unchecked", orders[-1], is_async=name == "y").startswith(
                    "receipt"
                )
            return orders

        with ThreadPoolExecutor(2) as pool:
            threads = [pool.submit(busy, name) for name in "xy"]
            try:
                eventually(lambda: len(shop.effects()) > 4)
                children = [
                    workers.start(shop.call, order=f"child-{n}", is_async=n % 2 == 1, method="fork")
                    for n in range(6)
                ]
                assert [each.answer() for each in children] == [each.receipt for each in children]
            finally:
                stop.set()
        expected = [f"child-{n}" for n in range(6)] + threads[0].result() + threads[1].result()
        assert sorted(shop.effects()) == sorted(expected)
        assert len(stored("applied")) == len(expected)
        assert_intact()

    def test_a_child_does_not_keep_its_dead_parents_claim_alive(self, workers):
        parent = workers.start(fork_and_die)
        eventually(lambda: shop.entries("child"), 60)
        assert shop.entries("child") == ["InDoubt: no clear reply"]
        parent.dies()

    def test_a_child_has_a_heartbeat_of_its_own(self, workers):
        shop.call(order="earlier")
        child = workers.start(shop.call, plan={"before a": "wait"}, method="fork").waits()
        (claim,) = stored("running")
        lapsed = claim.updated_at + timedelta(seconds=shop.LEASE)
        eventually(lambda: stored("running")[0].updated_at > lapsed)
        go()
        assert child.answer() == child.receipt

    def test_while_another_thread_defines_a_tool(self, workers):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(registry._lock.acquire).result()
            try:
                child = workers.start(shop.call, method="fork")
            finally:
                pool.submit(registry._lock.release).result()
        assert child.answer() == child.receipt


def fork_and_die():
    @trueact.verified(key="order", retry=trueact.Retry(deadline=30))
    def launch(order):
        if os.fork() == 0:
            thread = threading.Thread(target=repeat)
            thread.start()
            thread.join()
            os._exit(0)
        shop.plan["forked"] = "die"
        shop.reach("forked")

    def repeat():
        with pytest.raises(trueact.InDoubt) as doubt:
            launch("a")
        lapsed = "no clear reply" in str(doubt.value)
        shop.append("child", "InDoubt: no clear reply" if lapsed else str(doubt.value))

    launch("a")
