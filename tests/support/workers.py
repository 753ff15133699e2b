"""`pytest --workers N`: collect once, then fork workers that each take the next file.

Collecting imports every client and framework. xdist's workers would each do that again.
"""

import itertools
import multiprocessing
import os
import struct
import tempfile
import warnings
from multiprocessing.connection import wait

import pytest
from _pytest.runner import runtestprotocol

_NUMBER = struct.Struct("H")


class Workers:
    def __init__(self, count):
        self._count = count

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed or session.config.option.collectonly:
            return None  # pytest's own loop deals with these.
        by_path = {}
        for item in session.items:
            by_path.setdefault(item.path, []).append(item)
        files = list(by_path.values())
        queue, filling = os.pipe()
        with open(filling, "wb") as numbers:
            numbers.write(b"".join(map(_NUMBER.pack, range(len(files)))))
        home = session.config._tmp_path_factory.getbasetemp()
        workers = {}
        for number in range(self._count):
            news, sender = multiprocessing.Pipe(duplex=False)
            work = _Worker(session, sender, home / f"worker{number}").work
            workers[news] = multiprocessing.get_context("fork").Process(
                target=work, args=[_taken(files, queue), [*workers, news]]
            )
            workers[news].start()
            sender.close()
        try:
            reported = _relay(session, list(workers))
        finally:
            os.read(queue, _NUMBER.size * len(files))  # No other file starts.
            for news, worker in workers.items():
                while os.read(news.fileno(), 65536):
                    pass
                worker.join()
        lost = [item.nodeid for item in session.items if item.nodeid not in reported]
        statuses = [worker.exitcode for worker in workers.values() if worker.exitcode]
        if statuses or lost:
            session.shouldfail = f"Workers died {statuses}. {len(lost)} tests are lost: {lost[:3]}"
            raise session.Failed(session.shouldfail)
        return True


def _taken(files, queue):
    while number := os.read(queue, _NUMBER.size):
        yield from files[_NUMBER.unpack(number)[0]]


def _relay(session, pipes):
    """Pass on what the workers report, until all have ended. Return the tests' ids."""
    hook, reported = session.config.hook, set()
    while pipes:
        for pipe in wait(pipes):
            try:
                news = pipe.recv()
            except EOFError:
                pipes.remove(pipe)
                continue
            if isinstance(news, dict):
                hook.pytest_warning_recorded.call_historic(kwargs=news)
                continue
            for data in news:
                report = hook.pytest_report_from_serializable(config=session.config, data=data)
                hook.pytest_runtest_logreport(report=report)
                reported.add(report.nodeid)
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
    return reported


class _Worker:
    def __init__(self, session, sender, folder):
        self._session, self._sender, self._folder = session, sender, folder
        self._config = session.config

    def work(self, items, parents_pipes):
        config = self._config
        for pipe in parents_pipes:  # Or this worker would outlive a parent that is killed.
            pipe.close()
        self._folder.mkdir()
        config._tmp_path_factory._basetemp = self._folder
        if config.option.capture == "fd":  # The files that catch output were inherited.
            capturing = config.pluginmanager.getplugin("capturemanager")._global_capturing
            for stream in (capturing.out, capturing.err):
                with tempfile.TemporaryFile() as own:
                    os.dup2(own.fileno(), stream.tmpfile.fileno())
        config.pluginmanager.register(self)
        try:
            for item, following in itertools.pairwise(itertools.chain(items, [None])):
                config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        finally:
            self._session._setupstate.teardown_exact(None)  # After Ctrl-C, this ends the servers.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        self._subtests = []
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        reports[1:1] = self._subtests
        plain = self._config.hook.pytest_report_to_serializable
        self._sender.send([plain(config=self._config, report=report) for report in reports])
        return True

    def pytest_runtest_logreport(self, report):
        self._subtests.append(report)  # No other is logged here.

    def pytest_warning_recorded(self, warning_message, when, nodeid):
        if when == "runtest":
            said = warning_message  # Its class may not pickle.
            text = f"{said.category.__name__}: {said.message}"
            plain = warnings.WarningMessage(text, Warning, said.filename, said.lineno)
            news = {"warning_message": plain, "when": when, "nodeid": nodeid, "location": None}
            self._sender.send(news)
