"""`autofit search model=mistral-7b seq=8192`, replayed on simulated cards. It measures nothing.

    python benchmarks/headline_replays.py [seeds=20] [first_seed=0]

Each seed draws another invented card (invented_card.py), whose speed is up to twice or half what the probe's matrix
product suggests. tables.py has the times of loads, workers and saves. Odd seeds have Liger. A pick scores its
noise-free speed over that of the same search with time=none. It exits 1 unless every search ends complete, with a
confirmed winner, in the time that it announced.
"""

import statistics
import sys
from dataclasses import replace

from harness import table as as_table
from invented_card import InventedTrace
from tables import H100, NOISE, RTX_4090, T4, Devices, Replay, Table, invented_table, replay

from autofit.devices.types import DeviceFacts

CARDS = (H100, RTX_4090, T4)
HEADS = ("card", "complete and in time", "announced, s", "median, s", "longest, s", "screens", "pick", "worst pick")


def headline(card: DeviceFacts, seed: int, **settings: object) -> tuple[Table, Replay]:
    packages = frozenset(["liger-kernel"] if seed % 2 else [])
    table = invented_table(seed, replace(card, packages=packages), model="mistral-7b", seq=8192, **settings)
    return table, replay(table, Devices(table, NOISE, seed), InventedTrace(table.context, seed))


def ends_well(replayed: Replay) -> bool:
    best = replayed.ending.best
    return bool(replayed.ending.complete and best and best.confirmed and replayed.seconds <= replayed.announced)


def speed_of_pick(table: Table, replayed: Replay) -> float:
    return table.row(replayed.ending.best.candidate).tokens_per_second if replayed.ending.best else 0


def main(given: dict[str, str]) -> int:
    first = int(given.get("first_seed", 0))
    seeds = range(first, first + int(given.get("seeds", 20)))
    rows, failures = [], 0
    for card in CARDS:
        runs = [headline(card, seed) for seed in seeds]
        unlimited = [speed_of_pick(*headline(card, seed, time="none")) for seed in seeds]
        picks = [speed_of_pick(*run) / best for run, best in zip(runs, unlimited, strict=True)]
        replays = [replayed for _, replayed in runs]
        good, seconds = sum(map(ends_well, replays)), [replayed.seconds for replayed in replays]
        failures += len(replays) - good
        rows.append(
            (
                card.name,
                f"{good} of {len(replays)}",
                f"{max(replayed.announced for replayed in replays):.0f}",
                f"{statistics.median(seconds):.0f}",
                f"{max(seconds):.0f}",
                f"{statistics.mean(replayed.screens for replayed in replays):.1f}",
                f"{statistics.median(picks):.2f}",
                f"{min(picks):.2f}",
            )
        )
    print(as_table(HEADS, rows))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(dict(argument.split("=", 1) for argument in sys.argv[1:])))
