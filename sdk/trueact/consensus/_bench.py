"""Which of a panel's agents are asked, and in what order."""

import statistics
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from trueact._breaker import Breaker

_UNSTATED = 0.75  # So that, as with a confident agent, one failure in a window is forgiven.


@dataclass(frozen=True, eq=False)
class Provider:
    """One way to get an agent's vote. Most agents have just one."""

    agent: str
    name: str
    function: Callable[[Any], Any]
    breaker: Breaker
    marks: deque[bool] = field(default_factory=lambda: deque(maxlen=5))

    def voted(self, confidence: float | None) -> None:
        score = _UNSTATED if confidence is None else confidence
        if marks := self.marks.copy():  # Anyone can claim 1.0, so feedback outweighs a claim.
            score = (score + 2 * statistics.fmean(marks)) / 3
        self.breaker.record(score)

    def marked(self, is_right: bool) -> None:
        self.marks.append(is_right)
        self.breaker.record(is_right)


class Bench:
    """The providers that have not been asked one question yet, best first."""

    def __init__(self, providers: Sequence[Provider], size: int, quorum: int) -> None:
        self._waiting = sorted(providers, key=lambda each: -each.breaker.standing())
        self._size, self._quorum = size, quorum

    def fill(self, seated: Collection[Provider]) -> list[Provider]:
        """Whom to ask now, besides those who have voted or still may."""
        taken, chosen = {each.agent for each in seated}, []
        # Breakers alone never cost the quorum: a run of hard questions would shut out everybody.
        for wanted, heeds_breakers in ((self._size, True), (self._quorum, False)):
            for each in self._waiting[:]:
                is_wanted = len(taken) < wanted and each.agent not in taken
                if is_wanted and (not heeds_breakers or each.breaker.allows()):
                    taken.add(each.agent)
                    chosen.append(each)
                    self._waiting.remove(each)
        return chosen

    def can_replace(self, provider: Provider, seated: Collection[Provider]) -> bool:
        others = {each.agent for each in seated} - {provider.agent}
        return any(each.agent not in others and not each.breaker.is_open for each in self._waiting)
