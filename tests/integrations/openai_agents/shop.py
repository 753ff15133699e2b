"""An MCP server over stdio that writes each charge to the file that it is given."""

import os
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, TextContent

charges, declined = Path(sys.argv[1]), set()
server = MCPServer(charges.name)


@server.tool(structured_output=False)
def charge(order: str):
    """Charge an order. "declined" fails once, and "crash" ends the server after the charge."""
    if order == "declined" and order not in declined:
        declined.add(order)
        return CallToolResult(content=[TextContent(type="text", text="no funds")], is_error=True)
    with charges.open("a") as file:
        print(order, file=file)
    if order == "crash":
        os._exit(0)
    return f"receipt for {order}"


server.run()
