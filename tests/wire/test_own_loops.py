"""A tool's own loop sends again what has landed. Is that a retry, or was it meant?"""

# ruff: noqa: RET503

import asyncio
import contextlib
import sqlite3
import sys
import uuid

import pytest
import requests
import tenacity

from tests.wire import clients
from tests.wire.clients import FAMILIES, ending_of
from tests.wire.services import OK, Reply
from tests.wire.test_healthy import assert_all_is_well
from trueact import InDoubt, Watch, verified

pytestmark = pytest.mark.usefixtures("trueact_sandbox", "run")
THRICE = {"stop": tenacity.stop_after_attempt(3), "reraise": True}
WARNING = "trueact.maybe_sent_twice"


@pytest.fixture
def post(service):
    return lambda path="/orders", **more: requests.post(service.url + path, timeout=30, **more)


def fails_once(send):
    errors = [KeyError("id")]

    def job():
        reply = send()
        if errors:
            raise errors.pop()
        return reply

    return job


def returning(job):
    for _ in range(3):
        try:
            return job()
        except KeyError:
            continue


def breaking(job):
    tries = 0
    while True:
        try:
            job()
        except Exception:
            if (tries := tries + 1) == 3:
                raise
        else:
            break


def suppressing(job):
    for _ in range(3):
        with contextlib.suppress(KeyError):
            return job()


def in_the_handler(job):
    try:
        return job()
    except KeyError:
        return job()


def recursive(job):
    try:
        return job()
    except KeyError:
        return recursive(job)


def decorated(job):
    return tenacity.retry(**THRICE)(job)()


def in_a_block(job):
    for attempt in tenacity.Retrying(**THRICE):
        with attempt:
            job()


HELD = [returning, breaking, suppressing, decorated, in_a_block]
RETRIES = [*HELD, in_the_handler, recursive]


def test_each_kind_of_retry_is_held_back(service, post):
    for retry in HELD:
        service.reset()
        place = verified(name=retry.__name__)(lambda: retry(fails_once(post)))  # noqa: B023
        with pytest.raises(InDoubt, match="had gone through"):
            place()
        assert (ending_of(place), len(service.effects)) == (InDoubt, 1), retry


def test_unwatched_it_goes_wrong(service, post):
    verified(name="place", watch=False)(lambda: returning(fails_once(post)))()
    assert len(service.effects) == 2


@pytest.mark.parametrize("kind", clients.PLAIN + clients.SDKS)
def test_by_any_client(kind, connect, service):
    client = connect(kind, service)

    async def body():
        for _ in range(3):
            try:
                await client.send()
                return {}["id"]
            except KeyError:
                continue

    assert (ending_of(client.tool(body)), len(service.effects)) == (InDoubt, 1)


@pytest.mark.parametrize("as_a_block", [False, True])
def test_tenacity_on_an_event_loop(connect, service, as_a_block):
    client = connect(clients.Aiohttp, service)
    service.reset(OK, Reply(503))

    async def send():
        await client.send()
        await client.send(method="GET")

    async def body():
        async for attempt in tenacity.AsyncRetrying(**THRICE):
            with attempt:
                await send()

    tool = client.tool(body if as_a_block else tenacity.retry(**THRICE)(send))
    assert (ending_of(tool), len(service.effects)) == (InDoubt, 1)


def test_the_request_may_stand_outside_the_try(service, post):
    @verified
    def place():
        for _ in range(3):
            reply = post()
            try:
                return reply.json()["missing"]
            except KeyError:
                continue

    assert (ending_of(place), len(service.effects)) == (InDoubt, 1)


def test_a_later_write_fails_and_a_postcondition_settles_it(service, post):
    service.reset(OK, Reply(429))

    @verified(postcondition=lambda: bool(service.effects))
    def place():
        returning(lambda: (post(json=1), post(json=2).json()["id"]))

    place()
    assert [each.body for each in service.effects] == [b"1"]


def test_a_new_key_for_each_try_protects_nothing(service, post):
    job = fails_once(lambda: post(headers={"Idempotency-Key": uuid.uuid4().hex}))
    assert ending_of(verified(name="place")(lambda: returning(job))) is InDoubt
    assert len(service.effects) == 1


def test_under_a_debugger_which_still_hears_every_line(service, post):
    lines, tracer = [], sys.gettrace()

    def trace(frame, event, argument):
        if frame.f_code is returning.__code__:
            lines.append(event)
            return trace

    sys.settrace(trace)
    try:
        ending = ending_of(verified(name="place")(lambda: returning(fails_once(post))))
    finally:
        sys.settrace(tracer)
    assert (ending, len(service.effects), lines[-1]) == (InDoubt, 1, "return")


def in_a_row(job):
    for _ in range(2):
        job()


def each_guarded(job):
    for _ in range(2):
        try:
            job()
        except OSError:
            continue


def written_twice(job):
    try:
        job()
        job()
    except OSError:
        return


def mapped(job):
    for _ in range(3):
        try:
            return list(map(lambda _: job(), "ab"))  # noqa: C417
        except OSError:
            continue


def blocks_in_a_row(job):
    for _ in range(2):
        for attempt in tenacity.Retrying(**THRICE):
            with attempt:
                job()


def blocks_that_each_fail_first(job):
    for _ in range(2):
        prepare = fails_once(dict)
        for attempt in tenacity.Retrying(**THRICE):
            with attempt:
                prepare()
                job()


def polled_by_tenacity(job):
    answers = [True, False]
    tenacity.Retrying(retry=tenacity.retry_if_not_result(bool))(lambda: job() and answers.pop())


def polled_in_a_block(job):
    answers = [True, False]
    for attempt in tenacity.Retrying(retry=tenacity.retry_if_not_result(bool)):
        with attempt:
            job()
        attempt.retry_state.set_result(answers.pop())


def as_clean_up(job):
    def toggled():
        try:
            job()
            raise KeyError
        finally:
            job()

    with contextlib.suppress(KeyError):
        toggled()


def test_what_is_sent_twice_on_purpose_raises_no_alarm(service, post, run, caplog):
    twice = [in_a_row, each_guarded, written_twice, blocks_in_a_row, as_clean_up, mapped]
    twice += [blocks_that_each_fail_first, polled_by_tenacity, polled_in_a_block]
    twice += [lambda job, retry=retry: in_a_row(lambda: retry(job)) for retry in RETRIES]
    twice += [lambda job, retry=retry: retry(lambda: in_a_row(job)) for retry in RETRIES]
    for number, way in enumerate(twice):
        service.reset()
        verified(name=f"place_{number}")(lambda: way(post) and None)()  # noqa: B023
        assert len(service.effects) == 2, number
    assert_all_is_well(run)
    assert WARNING not in caplog.text


def test_a_handler_may_tell_the_same_address_of_the_failure(service, post, run, caplog):
    @verified
    def place():
        try:
            return post(json="starting").json()["missing"]
        except KeyError:
            return post(json="giving up").ok

    assert (place(), len(service.effects), WARNING in caplog.text) == (True, 2, False)


@pytest.mark.parametrize("kind", FAMILIES)
def test_nor_by_any_client_or_in_tasks(kind, connect, service, run, caplog):
    client = connect(kind, service)

    async def send():
        for _ in range(3):
            with contextlib.suppress(OSError):
                return await client.send()

    async def body():
        for _ in range(2):
            await send()
        if client.is_async:
            await asyncio.gather(send(), send())

    client.tool(body)()
    assert len(service.effects) == 2 + 2 * client.is_async
    assert_all_is_well(run)
    assert WARNING not in caplog.text


@pytest.mark.parametrize("retry", RETRIES)
def test_a_retry_of_what_did_not_land_goes_through(service, post, run, retry):
    service.reset(Reply(429), Reply(200, {"ok": False, "error": "ratelimited"}, is_refusal=True))
    place = verified(name="place")(lambda: retry(lambda: post("/api/chat.send").json()["id"]))
    if retry is in_the_handler:
        service.script.popleft()
    place()
    assert len(service.effects) == 1
    assert_all_is_well(run)


@pytest.mark.parametrize(
    ("options", "headers"),
    [
        ({}, {"Idempotency-Key": "k1"}),
        ({"watch": Watch(reads=["POST */orders"])}, {}),
        ({"kind": "idempotent"}, {}),
    ],
)
def test_so_does_one_that_is_safe(service, post, run, options, headers):
    job = fails_once(lambda: post(headers=headers).ok)
    assert verified(name="place", **options)(lambda: returning(job))()
    assert_all_is_well(run)


def until_done(job):
    for _attempt in range(3):
        with contextlib.suppress(KeyError):
            if job():
                return


def test_what_cannot_be_told_is_sent_and_logged(service, post, caplog, closing, tmp_path):
    def commit():
        with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
            connection.executescript("CREATE TABLE IF NOT EXISTS t (x); INSERT INTO t VALUES (1)")

    bodies = {
        "flag": lambda: until_done(fails_once(post)),
        "in_the_handler": lambda: in_the_handler(fails_once(post)),
        "recursive": lambda: recursive(fails_once(post)),
        "changed": lambda: returning(fails_once(lambda: post(json=uuid.uuid4().hex))),
        "committed": lambda: returning(fails_once(commit)),
    }
    for name, body in bodies.items():
        caplog.clear()
        verified(name=name)(lambda: body() and None)()  # noqa: B023
        assert WARNING in caplog.text, name
    assert len(service.effects) == 8


def test_a_function_that_has_returned_lets_go_of_its_locals(post, tmp_path):
    def send():
        file = (tmp_path / "receipt").open("w")
        file.write("A1")
        post()

    @verified
    def place():
        with pytest.warns(ResourceWarning):
            returning(send)
        return (tmp_path / "receipt").read_text()

    if sys.gettrace() is None:
        assert place() == "A1"
