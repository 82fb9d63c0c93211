"""OpenShell's side: negotiation, captured requests, tokens, responses and monitoring."""

import hashlib
import json
import time

import grpc
from cryptography.hazmat.primitives.asymmetric import ed25519
from harness import (
    AUDIENCE,
    HOST,
    OTHER,
    PORT,
    READ,
    REPO,
    SANDBOX,
    Case,
    Middleware,
    message,
    pb,
    rpc,
    verdict,
)

CONTRACT = "openshell.supervisor-middleware.contract"
CAPTURES = REPO / "tests/fixtures/openshell-0.0"


class Contract(Case):
    def refused(self, code, call, *arguments, **options):
        with self.assertRaises(grpc.RpcError) as raised:
            call(*arguments, **options)
        self.assertEqual(raised.exception.code(), code)

    def test_describe_serves_both_generations(self):
        middleware = self.serve()

        def describe(major=1, required=CONTRACT):
            peer = {
                "protocol_version": {"major": major, "minor": 7},
                "supported_capabilities": [
                    CONTRACT,
                    "openshell.supervisor-middleware.http-hooks",
                ],
                "required_capabilities": [required],
            }
            return middleware.stub.Describe(
                pb.MiddlewareDescribeRequest(gateway=peer), metadata=self.token(None)
            )

        manifest = describe()
        self.assertEqual(
            manifest,
            middleware.stub.Describe(
                pb.MiddlewareDescribeRequest(), metadata=self.token()
            ),
        )
        self.assertEqual(
            [(it.operation, it.phase) for it in manifest.bindings], [(1, 1), (2, 1)]
        )
        self.assertEqual(
            (manifest.expected_audience, manifest.extension.supported_capabilities),
            (AUDIENCE, [CONTRACT]),
        )
        self.refused(grpc.StatusCode.FAILED_PRECONDITION, describe, major=2)
        self.refused(
            grpc.StatusCode.FAILED_PRECONDITION,
            describe,
            required="openshell.future.thing",
        )

    def test_config_may_only_ask_for_stripping(self):
        validate = self.serve().stub.ValidateConfig
        captured = pb.ValidateConfigRequest.FromString(
            (CAPTURES / "validate-config.pb").read_bytes()
        )
        self.assertEqual(captured.middleware_name, "recorder")
        for config, valid in [
            ({}, True),
            ({"tenuo_meta": "strip"}, True),
            ({"tenuo_meta": "preserve"}, False),
            (captured.config, False),
        ]:
            self.assertEqual(
                validate(
                    pb.ValidateConfigRequest(config=config), metadata=self.token(None)
                ).valid,
                valid,
            )
        self.refused(
            grpc.StatusCode.PERMISSION_DENIED, validate, captured, metadata=self.token()
        )

    def test_requests_of_a_real_supervisor(self):
        stub = self.serve().stub

        def evaluate(request):
            return stub.EvaluateHttpRequest(
                request, metadata=self.token(request.context.sandbox_id)
            )

        for name in ("get-stream", "call-2025-11-25", "call-2026-07-28"):
            request = pb.HttpRequestEvaluation.FromString(
                (CAPTURES / f"{name}.pb").read_bytes()
            )
            self.assertEqual(
                verdict(evaluate(request)),
                "invalid_request",
                "its config is another middleware's",
            )
            request.ClearField("config")
            self.assertEqual(
                verdict(evaluate(request)),
                "missing_warrant" if request.body else "allow",
            )
            if unsigned := request.body:
                envelope = json.dumps(
                    self.envelope("echo", {"text": "hello"}, skew=60 * ("2026" in name))
                )
                request.body = unsigned.replace(
                    b'"_meta":{', f'"_meta":{{"tenuo":{envelope},'.encode()
                )
                self.assertEqual(evaluate(request).body, unsigned)
            request.phase = pb.SUPERVISOR_MIDDLEWARE_PHASE_PRE_RETURN
            self.assertEqual(verdict(evaluate(request)), "invalid_request")

    def test_only_the_sandboxs_own_supervisor_is_heard(self):
        middleware, ping, now = self.serve(), message("ping"), int(time.time())
        self.assertEqual(middleware.verdict(ping), "allow")
        for token in [
            [],
            self.token(key=ed25519.Ed25519PrivateKey.generate()),
            self.token(header={"typ": "JWT"}),
            self.token(header={"kid": "k2"}),
            self.token(iss="openshell-gateway:other"),
            self.token(aud="urn:other"),
            self.token(iat=now - 1000, exp=now - 100),
            self.token(exp=now + 7200),
            self.token(caller_kind="gateway"),
        ]:
            self.refused(
                grpc.StatusCode.UNAUTHENTICATED, middleware.evaluate, ping, token=token
            )
        for token in (self.token(OTHER), self.token(None)):
            self.refused(
                grpc.StatusCode.PERMISSION_DENIED,
                middleware.evaluate,
                ping,
                token=token,
            )
        with grpc.insecure_channel(middleware.address) as plaintext:
            describe = rpc.SupervisorMiddlewareStub(plaintext).Describe
            self.refused(
                grpc.StatusCode.UNAVAILABLE, describe, pb.MiddlewareDescribeRequest()
            )

    def test_security_is_never_left_out_by_accident(self):
        self.assertIn("--tls-cert", self.agent("serve --policy policy.json", 2).stderr)
        self.assertIn(
            "loopback",
            self.agent(
                "serve --policy policy.json --insecure-dev --listen 0.0.0.0:0", 2
            ).stderr,
        )
        self.agent(f"{self.flags()} --insecure-dev", 2)
        unsigned = " ".join(self.flags().split()[:3] + self.flags().split()[5:])
        self.assertIn("--allow-unsigned-policy", self.agent(unsigned, 2).stderr)
        refused = self.agent(
            f"{self.flags()} --replay-redis-url redis://:hunter2@127.0.0.1:1", 2
        ).stderr
        self.assertIn("--allow-plaintext-replay", refused)
        self.assertNotIn("hunter2", refused)
        dev = Middleware(
            self,
            "serve --policy policy.json --insecure-dev --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0",
            "state",
        )
        self.assertEqual(dev.verdict(self.call("read_logs", READ), token=[]), "allow")

    def test_websockets_are_denied(self):
        middleware = self.serve()
        self.assertEqual(middleware.verdict(b"", method="GET"), "allow")
        self.assertEqual(
            middleware.verdict(b"", method="GET", headers={"sec-websocket-key": "a"}),
            "invalid_request",
        )
        preflight = {
            "context": {"sandbox_id": SANDBOX},
            "target": {"host": HOST, "port": PORT, "method": "GET", "path": "/mcp"},
        }
        events = iter([pb.WebSocketSessionEvent(preflight=preflight)])
        (answer,) = middleware.stub.EvaluateWebSocketSession(
            events, metadata=self.token()
        )
        self.assertEqual(
            answer.preflight_decision.action, pb.WEB_SOCKET_PREFLIGHT_ACTION_DENY
        )

    def test_monitoring_counts_and_shows_no_argument(self):
        middleware = self.serve()
        middleware.evaluate(self.call("echo", {"secret": "hunter2"}))
        middleware.evaluate(
            self.call("read_logs", {**READ, "service": "hunter2"}).replace(
                b'"id": 7', b'"id": "a\\nb"'
            )
        )
        self.assertEqual(
            (middleware.get("/live")[0], middleware.get("/ready")[0]), (200, 200)
        )
        for name, value in {
            'tenuo_openshell_decisions_total{outcome="allow"}': 1,
            'tenuo_openshell_decisions_total{outcome="deny"}': 1,
            'tenuo_agent_denials_total{reason="tenuo_constraint_denied"}': 1,
            "tenuo_agent_decision_seconds_count": 2,
            "tenuo_openshell_policy_sandboxes": 2,
            "tenuo_openshell_policy_reload_failures_total": 0,
            "tenuo_openshell_verifier_failures_total": 0,
        }.items():
            self.assertEqual(middleware.metric(name), value, name)
        middleware.wait_for(
            r"tenuo_decision request_id=hex:610a62 decision_us=\d+ outcome=deny reason=tenuo_constraint_denied"
        )
        self.assertNotIn(
            "hunter2",
            middleware.get("/metrics")[1]
            + middleware.log.read_text()
            + str(self.exported()),
        )
        self.assertEqual(middleware.stop(), 0)


class Results(Case):
    def setUp(self):
        super().setUp()
        self.entry["max_result_bytes"] = 10
        self.publish()

    def respond(
        self, middleware, request_id, pieces, headers=(), modes=(1, 2, 3), ends=True
    ):
        """What the middleware does with the head and each piece, or the reason if it blocks."""
        head = {
            "context": {"sandbox_id": SANDBOX, "request_id": request_id},
            "target": {"method": "POST"},
            "status_code": 200,
            "headers": [
                {"name": name, "value": value} for name, value in dict(headers).items()
            ],
            "permitted_body_modes": modes,
        }
        events = [pb.HttpResponseEvent(preflight=head)]
        for number, data in enumerate(pieces, 1):
            unit = {
                "sequence": number,
                "data": data,
                "end_of_stream": ends and number == len(pieces),
            }
            events.append(pb.HttpResponseEvent(body=unit))
        answers = rpc.HttpResponsePreReturnStub(middleware.channel).Evaluate(
            iter(events), metadata=self.token()
        )
        results = [getattr(answer, answer.WhichOneof("result")) for answer in answers]
        return [result.reason_code or result.WhichOneof("action") for result in results]

    def test_a_limit_needs_the_response_hook(self):
        self.assertIn("--evaluate-results", self.agent(self.flags(), 2).stderr)

    def test_results_are_limited_and_signed_for(self):
        middleware = self.serve("--evaluate-results")
        manifest = middleware.stub.Describe(
            pb.MiddlewareDescribeRequest(), metadata=self.token()
        )
        self.assertIn((3, 2), [(it.operation, it.phase) for it in manifest.bindings])

        def result_of(body, request_id, *response, **options):
            (mutation,) = middleware.evaluate(
                body, request_id=request_id
            ).header_mutations
            self.assertEqual(
                (mutation.write.name, mutation.write.value),
                ("accept-encoding", "identity"),
            )
            return self.respond(middleware, request_id, *response, **options)

        read, large, unmeasurable = (
            self.call("read_logs", READ),
            "tenuo_result_too_large",
            "tenuo_result_unmeasurable",
        )
        self.assertEqual(
            result_of(read, "a", [b"small"], {"content-length": "5"}),
            ["inspect", "pass_through"],
        )
        self.assertEqual(result_of(read, "b", [], {"content-length": "11"}), [large])
        self.assertEqual(
            result_of(read, "c", [b"123456", b"123456"]),
            ["inspect", "pass_through", large],
        )
        self.assertEqual(result_of(read, "d", [], modes=[1]), [unmeasurable])
        self.assertEqual(
            result_of(
                read,
                "e",
                [],
                {"content-length": "5", "content-encoding": "gzip"},
                modes=[1],
            ),
            [unmeasurable],
        )
        self.assertEqual(
            result_of(read, "f", [b"1"], ends=False), ["inspect", "pass_through"]
        )
        self.assertEqual(
            result_of(message("tools/list"), "g", [], {"content-length": "99"}),
            ["skip"],
        )
        self.assertEqual(
            self.respond(middleware, "another replica's", [], {"content-length": "99"}),
            [large],
        )

        middleware.stop()
        results = self.exported("--log state/receipts/receipts.results.jsonl")
        self.assertEqual(
            [it["outcome"] for it in results],
            ["delivered"] + ["blocked"] * 4 + ["incomplete"],
        )
        self.assertEqual(
            results[0]["result_sha256"], hashlib.sha256(b"small").hexdigest()
        )
        self.assertEqual(
            [it["request_receipt_hash"] for it in results],
            [it["receipt_hash"] for it in self.exported()],
        )
