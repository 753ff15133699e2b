"""A call meets an earlier one under its id: it waits for it, replays it or takes it over.

`intent.py` says whether a finished call is meant again, and `holds.py` deals with calls that are
in the way under other ids.
"""

from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

from trueact._core.limits import MAX_HISTORY
from trueact._engine import check, decide, holds, intent, paused, registry, traits
from trueact._engine.claim import Overtaken, Stopped
from trueact._engine.context import Order
from trueact._engine.decide import Situation
from trueact._engine.outcomes import Answer, Outcome, Repeat, Seen, Why
from trueact._engine.traits import Trait
from trueact._ledger.interface import Reply
from trueact._ledger.record import ABSENT, DONE, WITHOUT_EFFECT, Record, State
from trueact._values.codec import encode_or_none
from trueact._values.digest import digest

if TYPE_CHECKING:
    from trueact._engine.call import ToolCall

_LONGEST_GAP = 8


async def look_first(call: "ToolCall") -> Situation | Outcome:
    """For a call that the ledger may know of in some way that a failed claim would not show."""
    claim, identity, order = call.claim, call.claim.identity, call.claim.identity.order
    if intent.must_be_recognised(call):
        claim.insists_until = call.deadline
    if order is not None and order.earlier is None:
        order.earlier = await intent.neighbours(call, identity.draft.conversation_hash, None)
        await holds.hold_for_the_dead(call, order.earlier)
    if order is not None and order.is_resumed and order.was_paused is None:
        await paused.recall(claim, order)
    if identity.may_be_retry:
        await intent.start_again_unless_undone(call)
    if not _may_be_stored(call):
        identity.former = None
    elif order is not None and not call.tool.is_business and call.tool.scope != "call":
        await _find_by_its_secrets(call, order)
    if (
        identity.is_familiar
        or identity.occurrence
        or identity.former
        or holds.unfinished_neighbours(call)
    ):
        return await meet(call, None)
    return claim.begin()


async def meet(call: "ToolCall", seen: Reply | None) -> Situation | Outcome:
    """`seen` is what stood in the way of a write, if anything has."""
    claim, identity, now = call.claim, call.claim.identity, call.runtime.clock.monotonic
    claim.start_over()
    if seen is not None and seen.blocked_by is not None:
        seen = await holds.get_past(call, seen)
    draft, pause, has_waited = identity.draft, 0.005, False
    while True:
        seen = seen or await claim.read(draft.id)
        found, reply, seen = seen.record, seen, None
        if found is None:
            if await _finds_former_id(call):
                continue
            await holds.heed_unfinished_neighbours(call)
            return claim.begin()
        if found.id == draft.id:
            claim.own_version = found.version
        if found.alias is not None:
            identity.is_late, identity.pointed_at = found.is_late, found.updated_at
            seen = await claim.read(found.alias)
            if seen.record is None:
                return claim.begin()
        elif not _is_its_own(call, found, reply.now) or await intent.passes_by(call, found):
            has_waited = False
        elif _is_told_before_its_end(call, found, reply.now):
            state = State.APPLIED if found.checked else State.UNVERIFIED
            claim.record = told = replace(found, state=state, caller_told=True)
            if identity.order is not None:
                identity.order.join(found.passes)
            wish = await intent.of_repeat(call, told.copy(), reply.quiet_since, False)
            if isinstance(wish, Repeat):
                return intent.repeated(told, wish)
            if wish is not intent.Wish.NEXT:
                return Outcome(Answer.RESULT, told, replayed=True)
        elif found.owner == claim.me or not found.is_live(reply.now):
            if (next_step := await _repeat(call, found, reply, has_waited)) is not None:
                return next_step
            has_waited = False
        elif now() >= call.deadline:
            return Outcome(Answer.IN_DOUBT, found, Why.STILL_RUNNING)
        else:
            await call.runtime.sleep(max(0.0, min(pause, call.deadline - now())))
            pause = min(2 * pause, 0.25)
            has_waited |= not intent.was_answered(identity, found)
            seen = await claim.read(found.id)


def _may_be_stored(call: "ToolCall") -> bool:
    """Whether the call may have been made before a deploy. If not, looking for it is wasted."""
    draft, order, outer = call.claim.identity.draft, call.claim.identity.order, call.outer
    if call.tool.scope == "tenant":
        return True
    if order is None:
        return outer is not None and (outer.record.attempts > 1 or outer.record.generation > 0)
    earlier, is_wide = order.earlier or [], call.tool.scope == "conversation"
    return len(earlier) >= intent.NEIGHBOURS or any(is_wide or e.run == draft.run for e in earlier)


async def _find_by_its_secrets(call: "ToolCall", order: Order) -> None:
    """Calls that differ only in a card or a device have only their places, and those may change."""
    claim, identity = call.claim, call.claim.identity
    kinds = {kind for kind, _ in identity.traits} & {Trait.SECRET, Trait.TOKEN}
    if not kinds:
        return
    if identity.first_id not in order.unmatched:
        stored: dict[int, dict[str, str]] = {}
        at = 0
        while at < max(stored, default=-1) + _LONGEST_GAP:  # A refused call leaves a gap.
            if record := (await claim.read(identity.id_of(at))).record:
                stored[at] = record.traits
            at += 1
        order.unmatched.setdefault(
            identity.first_id, (stored, count(max(stored, default=-1) + 1), set())
        )
    stored, free, places = order.unmatched[identity.first_id]
    if identity.variant in places:  # A repeat within this pass.
        return
    own = (
        at
        for at, theirs in stored.copy().items()
        if not traits.differing(identity.traits, theirs, *kinds)
    )
    if (place := next(own, None)) is None:
        # A token that matches none may have been refreshed, so it must meet one that is left.
        place = min(stored) if stored and Trait.TOKEN in kinds else next(free)
    else:
        stored.pop(place, None)
    places.add(identity.variant)
    claim.move(identity.first_id, place)


async def _finds_former_id(call: "ToolCall") -> bool:
    claim, identity = call.claim, call.claim.identity
    for names in identity.former or () if identity.first_id == identity.usual_id else ():
        found = (await claim.read(names.id)).record if names.id != identity.first_id else None
        if found is not None and names.only_if_given_as in (None, found.given_as):
            claim.move(names.id, for_its_scope=True)
            return True
    return False


def _is_told_before_its_end(call: "ToolCall", found: Record, now: float) -> bool:
    """Its attempt is overdue and its effect has been seen, or its last write is late or lost."""
    if found.state is not State.RUNNING or found.owner == call.claim.me:
        return False
    may_get_result = found.is_live(now) and call.runtime.clock.monotonic() < call.deadline
    is_answered = intent.was_answered(call.claim.identity, found) and not may_get_result
    is_told = found.was_told_early or is_answered
    return is_told and not call.claim.was_refuted and call.tool.policy.kind != "idempotent"


def _is_its_own(call: "ToolCall", found: Record, now: float) -> bool:
    """Whether `found` is this caller's call. If not, move to another id, or stop."""
    claim, identity, tool = call.claim, call.claim.identity, call.tool
    draft, is_replay = identity.draft, intent.is_frameworks_replay(identity, found)
    old = call.former_target
    is_its_target = found.receiver in (draft.receiver, encode_or_none(old) if old else None)
    if old is not None and not is_its_target and identity.first_id != identity.usual_id:
        identity.former = None  # Another that had the same target has sent it since.
        claim.move(identity.usual_id, for_its_scope=True)
        return False
    if found.instance and identity.place is None and _is_other_object(call, found):
        raise Stopped(Outcome(Answer.OTHER_OBJECT, found))
    for names in identity.former or () if found.fingerprint != draft.fingerprint else ():
        is_as_given = names.only_if_given_as in (None, found.given_as)
        if names.fingerprint == found.fingerprint and is_as_given:
            draft.fingerprint = found.fingerprint
    is_spent = _had_no_effect(found) or _has_lapsed(call, found, now)
    is_spent |= _is_made_up(call, found) and not found.stepped
    if found.fingerprint != draft.fingerprint and not is_spent:
        raise Stopped(Outcome(Answer.KEY_CONFLICT, found))
    if is_replay or not (identity.traits or call.injected):
        return True
    if tool.is_business:
        if call.injected and draft.tenant is None and not is_spent and _is_strangers(call, found):
            raise Stopped(Outcome(Answer.OTHER_USER, found))
    elif identity.place is None:
        other = user = traits.differing(identity.traits, found.traits, Trait.USER)
        # Within a scope the rest of the context proves nothing, as the tools may change it.
        if not user and found.scope != draft.scope:
            other = traits.differing(identity.traits, found.traits, Trait.TOPIC, Trait.CONTEXT)
        if other:
            claim.move(
                digest("for", identity.first_id, sorted(other.items())), for_its_scope=not user
            )
            return False
    return _has_its_secrets(call, found, is_spent, now)


def _has_its_secrets(call: "ToolCall", found: Record, is_spent: bool, now: float) -> bool:
    """Another secret makes another call, unless it is a token that has been refreshed."""
    claim, identity = call.claim, call.claim.identity
    other = traits.differing(identity.traits, found.traits, *traits.SECRETS)
    if not other or (is_spent and (call.tool.is_business or identity.order is None)):
        return True
    is_at_work = found.is_live(now) and not found.was_left
    is_unresolved = not (found.caller_told or is_at_work)
    if is_unresolved or (not is_spent and intent.is_met_in_order(identity, found)):
        if all(kind is Trait.CREDENTIAL for kind, _ in other):
            return True
        if found.state in DONE and not call.tool.is_business:
            raise Stopped(intent.repeated(found, Repeat.OTHER_SECRET))
        if not (is_spent or call.tool.is_business):
            raise Stopped(Outcome(Answer.MAYBE_REWORDED, found))
    if call.tool.is_business:
        raise Stopped(Outcome(Answer.KEY_CONFLICT, found))
    claim.move(identity.first_id, identity.occurrence + 1)
    return False


def _is_other_object(call: "ToolCall", found: Record) -> bool:
    """A retry may well build its objects anew, so a successor counts only by what it holds."""
    identity = call.claim.identity
    if traits.differing(identity.traits, found.traits, Trait.ACCOUNT):
        return True
    if found.instance == identity.draft.instance:
        return False
    return intent.may_be_other_object(identity, found) or registry.is_another(
        found.instance or "", identity.maker
    )


def _is_strangers(call: "ToolCall", found: Record) -> bool:
    identity = call.claim.identity
    if found.conversation == identity.draft.conversation:
        return bool(traits.differing(identity.traits, found.traits, Trait.USER))
    return not traits.agree(identity.traits, found.traits, Trait.USER)


async def _repeat(
    call: "ToolCall", found: Record, reply: Reply, has_waited: bool
) -> Situation | Outcome | None:
    """`None` means that the call has moved on to a later occurrence."""
    claim, tool, identity = call.claim, call.tool, call.claim.identity
    if not found.caller_told and found.state in DONE and intent.was_answered(identity, found):
        found = replace(found, caller_told=True)
    claim.record = found.copy()
    reruns = tool.policy.kind == "idempotent" and found.pending is None
    if (order := identity.order) is not None and order.join(found.passes) and order.writes:
        # This pass's earlier writes know nothing of that one, so the record will link the two.
        claim.record.passes = (*found.passes[:MAX_HISTORY], order.token)

    if found.state is State.UNDOING:
        return Outcome(Answer.IN_DOUBT, found, Why.BEING_UNDONE)
    if found.state is State.UNDONE:
        claim.begin_again()  # Under the old key, a provider would only give its old answer.
        claim.record.step_prefix = claim.record.key
        claim.heed_holds(found)
        return Situation.NO_EFFECT
    if found.state is State.RUNNING and await _may_be_done_and_undone(call, found):
        return Outcome(Answer.IN_DOUBT, found, Why.MAYBE_UNDONE)
    if found.state not in DONE:
        claim.heed_holds(found)
        await claim.take_over(found)
        claim.record.partial &= not reruns or tool.repair is not None
        is_safe, can_check = call.resend_is_safe(), check.is_possible(call)
        return decide.after_earlier(claim.record, tool.policy.kind, is_safe, can_check)

    if _is_made_up(call, found):
        # Its real steps are found again, and an earlier, real attempt may have used its key.
        claim.begin_again(same_key=found.fingerprint == identity.draft.fingerprint)
    elif _has_lapsed(call, found, reply.now):
        claim.begin_again()
        claim.record.step_prefix = claim.record.key
    elif reruns and not found.stepped:
        claim.begin_again()
    elif not reruns and await _is_worth_checking_again(call, found):
        between = await intent.what_came_between(call, found, reply.quiet_since, has_waited)
        if await intent.moves_on(call, found, between):
            return None
        return await check.again(call, found)
    else:
        wish = await intent.of_repeat(call, found, reply.quiet_since, has_waited)
        # Steps expire and a business key does not, so its steps must not be run again.
        is_closed = found.attested or (found.caller_told and tool.is_business)
        if isinstance(wish, Repeat):
            return intent.repeated(found, wish)
        if wish is intent.Wish.NEXT:
            return None
        if reruns and not is_closed:
            # A later step may use up an earlier one, so only the whole can be said to be undone.
            call.is_whole = wish is intent.Wish.SAME
            claim.begin_again(same_key=True)
        elif wish is intent.Wish.UNDONE:
            claim.begin_again()
            claim.record.step_prefix = claim.record.key
        else:
            await _note_replay(call, found)
            return Outcome(Answer.RESULT, found, replayed=True)
    claim.heed_holds(found)
    return Situation.NO_EFFECT


async def _is_worth_checking_again(call: "ToolCall", found: Record) -> bool:
    """Not if a later write has undone it, since "absent" would then refute it wrongly."""
    if found.state is not State.UNVERIFIED or not check.is_possible(call):
        return False
    if intent.has_written_since(call.claim.identity):
        return False
    return not (found.caller_told and await intent.may_be_undone(call, found))


async def _may_be_done_and_undone(call: "ToolCall", found: Record) -> bool:
    """Its run went on, so its ending may only be lost. A resend would then come out of order."""
    identity = call.claim.identity
    is_replay = intent.is_met_in_order(identity, found) or intent.is_frameworks_replay(
        identity, found
    )
    if not (is_replay and found.doubt and check.is_possible(call)):
        return False
    return (
        await intent.may_be_undone(call, found) and (await check.now(call)).seen is not Seen.HOLDS
    )


async def _note_replay(call: "ToolCall", found: Record) -> None:
    if (sagas := call.claim.sagas(found)) != found.sagas:
        # Of this caller and a saga that is about to undo the call, only one may win.
        found = replace(found, sagas=sagas, writer=call.claim.me)
        assert call.claim.ledger is not None
        reply = await call.claim.ask(call.claim.ledger.write, found, True, (), False)
        if not reply.stored:
            raise Overtaken(reply)
        found.stamp(reply.version, reply.now)
    # If this write is lost, the worst that follows is one more replay.
    call_ids, passes = call.claim.call_ids(found), call.claim.record.passes
    is_untold = found.is_news or not found.caller_told
    if is_untold or (call_ids, passes) != (found.call_ids, found.passes):
        told = replace(found, caller_told=True, is_news=False, call_ids=call_ids, passes=passes)
        if not found.caller_told:
            told.writer = call.claim.me  # So that `abandon` takes it back if the caller is cut off.
        await call.claim.tell(told)


def _has_lapsed(call: "ToolCall", record: Record, now: float) -> bool:
    """Whether it was applied, and yet no longer stands in the way of the same call."""
    identity, ttl = call.claim.identity, call.tool.ttl
    if record.state not in DONE or not record.caller_told:
        return False
    if record.released:
        return True
    if ttl is not None and now >= record.began_at + ttl:
        is_replay = intent.is_frameworks_replay(identity, record)
        return not (is_replay or intent.is_met_in_order(identity, record))
    # An earlier run's `False` most likely meant that nothing was done.
    is_later = record.run is None or record.run != identity.draft.run
    return record.provisional and record.state is State.APPLIED and is_later


def _is_made_up(call: "ToolCall", record: Record) -> bool:
    """Whether it is a success only by the word of chaos that is no longer on."""
    what, experiment = record.faked or (None, None)
    is_unchecked = record.state in DONE and not (record.checked or record.attested)
    return what == "effect" and experiment != call.experiment and is_unchecked


def _had_no_effect(record: Record) -> bool:
    return record.state in ABSENT or (record.state in WITHOUT_EFFECT and not record.stepped)
