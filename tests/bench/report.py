"""Medians, and how their ratios stand to the targets. A target that is missed fails nothing."""

from collections.abc import Callable
from statistics import median

from lab import Run


def side_by_side(title: str, rounds: int, contenders: dict[str, Callable[[], Run]]) -> dict[str, Run]:
    """Takes turns, so that a slow spell of the machine's falls on all alike. Returns the medians."""
    print(f"\n{title} (median of {rounds})", flush=True)
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            runs[name].append(contender())
    medians: dict[str, Run] = {}
    for name, own in runs.items():
        seconds: list[float] = [run.seconds for run in own]
        medians[name] = Run(median(seconds), median(run.megabytes for run in own), "", "")
        spread: str = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"  {name:<38}{medians[name].seconds:8.2f} s  ({spread}){medians[name].megabytes:8.0f} MB", flush=True)
    return medians


def figure(what: str, value: float, target: str = "") -> None:
    print(f"  => {what}: {value:.2f}{target}", flush=True)


def at_most(what: str, value: float, limit: float) -> None:
    figure(what, value, f", at most {limit:g}: {'met' if value <= limit else 'MISSED'}")


def at_least(what: str, value: float, limit: float) -> None:
    figure(what, value, f", at least {limit:g}: {'met' if value >= limit else 'MISSED'}")
