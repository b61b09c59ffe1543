"""A user's playbook, against plain `ssh` and the peers."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import tools
from lab import Lab, Run, script
from report import at_least, at_most, figure, side_by_side
from tools import TEMPLATES, UNITS, Tool

CHECK: str = f"sha256sum {' '.join(TEMPLATES)} && systemctl is-active {' '.join(UNITS)}"


def names(count: int) -> list[str]:
    return ["m1", *(f"w{number}" for number in range(1, count))]


def first_run(lab: Lab, hosts: Sequence[str], tool: Tool) -> Run:
    """Takes the job off the hosts, runs the tool, and checks that it has done all of the job."""
    units: str = " ".join(UNITS)
    lab.each(
        hosts,
        f"systemctl -q disable --now {units} 2>/dev/null || true; rm -rf /etc/job /var/lib/kpush {' '.join(TEMPLATES)}; "
        "systemctl daemon-reload",
    )
    run: Run = tool()
    seen: list[str] = lab.each(hosts, f"cat {' '.join(TEMPLATES)}; systemctl is-active {units}; systemctl is-enabled {units}")
    for host, found in zip(hosts, seen):
        wanted: str = "".join(tools.text(path, host) for path in TEMPLATES) + "active\n" * 3 + "enabled\n" * 3
        assert found == wanted, f"{host} has\n{found}"
    return run


def job(program: Path, rounds: int) -> None:
    hosts: list[str] = names(20)
    with Lab("job", program) as lab:
        lab.boot(hosts)
        lab.each(hosts, "tar -C / -x --skip-old-files --keep-directory-symlink", Path(script("python")))
        peers: dict[str, Tool] = {
            "pyinfra": tools.pyinfra(lab, hosts),
            "Ansible with Mitogen": tools.ansible(lab, hosts),
            "salt-ssh": tools.salt(lab, hosts),
        }
        # kpush is last, so that its stamps are there for the runs with nothing to change.
        everyone: dict[str, Tool] = peers | {"kpush": tools.kpush(lab, hosts)}
        with lab.round_trip(40):
            firsts: dict[str, Tool] = {name: partial(first_run, lab, hosts, tool) for name, tool in everyone.items()}
            took: dict[str, Run] = side_by_side("The job on 20 hosts at 40 ms, first run", rounds, firsts)
            at_least("fastest peer / kpush", min(took[name].seconds for name in peers) / took["kpush"].seconds, 10)

            ours: dict[str, Tool] = {
                "ssh": partial(lab.parallel_ssh, hosts, CHECK),
                "kpush": partial(lab.unchanged, "up --only job"),
            }
            took = side_by_side("The job on 20 hosts at 40 ms, nothing to change", rounds, ours | peers)
            at_most("kpush / ssh", took["kpush"].seconds / took["ssh"].seconds, 1.5)
            at_least("fastest peer / kpush", min(took[name].seconds for name in peers) / took["kpush"].seconds, 10)


def many(program: Path, rounds: int) -> None:
    hosts: list[str] = names(200)
    with Lab("many", program) as lab:
        lab.boot(hosts)
        first_run(lab, hosts, tools.kpush(lab, hosts))
        (lab.home / "kpush.toml").rename(lab.home / "all.toml")
        lab.write_inventory(hosts[:20])
        contenders: dict[str, Tool] = {
            "ssh, 20 hosts": partial(lab.parallel_ssh, hosts[:20], CHECK),
            "ssh, 200 hosts": partial(lab.parallel_ssh, hosts, CHECK),
            "kpush, 20 hosts": partial(lab.unchanged, "up --only job"),
            "kpush, 200 hosts": partial(lab.unchanged, "up --only job -i all.toml"),
        }
        with lab.round_trip(40):
            took: dict[str, Run] = side_by_side("The job on 200 hosts at 40 ms, nothing to change", rounds, contenders)
        figure("ssh, 200 / 20", took["ssh, 200 hosts"].seconds / took["ssh, 20 hosts"].seconds)
        at_most("kpush, 200 / 20", took["kpush, 200 hosts"].seconds / took["kpush, 20 hosts"].seconds, 11)
        at_most("kpush's MB for 200", took["kpush, 200 hosts"].megabytes, 300)
