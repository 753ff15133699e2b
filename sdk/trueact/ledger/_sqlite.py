"""The default ledger: one SQLite file, shared by the processes of one machine.

The file is in WAL mode, where a claim costs one sync of the disk and a completion none. SQLite
before 3.51.3 can corrupt a WAL database when one connection checkpoints while another commits.
A checkpoint happens inside a commit, and every commit runs here under one cross-process lock, the
"turnstile"; or when the last connection closes, with nobody left to commit. So the two never
overlap on any version.
"""

import contextlib
import os
import random
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from trueact._errors import LedgerError
from trueact._forking import hold_across_fork
from trueact._record import FORMAT, Record, Reply, State, next_version
from trueact._telemetry.logs import log
from trueact.ledger._interface import Ledger

_APPLICATION_ID = 0x54525545  # "TRUE"
_LOCK_TIMEOUT = 5.0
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

_jitter = random.SystemRandom()  # Forked workers must not all wake in step.


class SQLiteLedger(Ledger):
    def __init__(self, path: Path) -> None:
        # Links are followed, so that every name for the file leads to the same turnstile.
        self._path = Path(os.path.realpath(path))
        self._turnstile_path = Path(f"{self._path}-lock")
        self._opened_files: object = None
        self._last_turn = 0.0
        self._lock = threading.RLock()
        self._database: sqlite3.Connection | None = None
        self._turnstile: sqlite3.Connection | None = None
        # A child must not inherit an open connection: SQLite would believe that it held the
        # parent's file locks, even on connections that it opens later.
        hold_across_fork(self, self._lock)

    def read(self, call_id: str) -> Reply:
        with self._connection() as database:
            # The time is taken first, so that a lease is never judged by a later clock.
            return Reply(time.time(), _first(database, "WHERE id = ?", call_id))

    def write(self, record: Record, *, durable: bool, unless_held: Sequence[str] = ()) -> Reply:
        data = record.dumps()
        with self._transaction(durable) as database:
            now = time.time()
            row = database.execute(f"{_SELECT} WHERE id = ?", (record.id,)).fetchone()
            if (row[1] if row else 0) != record.version:
                return Reply(now, Record.loads(*row) if row else None)
            for hold in unless_held:
                where = "WHERE id = (SELECT id FROM holds WHERE name = ? AND id != ?)"
                if holder := _first(database, where, hold, record.id):
                    return Reply(now, holder, blocked_by=hold)
            version = next_version(record.version, now)
            database.execute(
                "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET"
                " version = excluded.version, updated_at = excluded.updated_at,"
                " expires_at = excluded.expires_at, state = excluded.state,"
                " lane = excluded.lane, data = excluded.data",
                (
                    record.id,
                    version,
                    now,
                    record.expiry(now),
                    record.state.value,
                    record.lane,
                    data,
                ),
            )
            database.execute("DELETE FROM holds WHERE id = ?", (record.id,))
            for hold in record.holds:
                database.execute("INSERT OR IGNORE INTO holds VALUES (?, ?)", (hold, record.id))
            return Reply(now, stored=True, version=version)

    def latest(self, lane: str, other_than: str) -> Reply:
        with self._connection() as database:
            where = "WHERE lane = ? AND id != ? ORDER BY updated_at DESC"
            return Reply(time.time(), _first(database, where, lane, other_than))

    def scan(self, namespace: str, states: Collection[State]) -> Iterator[Record]:
        query = (
            "SELECT data, version, updated_at, rowid FROM calls"
            f" WHERE state = ? AND rowid > ? ORDER BY rowid LIMIT {_PAGE}"
        )
        for state in states:
            after = 0
            while True:
                with self._connection() as database:
                    rows = database.execute(query, (state.value, after)).fetchall()
                records = (Record.loads(*row[:3]) for row in rows)
                yield from (record for record in records if record.namespace == namespace)
                if len(rows) < _PAGE:
                    break
                after = rows[-1][3]

    def expired(self, limit: int) -> list[Record]:
        with self._connection() as database:
            query = f"{_SELECT} WHERE expires_at <= ? LIMIT ?"
            return [Record.loads(*row) for row in database.execute(query, (time.time(), limit))]

    def delete(self, record: Record) -> bool:
        with self._transaction(durable=False) as database:
            query = "DELETE FROM calls WHERE id = ? AND version = ?"
            if not database.execute(query, (record.id, record.version)).rowcount:
                return False
            database.execute("DELETE FROM holds WHERE id = ?", (record.id,))
            return True

    def close(self) -> None:
        with self._lock:
            for connection in (self._database, self._turnstile):
                if connection is not None:
                    connection.close()
            self._database = self._turnstile = None

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        asked = time.monotonic()
        with self._lock:
            try:
                if self._database is not None and self._files() != self._opened_files:
                    # Claims in a deleted file would be seen by no one else and outlive nothing.
                    log("error", "trueact.ledger_replaced", path=str(self._path))
                    self.close()
                if self._database is None:
                    self._open(asked)
                assert self._database is not None
                yield self._database
            except (sqlite3.Error, OSError) as error:
                raise LedgerError(
                    f"Cannot use the ledger at {self._path}: {_explain(error)}"
                ) from error

    @contextlib.contextmanager
    def _transaction(self, durable: bool) -> Iterator[sqlite3.Connection]:
        asked = time.monotonic()
        with self._connection() as database, self._turn(asked):
            database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with database:
                database.execute("BEGIN IMMEDIATE")
                yield database

    @contextlib.contextmanager
    def _turn(self, asked: float) -> Iterator[None]:
        """An empty second database is the lock: portable, and freed when its holder dies."""
        turnstile = self._turnstile
        assert turnstile is not None
        # Threads that queued behind a stuck turnstile give up together, not one after another.
        give_up = max(asked, self._last_turn) + _LOCK_TIMEOUT
        try:
            while True:
                try:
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
            return os.stat(self._path).st_ino, os.stat(self._turnstile_path).st_ino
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


def _connect(path: Path, timeout: float) -> sqlite3.Connection:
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


def _first(database: sqlite3.Connection, where: str, *parameters: str) -> Record | None:
    rows = database.execute(f"{_SELECT} {where} LIMIT 1", parameters).fetchall()
    return Record.loads(*rows[0]) if rows else None
