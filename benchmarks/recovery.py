"""Does a tuned run survive what its search never saw, and learn what it would have with no OOM?

    python benchmarks/recovery.py [runs=200] [seed=0] [only=WORKLOAD,NUMBER,...] [device=cpu|cuda] [short=true]
        [jobs=N] [out=FILE.json]

`only` keeps the runs of these workloads of recovery_cases.py, and those with these numbers. A CPU's cores share the
runs, unless `jobs` says how many go at once. It exits 1 unless every run finishes as its untuned script does with no
cap: the same weights, logs and evaluation outputs, within rounding. It also does so if no run met an OOM.

Workloads. Each is a script that `tune_trainer` tunes once, with memory to spare and the kind of winner pinned. Two
ranks take the winner of a `search`. A run is a new process, with seeded weights and rows, and `result.apply(trainer)`.
No model has dropout, since smaller groups draw it otherwise.

Surprises. A run has four steps of eight rows, and meets one surprise at the second or the third.
- memory taken: a cap holds for one or two steps. one rank squeezed: the same, on one of two gloo ranks. CPU only.
- longer rows: one step's rows are three times as long as any that tuning saw.
- layers thaw: a callback lets only the top layer train until then.
- large evaluation: 40 rows, in batches of 32, where tuning saw no evaluation.

Caps. They are RLIMIT_DATA on a CPU, and torch's memory fraction on a card. Each run is first measured with no cap,
on its own rows, as the winner and at its safest setting. Its cap is drawn evenly from 5% to 95% of the way between
those peaks. Where the surprise raises the winner's peak by a quarter or more, the range begins no lower than its usual
peak. No run is left out or repeated for its outcome. An OOM's phase is read from its traceback.
On a CPU, the runs have glibc map every tensor of 32 KiB or more, so that a freed heap does not blur their caps.
What the winner still adds to the heap is not given back, so it counts toward the safest setting's peak.

Costs. They are measured when the first workload's `memory taken` is among the runs, and do not decide the exit status.
- Speed: ten steps from the 20th after memory returns, over ten before it was taken. The median of five runs.
  Each step is timed against a pass of another model that follows it, since a shared machine's speed drifts.
- Overhead: the time in recovery's own code, over that of a step in which nothing fails.
- Memory: what the process holds after 100 recoveries, over that after one. In use is what malloc, or torch on a card,
  has handed out. Reserved is VmData, or torch's cache, and grows with fragmentation too.
"""

import dataclasses
import json
import os
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import harness
from harness import Report
from recovery_cases import WORKLOADS, Run, draw_runs, workloads_on

from autofit import values
from autofit.errors import BadInput

RUNS = 200
SPEED_TARGET, OVERHEAD_TARGET = 0.9, 0.01
_PHASES = ("forward", "loss", "backward", "evaluation", "elsewhere")
_KEYS = {"runs", "seed", "only", "device", "short", "jobs", "out"}


def chosen_runs(
    device: str, short: bool, count: int | None = None, seed: int = 0, only: str | None = None
) -> list[Run]:
    """The short form has each surprise once for the first workload, and on a card for the second too."""
    names = workloads_on(device)
    if short:
        names = names[: 1 if device == "cpu" else 2]
        count = count or sum(len(WORKLOADS[name].surprises) for name in names)
    runs = draw_runs(count or RUNS, seed, names)
    if only is None:
        return runs
    wanted = set(only.split(","))
    if unknown := wanted - {word for each in runs for word in (each.workload, str(each.number))}:
        raise BadInput(
            f"No run is {','.join(sorted(unknown))}. Name a number below {len(runs)}, or any of {','.join(names)}."
        )
    return [each for each in runs if wanted & {each.workload, str(each.number)}]


def run(device: str, short: bool, runs: list[Run], jobs: int = 1) -> Report:
    with tempfile.TemporaryDirectory(prefix="autofit-benchmark-") as folder:
        job_file = Path(folder, "job.json")
        job_file.write_text(json.dumps({"runs": list(map(dataclasses.asdict, runs)), "jobs": jobs}))
        return harness.measure_apart("recovery_measuring", device, short, str(job_file))


def failures(report: Report) -> list[str]:
    lines = [
        f"Run {each['number']} ({each['workload']}, {each['surprise']}): {'; '.join(each['problems'])}"
        for each in report["outcomes"]
        if each["problems"]
    ]
    if not any(each["ooms"] for each in report["outcomes"]):
        lines.append("No run met an OOM, so nothing is proved.")
    return lines


def _worst(outcomes: list[Report], kind: str) -> str:
    differences = [each[kind] for each in outcomes if kind in each]
    return f"{max(differences):.0e}" if differences else "-"


def _table(outcomes: list[Report], by: str) -> str:
    groups = {name: [each for each in outcomes if each[by] == name] for name in (each[by] for each in outcomes)}
    rows = []
    for name, group in (groups | {"all": outcomes}).items():
        phases = Counter(phase for each in group for phase in each["ooms"])
        met = sum(bool(each["ooms"]) for each in group)
        same = sum(not each["problems"] for each in group)
        rows.append((name, len(group), met, *(phases[phase] for phase in _PHASES), same, _worst(group, "weights")))
    return harness.table((by, "runs", "met an OOM", *_PHASES, "ended the same", "weights differ by"), rows)


def _cost_lines(costs: Report) -> list[str]:
    speeds = [each["returned"] for each in costs["speeds"]]
    speed = statistics.median(speeds)
    by_the_clock = statistics.median(each["by_the_clock"] for each in costs["speeds"])
    slowed = max(each["slowed_steps_after_return"] for each in costs["speeds"])
    what = "Speed 20 steps after memory returned, over that before"
    lines = [
        harness.target_line(what, speed, ".2f", f"at least {SPEED_TARGET}", speed >= SPEED_TARGET),
        f"  It ranged from {min(speeds):.2f} to {max(speeds):.2f}, and was {by_the_clock:.2f} by the clock alone. "
        f"At most {slowed} steps ran at a safer setting after the return.",
    ]
    for name, each in costs["overheads"].items():
        what = f"Overhead for {name}, {1000 * each['seconds']:.2f} ms of {1000 * each['step_seconds']:.0f}"
        is_met = each["share"] < OVERHEAD_TARGET
        lines.append(harness.target_line(what, each["share"], ".2%", f"under {OVERHEAD_TARGET:.0%}", is_met))
    memory = costs["memory"]
    for key, words in (("in_use_bytes", "in use"), ("reserved_bytes", "reserved")):
        first, last = memory["first"][key], memory["last"][key]
        lines.append(
            f"- Memory {words} after {memory['recoveries']} recoveries, over that after one: {last / first:.4f} "
            f"({(last - first) / values.MIB:+.2f} MiB)."
        )
    return lines


def markdown(report: Report) -> str:
    outcomes = report["outcomes"]
    lines = [
        f"- {sum(each['finished'] for each in outcomes)} of {len(outcomes)} runs finished. At worst, logs differ by "
        f"{_worst(outcomes, 'logs')}, and evaluation outputs by {_worst(outcomes, 'predictions')}."
    ]
    if "costs" in report:
        lines += _cost_lines(report["costs"])
    tables = [_table(outcomes, by) for by in ("workload", "surprise")]
    return "\n\n".join([*tables, "\n".join(lines), *failures(report), harness.machine_line(report)])


def main(arguments: list[str]) -> int:
    given = {key: value for key, _, value in (word.partition("=") for word in arguments)}
    if given.keys() - _KEYS:
        raise BadInput("usage:\n" + __doc__.split("\n\n")[1])
    device = values.one_of("cpu", "cuda")("device", given.get("device", "cpu"))
    short = values.boolean("short", given.get("short", "no"))
    count = values.whole_number(1, 10**6, RUNS)("runs", given["runs"]) if "runs" in given else None
    seed = values.whole_number(0, 2**31, 0)("seed", given.get("seed", 0))
    cores = len(os.sched_getaffinity(0)) if device == "cpu" else 1
    jobs = values.whole_number(1, cores, 1)("jobs", given.get("jobs", cores))

    report = run(device, short, chosen_runs(device, short, count, seed, given.get("only")), jobs)
    print(markdown(report))
    if "out" in given:
        Path(given["out"]).write_text(json.dumps(report, indent=1) + "\n")
    return int(bool(failures(report)))


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (BadInput, OSError) as error:
        sys.exit(str(error))
