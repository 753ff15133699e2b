"""Renewing the leases of one ledger's claims.

It runs on its own thread, so a lease outlasts a blocked event loop. Callers take no lock here and
use only steps that are written in C, so Ctrl-C can leave nothing half done.
"""

import _thread
import contextlib
import math
import queue
import threading
import time
import weakref
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trueact._core.errors import LedgerError
from trueact._core.forking import in_child
from trueact._core.logs import log
from trueact._ledger.record import BEATS_PER_LEASE, Record, Stored

if TYPE_CHECKING:
    from trueact._ledger.interface import Ledger

_RETRY_SECONDS = 0.1
_CONTENDED_SECONDS = 0.005
_IDLE_SECONDS = 2.0


class Behind(LedgerError):
    """No claim was written, as the leases that this process has already are at risk."""


@dataclass(slots=True)
class _Lease:
    claim: Record  # As its owner wrote it.
    stored: Record  # As the ledger last had it, under that owner.
    beat: float
    renewed: float  # When the renewal that was last stored began.
    quiet: float = 0.0  # How long to leave it out of rounds that others need.


class Heartbeat:
    def __init__(self, ledger: "Ledger") -> None:
        self._ledger = ledger
        self.forget()
        _heartbeats.add(self)

    def forget(self) -> None:
        self._leases: dict[str | None, _Lease] = {}
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._running = threading.Lock()  # Only ever taken by the thread that beats.
        self._wakes_at = math.inf  # Also while the thread is deciding when to wake.
        self._behind_at = math.inf
        self._failure: str | None = None  # Why the last renewal failed, if it did.

    def keep(self, record: Record) -> None:
        """Renew the claim that was just written, until `drop`. Nobody may change `record`."""
        now, beat = time.monotonic(), record.lease / BEATS_PER_LEASE
        self._leases[record.owner] = _Lease(record, record, beat, now)
        self._ledger.sweeper.is_wanted = True
        if now + beat < self._wakes_at:
            self._nudges.put(None)
            if not self._running.locked():
                _thread.start_new_thread(self._start, ())

    def drop(self, owner: str | None) -> None:
        self._leases.pop(owner, None)

    def keeps(self, owner: str | None) -> bool:
        return owner in self._leases

    def admit(self, owner: str | None) -> None:
        """Refuse a new owner while some lease is half gone: more claims would only lose more."""
        if time.monotonic() > self._behind_at and self._leases and owner not in self._leases:
            raise Behind(
                f"This process is behind in renewing the leases of its {len(self._leases)} calls"
                " in flight, so it starts no more. "
                + (self._failure or "Make fewer calls at once, or set a longer lease.")
            )

    def _start(self) -> None:
        if self._running.acquire(blocking=False):
            try:  # Debuggers and logs know only the threads that `threading` made.
                threading.Thread(target=self._run, name="trueact-heartbeat", daemon=True).start()
            except RuntimeError:
                self._run()

    def _run(self) -> None:
        while True:
            try:
                self._beat_until_idle()
            finally:
                self._wakes_at = self._behind_at = math.inf
                self._running.release()
            # A `keep` that came while this was ending has started no thread.
            if not (self._leases and self._running.acquire(blocking=False)):
                return

    def _beat_until_idle(self) -> None:
        self._ledger.sweeper.start_if_due()
        while leases := self._wait():
            now = time.monotonic()
            if any(now >= each.renewed + each.beat for each in leases):
                # All but those just renewed go too, so that they share one round trip a beat.
                self._try_to_renew([each for each in leases if now >= each.renewed + each.quiet])
            self._ledger.sweeper.start_if_due()

    def _wait(self) -> list[_Lease]:
        """Until a lease is due, or a new one may be due sooner."""
        while not self._nudges.empty():
            self._nudges.get()
        now = time.monotonic()
        dues = [each.renewed + each.beat for each in self._look()]
        self._wakes_at = min([now + _IDLE_SECONDS, *dues])
        with contextlib.suppress(queue.Empty):
            self._nudges.get(timeout=max(0.0, self._wakes_at - time.monotonic()))
        self._wakes_at = math.inf  # First, so that a `keep` which is not seen next nudges us.
        return self._look()

    def _look(self) -> list[_Lease]:
        leases = list(self._leases.copy().values())
        self._behind_at = min((each.renewed + 2 * each.beat for each in leases), default=math.inf)
        return leases

    def _try_to_renew(self, leases: list[_Lease]) -> None:
        began = time.monotonic()
        try:
            self._renew(leases, began)
            self._failure = None
            if any(each.renewed < began for each in leases):
                time.sleep(_CONTENDED_SECONDS)
        except Exception as error:
            if self._failure is None:
                log("warning", "trueact.lease_not_renewed", error=type(error).__name__)
            self._failure = str(error) if isinstance(error, LedgerError) else type(error).__name__
            time.sleep(min(_RETRY_SECONDS, *(each.beat for each in leases)))

    def _renew(self, leases: list[_Lease], began: float) -> None:
        """What is left unrenewed stays due, and goes with the next round."""
        lapsed = []
        now, answers = self._ledger.renew([each.stored for each in leases])
        for lease, answer in zip(leases, answers, strict=True):
            if isinstance(answer, int):
                lease.stored = lease.stored.copy() if lease.stored is lease.claim else lease.stored
                lease.stored.stamp(answer, now)
                lease.renewed, lease.quiet = began, lease.beat / 2
            elif (wanted := self._wanted(lease, answer)) is None:
                # Lost for now. It is asked about again a beat later.
                lease.renewed, lease.quiet = began, lease.beat / 2
            elif wanted is answer:
                lease.stored = wanted
            else:
                lapsed.append((lease, wanted))
        next_round = began + min(each.beat for each in leases)
        for lease, wanted in lapsed:
            if self._leases.get(lease.claim.owner) is lease:
                asked = time.monotonic()
                if (reply := self._ledger.take_back(wanted)).stored:
                    wanted.stamp(reply.version, reply.now)
                    lease.stored, lease.renewed = wanted, asked
                if time.monotonic() > next_round:
                    return

    def _wanted(self, lease: _Lease, found: Stored | None) -> Record | None:
        is_kept = self._leases.get(lease.claim.owner) is lease
        return renewal(found, lease.claim) if is_kept and isinstance(found, Record) else None


def renewal(found: Record, claim: Record) -> Record | None:
    """What a heartbeat for `claim` should write over `found`, or `None` if the claim is lost."""
    if found.owner == claim.owner:
        return found
    if claim.ending is None and claim.attempts and found.yields_to(claim):
        # The lease lapsed but the attempt never ended, and nobody has sent since: take it back.
        return replace(claim, version=found.version, history=found.history, sagas=found.sagas)
    return None


def is_only_renewed(found: Record, claim: Record) -> bool:
    """Whether `found` is `claim`, with nothing changed since but its lease."""
    return found.version != claim.version and found.progress() == claim.progress()


def _forget_all() -> None:
    for heartbeat in _heartbeats:
        heartbeat.forget()
        heartbeat._ledger.sweeper.forget()


_heartbeats: weakref.WeakSet[Heartbeat] = weakref.WeakSet()
in_child(_forget_all)
