"""sqlite3 and aiosqlite. C types cannot be patched, so `connect` hands out a subclass."""

import contextvars
import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import Any

from trueact._core.patches import Patch
from trueact._failures.witness import running
from trueact._wire import sql
from trueact._wire.sql_text import Kind
from trueact._wire.writes import BYSTANDERS, Callers, watching

_sqlite: Any = sys.modules["_sqlite3"]  # This module is loaded only after it.
_LEDGER = Callers("trueact._ledger")
_LEGACY = -1  # `Connection.autocommit`, when `isolation_level` decides.
_OPENS_A_TRANSACTION = re.compile(r"(?i)\s*(?:INSERT|UPDATE|DELETE|REPLACE)\b")


class _Statement(sql.Statement):
    cursor: Any = None
    counts_triggers = True
    text = ""  # Left empty for a script, round which sqlite3 opens no transaction.

    def __enter__(self) -> None:
        self._changes = self.connection.total_changes  # It raises what a closed one would.
        is_outermost = self.meaning.kind is Kind.SAVEPOINT and not self.is_in_transaction()
        if is_outermost and isinstance(self.writes, sql.Marking):
            self.writes.commits_unmarked()  # Releasing it will.
        super().__enter__()

    def address(self) -> tuple[str, str]:
        return "sqlite", self.connection._trueact_path

    def place(self) -> Hashable:
        return place_of(self.connection)

    def only_seems_to_commit(self) -> bool:
        is_legacy = getattr(self.connection, "autocommit", _LEGACY) == _LEGACY
        is_implicit = is_legacy and self.connection.isolation_level is not None
        return is_implicit and _OPENS_A_TRANSACTION.match(self.text) is not None

    def commits_at_once(self) -> bool:
        return not self.is_in_transaction()  # If it opens one instead, that shows afterwards.

    def is_in_transaction(self) -> bool:
        return bool(self.connection.in_transaction)

    def is_doomed(self) -> bool:
        return False

    def rows(self) -> int:
        has_more = self.cursor.description is not None  # RETURNING is counted once it is read.
        return int(self.connection.total_changes - self._changes) or -has_more

    def is_partly_done(self) -> bool:
        return self.connection.total_changes > self._changes and not self.is_in_transaction()

    def is_in_doubt(self, error: BaseException) -> bool:
        return str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_IOERR")

    def sever(self) -> Exception:
        _sqlite.Connection.rollback(self.connection)
        if self.connection.in_transaction and getattr(self.connection, "autocommit", None) is True:
            _sqlite.Connection.execute(self.connection, "ROLLBACK")
        error: Exception = _sqlite.OperationalError("disk I/O error")
        return error


def place_of(connection: Any) -> Hashable:
    cursor = _sqlite.Cursor(connection)  # With no `row_factory`, and not watched.
    return place_of_files(file for _, _, file in cursor.execute("PRAGMA database_list"))


def place_of_files(files: Iterable[str | bytes]) -> Hashable:
    """All that are attached, since a commit to several may be only partly made."""
    return tuple(os.path.realpath(os.fsdecode(file)) for file in files if file)


def _run(connection: Any, cursor: Any, text: object, method: Any, *args: Any) -> Any:
    if (writes := watching()) is None or not _is_watched(connection) or not isinstance(text, str):
        return method(*args)
    statement = _Statement(writes, connection, text)
    statement.cursor, statement.text = cursor, "" if method.__name__ == "executescript" else text
    with statement:
        if statement.marker:
            with statement.marking():
                _sqlite.Cursor(connection).execute(statement.marker)
        return method(*args)


def _leaves_no_trace(method: Callable[..., Any]) -> Callable[..., Any]:
    """A cursor that a traceback keeps alive holds its lock, even once its connection is closed."""

    @functools.wraps(method)
    def run(*args: Any) -> Any:
        try:
            return method(*args)
        except _sqlite.Error as error:
            del args
            traceback.clear_frames(error.__traceback__)
            raise

    return run


class _Cursor(_sqlite.Cursor):  # type: ignore[misc]
    @_leaves_no_trace
    def execute(self, text: Any, /, *args: Any) -> Any:
        if running.get() is None:
            return super().execute(text, *args)
        return _run(self.connection, self, text, super().execute, text, *args)

    @_leaves_no_trace
    def executemany(self, text: Any, /, *args: Any) -> Any:
        return _run(self.connection, self, text, super().executemany, text, *args)

    @_leaves_no_trace
    def executescript(self, text: Any, /) -> Any:
        connection = self.connection
        if watching() is not None and getattr(connection, "autocommit", _LEGACY) == _LEGACY:
            _Connection.commit(connection)  # As the script is about to, unseen.
        return _run(connection, self, text, super().executescript, text)


class _Connection(_sqlite.Connection):  # type: ignore[misc]
    _trueact_path: str | None = None  # Set once it is open, if it is to be watched.

    def cursor(self, factory: Any = _sqlite.Cursor) -> Any:
        return super().cursor(_with(factory, _Cursor))

    @_leaves_no_trace
    def execute(self, /, *args: Any) -> Any:
        return super().cursor(_Cursor).execute(*args)

    @_leaves_no_trace
    def executemany(self, /, *args: Any) -> Any:
        return super().cursor(_Cursor).executemany(*args)

    @_leaves_no_trace
    def executescript(self, /, *args: Any) -> Any:
        return super().cursor(_Cursor).executescript(*args)

    def commit(self) -> None:
        _run(self, None, "COMMIT", super().commit)

    def rollback(self) -> None:
        _run(self, None, "ROLLBACK", super().rollback)

    def close(self) -> None:
        _run(self, None, "ROLLBACK", super().close)
        self._trueact_path = None  # It may be closed twice.

    def __exit__(self, *error: Any) -> Any:
        return _run(self, None, "ROLLBACK" if error[0] else "COMMIT", super().__exit__, *error)


for _ours in (_Cursor, _Connection):  # Some libraries tell drivers apart by these names.
    _ours.__module__, _ours.__name__ = "sqlite3", _ours.__bases__[0].__name__
    _ours.__qualname__ = _ours.__name__


def _is_watched(connection: object) -> bool:
    return getattr(connection, "_trueact_path", None) is not None


@functools.lru_cache(maxsize=256)
def _with(factory: Any, ours: type) -> Any:
    """A user's own class, with ours between it and the C type. A function is left as it is."""
    plain = ours.__bases__[0]
    if factory is plain:
        return ours
    if not isinstance(factory, type) or not issubclass(factory, plain) or issubclass(factory, ours):
        return factory
    return type(factory.__name__, (factory, ours), {"__module__": factory.__module__})


def _connect(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
    if _LEDGER.are_calling():
        return wrapped(*args, **kwargs)
    if len(args) > 5:
        args = (*args[:5], _with(args[5], _Connection), *args[6:])
    else:
        kwargs = {
            **kwargs,
            "factory": _with(kwargs.get("factory", _sqlite.Connection), _Connection),
        }
    database, writes = args[0] if args else kwargs.get("database"), watching()
    name = os.fsdecode(database) if isinstance(database, str | bytes | os.PathLike) else ""
    path = "/" + os.path.basename(name.partition("?")[0])
    try:
        connection = wrapped(*args, **kwargs)
    except _sqlite.OperationalError:
        if writes is not None:
            sql.unreached(writes, __name__, "sqlite", path)
        raise
    is_scratch = writes is not None and name in ("", ":memory:")
    if isinstance(connection, _Connection) and not is_scratch:
        connection._trueact_path = path
        if writes is not None:
            sql.reached(writes, __name__)
            _Statement(writes, connection, "").transaction.is_own = True
    return connection


def _hand_over(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    """aiosqlite's one thread serves every caller, so each job is told whose it is."""
    writes = watching()
    if writes is not None and BYSTANDERS.are_calling():
        writes = None
    elif writes is not None:
        sql.remember_failure(writes)
    context = contextvars.Context()
    context.run(running.set, writes)
    return wrapped(functools.partial(context.run, args[0]), *args[1:], **kwargs)


def _importers() -> set[str]:
    """The modules that have said `from sqlite3 import connect` already."""
    return {
        name
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), ModuleType) and module is not _sqlite
        # Any other way to ask would wake a module that is imported lazily.
        if object.__getattribute__(module, "__dict__").get("connect") is _sqlite.connect
    }


PATCHES = [
    *(
        Patch.of_client(module, "connect", _connect)
        for module in {"sqlite3", "sqlite3.dbapi2", *_importers()}
    ),
    Patch.of_client("aiosqlite.core", "Connection._execute", _hand_over),
]
