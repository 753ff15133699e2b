"""Healthy programs that send one request again on purpose. Each public function is one."""

# ruff: noqa: RET503

import asyncio
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

ITEMS = ("a", "b", "c")


def _only_the_last(item):
    if item != ITEMS[-1]:
        raise KeyError(item)
    return item


def _retried(job):
    for _ in range(3):
        try:
            return job()
        except OSError:
            continue


def alert_in_a_handler(api):
    for item in ITEMS:
        try:
            _only_the_last(item)
        except KeyError:
            api.post("/alerts")


def alert_through_a_helper(api):
    def alert():
        api.post("/alerts")

    for i in range(3):
        try:
            _only_the_last(ITEMS[i])
        except KeyError:
            alert()


def alert_for_each_failed_try(api):
    def charge():
        try:
            return api.busy_twice()
        except OSError:
            api.post("/alerts")
            raise

    return _retried(charge)


def alert_before_backing_off(api):
    for _ in range(3):
        try:
            return api.busy_twice()
        except OSError:
            api.post("/alerts")


def fill_a_cache(api):
    cache, todo = {}, list(ITEMS)
    while todo:
        try:
            cache[item := todo.pop()]
        except KeyError:
            cache[item] = api.post("/ids")
    return cache


def make_what_is_missing(api):
    todo = list(ITEMS)
    while todo:
        try:
            _only_the_last(todo.pop())
            continue
        except KeyError:
            pass
        api.post("/folders")


def open_a_session_for_each_try(api):
    return _retried(lambda: (api.post("/v1/sessions"), api.busy_twice()))


def sign_in_for_each_try(api):
    return _retried(lambda: (api.post("/users/sign_in"), api.busy_twice()))


def take_a_lease_for_each_try(api):
    return _retried(lambda: (api.post("/locks/orders"), api.busy_twice()))


def log_each_try(api):
    for attempt in range(3):
        try:
            api.post("/logs", attempt)
            return api.busy_twice()
        except OSError:
            continue


def poll_by_raising(api):
    answers = iter(ITEMS)
    while True:
        try:
            api.post("/jobs/7/check")
            return _only_the_last(next(answers))
        except KeyError:
            continue


def fail_over(api):
    for host in ITEMS:
        try:
            api.post("/tickets")
            return _only_the_last(host)
        except KeyError:
            continue


def fail_over_by_index(api):
    for i in range(len(ITEMS)):
        try:
            api.post("/tickets")
            return _only_the_last(ITEMS[i])
        except KeyError:
            continue


def fail_over_with_an_else(api):
    for number, host in enumerate(ITEMS):
        api.post("/tickets", host)
        with contextlib.suppress(KeyError):
            found = number, _only_the_last(host)
            break
    else:
        found = None
    return found


def look_for_a_free_port(api):
    for port in range(3):
        try:
            api.post("/tickets")
            return _only_the_last(ITEMS[port])
        except KeyError:
            continue


def count_each_try_in_a_finally(api):
    for _ in range(3):
        try:
            return api.busy_twice()
        except OSError:
            continue
        finally:
            api.post("/meter")


def toggle_round_each_item(api):
    @contextlib.contextmanager
    def paused():
        api.post("/toggle")
        try:
            yield
        finally:
            api.post("/toggle")

    for item in ITEMS:
        with contextlib.suppress(KeyError), paused():
            _only_the_last(item)


def work_off_a_queue(api):
    todo = list(ITEMS)
    while todo:
        try:
            api.post("/tickets")
            _only_the_last(todo.pop())
        except KeyError:
            continue


def work_off_a_queue_in_a_block(api):
    todo = list(ITEMS)
    while todo:
        with contextlib.nullcontext(todo.pop()):
            api.post("/tickets")


def retry_each_item_in_place(api):
    for _item in ITEMS:
        for _attempt in range(3):
            try:
                api.post("/tickets")
                break
            except OSError:
                continue


def retry_each_of_a_count_in_place(api):
    for _ in range(3):
        for _attempt in range(3):
            try:
                api.post("/tickets")
                break
            except OSError:
                continue


def stop_a_batch_at_a_quota(api):
    made = []
    for _ in range(5):
        try:
            made.append(api.post("/tickets"))
        except OSError:
            continue
        if len(made) == 3:
            break
    return made


def drain_after_each_write(api):
    rounds = list(ITEMS)
    while rounds:
        api.post("/flush")
        pending = iter(rounds.pop())
        try:
            while True:
                next(pending)
        except StopIteration:
            pass


def generate(api):
    def tickets():
        while True:
            try:
                yield api.post("/tickets")
            except OSError:
                continue

    return [ticket for ticket, _ in zip(tickets(), ITEMS, strict=False)]


def comprehend(api):
    for _ in range(3):
        try:
            return [api.post("/tickets") for _ in ITEMS], {api.post("/ids") for _ in ITEMS}
        except OSError:
            continue


def walk_a_tree(api):
    def walk(node):
        api.post("/nodes")
        try:
            children = node["children"]
        except KeyError:
            return 1
        return sum(walk(child) for child in children)

    return walk({"children": [{}, {"children": [{}, {}]}]})


def match_each_event(api):
    events = [{"n": 1}, ["x"], {"n": 2}, None]
    while True:
        try:
            match events.pop(0):
                case {"n": _}:
                    api.post("/tickets")
                case None:
                    return
        except OSError:
            continue


def sort_by_a_request(api):
    for _ in range(3):
        try:
            return sorted(ITEMS, key=lambda _: api.post("/scores"))
        except OSError:
            continue


def gather_from_a_map(api):
    ids = set()
    for _ in range(3):
        try:
            return ids.update(map(api.post, ["/ids", "/ids"]))
        except OSError:
            continue


def substitute_by_a_request(api):
    for _ in range(3):
        try:
            return re.sub("x", lambda _: api.post("/ids"), "x x")
        except OSError:
            continue


class _Pages:
    def __init__(self, api):
        self.api, self.left = api, iter(ITEMS)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.left), self.api.post("/cursors/7/next")


def list_an_iterator(api):
    for _ in range(3):
        try:
            return list(_Pages(api))
        except OSError:
            continue


def unpack_an_iterator(api):
    for _ in range(3):
        try:
            return [*_Pages(api)]
        except OSError:
            continue


def map_in_pools(api):
    with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool:
        list(executor.map(lambda _: api.post("/tickets"), ITEMS))
        pool.map(lambda _: api.post("/ids"), ITEMS)


async def _streamed():
    for item in ITEMS:
        await asyncio.sleep(0)
        yield item


def stream_after_each_write(api):
    async def main():
        for _ in range(3):
            try:
                api.post("/tickets")
                async for _item in _streamed():
                    pass
            except OSError:
                continue

    asyncio.run(main())


def fail_over_along_a_stream(api):
    async def main():
        async with contextlib.aclosing(_streamed()) as hosts:
            async for host in hosts:
                try:
                    api.post("/tickets")
                    return _only_the_last(host)
                except KeyError:
                    continue

    return asyncio.run(main())


def gather_tasks(api):
    async def one():
        await asyncio.sleep(0)
        return api.post("/tickets")

    async def main():
        for _ in range(3):
            try:
                return await asyncio.gather(one(), one(), one())
            except OSError:
                continue

    return asyncio.run(main())


def skip_bad_items_of_a_group(api):
    for item in ITEMS:
        try:
            api.post("/tickets")
            _only_the_last(item)
        except* KeyError:
            pass


# A duplicate looks the same as each of these, so they are logged.


def cancel_before_the_next_try(api):
    for _ in range(3):
        api.post("/reservations")
        try:
            return api.busy_twice()
        except OSError:
            api.post("/reservations/7/cancel")


def enter_and_leave_for_each_try(api):
    @contextlib.contextmanager
    def sandbox():
        api.post("/sandboxes")
        try:
            yield
        finally:
            api.post("/sandboxes/7/stop")

    def job():
        with sandbox():
            return api.busy_twice()

    return _retried(job)


def delete_a_bad_draft(api):
    for attempt in range(3):
        api.post("/drafts")
        try:
            return _only_the_last(ITEMS[attempt])
        except KeyError:
            pass
        api.post("/drafts/7", method="DELETE")


def toggle_back_after_a_failure(api):
    try:
        api.post("/toggle")
        return api.busy_twice()
    except OSError:
        api.post("/toggle")
        return "Put back."


def fail_over_by_recursion(api):
    def first(hosts):
        try:
            api.post("/tickets")
            return _only_the_last(hosts[0])
        except KeyError:
            return first(hosts[1:])

    return first(ITEMS)


def fail_over_while_any_is_left(api):
    hosts = list(ITEMS)
    while hosts:
        try:
            api.post("/tickets")
            return _only_the_last(hosts.pop(0))
        except KeyError:
            continue


LOGGED = {
    fail_over_while_any_is_left,
    cancel_before_the_next_try,
    enter_and_leave_for_each_try,
    delete_a_bad_draft,
    toggle_back_after_a_failure,
    fail_over_by_recursion,
}
