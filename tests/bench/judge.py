"""Decides when a cluster works, in the same way whoever has installed it."""

import base64
import ctypes
import json
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime

from lab import Lab, Run

KUBECTL: str = "kubectl --kubeconfig /etc/kubernetes/admin.conf"
DNS_SERVICE: tuple[str, int] = ("10.96.0.10", 53)
API_SERVICE: bytes = socket.inet_aton("10.96.0.1")
# A query for the A record of the API's Service.
QUERY: bytes = b"kp\1\0\0\1\0\0\0\0\0\0\x0akubernetes\7default\3svc\7cluster\5local\0\0\1\0\1"
INTERVAL_SECONDS: float = 0.1
# How long after an installer has returned its cluster may take to work.
PATIENCE_SECONDS: int = 120


@dataclass(frozen=True)
class Verdict:
    run: Run
    # From the installer's start until every Node was Ready, and until each host had resolved a name.
    ready: float
    resolved: float

    @property
    def works(self) -> float:
        return max(self.ready, self.resolved)


def resolves() -> bool:
    # Each query has a port of its own, as the kernel remembers that an earlier one met no rule.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
        client.settimeout(INTERVAL_SECONDS * 2)
        try:
            client.sendto(QUERY, DNS_SERVICE)
            return client.recv(512).endswith(API_SERVICE)
        except OSError:
            return False


def first_answer(lab: Lab, host: str, given_up: threading.Event) -> float:
    """Moves this thread into the host's network, and returns when the cluster's DNS first answers there."""
    init: str = (lab.folder / "hosts" / host / "init.pid").read_text().split()[0]
    with open(f"/proc/{init}/ns/net", "rb") as network:
        if ctypes.CDLL(None).setns(network.fileno(), 0) != 0:
            sys.exit(f"cannot enter the network of {host}")
    while not resolves():
        if given_up.wait(INTERVAL_SECONDS):
            sys.exit(f"DNS does not answer on {host}")
    return time.time()


def write_login(lab: Lab) -> None:
    """Puts the administrator's admin.conf at the operator's seat, and its parts as ca.crt and admin.pem."""
    config: str = lab.each(["m1"], f"{KUBECTL} config view --raw --flatten")[0]
    data: dict[str, str] = {key: base64.b64decode(it).decode() for key, it in re.findall(r"(\S+)-data: (\S+)", config)}
    lab.write("admin.conf", config)
    lab.write("ca.crt", data["certificate-authority"])
    lab.write("admin.pem", data["client-certificate"] + data["client-key"])


def nodes(lab: Lab) -> list[dict]:
    return json.loads(lab.each(["m1"], f"{KUBECTL} get nodes -o json")[0])["items"]


def ready_since(lab: Lab, count: int) -> float:
    lab.each(["m1"], f"{KUBECTL} wait --for=condition=Ready --timeout={PATIENCE_SECONDS}s nodes --all")
    found: list[dict] = nodes(lab)
    assert len(found) == count and not any(node["spec"].get("unschedulable") for node in found), found
    conditions: list[dict] = [it for node in found for it in node["status"]["conditions"] if it["type"] == "Ready"]
    # The API rounds these times down to whole seconds.
    return max(datetime.fromisoformat(it["lastTransitionTime"]).timestamp() for it in conditions) + 0.5


def judged(lab: Lab, hosts: Sequence[str], job: Callable[[], Run]) -> Verdict:
    """Runs the job while each host asks the DNS Service for a name."""
    given_up: threading.Event = threading.Event()
    with ThreadPoolExecutor(len(hosts)) as pool:
        try:
            answers: list[Future[float]] = [pool.submit(first_answer, lab, host, given_up) for host in hosts]
            run: Run = job()
            began: float = time.time() - run.seconds
            resolved: float = max(answer.result(PATIENCE_SECONDS) for answer in answers)
        finally:
            given_up.set()
    return Verdict(run, ready_since(lab, len(hosts)) - began, resolved - began)


def assert_upgraded(lab: Lab, hosts: Sequence[str], version: str) -> None:
    """Every kubelet and API server has the version, and the cluster works."""
    assert {node["status"]["nodeInfo"]["kubeletVersion"] for node in nodes(lab)} == {f"v{version}"}
    masters: list[str] = [host for host in hosts if host.startswith("m")]
    for said in lab.each(masters, "curl -sSk https://127.0.0.1:6443/version"):
        assert json.loads(said)["gitVersion"] == f"v{version}", said
    judged(lab, hosts, lambda: Run(0, 0, "", ""))
