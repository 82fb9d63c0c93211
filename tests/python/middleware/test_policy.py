"""The trust policy: its commands, its signature, live reloads, revocation and rollback."""

import base64
import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import tenuo_core as core
from cryptography.hazmat.primitives.asymmetric import ed25519
from harness import OTHER, READ, SANDBOX, Case, eventually, message, public_hex
from tenuo import Exact, SigningKey

FILES = ("policy.json.sig", "policy.json")
SIGNED = "--policy policy.json --sign-with policy.key"


class Policy(Case):
    def snapshot(self):
        return [(self.dir / name).read_bytes() for name in FILES]

    def restore(self, snapshot):
        for name, content in zip(FILES, snapshot):
            (self.dir / name).write_bytes(content)

    def revocation_list(self, version, *warrants, key=None):
        builder = core.SignedRevocationList.builder()
        for warrant in warrants:
            builder.revoke(warrant.id)
        builder.version(version)
        return base64.b64encode(
            bytes(builder.build(key or self.issuer).to_bytes())
        ).decode()

    def test_commands_build_a_policy_that_serves(self):
        for name in FILES:
            (self.dir / name).unlink()
        self.agent(f"policy init {SIGNED}")
        self.assertIn("exists", self.agent(f"policy init {SIGNED}", 2).stderr)
        middleware, read = self.serve(), self.call("read_logs", READ)
        target = {"host": "mcp.internal", "port": 443}
        self.assertEqual(middleware.verdict(read, **target), "verifier_failed")

        def add(sandbox, tools):
            root = public_hex(self.issuer).upper()
            self.agent(
                f"policy add {SIGNED} --sandbox-id {sandbox} --trusted-root {root} --mcp https://MCP.internal/mcp {tools}"
            )

        add(SANDBOX.upper(), "--tools read_logs --idempotent read_logs")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: add(SANDBOX, f"--tools tool{n}"), range(4)))
        middleware.wait_for_version(6)
        (destination,) = json.loads((self.dir / "policy.json").read_text())[
            "sandboxes"
        ][SANDBOX]["destinations"]
        self.assertEqual(len(destination["tools"]), 5)
        self.assertEqual(
            [middleware.verdict(read, **target) for _ in range(2)], ["allow", "allow"]
        )
        self.agent(f"policy remove {SIGNED} --sandbox-id {SANDBOX}")
        middleware.wait_for_version(7)
        self.assertEqual(middleware.verdict(read, **target), "verifier_failed")
        self.agent(f"policy remove {SIGNED} --sandbox-id {SANDBOX}", 1)

    def test_both_of_the_peers_signatures_verify(self):
        key = ed25519.Ed25519PrivateKey.from_private_bytes(
            bytes(self.signer.secret_key_bytes())
        )
        ours, policy = self.snapshot()
        check = f"policy check --policy policy.json --policy-signing-key {public_hex(self.signer)}"
        signatures = [
            key.sign(b"tenuo-openshell-policy-v1" + it).hex()
            for it in (hashlib.sha256(policy).digest(), policy)
        ]
        self.assertEqual(ours.decode(), signatures[0] + "\n")
        for signature in signatures:
            self.restore([signature.upper().encode() + b"\r\n", policy])
            self.agent(check)
            self.restore([signature.encode(), policy + b" "])
            self.agent(check, 1)
        self.assertIn(
            "review",
            self.agent(f"policy remove {SIGNED} --sandbox-id {OTHER}", 2).stderr,
        )

    def test_a_bad_older_or_unsigned_policy_changes_nothing(self):
        middleware, ping, old = (
            self.serve("--policy-reload-secs 1 --policy-max-stale-secs 1"),
            message("ping"),
            self.snapshot(),
        )
        del self.policy["sandboxes"][OTHER]
        self.publish()
        middleware.wait_for_version(2)
        good = self.snapshot()
        for snapshot, complaint in [
            (old, "has version 1, and version 2 was in force"),
            (
                [good[0], old[1].replace(b'"version": 1', b'"version": 9')],
                "not the signing key's signature",
            ),
            ([good[0], good[1][:50]], "not the signing key's signature"),
        ]:
            self.restore(snapshot)
            middleware.wait_for(complaint)
            self.assertEqual(
                [middleware.verdict(ping), middleware.verdict(ping, sandbox=OTHER)],
                ["allow", "verifier_failed"],
            )
        (self.dir / "policy.json.sig").unlink()
        middleware.wait_for("is not signed")
        eventually(lambda: middleware.get("/ready")[0] == 503)
        self.restore(good)
        eventually(lambda: middleware.get("/ready")[0] == 200)
        middleware.stop()
        self.restore(old)
        self.assertIn("version 2 was in force", self.agent(self.flags(), 2).stderr)
        self.restore(good)
        self.assertEqual(self.serve().verdict(ping), "allow")

    def test_past_valid_until_everything_is_denied(self):
        middleware = self.serve()
        self.assertEqual(middleware.verdict(b"", method="GET"), "allow")
        self.policy["valid_until"] = int(time.time())
        self.publish()
        middleware.wait_for_version(2)
        self.assertEqual(middleware.verdict(b"", method="GET"), "verifier_failed")
        self.assertEqual(
            middleware.verdict(self.call("read_logs", READ)), "verifier_failed"
        )
        self.assertEqual(middleware.get("/ready")[0], 503)

    def test_revoking_a_link_denies_all_below_it(self):
        middleware, chain, keys = (
            self.serve("--policy-reload-secs 3600"),
            [self.warrant],
            [self.holder],
        )
        for _ in range(2):
            keys.append(SigningKey.generate())
            narrower = (
                chain[-1]
                .grant_builder()
                .capability(
                    "read_logs", service=Exact("payments"), environment=Exact("staging")
                )
            )
            chain.append(
                narrower.holder(keys[-1].public_key)
                .ttl(300 - 10 * len(chain))
                .grant(keys[-2])
            )

        def verdicts(server):
            calls = [
                self.call("read_logs", READ, chain=chain[: n + 1], key=keys[n])
                for n in range(3)
            ]
            return [
                server.verdict(body, sandbox=OTHER if n else SANDBOX)
                for n, body in enumerate(calls)
            ]

        self.assertEqual(verdicts(middleware), ["allow"] * 3)
        revoke = f"revoke {chain[1].id} --issuer-key issuer.key"
        self.assertIn(
            "--sign-with", self.agent(f"{revoke} --policy policy.json", 2).stderr
        )
        self.assertIn(
            "no sandbox trusts",
            self.agent(
                f"revoke {chain[1].id} --issuer-key policy.key {SIGNED}", 2
            ).stderr,
        )
        self.agent(f"{revoke} {SIGNED}")
        middleware.wait_for_version(2)
        self.assertEqual(verdicts(middleware), ["allow", "revoked", "revoked"])
        middleware.stop()
        self.assertEqual(verdicts(self.serve()), ["allow", "revoked", "revoked"])
        (entry,) = json.loads((self.dir / "policy.json").read_text())["revocations"]
        written = core.SignedRevocationList.from_bytes(
            base64.b64decode(entry["signed_list_base64"])
        )
        self.assertTrue(written.is_revoked(chain[1].id))

    def test_a_revocation_list_never_goes_back(self):
        self.entry["revocation"] = {
            "signed_list_base64": self.revocation_list(2, self.warrant),
            "rollback_floor_path": "floor.json",
        }
        self.publish()
        middleware = self.serve()
        self.assertEqual(middleware.verdict(self.call("read_logs", READ)), "revoked")
        self.assertEqual(
            middleware.verdict(self.call("read_logs", READ, chain=[self.mint()])),
            "allow",
        )
        self.assertEqual(
            middleware.verdict(
                self.call("read_logs", READ, chain=[self.mint(ttl=7200)])
            ),
            "expired",
        )
        for version, complaint in [
            (1, "has version 1"),
            (2, "has version 2"),
            (None, "is gone"),
        ]:
            self.entry["revocation"] = version and {
                "signed_list_base64": self.revocation_list(version)
            }
            self.publish()
            middleware.wait_for(f"revocation list of sandbox {SANDBOX} .*{complaint}")
            self.assertEqual(
                middleware.verdict(self.call("read_logs", READ)), "revoked"
            )
        middleware.stop()
        self.assertIn("is gone", self.agent(self.flags(), 2).stderr)
        (self.dir / "floor.json").write_text(
            json.dumps({public_hex(self.issuer): [5, "00" * 32]})
        )
        self.entry["revocation"] = {
            "signed_list_base64": self.revocation_list(4),
            "rollback_floor_path": "floor.json",
        }
        self.publish()
        self.assertIn("version 5 was in force", self.agent(self.flags(), 2).stderr)

    def test_a_list_ages_from_when_it_was_signed(self):
        self.entry["revocation"] = {
            "signed_list_base64": self.revocation_list(1),
            "max_staleness_secs": 3,
        }
        time.sleep(4)
        self.publish()
        middleware, read = self.serve(), self.call("read_logs", READ)
        self.assertEqual(
            (middleware.verdict(read), middleware.get("/ready")[0]),
            ("verifier_failed", 503),
        )

        def allowed_after_refresh():
            refresh = f"revoke --refresh --issuer-key issuer.key {SIGNED} --format json"
            middleware.wait_for_version(
                json.loads(self.agent(refresh).stdout)["version"]
            )
            return middleware.verdict(read) == "allow"

        eventually(allowed_after_refresh)

    def test_reusable_approvals_need_the_flag(self):
        self.policy["approval_replay_protection"] = False
        self.entry["idempotent_tools"] = ["restart_service"]
        self.publish()
        self.assertIn("--allow-reusable-approvals", self.agent(self.flags(), 2).stderr)
        middleware, body = self.serve("--allow-reusable-approvals"), self.approved()
        self.assertEqual(
            [middleware.verdict(body) for _ in range(2)], ["allow", "allow"]
        )
