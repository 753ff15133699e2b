"""An MCP server on stdio that starts at once, for tests of clients. It keeps `Books` in FOLDER.

    python -S stall.py FOLDER

The start of an order's name chooses how its first request ends, as in `shop.py`.
"""

import json
import sys
from pathlib import Path

from books import Books

FIELDS = {"order": {"type": "string"}, "amount": {"type": "integer", "default": 10}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["order"]}


def said(text, **more):
    return {"result": {"content": [{"type": "text", "text": text}], **more}}


def charge(books, order, meta):
    fault = "" if books.requests(order) else order
    books.write("requests", order=order, meta=meta)
    if fault.startswith("declined"):
        return said("no funds", isError=True)
    receipt = books.charge(order)
    if fault.startswith("drop"):
        sys.exit(1)
    if fault.startswith("fault"):
        return {"error": {"code": -32603, "message": "Internal error"}}
    return said(receipt)


def answer(books, method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "shop", "version": "1"}}
        return {"result": {"protocolVersion": params["protocolVersion"], **about}}
    if method == "tools/list":
        return {"result": {"tools": [{"name": "charge", "inputSchema": SCHEMA}]}}
    if method == "tools/call":
        return charge(books, params["arguments"]["order"], params.get("_meta", {}))
    return {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": method}}


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            reply = answer(Books(Path(sys.argv[1])), message["method"], message.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
