"""Taking two measurements in turn, so that a busy machine slows both alike."""

import signal
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import trueact

Measurement = Callable[[], float]
_SOURCE = Path(trueact.__file__).parent


@dataclass
class Result:
    what: str
    peer: str
    unit: str
    ours: list[float]
    theirs: list[float]
    target: float | None
    at_least: bool = False
    is_count: bool = False  # The target is for our own figure, and not for the ratio.
    profile: dict[str, float] = field(default_factory=dict)

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def is_missed(self) -> bool:
        if self.target is None:
            return False
        reached = statistics.median(self.ours if self.is_count else self.ratios)
        return reached < self.target if self.at_least else reached > self.target


def interleave(ours: Measurement, theirs: Measurement, rounds: int) -> list[list[float]]:
    """The first round only warms up, and the two take turns to go first."""
    figures: list[list[float]] = [[], []]
    for turn in range(rounds + 1):
        for side in (turn % 2, 1 - turn % 2):
            figures[side].append((ours, theirs)[side]())
    return [each[1:] for each in figures]


def profile(work: Callable[[], object], seconds: float) -> dict[str, float]:
    """Shares of this thread's wall time, by the innermost of Trueact's files on its stack."""
    spent: Counter[str] = Counter()
    last = began = time.perf_counter()

    def sample(_: int, frame: FrameType | None) -> None:
        # Signals wait for a call into C to end, so each counts for the time since the last.
        nonlocal last
        now = time.perf_counter()
        elapsed, last = now - last, now
        spent[_place(frame)] += elapsed
        signal.setitimer(signal.ITIMER_REAL, 0.0003)

    previous = signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.0003)
    try:
        while time.perf_counter() < began + seconds:
            work()
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return {place: each / spent.total() for place, each in spent.items()}


def _place(frame: FrameType | None) -> str:
    if frame is not None and frame.f_code.co_filename.endswith("selectors.py"):
        return "the event loop, waiting for a worker thread"
    while frame is not None:
        if frame.f_code.co_filename.startswith(str(_SOURCE)):
            return f"`{Path(frame.f_code.co_filename).relative_to(_SOURCE)}`"
        frame = frame.f_back
    return "outside Trueact"
