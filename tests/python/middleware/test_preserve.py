"""With `forward_proof: preserve`, servers built on PyPI's `tenuo` check the same chain again."""

import base64
import json
import socket
import threading
import urllib.request

import uvicorn
from harness import OTHER, READ, Case, eventually
from mcp.server.mcpserver import MCPServer
from tenuo import Authorizer, Exact, SigningKey
from tenuo.a2a import A2AServer
from tenuo.mcp import MCPVerifier, TenuoServerMiddleware


class Preserve(Case):
    def setUp(self):
        super().setUp()
        self.entry["forward_proof"] = "preserve"
        self.publish()
        worker = SigningKey.generate()
        narrower = self.warrant.grant_builder().capability(
            "read_logs", service=Exact("payments"), environment=Exact("staging")
        )
        child = narrower.holder(worker.public_key).ttl(60).grant(self.holder)
        self.body = self.call(
            "read_logs", READ, chain=[self.warrant, child], key=worker
        )
        self.middleware = self.serve()

    def forwarded(self, **options):
        result = self.middleware.evaluate(self.body, **options)
        self.assertEqual(result.reason_code, "")
        return result.body if result.has_body else self.body

    def host(self, app):
        """Serves an application, and gives a function that posts to it."""
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        self.addCleanup(setattr, server, "should_exit", True)
        eventually(lambda: server.started)

        def post(path, body, headers=()):
            headers = {
                "content-type": "application/json",
                "accept": "application/json, text/event-stream",
                **dict(headers),
            }
            with urllib.request.urlopen(
                urllib.request.Request(url + path, body, headers)
            ) as response:
                return json.load(response)

        return post

    def test_an_mcp_server_accepts_the_chain(self):
        authorization = TenuoServerMiddleware(
            MCPVerifier(authorizer=Authorizer(trusted_roots=[self.issuer.public_key]))
        )
        server = MCPServer("logs", middleware=[authorization])

        @authorization.tool(server)
        def read_logs(service: str, environment: str) -> str:
            return f"{service} in {environment}"

        post = self.host(
            server.streamable_http_app(stateless_http=True, json_response=True)
        )
        self.assertEqual(
            post("/mcp", self.forwarded())["result"]["content"][0]["text"],
            "payments in staging",
        )
        self.assertTrue(
            post("/mcp", self.forwarded(sandbox=OTHER))["result"]["isError"],
            "stripped, it is refused",
        )

    def test_an_a2a_worker_accepts_the_chain(self):
        worker = A2AServer(
            name="logs",
            url="http://127.0.0.1",
            public_key=SigningKey.generate().public_key,
            trusted_issuers=[self.issuer.public_key],
            require_audience=False,
            check_replay=False,
            audit_log=lambda _: None,
        )

        @worker.skill("read_logs")
        async def read_logs(service: str, environment: str) -> str:
            return f"{service} in {environment}"

        post = self.host(worker.app)
        envelope = json.loads(self.forwarded())["params"]["_meta"]["tenuo"]
        proof = base64.urlsafe_b64encode(
            base64.b64decode(envelope["signature"])
        ).decode()

        def send(arguments):
            task = {
                "jsonrpc": "2.0",
                "id": 1,
                "method": "task/send",
                "params": {"task": {"skill": "read_logs", "arguments": arguments}},
            }
            return post(
                "/a2a",
                json.dumps(task).encode(),
                {"X-Tenuo-Warrant": envelope["warrant"], "X-Tenuo-PoP": proof},
            )

        self.assertEqual(
            send(READ).get("result", {}).get("output"), "payments in staging"
        )
        self.assertIn("error", send({**READ, "environment": "dev"}))
