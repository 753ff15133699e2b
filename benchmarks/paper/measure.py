"""Which cells there are, and playing them all."""

import logging
import multiprocessing
from dataclasses import replace

from benchmarks.paper.agent import Episode, play
from benchmarks.paper.arms import ARMS, TRUEACT, WRAPPER, Arm
from benchmarks.paper.service import ACTIVATE, INVOICE, LEVELS, World

Cell = tuple[World, Arm]
Results = dict[Cell, list[Episode]]

TASKS = (ACTIVATE, INVOICE)
SETTLES = (0.0, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, None)
_BOUNDED = World(INVOICE, LEVELS["high"])
_LONG_TAILED = replace(_BOUNDED, has_long_tail=True)
SWEEPS = {
    "Trueact, bounded lag": [(_BOUNDED, replace(TRUEACT, wait=each)) for each in SETTLES],
    "Trueact, long tail": [(_LONG_TAILED, replace(TRUEACT, wait=each)) for each in SETTLES],
    "Check, then retry, long tail": [
        (_LONG_TAILED, replace(WRAPPER, wait=each)) for each in SETTLES if each is not None
    ],
}


def measure(episodes: int) -> Results:
    grid = [
        (World(task, rates, honours_keys), arm)
        for honours_keys in (False, True)
        for task in TASKS
        for rates in LEVELS.values()
        for arm in ARMS
    ]
    cells = list(dict.fromkeys(grid + [cell for sweep in SWEEPS.values() for cell in sweep]))
    # A short `settle` rightly warns on thousands of calls.
    with multiprocessing.get_context("spawn").Pool(
        None, logging.disable, [logging.WARNING]
    ) as pool:
        played = pool.starmap(_play_cell, [(*cell, episodes) for cell in cells], chunksize=1)
    return dict(zip(cells, played, strict=True))


def _play_cell(world: World, arm: Arm, episodes: int) -> list[Episode]:
    return [play(world, arm, seed) for seed in range(episodes)]
