"""The call that is running here: what its code sees through `current`, and what its steps need."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import Any

from trueact._call import Call
from trueact._errors import ConfigError
from trueact._record import Record


@dataclass(frozen=True, slots=True)
class Current:
    """What a tool and its callbacks know about the call that they serve."""

    key: str
    attempt: int
    before: Any
    first_sent_at: datetime


@dataclass(slots=True, eq=False)
class Frame:
    """One execution of a tool's body, or of one of its callbacks."""

    record: Record
    describe: Callable[[], Current]
    outer: "Frame | None"
    on_step: Callable[[bool, BaseException | None], None]  # Whether it may have had an effect.
    is_check: bool = False  # A callback that only reads. Calls made from it are not steps.
    is_recorded: bool = True
    follower: Record | None = None
    between_steps: Callable[[], None] | None = None
    is_open: bool = True
    steps_done: int = 0
    _places: set[tuple[str, int]] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def take_place(self, step: str) -> int:
        """This step's position among identical ones."""
        with self._lock:
            place = next(n for n in count() if (step, n) not in self._places)
            self._places.add((step, place))
            return place

    def give_back(self, step: str, place: int) -> None:
        """After a failure, the next identical step is a repeat of it and not another one."""
        with self._lock:
            self._places.discard((step, place))

    def lineage(self) -> "Iterator[Frame]":
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.outer


@dataclass(slots=True, eq=False)
class Dispatch:
    """A framework's handling of one request from the model."""

    tool: str
    calls: list[Call] = field(default_factory=list)  # The last to end is the tool's own.
    is_open: bool = True


dispatching: ContextVar[Dispatch | None] = ContextVar("trueact_dispatch", default=None)
_frame: ContextVar[Frame | None] = ContextVar("trueact_frame", default=None)

# The id that the model gave its request. An integration sets it around the framework's dispatch.
model_call_id: ContextVar[str | None] = ContextVar("trueact_model_call_id", default=None)


def current() -> Current:
    """The running call's `key`, `attempt`, `before` and `first_sent_at`."""
    frame = _frame.get()
    if frame is None:
        raise ConfigError(
            "current() works only inside a @verified tool, its postcondition, its `before` or its"
            " `repair`. To use it on another thread, run that through contextvars.copy_context()."
        )
    return frame.describe()


def open_frame() -> Frame | None:
    """The enclosing call, unless this is a task that has outlived it."""
    frame = _frame.get()
    return frame if frame is not None and frame.is_open else None


@contextlib.contextmanager
def entered(frame: Frame) -> Iterator[None]:
    token = _frame.set(frame)
    try:
        yield
    finally:
        frame.is_open = False
        with contextlib.suppress(ValueError):  # A dropped coroutine is closed in another context.
            _frame.reset(token)
