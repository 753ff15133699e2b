"""`services.sql`: a marker row in the tool's own transaction says whether that was committed.

An attempt's record has a *ticket*, which names its marker. The marker speaks for one transaction
alone. So before any other write is sent, the ticket is taken off the record, durably, and the call
is then judged as a bare `@verified` would judge it.
"""

import contextlib
import os
import threading
import time
from dataclasses import replace
from typing import Any, cast

from trueact._core.errors import ConfigError, LedgerError
from trueact._core.logs import log_once
from trueact._core.policy import Policy, Service
from trueact._core.verdicts import Unknown
from trueact._engine.call import ToolCall
from trueact._engine.context import Frame, open_frame
from trueact._engine.outcomes import Attempt
from trueact._ledger.interface import Ledger
from trueact._ledger.note import Note
from trueact._ledger.record import Ending, Record
from trueact._runtime.runtimes import Job
from trueact._values.codec import decode, encode
from trueact._values.digest import digest
from trueact._wire import unwatched_clients
from trueact._wire.attempt import Wire
from trueact._wire.sql import is_pending
from trueact._wire.writes import unwatched
from trueact.services._sql_database import database_of
from trueact.services._sql_markers import KEPT_DAYS, Markers
from trueact.services._sql_writes import MarkedWrites

_TICKET = "wire.sql"
_NOT_NOTED = "The ledger could not note a write of this tool, so that write was not sent."
_DAY, _HOUR = 86400.0, 3600.0
RESTART_SECONDS = 3.0  # For each read. A commit is often lost because its server is restarting.


def sql(database: object, *, schema: str | None = None, one_write: bool = False) -> Policy:
    """For a tool whose work is one transaction on PostgreSQL or SQLite.

    ```python
    @verified(services.sql(engine, one_write=True))
    def place(order: str) -> None: ...
    ```

    `database` is a SQLAlchemy engine, a psycopg connection string, or a function that opens a
    psycopg connection. The table `trueact_markers` goes in `schema`, by default `public`.
    `one_write` says that the tool writes nothing after its commit, so that a call which was cut
    off there is done.
    """
    service = _Sql(Markers(database_of(database), schema), one_write)
    return Policy(service=service, postcondition=service.check)


class _Sql(Service):
    name = "services.sql()"

    def __init__(self, markers: Markers, one_write: bool) -> None:
        self.markers, self.check, self._one_write = markers, self._has_committed, one_write
        self._noted_at: dict[tuple[Ledger, str], float] = {}

    def before_arming(self, call: ToolCall) -> None:
        table = self.markers.known()
        _give(call.claim.record, (os.urandom(16).hex(), table.id if table else ""))

    def watcher(self, call: ToolCall) -> Wire:
        return _SqlWire(call, self)

    def can_check(self, call: ToolCall) -> bool:
        """Only after a failure. A marker cannot say that its rows are still there."""
        record, last = call.claim.record, call.last_attempt
        if _TICKET not in record.footprint or unwatched_clients.are_in_reach(call):
            return False
        if record.ending is Ending.NO_EFFECT:  # So that this caller may send it again.
            return last is not None and last.retryable
        # If the commit got its reply, the tool failed at something that came after it.
        is_lost = record.ending is Ending.AMBIGUOUS and not record.landed
        return record.doubt and (is_lost or record.ending is Ending.CUT_OFF)

    def note_that_it_goes_on(self, call: ToolCall) -> None:
        """This tool writes again after its commit, so a later call's marker proves only a part."""
        record, ledger = call.claim.record, cast(Ledger, call.claim.ledger)
        note, now = _note_of(record), time.monotonic()
        if now - self._noted_at.get((ledger, note.id), -_HOUR) >= _HOUR:
            with contextlib.suppress(LedgerError):  # The next call tries again.
                found = ledger.read(note.id).found
                ledger.write(replace(note, version=found.version if found else 0), durable=True)
                self._noted_at[ledger, note.id] = now

    def _has_committed(self) -> bool | Unknown:
        call = cast(ToolCall, cast(Frame, open_frame())._call())
        record, ledger = call.claim.record, cast(Ledger, call.claim.ledger)
        attempt, table = decode(record.footprint[_TICKET])
        has_committed, table_now = self.decide(attempt, RESTART_SECONDS * record.doubt)
        if has_committed:
            note = ledger.read(_note_of(record).id).found
            if note and note.updated_at > record.began_at - KEPT_DAYS * _DAY:
                return Unknown("its first transaction was committed, and the tool has more writes")
            if not self._one_write:
                return Unknown(
                    "its transaction was committed, and the tool may have had more to do. If it"
                    " writes nothing after that, say one_write=True"
                )
            return True
        if table not in ("", table_now):  # With none, the tool's body had not begun.
            return Unknown("the table trueact_markers, or a view, is not what this call knew")
        if call.claim.age() > (KEPT_DAYS - 1) * _DAY:
            return Unknown("the call is so old that its marker may have been deleted")
        return False

    def decide(self, attempt: str, patience: float) -> tuple[bool, str]:
        give_up = time.monotonic() + patience
        while True:
            try:
                return self.markers.decide(attempt)
            except Exception as error:
                if isinstance(error, ConfigError) or time.monotonic() >= give_up:
                    raise
            time.sleep(0.2)


class _SqlWire(Wire):
    writes_type = MarkedWrites
    _writes: MarkedWrites
    _has_begun = _has_other = _is_noted = False

    def __init__(self, call: ToolCall, service: _Sql) -> None:
        super().__init__(call)
        self._service, self._lock = service, threading.RLock()
        self._ticket: tuple[str, str] = decode(call.claim.record.footprint[_TICKET])
        self._writes.note_other, self._writes.has_committed = self._note_other, self._has_committed
        self._writes.forget_table = service.markers.forget

    async def attempt(self, send: Job[Any]) -> Any:
        markers, writes, call = self._service.markers, self._writes, self._call
        with unwatched():
            table = markers.known() or await call.runtime.call(markers.prepare, False)
            if table.id != self._ticket[1]:
                self._ticket = self._ticket[0], table.id
                _give(call.claim.record, self._ticket)
                if not call.claim.save_midway():
                    raise LedgerError(_NOT_NOTED)
        writes.marker, writes.places = markers.insert(self._ticket[0]), table.places
        writes.views, self._has_begun = table.views, True
        try:
            return await super().attempt(send)
        except ConnectionError:
            if self._has_held_back and self._has_other and not self._is_noted:
                raise LedgerError(_NOT_NOTED) from None
            raise

    def ending(self, attempt: Attempt) -> Attempt:
        writes, call = self._writes, self._call
        is_in_flight = writes.commit is not None and writes.commit.fate is None
        if is_pending(writes) and not is_in_flight:  # Whoever commits that will add no marker.
            self._note_other()
        if call.steps is not None and writes.has_marked:
            self._service.note_that_it_goes_on(call)
        attempt = super().ending(attempt)
        # A connection's context may keep `writes` for hours, and that must not keep the call.
        writes.note_other = writes.has_committed = lambda: False
        may_be_checked = not self._has_other and attempt.ending is not Ending.RETURNED
        _give(call.claim.record, self._ticket if may_be_checked else None)
        if not self._has_begun and attempt.error is not None:
            is_passing = not isinstance(attempt.error, ConfigError)
            return replace(attempt, ending=Ending.NO_EFFECT, retryable=is_passing)
        if may_be_checked and self._has_begun and not writes.has_marked:
            writes.await_a_late_commit()
        return attempt

    def _has_committed(self) -> bool:
        with contextlib.suppress(Exception):  # The tool gets its error, and the engine asks again.
            return self._service.decide(self._ticket[0], RESTART_SECONDS)[0]
        return False

    def _note_other(self) -> bool:
        call = self._call
        with self._lock, unwatched():
            if self._writes.has_marked:
                self._service.note_that_it_goes_on(call)
            if not self._is_noted:
                self._has_other = True
                _give(call.claim.record, None)
                self._is_noted = call.claim.save_midway()
                advice = (
                    "It writes outside one transaction on its database, so a lost reply needs a"
                    " person. Turn autocommit off, or make each write a @verified step. A query"
                    " that calls a function may write too."
                )
                log_once("trueact.write_not_marked", tool=call.tool.label, advice=advice)
            return self._is_noted


def _give(record: Record, ticket: tuple[str, str] | None) -> None:
    rest = {name: text for name, text in record.footprint.items() if name != _TICKET}
    record.footprint = rest if ticket is None else {**rest, _TICKET: encode(ticket)}


def _note_of(record: Record) -> Note:
    name = digest("writes after its commit", record.namespace, record.tool)
    return Note(name, namespace=record.namespace, text=record.tool)
