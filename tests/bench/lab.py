"""A lab for one benchmark, and commands that are timed in its operator's seat."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

HERE: Path = Path(__file__).resolve().parent
SCRIPT: Path = HERE.parent / "lab" / "lab"
BOOTED_AT_ONCE: int = 10

Words = Sequence[str | Path]


@dataclass(frozen=True)
class Run:
    seconds: float
    # The peak of its largest process.
    megabytes: float
    stdout: str
    stderr: str


def script(*words: str) -> str:
    return subprocess.run([SCRIPT, *words], check=True, text=True, stdout=subprocess.PIPE).stdout.strip()


def timed(words: Words, folder: Path, environment: dict[str, str], expected: int = 0) -> Run:
    """A command that has to end with the expected status. Its output goes to files, which a daemon of its may keep open."""
    with tempfile.TemporaryDirectory() as scratch:
        memory, out, err = (Path(scratch, name) for name in ("memory", "out", "err"))
        with out.open("w") as stdout, err.open("w") as stderr:
            began: float = time.monotonic()
            status: int = subprocess.call(
                ["/usr/bin/time", "--quiet", "--format=%M", f"--output={memory}", *words],
                cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr,
            )
            seconds: float = time.monotonic() - began
        if status != expected:
            sys.exit(f"{' '.join(map(str, words))} failed:\n{out.read_text()[-4000:]}{err.read_text()[-4000:]}")
        return Run(seconds, int(memory.read_text()) * 1024 / 1e6, out.read_text(), err.read_text())


class Lab:
    def __init__(self, name: str, program: Path) -> None:
        self.name: str = f"bench-{name}-{os.getpid()}"
        self.program: Path = program
        self.folder: Path = Path(script("create", self.name, "--owner", str(os.getpid())))
        self.home: Path = self.folder / "home"
        self.addresses: dict[str, str] = {}
        self.seat_process: str = (self.folder / "network.pid").read_text().split()[0]
        # Not `lab run`, whose own start would be timed too.
        self.seat: list[str] = ["nsenter", "--target", self.seat_process, "--net"]
        self.ssh_options: list[str] = [
            *("-F", "none", "-l", "root", "-i", str(self.folder / "id_ed25519"), "-oIdentitiesOnly=yes"),
            *("-oBatchMode=yes", f"-oUserKnownHostsFile={self.folder / 'known_hosts'}"),
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        script("destroy", self.name)

    def boot(self, hosts: Sequence[str]) -> None:
        new: list[str] = [host for host in hosts if host not in self.addresses]
        if new:
            script("add", self.name, *new)
            self.addresses |= {host: script("address", self.name, host) for host in new}
        for first in range(0, len(hosts), BOOTED_AT_ONCE):
            group: Sequence[str] = hosts[first : first + BOOTED_AT_ONCE]
            script("on", self.name, *group)
            # All hosts share the machine's allowance of inotify instances, and each of these units takes one.
            self.each(group, "systemctl is-system-running --wait; systemctl stop 'systemd-ask-password-*.path'")

    def wipe(self, hosts: Sequence[str]) -> None:
        if known := [host for host in hosts if host in self.addresses]:
            script("wipe", self.name, *known)
        self.boot(hosts)

    def each(self, hosts: Sequence[str], text: str, source: Path = Path(os.devnull)) -> list[str]:
        """Shell text on each host, without SSH."""

        def one(host: str) -> str:
            with source.open("rb") as stdin:
                words: Words = [SCRIPT, "exec", self.name, host, "sh", "-ec", text]
                return subprocess.run(words, check=True, text=True, stdin=stdin, stdout=subprocess.PIPE).stdout

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(one, hosts))

    def write(self, name: str, text: str) -> None:
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)

    def write_inventory(self, hosts: Sequence[str], more: str = "") -> None:
        """The lab's own, with only these hosts. Those named m… are masters."""

        def listed(masters: bool) -> list[str]:
            return [f"{host}={self.addresses[host]}" for host in hosts if host.startswith("m") == masters]

        lines: list[str] = script("inventory", self.name).splitlines()
        kept: list[str] = [line for line in lines if not line.startswith(("masters.", "pools."))]
        kept += [f"masters.hosts = {listed(True)}", f"pools.web.hosts = {listed(False)}", more]
        self.write("kpush.toml", "\n".join(kept))

    def run(self, words: Words, expected: int = 0) -> Run:
        environment: dict[str, str] = {"PATH": "/usr/sbin:/usr/bin", "HOME": str(self.home), "LC_ALL": "C.UTF-8"}
        return timed([*self.seat, *words], self.home, environment, expected)

    def kpush(self, arguments: str, expected: int = 0) -> Run:
        return self.run([self.program, *arguments.split()], expected)

    def unchanged(self, arguments: str) -> Run:
        run: Run = self.kpush(arguments)
        assert run.stdout == "Nothing to change.\n", run.stderr
        return run

    def parallel_ssh(self, hosts: Sequence[str], command: str) -> Run:
        """The floor: one `ssh` for each host, all at once."""
        self.write("addresses", "\n".join(self.addresses[host] for host in hosts))
        return self.run(["xargs", "-a", "addresses", "-P0", "-I@", "ssh", *self.ssh_options, "@", command])

    @contextmanager
    def round_trip(self, milliseconds: int) -> Iterator[None]:
        if milliseconds == 0:
            yield
            return
        words: Words = [*self.seat, sys.executable, HERE / "delay.py", str(milliseconds)]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as line:
            assert line.stdout and line.stdout.readline() == b"ready\n"
            yield

    @contextmanager
    def laptop(self) -> Iterator[None]:
        """A round trip of 40 ms, and an uplink of 200 Mbit/s."""
        with self.round_trip(40):
            self.run(["sh", "-c", "tc qdisc add dev near root tbf rate 200mbit burst 256kb latency 100ms"])
            yield

    def sent(self) -> int:
        """The bytes that have entered the delay line from the operator's side."""
        lines: list[str] = Path(f"/proc/{self.seat_process}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == "near:")
