"""How well a screen stands for whole steps, and how much of a search is spent training.

    python benchmarks/screens.py [device=cpu|cuda] [short=true] [out=FILE.json]

Screens. Each candidate gets a process, set up as a search's worker is, so both sides have the same allocator
setting. There it alternates between a screen and three whole steps of the real Trainer, the first of them untimed,
with a newly loaded model each time. A ratio is the screens' median over the whole steps' median. A screen forces
LISA's worst draw, while the whole steps draw as a real run does.

The search. One search runs under a medium budget (see workloads.py), and its wall time is split:
- imports: the wait for the workers' server to import torch and transformers;
- loads: each trial's `load_seconds`;
- training: each trial's `training_seconds`, which are its finished optimizer steps, timed or not;
- outside: all the rest. That is probing the model, forking and warming up workers, building Trainers, steps cut short
  by running out of memory, resets, the confirmation's evaluation and save, choosing candidates and saving the run.
The share is outside / (training + outside). Most of the outside is a fixed cost, so it falls as steps get longer.
"""

from typing import Any

from harness import Report, command_line, machine_line, measure_apart, table, target_line

from autofit.values import MIB

TARGETS = {
    "time_error": ("Largest error of a screen's step time", 0.05),
    "peak_error": ("Largest error of a screen's peak", 0.02),
    "outside_share": ("Share of the search outside training steps, beyond imports and loads", 0.15),
}


def run(device: str, short: bool) -> Report:
    report = measure_apart("screen_checks", device, short)
    return report | {"targets_met": {key: report[key] <= most for key, (_, most) in TARGETS.items()}}


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["name"],
        f"{row['knobs']['micro_batch']} x {row['knobs']['accumulation']}",
        *(f"{row[key]:.3f}" for key in ("screen_seconds", "whole_seconds", "time_ratio")),
        *(f"{row[key] / MIB:.1f}" for key in ("screen_peak_bytes", "whole_peak_bytes")),
        f"{row['peak_ratio']:.3f}",
    ]


def markdown(report: Report) -> str:
    heads = ("candidate", "batch", "screen, s", "whole step, s", "ratio", "screen, MiB", "whole steps, MiB", "ratio")
    search = report["search"]
    parts = {
        "imports": search["import_seconds"],
        "model loads": search["load_seconds"],
        "training steps": search["training_seconds"],
        **{f"outside: {part}": seconds for part, seconds in search["outside_seconds"].items()},
        "the whole search": search["wall_seconds"],
    }
    targets = (
        target_line(what, report[key], ".1%", f"at most {most:.0%}", report["targets_met"][key])
        for key, (what, most) in TARGETS.items()
    )
    return "\n\n".join(
        [
            f"Screens of {report['workload']}, medians of {report['rounds']} rounds:",
            table(heads, map(_cells, report["candidates"])),
            f"A search of {search['workload']}, in {search['trials']} trials:",
            table(("part", "seconds"), ((part, f"{seconds:.1f}") for part, seconds in parts.items())),
            "\n".join(targets),
            machine_line(report),
        ]
    )


if __name__ == "__main__":
    command_line(run, markdown)
