"""Trueact on SQLite, with a business key, a postcondition, `settle` and `repair`."""

import asyncio

import trueact
from benchmarks.peers.shop import SETTLE, Tool
from trueact import Applied, Key, Partial, Policy, current, verified


def set_up(shop, settings):
    trueact.configure(ledger=f"sqlite:///{settings.store}/{shop.account}.db", lease=settings.lease)

    def shipped(lines):
        if not (row := shop.find(current().key)):
            return False
        return Applied(row["id"]) if row["lines"] == lines else Partial("lines are missing")

    policy = Policy(
        key=Key("order", scope="conversation"),
        postcondition=shipped,
        settle=SETTLE,
        repair=lambda lines: shop.set_lines(current().key, lines),
    )

    @verified(policy)
    def ship(order, lines):
        return shop.send(current().key, lines)

    @verified(policy)
    async def ship_async(order, lines):
        return await asyncio.to_thread(shop.send, current().key, lines)

    def call(conversation, order, lines):
        with trueact.run(conversation=conversation):
            return ship(order, lines)

    async def call_async(conversation, order, lines):
        async with trueact.run(conversation=conversation):
            return await ship_async(order, lines)

    return Tool(call, call_async)
