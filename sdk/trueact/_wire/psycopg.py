"""psycopg 3, blocking and async."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

from trueact._core.patches import Patch
from trueact._runtime.runtimes import drive
from trueact._wire import sql
from trueact._wire.sql_text import Kind
from trueact._wire.writes import Callers, Writes, watching

_IDLE, _ACTIVE, _IN_ERROR = 0, 1, 3  # Of libpq's transaction status.
_COPY_IN = 4
_SQLALCHEMY = Callers("sqlalchemy")  # It must see a lost commit, or its pool keeps the connection.

# Given a method's object and arguments, it says which connection runs what SQL.
Reading = Callable[[Writes, Any, Any, Any], tuple[Any, str]]


class _Statement(sql.Statement):
    cursor: Any = None

    def address(self) -> tuple[str, str]:
        if self.connection.closed:
            return "postgresql", ""
        info = self.connection.info
        return f"{info.host}:{info.port}", f"/{info.dbname}"

    def place(self) -> Hashable:
        is_plain = self.connection._pipeline is None and not self.connection._tpc
        return place_of(self.connection) if is_plain else None

    def commits_at_once(self) -> bool:
        return self.connection.autocommit and not self.is_in_transaction()

    def is_in_transaction(self) -> bool:
        connection = self.connection
        if self.meaning.kind is Kind.COMMIT:  # One that fails has ended it too.
            return False
        if connection._pipeline is not None:
            return True
        if (status := connection.pgconn.transaction_status) == _ACTIVE:  # A copy, or another task.
            return not connection.autocommit or connection._num_transactions > 0
        return bool(status != _IDLE)

    def is_doomed(self) -> bool:
        return bool(
            self.connection.closed or self.connection.pgconn.transaction_status == _IN_ERROR
        )

    def rows(self) -> int:
        is_known = (
            self.connection._pipeline is None and len(getattr(self.cursor, "_results", "")) < 2
        )
        return getattr(self.cursor, "rowcount", -1) if is_known else -1

    def is_in_doubt(self, error: BaseException) -> bool:
        return self.connection.closed or super().is_in_doubt(error)

    def sever(self) -> Exception:
        self.connection.pgconn.finish()
        text = "consuming input failed: server closed the connection unexpectedly"
        error: Exception = sys.modules["psycopg"].OperationalError(text)
        return error

    async def run(self, *statements: str) -> Any:
        """As one, so that nobody who shares the connection comes between."""
        cursor = sys.modules["psycopg"].Cursor(self.connection)
        return _flags(cursor.execute(";".join(statements), prepare=False))

    async def run_async(self, *statements: str) -> Any:
        cursor = sys.modules["psycopg"].AsyncCursor(self.connection)
        return _flags(await cursor.execute(";".join(statements), prepare=False))


def _flags(cursor: Any) -> list[bool]:
    """Read raw, since a connection may have any row factory and loaders."""
    rows = (result for result in cursor._results if result.ntuples)
    return [row.get_value(0, at) == b"t" for row in rows for at in range(row.nfields)]


def place_of(connection: Any) -> Hashable:
    info = connection.info
    return info.host, info.port, info.dbname


def _query(writes: Writes, cursor: Any, args: Any, kwargs: Any) -> tuple[Any, str]:
    query = args[0] if args else kwargs.get("query")
    if hasattr(query, "as_string"):
        with contextlib.suppress(Exception):  # psycopg will raise it again.
            query = query.as_string(cursor)
    elif isinstance(query, bytes):
        query = query.decode(errors="replace")
    elif hasattr(query, "strings"):  # A template string.
        query = " x ".join(query.strings)
    return cursor.connection, query if isinstance(query, str) else ""


def _end_copy(writes: Writes, copy: Any, args: Any, kwargs: Any) -> tuple[Any, str]:
    is_in = args[0] is None and getattr(copy.cursor.pgresult, "status", None) == _COPY_IN
    return copy.connection, "COPY rows FROM STDIN" if is_in else ""


def _enter_block(writes: Writes, block: Any, args: Any, kwargs: Any) -> tuple[Any, str]:
    return block.connection, f"SAVEPOINT {id(block)}"


def _leave_block(writes: Writes, block: Any, args: Any, kwargs: Any) -> tuple[Any, str]:
    connection, is_outer = block.connection, block._outer_transaction
    if args[0] is not None or block.force_rollback:
        return connection, "ROLLBACK" if is_outer else f"ROLLBACK TO {id(block)}"
    if is_outer and connection._pipeline is not None:
        writes.notes[connection._pipeline] = "COMMIT"  # It is only queued, until the next sync.
        return connection, ""
    return connection, "COMMIT" if is_outer else ""


def _sync(writes: Writes, pipeline: Any, args: Any, kwargs: Any) -> tuple[Any, str]:
    connection = pipeline._conn
    if connection.lock.locked():  # `executemany` has a pipeline of its own.
        return connection, ""
    is_implicit = connection.autocommit and not connection._num_transactions
    return connection, "COMMIT" if writes.notes.pop(pipeline, None) or is_implicit else ""


def _says(text: str) -> Reading:
    return lambda writes, connection, args, kwargs: (connection, text)


def _statement(writes: Writes, read: Reading, owner: Any, args: Any, kwargs: Any) -> _Statement:
    statement = _Statement(writes, *read(writes, owner, args, kwargs))
    statement.cursor = owner
    return statement


def _run(read: Reading, wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is None:
        return wrapped(*args, **kwargs)
    statement = _statement(writes, read, owner, args, kwargs)
    try:
        with statement:
            if statement.marker:
                with statement.marking():
                    statement.connection.execute(statement.marker, prepare=False)
            result = wrapped(*args, **kwargs)
            if statement.connection._pipeline is None:
                drive(statement.ask_postgres(statement.run))
            return result
    except Exception:
        if not ((marking := _to_recover(statement)) and marking.recover()):
            raise


def _run_async(read: Reading, wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    async def watched(writes: Writes) -> Any:
        statement = _statement(writes, read, owner, args, kwargs)
        try:
            with statement:
                if statement.marker:
                    with statement.marking():
                        await statement.connection.execute(statement.marker, prepare=False)
                result = await wrapped(*args, **kwargs)
                if statement.connection._pipeline is None:
                    await statement.ask_postgres(statement.run_async)
                return result
        except Exception:
            marking = _to_recover(statement)
            if marking is None or not await asyncio.to_thread(marking.recover):
                raise

    return wrapped(*args, **kwargs) if (writes := watching()) is None else watched(writes)


def _to_recover(statement: _Statement) -> sql.Marking | None:
    writes = statement.writes
    if not (statement.marker and isinstance(writes, sql.Marking) and writes.has_lost(None)):
        return None
    return None if _SQLALCHEMY.are_calling() else writes


def _connecting(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """`psycopg.connect` was bound at import. So it counts as failed from its first step on."""
    if (writes := watching()) is not None:
        sql.unreached(writes, __name__, "postgresql", "")
    return wrapped(*args, **kwargs)


def _connected(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is not None:
        sql.reached(writes, __name__)
    return wrapped(*args, **kwargs)


_READINGS: dict[str, Reading] = {
    "Cursor.execute": _query,
    "Cursor.executemany": _query,
    "Connection.commit": _says("COMMIT"),
    "Connection.tpc_commit": _says("COMMIT"),
    "Connection.rollback": _says("ROLLBACK"),
    "Connection.close": _says("ROLLBACK"),
    "Transaction.__enter__": _enter_block,
    "Transaction.__exit__": _leave_block,
    "Copy.__exit__": _end_copy,
    "Pipeline.sync": _sync,
    "Pipeline.__exit__": _sync,
}
PATCHES = [
    *(
        Patch.of_client("psycopg", name, functools.partial(_run, read))
        for name, read in _READINGS.items()
    ),
    *(
        Patch.of_client(
            "psycopg", f"Async{name.replace('.__', '.__a')}", functools.partial(_run_async, read)
        )
        for name, read in _READINGS.items()
    ),
    Patch.of_client("psycopg", "Connection._get_connection_params", _connecting),
    Patch.of_client("psycopg", "AsyncConnection._get_connection_params", _connecting),
    Patch.of_client("psycopg", "BaseConnection.__init__", _connected),
]
