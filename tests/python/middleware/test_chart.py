"""Installs the Helm chart on the cluster that `tests/e2e/kubernetes/chart.rs` has started."""

import base64
import json
import os
import subprocess
import time

import grpc
from harness import OTHER, READ, REPO, Case, Middleware, public_hex, rpc

ACCOUNT = "system:serviceaccount:tenuo:tenuo-agent"


class Replica(Middleware):
    """A supervisor's channel to a replica that the cluster runs."""

    def __init__(self, case, number):
        self.case = case
        address = case.get(f"pod tenuo-middleware-{number}")["status"]["podIP"]
        ca = base64.b64decode(case.get("secret tenuo-middleware")["data"]["ca.crt"])
        name = [("grpc.ssl_target_name_override", "tenuo-middleware.tenuo.svc")]
        trust = grpc.ssl_channel_credentials(ca)
        channel = grpc.secure_channel(f"{address}:50051", trust, name)
        case.addCleanup(channel.close)
        self.stub = rpc.SupervisorMiddlewareStub(channel)

    def comes_to(self, expected):
        def reads():
            return self.verdict(self.case.call("read_logs", READ)) == expected

        self.case.until(expected, reads)


class Chart(Case):
    def test_install_call_upgrade(self):
        self.helm("--create-namespace")
        self.assert_least_rights()
        labels = (self.dir / "features/tenuo-agent").read_text().splitlines()
        self.assertIn("feature.node.kubernetes.io/tenuo-agent.ready=true", labels)
        self.assertEqual(len(labels), 3)
        key = (self.dir / "node/node.pub").read_text().strip()
        self.assertEqual(self.get("configmap tenuo-node-keys")["data"], {"node": key})

        # The fenced pod may call through either replica, and one with no proof may not.
        first, second = Replica(self, 0), Replica(self, 1)
        first.comes_to("allow")
        second.comes_to("allow")
        call = self.call("read_logs", READ)
        self.assertEqual(first.verdict(call, sandbox=OTHER), "path_unproven")
        approved = self.approved()
        self.assertEqual(first.verdict(approved), "allow")
        self.assertEqual(second.verdict(approved), "approval_replayed")
        self.assert_fenced()

        # With the agent gone the fence stays and calls stop. A new agent takes over.
        secrets = self.secrets()
        self.helm("--set-string agent.nodeSelector.parked=false")
        first.comes_to("path_unproven")
        self.assert_fenced()
        self.kubectl(
            f'patch configmap tenuo-node-keys -p {{"data":{{"left":"{public_hex(self.holder)}"}}}}'
        )
        self.helm()
        first.comes_to("allow")
        self.assertEqual(self.secrets(), secrets)
        self.assertEqual(self.get("configmap tenuo-node-keys")["data"], {"node": key})

        # Once keys are listed, no other counts.
        self.helm(f"--set-string nodeKeys.node={public_hex(self.holder)}")
        self.assertEqual(Replica(self, 0).verdict(call), "path_unproven")
        self.assertFalse(self.may("patch configmap/tenuo-listed-node-keys"))
        self.helm(f"--set-string nodeKeys.node={key}")
        Replica(self, 0).comes_to("allow")

    def assert_least_rights(self):
        for right in ["watch pods -n openshell", "patch configmap/tenuo-node-keys"]:
            self.assertTrue(self.may(right), right)
        for right in [
            "list pods -n default",
            "patch pods -n openshell",
            "get secrets -n openshell",
            "get secrets",
            "patch configmap/tenuo-policy",
            "patch nodes",
        ]:
            self.assertFalse(self.may(right), right)

    def assert_fenced(self):
        for pod, answer in {"supervisor": "ok", "workload": "ECONNREFUSED"}.items():
            probe = f"exec -n openshell {pod} -- /probe"
            self.assertEqual(self.kubectl(probe, "tcp 192.0.2.1:6443").strip(), answer)

    def helm(self, flags=""):
        self.run_tool(
            f"helm upgrade --install tenuo {REPO}/tenuo-agent/chart -n tenuo --wait --timeout 3m --reset-values "
            f"--set image={os.environ['IMAGE']},valkey.image={os.environ['IMAGE']} "
            f"--set agent.stateDir={self.dir}/node,agent.featuresDir={self.dir}/features "
            "--set-file gateway.publicKey=jwt.pem,policy.document=policy.json,policy.signature=policy.json.sig "
            f"--set-string policy.signingKey={public_hex(self.signer)} {flags}"
        )
        self.kubectl("rollout status --timeout 3m daemonset,statefulset")

    def secrets(self):
        return [
            self.get(f"secret tenuo-{it}")["data"] for it in ("valkey", "middleware")
        ]

    def may(self, right):
        command = f"kubectl -n tenuo auth can-i --as {ACCOUNT} {right}"
        return self.output(command).stdout.strip() == "yes"

    def get(self, what):
        return json.loads(self.kubectl(f"get {what} -o json"))

    def kubectl(self, arguments, *more):
        return self.run_tool(f"kubectl -n tenuo {arguments}", *more)

    def run_tool(self, line, *more):
        ran = self.output(line, *more)
        if ran.returncode:
            self.fail(f"{line}: {ran.stderr}{self.logs()}")
        return ran.stdout

    def until(self, what, holds):
        deadline = time.monotonic() + 120
        while not holds():
            if time.monotonic() > deadline:
                self.fail(f"timed out waiting for {what}\n{self.logs()}")
            time.sleep(0.2)

    def logs(self):
        logs = "logs -l app.kubernetes.io/name --all-containers --prefix --ignore-errors --tail 40"
        asked = ["get pods,events", logs]
        return "".join(self.output(f"kubectl -n tenuo {it}").stdout for it in asked)

    def output(self, line, *more):
        words = [*line.split(), *more]
        return subprocess.run(
            words, cwd=self.dir, capture_output=True, text=True, check=False
        )
