"""Makes calls with the official MCP client, 1.x or 2.x, in one session for each revision.

Usage: mcp_client.py URL CALLS REVISION...

CALLS is a JSON list of [tool, arguments], in which REVISION stands for the session's revision. Each session
prints a line of JSON. The client knows nothing of warrants. It takes the revision as its name, from which
mcp_server.py knows which one to offer.
"""

import json
import sys
from contextlib import asynccontextmanager

import anyio
import mcp
from mcp.types import ElicitResult, Implementation

url, calls, *revisions = sys.argv[1:]


async def answer(_context, _question):
    return ElicitResult(action="accept", content={"name": "Ann"})


if hasattr(mcp, "Client"):
    from mcp import MCPError

    @asynccontextmanager
    async def connect(info):
        mode = "auto" if info.name >= "2026" else "legacy"
        async with mcp.Client(
            url, client_info=info, mode=mode, elicitation_callback=answer
        ) as client:
            yield client, client.protocol_version

else:
    from mcp import McpError as MCPError
    from mcp.client.streamable_http import streamable_http_client

    @asynccontextmanager
    async def connect(info):
        async with (
            streamable_http_client(url) as (read, write, _),
            mcp.ClientSession(
                read, write, client_info=info, elicitation_callback=answer
            ) as session,
        ):
            yield session, (await session.initialize()).protocolVersion


async def call(client, tool, arguments):
    try:
        return {"text": (await client.call_tool(tool, arguments)).content[0].text}
    except MCPError as refusal:
        return refusal.error.model_dump()


async def main():
    for revision in revisions:
        async with connect(Implementation(name=revision, version="1")) as (
            client,
            agreed,
        ):
            tools = len((await client.list_tools()).tools)
            wanted = json.loads(calls.replace("REVISION", revision))
            answers = [
                await call(client, tool, arguments) for tool, arguments in wanted
            ]
            print(json.dumps({"revision": agreed, "tools": tools, "answers": answers}))


anyio.run(main)
