"""The default ledger: one SQLite file, shared by the processes of one machine.

The file is in WAL mode, where a claim costs one sync of the disk and a completion none. SQLite
before 3.51.3 can corrupt a WAL database when one connection checkpoints while another commits.
A checkpoint happens inside a commit, and every commit runs here under one cross-process lock, the
"turnstile"; or when the last connection closes, with nobody left to commit. So the two never
overlap on any version.

Threads share one connection. The one whose turn it is also commits the writes of all who are
waiting, so that they share a sync.
"""

import contextlib
import os
import queue
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from trueact._errors import LedgerError
from trueact._forking import hold_across_fork, in_child
from trueact._record import FORMAT, Record, Reply, State, next_version
from trueact._telemetry.logs import log
from trueact.ledger._interface import Ledger

_T = TypeVar("_T")

_APPLICATION_ID = 0x54525545  # "TRUE"
_LOCK_TIMEOUT = 5.0
_NAP = 0.5
_PAGE = 500
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE calls (
    id TEXT NOT NULL UNIQUE,
    version INTEGER NOT NULL,
    updated_at REAL NOT NULL,
    expires_at REAL,
    state TEXT NOT NULL,
    lane TEXT,
    data TEXT NOT NULL
);
CREATE INDEX calls_by_state ON calls (state);
CREATE INDEX calls_by_lane ON calls (lane, updated_at) WHERE lane IS NOT NULL;
CREATE INDEX calls_by_expiry ON calls (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE holds (name TEXT, id TEXT, PRIMARY KEY (name, id)) WITHOUT ROWID;
CREATE INDEX holds_by_id ON holds (id);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_SELECT = "SELECT data, version, updated_at FROM calls"
_INSERT = (
    "INSERT INTO calls (version, updated_at, expires_at, state, lane, data, id)"
    " VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING"
)
_UPDATE = (
    "UPDATE calls SET version = ?, updated_at = ?, expires_at = ?, state = ?, lane = ?, data = ?"
    " WHERE id = ? AND version = ?"
)

_jitter = random.SystemRandom()  # Forked workers must not all wake in step.


class _Write:
    """A write that any thread may carry out. It copies the record, whose owner may be cut off."""

    def __init__(self, record: Record, durable: bool, unless_held: Sequence[str]) -> None:
        self.id, self.version, self.holds = record.id, record.version, record.holds
        self.retention = record.expiry(0.0)
        self.columns = record.state.value, record.lane, record.dumps()
        self.durable, self.unless_held = durable, unless_held
        self.wake_up: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.is_taken = False  # After this, no thread but its own will start on it.
        self.may_be_stored = False
        self.reply: Reply | None = None  # Set only once it is committed.

    def apply(self, database: sqlite3.Connection) -> Reply:
        now, holders = time.time(), self._holders(database)
        if not holders and (version := self._store(database, now)):
            return Reply(now, stored=True, version=version)
        found = _first(database, "WHERE id = ?", self.id)
        if (found.version if found else 0) != self.version:
            return Reply(now, found)
        hold, *row = min(holders, key=lambda holder: self.unless_held.index(holder[0]))
        return Reply(now, Record.loads(*row), blocked_by=hold)

    def answer(self, reply: Reply) -> None:
        self.reply = reply
        _waiting.pop(self, None)
        self.wake_up.put(None)

    def _holders(self, database: sqlite3.Connection) -> list[Any]:
        if not self.unless_held:
            return []
        query = (
            "SELECT name, data, version, updated_at FROM holds CROSS JOIN calls USING (id)"
            f" WHERE holds.id != ? AND name IN ({','.join('?' * len(self.unless_held))})"
        )
        return database.execute(query, (self.id, *self.unless_held)).fetchall()

    def _store(self, database: sqlite3.Connection, now: float) -> int | None:
        version = next_version(self.version, now)
        expiry = None if self.retention is None else now + self.retention
        row = (version, now, expiry, *self.columns, self.id)
        if self.version:
            if not database.execute(_UPDATE, (*row, self.version)).rowcount:
                return None
            database.execute("DELETE FROM holds WHERE id = ?", (self.id,))
        elif not database.execute(_INSERT, row).rowcount:
            return None
        for hold in self.holds:
            database.execute("INSERT OR IGNORE INTO holds VALUES (?, ?)", (hold, self.id))
        return version


_waiting: dict[_Write, "SQLiteLedger"] = {}
in_child(_waiting.clear)  # Those are the parent's to make.


class SQLiteLedger(Ledger):
    def __init__(self, path: Path) -> None:
        # Links are followed, so that every name for the file leads to the same turnstile.
        self._path = Path(os.path.realpath(path))
        self._name = str(self._path)
        self._turnstile_path = f"{self._path}-lock"
        self._opened_files: object = None
        self._last_turn = 0.0
        self._lock = threading.RLock()
        self._database: sqlite3.Connection | None = None
        self._turnstile: sqlite3.Connection | None = None
        # A child must not inherit an open connection: SQLite would believe that it held the
        # parent's file locks, even on connections that it opens later.
        hold_across_fork(self, self._lock)

    def read(self, call_id: str) -> Reply:
        return self._use(_read, "WHERE id = ?", call_id)

    def write(self, record: Record, *, durable: bool, unless_held: Sequence[str] = ()) -> Reply:
        asked = time.monotonic()
        # A repeat needs no turn. While others are committing, though, joining them costs less.
        may_be_repeat = not record.version and self._first_waiting() is None
        if may_be_repeat and (seen := self.read(record.id)).record:
            return seen
        write = _Write(record, durable, unless_held)
        try:
            _waiting[write] = self
            if self._first_waiting() is not write:
                # Only the lock decides who commits, so a lost wake-up costs no more than this wait.
                with contextlib.suppress(queue.Empty):
                    write.wake_up.get(timeout=_NAP)
            return write.reply or self._use(self._lead, write, asked, asked=asked)
        finally:
            if _waiting.pop(write, None) and (successor := self._first_waiting()):
                successor.wake_up.put(None)

    def latest(self, lane: str, other_than: str) -> Reply:
        where = "WHERE lane = ? AND id != ? ORDER BY updated_at DESC"
        return self._use(_read, where, lane, other_than)

    def scan(self, namespace: str, states: Collection[State]) -> Iterator[Record]:
        query = (
            "SELECT data, version, updated_at, rowid FROM calls"
            f" WHERE state = ? AND rowid > ? ORDER BY rowid LIMIT {_PAGE}"
        )
        for state in states:
            after = 0
            while True:
                rows = self._use(_rows, query, state.value, after)
                records = (Record.loads(*row[:3]) for row in rows)
                yield from (record for record in records if record.namespace == namespace)
                if len(rows) < _PAGE:
                    break
                after = rows[-1][3]

    def expired(self, limit: int) -> list[Record]:
        rows = self._use(_rows, f"{_SELECT} WHERE expires_at <= ? LIMIT ?", time.time(), limit)
        return [Record.loads(*row) for row in rows]

    def delete(self, record: Record) -> bool:
        asked = time.monotonic()

        def remove(database: sqlite3.Connection) -> bool:
            with self._turn(asked), database:
                _begin(database, durable=False)
                query = "DELETE FROM calls WHERE id = ? AND version = ?"
                if not database.execute(query, (record.id, record.version)).rowcount:
                    return False
                database.execute("DELETE FROM holds WHERE id = ?", (record.id,))
                return True

        return self._use(remove)

    def close(self) -> None:
        with self._lock:
            for connection in (self._database, self._turnstile):
                if connection is not None:
                    connection.close()
            self._database = self._turnstile = None

    def _use(self, job: Callable[..., _T], *arguments: object, asked: float = 0.0) -> _T:
        """Run `job` with the connection to itself."""
        asked = asked or time.monotonic()
        with self._lock:
            try:
                if self._database is not None and self._files() != self._opened_files:
                    # Claims in a deleted file would be seen by no one else and outlive nothing.
                    log("error", "trueact.ledger_replaced", path=str(self._path))
                    self.close()
                if self._database is None:
                    self._open(asked)
                return job(self._database, *arguments)
            except (sqlite3.Error, OSError) as error:
                raise LedgerError(
                    f"Cannot use the ledger at {self._path}: {_explain(error)}"
                ) from error

    def _first_waiting(self) -> _Write | None:
        for write, ledger in _waiting.copy().items():
            if ledger is self:
                return write
        return None

    def _lead(self, database: sqlite3.Connection, own: _Write, asked: float) -> Reply:
        if own.reply is not None:
            return own.reply
        if own.may_be_stored:
            raise LedgerError("A commit to the ledger was interrupted.")
        has_failed_in_company, own.is_taken = own.is_taken, True
        with self._turn(asked):
            waiting = _waiting.copy().items()
            others = [write for write, ledger in waiting if ledger is self and not write.is_taken]
            if others and not has_failed_in_company:
                # If this fails, each tries alone, and so fails only for its own reasons.
                with contextlib.suppress(Exception):
                    return _commit(database, own, *others)
            return _commit(database, own)

    @contextlib.contextmanager
    def _turn(self, asked: float) -> Iterator[None]:
        """An empty second database is the lock: portable, and freed when its holder dies."""
        turnstile = self._turnstile
        assert turnstile is not None
        if self._database is not None and self._database.in_transaction:
            # Carrying on would roll back the writes of the commit that was broken into.
            raise LedgerError("A signal handler or finalizer used the ledger during a commit.")
        # Threads that queued behind a stuck turnstile give up together, not one after another.
        give_up = max(asked, self._last_turn) + _LOCK_TIMEOUT
        try:
            while True:
                try:
                    if self._database is None:
                        turnstile.execute("PRAGMA journal_mode = OFF")
                    turnstile.execute("BEGIN IMMEDIATE")
                    break
                except sqlite3.OperationalError as error:
                    if not _is_busy(error) or time.monotonic() > give_up:
                        raise
                # SQLite's own busy handler backs off to 100 ms and so starves the longest waiter.
                time.sleep(_jitter.uniform(0.0002, 0.003))
            yield
            self._last_turn = time.monotonic()
        finally:
            turnstile.rollback()

    def _open(self, asked: float) -> None:
        folder = self._path.parent
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.name == ".trueact" and not (folder / ".gitignore").exists():
            (folder / ".gitignore").write_text("*\n")
        try:
            self._turnstile = _connect(self._turnstile_path, timeout=0)
            with self._turn(asked):
                self._database = _connect(self._path, _LOCK_TIMEOUT)
                self._opened_files = self._files()
                self._prepare(self._database)
        except BaseException:
            self.close()
            raise

    def _files(self) -> tuple[int, int] | None:
        try:
            return os.stat(self._name).st_ino, os.stat(self._turnstile_path).st_ino
        except FileNotFoundError:
            return None

    def _prepare(self, database: sqlite3.Connection) -> None:
        (application,) = database.execute("PRAGMA application_id").fetchone()
        (version,) = database.execute("PRAGMA user_version").fetchone()
        tables = database.execute("SELECT 1 FROM sqlite_master").fetchall()
        is_empty = not (application or version or tables)
        if not is_empty and application != _APPLICATION_ID:
            raise LedgerError(
                f"{self._path} is some other program's database. Give the ledger its own file."
            )
        if version > FORMAT:
            raise LedgerError(
                f"The ledger at {self._path} has format {version}, and this version of Trueact"
                f" reads up to format {FORMAT}. Upgrade Trueact."
            )
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the cache.
        if is_empty:
            database.executescript(_SCHEMA)


def _commit(database: sqlite3.Connection, own: _Write, *others: _Write) -> Reply:
    """Carry out the writes in one transaction, and only then tell the others how theirs went."""
    for write in others:
        write.is_taken = True
    try:
        with database:
            _begin(database, own.durable or any(write.durable for write in others))
            reply, replies = own.apply(database), [write.apply(database) for write in others]
            for write in others:
                write.may_be_stored = True  # In case Ctrl-C comes between here and its reply.
    except sqlite3.Error:
        for write in others:
            write.may_be_stored = False
        raise
    for write, its_reply in zip(others, replies, strict=True):
        write.answer(its_reply)
    return reply


def _begin(database: sqlite3.Connection, durable: bool) -> None:
    database.execute("PRAGMA synchronous = FULL" if durable else "PRAGMA synchronous = NORMAL")
    database.execute("BEGIN IMMEDIATE")


def _connect(path: Path | str, timeout: float) -> sqlite3.Connection:
    # Made here so that it is private from its first byte. Never opened if it exists: closing any
    # descriptor of a file drops all of this process's locks on it.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    return sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)


def _is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _explain(error: Exception) -> str:
    if _is_busy(error):
        return (
            f"another process has kept it locked for {_LOCK_TIMEOUT:g} s. Look for one that is"
            " stopped or paused in a debugger."
        )
    return (
        f"{getattr(error, 'strerror', None) or error}. It needs a file of its own in a writable"
        " folder on a local disk; set TRUEACT_LEDGER=sqlite:///PATH to choose another."
    )


def _rows(database: sqlite3.Connection, query: str, *parameters: object) -> list[Any]:
    return database.execute(query, parameters).fetchall()


def _first(database: sqlite3.Connection, where: str, *parameters: str) -> Record | None:
    rows = database.execute(f"{_SELECT} {where} LIMIT 1", parameters).fetchall()
    return Record.loads(*rows[0]) if rows else None


def _read(database: sqlite3.Connection, where: str, *parameters: str) -> Reply:
    # The time is taken first, so that a lease is never judged by a later clock.
    return Reply(time.time(), _first(database, where, *parameters))
