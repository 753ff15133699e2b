"""How to wait and how to call: on the caller's thread, or on an event loop.

All logic is written once, as coroutines over a `Runtime`. Those of `Blocking` never suspend, so
`drive` runs them to the end without a loop. The simulator is a third runtime.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import Any, TypeVar

from trueact._core.forking import in_child
from trueact._runtime import clock

_T = TypeVar("_T")
Job = Callable[[], Coroutine[Any, Any, _T]]
# Work that outlasts its caller, given the runtime to wait on from then on.
Rest = Callable[["Runtime"], Coroutine[Any, Any, object]]

_LET_GO_PATIENCE = 1.0
_submit = futures.ThreadPoolExecutor.submit  # Before it is patched to carry a run to its job.


class Overdue(TimeoutError):
    """A job outlived its time limit and is still running on its thread."""

    def __init__(self, seconds: float, future: "futures.Future[Any]") -> None:
        super().__init__(f"still running after {seconds:g} s")
        self.future = future


class Raised(Exception):
    """Carries a `StopIteration`, which can cross neither a coroutine nor an asyncio future."""

    def __init__(self, error: StopIteration) -> None:
        self.error = error


class Runtime(ABC):
    """One call's way of waiting."""

    # A write, to the world or the ledger, that goes on even if the caller is cut off.
    unfinished: "futures.Future[Any] | None" = None
    has_slept = False
    # Not the shared generator, whose sequence an application may have seeded.
    jitter: Callable[[], float] = staticmethod(random.SystemRandom().random)

    def __init__(self) -> None:
        self.clock = clock.current

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def call(self, function: Callable[[], Any], is_async: bool, writes: bool = False) -> Any:
        """Run the user's code."""

    @abstractmethod
    async def ask(self, operation: Callable[..., _T], *arguments: Any) -> _T:
        """Run a blocking ledger operation."""

    @abstractmethod
    async def within(self, seconds: float, job: Job[_T], writes: bool = False) -> _T:
        """Run `job`, or raise `TimeoutError`."""

    @abstractmethod
    def start(self, job: Job[_T]) -> "futures.Future[_T] | asyncio.Future[_T]":
        """Run `job` beside the caller, in a copy of its context."""

    @abstractmethod
    async def let_go(self, clean_up: Rest, can_wait: bool) -> None:
        """Run `clean_up` after the `unfinished` write, without holding the caller up for long."""

    async def wait(self, overdue: "futures.Future[Any]", seconds: float | None) -> bool:
        """Whether the job is done within `seconds`."""
        return self.clock.wait(overdue, seconds)

    def carry_on(self, rest: Rest, after: "futures.Future[Any] | None" = None) -> Any:
        """Run `rest` on a thread, which outlives the caller and its event loop."""

        def work() -> None:
            if after is not None and not after.cancelled():
                futures.wait([after])
            with clock.current.at_work():
                drive(rest(Blocking()))

        return on_thread(work)


class Blocking(Runtime):
    async def sleep(self, seconds: float) -> None:
        self.has_slept = True
        clock.current.sleep(seconds)

    async def call(self, function: Callable[[], Any], is_async: bool, writes: bool = False) -> Any:
        return _call(function)

    async def ask(self, operation: Callable[..., _T], *arguments: Any) -> _T:
        return operation(*arguments)

    async def within(self, seconds: float, job: Job[_T], writes: bool = False) -> _T:
        future = self.start(job)
        if writes:
            self.unfinished = future
        with clock.current.timer(seconds, is_idle=True):
            if not futures.wait([future], seconds).done:
                raise Overdue(seconds, future)
        return future.result()

    def start(self, job: Job[_T]) -> "futures.Future[_T]":
        return clock.current.start(lambda: on_thread(lambda: drive(job())), on_loop=False)

    async def let_go(self, clean_up: Rest, can_wait: bool) -> None:
        if self.unfinished is None or self.unfinished.done():
            drive(clean_up(Blocking()))
        else:
            self.carry_on(clean_up, self.unfinished)


class EventLoop(Runtime):
    async def sleep(self, seconds: float) -> None:
        self.has_slept = True
        await clock.current.sleep_on_loop(seconds)

    async def call(self, function: Callable[[], Any], is_async: bool, writes: bool = False) -> Any:
        if is_async:
            return await function()
        future = on_thread(lambda: _call(function))
        if writes:
            self.unfinished = future
        result = await asyncio.wrap_future(future)
        return await result if inspect.isawaitable(result) else result

    async def ask(self, operation: Callable[..., _T], *arguments: Any) -> _T:
        future: futures.Future[_T] = futures.Future()
        self.unfinished = future
        # Dropped before the answer is given, or the tool's object would outlive its call.
        job = [functools.partial(operation, *arguments)]
        # A pool that could not start a thread still keeps the work, so only one taker may get it.
        work = [lambda: _fulfil(future, lambda: job.pop()())]
        try:
            _submit(_ledger_threads, _take, work)
        except RuntimeError:  # Also if the main thread has ended.
            try:
                on_thread(lambda: _take(work))
            except RuntimeError:
                future.cancel()
                raise
        return await asyncio.wrap_future(future)

    async def within(self, seconds: float, job: Job[_T], writes: bool = False) -> _T:
        async with asyncio.timeout(seconds):
            with clock.current.timer(seconds, is_idle=False):
                return await job()

    def start(self, job: Job[_T]) -> "asyncio.Future[_T]":
        task = clock.current.start(lambda: asyncio.ensure_future(job()), on_loop=True)
        _tasks.add(task)  # The loop keeps only a weak reference.
        task.add_done_callback(_tasks.discard)
        return task

    async def let_go(self, clean_up: Rest, can_wait: bool) -> None:
        done = self.carry_on(clean_up, self.unfinished)
        if can_wait:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([asyncio.wrap_future(done)], timeout=_LET_GO_PATIENCE)


def drive(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    coroutine.close()
    raise RuntimeError("a blocking call tried to suspend")


def on_thread(function: Callable[[], _T]) -> "futures.Future[_T]":
    """Run `function` on a thread of its own, so that one that hangs starves nothing."""
    future: futures.Future[_T] = futures.Future()
    future.set_running_or_notify_cancel()
    arguments = _fulfil, future, function
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=arguments, name="trueact", daemon=True).start()
    return future


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _take(work: list[Callable[[], None]]) -> None:
    with contextlib.suppress(IndexError):
        work.pop()()


def _fulfil(future: "futures.Future[_T]", function: Callable[[], _T]) -> None:
    if future.running() or future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def _call(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except StopIteration as error:
        raise Raised(error) from None


def _new_ledger_threads() -> None:
    # Not the loop's default pool, which the application's own blocking work may have filled.
    global _ledger_threads
    _ledger_threads = futures.ThreadPoolExecutor(16, "trueact-ledger")


_tasks: set[asyncio.Future[Any]] = set()
_ledger_threads: futures.ThreadPoolExecutor
_new_ledger_threads()
in_child(_new_ledger_threads)
