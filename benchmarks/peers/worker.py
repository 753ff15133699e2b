"""A process that calls one library's tool as an agent would: again after an error."""

import asyncio
import contextlib
import functools
import importlib
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.peers.service import PATIENCE
from benchmarks.peers.shop import ATTEMPTS, PAUSE

ORDER = "order-7"
PROCESSES = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Answer:
    """What a caller was last told. With neither a row nor an error, it is still waiting."""

    conversation: str
    lines: list[str]
    row_id: int | None = None
    error: str | None = None


class Worker:
    def __init__(self, module, shop, settings):
        self._pipe, theirs = PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=_work, args=(theirs, module, shop, settings))
        self._process.start()
        theirs.close()

    def expect(self, word):
        if not self._pipe.poll(PATIENCE) or self._pipe.recv() != word:
            raise RuntimeError(f"a worker never said {word!r}")

    def begin(self, conversation, lines, threads=1, cancellable=False):
        self._unanswered = [Answer(conversation, lines)]
        self._pipe.send((conversation, lines, threads, cancellable))

    def cancel(self):
        self._pipe.send("cancel")
        self.expect("cancelled")

    def answers(self):
        return self._pipe.recv() if self._pipe.poll(PATIENCE) else self._unanswered

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _work(pipe, module, shop, settings):
    tool = importlib.import_module(module).set_up(shop, settings)
    pipe.send("ready")
    while True:
        conversation, lines, threads, cancellable = pipe.recv()
        together = threading.Barrier(threads, action=lambda: pipe.send("calling"))
        call = _cancelled_once(tool, pipe) if cancellable else tool.call
        insist = functools.partial(_insist, together, call, tool.busy, conversation, lines)
        with ThreadPoolExecutor(threads) as pool:
            callers = [pool.submit(insist) for _ in range(threads)]
        pipe.send([caller.result() for caller in callers])


def _insist(together, call, busy, conversation, lines):
    together.wait()
    errors = []
    while len(errors) < ATTEMPTS:
        try:
            return Answer(conversation, lines, row_id=call(conversation, ORDER, lines))
        except busy:
            pass
        except Exception as error:
            errors.append(type(error).__name__)
        time.sleep(PAUSE)
    return Answer(conversation, lines, error=errors[-1])


def _cancelled_once(tool, pipe):
    """The async tool as a function. Its first task is cancelled on request, and begun again."""
    call = tool.call_async or functools.partial(asyncio.to_thread, tool.call)
    loop, is_first = asyncio.new_event_loop(), True

    async def run(*arguments):
        nonlocal is_first
        if is_first:
            is_first, task = False, asyncio.create_task(call(*arguments))
            await asyncio.to_thread(pipe.recv)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
            pipe.send("cancelled" if task.cancelled() else "finished")
        return await call(*arguments)

    return lambda *arguments: loop.run_until_complete(run(*arguments))
