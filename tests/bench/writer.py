"""Usage: writer.py ADDRESS AUTHORITY CREDENTIAL. Begins a write every 100 ms, each on a connection of its own, until
standard input ends. Prints when each was acknowledged."""

import json
import os
import select
import ssl
import sys
import threading
import time
from http.client import HTTPException, HTTPSConnection

INTERVAL_SECONDS: float = 0.1
PATIENCE_SECONDS: float = 2


def write(address: str, context: ssl.SSLContext) -> None:
    connection: HTTPSConnection = HTTPSConnection(address, 6443, timeout=PATIENCE_SECONDS, context=context)
    body: str = json.dumps({"metadata": {"generateName": "write-"}})
    try:
        connection.request("POST", "/api/v1/namespaces/default/configmaps", body, {"content-type": "application/json"})
        if connection.getresponse().status == 201:
            os.write(sys.stdout.fileno(), f"{time.monotonic()}\n".encode())
    except (OSError, HTTPException):
        # A write that is not acknowledged is what the gap consists of.
        pass
    finally:
        connection.close()


def main() -> None:
    address, authority, credential = sys.argv[1:]
    context: ssl.SSLContext = ssl.create_default_context(cafile=authority)
    context.load_cert_chain(credential)
    while not select.select([sys.stdin], [], [], INTERVAL_SECONDS)[0]:
        threading.Thread(target=write, args=(address, context)).start()


main()
