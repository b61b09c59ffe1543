"""Large artifacts: one upload's speed, the memory that uploads take, and what leaves the laptop."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from job import names
from lab import Lab, Run
from report import at_least, at_most, side_by_side

MB: int = 1_000_000


def publish(lab: Lab, name: str, megabytes: int, public: bool = False, compressible: bool = False) -> str:
    """Writes an artifact and a playbook of this name. Returns its line for the inventory."""
    with (lab.home / name).open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(MB // 2).hex().encode() if compressible else os.urandom(MB))
    lab.write(f"playbooks/{name}.toml", f"artifacts = [{{ artifact = '{name}', path = '/opt/{name}' }}]")
    return f"artifacts.{name} = {{ path = '{name}', public = {str(public).lower()} }}\n"


def clear(lab: Lab, hosts: Sequence[str]) -> None:
    lab.each(hosts, "rm -rf /var/lib/kpush /opt/*")


def by_kpush(lab: Lab, hosts: Sequence[str], playbooks: str) -> Run:
    clear(lab, hosts)
    return lab.kpush(f"up --only {playbooks} --limit {','.join(hosts)}")


def by_ssh(lab: Lab, host: str, *options: str) -> Run:
    clear(lab, [host])
    return lab.run(["sh", "-c", 'exec "$@" <large', "sh", "ssh", *lab.ssh_options, *options, lab.addresses[host], "cat >/opt/large"])


def transfer(program: Path, rounds: int) -> None:
    hosts: list[str] = names(20)
    with Lab("transfer", program) as lab:
        lab.boot(hosts)
        artifacts: list[str] = [
            publish(lab, "large", 500),
            publish(lab, "small", 50),
            publish(lab, "text", 50, compressible=True),
            publish(lab, "a", 140, public=True),
            publish(lab, "b", 60, public=True),
        ]
        lab.write_inventory(hosts, "".join(artifacts))
        lab.kpush("fetch --arch " + os.uname().machine)

        uploads: dict[str, Callable[[], Run]] = {
            "ssh": partial(by_ssh, lab, "m1"),
            "ssh with AES-GCM": partial(by_ssh, lab, "m1", "-c", "aes256-gcm@openssh.com"),
            "kpush": partial(by_kpush, lab, ["m1"], "large"),
        }
        for milliseconds in (40, 0):
            with lab.round_trip(milliseconds):
                took: dict[str, Run] = side_by_side(f"500 MB to one host at {milliseconds} ms", rounds, uploads)
            for baseline in ("ssh", "ssh with AES-GCM"):
                at_least(f"throughput, kpush / {baseline}", took[baseline].seconds / took["kpush"].seconds, 0.9)

        counts: dict[str, Callable[[], Run]] = {
            f"{count} at once, {kind}": partial(by_kpush, lab, hosts[:count], artifact)
            for artifact, kind in (("small", "as it is"), ("text", "compressed"))
            for count in (1, 10, 20)
        }
        with lab.round_trip(40):
            side_by_side("50 MB to each host directly, at 40 ms", 1, counts)
            before: int = lab.sent()
            side_by_side("200 MB of public artifacts to 20 hosts at 40 ms", 1, {"kpush": partial(by_kpush, lab, hosts, "a,b")})
            at_most("bytes sent / size", (lab.sent() - before) / (200 * MB), 2)
        assert set(lab.each(hosts, "stat -c %s /opt/a /opt/b")) == {f"{140 * MB}\n{60 * MB}\n"}
