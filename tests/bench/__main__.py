"""Runs kpush beside its baselines on lab hosts. See docs/performance.md."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from addons import addons
from cluster import cluster, install
from crowd import thirty, thousand
from failover import failover
from job import job, many
from race import race_large, race_small
from scale import routes, scale
from transfer import transfer

BENCHMARKS: dict[str, Callable[[Path, int], None]] = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(race_small, race_large, thirty, thousand),
        *(job, many, cluster, addons, install, transfer, scale, routes, failover),
    )
}


def main() -> None:
    parser: argparse.ArgumentParser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("program", type=Path, help="the kpush to measure")
    parser.add_argument("only", nargs="*", help=f"any of {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    arguments: argparse.Namespace = parser.parse_args()
    if strays := set(arguments.only) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(sorted(strays))}; choose from {', '.join(BENCHMARKS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    program: Path = arguments.program.resolve()
    os.environ["KPUSH"] = str(program)
    print(f"{os.cpu_count()} processors, Linux {os.uname().release}", flush=True)
    for name in arguments.only or BENCHMARKS:
        BENCHMARKS[name](program, arguments.rounds)


main()
