"""A ledger that lasts as long as the process, for tests."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from trueact._core.forking import hold_across_fork
from trueact._ledger.interface import Ledger, Renewed, Reply, listed, load, unstored_progress
from trueact._ledger.record import Record, Stored
from trueact._ledger.survey import Risk, Survey
from trueact._runtime import clock


class _Row(NamedTuple):
    id: str
    version: int
    updated_at: float
    state: str
    intent: str
    progress: str
    namespace: str
    expires_at: float | None
    listed_under: set[str]
    skipped: float

    def load(self) -> Stored:
        entry = load(*self[:6])
        if isinstance(entry, Record) and entry.owner is not None:
            # No heartbeat can run in the time that a test skips, so leases ignore it.
            entry.updated_at += clock.current.skipped - self.skipped
        return entry


class MemoryLedger(Ledger):
    blocking = False

    def __init__(self, now: Callable[[], float] = lambda: clock.current.now()) -> None:
        super().__init__()
        self._now = now
        self._lock = threading.RLock()
        self._rows: dict[str, _Row] = {}
        # Ids by hold and by conversation, oldest write first.
        self._index: dict[str, dict[str, None]] = {}
        hold_across_fork(self, self._lock)

    def survey(self) -> Survey:
        problem = "It ends with the process, so after a restart every earlier call is sent again."
        return Survey([Risk(True, problem, "Remove memory:// from TRUEACT_LEDGER or configure().")])

    def read(self, entry_id: str) -> Reply:
        with self._lock:
            row = self._rows.get(entry_id)
            return Reply(self._now(), 0, row.load() if row else None)

    def write(
        self, entry: Stored, durable: bool, unless_held: Sequence[str] = (), whole: bool = True
    ) -> Reply:
        with self._lock:
            skipped, now, old = clock.current.skipped, self._now(), self._rows.get(entry.id)
            if (old.version if old else 0) != entry.version:
                return Reply(now, 0, old.load() if old else None)
            for hold in unless_held:
                for holder in self._index.get(f"hold {hold}", ()):
                    if holder != entry.id:
                        return Reply(now, 0, self._rows[holder].load(), hold)
            version = max(entry.version + 1, int(now * 1e6))
            holds, conversation, lifetime = entry.listing()
            names = {f"hold {hold}" for hold in holds}
            names |= {f"conversation {conversation}"} if conversation else set()
            intent = old.intent if old and not whole else entry.intent()
            expires_at = None if lifetime is None else now + lifetime
            columns = entry.id, version, now, entry.state, intent, entry.progress()
            self._put(_Row(*columns, entry.namespace, expires_at, names, skipped))
            return Reply(now, version)

    def renew(self, records: Sequence[Record]) -> Renewed:
        with self._lock:
            skipped, now = clock.current.skipped, self._now()
            answers: list[int | Stored | None] = []
            for record in records:
                row = self._rows.get(record.id)
                if row is None or row.version != record.version:
                    answers.append(row.load() if row else None)
                    continue
                version = max(row.version + 1, int(now * 1e6))
                progress = unstored_progress(record) or row.progress
                self._put(
                    row._replace(
                        version=version, updated_at=now, progress=progress, skipped=skipped
                    )
                )
                answers.append(version)
            return now, answers

    def recent(self, conversation_hash: str, limit: int) -> Reply:
        return self._listed(f"conversation {conversation_hash}", limit)

    def holders(self, hold: str, limit: int) -> Reply:
        return self._listed(f"hold {hold}", limit)

    def entries(
        self, namespace: str, states: Collection[str], containing: str = ""
    ) -> Iterator[Stored]:
        with self._lock:
            rows = [row for row in self._rows.values() if containing in row.intent]
        return (row.load() for row in rows if row.namespace == namespace and row.state in states)

    def ids_from(
        self, prefix: str, namespace: str, states: Collection[str], limit: int
    ) -> list[str]:
        with self._lock:
            rows = [row for name, row in self._rows.items() if name.startswith(prefix)]
        ids = [row.id for row in rows if row.namespace == namespace and row.state in states]
        return ids[:limit]

    def expired(self, limit: int, skip: int = 0) -> list[str]:
        with self._lock:
            now, ends = self._now(), [(row.expires_at, row.id) for row in self._rows.values()]
        due = sorted((at, name) for at, name in ends if at is not None and at <= now)
        return [name for _, name in due[skip : skip + limit]]

    def delete(self, entry: Stored) -> bool:
        with self._lock:
            row = self._rows.get(entry.id)
            if row is None or row.version != entry.version:
                return False
            self._remove(entry.id)
            return True

    def disconnect(self) -> None:
        """There is nothing to let go of."""

    def _listed(self, name: str, limit: int) -> Reply:
        with self._lock:
            ids = islice(reversed(self._index.get(name, {})), limit)
            return listed(self._now(), (self._rows[each].load() for each in ids))

    def _put(self, row: _Row) -> None:
        self._remove(row.id)
        self._rows[row.id] = row
        for name in row.listed_under:
            self._index.setdefault(name, {})[row.id] = None

    def _remove(self, entry_id: str) -> None:
        if row := self._rows.pop(entry_id, None):
            for name in row.listed_under:
                del self._index[name][entry_id]
                if not self._index[name]:
                    del self._index[name]
