"""A new call meets another that has no outcome yet, or that may be the same in other words.

A doubt reaches as far as the duplicate could. The same call is held across the tenant, and a
reworded one across the conversation. A call for another user, object or subject goes ahead.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from trueact._core.limits import MAX_HISTORY
from trueact._engine import check, intent, traits
from trueact._engine.claim import Stopped
from trueact._engine.identity import Identity, rewording_hold_of
from trueact._engine.intent import FRESH
from trueact._engine.outcomes import Answer, Outcome, Repeat, Why
from trueact._engine.traits import Trait
from trueact._ledger.interface import Reply
from trueact._ledger.record import DONE, WITHOUT_EFFECT, Ending, Record, State

if TYPE_CHECKING:
    from trueact._engine.call import ToolCall


async def get_past(call: "ToolCall", blocked: Reply) -> Reply | None:
    """Adopt a holder and give its record, or let the call go ahead, or stop it."""
    claim, identity, hold = call.claim, call.claim.identity, blocked.blocked_by
    assert claim.ledger is not None
    assert hold is not None
    draft, reply = identity.draft, await claim.ask(claim.ledger.holders, hold, MAX_HISTORY)
    holders = [each for each in reply.records if each.id != draft.id]
    if not holders:
        return None  # It has just let go.
    holders.sort(key=lambda e: (e.conversation != draft.conversation, e.state in WITHOUT_EFFECT))
    for holder in holders:
        if _is_anothers(identity, holder):
            continue
        if hold != draft.likeness_hold and _is_another_occurrence(identity, holder):
            continue
        if hold == draft.tenant_hold and holder.is_unconfirmed and holder.caller_told:
            await _heed_unconfirmed(call, holder, reply.now)
            continue
        if hold in holder.rewording_holds:
            is_old = holder.state in DONE and reply.now > holder.began_at + FRESH
            if is_old or intent.is_about_another_subject(draft, holder):
                continue
            raise Stopped(Outcome(Answer.MAYBE_REWORDED, holder))
        found, is_likeness = holder, hold == draft.likeness_hold
        is_at_work = holder.is_live(reply.now) and not holder.was_left
        if not _may_adopt(call, found, hold, is_at_work):
            if is_at_work and not is_likeness and claim.ledger.heartbeat.keeps(holder.owner):
                continue
            left = await _once_it_is_left(call, holder, waits_for_its_end=is_likeness)
            if left is None or (left.caller_told and not is_likeness):
                continue
            if not _may_adopt(call, found := left, hold, is_at_work=False):
                await _heed(call, found, reply.now, is_likeness)
                continue
        is_replay = intent.is_frameworks_replay(identity, found)
        identity.is_late = reply.now > found.began_at + FRESH and not is_replay
        await claim.adopt(found)
        draft.fingerprint = found.fingerprint
        if found.state in WITHOUT_EFFECT and hold == draft.adoption_hold:
            _pass(identity, hold)  # The rest had no effect either, and two would stop each other.
        return Reply(reply.now, 0, found)
    if len(reply.records) >= MAX_HISTORY and hold == identity.rewording_hold:
        raise Stopped(Outcome(Answer.MAYBE_REWORDED, holders[0]))  # There may be more.
    _pass(identity, hold)
    draft.is_beside |= hold == draft.tenant_hold
    return None


def _pass(identity: Identity, hold: str) -> None:
    identity.stopped_by = tuple(each for each in identity.stopped_by if each != hold)


async def hold_for_the_dead(call: "ToolCall", neighbours: list[Record]) -> None:
    """A crash leaves no hold on rewordings, and later writes would push the call out of sight."""
    for each in neighbours:
        if not _died_unheld(each, call.claim.ledger_time()):
            continue
        # That time errs late, after a slow answer by more than a lease: only the ledger can say.
        reply = await call.claim.read(each.id)
        if reply.record and _died_unheld(reply.record, reply.now):
            held = replace(reply.record, owner=None, was_left=True)
            held.rewording_holds = (rewording_hold_of(held),)
            await call.claim.tell(held)


def _died_unheld(record: Record, now: float) -> bool:
    is_dead = record.state is State.RUNNING and not (record.is_live(now) or record.caller_told)
    return bool(is_dead and record.doubt and not (record.rewording_holds or record.permanent))


def unfinished_neighbours(call: "ToolCall") -> list[Record]:
    """Rewordings of this call whose callers have no outcome. A crash or a fault leaves no hold."""
    identity = call.claim.identity
    if identity.order is None or not identity.order.earlier or identity.rewording_hold is None:
        return []
    draft = identity.draft
    return [
        each
        for each in identity.order.earlier
        if each.state not in WITHOUT_EFFECT
        and not each.caller_told
        and (each.tool, each.receiver) == (draft.tool, draft.receiver)
        and not intent.was_answered(identity, each)
        and not _is_alike(identity, each)
        and not (_is_anothers(identity, each) or intent.is_about_another_subject(draft, each))
    ]


async def heed_before_resending(call: "ToolCall") -> None:
    """A rewording's doubt stops this as it would a new call. Of two doubts, the older waits."""
    try:
        await heed_unfinished_neighbours(call, is_taken_over=True)
    except Stopped:
        await call.claim.abandon(call.runtime)
        raise


async def heed_unfinished_neighbours(call: "ToolCall", is_taken_over: bool = False) -> None:
    identity, order = call.claim.identity, call.claim.identity.order
    for each in order.earlier or () if order and not is_taken_over else ():
        if _is_alike(identity, each) and each.doubt and not each.caller_told:
            latest = (await call.claim.read(each.id)).record
            if latest and latest.doubt and not latest.caller_told:
                return  # It will adopt that one, and must be free to settle it.
    own = call.claim.record
    for each in unfinished_neighbours(call):
        if is_taken_over and own.doubt and each.began_at <= own.began_at:
            continue
        if each.was_left:
            found = (await call.claim.read(each.id)).record
        else:
            found = await _once_it_is_left(call, each, waits_for_its_end=True)
        if found is None or not found.attempts or found.ending is Ending.SLIP:
            continue
        now = call.claim.ledger_time()
        is_old = found.state in DONE and now > found.began_at + FRESH
        if not (found.caller_told or found.attested or is_old or _came_to_nothing(found, now)):
            raise Stopped(Outcome(Answer.MAYBE_REWORDED, found))


def _came_to_nothing(found: Record, now: float) -> bool:
    """A failed call that was taken over, and never let go, is still `running`."""
    if found.state is not State.RUNNING:
        return found.state in WITHOUT_EFFECT
    may_have_effect = found.doubt or found.partial or found.stepped or found.is_live(now)
    return not (found.attempts and may_have_effect)


def _is_alike(identity: Identity, found: Record) -> bool:
    """Whether it is this very call, and no rewording. Format 1 has no tenant's hold."""
    is_same = found.tenant_hold == identity.draft.tenant_hold
    return is_same or found.adoption_hold in identity.stopped_by


def _is_another_occurrence(identity: Identity, found: Record) -> bool:
    """One that this pass has been answered by, or will come to in its turn."""
    ahead = range(identity.occurrence + 1, identity.occurrence + intent.NEIGHBOURS)
    did_nothing = found.state in WITHOUT_EFFECT and not found.stepped
    may_wait = did_nothing or intent.is_met_in_order(identity, found)
    is_ahead = may_wait and found.id in map(identity.id_of, ahead)
    return is_ahead or intent.was_answered(identity, found)


def _is_anothers(identity: Identity, found: Record) -> bool:
    kinds = [Trait.USER, Trait.ACCOUNT]
    if found.run == identity.draft.run and found.scope != identity.draft.scope:
        kinds += Trait.TOPIC, Trait.CONTEXT
    return bool(traits.differing(identity.traits, found.traits, *kinds))


def _may_adopt(call: "ToolCall", found: Record, hold: str, is_at_work: bool) -> bool:
    identity, tool = call.claim.identity, call.tool
    draft = identity.draft
    if hold in (draft.likeness_hold, draft.tenant_hold) and found.fingerprint != draft.fingerprint:
        return False
    is_a_step = identity.place is not None or found.adoption_hold is None
    if is_a_step or found.conversation != draft.conversation:
        return False
    if traits.differing(identity.traits, found.traits, Trait.SECRET, Trait.TOKEN):
        return False
    if is_at_work:
        is_other_token = traits.differing(identity.traits, found.traits, Trait.CREDENTIAL)
        return call.run is not None and tool.scope != "call" and not is_other_token
    # With no run it may be anyone's, so it is adopted only to finish its work.
    can_go_on = tool.policy.kind != "write" or found.partial or found.state in WITHOUT_EFFECT
    return call.run is not None or (can_go_on and (found.stepped or found.state not in DONE))


async def _heed(call: "ToolCall", found: Record, now: float, is_likeness: bool) -> None:
    """For a call that this one may not adopt. Stop, unless it is over or had no effect."""
    identity = call.claim.identity
    if call.tool.policy.kind == "idempotent" and not found.stepped:
        # One that was killed had no chance to note its steps.
        steps = await intent.neighbours(call, found.step_prefix)
        if all(each.state in WITHOUT_EFFECT for each in steps):
            return
    has_other_secret = traits.differing(identity.traits, found.traits, *traits.SECRETS)
    is_old = found.state in DONE and now > found.updated_at + FRESH
    # A check that reads the wrong account would say "absent".
    is_other_account = has_other_secret or intent.may_be_other_object(identity, found)
    if (
        (found.is_unconfirmed or found.state not in DONE | WITHOUT_EFFECT)
        and not is_other_account
        and check.is_possible(call)
    ):
        left = call.deadline - call.runtime.clock.monotonic()
        found = (await check.for_its_owner(call, found, left)).record
    if _came_to_nothing(found, call.claim.ledger_time()):
        return
    if found.state not in DONE or (found.is_unconfirmed and not is_old):
        raise Stopped(Outcome(Answer.IN_DOUBT, found, Why.ANOTHERS_CALL))
    if not is_likeness and (is_old or has_other_secret or intent.is_confirmed(call)):
        return
    is_own = call.run is not None and found.conversation == identity.draft.conversation
    why = Repeat.LONG_AGO if found.caller_told and not is_likeness else Repeat.GENERATED
    raise Stopped(intent.repeated(found, why if is_own else Repeat.OTHER_CONVERSATION))


async def _heed_unconfirmed(call: "ToolCall", found: Record, now: float) -> None:
    """Its own run knows what came between. To any other it is a doubt, while it is fresh."""
    draft = call.claim.identity.draft
    is_own = call.run and (found.conversation, found.run) == (draft.conversation, draft.run)
    if now > found.began_at + FRESH:  # Old ones must not crowd a new doubt off the page.
        await call.claim.tell(replace(found, lost_a_reply=False))
    elif not is_own:
        await _heed(call, found, now, is_likeness=False)


async def _once_it_is_left(
    call: "ToolCall", found: Record, waits_for_its_end: bool = False
) -> Record | None:
    """The record once nobody is at work on it, or `None` if its first caller proves to be alive."""
    claim, now, pause = call.claim, call.runtime.clock.monotonic, 0.005
    assert claim.ledger is not None
    while True:
        reply = await claim.read(found.id)
        if (latest := reply.record) is None or not latest.is_live(reply.now):
            return latest
        is_alive = latest.version > found.version or claim.ledger.heartbeat.keeps(latest.owner)
        if is_alive and not (latest.was_left or waits_for_its_end):
            return None
        if now() >= call.deadline:
            raise Stopped(Outcome(Answer.IN_DOUBT, latest, Why.ANOTHERS_CALL))
        await call.runtime.sleep(max(0.0, min(pause, call.deadline - now())))
        pause = min(2 * pause, 0.25)
