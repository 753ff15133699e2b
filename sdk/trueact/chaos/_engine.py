"""Whether chaos is on, and whether a fault fires."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from trueact._digest import digest
from trueact._errors import ConfigError
from trueact._forking import in_child
from trueact._settings import chaos_allowed, note_for_trial, variable
from trueact._telemetry.logs import log, log_once
from trueact.chaos._faults import Where
from trueact.chaos._spec import Fault, parse
from trueact.models._reply import Reply

_lock = threading.RLock()
_injected: list["Chaos"] = []
_from_environment: dict[tuple[str, str], "Chaos"] = {}


class Chaos:
    """A spec in force. `fired` has the name of each fault that has fired, in order."""

    def __init__(self, spec: str, seed: int) -> None:
        if not isinstance(seed, int):
            raise ConfigError("A chaos seed is a whole number.")
        self.fired: list[str] = []
        self._faults = parse(spec)
        self._spec, self._seed = spec, seed
        self._chances: Counter[object] = Counter()
        self._last_reply: Reply | None = None
        # By conversation and what the user wrote: what the model gets, and a later correction.
        self._heard: dict[tuple[str, str], tuple[str, str]] = {}

    def _announce(self) -> None:
        if self._faults:
            advice = "CHAOS IS ON: calls to tools or models will fail on purpose."
            log("warning", "trueact.chaos_on", advice=advice, spec=self._spec, seed=self._seed)

    def _candidates(self, names: Sequence[str], *where: Where) -> list[tuple[int, Fault]]:
        return [
            (position, fault)
            for position, fault in enumerate(self._faults)
            if fault.kind.where in where and any(fnmatchcase(name, fault.tool) for name in names)
        ]

    def _note(self, fault: Fault, **target: str) -> str:
        """The fault has fired."""
        name = fault.alias or fault.kind.name
        self.fired.append(name)
        note_for_trial("fired", name)
        log("info", "trueact.chaos_fired", fault=name, **target)
        return name

    def _draw(self, position: int, fault: Fault, call: str) -> bool:
        """Take one of the fault's chances to fire."""
        with _lock:
            # A draw depends on the call and its own count, so other calls cannot shift it.
            counter = position if fault.p is None else (position, call)
            self._chances[counter] += 1
            chance = self._chances[counter]
        if fault.p is not None:
            return (
                int(digest(self._seed, fault.kind.name, fault.tool, call, chance), 16)
                < fault.p * 2**128
            )
        if fault.times is not None:
            return chance <= fault.times
        return fault.at in (None, chance)


@contextlib.contextmanager
def inject(spec: str, seed: int = 1) -> Iterator[Chaos]:
    """Put `spec` in force for the whole process, over `TRUEACT_CHAOS`, within the block."""
    chaos = Chaos(spec, seed)
    if chaos_allowed():
        chaos._announce()
    _injected.append(chaos)
    try:
        yield chaos
    finally:
        _injected.remove(chaos)


def active_chaos() -> Chaos | None:
    spec, innermost = variable("TRUEACT_CHAOS"), _injected[-1:]
    if not spec and not innermost:
        return None
    if not chaos_allowed():
        log_once("trueact.chaos_locked_off", advice="configure(chaos=False) keeps chaos off.")
        return None
    if innermost:
        return innermost[0]
    setting = spec, variable("TRUEACT_CHAOS_SEED") or "1"
    with _lock:
        if setting not in _from_environment:
            try:
                seed = int(setting[1])
            except ValueError:
                raise ConfigError("TRUEACT_CHAOS_SEED must be a whole number.") from None
            _from_environment.clear()
            _from_environment[setting] = Chaos(spec, seed)
            _from_environment[setting]._announce()
        return _from_environment[setting]


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


in_child(_renew_lock)
