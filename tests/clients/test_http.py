"""Each HTTP client's real exceptions, for one request with retries off."""

import email.utils
import json
import time

import aiohttp
import botocore.exceptions
import httpx
import openai
import pytest
import requests
import slack_sdk
import stripe
import urllib3

import trueact
from tests.clients.peers import Full, Refusing, StallingTls, Untrusted, reply
from tests.clients.senders import (
    PATIENT,
    SENDERS,
    with_aiohttp,
    with_botocore,
    with_httpx,
    with_stripe,
)
from tests.clients.verdicts import (
    MAYBE,
    OWN,
    REJECTED,
    RETRY,
    is_doubted,
    judge,
    raised,
    through_a_tool,
)
from tests.support.flavours import eventually
from trueact import InDoubt, _failures, verified

BRIEF = 0.1
RAISING = [name for name in SENDERS if name != "urllib3"]  # It returns statuses.
every_client = pytest.mark.parametrize("client", SENDERS)


class TestNothingArrived:
    @every_client
    @pytest.mark.parametrize("kind", [Refusing, Untrusted])
    def test_no_connection(self, serve, client, kind):
        peer = serve(reply(200), kind=kind)
        assert (judge(SENDERS[client], peer.url), peer.received) == (RETRY, 0)

    @every_client
    def test_unknown_host(self, client, no_dns):
        assert judge(SENDERS[client], "http://localhost:1") == RETRY

    @every_client
    def test_connect_timeout(self, serve, client):
        # urllib reports a timeout while sending in the same way.
        expected = MAYBE if client == "urllib" else RETRY
        assert judge(SENDERS[client], serve(kind=Full).url, BRIEF) == expected

    @pytest.mark.parametrize("client", ["requests", "urllib3", "botocore"])
    def test_a_stalled_handshake_passes_for_a_read_timeout(self, serve, client):
        assert judge(SENDERS[client], serve(kind=StallingTls).url, BRIEF) == MAYBE

    def test_a_total_timeout_could_be_either_phase(self, serve):
        assert judge(with_aiohttp, serve(kind=Full).url, total=BRIEF) == MAYBE


LOST_REPLIES = {
    "close": "close",
    "reset": "reset",
    "stall": "stall",
    "cut body": reply(200, body='{"id":', length=99),
    "junk body": reply(200, body="{junk"),
    "bad gzip": reply(200, {"Content-Encoding": "gzip"}, body="{junk"),
    "not HTTP": b"junk\r\n\r\n",
    "bad header": b"HTTP/1.1 200 OK\r\n" + b"x" * 200_000 + b": y\r\n\r\n",
}
SWALLOWED = {("botocore", "junk body"), ("botocore", "bad gzip")}


@pytest.mark.parametrize(
    ("client", "fault"),
    [(c, fault) for c in SENDERS for fault in LOST_REPLIES if (c, fault) not in SWALLOWED],
)
def test_a_lost_reply_is_a_maybe(serve, client, fault):
    peer = serve(LOST_REPLIES[fault])
    # On a busy machine a brief limit can run out while connecting, so allow more and more.
    limits = (0.25, 2, PATIENT) if fault == "stall" else (PATIENT,)
    verdicts = (judge(SENDERS[client], peer.url, limit) for limit in limits)
    assert next((found for found in verdicts if found != RETRY), RETRY) == MAYBE
    eventually(lambda: peer.received == 1)


@pytest.mark.parametrize(
    ("client", "fault"),
    [(c, f) for c in SENDERS for f in LOST_REPLIES if (c, f) not in SWALLOWED and f != "stall"],
)
def test_watching_leaves_it_a_maybe(serve, client, fault):
    assert is_doubted(SENDERS[client], serve(LOST_REPLIES[fault]).url)


class TestStatuses:
    @pytest.mark.parametrize("client", RAISING)
    def test_every_client_shows_its_status(self, serve, client):
        expected = {400: REJECTED, 404: REJECTED, 409: MAYBE, 429: RETRY, 500: MAYBE, 503: MAYBE}
        peer = serve(*map(reply, expected))
        assert {status: judge(SENDERS[client], peer.url) for status in expected} == expected
        assert peer.received == len(expected)

    @pytest.mark.parametrize(
        ("statuses", "expected"),
        [
            ((400, 401, 402, 403, 404, 405, 410, 411, 413, 414, 415, 422, 428, 431), REJECTED),
            ((421, 425, 429), RETRY),
            ((301, 302, 303, 307, 408, 409, 424, 499, 500, 502, 503, 504, 529), MAYBE),
            ((406, 412, 418, 423, 451), OWN),
        ],
    )
    def test_meanings(self, serve, statuses, expected):
        peer = serve(*map(reply, statuses))
        found = {status: judge(with_httpx, peer.url) for status in statuses}
        assert found == dict.fromkeys(statuses, expected)

    @pytest.mark.parametrize(
        ("client", "answer"),
        [
            ("github", reply(403, {"Retry-After": "1"})),
            ("github", reply(403, {"X-RateLimit-Remaining": "0"})),
            ("botocore", reply(400, {"x-amzn-errortype": "ThrottlingException"})),
            ("botocore", reply(400, {"x-amzn-errortype": "RequestLimitExceeded"})),
            ("botocore", reply(400, {"x-amzn-errortype": "TooManyRequestsException"})),
            ("stripe", reply(400, body='{"error": {"code": "rate_limit"}}')),
        ],
        ids=range(6),
    )
    def test_a_rate_limit_under_another_status(self, serve, client, answer):
        assert judge(SENDERS[client], serve(answer).url) == RETRY

    @pytest.mark.parametrize("client", ["stripe", "requests", "httpx", "openai", "github"])
    def test_a_key_mismatch_shows_that_an_earlier_request_arrived(self, serve, client):
        peer = serve(reply(400, body='{"error": {"type": "idempotency_error"}}'))
        assert judge(SENDERS[client], peer.url) == MAYBE
        peer = serve(reply(400, body='{"error": {"type": "idempotency_error"}}'))
        assert is_doubted(SENDERS[client], peer.url)

    @pytest.mark.parametrize(
        "code",
        ["IdempotentParameterMismatch", "ConflictException", "TransactionInProgressException"],
    )
    def test_so_does_one_from_aws(self, serve, code):
        assert judge(with_botocore, serve(reply(400, {"x-amzn-errortype": code})).url) == MAYBE

    def test_a_declined_card_is_a_rejection_even_with_retries_on(self, serve):
        assert judge(with_stripe, serve(reply(402)).url, retries=2) == REJECTED

    @pytest.mark.parametrize(
        ("code", "expected"),
        [("channel_not_found", REJECTED), ("ratelimited", RETRY), ("internal_error", MAYBE)],
    )
    def test_slack_refuses_with_a_200(self, serve, code, expected):
        def post(url):
            slack_sdk.WebClient("dummy", base_url=f"{url}/").chat_postMessage(channel="a", text="b")

        answer = reply(200, body=json.dumps({"ok": False, "error": code}))
        assert judge(post, serve(answer).url) == expected
        assert is_doubted(post, serve(answer).url, no_effect=()) == (expected == MAYBE)


class TestRetryAfter:
    def pause(self, serve, headers, send=with_httpx):
        return _failures.retry_after(raised(send, serve(reply(429, headers)).url))

    @pytest.mark.parametrize("client", RAISING)
    def test_every_client_shows_it(self, serve, client):
        assert self.pause(serve, {"Retry-After": "7"}, SENDERS[client]) == 7

    @pytest.mark.parametrize(
        ("headers", "seconds"),
        [
            ({"retry-after": "0"}, 0),
            ({"RETRY-AFTER": "1.5"}, 1.5),
            ({"retry-after-ms": "250", "Retry-After": "1"}, 0.25),
            ({"retry-after-ms": "soon", "Retry-After": "1"}, 1),
            ({"x-amz-retry-after": "1500"}, 1.5),
            ({"Retry-After": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
            ({"X-RateLimit-Remaining": "9", "X-RateLimit-Reset": "9999999999"}, None),
            ({"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "20"}, 20),
            ({}, None),
            *[
                ({"Retry-After": junk}, None)
                for junk in ("", "-5", "nan", "inf", "1e999", "soon", "Sun, 99 Nov 1994 08:49 GMT")
            ],
        ],
    )
    def test_forms(self, serve, headers, seconds):
        assert self.pause(serve, headers) == seconds

    @pytest.mark.parametrize(
        "headers",
        [
            lambda at: {"Retry-After": email.utils.formatdate(at, usegmt=True)},
            lambda at: {"Retry-After": time.strftime("%A, %d-%b-%y %X GMT", time.gmtime(at))},
            lambda at: {"Retry-After": time.asctime(time.gmtime(at))},
            lambda at: {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": int(at)},
            lambda at: {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": int(at * 1000)},
        ],
        ids=["IMF", "RFC 850", "asctime", "GitHub", "milliseconds"],
    )
    def test_moments(self, serve, headers):
        assert 500 < self.pause(serve, headers(time.time() + 600)) <= 600


@pytest.mark.usefixtures("run")
class TestInATool:
    @pytest.mark.usefixtures("trueact_sandbox")
    @pytest.mark.parametrize("client", RAISING)
    def test_a_429_is_resent_and_a_lost_reply_is_not(self, serve, client):
        peer = serve(reply(429), "close", reply(200))
        write = verified(no_effect=trueact.unsent)(lambda: SENDERS[client](peer.url))
        for _ in range(2):
            with pytest.raises(InDoubt):
                write()
        assert peer.received == 2

    def test_a_pause_beyond_the_deadline_stops_the_call(self, serve):
        peer = serve(reply(429, {"Retry-After": "3600"}), reply(200))
        with pytest.raises(httpx.HTTPStatusError):
            verified(no_effect=trueact.unsent)(lambda: with_httpx(peer.url))()
        assert peer.received == 1

    @pytest.mark.parametrize(
        ("client", "kind", "declared"),
        [
            ("requests", Refusing, requests.ConnectionError),
            ("requests", Untrusted, requests.exceptions.SSLError),
            ("requests", Full, requests.ConnectTimeout),
            ("urllib", Full, OSError),
            ("urllib3", Refusing, urllib3.exceptions.NewConnectionError),
            ("httpx", Refusing, httpx.ConnectError),
            ("httpx-async", Refusing, httpx.ConnectError),
            ("httpx-async", Full, httpx.ConnectTimeout),
            ("aiohttp", Refusing, aiohttp.ClientConnectorError),
            ("aiohttp", Full, aiohttp.ConnectionTimeoutError),
            ("openai", Refusing, openai.APIConnectionError),
            ("stripe", Refusing, stripe.APIConnectionError),
            ("botocore", Refusing, botocore.exceptions.EndpointConnectionError),
        ],
    )
    def test_a_declared_class_releases_the_call(self, serve, client, kind, declared):
        peer = serve(kind=kind)
        limit = {"timeout": BRIEF} if kind is Full else {}
        error, in_doubt = through_a_tool(lambda: SENDERS[client](peer.url, **limit), declared)
        assert isinstance(error, declared)
        assert not in_doubt

    @every_client
    def test_a_declared_class_is_taken_at_its_word(self, serve, client):
        peer = serve("reset")
        _, in_doubt = through_a_tool(lambda: SENDERS[client](peer.url), Exception)
        assert not in_doubt

    @every_client
    def test_with_nothing_declared_a_refusal_is_in_doubt_only_unwatched(self, serve, client):
        peer = serve(kind=Refusing)
        _, in_doubt = through_a_tool(lambda: SENDERS[client](peer.url), ())
        assert in_doubt
        assert not is_doubted(SENDERS[client], peer.url, no_effect=())
