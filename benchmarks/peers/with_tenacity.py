"""tenacity retries what failed in transit. It stores nothing."""

import asyncio

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from benchmarks.peers.shop import ATTEMPTS, PAUSE, Tool


def set_up(shop, settings):
    retried = retry(
        retry=retry_if_exception_type((TimeoutError, ConnectionError)),
        stop=stop_after_attempt(ATTEMPTS),
        wait=wait_exponential(multiplier=PAUSE),
        reraise=True,
    )

    @retried
    def ship(conversation, order, lines):
        return shop.send(f"{conversation}:{order}", lines)

    @retried
    async def ship_async(conversation, order, lines):
        return await asyncio.to_thread(shop.send, f"{conversation}:{order}", lines)

    return Tool(ship, ship_async)
