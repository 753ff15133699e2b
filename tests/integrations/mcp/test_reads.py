"""An MCP call that only reads, made inside a protected tool."""

import contextlib

import httpx
import pytest

import trueact

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("instrumented")]
TOOLS = pytest.mark.parametrize(
    ("tool", "is_a_read"),
    [("fx_rate", True), ("get_rate", True), ("fx_unmarked", False), ("set_rate", False)],
)


@TOOLS
async def test_one_that_fails_is_no_doubt_and_may_be_retried(http, tool, is_a_read):
    order = http.order("fault")
    async with http.client() as client:

        @trueact.verified
        async def pay():
            with contextlib.suppress(Exception):
                await client.call_tool(tool, {"order": order})
            await client.call_tool(tool, {"order": order})
            await client.call_tool("charge", {"order": order})

        with contextlib.nullcontext() if is_a_read else pytest.raises(trueact.InDoubt):
            await pay()
    assert len(http.charges(order)) == is_a_read
    assert len(trueact.calls.find()) == (not is_a_read)


@TOOLS
async def test_one_that_works_makes_no_doubt_of_a_refused_write(http, tool, is_a_read):
    async with http.client() as client, httpx.AsyncClient(trust_env=False) as web:

        @trueact.verified
        async def pay():
            await client.call_tool(tool, {"order": http.order()})
            (await web.post(f"{http.url}/nowhere")).raise_for_status()

        with pytest.raises(httpx.HTTPStatusError if is_a_read else trueact.InDoubt):
            await pay()
