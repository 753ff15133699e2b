"""A process that runs the real engine: its runtime, its view of the ledger, and its tool."""

import contextlib
import functools
import types
from concurrent.futures import Future
from contextvars import ContextVar

from tests.simulation.world import Broken, Sent
from trueact import Applied, LedgerError, NotApplied, Unknown, current
from trueact._core.settings import Settings
from trueact._engine import check
from trueact._engine.call import ToolCall
from trueact._engine.context import innermost_run, setting
from trueact._engine.run import Run
from trueact._ledger.heartbeat import renewal
from trueact._ledger.pauses_and_reviews import Lag
from trueact._ledger.record import DONE
from trueact._ledger.urls import ledgers
from trueact._runtime.clock import Clock
from trueact._runtime.runtimes import Overdue, Runtime
from trueact._wire.attempt import Wire
from trueact._wire.writes import Fate, Write, watching
from trueact.calls._checker import check_of

LEASE = 4.0
STEP_FAULTS = {"crash": 0.02, "cancel": 0.02, "freeze": 0.02}
LEDGER_FAULTS = {"ledger_lost_request": 0.1, "ledger_lost_reply": 0.1, "slow_ledger": 0.05}
TOOL_FAULTS = (
    *("lost_request", "lost_reply", "late_commit", "no_op", "half", "own_error", "hidden_write"),
    *("refused", "pause", "slow_tool", "overdue"),
)
FATES = {
    **dict.fromkeys(("lost_request", "lost_reply", "late_commit"), Fate.UNKNOWN),
    "own_error": Fate.REJECTED,
    "refused": Fate.UNSENT,
}
SETTINGS = Settings("simulated", "", LEASE, 1e6, False, False, False)

here = ContextVar("worker")
can_be_cancelled = ContextVar("can_be_cancelled", default=False)
Pause = type("GraphBubbleUp", (Exception,), {"__module__": "langgraph"})


class Cut(BaseException):
    pass


class Declined(Exception):
    pass


class Rejected(Exception):
    status_code = 400


class Throttled(Exception):
    status_code = 429


async def charge(order: str) -> str:
    return await here.get().send(is_repair=False)


async def charge_for_its_result(order: str) -> list:
    return await here.get().send(is_repair=False)


async def repair():
    return await here.get().send(is_repair=True)


async def look():
    return await here.get().look()


async def before():
    await here.get().pass_time(0.05)
    return 0


@types.coroutine
def elapse(seconds):
    yield seconds


class Worker(Runtime):
    def __init__(self, episode):
        self.episode, self.random, self.world = episode, episode.random, episode.world
        offset = self.random.uniform(-1000, 1000)
        self.clock = Clock()
        self.clock.monotonic = lambda: episode.now + offset
        self.clock.boot, self.clock.now = str(offset), lambda: episode.now
        self.jitter = self.random.random
        self.ledger = Connection(self)
        self.has_begun = self.is_dead = self.saw_absent = self.met_a_ledger_fault = False
        self.signed_off_at = None  # When the ledger took its word that the call was done.
        self.frozen_until, self.allowed_at, self.heard_at = 0.0, None, []
        self.engine = self.sending = self.entry = self.value = self.error = None
        self.jobs, self.wrote_at = 0, 0.0

    async def call_tool(self):
        episode = self.episode
        name = f"run {self.random.randrange(3) if episode.identity == 'several runs' else 0}"
        await self.make(Run(name, "conversation", None), episode.tool, "order")

    async def make(self, run, tool, *arguments):
        self.episode.counts["calls"] += 1
        # The run is not entered, because leaving it would look for a real ledger.
        with setting(innermost_run, run):
            can_be_cancelled.set(True)
            body = functools.partial(tool.function, *arguments)
            # The engine looks its ledger up before it first waits.
            ledgers[SETTINGS.ledger] = self.ledger
            self.engine = ToolCall(tool, body, None, self, SETTINGS)
            self.engine.new_watcher = Wire if self.episode.is_watched else None
            delivery = await self.live(self.engine.make)
        if delivery is not None:
            self.entry, self.value, self.error = run.calls[-1], delivery.value, delivery.error
            self.judge_answer()

    async def verify(self, record):
        self.engine = call = check_of(record, self.episode.tool, None, self, self.ledger)
        await self.live(lambda: call.conclude(60, lambda: check.unattended(call, record)))

    async def live(self, job):
        here.set(self)
        self.jobs += 1
        if not self.has_begun:
            self.has_begun = True
            self.episode.start(LEASE / 4, self.beat())
        try:
            return await job()
        except Cut:
            return None
        finally:
            self.jobs -= 1

    def die(self):
        self.is_dead = True
        self.end_attempt()

    def end_attempt(self):
        if self.sending is not None:
            self.sending.ended_at, self.sending = self.episode.now, None

    async def pass_time(self, seconds):
        """Any such moment may bring a crash, a cancellation or a freeze."""
        episode = self.episode
        await elapse(seconds)
        if episode.happens("freeze", STEP_FAULTS["freeze"]):
            limit = LEASE + (episode.policy.settle or 0)
            self.frozen_until = episode.now + self.random.uniform(0, 1.3 * limit)
        if episode.happens("crash", STEP_FAULTS["crash"]):
            self.die()
        await self.thaw()
        if can_be_cancelled.get() and episode.happens("cancel", STEP_FAULTS["cancel"]):
            raise Cut

    async def thaw(self):
        while self.frozen_until > self.episode.now and not self.is_dead:
            await elapse(self.frozen_until - self.episode.now)
        if self.is_dead:
            raise Cut

    # The runtime

    async def sleep(self, seconds):
        await self.pass_time(seconds + 1e-4)

    async def call(self, function, is_async, writes=False):
        return await function()

    async def ask(self, operation, *arguments, wait=None):
        wait = wait or self.pass_time
        longest = 2 if self.episode.happens("slow_ledger", LEDGER_FAULTS["slow_ledger"]) else 0.01
        await wait(self.random.uniform(0, longest))
        try:
            reply = operation(*arguments)
        except LedgerError:
            self.met_a_ledger_fault = True
            await wait(self.random.uniform(0, longest))
            raise
        await wait(self.random.uniform(0, longest))
        return reply

    async def within(self, seconds, job, writes=False):
        if not writes:
            return await job()
        self.unfinished = running = self.start(job)
        if not await self.wait(running, seconds):
            raise Overdue(seconds, running)
        return running.result()

    async def wait(self, overdue, seconds):
        give_up = self.episode.now + (1e9 if seconds is None else seconds)
        while not overdue.done() and self.episode.now < give_up:
            await self.pass_time(min(0.35, give_up - self.episode.now) + 1e-4)
        return overdue.done()

    def start(self, job):
        """As on a thread, which nothing but a crash can stop."""
        future = Future()

        async def work():
            can_be_cancelled.set(False)
            future.set_result(await job())

        self.jobs += 1  # From now, so that the heartbeat does not end before the job begins.
        self.episode.start(0, self.beside(work))
        return future

    async def beside(self, work):
        self.jobs -= 1
        await self.live(work)

    def carry_on(self, rest, after=None):
        async def work():
            if after is not None:
                await self.wait(after, None)
            await rest(self)

        return self.start(work)

    async def let_go(self, clean_up, can_wait):
        if not self.is_dead:
            self.carry_on(clean_up, self.unfinished)

    async def beat(self):
        async def wait(seconds):
            await elapse(seconds)
            await self.thaw()

        ledger = self.ledger
        with contextlib.suppress(Cut):
            while self.jobs:
                with contextlib.suppress(LedgerError):
                    if (claim := ledger.claim) is not None:
                        found = (await self.ask(ledger.read, claim.id, wait=wait)).record
                        renewed = found and renewal(found, claim)
                        if renewed and ledger.claim is claim:
                            await self.ask(ledger.renew, renewed, renewed is not found, wait=wait)
                await wait(LEASE / 4)

    # The tool and its check

    async def look(self):
        episode, began, key = self.episode, self.episode.now, current().key
        # An overdue attempt may be yet to write, and a read before any send refutes nothing.
        was_sent = any(each.key == key for each in self.world.sends)
        can_refute = self.sending is None and was_sent
        await self.pass_time(self.random.uniform(0, 0.05))
        if episode.happens("unreadable", 0.3):
            if [True, *(each.harmless for each in self.world.sends if each.key == key)][-1]:
                episode.unread_before.add(key)
            return Unknown()
        seen = self.world.read(key, began, episode.now)
        self.saw_absent |= can_refute and seen is not True
        await self.pass_time(self.random.choice([0.01, 0.01, 0.01, 1.5]))
        return Applied(key) if seen is True and episode.recovers_results else seen

    async def send(self, is_repair):
        episode, world, key = self.episode, self.world, current().key
        sent = self.sending = Sent(key, self.allowed_at, self.heard_at)
        if sent.allowed_at is None or sent.allowed_at > episode.synced_at:
            raise Broken("forgotten doubt: a write was sent before its intent was durable")
        if not is_repair:
            self.judge_send(sent)
        (world.repairs if is_repair else world.sends).append(sent)
        self.saw_absent = False
        fault = next((fault for fault in TOOL_FAULTS if episode.happens(fault, 0.25)), None)
        writes = watching() if fault != "pause" else None
        write = writes and writes.begin(Write("POST", "service"))
        try:
            await self.commit(key, fault, is_repair)
        finally:
            self.end_attempt()
        sent.harmless = fault in ("own_error", "refused", "pause")
        if write:
            writes.end(write, FATES.get(fault, Fate.LANDED))
            if fault in FATES and episode.happens("swallowed", 0.5):
                return key
        match fault:
            case "lost_request" | "lost_reply" | "late_commit":
                raise TimeoutError
            case "own_error" | "hidden_write":
                raise Rejected if sent.harmless and self.random.random() < 0.5 else Declined
            case "refused":
                raise Throttled
            case "pause":
                raise Pause
        return key

    async def commit(self, key, fault, is_repair):
        episode, settle = self.episode, self.episode.policy.settle
        is_slow = fault in ("slow_tool", "overdue")
        await self.pass_time(self.random.uniform(0, 3 * LEASE if is_slow else 0.2))
        if fault not in ("lost_request", "no_op", "own_error", "refused", "pause"):
            lags = fault == "late_commit" or episode.happens("stale_read", 0.5)
            bound = 8.0 if settle is None else settle
            shows_at = episode.now + (bound * self.random.choice([0.3, 0.9, 1]) if lags else 0)
            if is_repair:
                self.world.of(key)[0].second_halves_at.append(shows_at)
            else:
                self.world.commit(key, episode.now, shows_at, whole=fault != "half")
        await self.pass_time(self.random.choice([0.0, 0.1]))

    def judge_send(self, sent):
        episode, world = self.episode, self.world
        world.check_no_blind_resend(sent)
        is_new = all(each.key != sent.key for each in world.sends)
        if is_new and any(each.key not in episode.told for each in world.effects):
            episode.refuse("a new call began while nobody knew that the last one had worked")

    def judge_answer(self):
        entry, world = self.entry, self.world
        answer = "result" if entry.outcome == "success" else type(self.error).__name__
        self.episode.counts[f"answer: {answer}"] += 1
        if entry.outcome == "success" and not world.is_whole(entry.key):
            if entry.effect != "unverified" or self.saw_absent:
                raise Broken("false success")
        elif isinstance(self.error, NotApplied) and world.of(entry.key):
            latest = max(sent.allowed_at for sent in world.sends)
            if latest <= (self.allowed_at or 0):
                self.episode.refuse("an effect that exists was reported as absent")


class Connection:
    """One worker's way to the shared ledger, which may lose a request or its reply."""

    blocking = True

    def __init__(self, worker):
        self.worker, self.episode = worker, worker.episode
        self.heartbeat, self.claim = self, None

    def keep(self, record):
        self.claim = record

    def drop(self, owner):
        self.claim = None

    def keeps(self, owner):
        return self.claim is not None and self.claim.owner == owner

    def admit(self, owner):
        pass

    def close(self):
        pass

    def read(self, call_id):
        return self.lossy(self.episode.ledger.read, call_id)

    def recent(self, conversation, limit):
        return self.lossy(self.episode.ledger.recent, conversation, limit)

    def holders(self, hold, limit):
        return self.lossy(self.episode.ledger.holders, hold, limit)

    def write(self, record, durable, unless_held, whole):
        return self.lossy(self.store, record, durable, unless_held, whole, False)

    def renew(self, record, whole):
        return self.lossy(self.store, record, False, (), whole, True)

    def store(self, record, durable, unless_held, whole, is_renewal):
        episode, worker = self.episode, self.worker
        reply = episode.ledger.write(record, durable, unless_held, whole)
        if not reply.stored or isinstance(record, Lag):
            return reply
        worker.wrote_at = episode.now
        if durable:
            episode.sync()
        if not whole and episode.ledger.read(record.id).record.intent() != record.intent():
            raise Broken("a write of progress alone lost a change to the intent")
        if record.caller_told:
            episode.told.add(record.key)
            if record.state in DONE or record.checked:
                worker.signed_off_at = episode.now
        if record.owner == worker.engine.claim.me:
            worker.heard_at.append(episode.now)
            worker.allowed_at = worker.allowed_at if is_renewal else episode.now
        return reply

    def lossy(self, operation, *arguments):
        if self.episode.happens("ledger_lost_request", LEDGER_FAULTS["ledger_lost_request"]):
            raise LedgerError
        reply = operation(*arguments)
        if self.episode.happens("ledger_lost_reply", LEDGER_FAULTS["ledger_lost_reply"]):
            raise LedgerError
        return reply
