"""Runs `tenuo-agent serve` and calls it as OpenShell would, with warrants from PyPI's `tenuo`."""

import datetime
import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import grpc
import jwt
import tenuo_core as core
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from tenuo import Exact, OneOf, Range, SigningKey, Warrant
from tenuo.meta import argument_json

REPO = Path(__file__).resolve().parents[3]
AGENT = os.environ["TENUO_AGENT"]
sys.path.append(str(REPO / "tenuo-agent/proto"))
pb, rpc = grpc.protos_and_services("middleware.proto")

SANDBOX = "9716b4ed-4f9c-415f-bd76-9e64d7995b4e"
OTHER = "1221ba59-5341-42e1-aec1-abf9f085586a"
HOST, PORT = "host.openshell.internal", 8932
AUDIENCE = "urn:openshell:extension:middleware:tenuo/authorization"
READ = {"service": "payments", "environment": "staging"}
RESTART = {**READ, "replicas": 3}
PEM = serialization.Encoding.PEM


def eventually(probe):
    deadline = time.monotonic() + 60
    while not (value := probe()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def public_hex(key):
    return bytes(key.public_key.to_bytes()).hex()


def message(method, params=None):
    body = {"jsonrpc": "2.0", "id": 7, "method": method}
    return json.dumps(body if params is None else {**body, "params": params}).encode()


def write_certificate(directory):
    """Writes an authority, and under it a certificate for loopback."""

    def certificate(name, key, signer, extension):
        now = datetime.datetime.now().astimezone()
        return (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string("CN=ca"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=1))
            .not_valid_after(now + datetime.timedelta(days=1))
            .add_extension(extension, critical=False)
            .sign(signer, hashes.SHA256())
            .public_bytes(PEM)
        )

    ca, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    names = x509.SubjectAlternativeName(
        [x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    )
    (directory / "ca.pem").write_bytes(
        certificate("ca", ca, ca, x509.BasicConstraints(True, None))
    )
    (directory / "tls.pem").write_bytes(certificate("server", key, ca, names))
    (directory / "tls.key").write_bytes(
        key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    )


class Case(unittest.TestCase):
    """A folder with an issuer, a gateway's keys and a signed policy for two sandboxes."""

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.dir = Path(folder.name)
        self.issuer, self.holder, self.approver, self.signer = (
            SigningKey.generate() for _ in range(4)
        )
        for name, key in {"issuer.key": self.issuer, "policy.key": self.signer}.items():
            (self.dir / name).write_bytes(bytes(key.secret_key_bytes()))
        write_certificate(self.dir)
        self.gateway = ed25519.Ed25519PrivateKey.generate()
        public = self.gateway.public_key().public_bytes(
            PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        (self.dir / "jwt.pem").write_bytes(public)
        entry = {
            "trusted_roots": [public_hex(self.issuer)],
            "destinations": [
                {"host": HOST, "port": PORT, "path": "/mcp", "tools": ["*"]},
                {
                    "host": "logs.internal",
                    "port": 443,
                    "path": "/mcp",
                    "tools": ["read_logs"],
                },
            ],
            "idempotent_tools": ["read_logs"],
        }
        self.policy = {
            "version": 0,
            "max_warrant_lifetime_secs": 3600,
            "sandboxes": {SANDBOX: entry, OTHER: dict(entry)},
        }
        self.entry = entry
        self.publish()
        self.warrant = self.mint()

    def agent(self, arguments, status=0, state="state"):
        environment = {"TENUO_STATE_DIR": str(self.dir / state)}
        ran = subprocess.run(
            [AGENT, *arguments.split()],
            cwd=self.dir,
            env=environment,
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        self.assertEqual(ran.returncode, status, ran.stdout + ran.stderr)
        return ran

    def publish(self):
        """Signs `self.policy` under its next version, and puts it in place."""
        self.policy["version"] += 1
        (self.dir / "next.json").write_text(json.dumps(self.policy, indent=2))
        self.agent("policy sign --policy next.json --key policy.key")
        for suffix in (".sig", ""):
            (self.dir / f"next.json{suffix}").rename(self.dir / f"policy.json{suffix}")

    def flags(self):
        return (
            f"serve --policy policy.json --policy-signing-key {public_hex(self.signer)} "
            "--listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 --tls-cert tls.pem --tls-key tls.key "
            "--openshell-jwt-public-key jwt.pem --openshell-gateway-id openshell --openshell-jwt-key-id k1"
        )

    def serve(self, flags="", state="state"):
        return Middleware(self, f"{self.flags()} {flags}", state)

    def mint(self, issuer=None, ttl=600, approvers=None, needed=1):
        service, staging = Exact("payments"), Exact("staging")
        return (
            Warrant.mint_builder()
            .capability(
                "read_logs", service=service, environment=OneOf(["staging", "dev"])
            )
            .capability(
                "restart_service",
                service=service,
                environment=staging,
                replicas=Range(max=5),
            )
            .capability("echo")
            .holder(self.holder.public_key)
            .ttl(ttl)
            .required_approvers(
                [key.public_key for key in approvers or [self.approver]]
            )
            .min_approvals(needed)
            .approval_gates({"restart_service": None})
            .mint(issuer or self.issuer)
        )

    def envelope(self, tool, arguments, chain=None, key=None, approvals=(), skew=0):
        chain, at = chain or [self.warrant], int(time.time()) + skew
        return core.sign_meta(
            chain,
            key or self.holder,
            tool,
            argument_json(arguments),
            at,
            list(approvals),
        )

    def call(self, tool, arguments, **signing):
        meta = {"tenuo": self.envelope(tool, arguments, **signing)}
        return message(
            "tools/call", {"name": tool, "arguments": arguments, "_meta": meta}
        )

    def approval(self, arguments, approver=None, at=None):
        digest = core.py_compute_request_hash(
            self.warrant.id, "restart_service", arguments, self.holder.public_key
        )
        at = at or int(time.time())
        payload = core.ApprovalPayload(digest, os.urandom(16), "operator", at, at + 300)
        return core.SignedApproval.create(payload, approver or self.approver)

    def approved(self, replicas=3, **approving):
        arguments = {**RESTART, "replicas": replicas}
        return self.call(
            "restart_service",
            arguments,
            approvals=[self.approval(arguments, **approving)],
        )

    def token(self, sandbox=SANDBOX, key=None, header=(), **changes):
        now = int(time.time())
        claims = {
            "iss": "openshell-gateway:openshell",
            "aud": AUDIENCE,
            "iat": now,
            "exp": now + 900,
            "jti": "1",
        }
        if sandbox:
            claims.update(
                caller_kind="supervisor",
                sandbox_id=sandbox,
                sub=f"spiffe://openshell/sandbox/{sandbox}",
            )
        else:
            claims.update(caller_kind="gateway", sub=claims["iss"])
        headers = {"typ": "openshell-ext+jwt", "kid": "k1", **dict(header)}
        token = jwt.encode({**claims, **changes}, key or self.gateway, "EdDSA", headers)
        return [("authorization", f"Bearer {token}")]

    def exported(self, arguments=""):
        return [
            json.loads(line)
            for line in self.agent(f"receipts export {arguments}").stdout.splitlines()
        ]


class Middleware:
    """A running `serve`, and a supervisor's channel to it."""

    def __init__(self, case, arguments, state):
        self.case = case
        self.log = case.dir / f"{uuid.uuid4()}.log"
        environment = {
            "TENUO_STATE_DIR": str(case.dir / state),
            "TENUO_DECISION_LOG": "1",
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [AGENT, *arguments.split()], cwd=case.dir, env=environment, stderr=log
            )
        case.addCleanup(self.stop, signal.SIGKILL)
        self.address, self.admin = self.wait_for(
            r"listening on (\S+), admin on (\S+);"
        ).groups()
        if "--insecure-dev" in arguments:
            self.channel = grpc.insecure_channel(self.address)
        else:
            trust = grpc.ssl_channel_credentials((case.dir / "ca.pem").read_bytes())
            self.channel = grpc.secure_channel(self.address, trust)
        case.addCleanup(self.channel.close)
        self.stub = rpc.SupervisorMiddlewareStub(self.channel)

    def wait_for(self, pattern):
        def found():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(pattern, self.log.read_text())

        return eventually(found)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait()

    def get(self, path):
        try:
            with urllib.request.urlopen(f"http://{self.admin}{path}") as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name):
        return float(
            re.search(
                rf"^{re.escape(name)} (\S+)$", self.get("/metrics")[1], re.MULTILINE
            )[1]
        )

    def wait_for_version(self, version):
        eventually(lambda: self.metric("tenuo_openshell_policy_version") == version)

    def evaluate(
        self, body, sandbox=SANDBOX, headers=(), request_id="r", token=None, **target
    ):
        request = pb.HttpRequestEvaluation(
            phase=pb.SUPERVISOR_MIDDLEWARE_PHASE_PRE_CREDENTIALS,
            context={"request_id": request_id, "sandbox_id": sandbox},
            target={
                "scheme": "https",
                "host": HOST,
                "port": PORT,
                "method": "POST",
                "path": "/mcp",
                **target,
            },
            headers=[
                {"name": name, "value": value} for name, value in dict(headers).items()
            ],
            body=body,
        )
        return self.stub.EvaluateHttpRequest(
            request, metadata=self.case.token(sandbox) if token is None else token
        )

    def verdict(self, body, **options):
        return verdict(self.evaluate(body, **options))


def verdict(result):
    """`allow`, or the reason code without its prefix."""
    if result.decision == pb.DECISION_ALLOW:
        return "allow"
    assert result.decision == pb.DECISION_DENY and not result.has_body, result
    return result.reason_code.removeprefix("tenuo_")
