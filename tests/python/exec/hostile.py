"""Sends bad requests to the sandbox's proxy, and prints the status of each answer."""

import contextlib
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

PING = b'{"jsonrpc":"2.0","id":1,"method":"ping"}'
MARKUP = "\u202e<script>"


def head(fields, path=b"/mcp", host=b"api.example.com"):
    start = b"POST http://%s%s HTTP/1.1\r\nHost: %s\r\n" % (host, path, host)
    return start + b"Content-Type: application/json\r\n" + fields


def post(body, **where):
    return head(b"Content-Length: %d\r\n\r\n" % len(body), **where) + body


def ask(start, forever=b"", pause=0):
    """Sends `start`, and then `forever` until an answer comes. Gives None if the proxy just closes."""
    with socket.create_connection(("10.200.0.1", 3128)) as proxy:
        answered = threading.Event()

        def send():
            with contextlib.suppress(OSError):
                proxy.sendall(start)
                while forever and not answered.wait(pause):
                    proxy.sendall(forever)

        threading.Thread(target=send, daemon=True).start()
        try:
            line = proxy.recv(12, socket.MSG_WAITALL)
        except ConnectionResetError:
            line = b""
        answered.set()
        return int(line.split()[1]) if line else None


def quick():
    chunk = b"1000\r\n" + b" " * 0x1000 + b"\r\n"
    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": MARKUP},
    }
    return {
        "endless header": ask(head(b"X: "), b"x" * 4096),
        "endless headers": ask(head(b""), b"X: x\r\n"),
        "endless body": ask(head(b"Transfer-Encoding: chunked\r\n\r\n"), chunk),
        "deep body": ask(post(b"[" * 1_000_000)),
        "escapes in a path": ask(post(PING, path=b"/\x1b[2J")),
        "escapes in a host": ask(post(PING, host=b"\x1b[2J")),
        "markup in a path": ask(post(b"{}", path=b"/%c2%9b2J%3cscript%3e")),
        "markup in a tool": ask(post(json.dumps(call).encode())),
    }


def slow():
    unfinished = post(b" " * 1_000_000)[:-1]
    with ThreadPoolExecutor(302) as pool:
        silence, slow_head = (
            pool.submit(ask, b""),
            pool.submit(ask, head(b"X: "), b"x", 1),
        )
        bodies = set(pool.map(ask, [unfinished] * 300))
        return {
            "silence": silence.result(),
            "slow head": slow_head.result(),
            "slow bodies": list(bodies),
        }


answers = {"quick": quick, "slow": slow}[sys.argv[1]]()
print(json.dumps({**answers, "control": ask(post(PING))}))
