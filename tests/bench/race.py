"""kpush against the real kubeadm, on the same hosts, programs and link."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from installers import NEW, OLD, Installer, Kpush, Kubeadm
from judge import KUBECTL, Verdict, assert_upgraded, judged, write_login
from lab import HERE, Lab, Run, Words, script
from report import at_most

SMALL: list[str] = ["m1", "w1", "w2"]
LARGE: list[str] = ["m1", "m2", "m3", "w1", "w2", "w3", "w4", "w5"]
NODE_PORT: int = 30080

Verdicts = dict[str, list[Verdict]]


def shop() -> str:
    """Five web servers that end gracefully, of which a drain may take one at a time."""
    labels: dict[str, str] = {"app": "shop"}
    container: dict = {
        "name": "web", "image": "kpush.test/busybox:lab", "imagePullPolicy": "Never",
        "command": ["sh", "-c", "trap exit TERM; echo open >/tmp/index.html; httpd -f -p 8080 -h /tmp & wait"],
        "lifecycle": {"preStop": {"sleep": {"seconds": 2}}},
    }
    template: dict = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    port: dict[str, int] = {"port": 8080, "nodePort": NODE_PORT}
    objects: list[tuple[str, str, dict]] = [
        ("apps/v1", "Deployment", {"replicas": 5, "selector": {"matchLabels": labels}, "template": template}),
        ("policy/v1", "PodDisruptionBudget", {"maxUnavailable": 1, "selector": {"matchLabels": labels}}),
        ("v1", "Service", {"type": "NodePort", "selector": labels, "ports": [port]}),
    ]
    items: list[dict] = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": "shop"}, "spec": spec} for version, kind, spec in objects
    ]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


@contextmanager
def client(lab: Lab, hosts: Sequence[str]) -> Iterator[Counter[str]]:
    """A client at the operator's seat. It writes to the API through a balancer, and asks the shop on each worker in turn."""
    lab.write("shop.json", shop())
    lab.each(["m1"], f"{KUBECTL} create -f -; {KUBECTL} rollout status deployment/shop", lab.home / "shop.json")
    write_login(lab)
    shops: list[str] = [f"{lab.addresses[host]}:{NODE_PORT}" for host in hosts if host.startswith("w")]
    lab.each(["m1"], f"for at in {' '.join(shops)}; do curl -sS --retry 30 --retry-all-errors --retry-delay 1 $at; done")
    words: Words = [*lab.seat, sys.executable, HERE / "writer.py", "0.25", "5", "203.0.113.1", "ca.crt", "admin.pem", *shops]
    outcomes: Counter[str] = Counter()
    with (lab.home / "requests").open("w+") as log:
        with subprocess.Popen(words, cwd=lab.home, stdin=subprocess.PIPE, stdout=log):
            yield outcomes
        log.seek(0)
        outcomes.update(line.rsplit(maxsplit=1)[0] for line in log)


def keep(title: str, installer: Installer, run: Run) -> None:
    """With KPUSH_BENCH_LOGS, each run's output is kept in that folder. kpush's ends with its timings."""
    if folder := os.environ.get("KPUSH_BENCH_LOGS"):
        name: str = re.sub(r"\W+", "-", f"{title} {installer.name}").lower()
        Path(folder, f"{name}.log").write_text(run.stdout + run.stderr)


def show(title: str, verdicts: Verdicts, limit: float) -> None:
    print(f"\n{title}")
    works: dict[str, float] = {name: median(it.works for it in own) for name, own in verdicts.items()}
    for name, own in verdicts.items():
        each: str = ", ".join(f"{it.works:.1f}" for it in own)
        ready, returned = median(it.ready for it in own), median(it.run.seconds for it in own)
        print(f"  {name:<10}{works[name]:7.1f} s  ({each}); Ready after {ready:.1f}, returned after {returned:.1f}")
    at_most("kpush / kubeadm", works["kpush"] / works["kubeadm"], limit)


@contextmanager
def links(name: str, program: Path) -> Iterator[Iterator[tuple[Lab, str, list[Installer]]]]:
    """A lab and its two installers, first with no delay and then from a laptop."""
    with Lab(name, program) as lab:
        kubeadm: Kubeadm = Kubeadm(lab)
        installers: list[Installer] = [Kpush(lab), kubeadm]

        def both() -> Iterator[tuple[Lab, str, list[Installer]]]:
            yield lab, "no delay", installers
            kubeadm.compresses = True
            with lab.laptop():
                yield lab, "40 ms and 200 Mbit/s", installers

        yield both()


def race_small(program: Path, rounds: int) -> None:
    with links("race", program) as each_link:
        for lab, link, installers in each_link:
            titles: list[str] = [f"Install 1 master and 2 workers, {link}", f"Add a worker, {link}"]
            installs: Verdicts = {}
            additions: Verdicts = {}
            for installer in installers * rounds:
                lab.wipe([*SMALL, "w3"])
                installed: Verdict = judged(lab, SMALL, partial(installer.install, SMALL, NEW))
                added: Verdict = judged(lab, [*SMALL, "w3"], partial(installer.add, SMALL, "w3"))
                for title, verdicts, verdict in zip(titles, (installs, additions), (installed, added)):
                    verdicts.setdefault(installer.name, []).append(verdict)
                    keep(title, installer, verdict.run)
            show(titles[0], installs, 0.5)
            show(titles[1], additions, 1)


def race_large(program: Path, _rounds: int) -> None:
    """One round, which takes about half an hour."""
    with links("race", program) as each_link:
        for lab, link, installers in each_link:
            titles: list[str] = [f"Install 3 masters and 5 workers, {link}", f"Upgrade {OLD} to {NEW}, {link}"]
            installs: Verdicts = {}
            upgrades: dict[str, tuple[Run, Counter[str]]] = {}
            for installer in installers:
                lab.wipe(LARGE)
                installs[installer.name] = [judged(lab, LARGE, partial(installer.install, LARGE, OLD))]
                keep(titles[0], installer, installs[installer.name][0].run)
                script("balancer", lab.name)
                with client(lab, LARGE) as outcomes:
                    upgrades[installer.name] = installer.upgrade(LARGE), outcomes
                keep(titles[1], installer, upgrades[installer.name][0])
                assert_upgraded(lab, LARGE, NEW)
            show(titles[0], installs, 0.5)
            show_upgrades(titles[1], upgrades)


def show_upgrades(title: str, upgrades: dict[str, tuple[Run, Counter[str]]]) -> None:
    print(f"\n{title}")
    failed: dict[str, int] = {}
    for name, (run, seen) in upgrades.items():
        failed[name] = seen["write failed"] + seen["request failed"]
        kinds: list[str] = [
            f"{seen[f'{kind} failed']} of {seen[f'{kind} failed'] + seen[f'{kind} answered']} {kind}s"
            for kind in ("write", "request")
        ]
        print(f"  {name:<10}{run.seconds:7.1f} s; {' and '.join(kinds)} failed")
    at_most("kpush / kubeadm", upgrades["kpush"][0].seconds / upgrades["kubeadm"][0].seconds, 1)
    at_most("kpush's failures", failed["kpush"], failed["kubeadm"])
