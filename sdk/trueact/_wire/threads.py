"""Following an attempt into the threads that it starts. Tasks follow by themselves."""

import functools
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

from trueact._core.patches import Patch
from trueact._failures.witness import running
from trueact._wire.writes import BYSTANDERS, ThreadJob, Writes, unwatched, watching


def _start(wrapped: Any, thread: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is not None and not BYSTANDERS.are_calling():
        thread._trueact_job = job = ThreadJob()
        thread.run = functools.partial(_run, writes, job, thread, thread.run)
    return wrapped(*args, **kwargs)


def _join(wrapped: Any, thread: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    if (job := getattr(thread, "_trueact_job", None)) is not None:
        job.waited_for(is_running=thread.is_alive())


def _run(writes: Writes, job: ThreadJob, thread: threading.Thread, run: Callable[[], None]) -> None:
    vars(thread).pop("run", None)  # Or else the thread would refer to itself, and outlive its use.
    writes.threads.add(threading.get_ident())
    try:
        _in_attempt(writes, job, run)
    finally:
        writes.threads.discard(threading.get_ident())


def _submit(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is None or not args:
        return wrapped(*args, **kwargs)
    job = None if BYSTANDERS.are_calling() else ThreadJob()
    work = functools.partial(_in_attempt, writes, job, args[0]) if job else args[0]
    with unwatched():  # A thread that the pool starts now will serve other callers too.
        future: Any = wrapped(work, *args[1:], **kwargs)
    if job and type(future) is futures.Future:
        vars(future)["_trueact_job"], future.__class__ = job, Future
    return future


class Future(futures.Future[Any]):
    """Hears when the tool stops waiting for it. `asyncio.wait_for` does so by `cancel`."""

    _trueact_job: ThreadJob

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(timeout)
        finally:
            self._trueact_job.waited_for(is_running=not self.done())
            del self  # As the base class does, or its error's traceback would lead back to it.

    def cancel(self) -> bool:
        if self.running():
            self._trueact_job.waited_for(is_running=True)
        return super().cancel()


def _in_attempt(
    writes: Writes, job: ThreadJob, work: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    token, writes.jobs[threading.get_ident()] = running.set(writes), job
    try:
        return work(*args, **kwargs)
    finally:
        writes.jobs.pop(threading.get_ident(), None)
        running.reset(token)


PATCHES = [
    Patch.of_client("threading", "Thread.start", _start),
    Patch.of_client("threading", "Thread.join", _join),
    Patch.of_client("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit),
]
