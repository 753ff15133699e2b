"""The write arrived, yet the last exception reads as if nothing had been sent."""

import functools
import socket
import ssl
import time

import httpx
import pytest
import stripe
import urllib3

import trueact
from tests.clients.peers import BreakingTls, Full, Refusing, reply
from tests.clients.senders import (
    SENDERS,
    with_aiohttp,
    with_botocore,
    with_httpx,
    with_requests,
    with_stripe,
    with_urllib3,
)
from tests.clients.verdicts import MAYBE, REJECTED, RETRY, judge, raised, through_a_tool, verdict
from trueact import verified


def with_stripe_defaults(url):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stripe, "api_base", url)
        return stripe.Refund.create(charge="ch_1", api_key="sk_test_dummy")


RETRYING = {
    **{
        name: functools.partial(SENDERS[name], retries=2)
        for name in ("botocore", "openai", "stripe", "github")
    },
    "stripe-module": with_stripe_defaults,
    "requests": functools.partial(with_requests, retries=2, method="PUT"),
    "urllib3": functools.partial(with_urllib3, retries=None, method="PUT"),
    "aiohttp": functools.partial(with_aiohttp, method="PUT"),
}
FOLLOWING = {
    **{name: SENDERS[name] for name in ("urllib", "requests", "aiohttp", "openai")},
    **{name: functools.partial(SENDERS[name], follow=True) for name in SENDERS if "httpx" in name},
    "urllib3": functools.partial(with_urllib3, retries=urllib3.Retry(connect=0)),
    "stripe": with_stripe,
}


@pytest.fixture(autouse=True)
def no_back_off(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


class TestHiddenRetries:
    @pytest.mark.parametrize("client", RETRYING)
    @pytest.mark.parametrize("no_effect", [trueact.unsent, Exception])
    def test_dropped_and_then_refused(self, serve, client, no_effect):
        peer = serve("die")
        error, in_doubt = through_a_tool(lambda: RETRYING[client](peer.url), no_effect)
        assert (verdict(error), in_doubt, peer.received) == (MAYBE, True, 1)

    @pytest.mark.parametrize(
        ("client", "status"),
        [
            *[(name, s) for name in ("botocore", "openai", "requests") for s in (400, 429)],
            *[(name, s) for name in ("stripe", "stripe-module") for s in (401, 429)],
            ("github", 422),
        ],
    )
    def test_dropped_and_then_rejected(self, serve, client, status):
        peer = serve("close", reply(status))
        assert judge(RETRYING[client], peer.url) not in (RETRY, REJECTED)
        assert peer.received >= 2

    @pytest.mark.parametrize("retries", [False, None])
    def test_a_tls_error_after_sending(self, serve, retries):
        peer, trusting = serve(kind=BreakingTls), ssl.create_default_context()
        peer.authority.configure_trust(trusting)
        assert judge(with_urllib3, peer.url, retries=retries, tls=trusting) == MAYBE
        assert peer.received == (1 if retries is False else 4)


class TestRedirects:
    @pytest.mark.parametrize("client", FOLLOWING)
    @pytest.mark.parametrize("no_effect", [trueact.unsent, Exception])
    def test_to_a_dead_port(self, serve, client, no_effect):
        peer = serve(reply(303, {"Location": serve(kind=Refusing).url}))
        error, in_doubt = through_a_tool(lambda: FOLLOWING[client](peer.url), no_effect)
        assert (verdict(error), in_doubt, peer.received) == (MAYBE, True, 1)

    @pytest.mark.parametrize("client", sorted(FOLLOWING.keys() - {"urllib3", "stripe"}))
    def test_to_a_404(self, serve, client):
        peer = serve(reply(303, {"Location": "/receipt"}), reply(404))
        assert (judge(FOLLOWING[client], peer.url), peer.received) == (MAYBE, 2)

    @pytest.mark.parametrize("client", ["urllib", "requests", "httpx", "aiohttp"])
    def test_to_an_address_that_cannot_be_followed(self, serve, client):
        peer = serve(reply(303, {"Location": "app://127.0.0.1/paid"}))
        assert (judge(FOLLOWING[client], peer.url), peer.received) == (MAYBE, 1)


def with_socket(peer):
    with socket.create_connection((peer.host, peer.port)) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\n\r\n")
        connection.settimeout(0.01)
        connection.recv(1)


class TestFallbacks:
    @pytest.mark.parametrize("client", SENDERS)
    @pytest.mark.parametrize("no_effect", [trueact.unsent, Exception])
    @pytest.mark.parametrize("first", ["the same client", "a socket"])
    def test_a_refused_fallback_does_not_clear_the_maybe(self, serve, client, no_effect, first):
        main, spare = serve("stall" if first == "a socket" else "reset"), serve(kind=Refusing)

        def send():
            try:
                with_socket(main) if first == "a socket" else SENDERS[client](main.url)
            except Exception:
                SENDERS[client](spare.url)

        error, in_doubt = through_a_tool(send, no_effect)
        assert (verdict(error), in_doubt) == (MAYBE, True)

    @pytest.mark.parametrize("client", ["requests", "httpx", "httpx-async", "aiohttp"])
    def test_nor_does_one_that_times_out_connecting(self, serve, client):
        def send():
            try:
                with_socket(serve("stall"))
            except TimeoutError:
                SENDERS[client](serve(kind=Full).url, 0.05)

        assert judge(send) == MAYBE

    def test_nor_does_a_full_pool(self, serve):
        peer = serve(reply(200, length=999))
        options = {"limits": httpx.Limits(max_connections=1), "verify": False}
        with httpx.Client(**options) as client, client.stream("GET", peer.url):
            post = functools.partial(client.post, peer.url, timeout=0.01)

            def fall_back():
                try:
                    with_socket(serve("stall"))
                except TimeoutError:
                    post()

            assert (judge(post), judge(fall_back), peer.received) == (RETRY, MAYBE, 1)

    @pytest.mark.parametrize("client", ["requests", "httpx", "openai"])
    def test_nor_does_a_declared_class_that_could_be_either_phase(self, serve, client):
        def send():
            try:
                with_socket(serve("stall"))
            except TimeoutError:
                SENDERS[client](serve("reset").url)

        _, in_doubt = through_a_tool(send, Exception)
        assert in_doubt

    @pytest.mark.parametrize(
        ("first", "second", "expected"),
        [
            ("refuse", "close", MAYBE),
            ("refuse", "refuse", RETRY),
            (reply(500), reply(400), MAYBE),
            (reply(404), reply(400), REJECTED),
        ],
        ids=range(4),
    )
    def test_every_request_must_be_unsent(self, serve, first, second, expected):
        main, spare = (serve(kind=Refusing) if s == "refuse" else serve(s) for s in (first, second))

        def send():
            try:
                with_requests(main.url)
            except Exception:
                with_requests(spare.url)

        assert judge(send) == expected

    @pytest.mark.usefixtures("run")
    def test_an_error_that_the_caller_is_handling_is_not_the_tools(self, serve):
        write = verified(no_effect=httpx.ConnectError)(lambda: with_httpx(serve(kind=Refusing).url))
        try:
            raise TimeoutError
        except TimeoutError:
            assert isinstance(raised(write), httpx.ConnectError)


@pytest.mark.usefixtures("run")
class TestWhatNoWrapperCanSee:
    """The limits that docs/failures.md names. If one of these fails, update that page."""

    @pytest.mark.parametrize("client", ["botocore", "openai"])
    def test_a_hidden_retry_that_succeeds_has_written_twice(self, serve, client):
        peer = serve("close", reply(200, body="{}"))
        verified(lambda: RETRYING[client](peer.url))()
        assert peer.received == 2

    def test_botocore_returns_normally_from_a_junk_body(self, serve):
        peer = serve(reply(200, body="{junk"))
        assert "MessageId" not in verified(lambda: with_botocore(peer.url))()

    def test_aiohttp_keeps_no_trace_of_a_resent_put_that_was_answered(self, serve):
        peer = serve("close", reply(400))
        assert (judge(RETRYING["aiohttp"], peer.url), peer.received) == (REJECTED, 2)

    def test_stripe_keeps_no_trace_of_a_redirect_that_was_answered(self, serve):
        peer = serve(reply(303, {"Location": "/receipt"}), reply(404))
        assert (judge(with_stripe, peer.url), peer.received) == (REJECTED, 2)

    def test_an_earlier_request_that_succeeded_leaves_no_trace(self, serve):
        peer = serve(reply(200), reply(404))
        assert judge(lambda: [with_httpx(peer.url) for _ in range(2)]) == REJECTED
