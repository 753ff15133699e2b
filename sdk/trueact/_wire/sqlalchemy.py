"""SQLAlchemy 2, blocking and async, on any driver that has no watcher of its own."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import Hashable
from typing import Any, cast

from trueact._core.patches import Patch
from trueact._failures.chains import causes
from trueact._failures.fields import attribute
from trueact._runtime.runtimes import drive
from trueact._wire import sql
from trueact._wire.sql_text import Kind
from trueact._wire.writes import unwatched, watching

_SEVERITY = ("severity_en", "diag.severity_nonlocalized")  # In asyncpg and psycopg2.


class _Statement(sql.Statement):
    context: Any = None

    def __enter__(self) -> None:
        self._changes = self._total_changes()
        super().__enter__()

    def _total_changes(self) -> object:
        """Only SQLite has this count, which includes what triggers change."""
        return attribute(_driver(self.connection), "total_changes")

    async def run(self, *statements: str) -> Any:
        results = map(self.connection.exec_driver_sql, statements)
        return [flag for result in results if result.returns_rows for flag in result.one()]

    def address(self) -> tuple[str, str]:
        return _address(self.connection.engine.url)

    def place(self) -> Hashable:
        # An engine shares its dialect with those made from it, and its URL may say nothing.
        is_two_phase = hasattr(self.connection.get_transaction(), "xid")
        return None if is_two_phase else cast(Hashable, self.connection.dialect)

    def commits_at_once(self) -> bool:
        if attribute(_driver(self.connection), "in_transaction") is True:
            return False
        with contextlib.suppress(Exception):  # Not every dialect or version can tell.
            dbapi = self.connection._dbapi_connection.dbapi_connection
            return bool(self.connection.dialect.detect_autocommit_setting(dbapi))
        return bool(self.connection._is_autocommit_isolation())

    def is_in_transaction(self) -> bool:
        return self.meaning.kind is not Kind.COMMIT and not self.commits_at_once()

    def is_doomed(self) -> bool:
        return bool(self.connection.invalidated or self.transaction.is_aborted)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if error is None or not self.is_in_transaction():
            self.transaction.is_aborted = False
        else:  # Only an error that PostgreSQL itself sent has a severity.
            severities = (attribute(link, path) for link in causes(error) for path in _SEVERITY)
            self.transaction.is_aborted |= "ERROR" in severities

    def rows(self) -> int:
        # Drivers differ in what they count for several rows, and for rows that are returned.
        is_plain = (
            not self.context.executemany and "RETURNING" not in self.context.statement.upper()
        )
        count = attribute(self.context, "rowcount") if is_plain else None
        return count if isinstance(count, int) and self._changes == self._total_changes() else -1

    def is_in_doubt(self, error: BaseException) -> bool:
        return self.connection.invalidated or any(map(super().is_in_doubt, causes(error)))

    def sever(self) -> Exception:
        dialect = self.connection.dialect
        is_remote = dialect.name != "sqlite"  # Closing SQLite could drop a database in memory.
        cause = dialect.loaded_dbapi.OperationalError("The connection was lost")
        if is_remote:
            self.connection.invalidate(cause)
        else:
            dialect.do_rollback(self.connection.connection)
        error: Exception = sys.modules["sqlalchemy.exc"].OperationalError(
            None, None, cause, connection_invalidated=is_remote
        )
        return error


def _run(text: str | None, wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is None or _is_watched(_driver(connection), connection.dialect):
        return wrapped(*args, **kwargs)
    statement = _Statement(writes, connection, text or args[1].statement)
    statement.context = None if text else args[1]
    with statement:
        if statement.marker:
            with statement.marking():
                connection.exec_driver_sql(statement.marker)
        result = wrapped(*args, **kwargs)
        if connection.dialect.name == "postgresql":
            drive(statement.ask_postgres(statement.run))
        return result


def _commit(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    writes, dialect = watching(), connection.dialect
    if not isinstance(writes, sql.Marking):
        return _run("COMMIT", wrapped, connection, args, kwargs)
    earlier = writes.commit
    try:
        return _run("COMMIT", wrapped, connection, args, kwargs)
    except Exception as error:
        # SQLite keeps a failed commit's transaction open, and a check would wait for its lock.
        if not writes.has_lost(earlier) or attribute(_driver(connection), "in_transaction") is True:
            raise
        wait = sys.modules["sqlalchemy.util"].await_only
        if not (wait(asyncio.to_thread(writes.recover)) if dialect.is_async else writes.recover()):
            raise
        connection.invalidate(error)


def _connect(wrapped: Any, engine: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is None:
        return wrapped(*args, **kwargs)
    try:
        with unwatched():  # The driver's socket and the pool's pings are not the tool's work.
            connection = wrapped(*args, **kwargs)
    except Exception:
        sql.unreached(writes, __name__, *_address(engine.url))
        raise
    sql.reached(writes, __name__)
    return connection


def _leave_async(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is not None:
        sql.remember_failure(writes)
    return wrapped(*args, **kwargs)


def _driver(connection: Any) -> Any:
    return attribute(connection, "_dbapi_connection.driver_connection")


def _is_watched(driver: Any, dialect: Any) -> bool:
    paths = (attribute(driver, path) for path in ("_trueact_path", "_connection._trueact_path"))
    return dialect.driver in ("psycopg", "psycopg_async") or any(paths)


def _address(url: Any) -> tuple[str, str]:
    host = f"{url.host}:{url.port}" if url.port else url.host or url.get_backend_name()
    return host, "/" + (url.database or "").rpartition("/")[2].partition("?")[0]


PATCHES = [
    Patch.of_client("sqlalchemy.engine.base", "Engine.raw_connection", _connect),
    Patch.of_client("sqlalchemy.engine.base", "Connection._commit_impl", _commit),
    *(
        Patch.of_client(
            "sqlalchemy.engine.base", f"Connection.{name}", functools.partial(_run, text)
        )
        for name, text in (
            *(("_exec_single_context", None), ("_exec_insertmany_context", None)),
            ("_commit_twophase_impl", "COMMIT"),
            *(("_rollback_impl", "ROLLBACK"), ("_rollback_twophase_impl", "ROLLBACK")),
        )
    ),
    *(
        Patch.of_client("sqlalchemy.ext.asyncio", f"Async{owner}.{name}", _leave_async)
        for owner in ("Connection", "Transaction", "Session", "SessionTransaction")
        for name in ("__aexit__", "rollback")
    ),
]
