"""Medians, and how their ratios stand to the targets. A target that is missed fails nothing."""

from collections.abc import Callable
from statistics import median

from lab import Run

# A contender that takes longer runs once. The peers would otherwise take most of an hour.
REPEATED_UP_TO_SECONDS: int = 25


def side_by_side(title: str, rounds: int, contenders: dict[str, Callable[[], Run]]) -> dict[str, Run]:
    """Takes turns, so that a slow spell of the machine's falls on all alike. Returns the medians."""
    print(f"\n{title}", flush=True)
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            if all(run.seconds <= REPEATED_UP_TO_SECONDS for run in runs[name][:1]):
                runs[name].append(contender())
    medians: dict[str, Run] = {}
    for name, own in runs.items():
        seconds: list[float] = [run.seconds for run in own]
        medians[name] = Run(median(seconds), median(run.megabytes for run in own), "", "")
        spread: str = f"{len(own)} runs, {min(seconds):.2f} to {max(seconds):.2f}" if len(own) > 1 else "1 run"
        print(f"  {name:<38}{medians[name].seconds:8.2f} s{medians[name].megabytes:6.0f} MB  ({spread})", flush=True)
    return medians


def figure(what: str, value: float, target: str = "") -> None:
    print(f"  => {what}: {value:.2f}{target}", flush=True)


def at_most(what: str, value: float, limit: float) -> None:
    figure(what, value, f", at most {limit:g}: {'met' if value <= limit else 'MISSED'}")


def at_least(what: str, value: float, limit: float) -> None:
    figure(what, value, f", at least {limit:g}: {'met' if value >= limit else 'MISSED'}")
