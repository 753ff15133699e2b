"""Removing finished records once their retention is over."""

import time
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


def sweep_all(ledger: "Ledger") -> None:
    stuck: set[str] = set()
    try:
        for _ in range(5000):
            if sweep(ledger, stuck) < _BATCH:
                return
            time.sleep(0.05)  # Leave room for real calls.
    except LedgerError:
        log("warning", "trueact.sweep_failed")


def sweep(ledger: "Ledger", stuck: set[str] | None = None) -> int:
    """Retire a batch of expired entries, and say how many were looked at.

    A damaged one may be a business key's only trace, so it stays. It is added to `stuck`, and the
    next batch starts after those.
    """
    stuck = set() if stuck is None else stuck
    expired = ledger.expired(_BATCH, len(stuck))
    for entry_id in expired:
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
