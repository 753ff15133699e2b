from dataclasses import replace

import pytest

from tests.simulation.__main__ import KINDS, simulate
from tests.simulation.episode import Episode
from tests.simulation.stage import FAULTS
from tests.simulation.worker import here
from tests.simulation.world import Broken
from trueact._engine import call, check, decide
from trueact._engine.claim import Claim
from trueact._engine.decide import TABLE, Look, Situation
from trueact._engine.outcomes import Seen
from trueact._ledger.record import Ending, Record
from trueact._wire.attempt import Wire


def trust_a_lapsed_lease(real, record, *facts):
    return Situation.NO_EFFECT if record.ending is Ending.CUT_OFF else real(record, *facts)


def release_when_cut_off(real, claim, attempt, *kind):
    if attempt.ending is Ending.CUT_OFF and not attempt.label:
        attempt, claim.record.doubt = replace(attempt, ending=Ending.NO_EFFECT), False
    real(claim, attempt, *kind)


async def repair_at_once(real, call, *how):
    if (reading := await check.once(call)).seen is not Seen.PARTIAL:
        return await real(call, *how)
    call.claim.record.partial = True
    return replace(reading, is_final=True)


def ignore_other_runs(real, *facts):
    identity = real(*facts)
    return replace(identity, stopped_by=tuple(filter(None, [identity.rewording_hold])))


def skip_the_sync(real, claim, record, durable=False, *rest):
    return real(claim, record, False, *rest)


def skip_the_intent(real, claim, record, durable=False, holds=(), whole=True):
    return real(claim, record, durable, holds, not record.version)


# Each is a function of the engine, what takes its place, and how the simulator must object.
PLANTED = {
    "absence is final at once": (decide, "is_late_enough", lambda *_: True, "blind|exists"),
    "a read counts from its end": (
        *(decide, "is_late_enough"),
        lambda real, began, final_from: real(here.get().clock.monotonic(), final_from),
        "blind resend|exists",
    ),
    "a lapsed lease is a failure": (decide, "after_earlier", trust_a_lapsed_lease, "blind resend"),
    "a live claim is taken over": (Record, "is_live", lambda *_: False, "duplicate|blind|never"),
    "a stale owner overwrites": (Claim, "is_mine", lambda *_: True, "blind|duplicate|forgotten"),
    "the claim is not synced": (Claim, "_write", skip_the_sync, "forgotten doubt"),
    "only progress is written": (Claim, "_write", skip_the_intent, "lost a change"),
    "being cut off releases": (Claim, "note_ending", release_when_cut_off, "blind|forgotten"),
    "a half is repaired at once": (
        check,
        "through_settle",
        repair_at_once,
        "duplicate|false success",
    ),
    "a watched attempt is believed": (
        Wire,
        "_meaning",
        lambda real, wire, attempt, _: attempt,
        "false success|duplicate|blind|forgotten|new call",
    ),
    "a later run does not adopt": (call, "identify", ignore_other_runs, "a new call began"),
}


def test_no_promise_is_broken():
    counts = simulate(2_500)
    assert [fault for fault in FAULTS if not counts[fault]] == []
    assert all(counts[f"episodes: {kind.__name__}"] for kind in KINDS)
    assert all(counts[f"answer: {answer}"] for answer in ("InDoubt", "Refused", "Repeated"))
    assert counts["answer: result"] > counts["calls"] / 3


RARE = [1089, 11345, 11775, 28161, 46081, 53825, 54841, 85977, 86611]
RARE += [1003574, 1011543, 1020623, 1027171, 2011361, 2012415, 2117821]
RARE += [4038975, 4041774, 4086375, 4135686, 4142893, 5017999, 5131685]
RARE += [6034295]


@pytest.mark.parametrize("seed", RARE)
def test_a_rare_story_that_long_runs_have_found(seed):
    assert simulate(1, seed)["episodes"] == 1


def test_a_seed_replays_exactly():
    assert simulate(400, first_seed=7) == simulate(400, first_seed=7)


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught_with_its_seed(bug, monkeypatch):
    owner, name, wrong, objection = PLANTED[bug]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: wrong(real, *arguments))
    with pytest.raises(Broken, match=rf"seed \d+: Broken.*({objection})"):
        simulate(20_000, only=Episode)


def test_a_wrong_row_in_the_table_is_caught(monkeypatch):
    monkeypatch.setitem(
        TABLE, Situation.RETURNED, TABLE[Situation.RETURNED]._replace(look=Look.NEVER)
    )
    with pytest.raises(Broken, match="false success"):
        simulate(20_000, only=Episode)
