"""Generates policies and requests, and records what OpenShell's own supervisor makes of them.

Usage, as root: parity_record.py OPENSHELL_SANDBOX SANDBOX_POLICY_REGO > parity.jsonl

It runs in namespaces of its own, with no link to the machine's network.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# As in tests/e2e/exec/mod.rs.
HOSTS = {
    "api.example.com": "10.77.0.10",
    "a.b.example.com": "10.77.0.10",
    "public.example.com": "11.0.0.10",
}
PATTERNS = [
    "**",
    "/**",
    "/v1/*",
    "/v1/**",
    "/v1/items",
    "/v1/*/7",
    "/**/7",
    "/v[12]/items",
    "/v1/item?",
]
PATHS = [
    "/",
    "/v1",
    "/v1/items",
    "/v1/items/7",
    "/v2/items",
    "/v1/items/",
    "/V1/items",
    "/v1/%69tems",
]
PATHS += [
    "/v2/../v1/items",
    "//v1//items",
    "/v1/items;x=1",
    "/v1/a%2Fb",
    "/../v1/items",
]
QUERIES = [
    "",
    "",
    "?tag=v1",
    "?tag=v1.2",
    "?tag=v1&tag=old",
    "?tag=old",
    "?other=1",
    "?tag=v%31",
    "?tag=v/1",
]
METHODS = ["GET", "GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"]
TOOLS = ["read_logs", "read.logs", "restart", "delete_all", "bad name"]
JSON = {
    "Content-Type": "application/json",
    "Accept": "application/json, text/event-stream",
}

dice = random.Random(1)
pick = dice.choice


def chance(share):
    return dice.random() < share


def rest_rule():
    rule = {
        "method": pick(["GET", "get", "POST", "DELETE", "*", "*"]),
        "path": pick(PATTERNS),
    }
    if chance(0.3):
        rule["query"] = {"tag": pick(["v*", "v1", "v1.*", {"any": ["v1", "old"]}])}
    return rule


def tool_rule():
    return {
        "method": "tools/call",
        "tool": pick(["read_logs", "read*", "*", {"any": ["restart", "delete_*"]}]),
    }


def inspection(protocol):
    if protocol == "none":
        return pick([{}, {}, {"tls": "skip"}])
    found = {
        "protocol": protocol,
        **pick([{"enforcement": "enforce"}] * 6 + [{"enforcement": "audit"}, {}]),
    }
    if protocol == "rest":
        rules = {"rules": [{"allow": rest_rule()} for _ in range(3)]}
        found |= pick(
            [rules, rules, {"access": pick(["read-only", "read-write", "full"])}]
        )
        found |= pick([{}] * 6 + [{"path": "/v1/**"}, {"allow_encoded_slash": True}])
        return found | pick([{}, {"deny_rules": [rest_rule()]}])
    rules = {
        "rules": [
            {"allow": {"method": pick(["tools/list", "ping"])}},
            {"allow": tool_rule()},
        ]
    }
    everything = {"mcp": {"allow_all_known_mcp_methods": True}}
    return (
        found
        | {"path": "/mcp"}
        | pick([rules, rules, everything])
        | pick([{}, {"deny_rules": [tool_rule()]}])
    )


def rule(protocol):
    where = pick(
        [{"host": "api.example.com"}] * 5
        + [
            {"host": "API.example.com"},
            {"host": "*.example.com"},
            {"host": "**.example.com"},
        ]
        + [
            {"host": "**.example.com", "allowed_ips": ["10.77.0.0/24"]},
            {"host": "10.77.0.10"},
        ]
        + [{"host": "api.example.com", "allowed_ips": ["10.78.0.0/24"]}]
        + [{"allowed_ips": ["10.77.0.10"]}] * (protocol != "mcp")
    )
    binary = pick(
        ["/usr/bin/python3*"] * 4
        + ["/usr/bin/*", "/**", "/usr/**", "/usr/*", "/usr/bin/curl"]
    )
    endpoint = (
        where | {"ports": pick([[443, 8080]] * 4 + [[443]])} | inspection(protocol)
    )
    return {"endpoints": [endpoint], "binaries": [{"path": binary}]}


def mcp_request():
    def call(name):
        return {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": name, "arguments": {}},
        }

    others = [
        {"jsonrpc": "2.0", "id": 1, "method": method}
        for method in ["tools/list", "ping", "prompts/list"]
    ]
    answer = {"jsonrpc": "2.0", "id": 1, "result": {}}
    bodies = [
        json.dumps(it)
        for it in [*map(call, TOOLS * 2), *others, answer, [call("read_logs")]]
    ]
    bodies += [
        "not json",
        json.dumps(call("read_logs")).replace('"name"', '"name": "delete_all", "name"'),
    ]
    method = pick(["POST"] * 10 + ["GET", "DELETE"])
    body = pick(bodies) if method == "POST" else None
    return {
        "method": method,
        "target": pick(["/mcp"] * 9 + ["/other"]),
        "body": body,
        "headers": JSON,
    }


def request(protocol, endpoint):
    named = endpoint.get("host", "*").lower()
    host = pick(list(HOSTS)) if "*" in named or chance(0.05) else named
    how, port = pick(
        [("tls", 443)] * 4
        + [("plain", 8080), ("tunnel", 8080)] * 2
        + [("plain", 80)] * chance(0.3)
    )
    rest = {"method": pick(METHODS), "target": pick(PATHS) + pick(QUERIES)}
    return {"how": how, "host": host, "port": port} | (
        mcp_request() if protocol == "mcp" else rest
    )


def cases():
    for protocol in ["rest"] * 26 + ["mcp"] * 14 + ["none"] * 8:
        rules = {"first": rule(protocol)}
        endpoint = rules["first"]["endpoints"][0]
        if protocol == "rest" and chance(0.3):
            same = {
                key: value
                for key, value in endpoint.items()
                if key not in ["rules", "access", "deny_rules"]
            }
            rules["second"] = rule(protocol) | {
                "endpoints": [same | {"rules": [{"allow": rest_rule()}]}]
            }
        policy = {
            "version": 1,
            "filesystem_policy": {
                "read_only": ["/usr", "/lib", "/etc", "/proc"],
                "read_write": ["/tmp"],
            },
            "process": {"run_as_user": "1500", "run_as_group": "1500"},
            "network_policies": rules,
        }
        yield policy, [request(protocol, endpoint) for _ in range(10)]


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.DEVNULL)


def make_host():
    names = ",".join([f"DNS:{name}" for name in HOSTS] + ["IP:10.77.0.10"])
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    sh(f"""
        mount -t tmpfs none /run; mount -t tmpfs none /var/log; mkdir /run/upper /run/work
        mount -t overlay -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work none /etc
        ip link set lo up; ip address add 10.77.0.10/32 dev lo; ip address add 11.0.0.10/32 dev lo
        openssl req -x509 {key} -subj /CN=ca -keyout ca.key -out ca.pem 2>&1
        openssl req -x509 {key} -subj /CN=server -CA ca.pem -CAkey ca.key -keyout server.pem -out server.crt \\
            -addext subjectAltName={names} -addext basicConstraints=CA:FALSE 2>&1
        cat server.crt >> server.pem; cat ca.pem >> /etc/ssl/certs/ca-certificates.crt
    """)
    Path("/etc/hosts").write_text(
        "".join(f"{address} {name}\n" for name, address in HOSTS.items())
    )


def record(supervisor, rego):
    # The supervisor keeps its command's output to itself.
    sh("chmod 755 .; touch output; chmod 666 output")
    output = Path("output").resolve()
    client = [
        "sh",
        "-c",
        f'exec /usr/bin/python3 -c "$0" "$1" > {output} 2>&1',
        (HERE / "parity_client.py").read_text(),
    ]
    command = [
        supervisor,
        "--policy-rules",
        rego,
        "--policy-data",
        "policy.yaml",
        "--",
        *client,
    ]
    environment = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "OPENSHELL_TELEMETRY_ENABLED": "false",
    }
    for policy, requests in cases():
        Path("policy.yaml").write_text(json.dumps(policy))
        output.write_text("")
        ran = subprocess.run(
            [*command, json.dumps(requests)],
            env=environment,
            capture_output=True,
            check=False,
        )
        if not output.read_text().startswith("["):
            sys.exit(
                f"OpenShell did not run {policy}:\n{ran.stderr.decode()}{output.read_text()}"
            )
        case = {
            "policy": policy,
            "requests": requests,
            "served": json.loads(output.read_text()),
        }
        print(json.dumps(case, separators=(",", ":")), flush=True)


if sys.argv[1] != "--inside":
    paths = map(os.path.abspath, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        namespaces = [
            "unshare",
            "--net",
            "--mount",
            "--pid",
            "--fork",
            "--mount-proc",
            "--kill-child",
        ]
        inside = [sys.executable, HERE / "parity_record.py", "--inside", *paths]
        sys.exit(
            subprocess.run([*namespaces, *inside], cwd=folder, check=False).returncode
        )
make_host()
upstream = subprocess.Popen(
    [sys.executable, HERE / "upstream.py", *set(HOSTS.values())], stdout=subprocess.PIPE
)
upstream.stdout.readline()
record(*sys.argv[2:])
