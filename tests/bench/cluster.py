"""Real clusters: a first `up`, an `up` with nothing to change, and `add-node`."""

import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lab import HERE, SCRIPT, Lab, Run, script
from report import at_most, side_by_side

# What kpush's stamps say that it has put on a host.
OWNED: str = r"""cat /var/lib/kpush/stamps/*.json | grep -o '"/[^"]*"' | tr -d '"' | cut -c2- | sort -u"""


def until_ready(run: Run) -> Run:
    """Up to the last kubelet's gate, which is its Node's Ready. kube-proxy and the add-ons come after."""
    gates: list[str] = re.findall(r"([\d.]+)s \w+ \[node\] gate kubelet.service: passed", run.stderr)
    # The progress lines count from kpush's start.
    return replace(run, seconds=float(gates[-1]))


def pack_for_the_script(lab: Lab, hosts: Sequence[str]) -> None:
    """The script is spared making certificates and files: it gets those of a cluster that kpush made."""
    (master,) = (host for host in hosts if host.startswith("m"))
    peer: str = f"{master}=https://{lab.addresses[master]}:2380"
    flags: str = f"ETCD_INITIAL_CLUSTER_STATE=new\nETCD_INITIAL_CLUSTER={peer}"
    for host in hosts:
        pack: str = (
            f"echo '{flags}' >/etc/kubernetes/etcd-bootstrap.env; "
            f"{OWNED} | tar -C / -c -T - etc/kubernetes/etcd-bootstrap.env"
        )
        with (lab.home / f"{lab.addresses[host]}.tar").open("wb") as archive:
            subprocess.run([SCRIPT, "exec", lab.name, host, "sh", "-ec", pack], check=True, stdout=archive)


def install(program: Path, rounds: int) -> None:
    hosts: list[str] = ["m1", "w1", "w2"]
    with Lab("install", program) as lab:
        lab.boot(hosts)
        lab.write_inventory(hosts)
        last: Run = lab.kpush("up --no-check")
        pack_for_the_script(lab, hosts)

        def by_script() -> Run:
            lab.wipe(hosts)
            return lab.run([HERE / "plain.sh", script("images"), *lab.ssh_options])

        def by_kpush() -> Run:
            nonlocal last
            lab.wipe(hosts)
            last = lab.kpush("up --no-check")
            return until_ready(last)

        contenders: dict[str, Callable[[], Run]] = {
            "script": by_script,
            "kpush": by_kpush,
            "the same runs, until CoreDNS is up": lambda: last,
        }
        took: dict[str, Run] = side_by_side("From bare hosts to Ready, 1 master and 2 workers", rounds, contenders)
        at_most("kpush / script", took["kpush"].seconds / took["script"].seconds, 1.1)

        with lab.laptop():
            took = side_by_side("The same from a laptop: 40 ms, and an uplink of 200 Mbit/s", 1, contenders)
        at_most("kpush / script", took["kpush"].seconds / took["script"].seconds, 0.75)


def round_trips(lab: Lab, title: str) -> None:
    """Each costs a run the whole of any added delay."""

    def delayed(milliseconds: int) -> Run:
        with lab.round_trip(milliseconds):
            return lab.unchanged("up")

    took: dict[str, Run] = side_by_side(title, 1, {f"{ms} ms": partial(delayed, ms) for ms in (300, 1300)})
    at_most("round trips", took["1300 ms"].seconds - took["300 ms"].seconds, 15)


def add_node(lab: Lab, size: int, rounds: int) -> float:
    def add() -> Run:
        lab.boot(["w9"])
        with lab.round_trip(40):
            run: Run = lab.kpush(f"add-node w9={lab.addresses['w9']} --pool web --no-check")
        lab.kpush("remove-node w9 --yes --no-drain")
        script("wipe", lab.name, "w9")
        (lab.home / "kpush.toml").write_text(inventory)
        return run

    inventory: str = (lab.home / "kpush.toml").read_text()
    return side_by_side(f"add-node at 40 ms, in a cluster of {size}", rounds, {"kpush": add})["kpush"].seconds


def cluster(program: Path, rounds: int) -> None:
    with Lab("small", program) as lab:
        lab.boot(["m1", "w1"])
        lab.write_inventory(["m1", "w1"])
        lab.kpush("up --no-check")
        in_two: float = add_node(lab, 2, rounds)

    hosts: list[str] = ["m1", "m2", "m3", "w1", "w2", "w3", "w4", "w5"]
    with Lab("large", program) as lab:
        lab.boot(hosts)
        lab.write_inventory(hosts)
        lab.kpush("up --no-check")
        at_most("in 8 / in 2", add_node(lab, 8, rounds) / in_two, 1.5)

        contenders: dict[str, Callable[[], Run]] = {
            "ssh": partial(lab.parallel_ssh, hosts, "sha256sum /etc/kubernetes/*.* && systemctl is-active kubelet"),
            "kpush": partial(lab.unchanged, "up"),
        }
        with lab.round_trip(40):
            took: dict[str, Run] = side_by_side("up on 3 masters and 5 workers at 40 ms, converged", rounds * 3, contenders)
        at_most("kpush / ssh", took["kpush"].seconds / took["ssh"].seconds, 1.5)

        round_trips(lab, "The same at longer round trips")
        files: str = "".join(f"[[files]]\npath = '/etc/more/{number}'\ncontent = '{number}'\n" for number in range(300))
        lab.write("playbooks/more.toml", files)
        lab.kpush("up")
        round_trips(lab, "The same with 300 more files a host")
