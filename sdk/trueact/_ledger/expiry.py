"""Removing finished records once their retention is over."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from trueact._core.errors import LedgerError
from trueact._core.logs import log
from trueact._ledger.damage import DamagedError
from trueact._ledger.pauses_and_reviews import PausedRun
from trueact._ledger.record import UNRESOLVED, Record, State, Stored
from trueact._ledger.tally import Tally

if TYPE_CHECKING:
    from trueact._ledger.interface import Ledger

_BATCH = 200
_INTERVAL = 600.0
_PATIENCE = 1.0  # For a sweep to stop. Its server may have hung.


class Sweeper:
    """Sweeps a ledger now and then, on a thread, for as long as it is in use."""

    is_wanted = False  # From a write until the ledger is closed.

    def __init__(self, ledger: "Ledger") -> None:
        self._ledger = ledger
        self.forget()

    def forget(self) -> None:
        self._at_work, self._due = threading.RLock(), 0.0

    def start_if_due(self) -> None:
        if self.is_wanted and (now := time.monotonic()) >= self._due:
            self._due = now + _INTERVAL
            with contextlib.suppress(RuntimeError):  # No thread is to be had. Leases come first.
                threading.Thread(target=self._sweep, name="trueact-sweep", daemon=True).start()

    def stop(self) -> None:
        self.is_wanted = False
        if self._at_work.acquire(timeout=_PATIENCE):
            self._at_work.release()

    def _sweep(self) -> None:
        with self._at_work:
            sweep_all(self._ledger, lambda: self.is_wanted)


def sweep_all(ledger: "Ledger", goes_on: Callable[[], bool] = lambda: True) -> None:
    stuck: set[str] = set()
    try:
        for _ in range(5000):
            if not goes_on() or sweep(ledger, stuck, goes_on) < _BATCH:
                return
            time.sleep(0.05)  # Leave room for real calls.
    except LedgerError:
        log("warning", "trueact.sweep_failed")


def sweep(
    ledger: "Ledger", stuck: set[str] | None = None, goes_on: Callable[[], bool] = lambda: True
) -> int:
    """Retire a batch of expired entries, and say how many were looked at.

    A damaged one may be a business key's only trace, so it stays. It is added to `stuck`, and the
    next batch starts after those.
    """
    stuck = set() if stuck is None else stuck
    expired = ledger.expired(_BATCH, len(stuck))
    for entry_id in expired:
        if not goes_on():
            break
        try:
            seen = ledger.read(entry_id)  # One at a time, since any may be large.
        except DamagedError as error:
            error.entry.warn()
            stuck.add(entry_id)
            continue
        # It may have been used again since it was listed.
        lifetime = seen.found.listing()[2] if seen.found else None
        if seen.found and lifetime is not None and seen.found.updated_at + lifetime <= seen.now:
            retire(ledger, seen.found)
    return len(expired)


def retire(ledger: "Ledger", record: Stored) -> bool:
    """Delete a finished record or cut it down to a tombstone, unless it is still needed."""
    if _is_needed(ledger, record):
        ledger.write(record, durable=False, whole=False)
        return False
    is_applied = record.state is State.APPLIED
    if isinstance(record, Record) and record.permanent and is_applied and not record.provisional:
        return ledger.write(_tombstone(record), durable=False).stored
    return ledger.delete(record)


def _is_needed(ledger: "Ledger", entry: Stored) -> bool:
    try:
        if isinstance(entry, Tally):
            return ledger.read(entry.pause).found is not None
        return isinstance(entry, Record) and _is_relied_on(ledger, entry)
    except DamagedError as error:  # The entry that would say cannot be read.
        error.entry.warn()
        return True


def _is_relied_on(ledger: "Ledger", record: Record) -> bool:
    if record.alias and ledger.read(record.alias).record:
        return True  # It is its run's only way to the call that it adopted.
    if record.run and ledger.read(PausedRun.id_of(record)).found:
        return True
    if any((saga := ledger.read(id).record) and saga.state in UNRESOLVED for id in record.sagas):
        return True
    parent = ledger.read(record.parent).record if record.parent else None
    if parent is None or parent.state is State.ADOPTED:
        return False
    # A rerun of the outer call would take a missing step for one that never ran.
    return not (parent.state is State.APPLIED and parent.caller_told and not parent.faked)


def _tombstone(record: Record) -> Record:
    return Record(
        id=record.id,
        version=record.version,
        namespace=record.namespace,
        tool=record.tool,
        state=record.state,
        fingerprint=record.fingerprint,
        generation=record.generation,
        key=record.key,
        step_prefix=record.step_prefix,
        stepped=record.stepped,
        first_sent_at=record.began_at,
        traits=record.traits,
        given_as=record.given_as,
        checked=record.checked and record.before is None and not record.withheld,
        released=record.released,
        caller_told=True,
        permanent=True,
    )
