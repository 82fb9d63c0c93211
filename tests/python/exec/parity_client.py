"""Runs in a sandbox. Sends each request of the JSON list in its argument, and prints whether it was served."""

import http.client
import json
import sys

PROXY = ("10.200.0.1", 3128)


def is_served(how, host, port, method, target, body=None, headers=None):
    kind = http.client.HTTPSConnection if how == "tls" else http.client.HTTPConnection
    connection = kind(*PROXY, timeout=30)
    if how == "plain":
        target = f"http://{host}:{port}{target}"
    else:
        connection.set_tunnel(host, port)
    try:
        connection.request(method, target, body, headers or {})
        return connection.getresponse().getheader("Served") == "yes"
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


print(json.dumps([is_served(**request) for request in json.loads(sys.argv[1])]))
