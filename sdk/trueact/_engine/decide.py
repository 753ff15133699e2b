"""What to do next, as a table. Nothing here has a clock, does I/O or changes anything.

A call is a loop. It is in a *situation*, which sums up what its last attempt showed. The situation
says how to ask the postcondition. The situation and what the postcondition *said* then pick a
move from `TABLE`. A move names something to try, such as a resend, and what follows if that is not
allowed or there is nothing to try: the end of the call, or a closer look in another situation.

The attempt need not be this caller's. A repeat that takes over an earlier call enters the same
loop, in the situation that the stored record describes.

Doubt is sticky: once an attempt may have had an effect, no later error clears that. Only seeing
the effect does, or a final "absent".

Two rules need a clock, so they are elsewhere: when a reading is final (`check.through_settle`), and
whether there is time and an attempt left to try something (`ToolCall._may`).
"""

from enum import StrEnum, auto
from typing import NamedTuple

from trueact._engine.outcomes import Answer, Attempt, Reading, Seen, Why
from trueact._ledger.record import Ending, Record, State


class Situation(StrEnum):
    NO_EFFECT = auto()  # Nothing was sent yet, or what was sent provably did nothing.
    RETURNED = auto()  # The tool said that it worked.
    UNCONFIRMED = auto()  # The same, but some request of its got no clear reply.
    TURNED_AWAY = auto()  # Every request that was seen was refused, or never left.
    AMBIGUOUS = auto()  # The write may have landed.
    KEYED = auto()  # The same, but the service still deduplicates on the key.
    KEYED_SPENT = auto()  # And then the attempts, or the service's memory of the key, ran out.
    HARMLESS = auto()  # Running it again is safe: it is idempotent, or it is being resumed.
    READ = auto()  # A read failed, perhaps for a passing reason.
    OWN_ERROR = auto()  # The tool raised its own error, or returned one.
    SLIP = auto()  # That error looks like a bug, which may well have come after the write.
    HALF_DONE = auto()  # A part of the effect has been seen, so the tool is never sent again.
    MAYBE_UNDONE = auto()  # It ended late. Its caller heard that it worked, and has written since.
    STOPPED = auto()  # A framework paused the call, or its `before` failed.


class Look(StrEnum):
    NEVER = auto()
    ONCE = auto()
    THROUGH_SETTLE = auto()
    UNLESS_UNKNOWN = auto()  # Through settle, but one "unknown" does not refute the tool's word.


class Said(StrEnum):
    """What the reads so far add up to. `Seen` is one read."""

    NOTHING = auto()  # It was not asked, or there is none that can be.
    APPLIED = auto()  # The effect holds, and there is a result to give.
    HOLDS = auto()  # The effect holds, and there is no result.
    ABSENT = auto()
    ABSENT_BUT_LANDED = auto()  # Though a request went through, so something has happened.
    ABSENT_SO_FAR = auto()
    PARTIAL = auto()
    PARTIAL_SO_FAR = auto()
    CONFLICT = auto()
    UNKNOWN = auto()


class Try(StrEnum):
    SEND = auto()  # At once if this caller has not sent yet, and otherwise as `Retry` allows.
    SEND_IF_SAFE = auto()  # The same, while a second effect is still impossible.
    SEND_FOR_RESULT = auto()  # The same, and only if nothing can stand in for the lost result.
    SEND_IF_ASKED = auto()  # By `Retry(on_silent=True)`: a wrong check would multiply the effect.
    REPAIR = auto()


class End(NamedTuple):
    state: State | None  # None: whatever the record's attempts have left.
    answer: Answer
    why: Why | None = None
    leaves_doubt: bool = False


class Move(NamedTuple):
    first_try: Try | None
    otherwise: End | Situation


_APPLIED = End(State.APPLIED, Answer.RESULT)
_PARTLY = End(State.PARTIAL, Answer.PARTLY_APPLIED)
_NOT_APPLIED = End(State.ABSENT, Answer.NOT_APPLIED)
_ITS_ERROR = End(None, Answer.AS_ATTEMPTED)
_NO_CLEAR_REPLY = End(State.IN_DOUBT, Answer.IN_DOUBT, Why.EXHAUSTED, leaves_doubt=True)

_DONE = Move(None, _APPLIED)
_IN_DOUBT = Move(None, End(State.IN_DOUBT, Answer.IN_DOUBT))
_FAILED = Move(None, _ITS_ERROR)
_LOOK_CLOSER = Move(None, Situation.HALF_DONE)

_ANY_READ = {
    Said.APPLIED: _DONE,
    Said.CONFLICT: Move(None, End(State.CONFLICT, Answer.CONFLICTED)),
}
_THROUGH_SETTLE = _ANY_READ | {
    Said.HOLDS: _DONE,
    Said.PARTIAL: Move(Try.REPAIR, _PARTLY),
    Said.PARTIAL_SO_FAR: Move(None, _PARTLY),
    Said.ABSENT_BUT_LANDED: Move(None, _PARTLY),
}
_UNVERIFIED = Move(None, End(State.UNVERIFIED, Answer.RESULT))
_AFTER_RETURNING = _THROUGH_SETTLE | {
    Said.UNKNOWN: _UNVERIFIED,
    Said.ABSENT: Move(Try.SEND_IF_ASKED, _NOT_APPLIED),
}
_RESEND_IF_ABSENT = _THROUGH_SETTLE | {
    Said.ABSENT: Move(Try.SEND, End(State.ABSENT, Answer.AS_ATTEMPTED))
}
_LOST_RESULT = {Said.HOLDS: Move(Try.SEND_FOR_RESULT, _APPLIED)}
# A bare `True` is left out: it may be an older effect, which is often what the error is about.
_AFTER_OWN_ERROR = _ANY_READ | {Said.PARTIAL_SO_FAR: _LOOK_CLOSER}


class Row(NamedTuple):
    look: Look
    moves: dict[Said, Move]
    default: Move


TABLE = {
    Situation.NO_EFFECT: Row(Look.NEVER, {}, Move(Try.SEND, _ITS_ERROR)),
    Situation.RETURNED: Row(
        Look.UNLESS_UNKNOWN, _AFTER_RETURNING | {Said.NOTHING: _DONE}, _IN_DOUBT
    ),
    Situation.UNCONFIRMED: Row(
        Look.UNLESS_UNKNOWN, _AFTER_RETURNING | {Said.NOTHING: _UNVERIFIED}, _IN_DOUBT
    ),
    Situation.TURNED_AWAY: Row(Look.THROUGH_SETTLE, _RESEND_IF_ABSENT, _FAILED),
    Situation.AMBIGUOUS: Row(Look.THROUGH_SETTLE, _RESEND_IF_ABSENT, _IN_DOUBT),
    Situation.KEYED: Row(
        Look.ONCE,
        _ANY_READ | _LOST_RESULT | {Said.PARTIAL_SO_FAR: _LOOK_CLOSER},
        Move(Try.SEND_IF_SAFE, Situation.KEYED_SPENT),
    ),
    # Such services may finish a failed request much later, so even "absent" leaves doubt.
    Situation.KEYED_SPENT: Row(
        Look.THROUGH_SETTLE,
        _THROUGH_SETTLE | {Said.ABSENT: Move(Try.SEND, _NO_CLEAR_REPLY)},
        _IN_DOUBT,
    ),
    Situation.HARMLESS: Row(Look.ONCE, _ANY_READ | _LOST_RESULT, Move(Try.SEND, _ITS_ERROR)),
    Situation.READ: Row(Look.ONCE, _ANY_READ, Move(Try.SEND, _ITS_ERROR)),
    Situation.OWN_ERROR: Row(Look.ONCE, _AFTER_OWN_ERROR, _FAILED),
    Situation.SLIP: Row(
        Look.ONCE,
        _AFTER_OWN_ERROR
        | {Said.NOTHING: Move(None, End(State.IN_DOUBT, Answer.AS_ATTEMPTED, leaves_doubt=True))},
        _FAILED,
    ),
    Situation.HALF_DONE: Row(Look.THROUGH_SETTLE, _THROUGH_SETTLE, Move(None, _PARTLY)),
    # "Absent" may be that write's doing, or a rollback. So it is listed, and is not resent.
    Situation.MAYBE_UNDONE: Row(Look.ONCE, _ANY_READ | {Said.HOLDS: _DONE}, _UNVERIFIED),
    Situation.STOPPED: Row(Look.NEVER, {}, _FAILED),
}


def next_move(situation: Situation, said: Said) -> Move:
    row = TABLE[situation]
    return row.moves.get(said, row.default)


def after_attempt(attempt: Attempt, record: Record, kind: str, resend_is_safe: bool) -> Situation:
    """The situation once this caller's own attempt has been noted in `record`."""
    if attempt.is_pause:
        return Situation.STOPPED
    if record.partial:
        return Situation.HALF_DONE
    if attempt.ending is Ending.RETURNED:
        return Situation.UNCONFIRMED if attempt.is_unconfirmed else Situation.RETURNED
    if not record.doubt:
        if attempt.needs_check:
            is_plain_refusal = not (attempt.retryable or attempt.is_swallowed)
            return Situation.OWN_ERROR if is_plain_refusal else Situation.TURNED_AWAY
        if attempt.ending is Ending.NO_EFFECT:
            return Situation.NO_EFFECT
        is_slip = attempt.ending is Ending.SLIP and kind != "idempotent"
        return Situation.SLIP if is_slip else Situation.OWN_ERROR
    if kind == "keyed" and attempt.retryable:
        return Situation.KEYED if resend_is_safe else Situation.KEYED_SPENT
    return {"read": Situation.READ, "idempotent": Situation.HARMLESS}.get(kind, Situation.AMBIGUOUS)


def after_earlier(record: Record, kind: str, resend_is_safe: bool, can_check: bool) -> Situation:
    """The situation that an earlier caller has left."""
    if record.partial:
        return Situation.HALF_DONE
    if kind == "idempotent" or (not record.doubt and record.ending in (None, Ending.NO_EFFECT)):
        return Situation.NO_EFFECT
    if resend_is_safe or (not record.doubt and record.ending is Ending.PAUSED):
        return Situation.KEYED if kind == "keyed" else Situation.HARMLESS
    return Situation.AMBIGUOUS if record.doubt or can_check else Situation.NO_EFFECT


def said(reading: Reading, record: Record, was_refuted: bool) -> Said:
    """`was_refuted`: some read since the last attempt has found the effect missing."""
    if reading.seen is Seen.HOLDS:
        return Said.APPLIED if reading.result or record.result else Said.HOLDS
    if reading.why in (Why.NO_POSTCONDITION, Why.HELD_BEFORE):
        return Said.NOTHING
    if reading.seen is Seen.CONFLICT:
        return Said.CONFLICT
    if reading.seen is Seen.PARTIAL:
        return Said.PARTIAL if reading.is_final else Said.PARTIAL_SO_FAR
    if record.partial:
        return Said.PARTIAL_SO_FAR
    if reading.is_final:
        return Said.ABSENT_BUT_LANDED if record.landed else Said.ABSENT
    return Said.ABSENT_SO_FAR if was_refuted or reading.seen is Seen.ABSENT else Said.UNKNOWN


def answer(end: End, attempt: Attempt | None) -> Answer:
    """A tool that returned as if all was well is not quoted, once that is refuted or in doubt."""
    if end.answer is not Answer.AS_ATTEMPTED or attempt is None or not attempt.is_swallowed:
        return end.answer
    if end.state is State.ABSENT:
        return Answer.NOT_APPLIED
    return end.answer if attempt.ending is Ending.NO_EFFECT else Answer.IN_DOUBT


def is_late_enough(read_began: float, final_from: float) -> bool:
    """Whether a read can show that an effect is missing for good. A slow one may be stale."""
    return read_began >= final_from


def may_be_older_effect(record: Record, has_before: bool) -> bool:
    """Whether a bare `True` may be about something that was there before this call's own error."""
    if record.ending is not Ending.ERROR or record.doubt or record.partial or record.checked:
        return False
    since = (each for each in record.history if each.at >= (record.ended_at or 0))
    was_absent = any(each.kind == "check" and each.detail == Seen.ABSENT for each in since)
    return bool(record.rejected) or has_before or not was_absent


def final_state(end: End, reading: Reading, record: Record, is_attended: bool) -> State:
    if end.state is State.APPLIED and reading.pending is not None:
        return State.UNVERIFIED
    if end.state is State.ABSENT and record.is_expected and not is_attended:
        return State.OWED
    return end.state or resting_state(record)


def resting_state(record: Record) -> State:
    """The state to leave a record in when no reading has settled it."""
    if record.partial:
        return State.PARTIAL
    if record.doubt:
        return State.IN_DOUBT
    return State.SUSPENDED if record.ending is Ending.PAUSED else State.FAILED
