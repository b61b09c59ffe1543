"""Usage: writer.py INTERVAL PATIENCE API AUTHORITY CREDENTIAL [SERVER:PORT...]. Until standard input ends, begins a write
at each interval, and a request to the next web server. Each has a connection of its own, and a line on how and when it
ended."""

import json
import os
import select
import ssl
import sys
import threading
import time
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from itertools import cycle

WRITE: tuple[str, str, str, dict[str, str]] = (
    "POST",
    "/api/v1/namespaces/default/configmaps",
    json.dumps({"metadata": {"generateName": "write-"}}),
    {"content-type": "application/json"},
)


def ask(kind: str, connection: HTTPConnection, request: tuple) -> None:
    try:
        connection.request(*request)
        is_answered: bool = connection.getresponse().status < 300
    except (OSError, HTTPException):
        is_answered = False
    connection.close()
    os.write(sys.stdout.fileno(), f"{kind} {'answered' if is_answered else 'failed'} {time.monotonic()}\n".encode())


def main() -> None:
    interval, patience = map(float, sys.argv[1:3])
    api, authority, credential, *servers = sys.argv[3:]
    context: ssl.SSLContext = ssl.create_default_context(cafile=authority)
    # A balancer's address is in no certificate.
    context.check_hostname = False
    context.load_cert_chain(credential)
    turns: Iterator[str] = cycle(servers)
    while not select.select([sys.stdin], [], [], interval)[0]:
        threading.Thread(target=ask, args=("write", HTTPSConnection(api, 6443, timeout=patience, context=context), WRITE)).start()
        if servers:
            threading.Thread(target=ask, args=("request", HTTPConnection(next(turns), timeout=patience), ("GET", "/"))).start()


main()
