"""The table in docs/watching.md, a row at a time. Effects are the service's."""

import asyncio
import contextlib
import sqlite3
import urllib.request
from types import SimpleNamespace

import httpx
import pymysql
import pytest
import requests

import trueact
from tests.integrations.contract import Use
from tests.integrations.test_conformance import AGENTS
from tests.support.bank import Declined
from tests.wire.clients import ending_of
from tests.wire.services import LOST, OK, Reply
from trueact import InDoubt, NotApplied, PartlyApplied, Policy, Retry, calls, verified

pytestmark = pytest.mark.usefixtures("trueact_sandbox", "run")


def post(service, path="/a"):
    return requests.post(service.url + path, timeout=30)


def try_to_post(service, path="/a"):
    with contextlib.suppress(requests.RequestException):
        post(service, path)


class TestSomeLanded:
    def failing(self, service, **options):
        @verified(**options)
        def place():
            post(service)
            raise Declined("the card has expired")

        return place

    def test_a_failure_is_in_doubt_and_never_resent(self, service):
        place = self.failing(service)
        with pytest.raises(InDoubt, match=r"after one of its requests.*the card has expired"):
            place()
        assert (ending_of(place), len(service.effects)) == (InDoubt, 1)

    def test_absent_is_partly_applied_until_a_person_says_otherwise(self, service):
        place = self.failing(service, postcondition=lambda: False, settle=1)
        assert [ending_of(place), ending_of(place)] == [PartlyApplied] * 2
        assert len(service.effects) == 1
        calls.resolve(calls.find()[0].id, applied=False, reason="voided by hand")
        ending_of(place)
        assert len(service.effects) == 2

    def test_a_postcondition_that_holds_settles_it(self, service):
        place = self.failing(service, postcondition=lambda: bool(service.effects), settle=1)
        assert (place(), len(service.effects)) == (None, 1)

    def test_no_effect_is_the_authors_word(self, service):
        assert ending_of(self.failing(service, no_effect=Declined)) is Declined

    def test_but_a_transport_error_speaks_for_one_request(self, service):
        @verified(no_effect=requests.ConnectionError)
        def place():
            post(service)
            service.refuse()
            post(service, "/b")

        assert (ending_of(place), len(service.effects)) == (InDoubt, 1)

    def test_a_result_after_an_unknown_is_unverified(self, service, run):
        service.reset(OK, LOST)

        @verified
        def place():
            post(service)
            try_to_post(service, "/b")
            return "Placed."

        assert [place(), place()] == ["Placed."] * 2
        assert (run.calls[0].effect, len(service.requests)) == ("unverified", 2)

    @pytest.mark.parametrize("cut", ["cancelled", "timed out"])
    def test_a_call_that_is_cut_off_remembers(self, service, cut):
        timeout = 1 if cut == "timed out" else None

        @verified(postcondition=lambda: False, settle=0, retry=Retry(timeout=timeout))
        async def place():
            post(service)
            if cut == "cancelled":
                raise asyncio.CancelledError
            await asyncio.sleep(60)

        with contextlib.suppress(asyncio.CancelledError, PartlyApplied):
            asyncio.run(place())
        with pytest.raises(PartlyApplied):
            asyncio.run(place())
        assert len(service.effects) == 1

    def test_a_generator_that_is_returned_after_a_write(self, service):
        place = verified(postcondition=lambda: False, settle=0)(
            lambda: (line for line in post(service).text)
        )
        assert [ending_of(place) for _ in range(3)] == [PartlyApplied] * 3
        assert len(service.effects) == 1

    @pytest.mark.parametrize("writes", [True, False])
    def test_false_is_a_result_only_after_a_write(self, service, writes):
        ran = []

        @verified(key="order")
        def place(order):
            ran.append(writes and post(service))
            return False

        for _ in range(2):
            with trueact.run(tenant="t"):
                assert [place("A"), place("A")] == [False, False]
        assert len(ran) == (1 if writes else 2)


class TestNothingWentThrough:
    def careless(self, service, **options):
        @verified(**options)
        def place() -> str:
            try_to_post(service)
            return "Placed."

        return place

    def test_the_call_has_failed_and_a_repeat_runs(self, service, run):
        service.reset(Reply(400))
        place = self.careless(service)
        assert (place(), run.calls[0].effect, run.outcome) == ("Placed.", "absent", "silent")
        assert (place(), len(service.effects), run.outcome) == ("Placed.", 1, "success")

    def test_a_postcondition_makes_that_an_error(self, service):
        service.reset(Reply(400))
        place = self.careless(service, postcondition=lambda: bool(service.effects), settle=0)
        assert ending_of(place) is NotApplied

    def test_one_that_holds_shows_that_the_work_was_done_another_way(self, service):
        service.refuse()
        answers = iter([False, True])
        assert self.careless(service, postcondition=lambda: next(answers))() == "Placed."

    @pytest.mark.parametrize("framework", AGENTS)
    def test_a_hooked_agent_is_told(self, service, framework):
        def place() -> str:
            """Place the order."""
            try_to_post(service)
            return "Placed."

        service.reset(Reply(400))
        trueact.instrument(policies={"place": Policy()})
        modes = AGENTS[framework].modes
        agent = AGENTS[framework]([place], mode="async" if "async" in modes else modes[0])
        told = agent.ask("Go.", [[Use("place", {})], "No."]).results[-1].text
        assert "place did not work" in told
        assert "Placed." in told

    def test_a_lost_reply_from_an_unwatched_client_still_counts(self, service):
        service.reset(Reply(400))

        @verified
        def place():
            post(service)
            raise TimeoutError

        assert ending_of(place) is InDoubt

    def test_unsent_goes_by_every_request(self, service):
        service.reset(Reply(429), OK, Reply(429))
        answers = []

        @verified
        def place():
            for path in ("/a", "/b", "/c"):
                try:
                    httpx.post(service.url + path, verify=False).raise_for_status()
                except httpx.HTTPStatusError as error:
                    answers.append(trueact.unsent(error))

        place()
        assert answers == [True, False]


class TestWorkThatNoWatcherSaw:
    """The tool saves a row, and then fails to tell a webhook. A repeat must not save another."""

    @pytest.fixture
    def early(self, closing):
        connection = closing(sqlite3.Connection(":memory:"))  # As if opened before any watcher.
        connection.execute("CREATE TABLE rows (n)")
        return connection

    def count(self, connection):
        return connection.execute("SELECT count(*) FROM rows").fetchone()[0]

    @pytest.mark.parametrize("way", ["closure", "helper", "attribute", "method"])
    def test_on_a_connection_from_before_the_watchers(self, service, early, run, way):
        class Store:
            def __init__(self):
                self.connection = early

            def save(self):
                self.connection.execute("INSERT INTO rows VALUES (1)")

        def save():
            early.execute("INSERT INTO rows VALUES (1)")

        store, app = Store(), SimpleNamespace(database=early)
        write = {
            "closure": save,
            "helper": lambda: save(),
            "attribute": lambda: app.database.execute("INSERT INTO rows VALUES (1)"),
            "method": lambda: store.save(),
        }[way]

        @verified
        def place():
            write()
            try_to_post(service)
            return "Placed."

        service.refuse()
        assert [place(), place()] == ["Placed."] * 2
        assert (self.count(early), run.calls[0].effect) == (1, "unverified")

    def test_through_a_driver_that_nothing_watches(self, service):
        database = pymysql.Connection(defer_connect=True)

        @verified
        def place():
            assert database
            post(service)

        service.refuse()
        assert ending_of(place) is InDoubt

    def test_in_a_transaction_that_its_caller_will_commit(self, service, closing, tmp_path):
        @verified
        def place():
            connection.execute("INSERT INTO rows VALUES (1)")
            try_to_post(service)
            return "Placed."

        connection = closing(sqlite3.connect(tmp_path / "shop.db"))
        connection.execute("CREATE TABLE rows (n)")
        service.refuse()
        assert [place(), place(), self.count(connection)] == ["Placed.", "Placed.", 1]


@pytest.mark.parametrize(
    ("first", "path", "effect"),
    [
        (Reply(402), "/b", "absent"),
        (Reply(429), "/b", "absent"),
        (Reply(409), "/b", "applied"),
        (Reply(401), "/a", "applied"),  # The same write, after signing in again.
        (Reply(307, headers={"Location": "/b"}), None, "applied"),
    ],
)
def test_a_handled_not_found_excuses_no_other_refusal(service, run, first, path, effect):
    service.reset(first, Reply(404))

    @verified
    def place():
        post(service)
        if path:
            post(service, path)
        return "Done."

    place()
    assert (len(service.requests), run.calls[0].effect) == (2, effect)


@pytest.mark.parametrize(
    ("words", "key", "effect"),
    [
        ("The Idempotency-Key header is required.", None, "absent"),
        ("MISSING_PARAMETER: idempotency_key", None, "absent"),
        ("This idempotency key has been used.", None, "unknown"),
        ("Idempotency key reused: the same amount is required.", "k1", "unknown"),
    ],
)
def test_a_service_that_asks_for_a_key_has_seen_none(service, run, words, key, effect):
    service.reset(Reply(400, {"error": words}))

    @verified
    def place():
        requests.post(service.url, headers={"Idempotency-Key": key}, timeout=30).raise_for_status()

    ending_of(place)
    assert run.calls[0].effect == effect


@pytest.mark.parametrize(("host", "path"), [("localhost", "/refunds/"), ("LOCALHOST", "/refunds")])
def test_another_spelling_of_an_address_in_doubt_is_held_back(service, host, path):
    service.reset(LOST)

    @verified
    def refund():
        try:
            urllib.request.urlopen(f"http://localhost:{service.port}/refunds", b"A1").close()
        except OSError:
            urllib.request.urlopen(f"http://{host}:{service.port}{path}", b"A1").close()

    assert (ending_of(refund), len(service.effects)) == (InDoubt, 1)


@pytest.mark.parametrize(
    ("kind", "effect"),
    [("ConditionalCheckFailedException", "applied"), ("ValidationException", "absent")],
)
def test_a_handled_condition_of_dynamodbs_is_taken_at_the_tools_word(service, run, kind, effect):
    service.reset(Reply(400, {"__type": f"com.amazonaws.dynamodb.v20120810#{kind}"}))
    verified(name="enrol")(lambda: post(service).ok or "Enrolled already.")()
    assert run.calls[0].effect == effect
