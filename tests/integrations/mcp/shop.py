"""A real MCP server: `python -m tests.integrations.mcp.shop FOLDER [PORT]`; stdio with no port.

It writes each request and each charge to files, which is where tests count them. The start of an
order's name chooses a fault that follows its first request: see `spoil_the_first_reply`.
"""

import json
import os
import sys
from pathlib import Path

import anyio
import structlog
import uvicorn
from mcp import MCPError, types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

import trueact
from tests.integrations.mcp.books import Books
from trueact import verified


class Receipt(BaseModel):
    number: str


def build(books, name="shop", drop=None, **options):
    async def spoil_the_first_reply(context, call_next):
        params = context.params or {}
        order = (params.get("arguments") or {}).get("order")
        if order is None or params["name"] == "find":
            return await call_next(context)
        is_first = not books.requests(order)
        books.write("requests", order=order, meta=json.loads(json.dumps(params.get("_meta", {}))))
        result = await call_next(context)
        if is_first and order.startswith("drop"):
            drop()
        if is_first and order.startswith(("drop", "mute")):
            await anyio.sleep(60)
        if is_first and order.startswith("fault"):
            raise MCPError(types.INTERNAL_ERROR, "Internal error")
        return result

    server = MCPServer(name, middleware=[spoil_the_first_reply], **options)

    @server.tool()
    def charge(order: str, amount: float = 10) -> str:
        return books.charge(order)

    @server.tool()
    def refund(order: str) -> str:
        books.write("refunds", order=order)
        return "refunded"

    @server.tool()
    def find(order: str) -> str:
        return " ".join(books.charges(order))

    def exchange_rate(order: str) -> str:
        return "1.1"

    for tool in ("fx_rate", "get_rate", "set_rate"):
        server.add_tool(exchange_rate, tool, annotations=types.ToolAnnotations(read_only_hint=True))
    server.add_tool(exchange_rate, "fx_unmarked")

    @server.tool()
    def decline(order: str) -> str:
        if len(books.requests(order)) == 1:
            raise ToolError("card declined")
        return books.charge(order)

    @server.tool()
    def charge_and_time_out(order: str) -> str:
        books.charge(order)
        raise TimeoutError("secret address")

    @server.tool()
    @verified
    def safe_charge(order: str, context: Context) -> Receipt:
        return Receipt(number=books.charge(order))

    @server.tool()
    @verified
    async def safe_charge_async(order: str) -> Receipt:
        return Receipt(number=books.charge(order))

    @server.tool()
    @verified(key="order")
    def safe_once(order: str) -> Receipt:
        return Receipt(number=books.charge(order))

    @server.tool()
    @verified
    def safe_time_out(order: str) -> str:
        books.charge(order)
        raise TimeoutError("secret address")

    @server.tool()
    @verified
    def safe_slip(order: str) -> str:
        return {}[books.charge(order) + " secret"]

    @server.tool()
    @verified(postcondition=lambda order: bool(books.charges(order)), settle=0)
    def safe_no_op(order: str) -> str:
        return "done"

    @server.tool()
    @verified(postcondition=lambda order: bool(books.charges(order)), settle=0)
    def safe_lost_result(order: str) -> Receipt:
        books.charge(order)
        raise TimeoutError

    async def confirm(order: str, context: Context) -> str | types.InputRequiredResult:
        if not context.input_responses:
            form = {"type": "object", "properties": {}}
            question = types.ElicitRequestFormParams(message="Sure?", requested_schema=form)
            requests = {"sure": types.ElicitRequest(params=question)}
            return types.InputRequiredResult(input_requests=requests)
        return books.charge(order)

    server.add_tool(confirm)
    server.add_tool(verified(confirm), name="safe_confirm")
    return server


def main(folder, port=None):
    def drop():
        if port is None:
            os._exit(1)
        for connection in list(web.server_state.connections):
            connection.transport.abort()

    structlog.configure(processors=[structlog.processors.JSONRenderer()])  # To standard output.
    trueact.instrument()
    server = build(Books(Path(folder)), drop=drop)
    if port is None:
        return server.run()
    app = server.streamable_http_app()
    app.router.routes.extend(server.sse_app().routes)
    web = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", int(port), log_config=None))
    return web.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
