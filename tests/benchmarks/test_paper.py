from dataclasses import replace

import pytest

from benchmarks.paper.agent import play
from benchmarks.paper.arms import BLIND, TRUEACT, VERIFY_ONLY, WRAPPER
from benchmarks.paper.service import ACTIVATE, INVOICE, LEVELS, Rates, World

HIGH = World(INVOICE, LEVELS["high"])
STALE = World(INVOICE, Rates(delay=1.0))


def harms(world, arm, episodes=20):
    played = [play(world, arm, seed) for seed in range(episodes)]
    found = {
        "duplicate": any(each.duplicate for each in played),
        "false success": any(each.false_success for each in played),
        "unfinished": not all(each.success for each in played),
        "in doubt": any(each.in_doubt for each in played),
    }
    return {name for name, happened in found.items() if happened}


@pytest.mark.parametrize(
    ("world", "arm", "expected"),
    [
        (World(ACTIVATE, Rates()), BLIND, set()),
        (HIGH, BLIND, {"duplicate", "false success", "unfinished"}),
        (replace(HIGH, honours_keys=True), BLIND, {"false success", "unfinished"}),
        (STALE, WRAPPER, {"duplicate"}),
        (STALE, VERIFY_ONLY, {"duplicate"}),
        (STALE, TRUEACT, set()),
        (HIGH, TRUEACT, set()),
        (HIGH, replace(TRUEACT, wait=0.0), {"duplicate"}),
        (HIGH, replace(TRUEACT, wait=None), {"unfinished", "in doubt"}),
    ],
)
def test_each_harm_is_counted_where_it_happens(world, arm, expected):
    assert harms(world, arm) == expected


def test_a_seed_always_ends_the_same_way():
    first, second = ([play(HIGH, TRUEACT, seed) for seed in range(8)] for _ in range(2))
    assert first == second
    assert len({each.seconds for each in first}) > 1
