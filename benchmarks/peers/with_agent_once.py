"""agent-once on SQLite, with a scoped key, `verify`, and `stale_after` for owners that died."""

import asyncio

from once import NOT_HAPPENED, EffectPending, Once, make_key

from benchmarks.peers.shop import Tool


def set_up(shop, settings):
    once = Once(
        f"{settings.store}/{shop.account}.db",
        unknown_on=(TimeoutError, ConnectionError),
        stale_after=None if settings.cautious else settings.lease,
        wait=1,
        busy_timeout=60,
    )

    def verify(key, args):
        if not (row := shop.wait_for(key)):
            return NOT_HAPPENED
        if row["lines"] != args["lines"]:
            shop.set_lines(key, args["lines"])
        return row["id"]

    @once.tool(verify=verify)
    def ship(order, lines, idempotency_key=None):
        return shop.send(idempotency_key, lines)

    @once.tool(name="ship", verify=verify)
    async def ship_async(order, lines, idempotency_key=None):
        return await asyncio.to_thread(shop.send, idempotency_key, lines)

    def keyed(tool):
        return lambda conversation, order, lines: tool(
            order, lines, idempotency_key=make_key("ship", {"order": order}, scope=conversation)
        )

    return Tool(keyed(ship), keyed(ship_async), busy=(EffectPending,))
