"""A call as the ledger stores it. The order of the fields and the enums' values are stored format.

An entry is stored as two JSON arrays. The *intent* says what was asked for, and is written with
the claim. The *progress* says what became of it, and is all that a completion writes.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from enum import StrEnum
from operator import attrgetter
from types import GenericAlias
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from trueact._core.errors import LedgerError
from trueact._core.limits import MAX_HISTORY

FORMAT = 2
BEATS_PER_LEASE = 4
VERIFIER = "/verify"  # Ends the owner token of a claim that will only check.


class State(StrEnum):
    RUNNING = "running"
    IN_DOUBT = "in_doubt"
    PARTIAL = "partial"
    CONFLICT = "conflict"
    UNVERIFIED = "unverified"
    SUSPENDED = "suspended"
    APPLIED = "applied"
    ABSENT = "absent"
    FAILED = "failed"
    OWED = "owed"  # Absent, and its caller has not heard so. It is listed until a person acts.
    UNDOING = "undoing"  # It was applied, and its undo has begun and is not known to have worked.
    UNDONE = "undone"
    DISMISSED = "dismissed"  # Never settled, and no longer listed. A repeat meets it as a doubt.
    ADOPTED = "adopted"  # Only a pointer: `alias` names the call that this one continued.


UNRESOLVED = frozenset(
    {
        State.RUNNING,
        State.IN_DOUBT,
        State.PARTIAL,
        State.CONFLICT,
        State.UNVERIFIED,
        State.OWED,
        State.UNDOING,
    }
)
FINISHED = frozenset({State.APPLIED, State.ABSENT, State.FAILED, State.UNDONE, State.ADOPTED})
DONE = frozenset({State.APPLIED, State.UNVERIFIED})  # A caller may be told that it worked.
UNDO = frozenset({State.UNDOING, State.UNDONE})
ABSENT = frozenset({State.ABSENT, State.OWED})
WITHOUT_EFFECT = frozenset({*ABSENT, State.FAILED, State.SUSPENDED, State.UNDONE})
_DOUBTS = (State.RUNNING, State.IN_DOUBT)

_TROUBLED = UNRESOLVED - {State.RUNNING, State.UNDOING}


class Ending(StrEnum):
    """How an attempt ended."""

    RETURNED = "returned"
    AMBIGUOUS = "ambiguous"
    ERROR = "error"
    SLIP = "slip"
    NO_EFFECT = "no_effect"
    PAUSED = "paused"
    CUT_OFF = "cut_off"


class Event(NamedTuple):
    at: float
    kind: str
    detail: str


def _as_tuple(names: list[str]) -> Callable[[object], tuple[Any, ...]]:
    get = attrgetter(*names)
    return get if len(names) > 1 else lambda entry: (get(entry),)


class Layout:
    """Where one kind of entry keeps each field: in a column, its intent or its progress."""

    def __init__(self, kind: Any, progress_from: str) -> None:
        self._types = tuple(each.type for each in fields(kind))
        names = [each.name for each in fields(kind)]
        self._intent = slice(names.index("namespace"), names.index(progress_from))
        self._progress = slice(names.index(progress_from), None)
        self.values = attrgetter(*names)
        self.intent = _as_tuple(names[self._intent])
        self.progress = _as_tuple(names[self._progress])

    def read(self, intent: str | bytes, progress: str | bytes) -> tuple[Any, ...]:
        first, second = self._validators
        try:
            return (*first.validate_json(intent), *second.validate_json(progress))
        except ValidationError:
            raise LedgerError("A record in the ledger is damaged and cannot be read.") from None

    @functools.cached_property
    def write_progress(self) -> Callable[[object], bytes]:
        # With the types known, events take a third of the time. Reading an enum's value would run
        # Python code, where pydantic turns Ctrl-C into an error of its own.
        types = (str | None if t == Ending | None else t for t in self._types[self._progress])
        shape: Any = GenericAlias(tuple, tuple(types))
        return TypeAdapter(shape).serializer.to_json

    @functools.cached_property
    def _validators(self) -> list[Any]:
        shapes: Any = (
            GenericAlias(tuple, self._types[part]) for part in (self._intent, self._progress)
        )
        return [TypeAdapter(shape).validator for shape in shapes]


@dataclass(slots=True)
class Stored:
    """What a store keeps: a call, a pause or a review. Times are on the ledger's clock."""

    layout: ClassVar[Layout]

    id: str
    version: int = 0  # Stamped by the ledger; 0 until first stored.
    updated_at: float = 0.0  # Stamped by the ledger.
    state: str = ""
    namespace: str = ""

    def intent(self) -> str:
        return to_json(self.layout.intent(self)).decode()

    def progress(self) -> str:
        return self.layout.write_progress(self.layout.progress(self)).decode()

    def listing(self) -> tuple[tuple[str, ...], str | None, float | None]:
        """How others find it: its holds, its conversation's hash, and the seconds until it expires.

        A *hold* is a name. While an entry has it, a write that is made `unless_held` is refused.
        """
        raise NotImplementedError

    def copy(self) -> Self:
        return type(self)(*self.layout.values(self))


@dataclass(slots=True)
class Record(Stored):
    """One call. Arguments and results are encoded JSON."""

    state: State = State.RUNNING

    # Intent: whose call it is, and what it is
    tool: str = ""
    tenant: str | None = None
    conversation: str | None = None
    run: str | None = None
    scope: str | None = None  # The sub-agent or branch.
    instance: str | None = None  # The live object or closure that made it.
    receiver: str | None = None  # That object's `trueact_id`.
    parent: str | None = None
    alias: str | None = None
    fingerprint: str = ""
    given_as: str | None = None  # The fingerprint with the defaults that the caller spelt out.
    follows: str | None = None  # The write that had last returned. Its own ending may get lost.
    follows_failure: bool = False  # A step that may be part of a rollback.
    arguments: dict[str, str] = field(default_factory=dict)
    withheld: tuple[str, ...] = ()  # The names of the arguments that are not stored.
    trace_id: str | None = None
    generation: int = 0  # Counts new intents under the same id.
    key: str = ""
    step_prefix: str = ""  # Hashed into inner calls' ids, so that a retry finds the same steps.
    before: str | None = None
    lease: float = 0.0
    # Held until a caller has been told the outcome, so that an identical call adopts this one.
    adoption_hold: str | None = None
    tenant_hold: str | None = None  # The same, for identical calls of other conversations.
    likeness_hold: str | None = None  # Stops a call that differs only in a generated id or time.
    conversation_hash: str | None = None  # Finds its neighbours. A step's is its outer call's key.
    retention: float | None = None  # None: for good.
    permanent: bool = False  # Leave a tombstone when the retention is over.

    # Progress: who is working on it, and what is known about the effect
    owner: str | None = None
    writer: str | None = None  # The last owner, even after it has let go.
    attempts: int = 0
    repairs: int = 0
    first_sent_at: float | None = None
    ending: Ending | None = None  # None while an attempt may be under way.
    ended_at: float | None = None
    ended_by: tuple[str, float, float] | None = None  # The same, as a `Moment` of its worker's.
    doubt: bool = False  # Some attempt may have had an effect that nobody has seen.
    rejected: bool | None = None  # Every attempt was definitely turned down; None before any.
    partial: bool = False
    landed: bool = False  # A request of a failed attempt went through, so it is never resent.
    lost_a_reply: bool = False  # And it returned all the same, perhaps to say that it failed.
    held_before: bool = False  # The postcondition held before the first send.
    provisional: bool = False  # It returned `False` and was seen to do nothing.
    stepped: bool = False  # An inner call has had, or may have had, an effect.
    checked: bool = False  # A postcondition has seen the whole effect.
    attested: bool = False  # Applied on the word of a person or a webhook.
    caller_told: bool = False  # A caller has been given a definite outcome.
    is_expected: bool = False  # Its caller was cut off, or heard that it worked.
    pending: str | None = None  # Of an unverified call that the service is at work on: the detail.
    is_news: bool = False  # Its conversation has not heard how it ended.
    announced: str | None = None  # The last `status` that `on_change` had. `None`: it needs none.
    was_left: bool = False  # Its first caller has gone without one.
    is_beside: bool = False  # It began while another's identical call had the tenant's hold.
    is_late: bool = False  # A pointer, from a call that came long after the one that it names.
    # What chaos made up, "effect" or "result", and which experiment that was. No other believes it.
    faked: tuple[str, str] | None = None
    released: bool = False  # An operator has said that the next such call is a new one.
    # Held while in doubt, so that the same wish in other words is refused.
    rewording_holds: tuple[str, ...] = ()
    traits: dict[str, str] = field(default_factory=dict)  # Salted digests. See `traits.py`.
    passes: tuple[str, ...] = ()  # The entries into its run that lead through it. See `Order`.
    call_ids: tuple[str, ...] = ()  # The `Asker.name` of each that was answered by it.
    sagas: tuple[str, ...] = ()  # The one that sent it, and those that count on it. Each is a hold.
    result: str | None = None
    given_result: str | None = None  # Plain JSON from `calls.resolve`, typed when it is replayed.
    history: tuple[Event, ...] = ()
    # What its body did to a framework, in encoded parts. See `_decorator/footprints.py`.
    footprint: dict[str, str] = field(default_factory=dict)

    def holds(self) -> tuple[str, ...]:
        """Those that stop other calls."""
        holds = self.rewording_holds
        is_untold = self.state in DONE and not (self.caller_told or self.attested)
        is_a_doubt = self.state in _DOUBTS or (self.state is State.DISMISSED and self.doubt)
        if holds and (self.was_told_early or not (is_a_doubt or is_untold)):
            holds = ()
        may_have_effect = self.state not in WITHOUT_EFFECT and not self.released
        if self.likeness_hold is not None and may_have_effect:
            holds = (self.likeness_hold, *holds)
        if not self.caller_told:
            own, wide = self.adoption_hold, self.tenant_hold if may_have_effect else None
            if wide is not None and self.state is State.RUNNING and not self.was_left:
                # One hold is cheaper than two, and its own conversation looks for both.
                own, wide = (own, wide) if self.is_beside else (None, wide)
            holds = (*filter(None, (own, wide)), *holds)
        elif self.is_unconfirmed and self.tenant_hold is not None and may_have_effect:
            holds = (self.tenant_hold, *holds)
        return holds

    def listing(self) -> tuple[tuple[str, ...], str | None, float | None]:
        holds = self.holds()
        if self.sagas or self.is_news or self.announced is not None or self.state in _TROUBLED:
            holds = (*holds, *self._ways_to_find_it())
        expires = self.state in FINISHED and not (self.permanent and self.faked)  # No tombstone.
        return holds, self.conversation_hash, self.retention if expires else None

    def _ways_to_find_it(self) -> Iterator[str]:
        yield from filter(None, self.sagas)
        needs_one = self.announced is not None or self.state in _TROUBLED
        if needs_one and self.state is not State.RUNNING and self.announced != self.status:
            yield changes_hold(self.namespace)
        is_settled = self.state in FINISHED or self.state is State.OWED
        if self.is_news and is_settled and self.conversation is not None:
            yield news_hold(self.namespace, self.tenant, self.conversation)

    @property
    def status(self) -> str:
        is_pending = self.pending is not None and self.state is not State.DISMISSED
        return "pending" if is_pending else self.state.value

    @property
    def was_told_early(self) -> bool:
        """Whether its effect was seen, and its caller answered, before its attempt had ended."""
        return self.state is State.RUNNING and self.caller_told and self.checked

    @property
    def is_unconfirmed(self) -> bool:
        return self.lost_a_reply and self.state is State.UNVERIFIED and self.pending is None

    @property
    def began_at(self) -> float:
        return self.first_sent_at or self.updated_at

    @property
    def last_send(self) -> tuple[str, int, int]:
        """Changes before anything is sent, whoever sends it."""
        return self.key, self.attempts, self.repairs

    def is_live(self, now: float) -> bool:
        """A live owner soon renews, even after the clock has been set back."""
        return self.owner is not None and abs(now - self.updated_at) < self.lease

    def needs_attention(self, now: float) -> bool:
        """Whether it is unresolved with no caller at work on it."""
        is_attended = self.is_live(now) and not (self.owner or "").endswith(VERIFIER)
        return self.state in UNRESOLVED and not is_attended

    def yields_to(self, sent: "Record") -> bool:
        """Whether the maker of `sent`'s attempt still knows more than this stored record does."""
        is_settled = self.state in (*DONE, State.CONFLICT, State.ADOPTED, *UNDO)
        return self.last_send == sent.last_send and not is_settled

    def note(self, at: float, kind: str, detail: str) -> None:
        kept = self.history
        # Checking a call for days must not push its attempts out of its history.
        if kind == "check" and len(kept) > 1 and kept[-2][1:] == kept[-1][1:] == (kind, detail):
            kept = kept[:-1]
        self.history = (*kept, Event(at, kind, detail))[-MAX_HISTORY:]

    def merge(self, other: "Record") -> None:
        """Before this is written over `other`, keep what others have added there."""
        self.sagas = tuple(dict.fromkeys(self.sagas + other.sagas))
        self.merge_history(other.history)

    def merge_history(self, other: tuple[Event, ...]) -> None:
        events, self.history = dict.fromkeys(self.history + other), ()
        for event in sorted(events, key=lambda event: event.at):
            self.note(*event)

    def stamp(self, version: int, now: float) -> None:
        self.version, self.updated_at = version, now
        if self.state in _TROUBLED and self.announced is None:
            self.announced = ""  # So that its settling is announced too, however soon that comes.
        if self.attempts and self.first_sent_at is None:
            self.first_sent_at = now  # The claim is written just before the first send.


def _hold(*parts: str | None) -> str:
    return hashlib.sha256(to_json(parts)).hexdigest()[:32]


def changes_hold(namespace: str) -> str:
    return _hold("changes", namespace)


def news_hold(namespace: str, tenant: str | None, conversation: str) -> str:
    return _hold("news", namespace, tenant, conversation)


Record.layout = Layout(Record, progress_from="owner")
