"""SQL transactions, whichever driver runs them. The write is the commit, if a row was changed."""

import contextlib
import re
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, cast
from weakref import WeakKeyDictionary

from trueact import _failures
from trueact._failures import kinds
from trueact._failures.fields import attribute
from trueact._wire.sql_text import Kind, may_hide_a_write, meaning_of, question_about
from trueact._wire.writes import BYSTANDERS, Fate, HeldBack, Write, Writes, unwatched

# "Exists already" and "refers to nothing", which tools often handle. A failed check is neither.
_EXPECTED_STATES = ("23505", "23503", "23P01", "42701", "42710", "42P04")
_EXPECTED_WORDS = re.compile(r"(?i)unique constraint|duplicate|already exists|foreign key")
_ON_PURPOSE = re.compile(r"(?i)rollback$|dry_?run")
_BUSY_STATES = ("40001", "40P01", "55P03")
_STATE_PATHS = ("sqlstate", "orig.sqlstate", "orig.pgcode", "__cause__.sqlstate")
_FAILURE = "sql", "failure"

_withdrawing = threading.Lock()


@dataclass(slots=True)
class Transaction:
    """What one attempt has done on one connection. Holding that would keep its locks alive."""

    host: str
    path: str
    is_own: bool = False  # The connection was opened in this attempt, and likely ends with it.
    has_changes: bool = False
    may_have_changes: bool = False  # By a function or a trigger. Kept only for a `Marking`.
    is_aborted: bool = False  # Kept only for a driver that cannot be asked.
    was_expected: bool | None = None  # Of the last statement's error, if it had one.
    refusal: Write | None = None
    savepoints: dict[str, bool] = field(default_factory=dict)
    left_open: list[Write] = field(default_factory=list)
    needless: set[str] = field(default_factory=set)  # Questions whose answer will stay "no".

    def write(self) -> Write:
        return Write("COMMIT", self.host, self.path)


class Marking(Writes):
    """The writes of an attempt that puts a marker row into its transaction."""

    commit: Write | None = None  # The last that took the marker.
    views: Collection[str] = ()  # In lower case, what may write when it is only read.

    def has_lost(self, earlier: Write | None) -> bool:
        """Whether a marked commit since that one has got no reply."""
        return self.commit is not earlier and cast(Write, self.commit).fate is Fate.UNKNOWN

    def recover(self) -> bool:
        """Whether it was made all the same, so that the tool can go on. It blocks."""
        raise NotImplementedError

    def marker_for(self, commit: Write, place: Hashable) -> str | None:
        """The SQL to run just before this commit, if it is the one to be marked."""
        raise NotImplementedError

    def commits_unmarked(self) -> None:
        """Something will be committed that `begin` does not hear of."""
        raise NotImplementedError

    def marker_failed(self, error: BaseException) -> None:
        raise NotImplementedError


class Statement:
    """Entered round a statement, a commit or a rollback. Each driver answers the questions."""

    marker: str | None = None  # Once entered: what the driver must run first, within `marking`.
    counts_triggers = False  # Whether `rows` includes what those have changed.

    def __init__(self, writes: Writes, connection: Any, text: str) -> None:
        self.writes, self.connection, self.meaning = writes, connection, meaning_of(text)
        known = writes.notes.get(__name__) or writes.notes.setdefault(__name__, WeakKeyDictionary())
        transactions = cast("WeakKeyDictionary[Any, Transaction]", known)
        if connection not in transactions:
            transactions[connection] = Transaction(*self.address())
        self.transaction = transactions[connection]
        self._write: Write | None = None
        self._text = text

    def address(self) -> tuple[str, str]:
        raise NotImplementedError

    def commits_at_once(self) -> bool:
        raise NotImplementedError

    def is_in_transaction(self) -> bool:
        raise NotImplementedError

    def is_doomed(self) -> bool:
        """Whether nothing can be committed any more: PostgreSQL then rolls back without a word."""
        raise NotImplementedError

    def rows(self) -> int:
        """How many it changed, or -1 if nobody knows."""
        raise NotImplementedError

    def sever(self) -> Exception:
        """End the transaction as a lost connection would, and give the driver's error for that."""
        raise NotImplementedError

    def place(self) -> Hashable:
        """Tells its database from any other. `None` if this commit could not take a marker."""
        raise NotImplementedError

    def only_seems_to_commit(self) -> bool:
        """Whether the driver will open a transaction after all."""
        return False

    def is_in_doubt(self, error: BaseException) -> bool:
        return kinds.is_ambiguous(error)

    def is_partly_done(self) -> bool:
        return False

    def __enter__(self) -> None:
        meaning, transaction = self.meaning, self.transaction
        self._kind, self._is_write = meaning.kind, meaning.is_write
        if self._is_write and not self._counts():
            self._kind, self._is_write = Kind.OTHER, False
        if self._kind is Kind.COMMIT and self.is_doomed():
            self._kind = Kind.ROLLBACK
        if self._kind is Kind.COMMIT and transaction.has_changes:
            self._begin()
        elif self._is_write:
            self.writes.hold_back(transaction.write())  # Before it takes any lock.
            if (meaning.has_commit or self.commits_at_once()) and not self.is_doomed():
                self._begin()
        elif isinstance(self.writes, Marking):
            self._heed_hidden_writes(self.writes)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        transaction = self.transaction
        if error is not None:
            self._failed(error)
        elif self._kind is Kind.ROLLBACK:
            self._rolled_back(to=False)
            self._close()
        elif self._kind is Kind.ROLLBACK_TO:
            saved = transaction.savepoints.get(self.meaning.savepoint, transaction.has_changes)
            self._rolled_back(to=saved)
        elif self._kind is Kind.SAVEPOINT:
            transaction.savepoints[self.meaning.savepoint] = transaction.has_changes
        else:
            self._succeeded()

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """Nothing may commit a transaction whose marker is not known to be in it."""
        try:
            with unwatched():
                yield
        except BaseException as error:
            cast(Write, self._write).fate = Fate.UNSENT
            self._write, self._kind = None, Kind.ROLLBACK
            self._close()
            self.sever()
            cast(Marking, self.writes).marker_failed(error)
            raise

    async def ask_postgres(self, run: Callable[..., Awaitable[Any]]) -> None:
        """Once it has run, since a view, a trigger or a rule may write and count no row.

        `run` takes statements, and gives the row of the one that has any.
        """
        transaction, writes = self.transaction, self.writes
        if transaction.has_changes or not writes.holds_back or isinstance(writes, Marking):
            return
        if self._kind is not Kind.ROWS or self.rows() != 0:
            return
        if (question := question_about(self._text)) is None or question in transaction.needless:
            return
        is_open = self.is_in_transaction()
        guarded = "SAVEPOINT trueact", question, "RELEASE trueact"
        with unwatched():
            try:
                can_write, has_written = await (run(*guarded) if is_open else run(question))
            except Exception as error:  # Other servers speak PostgreSQL's protocol too.
                can_write = has_written = self.is_in_doubt(error)
                if is_open:
                    with contextlib.suppress(Exception):  # The tool will meet a lost connection.
                        await run("ROLLBACK TO trueact", "RELEASE trueact")
        if can_write:  # After a commit, the server no longer knows.
            transaction.has_changes = has_written or not is_open
        else:
            transaction.needless.add(question)

    def _heed_hidden_writes(self, writes: Marking) -> None:
        """A commit with no write in sight takes no marker, so a missing marker proves nothing."""
        transaction, is_commit = self.transaction, self._kind is Kind.COMMIT
        may_hide = transaction.host != "sqlite" and may_hide_a_write(self._text, writes.views)
        if may_hide and self._counts():
            transaction.may_have_changes = True
            is_commit = is_commit or self.commits_at_once()
        if is_commit and transaction.may_have_changes:
            writes.commits_unmarked()
            transaction.may_have_changes = False

    def _counts(self) -> bool:
        if "greenlet" in sys.modules and any(map(BYSTANDERS.__getitem__, _awaiting_modules())):
            return False
        return self.writes.counts(self.transaction.write())

    def _begin(self) -> None:
        self._end_doubt()
        write = self.transaction.write()
        if isinstance(self.writes, Marking):
            if self._kind is Kind.COMMIT:
                self.marker = self.writes.marker_for(write, self.place())
            elif self.only_seems_to_commit():
                return
        try:
            self._write = self.writes.begin(write)
        except HeldBack:
            self._close()
            self.sever()  # Or whoever commits next would commit the duplicate.
            raise
        if self._write is None:  # A bystander commits, and takes the tool's changes along.
            self.writes.has_other_effects, self.marker = True, None
        elif self._write.is_dropped:
            self._write.fate = Fate.UNKNOWN
            self._close()
            raise self.sever()

    def _succeeded(self) -> None:
        transaction, write = self.transaction, self._write
        transaction.was_expected = None
        if self._is_write:
            transaction.has_changes |= self._kind is Kind.WRITE or self.rows() != 0
            if isinstance(self.writes, Marking) and write is None and not transaction.has_changes:
                transaction.may_have_changes |= not self.counts_triggers
            self.writes.notes.pop(_FAILURE, None)
            if transaction.refusal is not None:  # The tool has found another way.
                transaction.refusal.may_be_expected = True
        if not transaction.has_changes or (self._kind != Kind.COMMIT and self.is_in_transaction()):
            if write is not None:
                _withdraw(self.writes, write)
            return
        self._close()
        if write is None:  # Something else has committed, as releasing SQLite's savepoint does.
            self.writes.never_sent(transaction.write(), Fate.LANDED)
        elif self.writes.end(write, Fate.LANDED):
            raise self.sever()

    def _failed(self, error: BaseException) -> None:
        transaction, write = self.transaction, self._write
        is_lost = self.is_in_doubt(error) or _failures.is_interruption(error)
        transaction.was_expected = _is_expected(error)
        is_for_now = is_lost or _state(error) in _BUSY_STATES or "is locked" in _words(error)
        fate = Fate.UNSENT if is_for_now else Fate.REJECTED
        if write is not None:
            fate = Fate.UNKNOWN if is_lost else fate
            write.fate = Fate.LANDED if self.is_partly_done() else fate
        elif self._is_write or (is_lost and transaction.has_changes):
            self.writes.never_sent(write := transaction.write(), fate)
        elif is_lost and self._kind is not Kind.ROLLBACK:
            unreached(self.writes, type(self).__module__, transaction.host, transaction.path)
        if write is not None:
            write.may_be_expected, transaction.refusal = transaction.was_expected, write
        if is_lost or not self.is_in_transaction():
            self._close()
        elif write is not None and self._kind is Kind.COMMIT and not transaction.is_own:
            # SQLite keeps the changes of a failed commit, so a second run would add to them.
            kept = Write("BEGIN", transaction.host, transaction.path)
            self.writes.never_sent(kept, Fate.LANDED)
            write.fate, transaction.left_open = Fate.UNKNOWN, [kept, write]

    def _rolled_back(self, to: bool) -> None:
        transaction = self.transaction
        if transaction.has_changes and not to:
            verdicts = transaction.was_expected, self.writes.notes.pop(_FAILURE, None), _in_hand()
            write = transaction.write()
            write.may_be_expected = next((bool(v) for v in verdicts if v is not None), True)
            self.writes.never_sent(write, Fate.REJECTED)
        transaction.has_changes, transaction.was_expected = to, None

    def _close(self) -> None:
        self._end_doubt()
        self.transaction.has_changes = self.transaction.may_have_changes = False
        self.transaction.savepoints.clear()

    def _end_doubt(self) -> None:
        while self.transaction.left_open:
            self.transaction.left_open.pop().fate = Fate.UNSENT


def is_pending(writes: Writes) -> bool:
    """Whether the tool has changed rows, and left the commit to its caller."""
    transactions = cast("dict[Any, Transaction]", writes.notes.get(__name__, {})).values()
    changed = (each for each in transactions if each.has_changes or each.may_have_changes)
    return any(each.was_expected is None for each in changed)


def unreached(writes: Writes, driver: str, host: str, path: str) -> None:
    """Note that there is no connection. It stands until that driver has made one."""
    writes.never_sent(write := Write("CONNECT", host, path))
    cast(list[Write], writes.notes.setdefault(("unreached", driver), [])).append(write)


def reached(writes: Writes, driver: str) -> None:
    for write in cast(list[Write], writes.notes.pop(("unreached", driver), [])):
        _withdraw(writes, write)


def remember_failure(writes: Writes) -> None:
    """For a rollback that will run on another thread or greenlet, which cannot see the error."""
    if (was_expected := _in_hand()) is not None:
        writes.notes[_FAILURE] = was_expected


def _withdraw(writes: Writes, write: Write) -> None:
    write.fate = Fate.UNSENT
    with _withdrawing:  # Others only append, so its place cannot change.
        places = reversed(range(len(writes.all)))  # It is nearly always the last.
        if (place := next((at for at in places if writes.all[at] is write), None)) is not None:
            del writes.all[place]


def _in_hand() -> bool | None:
    """Whether the error that the tool is handling was expected. Its caller's does not count."""
    error = sys.exception()
    if error is None or error.__traceback__ is None:
        return None
    return _is_expected(error) if error.__traceback__.tb_frame in _up(sys._getframe()) else None


def _is_expected(error: BaseException) -> bool:
    if state := _state(error):
        return state in _EXPECTED_STATES or "Duplicate" in _words(error)
    return bool(_ON_PURPOSE.search(type(error).__name__) or _EXPECTED_WORDS.search(_words(error)))


def _state(error: BaseException) -> object:
    return next(filter(None, (attribute(error, path) for path in _STATE_PATHS)), None)


def _words(error: BaseException) -> str:
    """The database's own message. SQLAlchemy's adds the statement."""
    given = attribute(error, "orig.args") or error.args
    return " ".join(each for each in given if isinstance(each, str))


def _awaiting_modules() -> Iterator[object]:
    """SQLAlchemy's async API works in a greenlet, whose stack does not lead to its caller."""
    parent = sys.modules["greenlet"].getcurrent().parent
    return (frame.f_globals.get("__name__") for frame in _up(getattr(parent, "gr_frame", None)))


def _up(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame.f_globals.get("__name__") != "trueact._engine.attempt":
        yield frame
        frame = frame.f_back
