"""An MCP server that prints each call that reaches it."""

from mcp.server.fastmcp import FastMCP

server = FastMCP("ops", host="192.0.2.10", port=8931, log_level="WARNING")


@server.tool()
def read_logs(service: str, environment: str) -> str:
    """Read a service's recent logs."""
    print("ran read_logs", service, environment, flush=True)
    return f"{service} in {environment}: 3 timeouts in the last minute"


server.run("streamable-http")
