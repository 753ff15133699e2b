"""What every kind of episode has: a seed, a virtual clock, a ledger, and faults that stop."""

import contextvars
import heapq
import itertools
import random
from collections import Counter

from tests.simulation.worker import LEASE, LEDGER_FAULTS, STEP_FAULTS, TOOL_FAULTS
from tests.simulation.world import Broken
from trueact._ledger.memory import MemoryLedger

STORM = 30.0  # Seconds of faults.
LEDGER_EPOCH = 1_700_000_000.0
MOST_STEPS = 20_000
OTHER_FAULTS = ("stale_read", "unreadable", "swallowed", "power_cut", "ledger_restart")
FAULTS = (*STEP_FAULTS, *LEDGER_FAULTS, *TOOL_FAULTS, *OTHER_FAULTS)


class Stage:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        # Each story uses only some of the faults, so that no combination is drowned out.
        self.enabled = {fault for fault in FAULTS if pick.random() < 0.4}
        self.is_watched = pick.random() < 0.5
        self.now, self.queue, self.order = 0.0, [], itertools.count()
        self.ledger = MemoryLedger(lambda: LEDGER_EPOCH + self.now)
        self.on_disk, self.synced_at = [], 0.0
        self.workers, self.told, self.counts = [], set(), Counter()
        self.unread_before = set()  # Keys that were unreadable, with no send in doubt.

    def play(self):
        pick = self.random
        self.begin()
        for fault in ("power_cut", "ledger_restart"):
            if fault in self.enabled:
                self.start(pick.uniform(0, pick.choice([3, STORM])), self.lose_unsynced(fault))
        try:
            self.drain()
            self.now = max(self.now, STORM) + 2 * LEASE
            self.after_the_storm()
        finally:
            for worker in self.workers:
                worker.is_dead = True
            for _, _, process, context in self.queue:
                context.run(process.close)
        self.counts["effects"] += len(self.world.effects)
        return self.counts

    def refuse(self, what, excused_as="other effects of the stated limit"):
        if not self.world.was_out_of_touch():
            raise Broken(what)
        self.counts[excused_as] += 1

    def happens(self, fault, chance):
        fires = fault in self.enabled and self.now < STORM and self.random.random() < chance
        self.counts[fault] += fires
        return fires

    def start(self, delay, process, context=None):
        """A process is a coroutine that yields the seconds that it waits."""
        context = contextvars.copy_context() if context is None else context
        heapq.heappush(self.queue, (self.now + delay, next(self.order), process, context))

    def drain(self):
        for _ in range(MOST_STEPS):
            if not self.queue:
                return
            self.now, _, process, context = heapq.heappop(self.queue)
            try:
                self.start(context.run(process.send, None), process, context)
            except StopIteration:
                continue
        raise Broken("a call never finished")

    def sync(self):
        self.on_disk, self.synced_at = self.copy_of_ledger(), self.now

    def copy_of_ledger(self):
        index = {name: dict(ids) for name, ids in self.ledger._index.items()}
        return dict(self.ledger._rows), index

    async def lose_unsynced(self, fault):
        self.counts[fault] += 1
        self.ledger._rows, self.ledger._index = self.on_disk or ({}, {})
        self.on_disk = self.copy_of_ledger()
        for worker in self.workers:
            worker.heard_at[:] = [at for at in worker.heard_at if at <= self.synced_at]
            worker.met_a_ledger_fault |= worker.wrote_at > self.synced_at
            if (worker.signed_off_at or 0) > self.synced_at:
                worker.signed_off_at = None
            if fault == "power_cut" and worker.has_begun:
                worker.die()
