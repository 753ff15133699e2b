"""What a store must provide. The rules that use it are in `trueact._engine`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from trueact._core.errors import LedgerError
from trueact._ledger.damage import Damaged
from trueact._ledger.expiry import Sweeper
from trueact._ledger.heartbeat import Heartbeat
from trueact._ledger.note import NOTED, Note
from trueact._ledger.pauses_and_reviews import (
    ANSWERED,
    LAGGED,
    PAUSED,
    RUN_PAUSED,
    WAITING,
    Lag,
    Pause,
    PausedRun,
    Question,
)
from trueact._ledger.record import Record, State, Stored
from trueact._ledger.survey import Survey
from trueact._ledger.tally import TALLIED, Tally

_CALL_STATES = {state.value: state for state in State}
_OTHERS: dict[str, Any] = {
    LAGGED: Lag,
    NOTED: Note,
    PAUSED: Pause,
    RUN_PAUSED: PausedRun,
    TALLIED: Tally,
    WAITING: Question,
    ANSWERED: Question,
}


@dataclass(slots=True)
class Reply:
    """The ledger's answer to a read or a write."""

    now: float
    version: int = 0  # Of what was stored; 0 if nothing was.
    found: Stored | None = None  # What was read, or what stood in the way of the write.
    blocked_by: str | None = None  # The hold by which `found` stopped the write, if any.
    # No other call of its conversation was written after this. Saying so saves a `recent`.
    quiet_since: float = math.inf
    records: Sequence[Record] = ()  # From `recent` and `holders`.
    damaged: Sequence[Damaged] = ()  # From `recent`, which leaves them out of `records`.

    @property
    def stored(self) -> bool:
        return self.version != 0

    @property
    def record(self) -> Record | None:
        """What was found, if it is a call."""
        return self.found if isinstance(self.found, Record) else None


# The time, and for each record its new version, or else what is there: `None` if nothing readable.
Renewed = tuple[float, list[int | Stored | None]]


class Ledger(ABC):
    """Versioned entries under one clock. Every method is atomic and thread-safe.

    Failures are `LedgerError`s. A write that raised may still have been stored.
    """

    blocking = True  # Whether calls wait on I/O, and so must stay off an event loop.

    def __init__(self) -> None:
        self.heartbeat, self.sweeper = Heartbeat(self), Sweeper(self)

    def exists(self) -> bool:
        """Whether a server already holds a ledger. Asking creates none."""
        return True

    @abstractmethod
    def survey(self) -> Survey:
        """What could make this store forget a call. Asking creates and migrates nothing."""

    @abstractmethod
    def read(self, entry_id: str) -> Reply: ...

    @abstractmethod
    def write(
        self, entry: Stored, durable: bool, unless_held: Sequence[str] = (), whole: bool = True
    ) -> Reply:
        """Store `entry` under a new version, updated at the reply's `now`.

        Refuse, in this order, if the stored version differs (0 means none is stored), or if
        another entry has one of `unless_held` among its holds, the earliest listed winning.
        A durable write survives a power cut. Without `whole`, the stored intent stays as it is.
        `entry` itself is neither changed nor kept.

        The new version is the time in microseconds, or else the old one plus 1. Counting by ones
        would issue a number twice after a restart had lost the writes before it.
        """

    @abstractmethod
    def renew(self, records: Sequence[Record]) -> Renewed:
        """Give each record a new version and time, unless its stored version differs.

        Nothing else changes, but for its `unstored_progress`. It is one round trip, which
        does not queue behind other calls. It need not be durable.
        """

    def take_back(self, record: Record) -> Reply:
        """Write a lapsed claim whole. As with `renew`, other calls must not hold it up."""
        return self.write(record, durable=False)

    @abstractmethod
    def recent(self, conversation_hash: str, limit: int) -> Reply:
        """The conversation's calls, the last to be updated first."""

    @abstractmethod
    def holders(self, hold: str, limit: int) -> Reply:
        """The calls that have this hold, in any order."""

    @abstractmethod
    def entries(
        self, namespace: str, states: Collection[str], containing: str = ""
    ) -> Iterator[Stored]:
        """The namespace's entries in those states, in any order, without loading them all.

        One that cannot be read is a `Damaged`. With `containing`, the store itself leaves out those
        whose stored intent lacks that text, which is far quicker than loading them.
        """

    @abstractmethod
    def ids_from(
        self, prefix: str, namespace: str, states: Collection[str], limit: int
    ) -> list[str]:
        """Up to `limit` ids of those entries that begin with the hex digits `prefix`, by index."""

    @abstractmethod
    def expired(self, limit: int, skip: int = 0) -> list[str]:
        """Up to `limit` ids whose time is over, the earliest first, after the first `skip`."""

    @abstractmethod
    def delete(self, entry: Stored) -> bool:
        """Remove the entry, unless its version has moved on."""

    @abstractmethod
    def disconnect(self) -> None:
        """Let go of connections. A later call opens them again."""

    def close(self) -> None:
        """Disconnect, and leave no sweep that would connect again."""
        self.sweeper.stop()
        self.disconnect()

    def scan(self, namespace: str, states: Collection[State]) -> Iterator[Record]:
        return (each for each in self.entries(namespace, states) if isinstance(each, Record))


def unstored_progress(record: Record) -> str | None:
    """What a renewal must store. A first claim's time of sending is only its `updated_at`."""
    return record.progress() if record.first_sent_at == record.updated_at else None


def listed(now: float, entries: Iterable[Stored]) -> Reply:
    found = list(entries)
    records = [each for each in found if isinstance(each, Record)]
    return Reply(now, records=records, damaged=[each for each in found if type(each) is Damaged])


def load(
    id: str, version: int, updated_at: float, state: str, intent: str | bytes, progress: str | bytes
) -> Stored:
    """An entry that a call depends on, so damage is an error."""
    entry = load_listed(id, version, updated_at, state, intent, progress)
    if type(entry) is Damaged:
        entry.refuse()
    return entry


def load_listed(
    id: str, version: int, updated_at: float, state: str, intent: str | bytes, progress: str | bytes
) -> Stored:
    """An entry from a store's columns, or a `Damaged`. Its state says which kind it is."""
    try:
        if call_state := _CALL_STATES.get(state):
            parts = Record.layout.read(intent, progress)
            record = Record(id, version, updated_at, call_state, *parts)
            record.stamp(version, updated_at)
            return record
        if kind := _OTHERS.get(state):
            parts = kind.layout.read(intent, progress)
            return cast(Stored, kind(id, version, updated_at, state, *parts))
    except LedgerError:
        pass
    return Damaged(id, version, updated_at, state)
