"""Replay state: on disk, and shared by replicas through a real Valkey."""

import os
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from harness import READ, Case, eventually


class Embedded(Case):
    def test_what_is_spent_survives_kill_9(self):
        middleware, bodies = (
            self.serve(),
            [self.call("echo", {}), self.approved(), self.call("read_logs", READ)],
        )
        self.assertEqual([middleware.verdict(body) for body in bodies], ["allow"] * 3)
        self.assertIn("another running agent", self.agent(self.flags(), 2).stderr)
        middleware.stop(signal.SIGKILL)
        middleware = self.serve()
        self.assertEqual(
            [middleware.verdict(body) for body in bodies],
            ["pop_replayed", "approval_replayed", "allow"],
        )
        self.assertEqual(middleware.verdict(self.call("echo", {"n": 2})), "allow")

    def test_a_deleted_store_is_noticed(self):
        middleware, bodies = self.serve(), [self.call("echo", {}), self.approved()]
        self.assertEqual([middleware.verdict(body) for body in bodies], ["allow"] * 2)
        middleware.stop()
        shutil.rmtree(self.dir / "state/middleware/replay")
        middleware = self.serve()
        self.assertEqual(
            [middleware.verdict(body) for body in bodies], ["verifier_failed"] * 2
        )


class Valkey(Case):
    def start(self, port, *options):
        """Starts a server with TLS and a password."""
        folder = self.dir / f"valkey-{port}"
        folder.mkdir(exist_ok=True)
        arguments = (
            f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no --tls-cert-file {self.dir}/tls.pem "
            f"--tls-key-file {self.dir}/tls.key --tls-ca-cert-file {self.dir}/ca.pem --requirepass secret --dir {folder}"
        )
        command = [
            f"{os.environ['VALKEY_BIN']}/valkey-server",
            *arguments.split(),
            "--save",
            "",
            *options,
        ]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        self.addCleanup(lambda: (server.kill(), server.wait()))
        eventually(lambda: "PONG" in self.cli(f"-p {port} ping"))
        return server

    def cli(self, arguments):
        command = f"{os.environ['VALKEY_BIN']}/valkey-cli --tls --cacert {self.dir}/ca.pem -a secret {arguments}"
        return subprocess.run(
            command.split(), capture_output=True, text=True, check=False
        ).stdout

    def replica(self, name, store="--replay-redis-url rediss://:secret@127.0.0.1:7000"):
        return self.serve(f"{store} --replay-redis-ca ca.pem", state=name)

    def race(self, replicas):
        for count in range(1, 6):
            for body, loser in [
                (self.approved(count), "approval_replayed"),
                (self.call("echo", {"n": count}), "pop_replayed"),
            ]:
                with ThreadPoolExecutor(8) as pool:
                    attempts = [
                        pool.submit(replica.verdict, body) for replica in replicas * 4
                    ]
                self.assertEqual(
                    sorted(it.result() for it in attempts), ["allow"] + [loser] * 7
                )

    def test_a_race_on_two_replicas_has_one_winner(self):
        self.start(7000)
        self.race([self.replica("a"), self.replica("b")])

    def test_a_cluster_serves_too(self):
        ports = (7001, 7002, 7003)
        for port in ports:
            self.start(port, "--cluster-enabled", "yes", "--tls-cluster", "yes")
        self.cli(
            f"--cluster create {' '.join(f'127.0.0.1:{port}' for port in ports)} --cluster-yes"
        )
        eventually(
            lambda: all(
                "cluster_state:ok" in self.cli(f"-p {port} cluster info")
                for port in ports
            )
        )
        stores = [
            f"--replay-redis-cluster-urls rediss://:secret@127.0.0.1:{port},rediss://:secret@127.0.0.1:7003"
            for port in ports
        ]
        self.race([self.replica("a", stores[0]), self.replica("b", stores[1])])

    def test_an_outage_denies_and_an_empty_store_accepts_nothing_old(self):
        server = self.start(7000)
        replica, spent = (
            self.replica("a"),
            [self.call("echo", {}, skew=60), self.approved()],
        )
        self.assertEqual([replica.verdict(body) for body in spent], ["allow"] * 2)
        server.send_signal(signal.SIGSTOP)
        self.assertEqual(
            replica.verdict(self.call("echo", {"n": 1})), "verifier_failed"
        )
        server.kill()
        server.wait()
        self.assertEqual(replica.verdict(self.approved(2)), "verifier_failed")
        self.assertEqual(replica.verdict(self.call("read_logs", READ)), "allow")
        eventually(lambda: replica.get("/ready")[0] == 503)

        self.start(7000)
        replica.wait_for("lost data")
        eventually(lambda: replica.get("/ready")[0] == 200)
        for each in (replica, self.replica("new")):
            self.assertEqual(
                [each.verdict(body) for body in spent], ["verifier_failed"] * 2
            )
        time.sleep(1)
        self.assertEqual(
            replica.verdict(self.approved(4, at=int(time.time()) + 30)), "allow"
        )

    def test_a_replica_with_no_memory_takes_no_approval_older_than_the_store(self):
        self.start(7000)
        replica, body = self.replica("a"), self.approved()
        self.assertEqual(replica.verdict(body), "allow")
        replica.stop()
        self.cli("-p 7000 flushall")
        time.sleep(1)
        self.assertEqual(self.replica("new").verdict(body), "verifier_failed")

    def test_a_change_of_store_either_way_revives_nothing(self):
        self.start(7000)
        other = self.replica("other")
        for name, stores in [
            ("a", [self.replica, lambda name: self.serve(state=name)]),
            ("b", [lambda name: self.serve(state=name), self.replica]),
        ]:
            before, body = stores[0](name), self.approved(ord(name) % 4)
            self.assertEqual(before.verdict(body), "allow")
            before.stop()
            self.assertEqual(stores[1](name).verdict(body), "verifier_failed")
            self.assertNotEqual(other.verdict(body), "allow")

    def test_a_move_to_a_store_that_is_in_use_revives_nothing(self):
        self.start(7000)
        self.start(7001)
        flag = "--replay-redis-url rediss://:secret@127.0.0.1"
        stores = [f"{flag}:7001", f"{flag}:7000 --replay-key-prefix other"]
        for count, store in enumerate(stores, 1):
            with self.subTest(store):
                other = self.replica(f"other-{count}", store)
                time.sleep(1)
                # Dated ahead, so that it was not yet usable when the other store was made.
                body = self.approved(count, at=int(time.time()) + 30)
                before = self.replica(f"moved-{count}")
                self.assertEqual(before.verdict(body), "allow")
                before.stop()
                again = self.replica(f"moved-{count}")
                self.assertEqual(again.verdict(self.approved(count + 2)), "allow")
                again.stop()
                for replica in (self.replica(f"moved-{count}", store), other):
                    self.assertEqual(replica.verdict(body), "verifier_failed")

    def test_a_replica_that_reports_a_loss_again_holds_up_no_other(self):
        """As one does that cannot save what it saw, or that returns after a long time."""
        self.start(7000)
        replica = self.replica("a")
        self.replica("away").stop()
        self.cli("-p 7000 flushall")
        replica.wait_for("lost data")
        time.sleep(1)
        body = self.approved(at=int(time.time()) + 30)
        self.replica("away")
        self.assertEqual(replica.verdict(body), "allow")

    def test_an_older_snapshot_is_noticed_across_a_restart(self):
        server = self.start(7000)
        replica, body = self.replica("a"), self.call("echo", {})
        self.cli("-p 7000 save")
        self.assertEqual(replica.verdict(body), "allow")
        eventually(
            lambda: (
                '"count":1'
                in next((self.dir / "a/middleware").glob("valkey-*.json")).read_text()
            )
        )
        replica.stop(signal.SIGKILL)
        server.kill()
        server.wait()
        self.start(7000)
        self.assertEqual(self.replica("a").verdict(body), "verifier_failed")

    def test_eviction_is_noticed(self):
        self.start(7000, "--maxmemory-policy", "volatile-random")
        replica, body = self.replica("a"), self.call("echo", {})
        self.assertEqual(replica.verdict(body), "allow")
        for limit in (1, 0):
            self.cli(f"-p 7000 config set maxmemory {limit}")
        replica.wait_for("lost data")
        self.assertEqual(replica.verdict(body), "verifier_failed")

    def test_keys_that_expire_early_revive_nothing(self):
        """As when the store's clock steps forward, or a replica's steps back."""
        self.start(7000)
        replica, spent = self.replica("a"), [self.call("echo", {}), self.approved()]
        self.assertEqual([replica.verdict(body) for body in spent], ["allow"] * 2)
        keys = self.cli("-p 7000 keys *").split()
        expiring = [key for key in keys if int(self.cli(f"-p 7000 ttl {key}")) > 0]
        expected = ["pop_replayed", "approval_replayed"]
        for key in sorted(expiring, key=lambda key: ":batch:" in key):
            if ":batch:" not in key:
                self.assertEqual([replica.verdict(body) for body in spent], expected)
            self.cli(f"-p 7000 expire {key} 0")
        self.assertEqual(
            [replica.verdict(body) for body in spent], ["verifier_failed"] * 2
        )
        later = self.approved(2, at=int(time.time()) + 30)
        self.assertEqual(replica.verdict(later), "allow")

    def test_an_unreachable_store_stops_the_start(self):
        with socket.create_server(("127.0.0.1", 0)) as closed:
            port = closed.getsockname()[1]
        ran = self.agent(
            f"{self.flags()} --replay-redis-url rediss://:secret@127.0.0.1:{port}", 3
        )
        self.assertNotIn("secret", ran.stderr)
