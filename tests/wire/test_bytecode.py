"""Reading a tool's loops. This needs no client but `http.client`, so it runs on every Python."""

# ruff: noqa: RET503

import asyncio
import bdb
import cProfile
import http.client
import inspect
import json
import sys

import pytest

from tests.wire import healthy_loops
from tests.wire.services import LOST, Reply, Service
from trueact import InDoubt, verified
from trueact._wire import loops

pytestmark = pytest.mark.usefixtures("trueact_sandbox", "run")
HEALTHY = [each for name, each in inspect.getmembers(healthy_loops, inspect.isfunction)]
HEALTHY = [each for each in HEALTHY if not each.__name__.startswith("_")]


class Api:
    def __init__(self, service):
        self.service, self.host = service, service.host
        self.reset()

    def reset(self):
        self.service.reset()
        self._refusals = [Reply(429), Reply(429)]

    def post(self, path, body="same", method="POST"):
        connection = http.client.HTTPConnection(self.host, timeout=30)
        try:
            connection.request(method, path, json.dumps(body))
            with connection.getresponse() as reply:
                if reply.status >= 400:
                    raise OSError(reply.status)
                return reply.read().decode()
        finally:
            connection.close()

    def busy_twice(self):
        if self._refusals:
            self.service.script.append(self._refusals.pop())
        return self.post("/charges")

    def outcome_of(self, program, watch=True):
        self.reset()
        tool = verified(name=f"{program.__name__}_{watch}", watch=watch)(lambda: str(program(self)))
        try:
            result = tool()
        except InDoubt:
            result = InDoubt
        return result, [(each.target, each.body) for each in self.service.effects]


@pytest.fixture
def api(closing):
    return Api(closing(Service()))


def test_a_healthy_program_runs_as_it_would_unwatched(api, caplog):
    for program in HEALTHY:
        caplog.clear()
        assert api.outcome_of(program) == api.outcome_of(program, watch=False), program
        assert len(api.service.effects) > 1, program
        is_logged = "trueact.maybe_sent_twice" in caplog.text
        assert is_logged == (program in healthy_loops.LOGGED), program


def counting(api):
    for i in range(3):
        try:
            api.post("/orders", body=dict.fromkeys("a"))
            return api.busy_twice()
        except OSError as error:
            print(i, error)


def while_tries_are_left(api):
    retries = 3
    while retries:
        try:
            for _part in [api.post("/orders")]:
                api.busy_twice()
            break
        except OSError:
            retries -= 1


def by_delays(api):
    async def place():
        await asyncio.sleep(0)
        api.post("/orders")

    async def main():
        for delay in (0, 0, 0):
            try:
                await place()
                return api.busy_twice()
            except OSError:
                await asyncio.sleep(delay)

    return asyncio.run(main())


def assert_is_held_back(api, program):
    result, effects = api.outcome_of(program)
    assert (result, len(effects)) == (InDoubt, 1), program


def test_a_retry_is_held_back(api):
    for program in (counting, while_tries_are_left, by_delays):
        assert_is_held_back(api, program)


def test_even_if_the_tools_caller_is_handling_an_exception(api):
    try:
        raise KeyError
    except KeyError:
        assert_is_held_back(api, counting)


def test_under_a_profiler(api):
    with cProfile.Profile():
        assert_is_held_back(api, counting)


def test_a_debugger_that_starts_midway_breaks_nothing(api):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            self.set_continue()

        def user_opcode(self, frame):
            self.set_continue()

    def batch(api):
        for number in range(3):
            api.post("/orders")
            if number == 0:
                Debugger().set_trace()

    def place(api):
        for _ in range(3):
            try:
                return batch(api)
            except OSError:
                continue

    tracer = sys.gettrace()
    try:
        result, effects = api.outcome_of(place)
    finally:
        sys.settrace(tracer)
    assert (result, len(effects)) == ("None", 3)


def test_bytecode_that_cannot_be_read_stops_no_request(api, monkeypatch):
    monkeypatch.setattr(loops, "_Flow", lambda code: {}["NEW_OPCODE"])
    monkeypatch.setattr(loops, "_way", loops._way.__wrapped__)
    assert api.outcome_of(counting) == api.outcome_of(counting, watch=False)


@pytest.mark.parametrize(("host", "path"), [("localhost", "/refunds/"), ("LOCALHOST", "/refunds")])
def test_another_spelling_of_an_address_in_doubt_is_held_back(api, host, path):
    def refund(api):
        api.service.script.append(LOST)
        try:
            api.host = f"localhost:{api.service.port}"
            return api.post("/refunds")
        except OSError:
            api.host = f"{host}:{api.service.port}"
            return api.post(path)

    assert_is_held_back(api, refund)
