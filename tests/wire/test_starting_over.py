"""A tool's own loop comes back to a write that landed. Effects are the service's."""

import asyncio
import contextlib
import http.client
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import pytest
import requests
import tenacity

from tests.wire import clients
from tests.wire.clients import ending_of
from tests.wire.cutting import loops
from tests.wire.services import LOST, OK, Reply, Service
from trueact import InDoubt, Watch, calls, services, verified

pytestmark = pytest.mark.usefixtures("trueact_sandbox", "run")
BUSY, REFUSED = Reply(429), Reply(400)


def count(service, path="/charges"):
    return sum(each.target == path for each in service.effects)


def post(service, path, body="same", method="POST", **options):
    reply = requests.request(method, service.url + path, json=body, timeout=30, **options)
    reply.raise_for_status()


def retried(job):
    return tenacity.Retrying(stop=tenacity.stop_after_attempt(3), reraise=True)(job)


@pytest.mark.parametrize("kind", clients.PLAIN)
@pytest.mark.parametrize("method", ["POST", "GET"])
def test_a_later_failure_does_not_charge_again(kind, method, connect, service, closing):
    mailer = closing(Service())
    bank, receipts = connect(kind, service), connect(kind, mailer)

    async def buy():
        await bank.send("/charges")
        await receipts.send("/receipts", method)

    for fault in (BUSY, REFUSED, Reply(503), LOST, "no connection"):
        for watch in (True, False):
            service.reset()
            mailer.reset(*[fault] * 99)
            if fault == "no connection":
                mailer.refuse()
            ending = ending_of(bank.tool(lambda: loops(buy), watch=watch))
            assert count(service) == (1 if watch else 3), fault
            assert ending is InDoubt or not watch


def test_the_caller_is_told_why(service):
    service.reset(OK, BUSY)

    @verified
    @tenacity.retry(stop=tenacity.stop_after_attempt(3))
    def buy():
        post(service, "/charges")
        post(service, "/receipts")

    with pytest.raises(InDoubt, match="began again after a failure"):
        buy()
    assert (ending_of(buy), count(service), len(calls.find())) == (InDoubt, 1, 1)


def test_a_ready_policy_finishes_the_job_with_one_charge(closing, loopback_only):
    bank = closing(Service(OK, BUSY, honours_keys=True))

    @verified(services.idempotency_key(bank.url, lifetime=3600))
    def buy():
        retried(lambda: [post(bank, "/charges"), post(bank, "/receipts")])
        return "Done."

    assert (buy(), count(bank), count(bank, "/receipts")) == ("Done.", 1, 1)


def a_batch_that_is_retried_whole(api):
    retried(lambda: [post(api, "/charges"), post(api, "/charges?second")])


def a_new_key_for_each_try(api):
    keys = iter("abc")
    retried(
        lambda: [post(api, "/charges", headers={"Idempotency-Key": next(keys)}), post(api, "/b")]
    )


def an_alert_between_tries(api):
    for _ in range(3):
        try:
            return post(api, "/charges"), post(api, "/receipts")
        except requests.HTTPError:
            post(api, "/messages")
    return None


def a_lock_released_after_each_try(api):
    def buy():
        try:
            return post(api, "/charges"), post(api, "/receipts")
        finally:
            post(api, "/locks/7", method="DELETE")

    retried(buy)


def a_write_with_no_body(api):
    retried(lambda: [post(api, "/charges", None), post(api, "/receipts")])


def a_first_try_that_was_turned_away(api):
    api.reset(BUSY, OK, BUSY)
    retried(lambda: [post(api, "/charges"), post(api, "/receipts")])


def a_basket_emptied_before_the_failure(api):
    api.reset(OK, OK, BUSY)
    retried(lambda: [post(api, "/charges"), post(api, "/basket", method="DELETE"), post(api, "/b")])


@pytest.mark.parametrize(
    "programs",
    [
        [a_batch_that_is_retried_whole, a_new_key_for_each_try, an_alert_between_tries],
        [
            a_lock_released_after_each_try,
            a_write_with_no_body,
            a_first_try_that_was_turned_away,
            a_basket_emptied_before_the_failure,
        ],
    ],
)
def test_ways_to_start_over(service, programs):
    for program in programs:
        for watch in (True, False):
            service.reset(OK, BUSY)
            protect = verified(name=f"{program.__name__}_{watch}", watch=watch)
            ending = ending_of(protect(lambda: program(service)))  # noqa: B023
            assert (ending is InDoubt, count(service)) == (watch, 1 if watch else 2), program


def identical_items(api):
    api.reset()
    for _ in range(3):
        post(api, "/items")


def a_request_retried_in_place(api):
    for _ in range(2):
        post(api, "/uploads")
        retried(lambda: post(api, "/parts"))


def a_read_retried_in_place(api):
    for _ in range(2):
        post(api, "/uploads")
        retried(lambda: post(api, "/quota", method="GET"))


def an_expected_refusal(api):
    api.reset(OK, Reply(409), OK, OK, OK, Reply(404))
    for method in ("POST", "POST", "GET", "GET"):
        post(api, f"/tickets?{method}")
        with contextlib.suppress(requests.HTTPError):
            post(api, "/labels", method=method)


def a_habit_from_before_the_failure(api):
    api.reset(OK, OK, OK, REFUSED)
    for item in "abc":
        post(api, "/uploads")
        with contextlib.suppress(requests.HTTPError):
            post(api, "/parts", item)


def different_items_and_a_skipped_one(api):
    for item in "ab":
        post(api, "/charges", item)
        with contextlib.suppress(requests.HTTPError):
            post(api, "/receipts", item)


def an_alert_for_each_failed_try(api):
    for method in ("POST", "GET"):
        api.script.clear()
        api.script.extend([BUSY, OK, BUSY, OK])
        for _ in range(3):
            try:
                post(api, "/charges", method=method)
            except requests.HTTPError:
                post(api, "/messages", method)


def setting_up_for_each_try(api):
    for path in (
        "/v1/sessions",
        "/users/sign_in",
        "/auth/begin",
        "/locks/orders",
        "/jobs/7/status",
        "/queues/7/receive",
        "/api/conversations.open",
        "/v1/customers/cus_1",
    ):
        api.script.extend([OK, BUSY])
        retried(lambda: [post(api, path), post(api, "/charges", path)])  # noqa: B023


def writes_that_are_safe_to_repeat(api):
    for options in ({"method": "PUT"}, {"method": "PATCH"}, {"headers": {"Idempotency-Key": "k"}}):
        api.script.extend([OK, BUSY])
        retried(lambda: [post(api, "/order", **options), post(api, "/b", str(options))])  # noqa: B023


def looking_before_each_item(api):
    api.reset(*[Reply(404), OK] * 2)
    for item in "ab":
        requests.get(f"{api.url}/carts/{item}", timeout=30)
        post(api, "/carts")


def a_declared_read(api):
    retried(lambda: [post(api, "/address"), post(api, "/shipments")])


def cleaning_up_before_the_next_try(api):
    for _ in range(3):
        post(api, "/reservations")
        try:
            return post(api, "/charges")
        except requests.HTTPError:
            post(api, "/reservations/7/cancel")
    return None


def test_healthy_programs_run_as_they_would_unwatched(service):
    for program in (
        *(identical_items, a_request_retried_in_place, a_read_retried_in_place),
        *(an_expected_refusal, a_habit_from_before_the_failure, different_items_and_a_skipped_one),
        *(an_alert_for_each_failed_try, setting_up_for_each_try, writes_that_are_safe_to_repeat),
        *(looking_before_each_item, a_declared_read, cleaning_up_before_the_next_try),
    ):
        effects = []
        for watch in (Watch(reads=["POST */address"]), False):
            is_scripted = program in (setting_up_for_each_try, writes_that_are_safe_to_repeat)
            service.reset(*(() if is_scripted else (OK, BUSY)))
            verified(name=f"{program.__name__}_{bool(watch)}", watch=watch)(
                lambda: program(service)  # noqa: B023
            )()
            effects.append([(each.target, each.body) for each in service.effects])
        assert effects[0] == effects[1] != [], program
    assert calls.find() == []


def by_httpx(url, content):
    httpx.post(url, files={"file": content})


def by_aiohttp(url, content):
    async def main():
        async with aiohttp.request("POST", url, data={"file": io.BytesIO(content)}):
            pass

    asyncio.run(main())


def by_hand(url, content):
    with contextlib.closing(http.client.HTTPConnection(url.split("/")[2])) as connection:
        connection.putrequest("POST", "/files")
        connection.putheader("Content-Length", str(len(content)))
        connection.endheaders()
        connection.send(content)
        connection.getresponse().close()


@pytest.mark.parametrize("upload", [by_httpx, by_aiohttp, by_hand])
def test_bodies_that_cannot_be_seen_are_not_taken_to_be_alike(service, upload):
    service.reset(OK, REFUSED)

    @verified
    def attach():
        for content in (b"one", b"two"):
            upload(f"{service.url}/files", content)
            requests.post(f"{service.url}/attachments", timeout=30)

    attach()
    assert count(service, "/files") == 2


def test_a_hold_back_that_is_swallowed_is_no_plain_success(service, run):
    service.reset(OK, BUSY)

    @verified
    def buy():
        for _ in range(3):
            with contextlib.suppress(BaseException):
                post(service, "/charges")
                post(service, "/receipts")
                break
        return "Done."

    assert (buy(), count(service), run.calls[0].effect) == ("Done.", 1, "unverified")


class Slow(Service):
    """It applies the first request, and answers only once it is told to."""

    def __init__(self):
        self.has_applied, self.may_answer = threading.Event(), threading.Event()
        super().__init__()

    def take(self, request):
        reply, is_first = super().take(request), not self.has_applied.is_set()
        self.has_applied.set()
        if is_first:
            self.may_answer.wait(30)
        return reply


def by_a_future(bank, job, is_patient):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(job)
        bank.has_applied.wait(30)
        try:
            future.result(30 if is_patient else 0.01)
        finally:
            bank.may_answer.set()


def by_a_thread(bank, job, is_patient):
    thread = threading.Thread(target=job)
    thread.start()
    bank.has_applied.wait(30)
    thread.join(30 if is_patient else 0.01)
    if thread.is_alive():
        raise TimeoutError


def by_wait_for(bank, job, is_patient):
    async def main():
        task = asyncio.ensure_future(asyncio.to_thread(job))
        await asyncio.to_thread(bank.has_applied.wait, 30)
        try:
            await asyncio.wait_for(task, 30 if is_patient else 0.01)
        finally:
            bank.may_answer.set()

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("wait", [by_a_future, by_a_thread, by_wait_for])
@pytest.mark.parametrize(("watch", "is_inline"), [(True, False), (True, True), (False, False)])
def test_a_job_that_was_given_up_on_is_not_resent(closing, loopback_only, wait, watch, is_inline):
    bank = closing(Slow())

    @verified(watch=watch)
    def buy():
        with contextlib.suppress(TimeoutError):
            return wait(bank, lambda: post(bank, "/charges"), is_patient=False)
        if is_inline:
            return post(bank, "/charges")
        return wait(bank, lambda: post(bank, "/charges"), is_patient=True)

    ending_of(buy)
    bank.may_answer.set()
    assert count(bank) == (1 if watch else 2)


def test_a_job_that_was_only_polled_may_be_followed_by_its_like(closing, loopback_only):
    bank = closing(Slow())

    @verified
    def buy_two():
        with ThreadPoolExecutor(1) as pool:
            jobs = [pool.submit(post, bank, "/charges") for _ in range(2)]
            with pytest.raises(TimeoutError):
                jobs[0].result(0.01)
            bank.may_answer.set()
            for job in jobs:
                job.result(30)
            pool.submit(post, bank, "/receipts").result()
            pool.submit(post, bank, "/receipts").result()

    buy_two()
    assert (count(bank), count(bank, "/receipts"), calls.find()) == (2, 2, [])


def test_leaving_another_job_stops_no_write(service):
    @verified
    def add_two():
        may_end = threading.Event()
        (spinner := threading.Thread(target=may_end.wait)).start()
        spinner.join(0.001)
        may_end.set()
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(post, [service] * 2, ["/charges"] * 2))

    add_two()
    assert (count(service), calls.find()) == (2, [])
