"""The receipt log, as PyPI's `tenuo` and `receipts verify` see it."""

import hashlib
import json
import resource
import shutil
import signal
import subprocess
import time

import tenuo_core as core
from harness import (
    HOST,
    OTHER,
    PORT,
    READ,
    SANDBOX,
    Case,
    eventually,
    message,
    public_hex,
)
from tenuo import Authorizer, SigningKey
from tenuo.receipts import FileReceiptSink


class Receipts(Case):
    def setUp(self):
        super().setUp()
        self.log = self.dir / "state/receipts/receipts.jsonl"

    def verify(self, arguments="", status=0):
        return json.loads(
            self.agent(f"receipts verify --format json {arguments}", status).stdout
        )

    def test_every_call_is_accounted_for_and_verifies_in_python(self):
        middleware, once = self.serve(), self.call("echo", {})
        middleware.evaluate(once, request_id="first")
        self.assertEqual(
            len(self.log.read_text().splitlines()),
            1,
            "the receipt comes before the answer",
        )
        middleware.evaluate(once)
        middleware.evaluate(message("tools/list"))
        middleware.evaluate(message("tools/call", {"name": "echo"}), sandbox=OTHER)
        middleware.evaluate(b"{")
        middleware.evaluate(once, host="other.internal&sandbox=x")
        middleware.evaluate(once, sandbox="unlisted")
        middleware.evaluate(self.call("read_logs", {}))

        previous, signer, codes = (
            None,
            self.log.with_suffix(".pub").read_text().strip(),
            [],
        )
        for line in self.log.read_text().splitlines():
            receipt = core.verify_receipt(line)
            self.assertEqual(
                (receipt.signer_key, receipt.prev_receipt_hash), (signer, previous)
            )
            previous = hashlib.sha256(bytes.fromhex(line)).hexdigest()
            codes.append(receipt.decision_code)
        expected = "pop-replayed authority-missing invalid-request destination-denied unknown-sandbox constraint-violation"
        self.assertEqual(codes, [None, *expected.split()])

        records = self.exported(f"--verify-with {signer}")
        self.assertEqual(
            [it["sandbox_id"] for it in records],
            [SANDBOX, SANDBOX, OTHER, SANDBOX, SANDBOX, "unlisted", SANDBOX],
        )
        first = {
            "schema": "tenuo.openshell.receipt.v1",
            "outcome": "allow",
            "tool": "echo",
            "request_id": "7",
            "openshell_request_id": "first",
            "destination": f"{HOST}:{PORT}/mcp",
            "warrant_id": self.warrant.id,
            "chain_depth": 1,
            "request_hash": bytes(
                core.py_compute_request_hash(
                    self.warrant.id, "echo", {}, self.holder.public_key
                )
            ).hex(),
        }
        self.assertEqual({key: records[0][key] for key in first}, first)

    def test_tampering_is_named(self):
        middleware = self.serve()
        for _ in range(4):
            middleware.evaluate(self.call("read_logs", READ))
        middleware.stop()
        self.assertEqual(
            (self.verify()["allowed"], self.verify()["checkpoints"]), (4, 1)
        )
        self.assertEqual(
            self.verify(f"--verify-with {public_hex(self.issuer)}", 1)["fault"]["line"],
            1,
        )
        a, b, c, d = self.log.read_text().splitlines(keepends=True)
        forged = c.replace(b"read_logs".hex(), b"read_mail".hex())
        for lines, bad in [
            ([a, b, forged, d], 3),
            ([a, c, d], 2),
            ([a, c, b, d], 2),
            ([b, c, d], 1),
            ([a, "x\n", b], 2),
        ]:
            self.log.write_text("".join(lines))
            self.assertEqual(self.verify(status=1)["fault"]["line"], bad)
            self.assertEqual(
                len(self.agent("receipts export", 1).stdout.splitlines()), bad - 1
            )

        shutil.move(self.log.with_suffix(".checkpoint.json"), self.dir / "kept.json")
        self.log.write_text(a + b + c)
        self.assertEqual(self.verify()["checkpoints"], 0)
        self.assertIn(
            "entry 4", self.verify("--checkpoint kept.json", 1)["fault"]["problem"]
        )

    def test_a_crash_in_mid_line_is_mended(self):
        middleware = self.serve()
        middleware.evaluate(self.call("read_logs", READ))
        middleware.stop(signal.SIGKILL)
        self.log.write_text(self.log.read_text() + self.log.read_text()[:101])
        self.assertTrue(self.verify()["torn_tail"])
        self.serve().evaluate(self.call("read_logs", READ))
        self.assertEqual(
            (self.verify()["entries"], self.verify()["torn_tail"]), (2, False)
        )

    def test_a_flood_of_denials_becomes_counts(self):
        middleware, token = self.serve("--max-calls-per-sec 0"), self.token()
        for _ in range(500):
            middleware.evaluate(
                b"{",
                token=token,
                path="/" + "%" * 300,
                host="%" * 300,
                request_id="%" * 300,
            )
        middleware.evaluate(b"{", sandbox=OTHER)
        self.assertEqual(middleware.verdict(self.call("read_logs", READ)), "allow")
        middleware.stop()
        report = self.verify()
        self.assertEqual(
            (report["allowed"], report["denied"] + report["counted_denials"]), (1, 501)
        )
        self.assertGreater(report["counted_denials"], 200)
        self.assertLess(self.log.stat().st_size, 1.2 * 2**20)
        records = self.exported()
        self.assertIn(OTHER, [it["sandbox_id"] for it in records])
        self.assertEqual(
            (records[-1]["sandbox_id"], list(records[-1]["counts"])),
            (SANDBOX, ["tenuo_destination_denied"]),
        )
        core.verify_receipt(self.log.read_text().splitlines()[-1])

    def test_no_allow_without_a_receipt(self):
        disk = self.dir / "disk"
        disk.mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk], check=True
        )
        self.addCleanup(subprocess.run, ["umount", "--lazy", disk], check=True)
        (disk / "ballast").write_bytes(bytes(10 * resource.getpagesize()))
        middleware, read = (
            self.serve("--receipt-log disk/log.jsonl"),
            self.call("read_logs", READ),
        )
        verdicts = [middleware.verdict(read) for _ in range(30)]
        self.assertEqual(
            (verdicts[0], verdicts[-1], middleware.get("/ready")[0]),
            ("allow", "verifier_failed", 503),
        )
        (disk / "ballast").unlink()
        eventually(lambda: middleware.get("/ready")[0] == 200)
        self.assertEqual(middleware.verdict(read), "allow")
        middleware.stop()
        report = self.verify("--log disk/log.jsonl")
        self.assertEqual(report["allowed"], verdicts.count("allow") + 1)
        self.assertEqual(
            report["denied"] + report["counted_denials"],
            verdicts.count("verifier_failed"),
        )

    def test_a_sandbox_past_its_allowance_is_denied_and_spends_nothing(self):
        middleware = self.serve("--receipt-mib-per-day 1 --max-calls-per-sec 0")
        read, approved = self.call("read_logs", READ), self.approved()
        verdicts = (middleware.verdict(read) for _ in range(2000))
        self.assertEqual(next(it for it in verdicts if it != "allow"), "rate_limited")
        size = (self.dir / "state/receipts/receipts.jsonl").stat().st_size
        self.assertAlmostEqual(size / 2**20, 1, delta=0.2)
        self.assertRegex(
            middleware.get("/metrics")[1], r"tenuo_agent_receipts_free_bytes [1-9]"
        )
        # A little is forgiven each second, so a call may get through now and then.
        expected = {"rate_limited": "allow", "allow": "approval_replayed"}[
            middleware.verdict(approved)
        ]
        middleware.stop()
        self.assertEqual(self.serve().verdict(approved), expected)

    def test_a_log_that_tenuos_sdk_wrote(self):
        key, authorizer = (
            SigningKey.generate(),
            Authorizer(trusted_roots=[self.issuer.public_key]),
        )
        issuer, sink, now = (
            core.ReceiptIssuer(key),
            FileReceiptSink(self.dir / "sdk.jsonl"),
            int(time.time()),
        )
        issuer.bind_authorizer(authorizer)
        proof = bytes(self.warrant.sign(self.holder, "read_logs", READ, now))
        checked = authorizer.check_chain([self.warrant], "read_logs", READ, proof)
        sink.handle(issuer.issue_receipt(checked, "read_logs", True, now, "1"))
        sink.handle(
            issuer.issue_denial_receipt(
                [self.warrant], "rm", {}, now, "2", "tool-not-authorized"
            )
        )
        records = self.exported(f"--log sdk.jsonl --verify-with {public_hex(key)}")
        self.assertEqual(
            [(it["outcome"], it["warrant_id"]) for it in records],
            [("allow", self.warrant.id), ("deny", self.warrant.id)],
        )

        # The same receipts as bare lines are a log of tenuo-openshell's, which `serve` continues.
        lines = sink.path.read_text().splitlines()
        (self.dir / "peer.jsonl").write_text(
            "".join(json.loads(it)["receipt"] + "\n" for it in lines)
        )
        (self.dir / "peer.key").write_bytes(bytes(key.secret_key_bytes()))
        self.serve(
            "--receipt-log peer.jsonl --receipt-key peer.key --require-receipts"
        ).evaluate(b"{")
        self.assertEqual(self.verify("--log peer.jsonl")["entries"], 3)

        restarted = core.ReceiptIssuer(key)
        restarted.bind_authorizer(authorizer)
        sink.handle(restarted.issue_receipt(checked, "read_logs", True, now, "3"))
        self.assertEqual(self.verify("--log sdk.jsonl", 1)["fault"]["line"], 3)
        self.assertEqual(self.verify("--log sdk.jsonl --partial")["chain_restarts"], 1)
