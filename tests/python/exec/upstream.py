"""The servers behind the proxy. Usage: upstream.py ADDRESS..., in a folder that has server.pem.

HTTP on ports 80 and 8080, HTTPS on 443, and on 2525 a protocol in which the server speaks first. Each request
is appended to requests.jsonl, and by default answered with that same record.
"""

import hashlib
import http.client
import io
import json
import os
import socketserver
import ssl
import subprocess
import sys
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path

BLOCK = bytes(1 << 16)
WHEEL = "greeting-1.0-py3-none-any.whl"


def wheel():
    files = {
        "greeting.py": "print('hello from the wheel')",
        "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeting-1.0.dist-info/RECORD": "",
    }
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


class Web(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.handle_any
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def pieces(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        left = int(self.headers["Content-Length"] or 0)
        while left and (piece := self.rfile.read(min(left, len(BLOCK)))):
            left -= len(piece)
            yield piece

    def handle_any(self):
        body = b"".join(self.pieces())
        record = {
            "served": f"{self.command} {self.path}",
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "length": len(body),
            "sha256": hashlib.sha256(body).hexdigest(),
        }
        with open("requests.jsonl", "a") as log:
            print(json.dumps(record), file=log)
        if self.headers["Upgrade"] == "websocket":
            self.start(101, {"Upgrade": "websocket", "Connection": "Upgrade"})
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
        elif self.path.startswith("/blocks/"):
            count = int(self.path.split("/")[2])
            self.start(200, {"Content-Length": count * len(BLOCK)})
            self.wfile.writelines(BLOCK for _ in range(count))
        elif self.path == "/events":
            self.events()
        elif ".git/" in self.path:
            self.git(body)
        elif self.path == "/simple/greeting/":
            self.answer(
                f'<a href="https://files.pythonhosted.org/{WHEEL}">{WHEEL}</a>'.encode(),
                "text/html",
            )
        elif self.path.endswith(WHEEL):
            self.answer(wheel(), "application/zip")
        elif self.headers["Host"] == "ops.example.com":
            self.mcp(body)
        else:
            self.answer(json.dumps(record).encode() + b"\n", "application/json")

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def answer(self, body, kind, status=200, **headers):
        self.start(
            status,
            {
                "Content-Type": kind,
                "Content-Length": len(body),
                "Served": "yes",
                **headers,
            },
        )
        if self.command != "HEAD":
            self.wfile.write(body)

    def events(self):
        """Sends the second event only once the file `go` exists."""
        self.start(200, {"Content-Type": "text/event-stream", "Connection": "close"})
        self.wfile.write(b"data: first\n\n")
        while not Path("go").exists():
            time.sleep(0.01)
        self.wfile.write(b"data: second\n\n")

    def git(self, body):
        path, _, query = self.path.partition("?")
        request = {
            "GIT_PROJECT_ROOT": "repos",
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "anyone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
        }
        output = subprocess.check_output(
            ["git", "http-backend"], input=body, env=os.environ | request
        )
        head, _, body = output.partition(b"\r\n\r\n")
        self.answer(body, http.client.parse_headers(io.BytesIO(head))["Content-Type"])

    def mcp(self, body):
        """Is the TLS front of mcp_server.py."""
        server = http.client.HTTPConnection("127.0.0.1", 8931)
        server.request(
            self.command,
            self.path,
            body,
            {k: v for k, v in self.headers.items() if k.lower() != "host"},
        )
        response = server.getresponse()
        session = {
            name: value
            for name, value in response.getheaders()
            if name.startswith("mcp-")
        }
        self.answer(
            response.read(),
            response.getheader("Content-Type"),
            response.status,
            **session,
        )


class Greeter(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 hello\n")
        for line in self.rfile:
            self.wfile.write(line.upper())


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, *_):
        """The proxy cuts connections on purpose."""


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.pem")
for address in sys.argv[1:]:
    for port, handler in [(80, Web), (8080, Web), (443, Web), (2525, Greeter)]:
        server = Server((address, port), handler)
        if port == 443:
            server.socket = tls.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever).start()
print("listening", flush=True)
threading.Event().wait()
