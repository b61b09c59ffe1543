"""Large clusters: one of real kubelets, and a real control plane that holds stand-ins for Nodes and pods."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from installers import NEW, OLD, Kpush
from judge import KUBECTL, Verdict, assert_upgraded, judged, write_login
from lab import HERE, Lab, Run, script
from race import shop
from report import at_most, side_by_side

KUBELETS: int = 30
NODES: int = 1000
PODS: int = 30_000
# The status with which `kpush status` says that something is wrong: here, that the inventory lacks the stand-ins.
DEGRADED: int = 4


def thirty(program: Path, _rounds: int) -> None:
    hosts: list[str] = ["m1", *(f"w{number}" for number in range(1, KUBELETS))]
    new: str = f"w{KUBELETS}"

    def show(what: str, seconds: float, run: Run) -> None:
        print(f"  {what:<38}{seconds:8.1f} s{run.megabytes:6.0f} MB", flush=True)

    with Lab("thirty", program) as lab:
        lab.boot([*hosts, new])
        kpush: Kpush = Kpush(lab, "pools.web.max_unavailable = 10")
        print(f"\n{KUBELETS} real kubelets, no delay")
        installed: Verdict = judged(lab, hosts, partial(kpush.install, hosts, OLD))
        show("Install, until DNS answers", installed.works, installed.run)
        added: Verdict = judged(lab, [*hosts, new], partial(kpush.add, hosts, new))
        show("Add a worker, until DNS answers", added.works, added.run)
        upgrade: Run = kpush.upgrade([*hosts, new])
        assert_upgraded(lab, [*hosts, new], NEW)
        show(f"Upgrade {OLD} to {NEW}", upgrade.seconds, upgrade)
        for what, run in ("up, converged", lab.unchanged("up")), ("check", lab.kpush("check")):
            show(what, run.seconds, run)


def thousand(program: Path, rounds: int) -> None:
    hosts: list[str] = ["m1", "w1", "w2"]
    with Lab("thousand", program) as lab:
        lab.boot(hosts)
        lab.write_inventory(hosts)
        lab.kpush("up")
        write_login(lab)
        lab.write("shop.json", shop())
        lab.each(["m1"], f"{KUBECTL} create -f -; {KUBECTL} rollout status deployment/shop", lab.home / "shop.json")
        lab.run([sys.executable, HERE / "stand_ins.py", lab.addresses["m1"], str(NODES), str(PODS)])
        server: str = f"--server=https://{lab.addresses['m1']}:6443"
        kubectl: list[str] = [f"{script('program', 'kubernetes', NEW)}/kubectl", "--kubeconfig=admin.conf", server]

        def shops_on(node: str) -> list[str]:
            return lab.run([*kubectl, "get", "pods", "-lapp=shop", f"--field-selector=spec.nodeName={node}", "-oname"]).stdout.split()

        # A drain waits for its cordon's taint, which the controller manager would queue behind those of the new stand-ins.
        deadline: float = time.monotonic() + 600
        while "not-ready" in lab.run([*kubectl, "get", "nodes", "-ojsonpath={.items[*].spec.taints[*].key}"]).stdout:
            assert time.monotonic() < deadline, "the controller manager has not caught up with the stand-ins"
            time.sleep(2)

        listed: dict = json.loads(lab.run([*kubectl, "get", "--raw", "/api/v1/namespaces/crowd/pods?limit=1"]).stdout)
        assert listed["metadata"]["remainingItemCount"] == PODS - 1, listed["metadata"]
        problems: list[str] = json.loads(lab.kpush("status --json", DEGRADED).stdout)["problems"]
        assert len(problems) == NODES and all("the Node stand-in-" in it for it in problems), problems[:5]

        contenders: dict[str, Callable[[], Run]] = {
            "kubectl get nodes": partial(lab.run, [*kubectl, "get", "nodes"]),
            "status": partial(lab.kpush, "status", DEGRADED),
            "plan": partial(lab.kpush, "plan"),
        }
        for delay in 0, 40:
            with lab.round_trip(delay):
                title: str = f"{NODES} stand-ins for Nodes and {PODS} for pods, at {delay} ms"
                took: dict[str, Run] = side_by_side(title, rounds * 3, contenders)
            at_most("status / kubectl", took["status"].seconds / took["kubectl get nodes"].seconds, 3)
            at_most("status, MB", took["status"].megabytes, 200)

        assert shops_on("w1")
        side_by_side("Drain a real worker there", 1, {"maintenance start": partial(lab.kpush, "maintenance start w1 --yes")})
        assert not shops_on("w1")
