"""One empty tool under each library, and the ways in which it is called."""

import asyncio
import contextlib
import itertools
import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import trueact
from trueact._ledger.record import State
from trueact._ledger.urls import ledgers

_numbers = itertools.count()
_effects: list[int] = []


def _tool(order: int) -> int:
    _effects.append(order)
    return order


async def _async_tool(order: int) -> int:
    _effects.append(order)
    return order


def _rich_tool(order: int, items: list[dict[str, Any]], address: dict[str, str]) -> dict[str, Any]:
    _effects.append(order)
    link = f"https://shop.example/receipts/{order}"
    return {"order": order, "items": items, "to": address, "receipt": link, "paid_by": "card"}


def with_lists_and_dicts(wrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For an `Arm` whose tool takes and returns what a shop's would."""
    items = [{"sku": f"S-{each}", "quantity": each, "price": 9.5} for each in range(5)]
    address = {"name": "A. Buyer", "street": "1 High Street", "city": "Leeds", "country": "GB"}
    tool = wrap(_rich_tool)
    return lambda _: lambda order: tool(order=order, items=items, address=address)["order"]


def _holds(order: int) -> trueact.Applied | bool:
    """Keyed, as the docs advise: it takes the call's key, and recovers the result."""
    return bool(trueact.current().key) and trueact.Applied(order)


async def _async_holds(order: int) -> trueact.Applied | bool:
    return bool(trueact.current().key) and trueact.Applied(order)


class Arm:
    """A wrapped tool. Each method makes calls in new runs, and returns seconds a call."""

    def __init__(
        self,
        wrap: Callable[[Any], Any],
        scope: Callable[[], Any] = contextlib.nullcontext,
        loop: asyncio.Runner | None = None,
    ) -> None:
        self._call, self._scope, self._loop = wrap(_async_tool if loop else _tool), scope, loop

    def first(self, calls: int, callers: int = 1) -> float:
        """Each of the callers makes `calls` different calls."""
        work = [[next(_numbers) for _ in range(calls)] for _ in range(callers)]
        return self._time(work, effects=calls * callers)

    def replay(self, calls: int) -> float:
        return self._time([[next(_numbers)] * (calls + 1)], effects=1, untimed=1)

    def _time(self, work: list[list[int]], effects: int, untimed: int = 0) -> float:
        _effects.clear()
        starts: list[float] = []
        results: list[int] = []

        def caller(orders: list[int]) -> None:
            with self._scope():
                results.extend([self._call(order=order) for order in orders[:untimed]])
                starts.append(time.perf_counter())
                results.extend([self._call(order=order) for order in orders[untimed:]])

        async def task(orders: list[int]) -> None:
            with self._scope():
                results.extend([await self._call(order=order) for order in orders[:untimed]])
                starts.append(time.perf_counter())
                results.extend([await self._call(order=order) for order in orders[untimed:]])

        async def tasks() -> None:
            await asyncio.gather(*map(task, work))

        if self._loop:
            self._loop.run(tasks())
        else:
            threads = [threading.Thread(target=caller, args=(orders,)) for orders in work[1:]]
            for thread in threads:
                thread.start()
            caller(work[0])  # The profile sees only this thread.
            for thread in threads:
                thread.join()
        seconds = time.perf_counter() - min(starts)
        if len(_effects) != effects or sorted(results) != list(itertools.chain(*work)):
            raise RuntimeError(
                f"The tool ran {len(_effects)} times for {effects}, or a call failed."
            )
        return seconds / (len(results) - untimed * len(work))


def ours(ledger: str, loop: asyncio.Runner | None = None, is_rich: bool = False) -> Arm:
    trueact.configure(ledger=ledger)
    verified = trueact.verified(postcondition=_async_holds if loop else _holds)
    return Arm(with_lists_and_dicts(verified) if is_rich else verified, trueact.run, loop)


def our_ledger_alone(url: str) -> Arm:
    """No engine: only the claim and the completion, of a record as a real call leaves it."""
    ledger, arm = ledgers[url], ours(url)
    with trueact.run() as run:
        arm._call(order=next(_numbers))
    done = ledger.read(run.calls[0].reference).record
    claim = replace(done, version=0, state=State.RUNNING, caller_told=False, history=())

    def write(order: int) -> int:
        claim.id = done.id = claim.tenant_hold = os.urandom(16).hex()
        done.version = ledger.write(claim, True, (claim.id, "a", "b", "c", "d")).version
        if not (done.version and ledger.write(done, False, (), False).stored):
            raise RuntimeError("The ledger refused a write.")
        return _tool(order)

    return Arm(lambda _: write)


def our_read(loop: asyncio.Runner | None = None) -> Arm:
    name = "async_read" if loop else "read"
    return Arm(trueact.verified(kind="read", name=name), trueact.run, loop)


def agent_once(
    store: str,
    stack: contextlib.ExitStack,
    loop: asyncio.Runner | None = None,
    is_rich: bool = False,
) -> Arm:
    import once

    runner = stack.enter_context(once.Once(store))
    tool = runner.tool(verify=lambda key, arguments: arguments["order"])
    tool = with_lists_and_dicts(tool) if is_rich else tool
    return Arm(tool, lambda: runner.scope(uuid.uuid4().hex), loop)


def powertools(url: str, stack: contextlib.ExitStack) -> Arm:
    import redis
    from aws_lambda_powertools.utilities import idempotency
    from aws_lambda_powertools.utilities.idempotency.persistence import cache

    client = stack.enter_context(redis.from_url(url, decode_responses=True))
    invocation = SimpleNamespace(get_remaining_time_in_millis=lambda: 60_000)
    return Arm(
        idempotency.idempotent_function(
            data_keyword_argument="order",
            persistence_store=cache.CachePersistenceLayer(client=client),
            config=idempotency.IdempotencyConfig(lambda_context=invocation),
        )
    )


def tenacity(loop: asyncio.Runner | None = None) -> Arm:
    from tenacity import retry, stop_after_attempt, wait_random_exponential

    return Arm(retry(stop=stop_after_attempt(3), wait=wait_random_exponential()), loop=loop)
