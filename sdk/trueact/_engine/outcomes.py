"""What the parts of the engine tell each other, and what a run is told of a call."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Literal, NamedTuple

from trueact._ledger.record import Ending, Record, State

Label = Literal["success", "silent", "reported", "aborted"]
Effect = Literal["applied", "absent", "partial", "conflict", "unknown", "unverified", "pending"]
Fate = Literal[
    "absent",
    "partial",
    "conflict",
    "unknown",
    "error",
    "once",
    "twice",
    "changed",
    "unfinished",
    "applied",
    "undone",
]

EFFECTS: dict[State, Effect] = {
    State.APPLIED: "applied",
    State.UNVERIFIED: "unverified",
    State.ABSENT: "absent",
    State.OWED: "absent",
    State.UNDONE: "absent",
    State.FAILED: "absent",
    State.SUSPENDED: "absent",
    State.PARTIAL: "partial",
    State.CONFLICT: "conflict",
}


@dataclass(slots=True)
class Value:
    """A result in hand, and its encoding if it has one."""

    value: Any
    stored: str | None


class Sent(NamedTuple):
    """One of an attempt's writes, fit for display."""

    method: str
    host: str
    path: str
    ending: str

    def __str__(self) -> str:
        return f"{self.method} {self.host}{self.path}: {self.ending}"


class Finding(NamedTuple):
    """Something that observe mode saw, and enforcing would have stopped or held."""

    kind: str
    request: Sent | None = None
    key: str = ""  # A parameter that could be its business key.


@dataclass(slots=True)
class Attempt:
    """How one run of the tool's body, or of its repair, ended."""

    ending: Ending
    result: Value | None = None
    error: BaseException | None = None
    label: str = ""
    retryable: bool = False
    retry_after: float | None = None
    rejected: bool = False  # Turned down by the service, which may remember that under the key.
    is_pause: bool = False  # A framework's control flow: hand it on at once.
    overdue: Any = None  # Its future, if it is still running on its thread past `Retry.timeout`.
    stepped: bool = False
    open_steps: bool = False  # An inner call is still running, or ended unresolved.
    # From watching its requests
    writes: tuple[Sent, ...] = ()
    watched: Any = None  # In observe mode, the `Writes` behind those.
    landed: bool = False  # It must never be sent again.
    is_swallowed: bool = False  # The tool returned `result` as if nothing had gone wrong.
    is_unconfirmed: bool = False  # It returned, and the fate of some write is unknown.
    lost_a_reply: bool = False  # The same, and not just because that write is still under way.
    needs_check: bool = False  # It had no effect that was seen, which is not enough for a resend.
    is_provisional: bool = False  # It returned `False`, and was seen to do nothing.


class Seen(StrEnum):
    HOLDS = auto()
    ABSENT = auto()
    PARTIAL = auto()
    CONFLICT = auto()
    UNKNOWN = auto()
    NONE = auto()  # `None`, or an empty value: not a yes, but too easy a slip to resend on.


class Why(StrEnum):
    """What kept a call from being settled."""

    NO_POSTCONDITION = auto()
    NO_SETTLE = auto()
    UNREADABLE = auto()
    NO_VERDICT = auto()
    HELD_BEFORE = auto()
    OLDER_EFFECT = auto()
    DEADLINE = auto()
    STILL_RUNNING = auto()
    EXHAUSTED = auto()
    ANOTHERS_CALL = auto()
    MAYBE_UNDONE = auto()
    BEING_UNDONE = auto()


class Repeat(StrEnum):
    """Why a call that was done earlier is not simply replayed."""

    CAME_BETWEEN = auto()
    OTHER_SCOPE = auto()
    OTHER_TOPIC = auto()
    OTHER_SECRET = auto()
    GENERATED = auto()
    LONG_AGO = auto()
    GONE = auto()
    USED_AND_GONE = auto()
    OTHER_CONVERSATION = auto()
    OTHER_THREAD = auto()
    BEFORE_ITS_STEP = auto()


@dataclass(slots=True)
class Reading:
    """What the postcondition said."""

    seen: Seen
    detail: str = ""
    result: Value | None = None
    is_final: bool = False  # Absent or partial, and it can no longer change.
    why: Why | None = None  # Why no reading will be final.
    pending: str | None = None  # It holds only in that it was accepted, and this is the detail.


class Answer(StrEnum):
    """What the caller gets."""

    RESULT = auto()
    AS_ATTEMPTED = auto()  # Whatever the last attempt raised or returned, unchanged.
    IN_DOUBT = auto()
    NOT_APPLIED = auto()
    PARTLY_APPLIED = auto()
    CONFLICTED = auto()
    REPEATED = auto()
    # With these, the call was turned away.
    KEY_CONFLICT = auto()
    MAYBE_REWORDED = auto()
    TOOL_PAUSED = auto()
    SAGA_OVER = auto()
    OTHER_OBJECT = auto()
    OTHER_USER = auto()
    LEDGER_DOWN = auto()


@dataclass(slots=True)
class Outcome:
    answer: Answer
    record: Record  # The one that answered, which may be an earlier caller's.
    why: Why | None = None
    detail: str = ""
    result: Value | None = None  # Otherwise the record's, if it has one.
    attempt: Attempt | None = None
    replayed: bool = False
    repeat: Repeat | None = None


@dataclass(slots=True)
class Delivery:
    """What to return or raise. The wrapper does that, outside any coroutine of ours."""

    value: Any = None
    error: BaseException | None = None

    @staticmethod
    def of(attempt: Attempt) -> "Delivery":
        return Delivery(attempt.result.value if attempt.result else None, attempt.error)

    def hand_over(self) -> Any:
        if self.error is None:
            return self.value
        context = self.error.__context__
        try:
            raise self.error
        finally:
            # `raise` would swap the error's own history for whatever the caller is handling.
            self.error.__context__ = context or self.error.__context__


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """One entry of `run.calls`. `outcome` is `None` for a call that a framework paused."""

    tool: str
    outcome: Label | None
    effect: Effect
    attempts: int = 0
    replayed: bool = False
    key: str | None = None
    reference: str | None = None
    error: str | None = None
    first_outcome: Label | None = None
    faults: tuple[str, ...] = ()
    _subject: str = field(default="", repr=False)
    _is_step: bool = field(default=False, repr=False)
    _title: str | None = field(default=None, repr=False)
    _fate: Fate | None = field(default=None, repr=False)  # For the user, where `effect` misleads.
    _in_the_way: str | None = field(default=None, repr=False)  # The call that turned it away.
    _pending: str = field(default="", repr=False)  # For a model, beside the result.
    _is_correctable: bool = field(default=False, repr=False)  # A lookup that got a clear "no".
    _about: dict[str, set[str]] = field(default_factory=dict, repr=False, hash=False)  # Its ids.
    _reply: str = field(default="", repr=False)  # The model's reply that asked for it.
    _warning: str = field(default="", repr=False)  # For a model, in place of a misleading result.
    _findings: tuple[Finding, ...] = field(default=(), repr=False)
    _is_observed: bool = field(default=False, repr=False)
    _where: str = field(default="", repr=False)  # The `def` of an observed tool.

    @property
    def _is_once(self) -> bool:
        """It was asked for again, and done once."""
        return self._fate == "once"
