"""An MCP server on stdio that writes each charge to the file that it is given."""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("bank")


@server.tool()
def charge(order: str, amount: int = 10) -> str:
    """Charge an order."""
    if order == "declined":
        raise ValueError("declined")
    with Path(sys.argv[1]).open("a") as charges:
        charges.write(f"{order}\n")
    return f"charged {order}"


if __name__ == "__main__":
    server.run()
