"""Real processes for tests. They fork from a clean server process, which makes them quick."""

import multiprocessing
import os
import signal
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import wait

from tests.ledger import shop
from tests.support.flavours import eventually
from trueact._ledger.sqlite_file import Turnstile

multiprocessing.get_context("forkserver").set_forkserver_preload(["tests.ledger.workers", "pytest"])


def forked(function, *args):
    """Start `function` in a copy of this process, which has nothing left to import."""
    process = multiprocessing.get_context("fork").Process(target=function, args=args, daemon=True)
    process.start()
    return process


def status_of(process):
    process.join(120)
    return process.exitcode


class Victim:
    """A forked process that a server's thread kills."""

    def __init__(self):
        self._process = Future()

    def run(self, function):
        self._process.set_result(process := forked(function))
        assert status_of(process) == -signal.SIGKILL

    def kill(self):
        process = self._process.result(120)
        process.kill()
        wait([process.sentinel])


class Workers:
    def __init__(self):
        self._processes = []

    def start(self, function, *args, plan=(), lease=shop.LEASE, method="forkserver", **kwargs):
        job = (function, args, kwargs, plan, lease)
        process = multiprocessing.get_context(method).Process(
            target=_main, args=(dict(os.environ), os.getcwd(), job)
        )
        process.start()
        self._processes.append(process)
        return Worker(process)

    def end(self):
        for process in self._processes:
            process.kill()
            process.join()


class Worker:
    def __init__(self, process):
        self.process, self.pid = process, process.pid
        self.receipt = shop.receipt_of(process.pid)

    def answer(self):
        assert status_of(self.process) == 0
        (answer,) = shop.entries(f"answer-{self.pid}")
        return answer

    def dies(self):
        assert status_of(self.process) == -signal.SIGKILL

    def waits(self):
        eventually(shop.path("waiting").exists, 120)
        return self

    def log(self):
        return shop.path(f"log-{self.pid}").read_text()

    def freeze(self):
        """Stop the process outside any commit, where it would keep all the others out too."""
        with turnstile(shop.path("ledger.db")):
            os.kill(self.pid, signal.SIGSTOP)
            shop.outlast(0.5)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)


@contextmanager
def turnstile(path):
    with closing(Turnstile(f"{path}-lock")) as lock:

        def enters():
            with suppress(BlockingIOError):
                return lock.enter() is None

        eventually(enters)
        yield


def _main(environment, folder, job):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    shop.work(*job)
