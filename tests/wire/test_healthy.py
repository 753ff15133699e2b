"""No false alarm: what healthy tools do must work as it would without watching."""

import asyncio
import json
import logging
import logging.handlers
import multiprocessing.pool
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import requests
import urllib3

import trueact
from tests.wire import clients
from tests.wire.clients import FAMILIES, StatusError, again_and_again, ending_of
from tests.wire.services import LOST, OK, Reply, Service
from trueact import InDoubt, Watch, calls, verified

pytestmark = pytest.mark.usefixtures("trueact_sandbox", "run")


@pytest.fixture(params=FAMILIES)
def client(request, connect, service):
    return connect(request.param, service)


def assert_all_is_well(run):
    assert {(call.outcome, call.effect) for call in run.calls} == {("success", "applied")}
    assert calls.find() == []


def assert_can_fail_and_run_again(read):
    """After a write, the first error would be `InDoubt` and the second call would not run."""
    errors = [ValueError("out of stock")]

    @verified
    def place():
        read()
        if errors:
            raise errors.pop()
        return "Placed."

    assert [ending_of(place), ending_of(place)] == [ValueError, "Placed."]


def test_paged_reads_may_fail_and_be_retried_before_the_write(client, service, run):
    service.reset(OK, Reply(502), OK, OK)

    async def body():
        for page in (1, 2, 2, 3):
            await client.send(f"/orders?page={page}", "GET", check=False)
        return await client.send() and "Placed."

    assert client.tool(body)() == "Placed."
    assert_all_is_well(run)


def test_a_token_is_refreshed_and_the_write_sent_again(client, service, run):
    service.reset(Reply(401), Reply(503, is_refusal=True), Reply(is_refusal=True))

    async def body():
        assert await client.send(check=False) == 401
        for _ in range(2):
            await client.send("/idp/token", body=b"grant_type=refresh_token", check=False)
        return await client.send() and "Placed."

    assert client.tool(body)() == "Placed."
    assert len(service.effects) == 1
    assert_all_is_well(run)


def test_a_model_call_is_no_write(service):
    with openai.OpenAI(api_key="dummy", base_url=f"{service.url}/v1") as model:

        def think():
            model.responses.create(model="m", input="a long prompt " * 2000)
            model.chat.completions.create(model="m", messages=[])

        assert_can_fail_and_run_again(think)


@pytest.mark.parametrize(
    ("api", "operation", "arguments"),
    [
        ("sqs", "list_queues", {}),
        ("dynamodb", "get_item", {"TableName": "orders", "Key": {}}),
        ("dynamodb", "scan", {"TableName": "orders"}),
        ("cloudwatch", "describe_alarms", {}),
        ("sts", "get_caller_identity", {}),
    ],
)
def test_amazons_reads_are_no_writes(service, closing, api, operation, arguments):
    amazon = closing(clients.aws(api, service.url))

    def read():  # The SDK's own retries get through, too.
        service.reset(LOST)
        ending_of(lambda: getattr(amazon, operation)(**arguments))
        assert len(service.requests) >= 2

    assert_can_fail_and_run_again(read)


def test_a_logging_handler_that_posts_is_not_the_tools_work(service):
    log = logging.Logger("shop")
    log.addHandler(logging.handlers.HTTPHandler(service.host, "/ingest", "POST"))
    assert_can_fail_and_run_again(lambda: log.warning("placing"))
    assert len(service.requests) == 2


def test_an_exporter_that_posts_is_not_the_tools_work(service):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider, export

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter(f"{service.url}/in")))
    assert_can_fail_and_run_again(lambda: provider.get_tracer("shop").start_span("work").end())
    assert len(service.requests) == 2


@pytest.mark.parametrize(("reads", "ending"), [(["POST */lookup"], "Done."), ([], InDoubt)])
def test_an_author_can_declare_a_read(client, service, reads, ending):
    service.reset(Reply(502))
    tool = client.tool(again_and_again(client, path="/lookup?id=1"), watch=Watch(reads=reads))
    assert ending_of(tool) == ending


def test_a_steps_writes_are_its_own(service, run):
    service.reset(OK, Reply(429))

    @verified
    def post(path):
        requests.post(service.url + path).raise_for_status()

    @verified
    def place():
        post("/orders")
        post("/receipts")
        return "Placed."

    assert [ending_of(place), ending_of(place)][-1] == "Placed."
    assert [each.target for each in service.effects] == ["/orders", "/receipts"]
    assert calls.find() == []


@pytest.mark.parametrize("together", [False, True], ids=["in turn", "at once"])
def test_a_batch_costs_the_same_for_each_write(monkeypatch, loop, together):
    """Counts lines run, since a clock would measure the machine."""

    async def answer(pool, request):
        await asyncio.sleep(0)
        return sys.modules["httpcore"].Response(200)

    monkeypatch.setattr("httpcore.AsyncConnectionPool.handle_async_request", answer)
    session, lines = httpx.AsyncClient(verify=clients.TLS), []

    @verified
    async def upload(count):
        writes = [session.post("http://127.0.0.1/rows") for _ in range(count)]
        return len(await asyncio.gather(*writes) if together else [await one for one in writes])

    def trace(frame, event, argument):
        lines[-1] += event == "line"
        return trace if frame.f_globals.get("__name__", "").startswith("trueact") else None

    tracer = sys.gettrace()
    for count in (50, 500):
        lines.append(0)
        sys.settrace(trace)
        try:
            assert asyncio.run(upload(count)) == count
        finally:
            sys.settrace(tracer)
    assert lines[1] < 11 * lines[0]


@pytest.mark.parametrize("kind", [clients.Requests, clients.Httpx, clients.Aiohttp])
def test_a_healthy_write_takes_few_calls(kind, closing, connect, loopback_only):
    client, counts = connect(kind, closing(Service(keeps_alive=True))), []

    def count(frame, event, argument):
        counts[-1] += event == "call" and frame.f_globals.get("__name__", "").startswith("trueact.")

    async def body():
        for _ in range(writes):
            sent = client.session.post(client.url)
            if client.is_async:
                await (await sent).read()

    for writes in (2, 2, 102):  # noqa: B007
        tool = client.tool(body)
        counts.append(0)
        sys.setprofile(count)
        try:
            tool()
        finally:
            sys.setprofile(None)
    assert counts[2] - counts[1] < 100 * 30


def on_threads(jobs):
    threads = [threading.Thread(target=job) for job in jobs]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))


def on_an_executor(jobs):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda job: job(), jobs))


def on_a_thread_pool(jobs):
    with multiprocessing.pool.ThreadPool(4) as pool:
        pool.map_async(lambda job: job(), jobs).get(20)


def on_tasks(jobs):
    async def main():
        await asyncio.gather(*map(asyncio.to_thread, jobs))

    asyncio.run(main())


WAYS = [on_threads, on_an_executor, on_a_thread_pool, on_tasks]


@pytest.mark.parametrize("way", WAYS)
def test_writes_at_once_all_go_through(service, run, way):
    verified(name="place")(lambda: way([lambda: requests.post(service.url)] * 8))()
    assert len(service.effects) == 8
    assert_all_is_well(run)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("way", WAYS)
def test_a_retry_on_another_thread_is_held_back_and_nobody_hangs(service, way):
    service.reset(Reply(502))

    def job():
        return requests.post(service.url).ok or requests.post(service.url)

    with pytest.raises(InDoubt) as caught:
        verified(name="place")(lambda: way([job]))()
    assert not isinstance(caught.value.__cause__, multiprocessing.TimeoutError)
    assert len(service.effects) == 1


@pytest.mark.parametrize(
    ("safely", "fault"),
    [
        ({"headers": {"Idempotency-Key": "k1"}}, Reply(is_cut=True)),
        ({"body": json.dumps({"note": "x" * 9000, "idempotency_key": "k1"}).encode()}, LOST),
        ({"method": "PUT"}, Reply(502)),
        ({"method": "DELETE"}, LOST),
    ],
    ids=["header", "field", "PUT", "DELETE"],
)
def test_a_safe_retry_that_lands_leaves_no_doubt(client, service, run, safely, fault):
    service.reset(fault)
    assert client.tool(again_and_again(client, **safely))() == "Done."
    assert len(service.requests) == 2
    assert_all_is_well(run)


def test_a_retry_under_another_key_is_held_back(client, service):
    service.reset(Reply(502))

    async def body():
        for key in "ab":
            await client.send(headers={"Idempotency-Key": key}, check=False)

    assert ending_of(client.tool(body)) is InDoubt
    assert len(service.effects) == 1


def test_urllib3s_own_retry_of_a_delete_finds_it_gone(service, run):
    service.reset(LOST, Reply(404))
    remove = verified(name="remove")(lambda: urllib3.request("DELETE", service.url).status)
    assert remove() == 404
    assert_all_is_well(run)


@pytest.mark.parametrize("status", [404, 409, 410])
def test_a_handled_refusal_is_taken_at_the_tools_word(client, service, run, status):
    service.reset(Reply(status, {"type": "ConflictException" if status == 409 else "NotFound"}))

    async def body():
        try:
            await client.send()
        except StatusError:
            return "Nothing to do."

    assert client.tool(body)() == "Nothing to do."
    assert_all_is_well(run)


@pytest.mark.parametrize("way", ["file", "process", "log"])
def test_a_fallback_is_an_effect_and_a_log_is_not(client, service, run, tmp_path, way):
    outbox = tmp_path / ("shop.log" if way == "log" else "outbox")
    service.refuse()

    async def body():
        try:
            await client.send()
        except Exception:
            append(outbox, way)
        return "Queued."

    place = client.tool(body)
    assert [place(), place()] == ["Queued."] * 2
    assert outbox.read_text() == "A1\n" * (2 if way == "log" else 1)
    assert (run.calls[0].outcome == "success") == (way != "log")


def append(path, way):
    if way == "process":
        subprocess.run(["sh", "-c", 'echo A1 >> "$0"', path], check=True)
    else:
        with path.open("a") as file:
            file.write("A1\n")


def test_two_calls_at_once_do_not_see_each_others_requests(service, connect):
    client, has_failed, is_done = (
        connect(clients.Aiohttp, service),
        *(asyncio.Event() for _ in "12"),
    )
    service.reset(Reply(502))

    @verified
    async def first():
        await client.send(check=False)
        has_failed.set()
        await is_done.wait()

    @verified
    async def second():
        await has_failed.wait()
        try:
            return await client.send() and "Placed."
        finally:
            is_done.set()

    async def both():
        return await asyncio.gather(first(), second(), return_exceptions=True)

    doubt, result = client.run(both())
    assert (type(doubt), result) == (InDoubt, "Placed.")


def test_a_pool_first_used_in_an_attempt_serves_each_later_caller(service):
    service.reset(Reply(502), OK, Reply(502))
    with ThreadPoolExecutor(1) as pool:

        def post():
            return pool.submit(requests.post, service.url).result().status_code

        assert ending_of(verified(name="first")(post)) is InDoubt
        assert post() == 200
        assert ending_of(verified(name="later")(post)) is InDoubt


def test_a_thread_that_outlives_its_attempt_is_left_alone(service):
    service.reset(Reply(502), Reply(502))
    jobs, statuses = queue.Queue(), queue.Queue()

    def work():
        while jobs.get():
            statuses.put(requests.post(service.url).status_code)

    def post():
        jobs.put(True)
        return statuses.get(timeout=20)

    @verified
    def place():
        threading.Thread(target=work, daemon=True).start()
        return post()

    assert ending_of(place) is InDoubt
    assert [post(), post()] == [502, 200]
    jobs.put(False)


def test_a_run_outside_any_tool_is_not_watched(closing):
    service = closing(Service(Reply(502)))
    verified(name="other")(lambda: None)()
    with trueact.run():
        assert [requests.post(service.url).status_code for _ in range(2)] == [502, 200]
