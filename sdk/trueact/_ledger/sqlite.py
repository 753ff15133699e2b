"""The default ledger: one SQLite file, shared by the processes of one machine.

A healthy call is two statements: one `INSERT` claims it, and one `UPDATE` completes it. Neither
waits for the disk. After a claim, the write-ahead log is synced outside every lock, and threads
that claim meanwhile share the next sync.

SQLite before 3.51.3 can corrupt a WAL database when one connection checkpoints while another
commits. A checkpoint happens inside a commit, and every commit runs here under one cross-process
lock, the "turnstile"; or when the last connection closes, under the same lock. So the two never
overlap on any version. `sqlite_locks.py` says why SQLite's own locks are not relied on.
"""

import atexit
import contextlib
import functools
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, TypeVar, cast

from trueact._core.errors import LedgerError
from trueact._core.files import make_folder
from trueact._core.forking import hold_across_fork
from trueact._core.logs import log
from trueact._ledger import sqlite_file, sqlite_renewal, sqlite_survey
from trueact._ledger.damage import Damaged
from trueact._ledger.interface import (
    Ledger,
    Renewed,
    Reply,
    listed,
    load,
    load_listed,
)
from trueact._ledger.pauses_and_reviews import ANSWERED
from trueact._ledger.record import FINISHED, Record, Stored
from trueact._ledger.sqlite_file import OpenFile, Turnstile
from trueact._ledger.sqlite_locks import Guard
from trueact._ledger.survey import Survey, refuse_if_sealed
from trueact._ledger.tally import TALLIED

_LOCK_TIMEOUT = 5.0
_PAGE = 500
_READ_TRIES = 1000  # One in thousands meets a checkpoint.
_CLOSED = {*FINISHED, ANSWERED, TALLIED}
# As bytes, since text that is not UTF-8 would fail the whole query.
_COLUMNS = "id, version, updated_at, state, CAST(intent AS BLOB), CAST(progress AS BLOB)"
_SELECT = f"SELECT {_COLUMNS} FROM records"
_READ = f"""SELECT {_COLUMNS}, (
    SELECT updated_at FROM records WHERE conversation = own.conversation AND rowid != own.rowid
    ORDER BY updated_at DESC LIMIT 1
) FROM records AS own WHERE id = ?"""
_HOLDER = """SELECT id FROM records WHERE hold = ?{0} AND id != ?1
    UNION ALL SELECT id FROM more_holds WHERE hold = ?{0} AND id != ?1"""
_AS_EXPECTED = "id = ?1 AND version = ?8 AND NOT EXISTS (SELECT 1 FROM more_holds WHERE id = ?1)"
_PROGRESS = "version = ?2, updated_at = ?3, expires_at = ?4, state = ?5, hold = ?6, progress = ?7"

_Answer = TypeVar("_Answer")
_jitter = random.SystemRandom()  # Forked workers must not all wake in step.


class _Log(OpenFile):
    """The write-ahead log. A commit is durable once a sync that began after it has ended."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.claims = 0  # Commits that must be durable, counted under the ledger's lock.
        self.has_failed = False
        self._synced = 0
        self._lock = threading.RLock()

    def sync(self, claim: int) -> None:
        with self._lock:
            if self._synced >= claim:
                return
            # After a failure the system forgets what it could not write, and reports success.
            if self.has_failed or not self.close.alive:
                raise OSError("the disk failed to sync it")
            claims = self.claims
            try:
                sqlite_file.sync(self.descriptor)
            except OSError:
                self.has_failed = True
                raise
            self._synced = claims

    def finish(self) -> None:
        with self._lock:
            try:
                self.sync(self.claims)
            except OSError:
                pass  # Those who wait for it find out.
            finally:
                self.close()


class SQLiteLedger(Ledger):
    _database: sqlite3.Connection  # These two, while `_log` is set.
    _guard: Guard

    def __init__(self, path: Path, before_first_use: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._before_first_use = before_first_use
        # Links are followed, so that every name for the file leads to the same turnstile.
        self.path = os.path.realpath(path)
        self._turnstile_path = f"{self.path}-lock"
        self._inode = 0
        self._is_in_turn = self._needs_checkpoint = False
        self._last_turn = 0.0
        self._lock = threading.RLock()
        self._log: _Log | None = None
        self._turnstile: Turnstile | None = None
        # A child must not inherit an open connection: SQLite would believe that it held the
        # parent's file locks, even on connections that it opens later.
        hold_across_fork(self, self._lock)
        _ledgers.add(self)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def survey(self) -> Survey:
        return sqlite_survey.survey(self.path)

    def read(self, entry_id: str) -> Reply:
        now = time.time()  # Taken first, so that a lease is never judged by a later clock.
        for *row, neighbour_at in self._rows(_READ, entry_id):
            return Reply(now, 0, load(*row), None, neighbour_at or 0.0)
        return Reply(now)

    def write(
        self, entry: Stored, durable: bool, unless_held: Sequence[str] = (), whole: bool = True
    ) -> Reply:
        asked = time.monotonic()
        try:
            with self._lock:
                log = self._open(asked, to_write=True)
                new_id = None if entry.version else entry.id
                reply: Reply = self._in_turn(
                    self._store, entry, unless_held, whole, asked=asked, new_id=new_id
                )
                if not (durable and reply.version):
                    return reply
                claim = log.claims = log.claims + 1
            log.sync(claim)
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error
        return reply

    def renew(self, records: Sequence[Record]) -> Renewed:
        def extend_all() -> Renewed:
            with self._database as database:
                database.execute("BEGIN IMMEDIATE")
                return sqlite_renewal.renew(database, records, time.time())

        return self._change(extend_all)

    def recent(self, conversation_hash: str, limit: int) -> Reply:
        query = f"{_SELECT} WHERE conversation = ? ORDER BY updated_at DESC LIMIT ?"
        now = time.time()
        return listed(now, starmap(load_listed, self._rows(query, conversation_hash, limit)))

    def holders(self, hold: str, limit: int) -> Reply:
        query, now = f"{_SELECT} WHERE id IN ({_HOLDER.format(2)} LIMIT ?3)", time.time()
        return listed(now, starmap(load, self._rows(query, "", hold, limit)))

    def entries(
        self, namespace: str, states: Collection[str], containing: str = ""
    ) -> Iterator[Stored]:
        wanted, values = f"state IN ({','.join('?' * len(states))})", [*map(str, states)]
        if containing:
            wanted, values = f"{wanted} AND instr(intent, ?)", [*values, containing]
        heads = "SELECT rowid, id, version, updated_at, state FROM records"
        if _CLOSED.isdisjoint(states):
            found: Iterable[Any] = self._rows(
                f"{heads} WHERE hold IS NOT NULL AND {wanted}", *values
            )
        else:  # A span of rows at a time, so that a scan never keeps calls waiting for long.
            ends = "SELECT (SELECT min(rowid) FROM records), (SELECT max(rowid) FROM records)"
            first, last = (end or 0 for end in self._rows(ends)[0])
            span = f"{heads} WHERE rowid BETWEEN ?1 AND ?1 + {_PAGE - 1} AND {wanted}"
            starts = range(first, last + 1, _PAGE)
            found = (head for start in starts for head in self._rows(span, start, *values))
        # A row that was damaged before its migration has no namespace, and must still be met.
        query = f"{_SELECT} WHERE rowid = ? AND coalesce(namespace = ?, 1) AND {wanted}"
        for rowid, *head in found:  # One at a time, since any may be large.
            try:
                yield from starmap(load_listed, self._rows(query, rowid, namespace, *values))
            except LedgerError as error:
                if _code(error.__cause__) != sqlite3.SQLITE_CORRUPT:
                    raise
                yield Damaged(*head)

    def ids_from(
        self, prefix: str, namespace: str, states: Collection[str], limit: int
    ) -> list[str]:
        query = f"""SELECT id FROM records WHERE id >= ?1 AND id < ?1 || '~'
            AND coalesce(namespace = ?2, 1) AND state IN ({",".join("?" * len(states))}) LIMIT ?"""
        return [name for (name,) in self._rows(query, prefix, namespace, *map(str, states), limit)]

    def expired(self, limit: int, skip: int = 0) -> list[str]:
        query = "SELECT id FROM records WHERE expires_at <= ? ORDER BY expires_at LIMIT ? OFFSET ?"
        return [entry_id for (entry_id,) in self._rows(query, time.time(), limit, skip)]

    def delete(self, entry: Stored) -> bool:
        def remove() -> bool:
            with self._database as database:
                database.execute("BEGIN IMMEDIATE")
                query = "DELETE FROM records WHERE id = ? AND version = ?"
                if not database.execute(query, (entry.id, entry.version)).rowcount:
                    return False
                database.execute("DELETE FROM more_holds WHERE id = ?", (entry.id,))
                return True

        return self._change(remove)

    def disconnect(self) -> None:
        with self._lock:
            log, self._log = self._log, None
            if log is not None:
                log.finish()
                self._needs_checkpoint |= log.has_failed
                self._close_database()
            if self._turnstile is not None and not self._is_in_turn:
                self._turnstile.close()
                self._turnstile = None

    def _change(self, job: Callable[[], _Answer]) -> _Answer:
        try:
            with self._lock:
                self._open(time.monotonic(), to_write=True)
                return cast(_Answer, self._in_turn(job))
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error

    def _close_database(self) -> None:
        """The last to close deletes the log, and nobody may open the ledger meanwhile."""
        turnstile = None if self._is_in_turn else self._turnstile
        try:
            if turnstile is not None and _inode(self._turnstile_path) == turnstile.inode:
                with contextlib.suppress(OSError):  # Whoever has it is not done with the ledger.
                    turnstile.enter()
                    self._guard.release()
        finally:
            self._guard.close()
            if turnstile is not None:
                turnstile.leave()

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        asked = time.monotonic()
        try:
            with self._lock:
                self._open(asked)
                for _ in range(_READ_TRIES):
                    mark = self._guard.checkpoint_mark()
                    try:
                        rows = self._database.execute(query, parameters).fetchall()
                    except sqlite3.Error:
                        if mark == self._guard.checkpoint_mark():
                            raise
                    else:
                        if mark == self._guard.checkpoint_mark():
                            return rows
                raise BlockingIOError
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error

    def _store(self, entry: Stored, unless_held: Sequence[str], whole: bool) -> Reply:
        database, now = self._database, time.time()
        holds, conversation, lifetime = entry.listing()
        version = max(entry.version + 1, int(now * 1e6))
        expires_at = None if lifetime is None else now + lifetime
        hold = holds[0] if holds else None if entry.state in _CLOSED else ""
        values = (entry.id, version, now, expires_at, f"{entry.state}", hold, entry.progress())
        intent = (entry.namespace, conversation, entry.intent()) if whole else ()
        statement = _statement(not entry.version, whole, len(unless_held))
        parameters = (*values, entry.version, *intent, *unless_held)
        if len(holds) <= 1 and database.execute(statement, parameters).rowcount:
            return Reply(now, version)

        # It was refused, or it has or had several holds. No other writer is inside the turnstile.
        seen = self.read(entry.id)
        if (seen.found.version if seen.found else 0) != entry.version:
            return seen
        for hold in unless_held:
            for (holder,) in self._rows(f"{_HOLDER.format(2)} LIMIT 1", entry.id, hold):
                return Reply(now, 0, self.read(holder).found, hold)
        with database:
            database.execute("BEGIN IMMEDIATE")
            database.execute("DELETE FROM more_holds WHERE id = ?", (entry.id,))
            if not database.execute(statement, parameters).rowcount:
                raise sqlite3.OperationalError("another program changed it during a write")
            more = [(hold, entry.id) for hold in holds[1:]]
            database.executemany("INSERT OR IGNORE INTO more_holds VALUES (?, ?)", more)
        return Reply(now, version)

    def _open(self, asked: float, to_write: bool = False) -> _Log:
        """Connect, unless the files that are open are still the ones on disk."""
        if self._is_in_turn and self._log is not None:
            return self._log
        if self._log is not None and _inode(self.path) != self._inode:
            # Claims in a deleted file would be seen by no one else and outlive nothing.
            log("error", "trueact.ledger_replaced", path=self.path)
            self.disconnect()
        if self._log is not None and self._log.has_failed:
            self.disconnect()
        if self._log is None:
            return self._connect(asked)
        if to_write and self._turnstile and _inode(self._turnstile_path) != self._turnstile.inode:
            self._turnstile = None
        return self._log

    def _connect(self, asked: float) -> _Log:
        refuse_if_sealed()
        sqlite_file.refuse_old_library()
        if self._before_first_use is not None:
            self._before_first_use()
            self._before_first_use = None
        make_folder(Path(self.path).parent)
        self._turnstile = self._turnstile if self._is_in_turn else None
        database, guard = self._in_turn(sqlite_file.connect, self.path, _LOCK_TIMEOUT, asked=asked)
        try:
            self._inode = _inode(self.path)
            sqlite_file.migrate(database, self._in_turn)
            if self._needs_checkpoint:  # The log may have a hole, so move all of it out.
                checkpoint = self._in_turn(database.execute, "PRAGMA wal_checkpoint(TRUNCATE)")
                if checkpoint.fetchone()[0]:
                    raise BlockingIOError
                self._needs_checkpoint = False
            self._database, self._guard, self._log = database, guard, _Log(f"{self.path}-wal")
        except BaseException:
            guard.close()
            raise
        return self._log

    def _in_turn(
        self,
        job: Callable[..., Any],
        *arguments: object,
        asked: float = 0,
        new_id: str | None = None,
    ) -> Any:
        """Run `job` inside the turnstile. A write need not wait for it if its `new_id` is taken."""
        if self._is_in_turn:
            # Carrying on would leave the turnstile, or roll back the commit that was broken into.
            raise LedgerError("A signal handler or finalizer used the ledger during a commit.")
        turnstile = self._turnstile = self._turnstile or Turnstile(self._turnstile_path)
        # Threads that queued behind a stuck turnstile give up together, not one after another.
        give_up = max(asked or time.monotonic(), self._last_turn) + _LOCK_TIMEOUT
        try:
            self._is_in_turn = True
            while True:
                try:
                    turnstile.enter()
                    break
                except (BlockingIOError, PermissionError):
                    if new_id is not None and (seen := self.read(new_id)).found:
                        return seen
                    if time.monotonic() > give_up:
                        raise BlockingIOError from None
                time.sleep(_jitter.uniform(0.0002, 0.003))  # A blocking lock could not time out.
            answer = job(*arguments)
            self._last_turn = time.monotonic()
            return answer
        finally:
            self._is_in_turn = False
            turnstile.leave()

    def _failure(self, error: Exception) -> LedgerError:
        if _code(error) == sqlite3.SQLITE_BUSY or isinstance(error, BlockingIOError):
            reason = (
                f"another process has kept it locked for {_LOCK_TIMEOUT:g} s. Look for one that is"
                " stopped or paused in a debugger."
            )
        else:
            reason = (
                f"{getattr(error, 'strerror', None) or error}. It needs a file of its own in a"
                " writable folder on a local disk; set TRUEACT_LEDGER=sqlite:///PATH to choose"
                " another."
            )
        return LedgerError(f"Cannot use the ledger at {self.path}: {reason}")


_ledgers: weakref.WeakSet[SQLiteLedger] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """So that the last process leaves everything in the one file. A later call opens it again."""
    for ledger in list(_ledgers):
        ledger.close()


@functools.cache
def _statement(is_new: bool, whole: bool, guards: int) -> str:
    """Changes one row, or none if the version differs or one of the last parameters is held."""
    first = 12 if whole else 9
    free = [f"NOT EXISTS ({_HOLDER.format(first + place)})" for place in range(guards)]
    if is_new:
        # A null id is ignored as a taken one is. `INSERT ... SELECT` would build a table first.
        return f"""INSERT OR IGNORE INTO records (
            id, version, updated_at, expires_at, state, hold, progress, namespace, conversation,
            intent
        ) VALUES (
            CASE WHEN {" AND ".join(free) or 1} THEN ?1 END, ?2, ?3, ?4, ?5, ?6, ?7, ?9, ?10, ?11
        )"""
    changes = _PROGRESS + (", namespace = ?9, conversation = ?10, intent = ?11" if whole else "")
    return f"UPDATE records SET {changes} WHERE {' AND '.join([_AS_EXPECTED, *free])}"


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _inode(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return -1
