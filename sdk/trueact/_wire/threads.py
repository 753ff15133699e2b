"""Following an attempt into the threads that it starts. Tasks follow by themselves."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from trueact._core.patches import Patch
from trueact._failures.witness import running
from trueact._wire.writes import BYSTANDERS, Writes, unwatched, watching


def _start(wrapped: Any, thread: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is not None and not BYSTANDERS.are_calling():
        thread.run = functools.partial(_run, writes, thread, thread.run)
        writes.has_given_up |= bool(writes.left_running)
    return wrapped(*args, **kwargs)


def _join(wrapped: Any, thread: Any, args: Any, kwargs: Any) -> Any:
    wrapped(*args, **kwargs)
    if (writes := watching()) is not None:
        _waited_for(writes, thread, is_running=thread.is_alive())


def _run(writes: Writes, thread: threading.Thread, run: Callable[[], None]) -> None:
    vars(thread).pop("run", None)  # Or else the thread would refer to itself, and outlive its use.
    writes.threads.add(threading.get_ident())
    try:
        _in_attempt(writes, run)
    finally:
        writes.threads.discard(threading.get_ident())


def _submit(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is None or not args:
        return wrapped(*args, **kwargs)
    is_its_own = not BYSTANDERS.are_calling()
    writes.has_given_up |= is_its_own and bool(writes.left_running)
    job = functools.partial(_in_attempt, writes, args[0]) if is_its_own else args[0]
    with unwatched():  # A thread that the pool starts now will serve other callers too.
        future = wrapped(job, *args[1:], **kwargs)
    if is_its_own and type(future) is Future:
        future.__class__, future.trueact_writes = _Awaited, writes  # type: ignore[attr-defined]
    return future


class _Awaited(Future[Any]):
    """Hears when the tool stops waiting for it. `asyncio.wait_for` does so by `cancel`."""

    trueact_writes: Writes

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(timeout)
        finally:
            _waited_for(self.trueact_writes, self, is_running=not self.done())
            del self  # As the base class does, or its error's traceback would lead back to it.

    def cancel(self) -> bool:
        _waited_for(self.trueact_writes, self, is_running=self.running())
        return super().cancel()


def _waited_for(writes: Writes, job: object, is_running: bool) -> None:
    (writes.left_running.add if is_running else writes.left_running.discard)(job)


def _in_attempt(writes: Writes, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = running.set(writes)
    try:
        return job(*args, **kwargs)
    finally:
        running.reset(token)


PATCHES = [
    Patch.of_client("threading", "Thread.start", _start),
    Patch.of_client("threading", "Thread.join", _join),
    Patch.of_client("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit),
]
