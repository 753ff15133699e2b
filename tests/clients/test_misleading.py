"""The write arrived, yet the last exception reads as if nothing had been sent."""

import contextlib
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
    with_httpx,
    with_requests,
    with_stripe,
    with_urllib3,
)
from tests.clients.verdicts import (
    MAYBE,
    REJECTED,
    RETRY,
    is_doubted,
    judge,
    raised,
    through_a_tool,
    verdict,
)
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
        assert is_doubted(RETRYING[client], peer.url, no_effect=no_effect)
        assert peer.received == 1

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
        assert is_doubted(RETRYING[client], peer.url)

    @pytest.mark.parametrize("client", ["botocore", "openai", "requests"])
    def test_some_clients_mark_such_an_error_so_that_no_watcher_is_needed(self, serve, client):
        peer = serve("close", reply(400))
        assert (judge(RETRYING[client], peer.url), peer.received) == (MAYBE, 2)

    def test_a_get_that_writes_and_is_retried(self, serve):
        peer = serve("die")
        assert is_doubted(functools.partial(with_requests, retries=2, method="GET"), peer.url)

    @pytest.mark.parametrize("retries", [False, None])
    def test_a_tls_error_after_sending(self, serve, retries):
        peer, trusting = serve(kind=BreakingTls), ssl.create_default_context()
        peer.authority.configure_trust(trusting)
        assert is_doubted(functools.partial(with_urllib3, retries=retries, tls=trusting), peer.url)
        assert peer.received == 1


class TestRedirects:
    @pytest.mark.parametrize("client", FOLLOWING)
    @pytest.mark.parametrize("no_effect", [trueact.unsent, Exception])
    def test_to_a_dead_port(self, serve, client, no_effect):
        peer = serve(reply(303, {"Location": serve(kind=Refusing).url}))
        assert is_doubted(FOLLOWING[client], peer.url, no_effect=no_effect)
        assert peer.received == 1

    @pytest.mark.parametrize("client", sorted(FOLLOWING.keys() - {"urllib3"}))
    def test_to_a_404(self, serve, client):
        peer = serve(reply(303, {"Location": "/receipt"}), reply(404))
        assert (is_doubted(FOLLOWING[client], peer.url), peer.received) == (True, 2)

    @pytest.mark.parametrize("client", ["urllib", "requests", "httpx", "aiohttp"])
    def test_to_an_address_that_cannot_be_followed(self, serve, client):
        peer = serve(reply(303, {"Location": "app://127.0.0.1/paid"}))
        assert (is_doubted(FOLLOWING[client], peer.url), peer.received) == (True, 1)


def with_socket(peer):
    with socket.create_connection((peer.host, peer.port)) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\n\r\n")
        connection.settimeout(0.01)
        connection.recv(1)


class TestFallbacks:
    @pytest.mark.parametrize("client", SENDERS)
    @pytest.mark.parametrize("first", ["the same client", "a socket"])
    def test_a_refused_fallback_does_not_clear_the_maybe(self, serve, client, first):
        main, spare = serve("stall" if first == "a socket" else "reset"), serve(kind=Refusing)

        def send():
            try:
                with_socket(main) if first == "a socket" else SENDERS[client](main.url)
            except Exception:
                SENDERS[client](spare.url)

        error, in_doubt = through_a_tool(send, Exception)
        assert (verdict(error), in_doubt) == (MAYBE, True)
        assert is_doubted(send, no_effect=Exception)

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


class TestWhatOnlyAWatcherSees:
    """Each is also run unwatched, where it goes wrong."""

    @pytest.mark.usefixtures("run")
    @pytest.mark.parametrize("client", ["botocore", "openai"])
    @pytest.mark.parametrize(("watch", "writes"), [(True, 1), (False, 2)])
    def test_a_hidden_retry_that_would_succeed(self, serve, client, watch, writes):
        peer = serve("close", reply(200, body="{}"))
        with contextlib.suppress(trueact.InDoubt):
            verified(watch=watch)(lambda: RETRYING[client](peer.url))()
        assert peer.received == writes

    @pytest.mark.parametrize(
        ("send", "steps"),
        [
            (RETRYING["aiohttp"], ["close", reply(400)]),
            (with_stripe, [reply(303, {"Location": "/receipt"}), reply(404)]),
            (lambda url: [with_httpx(url) for _ in range(2)], [reply(200), reply(404)]),
        ],
        ids=["a resent PUT", "a redirect", "an earlier request"],
    )
    def test_a_request_that_leaves_no_trace(self, serve, send, steps):
        assert is_doubted(send, serve(*steps).url)
        assert judge(send, serve(*steps).url) == REJECTED
