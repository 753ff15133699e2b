"""One caller's copy of a call's record, and every write of it to the ledger.

Before each send the record is *armed*: written durably, on condition that its version has not
moved. That is also the fence. Of all who believe that they own a record, only one can send.

Ledger time is known only to within a round trip, and each conversion errs toward waiting longer.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trueact._core.errors import LedgerError
from trueact._core.limits import MAX_HISTORY
from trueact._core.logs import log
from trueact._engine import decide
from trueact._engine.identity import Identity, fence_of, new_owner, provider_key
from trueact._engine.outcomes import Answer, Attempt, Outcome, Sent, Value
from trueact._engine.tool import label_of
from trueact._ledger.heartbeat import Behind, is_only_renewed
from trueact._ledger.interface import Ledger, Reply
from trueact._ledger.record import (
    BEATS_PER_LEASE,
    DONE,
    VERIFIER,
    WITHOUT_EFFECT,
    Ending,
    Record,
    State,
)
from trueact._runtime.clock import Moment
from trueact._runtime.runtimes import Runtime

_TRIES = 3
_WRITES_NOTED = 8
_COMPLETION_PATIENCE = 60.0
_PAUSES_WHEN_BEHIND = (0.05, 0.1, 0.2, 0.4, 0.75, *[0.5] * 7)  # 5 s in all.
LEAVES_DOUBT = (Ending.RETURNED, Ending.AMBIGUOUS, Ending.CUT_OFF)


class Overtaken(Exception):
    """Another record stood in the way of a write, so the call starts again by meeting that one."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class Stopped(Exception):
    """The call cannot go on, and has sent nothing since its last write."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Claim:
    """With no ledger, as for a read, the record is only kept here."""

    is_attended = True  # A caller is waiting. Nothing is sent without one.
    has_sent = False  # The record's last attempt is this caller's.
    was_refuted = False  # A read has found the effect missing since that attempt.
    lacks_baseline = False  # The read before this caller's first send failed.
    ended = 0.0  # When that attempt ended, on this machine's clock.
    result: Value | None = None
    taken_over: Record | None = None  # An earlier caller's record, as it was found.
    own_version = 0  # Of the record under the draft's id, which may only be a pointer.
    insists_until = 0.0  # Until then, a ledger that fails is asked again.
    _unless_held: tuple[str, ...] = ()  # Stops a new intent, until its first write is stored.
    _before_arming: Record | None = None  # Restored if we are cut off before the send.
    _kept: Record | None = None  # What the heartbeat was last given.
    _write_began = 0.0  # After any wait for a thread.
    _doubt_before = False
    _failures = 0
    _last_failure: Attempt | None = None
    _ledger_ahead_by = (0.0, 0.0)  # At least, and at most.

    def __init__(self, identity: Identity, runtime: Runtime, ledger: Ledger | None) -> None:
        self.identity, self.runtime, self.ledger = identity, runtime, ledger
        self.record = identity.draft
        self.me = identity.draft.owner
        self._now = runtime.clock.monotonic

    def beside(self, runtime: Runtime, found: Record | None = None) -> "Claim":
        """Another claim on this record, or on `found`, that will only check."""
        owner, lease = new_owner() + VERIFIER, self.identity.draft.lease
        draft = replace(found or self.record, owner=owner, lease=lease)
        claim = Claim(Identity(draft, self.identity.subject), runtime, self.ledger)
        claim.is_attended = False
        return claim

    # Becoming the owner

    def begin(self) -> decide.Situation:
        """The ledger holds nothing of this call."""
        record = self.record = self.identity.draft.copy()
        record.version = self.own_version
        record.passes = self.identity.order.passes if self.identity.order else ()
        record.key = record.step_prefix = provider_key(record.id, record.fingerprint, 0)
        self._unless_held = self.identity.stopped_by
        return decide.Situation.NO_EFFECT

    def begin_again(self, same_key: bool = False) -> None:
        """A new intent under the same id."""
        old, draft = self.record, self.identity.draft
        generation = old.generation + 1
        self.record = replace(
            draft,
            id=old.id,
            version=old.version,
            updated_at=old.updated_at,
            generation=generation,
            key=old.key if same_key else provider_key(old.id, draft.fingerprint, generation),
            step_prefix=old.step_prefix,
            stepped=old.stepped,
            history=old.history,
            announced=old.announced,
            call_ids=self.call_ids(old),
            sagas=old.sagas if same_key else draft.sagas,
            passes=self.identity.order.passes if self.identity.order else (),
        )
        self.result = None

    def heed_holds(self, found: Record) -> None:
        """Let others' holds stop the next write, unless `found` is open and so is past them."""
        is_open = found.state is State.RUNNING or bool(found.holds())
        is_open &= found.state not in WITHOUT_EFFECT or found.stepped
        self._unless_held = () if is_open else self.identity.stopped_by

    async def take_over(self, found: Record) -> None:
        self.taken_over, draft = found, self.identity.draft
        record = self.record = found.copy()
        record.state, record.owner, record.lease = State.RUNNING, self.me, draft.lease
        record.was_left = True
        if found.state is State.RUNNING:
            record.is_expected |= not found.was_left
            record.is_news |= found.parent is None
            record.announced = found.announced or ""
        if self.is_attended:
            record.caller_told, record.instance = False, draft.instance
            record.tenant_hold = record.tenant_hold or draft.tenant_hold
            record.call_ids, record.sagas = self.call_ids(record), self.sagas(record)
        # An outage of the ledger lapses healthy owners' leases too. Give one a beat to come back.
        grace = found.lease / BEATS_PER_LEASE
        if found.ending is None and found.attempts:
            self.note_ending(Attempt(Ending.CUT_OFF, label="lease lapsed"))
            record.ended_at = self.ledger_time() + grace
            record.ended_by = self._moment(grace)
        self.ended = min(self._now() + grace, self.end_of(record, otherwise=0.0))
        await self.save()

    def make_own(self) -> None:
        """What was taken over is about to be sent by this caller."""
        record, draft = self.record, self.identity.draft
        if record.fingerprint != draft.fingerprint or record.rejected:
            self.begin_again()  # Under the old key, a provider would only repeat its refusal.
        elif not record.doubt:
            record.arguments, record.traits = draft.arguments, draft.traits

    def move(
        self, first_id: str, occurrence: int | None = None, for_its_scope: bool = False
    ) -> None:
        """The record under the call's id is another call's, so stand for the next one."""
        identity, self.own_version = self.identity, 0
        if for_its_scope and identity.order is not None:
            identity.order.moved[identity.usual_id, identity.draft.scope] = first_id
        identity.move(first_id, occurrence)

    def start_over(self) -> None:
        self.has_sent, self._unless_held = False, ()
        self.taken_over = self._before_arming = self.result = None

    def call_ids(self, record: Record) -> tuple[str, ...]:
        new = [each for each in self.identity.draft.call_ids if each not in record.call_ids]
        return (*record.call_ids, *new)[-MAX_HISTORY:]

    def sagas(self, record: Record, is_sender: bool = False) -> tuple[str, ...]:
        """Whoever is told of a saga's step counts on it too. "" stands for a caller in none."""
        own = self.identity.draft.sagas
        if is_sender and not (record.stepped and record.sagas):
            return own
        return tuple(dict.fromkeys((*record.sagas, *(own or ("",))))) if record.sagas else ()

    # Sending

    @property
    def is_armed(self) -> bool:
        return self._before_arming is not None

    @property
    def has_done_nothing(self) -> bool:
        return self.record.ending in (None, Ending.NO_EFFECT) and not self.record.doubt

    async def arm(self, is_repair: bool) -> None:
        """Once this returns, the send is on disk and nobody else can make it."""
        record, draft = self.record, self.identity.draft
        self._before_arming = record.copy() if self.ledger else None
        self._doubt_before = record.doubt
        record.ending = record.ended_at = record.ended_by = None
        record.doubt = True
        if is_repair:
            record.repairs += 1
        else:
            record.attempts += 1
            record.result = record.faked = record.pending = None
            record.receiver, record.sagas = draft.receiver, self.sagas(record, is_sender=True)
            record.conversation, record.trace_id = draft.conversation, draft.trace_id
        if self.ledger is not None:
            written = await self.save(is_arming=True)
            if self._now() - written > record.lease:  # The claim may have lapsed already.
                await self.save(is_arming=True)
        self._before_arming, self.has_sent, self.was_refuted = None, True, False
        if not is_repair:
            self.result = None

    def end_attempt(self, attempt: Attempt, is_repair: bool) -> None:
        self.record.doubt = self._doubt_before
        self.note_ending(attempt, "repair" if is_repair else "attempt")
        if not is_repair and attempt.ending is Ending.RETURNED:
            self.keep(attempt.result)

    def note_ending(self, attempt: Attempt, kind: str = "attempt") -> None:
        record, ending = self.record, attempt.ending
        self.ended = self._now()
        record.ending, record.ended_at = ending, self.ended + self._ledger_ahead_by[1]
        record.ended_by = self._moment()
        record.stepped |= attempt.stepped
        record.landed |= attempt.landed
        record.lost_a_reply = attempt.lost_a_reply
        record.provisional = attempt.is_provisional
        record.doubt |= ending in LEAVES_DOUBT
        record.is_expected |= ending is Ending.CUT_OFF
        if record.doubt or record.stepped or not attempt.rejected:
            record.rejected = False
        elif record.rejected is None and not attempt.retryable:
            record.rejected = True
        detail = f"{ending}: {attempt.label}" if attempt.label else str(ending)
        for write in _most_telling(attempt.writes) if attempt.writes else ():
            record.note(record.ended_at, "write", write)
        record.note(record.ended_at, kind, detail)

    def end_pending(self) -> None:
        record, self.ended = self.record, self._now()
        record.pending, record.ended_at, record.ended_by = None, self.ledger_time(), self._moment()

    def keep(self, result: Value | None) -> None:
        self.result = result
        self.record.result = result.stored if result else None

    def hold_rewordings(self) -> None:
        record, hold = self.record, self.identity.rewording_hold
        record.was_left = True
        may_have_effect = record.doubt or record.state in DONE
        if hold is not None and may_have_effect and hold not in record.rewording_holds:
            record.rewording_holds += (hold,)

    # Letting go

    async def finish(self, outcome: Outcome) -> None:
        """Store the record's last state. Not durably: losing it only leads to a check."""
        state = self.record.state
        self._let_go()
        try:
            await self.save(tries=1, whole=False)
        except Stopped:
            if not self.is_attended:
                return await self._keep_trying(self.runtime)
            self.is_attended, outcome.record = False, outcome.record.copy()
            self.runtime.carry_on(self._keep_trying)
        except Overtaken as overtaken:
            seen, had_sent = overtaken.reply, self.has_sent
            if had_sent:
                seen = await self._report_late(seen)
            if not (seen.stored or (had_sent and state in DONE) or state is State.SUSPENDED):
                raise Overtaken(seen) from None
        return None

    async def give_way(self, seen: Reply) -> Reply:
        """Another caller has the record now. Tell the ledger of our attempt, if we made one."""
        if not self.has_sent:
            return seen
        self._disarm()
        self.record.state = decide.resting_state(self.record)
        return await self._report_late(seen)

    async def abandon(self, runtime: Runtime) -> None:
        """Let go after being cut off at any point, so that a repeat need not wait for the lease."""
        assert self.ledger is not None
        self.is_attended, self.runtime = False, runtime
        self._disarm()
        record = self.record = self.record.copy()
        if record.ending is None and record.attempts:
            self.note_ending(Attempt(Ending.CUT_OFF))
        if record.state is State.RUNNING:
            found = self.taken_over
            stands = found and found.state is State.CONFLICT and found.last_send == record.last_send
            record.state = State.CONFLICT if stands else decide.resting_state(record)
        record.caller_told = not record.attempts and not record.stepped
        record.is_news = not record.caller_told and record.parent is None
        self._let_go()
        try:
            with contextlib.suppress(Stopped):
                stored = (await self.ask(self.ledger.read, record.id, tries=1)).record
                for _ in range(_TRIES):  # A renewal may come between.
                    if stored is None or not self.is_mine(stored):
                        break
                    last = replace(record, version=stored.version, sagas=stored.sagas)
                    stored = (await self.ask(self._write, last, tries=1)).record
        finally:
            self.stop_renewing()

    def stop_renewing(self) -> None:
        if self.ledger is not None:
            self.ledger.heartbeat.drop(self.me)

    async def _keep_trying(self, runtime: Runtime) -> None:
        self.runtime, give_up = runtime, self._now() + _COMPLETION_PATIENCE
        while self._now() < give_up:
            await runtime.sleep(min(1.0, self.record.lease / 3))
            try:
                await self.save(tries=1)
            except Stopped:
                continue
            except Overtaken as overtaken:
                if self.has_sent:
                    await self._report_late(overtaken.reply)
            return

    async def _report_late(self, seen: Reply) -> Reply:
        """Tell the ledger how an attempt went after its claim was lost."""
        self.has_sent = False
        self._let_go()
        mine = self.record
        for _ in range(_TRIES):
            found = seen.record
            if found is None or found.yields_to(mine):
                late = replace(mine, version=found.version if found else 0)
                late.merge(found or late)
            else:
                late = found.copy()
                late.note(self.ledger_time(), "late", str(mine.state))
                if found.state in DONE and found.last_send == mine.last_send:
                    late.result = found.result or mine.result
            with contextlib.suppress(Stopped):
                seen = await self.ask(self._write, late, tries=1)
                if seen.stored:
                    late.stamp(seen.version, seen.now)
                    seen = Reply(seen.now, seen.version if late.writer == self.me else 0, late)
                    break
        self.log_late(
            mine.state, seen.record is not None and seen.record.last_send != mine.last_send
        )
        return seen

    def log_late(self, state: str, was_resent: bool = False) -> None:
        record = self.record
        log(
            "error" if was_resent else "warning",
            "trueact.late_outcome",
            tool=label_of(record.tool),
            reference=record.id,
            state=str(state),
            may_be_duplicated=was_resent,
        )

    def _let_go(self) -> None:
        record = self.record
        record.owner, record.writer = None, self.me
        if record.state is State.FAILED and record.stepped:
            record.state = State.PARTIAL
        is_untold = record.state in DONE and not record.caller_told
        if is_untold or (record.state is State.IN_DOUBT and record.ending is not Ending.SLIP):
            self.hold_rewordings()

    def _disarm(self) -> None:
        if self._before_arming is not None:
            self.record, self._before_arming = self._before_arming, None

    # Talking to the ledger

    async def save(
        self,
        is_arming: bool = False,
        tries: int = _TRIES,
        whole: bool = True,
        durable: bool = False,
    ) -> float:
        """Write the record, and say when the write that was stored began."""
        if self.ledger is None:
            return self._now()
        record, pause = self.record, self.identity.pause_hold
        record.writer, failed_before = self.me, self._failures
        sagas = self.identity.draft.sagas
        stops = (pause, *map(fence_of, sagas)) if is_arming and pause is not None else ()
        # A saga that does not know who else counts on a step would undo it.
        durable |= is_arming or len(record.sagas) > 1
        while True:
            holds = self._unless_held + stops
            reply = await self.ask(self._write, record, durable, holds, whole, tries=tries)
            if reply.version:
                record.stamp(reply.version, reply.now)
                self._unless_held = ()
                return self._write_began
            found = reply.record
            if found is None or reply.blocked_by or not self.is_mine(found):
                break
            if self._failures - failed_before > _TRIES:  # Each is stored, and none is confirmed.
                raise Stopped(Outcome(Answer.LEDGER_DOWN, record, attempt=self._last_failure))
            # A heartbeat, a late note or a write whose reply was lost came between.
            if found.state is State.RUNNING:
                self._unless_held = ()  # The intent is stored, so it is past them.
            if record.first_sent_at is None and record.last_send == found.last_send:
                record.first_sent_at = found.first_sent_at
            record.merge(found)
            record.version, whole = found.version, True
        if reply.blocked_by is None:
            self.own_version = self.own_version if found else 0
        elif reply.blocked_by in map(fence_of, sagas):
            raise Stopped(Outcome(Answer.SAGA_OVER, Record(sagas[0])))
        elif found is None:
            raise Stopped(Outcome(Answer.TOOL_PAUSED, Record(reply.blocked_by)))
        raise Overtaken(reply)

    def save_midway(self) -> bool:
        """During an attempt, from any one thread at a time. It blocks until the record is on disk.

        `False` means that it is not there, or that the call is no longer this caller's to send.
        """
        record = self.record
        with contextlib.suppress(LedgerError):
            for _ in range(_TRIES if record.owner == self.me else 0):
                reply = self._write(record, True, (), False)
                if reply.version:
                    record.stamp(reply.version, reply.now)
                    return True
                if reply.record is None or not self.is_mine(reply.record):
                    break
                record.merge(reply.record)
                record.version = reply.record.version
        return False

    def is_mine(self, stored: Record) -> bool:
        return stored.writer == self.me

    async def adopt(self, earlier: Record) -> None:
        """Point this call's id at the earlier one, so that its own repeats find that too."""
        draft = self.identity.draft
        if not self.identity.can_recur or earlier.id == draft.id:
            return
        pointer = Record(
            id=draft.id,
            version=self.own_version,
            namespace=draft.namespace,
            tool=draft.tool,
            state=State.ADOPTED,
            alias=earlier.id,
            retention=draft.retention,
            is_late=self.identity.is_late,
        )
        pointer.tenant, pointer.conversation, pointer.run = (
            draft.tenant,
            draft.conversation,
            draft.run,
        )
        reply = await self.ask(self._write, pointer, True)
        if not reply.stored:
            raise Overtaken(reply)
        self.own_version = reply.version

    async def read(self, entry_id: str) -> Reply:
        assert self.ledger is not None
        return await self.ask(self.ledger.read, entry_id)

    async def tell(self, record: Record) -> None:
        """Write progress that it is safe to lose."""
        with contextlib.suppress(Stopped):
            await self.ask(self._write, record, False, (), False, tries=1)

    async def ask(
        self, operation: Callable[..., Reply], *arguments: Any, tries: int = _TRIES
    ) -> Reply:
        assert self.ledger is not None
        tried, pauses = 0, iter(_PAUSES_WHEN_BEHIND)
        while tried < tries:
            asked = self._now()
            try:
                if self.ledger.blocking:
                    reply = await self.runtime.ask(operation, *arguments)
                else:
                    reply = operation(*arguments)
            except LedgerError as error:
                self._last_failure = Attempt(Ending.NO_EFFECT, error=error)
            else:
                self._ledger_ahead_by = reply.now - self._now(), reply.now - asked
                return reply
            if isinstance(self._last_failure.error, Behind):
                if (pause := next(pauses, None)) is None:
                    break
                await self.runtime.sleep(pause)
                continue
            self._failures += 1
            tries += tries > 1 and tried + 1 == tries and self._now() < self.insists_until
            if (tried := tried + 1) < tries:
                await self.runtime.sleep(0.05 * tried)
        raise Stopped(Outcome(Answer.LEDGER_DOWN, self.record, attempt=self._last_failure))

    def _write(
        self, record: Record, durable: bool = False, holds: tuple[str, ...] = (), whole: bool = True
    ) -> Reply:
        """Off the event loop, so that a lease is kept even if the loop never comes back."""
        assert self.ledger is not None
        heartbeat, kept, is_owned = self.ledger.heartbeat, self._kept, record.owner == self.me
        if is_owned:
            heartbeat.admit(self.me)
        else:
            heartbeat.drop(self.me)
        self._write_began = self._now()
        reply = self.ledger.write(record, durable, holds, whole)
        for _ in range(_TRIES):  # A renewal that was under way may land between two tries.
            found = None if reply.version or reply.blocked_by else reply.record
            if not (found and kept and record is self.record and is_only_renewed(found, kept)):
                break
            # At once: back in the queue for a thread, it would lapse or meet the next renewal.
            reply = self.ledger.write(replace(record, version=found.version), durable, holds, whole)
        if reply.version and is_owned:
            kept = self._kept = record.copy()
            kept.stamp(reply.version, reply.now)
            heartbeat.keep(kept)
        return reply

    def ledger_time(self) -> float:
        """Now on the ledger's clock, erring late."""
        return self._now() + self._ledger_ahead_by[1]

    def _moment(self, ahead: float = 0.0) -> Moment:
        clock = self.runtime.clock
        return clock.boot, clock.monotonic() + ahead, clock.now() + ahead

    def end_of(self, record: Record, otherwise: float) -> float:
        """When its attempt ended, on this machine's clock: by the later of two that timed it.

        Either may have been set forward since, and then `settle` would only seem to be over.
        """
        by_ledger = (record.ended_at or otherwise) - self._ledger_ahead_by[0]
        if record.ended_by is None:
            return by_ledger
        return max(by_ledger, self._now() - self.runtime.clock.since(record.ended_by))

    def age(self) -> float:
        """Since the first send, by whichever clock says more. Either may have been set back."""
        record = self.record
        first = record.first_sent_at or 0.0
        by_ledger = self.ledger_time() - first
        if record.ended_by is None:
            return by_ledger
        before_its_end = max(0.0, (record.ended_at or first) - first)
        return max(by_ledger, before_its_end + self.runtime.clock.since(record.ended_by))


def _most_telling(writes: tuple[Sent, ...]) -> list[str]:
    """A batch must not push the attempts out of the history."""
    counted = [str(write) + f" ({n} times)" * (n > 1) for write, n in Counter(writes).items()]
    kept = set(sorted(counted, key=lambda line: ": landed" in line)[:_WRITES_NOTED])
    lines = [line for line in counted if line in kept]
    return lines + [f"and {len(counted) - len(lines)} more"] * (len(counted) > len(lines))
