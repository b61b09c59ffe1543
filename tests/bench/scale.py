"""`validate` and planning for thousands of hosts. No host is booted: see src/commands/tests/scale.rs."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path

from lab import Run, timed
from report import at_most, side_by_side

SIZES: tuple[int, int] = (500, 5000)
RELEASED: str = "KPUSH_BENCH_RELEASED_TESTS"


def ignored_test(name: str, folder: Path, program: str = "KPUSH_BENCH_TESTS", **settings: str) -> Run:
    """`program` is the variable that has the path of the library's tests."""
    environment: dict[str, str] = {"KPUSH_BENCH_FOLDER": str(folder), "HOME": str(folder)} | settings
    words: list[str] = [os.environ[program], "--ignored", f"tests::scale::{name}"]
    run: Run = timed(words, folder, environment)
    assert "1 passed" in run.stdout, run.stdout
    return run


def scale(program: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders: dict[int, Path] = {size: Path(scratch, str(size)) for size in SIZES}
        for size, folder in folders.items():
            folder.mkdir()
            ignored_test("record", folder, KPUSH_BENCH_HOSTS=str(size))
        cases: dict[str, Callable[[Path], Run]] = {"validate": lambda folder: timed([program, "validate"], folder, {})}
        for case in ("install", "converged", "rollout"):
            cases[f"The plan: {case}"] = partial(ignored_test, "replay", KPUSH_BENCH_CASE=case)
        for title, run in cases.items():
            sizes: dict[str, Callable[[], Run]] = {f"{size} hosts": partial(run, folders[size]) for size in SIZES}
            few, many = side_by_side(title, rounds, sizes).values()
            at_most("time", many.seconds / few.seconds, 12)
            at_most("memory", many.megabytes / few.megabytes, 12)

        # Each kpush reads the reports that it has recorded itself.
        released: Path = Path(scratch, "released")
        released.mkdir()
        ignored_test("record", released, RELEASED, KPUSH_BENCH_HOSTS=str(SIZES[1]))
        both: dict[str, Callable[[], Run]] = {
            "e6d2fc7": partial(ignored_test, "replay", released, RELEASED, KPUSH_BENCH_CASE="install"),
            "kpush": partial(ignored_test, "replay", folders[SIZES[1]], KPUSH_BENCH_CASE="install"),
        }
        old, new = side_by_side(f"The first plan for {SIZES[1]} hosts", rounds, both).values()
        at_most("kpush / e6d2fc7", new.seconds / old.seconds, 1 / 3)
        at_most("MB", new.megabytes, 500)


def routes(program: Path, rounds: int) -> None:
    """With this network every host has a route to every other."""
    with tempfile.TemporaryDirectory() as scratch:
        sizes: dict[str, Callable[[], Run]] = {}
        for size in 250, 2500:
            hosts: list[str] = [f"h{number}={IPv4Address('198.18.0.10') + number}" for number in range(size)]
            inventory: Path = Path(scratch, f"{size}.toml")
            inventory.write_text(
                'cluster = { name = "large", kubernetes = "1.34.3" }\n'
                'network = { engine = "routes", pods = "100.64.0.0/10" }\n'
                f"masters.hosts = {hosts[:3]}\npools.web.hosts = {hosts[3:]}\n"
            )
            sizes[f"{size} hosts"] = partial(timed, [program, "validate", "-i", inventory], Path(scratch), {})
        few, many = side_by_side("validate, with routes", rounds, sizes).values()
        at_most("time", many.seconds / few.seconds, 12)
