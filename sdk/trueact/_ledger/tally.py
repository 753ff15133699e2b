"""What live rules know of a conversation. The order of the fields is stored format."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trueact._ledger.record import Layout, Stored

TALLIED = "tallied"
Stage = Literal["running", "in_doubt", "ended"]  # A killed worker's stays "running".


class Admitted(NamedTuple):
    """A request that was let through, and that may have had an effect."""

    token: str
    first: str  # The token of the request that it repeats, or else its own.
    tool: str
    subject: str  # A salted digest of its arguments.
    run: str  # A digest of the run's id.
    asker: str  # An `Asker.name`, or "".
    stage: Stage = "running"


@dataclass(slots=True)
class Tally(Stored):
    """The calls of one conversation that agree on some arguments. It holds none of their values."""

    state: str = TALLIED
    retention: float = 0.0
    latest: list[Admitted] = field(default_factory=list)
    earlier: dict[str, int] = field(default_factory=dict)  # How many calls came before, by tool.
    met: dict[str, bool] = field(default_factory=dict)  # By a digest of what a rule asks for.
    previous: str | None = None  # The last call's tool, if a forbidden edge starts there.
    pause: str = ""  # The id that its last run's `PausedRun` would have. That keeps it.

    def listing(self) -> tuple[tuple[()], None, float]:
        return (), None, self.retention


Tally.layout = Layout(Tally, progress_from="retention")
