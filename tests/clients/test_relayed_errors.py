"""An MCP server passes on the failure of the service behind it, as words."""

import asyncio

import pytest
from mcp import Client
from mcp.server import MCPServer
from mcp.types import CallToolResult, TextContent

import trueact
from tests.wire.clients import ending_of

pytestmark = pytest.mark.usefixtures("trueact_sandbox", "run")


def times_run(words):
    """How often the server's tool runs, if the agent makes its call twice."""
    server, runs = MCPServer("shop"), []

    @server.tool()
    def refund() -> CallToolResult:
        runs.append(words)
        return CallToolResult(content=[TextContent(type="text", text=words)], is_error=True)

    @trueact.verified
    async def ask():
        async with Client(server) as client:
            return await client.call_tool("refund")

    for _ in range(2):
        ending_of(lambda: asyncio.run(ask()))
    return len(runs)


def test_a_lost_reply_is_not_sent_again():
    lost = (
        *(f"Request failed with status code {status}" for status in (500, 511, 530, 554, 599)),
        "HTTP/1.1 598",
        "The server responded with a status of 540",
        "error code: 530",
        '{"code": 599}',
        "The call failed because its deadline exceeded the limit",
        "upstream deadline exceeded",
        "deadline-exceeded",
        "connection aborted",
    )
    for words in lost:
        with trueact.run(tenant=words):
            assert times_run(words) == 1, words


@pytest.mark.parametrize(
    "words", ["Error 550 no such mailbox", "Error 535 bad password", "Refund deadline exceeded"]
)
def test_a_refusal_is(words):
    assert times_run(words) == 2


def test_a_status_in_a_field_counts_too():
    charge = trueact.verified(name="charge")(lambda: {"error": "upstream", "status": 598})
    assert ending_of(charge) is trueact.InDoubt
