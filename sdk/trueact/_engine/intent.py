"""Whether the repeat of a finished call is that call again, or a new wish.

It is replayed quietly only where it cannot be a new wish. Otherwise the postcondition decides,
and where that cannot, the caller is told with `Repeated`.
"""

import json
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from trueact._core.errors import LedgerError
from trueact._core.limits import MAX_REMEMBERED
from trueact._engine import check, traits
from trueact._engine.claim import Stopped
from trueact._engine.context import Asker, Done, loan, open_runs
from trueact._engine.identity import Identity
from trueact._engine.outcomes import Answer, Attempt, Outcome, Repeat, Seen
from trueact._engine.traits import Trait
from trueact._ledger.record import DONE, FINISHED, WITHOUT_EFFECT, Ending, Record, State
from trueact._values.codec import as_plain_data
from trueact._values.names import Subjects, differ, is_passing, names_a_subject, subjects
from trueact._values.secrets import is_secret_name

if TYPE_CHECKING:
    from trueact._engine.call import ToolCall

# After this long, a call that is the same as one in doubt may well be a new request.
FRESH = 12 * 3600.0
NEIGHBOURS = 16  # How many of a conversation's last calls are looked at.
_CONFIRMABLE = frozenset(Repeat) - {Repeat.GONE, Repeat.USED_AND_GONE, Repeat.OTHER_SECRET}
_subjects: dict[tuple[str, str], Subjects] = {}


class Wish(Enum):
    SAME = auto()
    UNDONE = auto()  # A step, or a tool of steps, whose effect is gone. It runs again in its place.
    NEXT = auto()  # The call has moved on to a later occurrence.


class Between(Enum):
    NOTHING = auto()
    PERHAPS = auto()  # Enough to ask the postcondition, but not to doubt the replay.
    SOMETHING = auto()


async def of_repeat(
    call: "ToolCall", found: Record, quiet_since: float, has_waited: bool
) -> Wish | Repeat:
    identity, tool = call.claim.identity, call.tool
    if identity.place is not None:
        return await _of_step(call, found) if found.caller_told else Wish.SAME
    if identity.is_late and found.caller_told:
        return await _unless_confirmed(call, Repeat.LONG_AGO)
    if not found.caller_told or is_frameworks_replay(identity, found):
        return Wish.SAME
    if tool.is_business:
        if (
            has_waited
            or not (found.checked or found.held_before)
            or is_met_in_order(identity, found)
        ):
            return Wish.SAME
        return Repeat.GONE if (await check.now(call)).seen is Seen.ABSENT else Wish.SAME
    if identity.order is None:
        return Wish.SAME
    between = await what_came_between(call, found, quiet_since, has_waited)
    if await moves_on(call, found, between):
        return Wish.NEXT
    if traits.differing(identity.traits, found.traits, Trait.TOPIC):
        is_gone = await _is_it_there(call, found) is Seen.ABSENT
        return await (_begin_next(call) if is_gone else _unless_confirmed(call, Repeat.OTHER_TOPIC))
    is_other_scope = _is_other_scope(identity, found)
    if between is Between.NOTHING and not is_other_scope:
        _note_loop(identity, found)
        return Wish.SAME
    seen = await _is_it_there(call, found)
    if seen is Seen.ABSENT and found.stepped and tool.policy.kind == "idempotent":
        return Wish.UNDONE
    if seen is Seen.ABSENT:
        return await _begin_next(call)
    if is_other_scope:
        return await _unless_confirmed(call, Repeat.OTHER_SCOPE)
    if seen is Seen.HOLDS or between is Between.PERHAPS:
        _note_loop(identity, found)
        # A later pass must find this answer, though the effect be gone. Under scope="call" it
        # will, by its order, and the next occurrence is another call's.
        if seen is Seen.HOLDS and tool.scope != "call":
            await _begin_next(call)
            await call.claim.adopt(found)
        return Wish.SAME
    return await _unless_confirmed(call, Repeat.CAME_BETWEEN)


async def moves_on(call: "ToolCall", found: Record, between: Between) -> bool:
    """Go to the next occurrence, if this one is behind us and that one is stored or is wanted."""
    claim, identity = call.claim, call.claim.identity
    order, who = identity.order, identity.asker
    is_replay = not found.caller_told or is_frameworks_replay(identity, found)
    if order is None or call.tool.is_business or is_replay:
        return False
    if call.tool.scope == "call":
        if is_met_in_order(identity, found) or (who is None and _done(identity) is None):
            return False
        order.answered.setdefault(found.id, set())  # The ledger may yet lose that ending.
        claim.move(identity.first_id, None if who else identity.occurrence + 1)
        return True
    is_other_topic = traits.differing(identity.traits, found.traits, Trait.TOPIC)
    if between is Between.NOTHING and not (is_other_topic or _is_other_scope(identity, found)):
        return False
    occurrence, is_stored = await _next_occurrence(call)
    if is_stored:
        claim.move(identity.first_id, occurrence)
    return is_stored


async def passes_by(call: "ToolCall", found: Record) -> bool:
    """A request that looks for its own record goes past an older one whose ending is lost.

    Not one that has answered this pass, which knows how it ended and what has come since. But
    under scope="call" it does pass that, if a late write has put it back in doubt.
    """
    identity = call.claim.identity
    is_lost = found.state in (State.RUNNING, *DONE) and not found.caller_told
    if _done(identity) is not None:
        is_lost = call.tool.scope == "call" and found.state is State.IN_DOUBT
    if identity.asker is None or call.tool.is_business or not is_lost:
        return False
    if is_frameworks_replay(identity, found) or is_met_in_order(identity, found):
        return False
    later = (await call.claim.read(identity.id_of(identity.occurrence + 1))).record
    if later is not None:
        call.claim.move(identity.first_id, identity.occurrence + 1)
    return later is not None


async def start_again_unless_undone(call: "ToolCall") -> None:
    """Take a repeat straight after a failure for a retry, unless its effect is seen to be gone."""
    claim, identity = call.claim, call.claim.identity
    found = (await claim.read(identity.draft.id)).record
    if found is not None and (found.checked or found.held_before) and not call.tool.is_business:
        claim.record = found
        if (await check.now(call)).seen is Seen.ABSENT:
            return
    assert identity.order is not None
    own = identity.asker.order if identity.asker else identity.order
    doubt = own.last_doubt
    if (
        doubt
        and doubt.tool == call.tool.name
        and not is_about_another_subject(doubt, identity.draft)
    ):
        return  # It may be putting back what that one changed.
    own.start_again(identity.first_id)
    identity.may_be_retry = False
    claim.move(identity.first_id)


def is_frameworks_replay(identity: Identity, found: Record) -> bool:
    who, order = identity.asker, identity.order
    if who is None or order is None or identity.draft.id in who.order.done:
        return False
    # A retry stands for the request that has just failed, which may itself have been a replay.
    tried = order.failed_askers if order.last_failed == identity.first_id else []
    return any(_has_answered(found, each, identity) for each in (who, *tried))


def must_be_recognised(call: "ToolCall") -> bool:
    """Whether it may be a replay, which would be sent twice if it failed and were asked anew."""
    who, order = call.claim.identity.asker, call.claim.identity.order
    if call.tool.scope != "call" or who is None or order is None:
        return False
    # A request that has only made its own earlier writes is no replay.
    return order.is_resumed or (who.name in order.answered_askers and not who.order.done)


def _has_answered(found: Record, who: Asker, identity: Identity) -> bool:
    order = identity.order
    assert order is not None
    # An earlier pass's repeat was replayed as nothing had come between. Now something has.
    done = order.done.get(found.id) if identity.variant is not None else None
    is_stale = done is not None and order.writes > done.writes and not order.is_resumed
    stored = found.call_ids[:1] if is_stale else found.call_ids
    for name in (*stored, *order.answered.get(found.id, ())):
        id, _, reply = name.partition("/")
        is_its_reply = reply == who.reply if reply and who.reply else not order.reuses_call_ids
        # Some servers give every call one id, so that alone says nothing of another run.
        if id == who.id and is_its_reply and (reply or found.run == identity.draft.run):
            return True
    return False


def was_answered(identity: Identity, found: Record) -> bool:
    """Whether this pass was told that it worked, whatever the ledger has heard of that."""
    return identity.order is not None and found.id in identity.order.answered


def has_written_since(identity: Identity) -> bool:
    done, order = _done(identity), identity.order
    return done is not None and order is not None and order.writes > done.writes


async def may_be_undone(call: "ToolCall", found: Record) -> bool:
    """Whether a later write about its subject would explain why its effect is not there."""
    if call.claim.identity.order is None or call.tool.is_business or call.claim.was_refuted:
        return False
    later = await _later_writes(call, found, resent=True)
    if found.state is not State.UNVERIFIED and all(each.follows != found.id for each in later):
        later = await _later_writes(call, found)  # The others may have run beside it.
    # The same call in a later run undoes nothing.
    others = (e for e in later if e.run == found.run or e.tenant_hold != found.tenant_hold)
    return any(not is_about_another_subject(each, found) for each in others)


def is_met_in_order(identity: Identity, found: Record) -> bool:
    """Whether an earlier pass made it, and this one is coming by for the first time."""
    order = identity.order
    if order is None:
        return identity.place is not None
    is_from_checkpoint = order.is_resumed and identity.asker is not None
    is_new_here = _done(identity) is None and found.run == identity.draft.run
    return is_new_here and not is_from_checkpoint and not _is_of_this_pass(identity, found)


def repeated(found: Record, why: Repeat) -> Outcome:
    return Outcome(Answer.REPEATED, found, repeat=why)


def is_confirmed(call: "ToolCall") -> bool:
    """Whether a model that was told `Repeated` has made this call as its very next write."""
    identity = call.claim.identity
    order, who = identity.order, identity.asker
    if order is None or who is None or not can_confirm(call):
        return False
    reply, subject = order.offers.get(identity.draft.scope or "", ("", ""))
    return subject == identity.subject and reply != who.reply


def can_confirm(call: "ToolCall", why: Repeat = Repeat.CAME_BETWEEN) -> bool:
    assert call.identity is not None
    identity, order, who = call.identity, call.identity.order, call.identity.asker
    if order is None or who is None or call.tool.is_business or why not in _CONFIRMABLE:
        return False
    # Only the first write of a request is the model's own. Any other is its tool's code.
    is_asked = who.is_model and bool(who.reply) and not who.order.writes
    return is_asked and identity.subject not in order.looping


def note_models_write(call: "ToolCall", why: Repeat | None) -> None:
    """A reply that asks for several writes gets no offer: a model that loops would take it."""
    identity = call.identity
    assert identity is not None
    assert identity.order is not None
    assert identity.asker is not None
    offers, scope, reply = identity.order.offers, identity.draft.scope or "", identity.asker.reply
    last = offers.get(scope, ("", ""))
    is_alone = last[0] != reply or last[1] == identity.subject
    is_offer = why is not None and is_alone and can_confirm(call, why)
    offers[scope] = reply, identity.subject if is_offer else ""


def was_asked_twice(identity: Identity, found: Record) -> bool:
    """Whether the reply that asked for this has already asked for the same."""
    who = identity.asker
    if who is None or not who.reply:
        return False
    same_reply = (name for name in found.call_ids if name.endswith(f"/{who.reply}"))
    return next(same_reply, who.name) != who.name


def reason_not_to_replay(call: "ToolCall", found: Record) -> Repeat | None:
    """For a call that has found its work done, where that may have been another's wish."""
    identity, lent = call.claim.identity, loan.get()
    if identity.is_late:
        return Repeat.LONG_AGO
    for frame in call.outer.lineage() if call.outer else ():
        if (outer := frame._call()) and outer.undoes and found.began_at < outer.undoes.began_at:
            return Repeat.BEFORE_ITS_STEP
    if call.run is None:  # It may be a thread that serves one of those tenants.
        is_unplaced = call.tool.is_business and identity.draft.tenant is None
        is_shared = is_unplaced and any(run.tenant for run in open_runs.copy())
        return Repeat.OTHER_THREAD if is_shared else None
    if lent is None or lent.run() is not call.run:
        return None
    # With another run open, even this thread's own call may have been made for that one.
    is_alone = open_runs.copy() <= set(call.run._lineage())
    return None if is_alone and found.id in lent.own_calls else Repeat.OTHER_THREAD


def is_about_another_subject(one: Record, other: Record) -> bool:
    return differ(_subjects_of(one), _subjects_of(other))


def _subjects_of(record: Record) -> Subjects:
    """Remembered, as each call is compared with each of its tool's doubts."""
    if (found := _subjects.get(key := (record.tool, record.fingerprint))) is None:
        if len(_subjects) >= MAX_REMEMBERED:
            _subjects.clear()
        found = _subjects[key] = subjects(record.tool.rpartition(".")[2], _plain(record))
    return found


def may_be_other_object(identity: Identity, found: Record) -> bool:
    """One that names the same account may hold another token, or another message."""
    if found.instance == identity.draft.instance:
        return False
    is_unlike = traits.differing(identity.traits, found.traits, Trait.OBJECT, Trait.STATE)
    is_same_account = traits.agree(identity.traits, found.traits, Trait.ACCOUNT)
    return any(not is_same_account or _is_a_target(path) for _, path in is_unlike)


def _is_a_target(path: str) -> bool:
    name = path.rpartition(".")[2]
    return names_a_subject(name) and not (is_passing(name) or is_secret_name(name))


async def neighbours(
    call: "ToolCall", conversation_hash: str | None, since: float | None = 0.0
) -> list[Record]:
    """A damaged one stops the call, unless it was finished before `since` (`None`: lately)."""
    claim = call.claim
    if conversation_hash is None or claim.ledger is None:
        return []
    reply = await claim.ask(claim.ledger.recent, conversation_hash, NEIGHBOURS)
    since = reply.now - FRESH if since is None else since
    try:
        for each in reply.damaged:
            is_old = each.state in FINISHED and each.updated_at < since
            if not (is_old or each.state in WITHOUT_EFFECT):
                each.refuse()
    except LedgerError as error:
        failure = Attempt(Ending.NO_EFFECT, error=error)
        raise Stopped(Outcome(Answer.LEDGER_DOWN, claim.record, attempt=failure)) from None
    return list(reply.records)


async def what_came_between(
    call: "ToolCall", found: Record, quiet_since: float, has_waited: bool
) -> Between:
    identity = call.claim.identity
    order, who, draft = identity.order, identity.asker, identity.draft
    if order is None or has_waited:
        return Between.NOTHING
    own = who.order if who is not None and draft.id in who.order.done else order
    if (done := own.done.get(draft.id)) is not None:
        if own.writes > done.writes:
            return Between.SOMETHING
        # After a resume, a framework may replay an old request out of its turn.
        is_unsure = who is not None and own is order and order.is_resumed
        if is_unsure and await _later_writes(call, found, resent=True):
            return Between.SOMETHING
    elif identity.pointed_at is not None and found.id in order.done:
        # An earlier pass saw it hold here. That stands unless a newer write has come by.
        is_stale = any(
            each.id in order.answered
            and _last_sent(each) > identity.pointed_at
            and not is_about_another_subject(each, found)
            for each in await _later_writes(call, found, resent=True)
        )
        return Between.SOMETHING if is_stale else Between.NOTHING
    elif _is_of_this_pass(identity, found):  # It has only just ended, on another thread.
        return Between.NOTHING
    elif who is not None and (order.was_paused or _is_earlier_runs(call, found)):
        return Between.SOMETHING  # A person has spoken since.
    elif who is not None and order.is_resumed:  # After a crash. It does not start at the top.
        has_written = order.writes or await _later_writes(call, found, resent=True)
        return Between.SOMETHING if has_written else Between.NOTHING
    # An unprotected tool may be a read, and a model that loops reads too.
    may_have = done is not None and own.unprotected > done.unprotected
    for each in await _later_writes(call, found) if quiet_since >= found.began_at else ():
        if each.run != draft.run:
            if _is_earlier_runs(call, found):
                return Between.SOMETHING
        elif not (set(each.passes).isdisjoint(found.passes) or _is_out_of_turn(identity, each)):
            continue  # The pass that made it went on to this, and so will ours.
        elif is_about_another_subject(each, found) or traits.differing(
            identity.traits, each.traits, Trait.SECRET, Trait.TOKEN
        ):
            continue  # The jobs of a batch may come in any order.
        elif each.tool != found.tool and _is_of_this_pass(identity, each):
            may_have = True  # A job may begin with a write that is new each time, as a log's is.
        else:
            return Between.SOMETHING
    return Between.PERHAPS if may_have else Between.NOTHING


def _is_out_of_turn(identity: Identity, later: Record) -> bool:
    """This pass has sent what an earlier one went without, ahead of a call that it now meets."""
    return _done(identity) is None and _is_of_this_pass(identity, later)


async def _later_writes(call: "ToolCall", found: Record, resent: bool = False) -> list[Record]:
    """Those that began after it had ended. With `resent`, any that may have been sent after it."""
    others = (
        each
        for each in await neighbours(call, found.conversation_hash, found.began_at)
        if each.id != found.id and each.state not in WITHOUT_EFFECT
    )
    if resent:
        return [each for each in others if _last_sent(each) >= found.began_at]
    return [each for each in others if each.began_at >= _ended(found, found.began_at)]


def _last_sent(record: Record) -> float:
    return _ended(record, record.updated_at) if record.attempts > 1 else record.began_at


def _ended(record: Record, otherwise: float) -> float:
    return min(record.ended_at or otherwise, record.updated_at)  # Each may be too late.


async def _is_it_there(call: "ToolCall", found: Record) -> Seen:
    """You book, cancel and book again. The booking is gone for good, so the second one is sent."""
    claim, settle, now = call.claim, call.tool.settle, call.runtime.clock.monotonic
    if not check.is_possible(call):
        return Seen.UNKNOWN
    # A write that nobody has seen land may still be about to undo this one.
    unseen = (
        [each for each in await _later_writes(call, found, True) if not each.checked]
        if settle
        else []
    )
    # One whose ending has not reached the ledger may have ended only now.
    ends = [
        (claim.end_of(each, each.updated_at) if each.ending else now()) + (settle or 0)
        for each in unseen
    ]
    trusted_from, pauses = min(max(ends, default=0.0), call.deadline), check.pauses(settle)
    while True:
        began = now()
        reading = await check.now(call)
        if reading.seen is not Seen.HOLDS or began >= trusted_from or not ends:
            break
        await call.runtime.sleep(max(0.0, min(next(pauses), trusted_from - now())))
    seen = await _for_good(call, found, reading.seen, began)
    is_too_early = seen is Seen.HOLDS and began < max(ends, default=began)
    return Seen.UNKNOWN if is_too_early else seen


async def _for_good(call: "ToolCall", found: Record, seen: Seen, since: float) -> Seen:
    """`ABSENT` only if the effect was once seen, and stays gone through `settle`."""
    is_whole_of_steps = found.stepped and call.tool.policy.kind == "idempotent"
    if seen is Seen.PARTIAL and is_whole_of_steps:
        return Seen.ABSENT
    if seen is not Seen.ABSENT or is_whole_of_steps:
        return seen
    was_seen = found.checked or found.held_before or found.state is State.UNVERIFIED
    if call.tool.settle is None or not was_seen:
        return Seen.UNKNOWN
    call.claim.ended, call.claim.record.held_before = since, False
    reading = await check.through_settle(call)
    return reading.seen if reading.is_final or reading.seen is Seen.HOLDS else Seen.UNKNOWN


async def _of_step(call: "ToolCall", found: Record) -> Wish | Repeat:
    """A step runs again if it was rolled back, but not if a later step has used it up."""
    if call.outer is None or call.outer.is_whole or not check.is_possible(call):
        return Wish.SAME
    began = call.runtime.clock.monotonic()
    if (await check.now(call)).seen is not Seen.ABSENT:
        return Wish.SAME
    later = [each for each in await _later_writes(call, found) if each.state in DONE]
    ours = _texts_in(as_plain_data(found.result or "null")) - _texts_in(_plain(found))
    if any(ours & _texts_in(_plain(each)) for each in later if not each.follows_failure):
        # Running it again would give that step new arguments, and so a second effect.
        return Repeat.USED_AND_GONE if any(each.follows_failure for each in later) else Wish.SAME
    seen = await _for_good(call, found, Seen.ABSENT, began)
    return {Seen.ABSENT: Wish.UNDONE, Seen.HOLDS: Wish.SAME}.get(seen, Repeat.USED_AND_GONE)


async def _unless_confirmed(call: "ToolCall", why: Repeat) -> Wish | Repeat:
    return await _begin_next(call) if is_confirmed(call) else why


async def _begin_next(call: "ToolCall") -> Wish:
    call.claim.move(call.claim.identity.first_id, (await _next_occurrence(call))[0])
    return Wish.NEXT


async def _next_occurrence(call: "ToolCall") -> tuple[int, bool]:
    """The next that is free or has this call's secrets, and whether it is stored."""
    identity = call.claim.identity
    occurrence = identity.occurrence + 1
    while found := (await call.claim.read(identity.id_of(occurrence))).record:
        is_other = traits.differing(identity.traits, found.traits, *traits.SECRETS)
        if not is_other or is_met_in_order(identity, found):
            break
        occurrence += 1
    return occurrence, found is not None


def _note_loop(identity: Identity, found: Record) -> None:
    who, order = identity.asker, identity.order
    is_asked_again = who is not None and who.is_model and not who.order.writes
    if order and is_asked_again and _done(identity) and not was_asked_twice(identity, found):
        order.looping.add(identity.subject)


def _done(identity: Identity) -> Done | None:
    return identity.order.done.get(identity.draft.id) if identity.order else None


def _is_of_this_pass(identity: Identity, found: Record) -> bool:
    order = identity.order
    return order is not None and found.passes[:1] == (order.token,) and not order.was_rewound


def _is_other_scope(identity: Identity, found: Record) -> bool:
    if (done := _done(identity)) is not None:
        return done.scope != identity.draft.scope
    is_same_run = found.run == identity.draft.run
    return (
        is_same_run and found.scope != identity.draft.scope and not is_met_in_order(identity, found)
    )


def _is_earlier_runs(call: "ToolCall", found: Record) -> bool:
    return call.tool.scope == "conversation" and found.run != call.claim.identity.draft.run


def _plain(record: Record) -> dict[str, Any]:
    return {name: as_plain_data(text) for name, text in record.arguments.items()}


def _texts_in(value: object) -> set[str]:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return set().union(*map(_texts_in, parts))
    return {json.dumps(value)} if type(value) in (str, int) else set()
