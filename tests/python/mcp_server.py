"""An MCP server on the official SDK. It appends each tool call that it runs to calls.jsonl.

With --trusted-root it checks warrants itself with PyPI's tenuo, and has an A2A worker on the same
package read the logs, under the chain and the proof that came with the call.
"""

import argparse
import base64
import json
import re
from pathlib import Path
from typing import Annotated

import anyio
import httpx2
import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.transport_security import TransportSecuritySettings
from pydantic import BaseModel

parser = argparse.ArgumentParser()
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--trusted-root")
options = parser.parse_args()
server = MCPServer("tests")


def record(ctx, tool, arguments):
    entry = {
        "tool": tool,
        "arguments": arguments,
        "meta": sorted(ctx.request_context.meta or {}),
    }
    with open("calls.jsonl", "a") as log:
        print(json.dumps(entry), file=log)


@server.tool()
async def read_logs(service: str, environment: str, ctx: Context) -> str:
    arguments = {"service": service, "environment": environment}
    record(ctx, "read_logs", arguments)
    if not options.trusted_root:
        return f"logs of {service} in {environment}"
    meta = ctx.request_context.meta
    verifier.verify_or_raise("read_logs", arguments, meta=meta)
    headers = {
        "X-Tenuo-Warrant": meta["tenuo"]["warrant"],
        "X-Tenuo-PoP": base64.urlsafe_b64encode(
            base64.b64decode(meta["tenuo"]["signature"])
        ).decode(),
    }
    task = {"jsonrpc": "2.0", "id": 1, "method": "task/send"}
    task["params"] = {"task": {"skill": "read_logs", "arguments": arguments}}
    async with httpx2.AsyncClient() as http:
        answer = await http.post(f"{worker.url}/a2a", json=task, headers=headers)
    return answer.text


@server.tool()
def restart_service(service: str, environment: str, replicas: int, ctx: Context) -> str:
    record(
        ctx,
        "restart_service",
        {"service": service, "environment": environment, "replicas": replicas},
    )
    return f"restarted {service} with {replicas} replicas"


@server.tool()
def echo(value: dict, ctx: Context) -> str:
    record(ctx, "echo", {"value": value})
    return json.dumps(value)


class Person(BaseModel):
    name: str


def ask_name() -> Elicit[Person]:
    return Elicit("Who is there?", Person)


@server.tool()
def greet(greeting: str, person: Annotated[Person, Resolve(ask_name)]) -> str:
    """Asks the client in mid-call, or under 2026-07-28 has it repeat the call with the answer."""
    return f"{greeting} {person.name}"


@server.tool()
async def follow(until: str, ctx: Context) -> str:
    """Reports progress, and ends only when the file `until` exists."""
    await ctx.report_progress(1, message="started")
    while not Path(until).exists():
        await anyio.sleep(0.01)
    return "finished"


if options.trusted_root:
    import tenuo
    from tenuo.a2a import A2AServer
    from tenuo.mcp import MCPVerifier

    root = tenuo.PublicKey.from_bytes(bytes.fromhex(options.trusted_root))
    verifier = MCPVerifier(authorizer=tenuo.Authorizer(trusted_roots=[root]))
    worker = A2AServer(
        name="worker",
        url=f"http://{options.host}:{options.port}",
        public_key=tenuo.SigningKey.generate().public_key,
        trusted_issuers=[root],
        # Tenuo's binary warrants name no audience.
        require_audience=False,
    )

    @worker.skill("read_logs")
    async def work(service: str, environment: str) -> str:
        return f"the worker read {service} in {environment}"


security = TransportSecuritySettings(enable_dns_rebinding_protection=False)
mcp_app = server.streamable_http_app(transport_security=security)


async def app(scope, receive, send):
    """Routes to the worker, and plays an older server for a client that is named after a revision."""

    async def as_older_server():
        message = await receive()
        body = message.get("body", b"")
        if older := re.search(rb'"name":\s*"(2025-\d\d-\d\d)"', body):
            message["body"] = re.sub(
                rb'("protocolVersion":\s*")[\d-]+', rb"\g<1>" + older[1], body
            )
        return message

    if scope.get("path") == "/a2a":
        await worker.app(scope, receive, send)
    else:
        await mcp_app(scope, as_older_server, send)


uvicorn.run(app, host=options.host, port=options.port)
