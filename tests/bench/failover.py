"""How long writes through the floating address pause when its holder loses power."""

import json
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

from lab import HERE, Lab, Words, script
from report import at_most

VIP: str = "203.0.113.200"
MASTERS: list[str] = ["m1", "m2", "m3"]
# Long enough for the gap to end, and to show that no second one follows.
WATCHED_SECONDS: int = 12


def holder(lab: Lab) -> str:
    """Waits until the cluster is healthy, and both other masters could take the address."""
    for _ in range(120):
        states: list[str] = [state.strip() for state in lab.each(MASTERS, "cat /run/kpush-keepalived/state || true")]
        if sorted(states) == ["BACKUP", "BACKUP", "MASTER"]:
            return MASTERS[states.index("MASTER")]
        time.sleep(1)
    sys.exit(f"the masters did not settle: {states}")


def make_leader(lab: Lab, master: str) -> None:
    statuses: list[dict] = [json.loads(said)[0]["Status"] for said in lab.each(MASTERS, "etcdctl endpoint status -w json")]
    ids: dict[str, int] = {name: status["header"]["member_id"] for name, status in zip(MASTERS, statuses)}
    (leader,) = (name for name in MASTERS if ids[name] == statuses[0]["leader"])
    lab.each([leader], f"etcdctl move-leader {ids[master]:x}")


def gap(lab: Lab, is_leader: bool) -> float:
    cut: str = holder(lab)
    make_leader(lab, cut if is_leader else next(name for name in MASTERS if name != cut))
    words: Words = [*lab.seat, sys.executable, HERE / "writer.py", "0.1", "2", VIP, "ca.crt", "admin.pem"]
    with subprocess.Popen(words, cwd=lab.home, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        assert writer.stdout
        first: str = writer.stdout.readline()
        script("off", lab.name, cut)
        time.sleep(WATCHED_SECONDS)
        ended: float = time.monotonic()
        writer.stdin.close()
        answered: list[str] = [line for line in (first, *writer.stdout) if "answered" in line]
        times: list[float] = sorted([ended, *(float(line.split()[-1]) for line in answered)])
    lab.boot([cut])
    return max(later - earlier for earlier, later in pairwise(times))


def failover(program: Path, rounds: int) -> None:
    with Lab("failover", program) as lab:
        lab.boot(MASTERS)
        lab.write_inventory(MASTERS, f"masters.schedulable = true\ncluster.api_vip = '{VIP}'")
        lab.kpush("up --no-check")
        for name, parts in ("ca.crt", "ca.crt"), ("admin.pem", "admin.crt admin.key"):
            lab.write(name, lab.each(["m1"], f"cd /etc/kubernetes/pki; cat {parts}")[0])
        for is_leader, what in (False, "follows"), (True, "leads"):
            gaps: list[float] = [gap(lab, is_leader) for _ in range(rounds)]
            print(f"\nA power cut of the holder, which {what} in etcd: {', '.join(f'{it:.2f} s' for it in gaps)}")
            at_most("the longest gap between two writes", max(gaps), 5)
