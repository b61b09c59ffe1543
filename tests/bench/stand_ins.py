"""Usage: stand_ins.py API NODES PODS. Fills a cluster with Nodes that have no kubelet, and pods on them that never run.
The login is ca.crt and admin.pem."""

import json
import ssl
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse, HTTPSConnection

WRITERS: int = 8
API: str = sys.argv[1]
NODES, PODS = map(int, sys.argv[2:])


def node(number: int) -> dict:
    """About as large as a Node that has run for a while, most of which is its list of images."""
    name: str = f"stand-in-{number}"
    images: list[dict] = [
        {"names": [f"kpush.test/app-{it}@sha256:{hash((it, 1)) % 2**64:064x}", f"kpush.test/app-{it}:v1"], "sizeBytes": it}
        for it in range(25)
    ]
    room: dict[str, str] = {"cpu": "8", "memory": "32Gi", "pods": "110"}
    conditions: list[dict] = [{"type": it, "status": "Unknown"} for it in ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready")]
    return {
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}},
        "spec": {"taints": [{"key": "stand-in", "effect": "NoSchedule"}]},
        "status": {"capacity": room, "allocatable": room, "conditions": conditions, "images": images},
    }


def pod(number: int) -> dict:
    spec: dict = {
        "nodeName": f"stand-in-{number % NODES}",
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "app", "image": "kpush.test/busybox:lab"}],
    }
    return {"metadata": {"name": f"stand-in-{number}", "labels": {"app": f"app-{number // 100}"}}, "spec": spec}


def create(path: str, count: int, make: Callable[[int], dict]) -> None:
    context: ssl.SSLContext = ssl.create_default_context(cafile="ca.crt")
    context.load_cert_chain("admin.pem")

    def share(first: int) -> None:
        connection: HTTPSConnection = HTTPSConnection(API, 6443, context=context)
        for number in range(first, count, WRITERS):
            connection.request("POST", f"/api/v1/{path}", json.dumps(make(number)), {"content-type": "application/json"})
            response: HTTPResponse = connection.getresponse()
            body: bytes = response.read()
            assert response.status == 201, body

    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(share, range(WRITERS)))


create("namespaces", 1, lambda _: {"metadata": {"name": "crowd"}})
create("nodes", NODES, node)
create("namespaces/crowd/pods", PODS, pod)
