"""Bugs about intent, planted one at a time. `test_promises.py` runs these episodes without one."""

import pytest

from tests.simulation.__main__ import simulate
from tests.simulation.conversations import Crowd, Rewording
from tests.simulation.programs import Credits, Switches
from tests.simulation.world import Broken
from trueact._engine import call, holds, identity, intent


async def replay_quietly(real, *facts):
    return intent.Wish.SAME


def take_as_confirmed(real, call):
    return True


def leave_out_the_tenant(real, namespace, tenant, *rest):
    return real(namespace, None, *rest)


def hold_rewordings_per_run(real, call):
    found, order = real(call), call.run._order
    hold = found.rewording_hold + call.run.id
    found.stopped_by = tuple(hold if h == found.rewording_hold else h for h in found.stopped_by)
    found.rewording_hold = hold
    order.earlier = [each for each in order.earlier or () if each.run == call.run.id]
    return found


def drop_the_tenants_hold(real, *facts):
    found = real(*facts)
    found.stopped_by = tuple(each for each in found.stopped_by if each != found.draft.tenant_hold)
    found.draft.tenant_hold = None
    return found


def adopt_any_conversations(real, call, found, *rest):
    draft = call.claim.identity.draft
    return found.conversation != draft.conversation or real(call, found, *rest)


async def never_move_on(real, *facts):
    return False


# A function of the engine, what takes its place, the episodes, and how they must object.
PLANTED = {
    "a repeat is always replayed quietly": (
        *(intent, "of_repeat", replay_quietly),
        *(Switches, "skipped effect"),
    ),
    "a repeat needs no confirmation": (
        *(intent, "is_confirmed", take_as_confirmed),
        *(Switches, "nothing showed that it was meant"),
    ),
    "re-entry is not matched in order": (
        *(intent, "moves_on", never_move_on),
        *(Switches, "only a replay|duplicate|another wish's result|nothing showed"),
    ),
    "a framework's replay is a new call": (
        *(intent, "is_frameworks_replay", lambda *_: False),
        *(Credits, "blind resend|duplicate"),
    ),
    "calls that are each meant are merged": (
        *(intent, "moves_on", never_move_on),
        *(Credits, "another wish's result|skipped effect|Repeated"),
    ),
    "the tenant is left out": (
        *(identity, "_setting", leave_out_the_tenant),
        *(Crowd, "tenant|skipped effect"),
    ),
    "a doubt is held only in its conversation": (
        *(call, "identify", drop_the_tenants_hold),
        *(Crowd, "sent by another conversation"),
    ),
    "another conversation adopts a doubt": (
        *(holds, "_may_adopt", adopt_any_conversations),
        *(Crowd, "another wish's result|skipped effect"),
    ),
    "the rewording hold is per run": (
        *(call, "identify", hold_rewordings_per_run),
        *(Rewording, "a reworded call was sent"),
    ),
    "a crash leaves no hold on rewordings": (
        *(holds, "unfinished_neighbours", lambda *_: []),
        *(Rewording, "a reworded call was sent"),
    ),
    "a doubt blocks every subject": (
        *(intent, "is_about_another_subject", lambda *_: False),
        *(Rewording, "subject"),
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught_with_its_seed(bug, monkeypatch):
    owner, name, wrong, kind, objection = PLANTED[bug]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: wrong(real, *arguments))
    with pytest.raises(Broken, match=rf"seed \d+: Broken.*({objection})"):
        simulate(5_000, only=kind)
