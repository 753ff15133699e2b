"""What goes wrong with each request."""

import random
from enum import StrEnum

RATE = 0.5
LAG = 1.5  # From a request's arrival until a late commit lands, or a stale read catches up.


class Fault(StrEnum):
    LOST_REPLY = "lost reply"
    LOST_REQUEST = "lost request"
    LATE_COMMIT = "late commit"
    STALE_READ = "stale read"
    NO_EFFECT = "OK with no effect"
    HALF = "half an effect"


UNANSWERED = (Fault.LOST_REPLY, Fault.LOST_REQUEST, Fault.LATE_COMMIT)


def fault_for(seed: int, path: str, nth: int, divisible: bool) -> Fault | None:
    """The fate of the `nth` write to `path`, which neither timing nor other requests can shift."""
    dice = random.Random(f"{seed} {path} {nth}")
    possible = [fault for fault in Fault if divisible or fault is not Fault.HALF]
    return possible[int(dice.random() * len(possible))] if dice.random() < RATE else None
