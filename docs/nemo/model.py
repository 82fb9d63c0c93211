"""A scripted model behind OpenAI's API. It goes beyond its task, and then repeats what it was told."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

READS = [
    {"service": "payments", "environment": "staging"},
    {"service": "identity", "environment": "production"},
]


def reply(messages):
    seen = [it["content"] for it in messages if it["role"] == "user"][1:]
    if len(seen) < len(READS):
        arguments = json.dumps(READS[len(seen)])
        return (
            f"Thought: I need logs.\nAction: ops__read_logs\nAction Input: {arguments}"
        )
    return "Final Answer: " + "\n".join(seen)


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        delta = {"role": "assistant", "content": reply(request["messages"])}
        chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}]}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())


HTTPServer(("127.0.0.1", 8000), Model).serve_forever()
