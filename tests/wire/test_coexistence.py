"""The watchers beside other libraries that patch the same clients."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest
import requests
import responses
import respx
import vcr
from opentelemetry import trace

import trueact
from tests.support.telemetry import run_fresh, run_script
from tests.wire import clients
from tests.wire.clients import FAMILIES, again_and_again, ending_of
from tests.wire.services import Reply
from trueact import InDoubt, verified

pytest_plugins = ["tests.support.telemetry"]
pytestmark = pytest.mark.usefixtures("trueact_sandbox", "run")

INSTRUMENTORS = {
    "requests": "RequestsInstrumentor",
    "urllib3": "URLLib3Instrumentor",
    "httpx": "HTTPXClientInstrumentor",
    "aiohttp_client": "AioHttpClientInstrumentor",
    "threading": "ThreadingInstrumentor",
}


def instrumentor(name):
    module = importlib.import_module(f"opentelemetry.instrumentation.{name}")
    return getattr(module, INSTRUMENTORS[name])()


def is_watched(client, service):
    service.reset(Reply(502))
    return ending_of(client.tool(again_and_again(client))) is InDoubt and len(service.effects) == 1


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("requests", clients.Requests),
        ("urllib3", clients.Urllib3),
        ("httpx", clients.Httpx),
        ("httpx", clients.AsyncHttpx),
        ("aiohttp_client", clients.Aiohttp),
    ],
)
def test_opentelemetry_after_the_watchers(service, connect, telemetry, name, kind):
    assert is_watched(connect(kind, service), service)
    instrumentor(name).instrument(tracer_provider=telemetry.provider)
    try:
        assert is_watched(connect(kind, service), service)
    finally:
        instrumentor(name).uninstrument()
    spans = len(telemetry.spans("POST"))
    assert is_watched(connect(kind, service), service)
    assert len(telemetry.spans("POST")) == spans > 0


def test_opentelemetrys_threads_after_the_watchers(service, telemetry):
    def post():
        traced.append(trace.get_current_span().is_recording())
        requests.post(service.url)

    def on_thread(thread):
        thread.start()
        thread.join()

    ways = (
        lambda: on_thread(threading.Thread(target=post)),
        lambda: on_thread(threading.Timer(0, post)),
        lambda: pool.submit(post).result(),
    )

    def endings(turn):
        service.reset(*[Reply(502)] * 3)
        return [ending_of(verified(name=f"{turn}{n}")(way)) for n, way in enumerate(ways)]

    traced = []
    with ThreadPoolExecutor(1) as pool:
        verified(name="first")(lambda: None)()
        instrumentor("threading").instrument()
        try:
            assert endings("on") == [InDoubt] * 3
        finally:
            instrumentor("threading").uninstrument()
        assert endings("off") == [InDoubt] * 3
    assert traced == [True] * 3 + [False] * 3


def test_respx(run):
    with respx.mock:
        route = respx.post("http://127.0.0.1/orders").mock(side_effect=[httpx.Response(502)])
        with httpx.Client(verify=clients.TLS) as session:
            place = verified(name="place")(lambda: session.post("http://127.0.0.1/orders").is_error)
            assert [ending_of(place), ending_of(place), route.call_count] == [InDoubt, InDoubt, 1]


def test_responses_stands_above_the_wire_so_the_tool_is_judged_by_its_error(service, connect):
    with responses.RequestsMock() as mocked:
        mocked.post(service.url, status=502)
        place = verified(name="place")(lambda: requests.post(service.url).raise_for_status())
        assert ending_of(place) is InDoubt
    assert is_watched(connect(clients.Requests, service), service)


@pytest.mark.parametrize("kind", [clients.Urllib, *FAMILIES])
def test_vcr_records_and_replays(service, connect, run, tmp_path, kind):
    for mode in ("once", "none"):
        with vcr.use_cassette(tmp_path / "cassette.yaml", record_mode=mode):
            client = connect(kind, service)
            assert client.tool(again_and_again(client))() == "Done."
        assert (len(service.requests), run.calls[-1].effect) == (1, "applied")
    assert is_watched(connect(kind, service), service)


def test_a_later_mock_is_left_as_it_is(service, connect):
    client = connect(clients.Httpx, service)
    assert is_watched(client, service)
    with mock.patch.object(httpx.HTTPTransport, "handle_request") as fake:
        fake.return_value = httpx.Response(200, text="mocked")
        assert client.tool(client.send)() == b"mocked"
    assert is_watched(client, service)


def test_uninstrument_leaves_the_watchers_on(service, connect):
    trueact.instrument()
    trueact.uninstrument()
    assert all(is_watched(connect(kind, service), service) for kind in FAMILIES)


# What follows needs a process in which the watchers have yet to be installed.

PRELUDE = """
import asyncio, itertools, sys, trueact

trueact.configure(ledger="memory://")
url, names = sys.argv[1], map(str, itertools.count())

def protect(body=lambda: None):
    return trueact.verified(name="tool" + next(names))(lambda: body())()

def by_urllib():
    import urllib.error, urllib.request
    try:
        urllib.request.urlopen(url, b"{}")
    except urllib.error.HTTPError:
        pass

def by_requests():
    import requests
    requests.post(url)

def by_httpx():
    import httpx
    httpx.post(url, verify=False)

def by_aiohttp():
    import aiohttp
    async def post():
        async with aiohttp.request("POST", url):
            pass
    asyncio.run(post())

def by_thread():
    import threading
    thread = threading.Thread(target=by_urllib)
    thread.start()
    thread.join()

def assert_watched(*senders):
    for send in senders or (by_urllib, by_requests, by_httpx, by_aiohttp, by_thread):
        try:
            protect(send)
        except trueact.InDoubt:
            continue
        raise AssertionError(send.__name__)
"""


@pytest.fixture
def in_a_new_process(service):
    def run(script, how=run_script):
        service.reset(*[Reply(502)] * 50)
        how(f"import sys; sys.argv[1:] = [{service.url!r}]", PRELUDE, script)

    return run


def test_importing_patches_nothing_and_clients_imported_later_are_watched(in_a_new_process):
    in_a_new_process(
        """
        import http.client, threading, types
        trueact.verified(kind="read", name="read")(lambda: None)()
        for method in (threading.Thread.start, http.client.HTTPConnection.endheaders):
            assert type(method) is types.FunctionType
        protect()
        assert not {"urllib3", "httpx", "aiohttp"} & set(sys.modules)
        assert_watched()
    """,
        run_fresh,
    )


def test_opentelemetry_before_the_watchers(in_a_new_process):
    in_a_new_process(f"""
        from importlib import import_module
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        class Clients(SpanProcessor):
            def on_end(self, span):
                seen.add(span.instrumentation_scope.name.rpartition(".")[2])

        seen, provider = set(), TracerProvider()
        provider.add_span_processor(Clients())
        instrumentors = [
            getattr(import_module("opentelemetry.instrumentation." + name), kind)()
            for name, kind in {INSTRUMENTORS}.items()
        ]
        for each in instrumentors:
            each.instrument(tracer_provider=provider)
        assert_watched()
        assert seen == {{"requests", "httpx", "aiohttp_client"}}, seen
        seen.clear()
        for each in instrumentors:
            each.uninstrument()
        assert_watched()
        assert not seen, seen
    """)


def test_mocks_in_place_at_the_first_call_do_not_take_the_watchers_with_them(in_a_new_process):
    in_a_new_process("""
        import http.client, threading
        from unittest import mock
        import aiohttp, httpx, requests

        start = threading.Thread.start
        with (
            mock.patch("http.client.HTTPConnection"),
            mock.patch("httpx.HTTPTransport.handle_request", return_value=httpx.Response(502)),
            mock.patch("aiohttp.BaseConnector.connect", autospec=True),
            mock.patch("threading.Thread.start", lambda self: start(self)),
        ):
            protect(by_httpx)
        assert_watched()
    """)


def test_a_cassette_in_place_at_the_first_call_does_not_either(in_a_new_process, tmp_path):
    in_a_new_process(f"""
        import responses, respx, vcr

        with vcr.use_cassette({str(tmp_path / "cassette.yaml")!r}):
            protect()
            by_httpx(), by_requests()
            with respx.mock, responses.RequestsMock():
                protect()
        assert_watched()
    """)
