"""Asking the postcondition: once, or until its answer is final."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trueact import _failures
from trueact._core.limits import MAX_SHORT_TEXT
from trueact._core.verdicts import Applied, Conflict, Partial, Pending, Unknown
from trueact._engine import answers, attempt, decide, lag
from trueact._engine.claim import Stopped
from trueact._engine.decide import Look, Situation
from trueact._engine.identity import provider_key
from trueact._engine.outcomes import Answer, Outcome, Reading, Seen, Value, Why
from trueact._failures.fields import status
from trueact._ledger.record import Ending, Record, State
from trueact._values.codec import decode

if TYPE_CHECKING:
    from trueact._engine.call import ToolCall

_PATIENCE_WITHOUT_SETTLE = 5.0
_UNREADABLE_READS = 3
_BASELINE_READS = 2
_NOT_THERE = (Seen.ABSENT, Seen.NONE)
_VERDICTS = {Partial: Seen.PARTIAL, Conflict: Seen.CONFLICT, Unknown: Seen.UNKNOWN}
_PLAIN = (list, tuple, dict, set, str, int)
_NOT_ASKED = Reading(Seen.UNKNOWN, why=Why.NO_POSTCONDITION)


async def look(call: "ToolCall", situation: Situation) -> Reading:
    how = decide.TABLE[situation].look
    if situation is Situation.HALF_DONE:
        call.claim.record.partial = True
    if how is Look.NEVER:
        return _NOT_ASKED
    return await (once(call) if how is Look.ONCE else through_settle(call, how))


async def again(call: "ToolCall", found: Record) -> Situation:
    """Settle a stored call by its postcondition. The table resends only a caller's own attempt."""
    if found.state is State.UNDOING:
        raise Stopped(Outcome(Answer.IN_DOUBT, found, Why.BEING_UNDONE))
    await call.claim.take_over(found)
    if found.state is not State.UNVERIFIED:
        return Situation.AMBIGUOUS
    return Situation.UNCONFIRMED if found.landed else Situation.RETURNED


async def unattended(call: "ToolCall", found: Record) -> Situation:
    """On nobody's behalf. If `found` has changed since it was read, the claim fails."""
    await call.claim.read(found.id)  # For the ledger's time.
    return await again(call, found)


async def for_its_owner(call: "ToolCall", found: Record, seconds: float) -> Outcome:
    """As `calls verify` would: nothing is sent, and its own caller has yet to be told."""
    own = call.claim
    call.claim = own.beside(call.runtime, found)
    try:
        return await call.conclude(seconds, functools.partial(unattended, call, found))
    finally:
        call.claim = own


def is_possible(call: "ToolCall") -> bool:
    postcondition, claim = call.tool.postcondition, call.claim
    if postcondition is None:
        return False
    # It looks for a marker, and a call that is only observed has left none.
    service = call.tool.service if call.tool.has_ready_check else None
    if service is not None and not (call.is_enforced and service.can_check(call)):
        return False
    return not postcondition.needs_result or (claim.result or claim.record.result) is not None


async def through_settle(call: "ToolCall", how: Look = Look.THROUGH_SETTLE) -> Reading:
    """Poll until a reading is final, or say why none will be.

    "Absent" and "partial" are final only on a read that began `settle` after the attempt ended,
    or later if this tool's effects have been seen to take longer. Once that time has come, such a
    read is made, even past the deadline.
    """
    claim, settle, clock = call.claim, call.tool.settle, call.runtime.clock.monotonic
    record = claim.record
    final_from = claim.ended + (_PATIENCE_WITHOUT_SETTLE if settle is None else settle)
    polls, unreadable, missed_at, has_asked = None, 0, 0.0, False
    while True:
        began = clock()
        reading = await once(call)
        if record.pending is not None and reading.seen not in (Seen.HOLDS, Seen.UNKNOWN):
            # Its job may have left the queue only now, and the effect still has `settle` to show.
            claim.end_pending()
            final_from = claim.ended + (_PATIENCE_WITHOUT_SETTLE if settle is None else settle)
        if reading.seen is Seen.HOLDS and (call.listeners or missed_at or claim.taken_over):
            await lag.showed(call, began - claim.ended, missed_at)
        elif reading.seen is Seen.CONFLICT and record.attempts > 1 and claim.has_sent:
            await lag.remember(call, claim.age())  # Most likely the first has shown after all.
        if reading.seen in (Seen.HOLDS, Seen.CONFLICT) or reading.why or reading.is_final:
            return reading
        may_lag = settle is not None and (record.doubt or record.partial or record.checked)
        if may_lag and not has_asked and began >= final_from and reading.seen is not Seen.UNKNOWN:
            has_asked, longer = True, max(0.0, claim.ended + await lag.longest(call) - final_from)
            final_from += longer
            call.deadline += longer if call.tool.policy.retry.deadline is None else 0.0
        is_late_enough = decide.is_late_enough(began, final_from)
        if reading.seen is Seen.UNKNOWN:
            unreadable += 1
            gives_up = unreadable >= _UNREADABLE_READS and (not settle or is_late_enough)
            if gives_up or (how is Look.UNLESS_UNKNOWN and not claim.was_refuted):
                reading.why = Why.UNREADABLE
        else:
            unreadable, missed_at, claim.was_refuted = 0, began - claim.ended, True
            record.partial |= reading.seen is Seen.PARTIAL
            if settle is not None:
                reading.is_final = is_late_enough
            elif not (record.doubt or record.partial or record.checked):
                reading.is_final = True  # No attempt is in doubt, so one read will do.
            elif is_late_enough:
                reading.why = Why.NO_SETTLE
            if reading.seen is Seen.NONE and (reading.is_final or reading.why):
                reading.is_final, reading.why = False, Why.NO_VERDICT
        if reading.is_final or reading.why:
            return reading
        # A slow read must not use up the time for the only one that can be final.
        is_due = settle is not None and began < final_from <= clock()
        if clock() >= call.deadline and not is_due:
            reading.why = Why.NO_SETTLE if settle is None and not unreadable else Why.DEADLINE
            return reading
        polls = polls or pauses(settle)
        until = min(final_from, call.deadline) if began < final_from else call.deadline
        await call.runtime.sleep(max(0.0, min(next(polls), until - clock())))


async def now(call: "ToolCall") -> Reading:
    """What the postcondition says, whoever's effect that may be."""
    if not is_possible(call):
        return _NOT_ASKED
    reading = await _run_postcondition(call)
    for interceptor in call.interceptors:
        reading = interceptor.reading(reading)
    for listener in call.listeners:
        listener.checked(reading)
    return reading


async def once(call: "ToolCall") -> Reading:
    claim = call.claim
    if (reading := await now(call)) is _NOT_ASKED:
        return reading
    if claim.lacks_baseline and reading.seen in _NOT_THERE:
        claim.record.held_before = False  # This read will do instead.
    is_pending = reading.pending is not None
    claim.record.note(claim.ledger_time(), "check", "pending" if is_pending else str(reading.seen))
    is_bare = reading.seen is Seen.HOLDS and reading.result is None and not claim.record.doubt
    if is_bare and decide.may_be_older_effect(claim.record, call.tool.before is not None):
        if claim.record.rejected:  # Sending again only fetches the same refusal.
            return Reading(Seen.ABSENT, is_final=True)
        return Reading(Seen.UNKNOWN, why=Why.OLDER_EFFECT)
    if is_pending and claim.record.ending is Ending.RETURNED:
        return reading
    if reading.seen is Seen.HOLDS and claim.record.held_before and not await _has_proof(call):
        # It may as well be this call's effect, made before the tool's own error.
        is_own_error = claim.record.ending is Ending.ERROR and not claim.record.rejected
        claim.record.doubt |= claim.lacks_baseline and is_own_error
        return Reading(Seen.UNKNOWN, why=Why.HELD_BEFORE)
    return reading


async def before_sending(call: "ToolCall") -> None:
    """Note whether the postcondition may hold already, since it then says nothing of this call."""
    claim = call.claim
    await claim.save()  # So that only the caller that will send asks.
    seen = await _baseline(call)
    claim.lacks_baseline = seen is Seen.UNKNOWN and not claim.was_refuted
    claim.record.held_before = seen is Seen.HOLDS or claim.lacks_baseline


async def _has_proof(call: "ToolCall") -> bool:
    """Whether a postcondition that may have held before is now about this call after all."""
    postcondition, record = call.tool.postcondition, call.claim.record
    has_result = (call.claim.result or record.result) is not None
    if record.partial or (has_result and postcondition and postcondition.wants_result):
        return True
    if call.claim.has_sent and record.ending is Ending.RETURNED and not record.landed:
        return False  # The tool's word will do.
    if not call.check_may_use_key:
        return False
    # One that finds the key through a helper is false for a key that was never sent.
    is_absent = await _baseline(call, provider_key(record.id, "never sent", 0)) in _NOT_THERE
    record.held_before = not (is_absent and (await _run_postcondition(call)).seen is Seen.HOLDS)
    return not record.held_before


def pauses(settle: float | None) -> Iterator[float]:
    pause, longest = 0.05, max(0.01, (settle or _PATIENCE_WITHOUT_SETTLE) / 5)
    while True:
        yield min(pause, longest)
        pause = min(2 * pause, longest)


async def _baseline(call: "ToolCall", key: str | None = None) -> Seen:
    """A read with nothing sent. It may well count on something that the tool has yet to make."""
    for _ in range(_BASELINE_READS):
        try:
            reading = _as_reading(call, await _consult(call, key))
            return reading.seen if reading else Seen.UNKNOWN
        except Exception as error:
            if _failures.is_interruption(error):
                raise
            if _is_not_found(call, cause := attempt.unwrapped(error)):
                return Seen.ABSENT
            if not _failures.is_ambiguous(cause, call.outside_error):
                break
    return Seen.UNKNOWN


def _is_not_found(call: "ToolCall", error: BaseException) -> bool:
    if isinstance(error, KeyError):  # Any other key may be missing from an error's body.
        named = [each for each in call.arguments.values.values() if type(each) in (str, int)]
        return any(type(key) in (str, int) and key in named for key in error.args)
    is_named = type(error).__name__ in ("NoResultFound", "DoesNotExist")  # SQLAlchemy, Django
    return is_named or isinstance(error, IndexError | FileNotFoundError) or status(error) == 404


async def _run_postcondition(call: "ToolCall") -> Reading:
    try:
        verdict = await _consult(call)
    except Exception as error:
        if _failures.is_interruption(error):
            raise
        problem = f"raised {_failures.label(attempt.unwrapped(error))}"
        where = _failures.place(attempt.unwrapped(error))
    else:
        if (reading := _as_reading(call, verdict)) is not None:
            return reading
        problem, where = f"returned {type(verdict).__name__}, which is not a verdict", ""
    fields = {"callback": "postcondition", "problem": problem, "where": where or None}
    call.log("error", "trueact.callback_failed", **fields)
    return Reading(Seen.UNKNOWN, f"the check {problem}")


async def _consult(call: "ToolCall", key: str | None = None) -> object:
    postcondition, record, result = call.tool.postcondition, call.claim.record, call.claim.result
    assert postcondition is not None
    values = call.arguments.snapshot(record.arguments)
    if postcondition.wants_result and result is not None:
        values["result"] = result.value
    elif postcondition.wants_result and record.result is not None:
        values["result"] = decode(record.result, call.tool.annotations.get("return"))
    return await attempt.consult(call, postcondition, values, in_frame=True, key=key)


def _as_reading(call: "ToolCall", verdict: object) -> Reading | None:
    if isinstance(verdict, bool):
        return Reading(Seen.HOLDS if verdict else Seen.ABSENT)
    if isinstance(verdict, Applied):
        # The tool's own reply outranks this one, which then need not be encoded.
        stored = None if call.claim.result else call.arguments.storable(verdict.result)
        return Reading(Seen.HOLDS, "", Value(verdict.result, stored))
    if isinstance(verdict, Pending):
        return Reading(Seen.HOLDS, pending=answers.quotable(call, str(verdict.detail)))
    if isinstance(verdict, Partial | Conflict | Unknown):
        return Reading(_VERDICTS[type(verdict)], str(verdict.detail)[:MAX_SHORT_TEXT])
    is_nothing = verdict is None or (type(verdict) in _PLAIN and not verdict)
    return Reading(Seen.NONE) if is_nothing else None
