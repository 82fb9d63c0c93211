"""Warrants, proofs and approvals that Python made get the right decisions."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from harness import OTHER, READ, RESTART, Case, eventually, message
from tenuo import Exact, Regex, SigningKey, Warrant, Wildcard


class Warrants(Case):
    def test_the_outcome_matrix(self):
        middleware, stranger = self.serve(), SigningKey.generate()
        tampered = self.call("read_logs", READ).replace(b'"staging"', b'"dev"')
        cases = [
            ("allow", self.call("read_logs", READ)),
            ("allow", self.call("read_logs", READ, skew=-30)),
            ("allow", self.call("read_logs", READ, skew=60)),
            ("invalid_authority", self.call("read_logs", READ, skew=-90)),
            ("invalid_authority", self.call("read_logs", READ, key=stranger)),
            ("invalid_authority", tampered),
            (
                "constraint_denied",
                self.call(
                    "read_logs", {"service": "identity", "environment": "production"}
                ),
            ),
            ("constraint_denied", self.call("read_logs", {**READ, "follow": True})),
            (
                "constraint_denied",
                self.call("restart_service", {**RESTART, "replicas": 8}),
            ),
            ("tool_denied", self.call("drop_tables", {})),
            ("approval_required", self.call("restart_service", RESTART)),
            (
                "untrusted_issuer",
                self.call("read_logs", READ, chain=[self.mint(issuer=stranger)]),
            ),
            ("expired", self.call("read_logs", READ, chain=[self.mint(ttl=7200)])),
            (
                "missing_warrant",
                message("tools/call", {"name": "read_logs", "arguments": READ}),
            ),
            (
                "invalid_request",
                message(
                    "tools/call",
                    {"name": "read_logs", "_meta": {"tenuo": {"warrant": "x"}}},
                ),
            ),
        ]
        self.assertEqual(
            [middleware.verdict(body) for _, body in cases],
            [expected for expected, _ in cases],
        )

    def test_an_envelope_among_the_arguments_is_no_warrant(self):
        arguments = {**READ, "_tenuo": self.envelope("read_logs", READ)}
        body = message("tools/call", {"name": "read_logs", "arguments": arguments})
        self.assertEqual(self.serve().verdict(body), "missing_warrant")

    def test_a_cached_chain_expires(self):
        middleware = self.serve()

        def allowed_call():
            body = self.call("read_logs", READ, chain=[self.mint(ttl=2)])
            return middleware.verdict(body) == "allow" and body

        body = eventually(allowed_call)
        time.sleep(2)
        self.assertEqual(middleware.verdict(body), "expired")

    def test_policy_is_picked_by_sandbox_and_destination(self):
        self.policy["sandboxes"][OTHER]["trusted_roots"] = [
            bytes(self.approver.public_key.to_bytes()).hex()
        ]
        self.publish()
        middleware, read = self.serve(), self.call("read_logs", READ)
        self.assertEqual(middleware.verdict(read), "allow")
        self.assertEqual(middleware.verdict(read, sandbox=OTHER), "untrusted_issuer")
        self.assertEqual(
            middleware.verdict(read, sandbox="unlisted"), "verifier_failed"
        )
        self.assertEqual(
            middleware.verdict(read, host="LOGS.internal.", port=443), "allow"
        )
        self.assertEqual(
            middleware.verdict(self.call("echo", {}), host="logs.internal", port=443),
            "destination_denied",
        )
        for elsewhere in (
            {"host": "other.internal"},
            {"port": 1},
            {"path": "/mcp/../admin"},
        ):
            self.assertEqual(
                middleware.verdict(read, **elsewhere), "destination_denied"
            )
            self.assertEqual(
                middleware.verdict(b"", method="GET", **elsewhere), "destination_denied"
            )

    def test_a_delegated_chain_is_narrower(self):
        middleware, worker = self.serve(), SigningKey.generate()
        child = (
            self.warrant.grant_builder()
            .capability(
                "read_logs", service=Exact("payments"), environment=Exact("dev")
            )
            .holder(worker.public_key)
            .ttl(60)
            .grant(self.holder)
        )

        def verdict(tool, arguments, chain=(self.warrant, child), key=worker):
            return middleware.verdict(
                self.call(tool, arguments, chain=list(chain), key=key), sandbox=OTHER
            )

        dev = {**READ, "environment": "dev"}
        self.assertEqual(verdict("read_logs", dev), "allow")
        self.assertEqual(verdict("read_logs", READ), "constraint_denied")
        self.assertEqual(verdict("echo", {}), "tool_denied")
        self.assertEqual(
            verdict("read_logs", dev, key=self.holder), "invalid_authority"
        )
        self.assertEqual(verdict("read_logs", dev, chain=[child]), "untrusted_issuer")
        self.assertEqual(
            verdict("read_logs", dev, chain=[self.mint(), child]), "invalid_authority"
        )

    def test_an_unlisted_argument_cannot_shadow_a_checked_one(self):
        middleware = self.serve()
        constraints = {
            "_allow_unknown": True,
            "table": Regex("^logs_[a-z]+$"),
            "limit": Wildcard(),
        }
        open_ended = (
            Warrant.mint_builder()
            .capability("query", constraints)
            .holder(self.holder.public_key)
            .mint(self.issuer)
        )

        def verdict(**arguments):
            return middleware.verdict(
                self.call("query", {"limit": 1, **arguments}, chain=[open_ended])
            )

        self.assertEqual(verdict(table="logs_a", order="up"), "allow")
        self.assertEqual(verdict(table="users"), "constraint_denied")
        self.assertEqual(verdict(table="logs_a", TABLE="users"), "constraint_denied")

    def test_a_flood_from_one_sandbox_leaves_the_others_alone(self):
        middleware, ping = self.serve("--max-calls-per-sec 1"), message("ping")
        self.assertIn("rate_limited", [middleware.verdict(ping) for _ in range(50)])
        self.assertEqual(middleware.verdict(ping, sandbox=OTHER), "allow")


class Approvals(Case):
    def test_an_approval_opens_one_call_once(self):
        middleware, approval = self.serve(), self.approval(RESTART)

        def verdict(arguments=RESTART, sandbox=OTHER, **signing):
            return middleware.verdict(
                self.call("restart_service", arguments, **signing), sandbox=sandbox
            )

        self.assertEqual(
            verdict({**RESTART, "replicas": 4}, approvals=[approval]),
            "invalid_authority",
        )
        self.assertEqual(
            verdict(approvals=[self.approval(RESTART, self.holder)]),
            "invalid_authority",
        )
        self.assertEqual(
            verdict(approvals=[self.approval(RESTART, at=int(time.time()) - 400)]),
            "invalid_authority",
        )
        self.assertEqual(verdict(approvals=[approval]), "allow")
        self.assertEqual(verdict(approvals=[approval]), "approval_replayed")
        self.assertEqual(
            middleware.verdict(
                self.call("restart_service", RESTART, approvals=[approval], skew=60)
            ),
            "approval_replayed",
        )

    def test_a_repeated_proof_neither_blames_nor_spends_a_fresh_approval(self):
        middleware = self.serve()
        first, fresh = json.loads(self.approved()), self.approval(RESTART)
        self.assertEqual(middleware.verdict(json.dumps(first).encode()), "allow")
        later = self.call("restart_service", RESTART, approvals=[fresh], skew=60)
        first["params"]["_meta"]["tenuo"]["approvals"] = json.loads(later)["params"][
            "_meta"
        ]["tenuo"]["approvals"]
        self.assertEqual(middleware.verdict(json.dumps(first).encode()), "pop_replayed")
        self.assertEqual(middleware.verdict(later), "allow")

    def test_two_of_three(self):
        approvers = [SigningKey.generate() for _ in range(3)]
        self.warrant = self.mint(approvers=approvers, needed=2)
        middleware = self.serve()
        a, b, c = (self.approval(RESTART, key) for key in approvers)

        def verdict(approvals, skew=0):
            return middleware.verdict(
                self.call("restart_service", RESTART, approvals=approvals, skew=skew)
            )

        self.assertEqual(verdict([a]), "approval_required")
        self.assertEqual(
            verdict([a, self.approval(RESTART, approvers[0])]), "approval_required"
        )
        self.assertEqual(verdict([a, b]), "allow")
        self.assertEqual(verdict([c, b], skew=60), "approval_replayed")
        self.assertEqual(
            verdict([c, self.approval(RESTART, approvers[0])], skew=60), "allow"
        )

    def test_a_race_has_one_winner(self):
        middleware, body = self.serve(), self.approved()
        with ThreadPoolExecutor(8) as pool:
            verdicts = sorted(pool.map(middleware.verdict, [body] * 16))
        self.assertEqual(verdicts, ["allow"] + ["approval_replayed"] * 15)


class Bodies(Case):
    def spliced(self, signed, sent, rest=""):
        """A call whose proof covers `signed` and whose body says `sent`, with and without the envelope."""
        envelope = json.dumps(self.envelope("echo", signed))
        head = f'{{ "id":"é", "jsonrpc":"2.0","method":"tools/call","params":{{"name":"echo", "arguments":{sent}'
        tail = f',"_meta":{{{rest}}}}} }}' if rest else "} }"
        return (
            f'{head},"_meta":{{"tenuo":{envelope}{rest and ","}{rest}}}}} }}'.encode(),
            (head + tail).encode(),
        )

    def test_what_is_forwarded_is_what_was_sent(self):
        middleware = self.serve()
        meta = '"io.modelcontextprotocol/protocolVersion" : "2026-07-28","progressToken":1.50'
        for arguments in [
            '{"id":9223372036854775807,"low":-1234567890123456789}',
            '{"ratio":0.10,"whole":3.0,"zero":0.0,"tiny":1e-7}',
            '{"optional":null,"nested":{"list":[null,true]}}',
            r'{"text":"\u00e9 é \ud83d\ude00 😀"}',
            f'{{"straddles":"{"日" * 3000}"}}',
            f'{{"long":"{"x" * 60000}"}}',
        ]:
            for rest, skew in (("", ""), (meta, " ")):
                sent = arguments[:-1] + f',"n":"{skew}"}}'
                body, forwarded = self.spliced(json.loads(sent), sent, rest)
                result = middleware.evaluate(body)
                self.assertEqual((result.reason, result.has_body), ("", True))
                self.assertEqual(result.body, forwarded)

    def test_numbers_that_share_a_proof_are_denied(self):
        middleware = self.serve()
        for signed, sent in [
            (2.0**64, "18446744073709551617"),
            (2**53, "9007199254740993.0"),
            (5, "5.0000000000000001"),
        ]:
            self.assertEqual(
                middleware.verdict(self.spliced({"n": signed}, f'{{"n":{sent}}}')[0]),
                "invalid_request",
            )
            self.assertEqual(
                middleware.verdict(
                    self.spliced({"n": signed}, json.dumps({"n": signed}))[0]
                ),
                "allow",
            )

    def test_what_a_server_could_read_differently_is_denied(self):
        middleware, good = self.serve(), self.call("read_logs", READ)
        for body in [
            b"[" + good + b"]",
            good + good,
            good.replace(b'"name"', b'"name":"drop_tables","name"'),
            good.replace(b'"name"', b'"Name":"drop_tables","name"'),
            good.replace(b'"arguments"', b'"ARGUMENTS":{},"arguments"'),
            good.replace(b'"id": 7, ', b""),
            good.replace(b'"id": 7', b'"id": 7,"pad":"' + b"x" * 300_000 + b'"'),
            message("ping").replace(b'"method"', b'"Method":"tools/call","method"'),
            b"",
        ]:
            self.assertEqual(middleware.verdict(body), "invalid_request", body[:120])
        for headers in [
            {"content-encoding": "gzip"},
            {"content-type": "application/json; charset=utf-7"},
            {"content-type": "application/x-www-form-urlencoded"},
            {"mcp-method": "tools/list"},
            {"mcp-name": "echo"},
        ]:
            self.assertEqual(
                middleware.verdict(good, headers=headers), "invalid_request", headers
            )
        for method in ("GET", "PUT", "post"):
            self.assertEqual(middleware.verdict(good, method=method), "invalid_request")
        agreeing = {
            "content-type": "Application/JSON; charset=UTF-8",
            "mcp-method": "tools/call",
            "mcp-name": "read_logs",
        }
        self.assertEqual(middleware.verdict(good, headers=agreeing), "allow")

    def test_what_needs_no_warrant(self):
        self.entry["mcp"] = {
            "passthrough_methods": ["resources/read"],
            "allow_client_responses": True,
        }
        self.publish()
        middleware = self.serve()
        for method in (
            "initialize",
            "server/discover",
            "tools/list",
            "notifications/progress",
            "subscriptions/listen",
        ):
            result = middleware.evaluate(
                message(method), sandbox=OTHER, headers={"mcp-method": method}
            )
            self.assertEqual((result.reason, result.has_body), ("", False))
        for method in ("GET", "DELETE"):
            self.assertEqual(middleware.verdict(b"", method=method), "allow")
        for opted_in in (
            message("resources/read", {"uri": "file:///a"}),
            b'{"jsonrpc":"2.0","id":1,"result":{}}',
        ):
            self.assertEqual(middleware.verdict(opted_in), "allow")
            self.assertEqual(
                middleware.verdict(opted_in, sandbox=OTHER), "invalid_request"
            )
