import asyncio

import pytest

import trueact
from trueact._agents.dispatch import dispatch_async
from trueact._engine.claim import Claim
from trueact._engine.requests import Request


@pytest.mark.parametrize("ends_last", ["the first", "its twin"])
def test_one_reply_asks_twice_and_the_user_is_told_whichever_ends_last(ends_last, monkeypatch):
    charges, twin_has_ended, finish = [], asyncio.Event(), Claim.finish

    async def finish_and_linger(claim, outcome):
        await finish(claim, outcome)
        if ends_last == "the first":
            await twin_has_ended.wait()

    @trueact.verified
    async def charge(order: str) -> None:
        charges.append(order)

    async def ask(call_id):
        request = Request("charge", {"order": "a"}, call_id, reply="one", function=charge)
        await dispatch_async(request, lambda arguments: charge(**arguments))
        twin_has_ended.set()

    async def main():
        async with trueact.run() as run:
            await asyncio.gather(ask("1"), ask("2"))
        return run

    monkeypatch.setattr(Claim, "finish", finish_and_linger)
    assert "charge was done once" in asyncio.run(main()).notice()
    assert charges == ["a"]
