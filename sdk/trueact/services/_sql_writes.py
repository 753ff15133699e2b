"""Choosing the one commit of an attempt that takes its marker, and noticing every other write."""

import time
from collections.abc import Callable, Hashable

from trueact._wire.sql import Marking
from trueact._wire.writes import Fate, HeldBack, Write

_LATE_SECONDS = 600.0


class MarkedWrites(Marking):
    """Its watcher fills in the first five."""

    marker = ""
    places: set[Hashable]
    note_other: Callable[[], bool]  # `False`: that is not on disk, so the write must not go.
    has_committed: Callable[[], bool]
    forget_table: Callable[[], None]

    _offered: Write | None = None
    _is_open, _has_other_effects = True, False
    _late_until = 0.0

    @property
    def has_marked(self) -> bool:
        return self.commit is not None and not self.commit.did_nothing

    @property
    def is_open(self) -> bool:
        return self._is_open or time.monotonic() < self._late_until

    @is_open.setter
    def is_open(self, value: bool) -> None:
        self._is_open = value

    @property
    def has_other_effects(self) -> bool:
        return self._has_other_effects

    @has_other_effects.setter
    def has_other_effects(self, value: bool) -> None:
        """A file or a process is heard of just before it is written or started."""
        if value and not self._has_other_effects:
            self.commits_unmarked()
        self._has_other_effects = value

    def await_a_late_commit(self) -> None:
        """A thread or task of a failed attempt may still commit, and must then meet the check."""
        self._late_until, self.holds_back = time.monotonic() + _LATE_SECONDS, False

    def marker_for(self, commit: Write, place: Hashable) -> str | None:
        if self.has_marked or place not in self.places:
            return None
        self._offered = commit
        return self.marker

    def recover(self) -> bool:
        if not (self.commit and self.has_committed()):
            return False
        self.commit.fate = Fate.LANDED
        return True

    def marker_failed(self, error: BaseException) -> None:
        error.add_note("The marker row of services.sql() was not stored, so nothing was committed.")
        self.forget_table()

    def commits_unmarked(self) -> None:
        if self._is_open and not self.note_other():
            raise self._held_back("The ledger could not note this write, so it was not sent.")

    def begin(self, write: Write, is_http: bool = False) -> Write | None:
        is_marked = write is self._offered
        if not (is_marked or self._is_open) or super().begin(write, is_http) is None:
            return None
        if is_marked:
            self.commit, self._late_until = write, 0.0
            return write
        try:
            self.commits_unmarked()
        except HeldBack:
            write.fate = Fate.UNSENT
            raise
        return write

    def never_sent(self, write: Write, fate: Fate = Fate.UNSENT) -> None:
        super().never_sent(write, fate)
        if write.fate is Fate.LANDED and self._is_open:  # It is too late to hold it back.
            self.note_other()
