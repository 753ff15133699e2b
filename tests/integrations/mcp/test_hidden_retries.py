"""A framework's MCP client retries by itself. The server is in this process, and counts."""

import asyncio
import contextlib

import anyio
import pytest
from mcp.server.mcpserver import MCPServer

import trueact
from tests.integrations.contract import Use
from tests.integrations.mcp.test_targets import unknown
from tests.integrations.openai_agents.adapter import scripted, sdk, text_of
from trueact import Policy, Retry


def connected(charges):
    """Its first reply never comes."""
    from agents.mcp import MCPServerStdio

    shop = MCPServer("shop")

    @shop.tool(structured_output=False)
    async def charge(order: str):
        charges.append(order)
        if len(charges) == 1:
            await anyio.sleep_forever()
        return "receipt"

    @shop.tool(structured_output=False)
    async def send_receipt():
        charges.append("receipt")

    class InProcess(MCPServerStdio):
        def create_streams(self):
            return unknown(shop)

    retries = {"max_retry_attempts": -1, "retry_backoff_seconds_base": 0}
    return InProcess({"command": "shop"}, True, client_session_timeout_seconds=60, **retries)


@pytest.fixture(autouse=True)
def first_times_out(monkeypatch):
    """Only that request has little time, so a busy machine fails no other."""
    from mcp import ClientSession

    send, waits = ClientSession.send_request, [0.2]

    def send_request(session, request, kind, request_read_timeout_seconds=None, **rest):
        wait = waits.pop() if waits and request.method == "tools/call" else None
        return send(session, request, kind, wait, **rest)

    monkeypatch.setattr(ClientSession, "send_request", send_request)


@pytest.mark.parametrize("kind", ["write", "read"])
@pytest.mark.parametrize("is_decorated", [False, True])
def test_max_retry_attempts_resends_no_write(kind, is_decorated):
    policy, charges = Policy(kind=kind, retry=Retry(attempts=1)), []
    trueact.instrument(policies={} if is_decorated else {"charge": policy})

    async def talk():
        async with connected(charges) as server:

            @trueact.verified(policy)
            async def pay(order: str) -> str:
                return (await server.call_tool("charge", {"order": order})).content[0].text

            own = {"tools": [sdk().function_tool(pay)]} if is_decorated else {}
            model = scripted([Use("pay" if own else "charge", {"order": "a"})], "Done.")
            await sdk().Runner.run(sdk().Agent("a", model=model, mcp_servers=[server], **own), "Go")
            return text_of(model.last_call.input[-1]["output"])

    told = asyncio.run(talk())
    assert charges == ["a"] * (1 if kind == "write" else 2)
    assert ("may or may not" if kind == "write" else "receipt") in told


def test_a_call_that_worked_is_not_sent_again_beside_one_that_timed_out(instrumented):
    charges = []

    async def talk():
        async with connected(charges) as server:

            @trueact.verified(postcondition=lambda: False, settle=0)
            async def pay_both():
                with contextlib.suppress(Exception):
                    await server.session.call_tool("charge", {"order": "a"})
                await server.session.call_tool("send_receipt", {})

            with pytest.raises(trueact.PartlyApplied):
                await pay_both()

    asyncio.run(talk())
    assert charges == ["a", "receipt"]
