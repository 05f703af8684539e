"""Computing each distinct token once: autofit's speed over its peers', and everyone's work over the floor.

    python benchmarks/distinct_tokens.py [data=FOLDER] [lengths=FILE.csv] [only=NAME,NAME] [device=cpu|cuda]
        [short=true] [budget=tight|medium|loose|roomy] [tune=KEY:VALUE,KEY:VALUE] [jobs=N] [out=FILE.json]

`only` names cases or groups of distinct_cases.py. `budget` replaces each case's own, and `tune` adds keywords to
`tune_trainer`. Each of a CPU's cores takes its own cases, unless `jobs` says how many run at once. A case is printed,
and added to `out`, as it ends. It exits 1 unless every case has a winner that trains under its cap.

Rows. `data` holds three demo files of hiyouga/LLaMA-Factory; distinct_rows.py names them, and says how a CPU scales
them down. `lengths` has the columns set, prompt_tokens and answer_tokens. Without them, rows are seeded stand-ins.
- shared: real chats after one system prompt of tool definitions, and eight real questions on each of two documents in
  every step. A prompt or a document has 1,536 tokens, and a row at most 2,048.
- real: the chats with their own tool definitions, as they are. dpo: the real pairs, with adapters.
- mixed, own-loss: random tokens with the lengths of a set. Only answers have labels.
- equal: random tokens, in the workloads of peers.py on which autofit gains least.
- counts: not timed, and with no budget. autofit tunes once with nothing checkpointed, and once with every layer.

Budget. As in peers.py, from the peaks of the longest row alone, with every layer checkpointed and with none. Under a
user's own loss, which cannot be split, those are the peaks of the longest rows as one batch. For DPO on a CPU, the
least caps that train stand in for the peaks, since TRL reserves much memory that it never touches.

Peers. Each kind runs at every power of two as its micro-batch, with checkpointing off and on, and is credited with the
fastest that fits its worst batch. All share the model, the method, the precision, the optimizer and sdpa.
- tuners: random micro-batches. No tuner of peers.py can pick anything faster than the best of these.
- group_by_length: transformers' sampler over the whole set. It changes which rows form a step.
- batch_rebalance: transformers' sampler, on each step's rows. Its worst batch is the largest of one epoch.
- padding_free: DataCollatorWithFlattening, which makes the batches of TRL's padding_free.
- TRL: DPOTrainer, with and without precomputing. TRL 1.20 ignores its padding_free, so that is no peer.
- script: the user's own loss on its whole batch, with the fewest checkpointed layers that fit, be that any number.

autofit. `tune_trainer` gets the script with its whole batch at once, the budget and no headroom. For mixed and equal
rows, `search` gets the model's name and the rows instead, as in peers.py. The winner is given to each new trainer by
`result.apply`. In a new process, within the budget and the default headroom of 5%, it must then train real steps, the
longest rows, and those rows with no beginning in common, with no OOM to recover from. A CPU's cap is on data, and the
peak that is printed also counts the library code that this run has loaded.

Speed. Every setting that fits takes one step. The two fastest of each kind and autofit's winner then take the same
steps in turn, in one process with no cap. A ratio is of real tokens a second over all those steps. Collating and
grouping are timed. So is precomputing the reference for a step's pairs, as in a run of one epoch. Compiling is not.

Counts. They are of the first timed step, taken again: see op_counts.py, and work_floor.py for the floor. Under a user's
own loss, the floor has every token read. DPO's has one forward pass of the reference.
"""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import harness
from distinct_cases import Case, cases_for
from distinct_rows import rows_for
from harness import Report
from workloads import ROOM

from autofit import values
from autofit.errors import BadInput

WORST_TARGET, FLOOR_TARGET = 0.97, 1.1
_KEYS = {"data", "lengths", "only", "device", "short", "budget", "tune", "jobs", "out"}


def chosen_cases(device: str, short: bool, only: str | None = None) -> dict[str, Case]:
    cases = cases_for(device, short)
    if only is None:
        return {name: case for name, case in cases.items() if not case.is_optional}
    names = set(only.split(","))
    known = dict.fromkeys([*cases, *(case.group for case in cases.values())])
    if unknown := names - known.keys():
        raise BadInput(f"There is no case or group {','.join(sorted(unknown))}. Name any of {','.join(known)}.")
    usual = chosen_cases(device, short=False)
    return {name: case for name, case in cases.items() if name in names or (case.group in names and name in usual)}


def run(
    device: str,
    short: bool,
    cases: dict[str, Case],
    *,
    data: Path | None = None,
    lengths: Path | None = None,
    tune: dict[str, str] | None = None,
    jobs: int = 1,
    after_each: Callable[[str, Report], None] = lambda name, report: None,
) -> Report:
    started = time.monotonic()
    report: Report = {"device": device, "short": short, "real_text": bool(data), "real_lengths": bool(lengths)}
    report["cases"] = {}

    def measure(job_file: Path) -> Report:
        try:
            return harness.measure_apart("distinct_contest", device, short, str(job_file))
        except subprocess.CalledProcessError as error:
            return {"error": f"Its process exited with status {error.returncode}."}

    with tempfile.TemporaryDirectory(prefix="autofit-benchmark-") as folder, ThreadPoolExecutor(jobs) as pool:
        names = {}
        for name, case in cases.items():
            # The rows are made here, since a case's own process is kept off the network.
            job = {"name": name, "case": dataclasses.asdict(case), "rows": rows_for(case, data, lengths)}
            job_file = Path(folder, f"{name}.json")
            job_file.write_text(json.dumps(job | {"tune": tune or {}}))
            names[pool.submit(measure, job_file)] = name
        for future in as_completed(names):
            name, found = names[future], future.result()
            if "environment" in found:
                report["environment"] = found.pop("environment")
            report["cases"][name] = dataclasses.asdict(cases[name]) | found
            report["seconds"] = time.monotonic() - started
            after_each(name, report)
    report["cases"] = {name: report["cases"][name] for name in cases}
    return report


def failures(report: Report) -> list[str]:
    lines = []
    for name, case in report["cases"].items():
        if "error" in case:
            lines.append(f"{name}: {case['error']}")
        elif case.get("trained") is False:
            lines.append(f"{name}: the winner did not train under its cap.")
    return lines


def ratios(case: Report) -> dict[str, float]:
    """Return autofit's speed over each kind of peer's. A case that was not timed has none."""
    entrants = case.get("entrants", {})
    if "autofit" not in entrants:
        return {}
    ours = entrants["autofit"]["tokens_per_second"]
    return {kind: ours / each["tokens_per_second"] for kind, each in entrants.items() if kind != "autofit"}


def case_markdown(name: str, case: Report) -> str:
    if "error" in case:
        return f"{name}: {case['error']}"
    title = f"{name}: {case['model']}, {case['method']}, {case['batch']} rows of up to {case['seq']} tokens"
    title += f", {case['distinct_share']:.0%} of them distinct."
    if "budget_bytes" in case:
        title += f" Budget {values.format_bytes(case['budget_bytes'])}, {case['tightness']}."
        if case["trained"]:
            title += f" The winner trained under it, with a peak of {values.format_bytes(case['trained_peak_bytes'])}."
        else:
            title += " THE WINNER DID NOT TRAIN UNDER IT."
    over, rows = ratios(case), []
    for kind, each in sorted(case["entrants"].items()):
        speed = f"{each['tokens_per_second']:,.0f}" if "tokens_per_second" in each else "-"
        ratio = f"{over[kind]:.2f}" if kind in over else "-"
        counts = (f"{each['kernel_calls']:,}", f"{each['attention_calls_a_layer']:.3g}", each["reads"])
        rows.append((kind, each["setting"], speed, ratio, f"{each['over_the_floor']:.2f}", *counts))
    heads = ("who", "setting", "tokens/s", "autofit over it", "work over the floor")
    heads += ("kernel calls", "attention calls a layer", "reads")
    return f"{title} ({case['seconds']:.0f} s)\n\n{harness.table(heads, rows)}"


def _target_lines(cases: list[Report]) -> list[str]:
    timed = [case for case in cases if ratios(case)]

    def over_the_best(group: str) -> list[float]:
        return [min(ratios(case).values()) for case in timed if case["group"] == group]

    over_tuners = [ratios(case)["tuners"] for case in timed if case["group"] == "mixed"]
    over_any = [min(ratios(case).values()) for case in timed]
    mean = statistics.geometric_mean
    lines = []
    for what, figures, summarize, target in (
        ("A shared system prompt or document, over the best peer, at worst", over_the_best("shared"), min, 3),
        ("DPO, over TRL at its best, at worst", over_the_best("dpo"), min, 1.4),
        ("Mixed lengths, over the tuners, as a geometric mean", over_tuners, mean, 2),
        ("A user's own loss, over its best checkpointing, as a geometric mean", over_the_best("own-loss"), mean, 1.6),
        ("Any rows, over any peer, at worst", over_any, min, WORST_TARGET),
    ):
        if figures:
            figure = summarize(figures)
            lines.append(harness.target_line(what, figure, ".2f", f"at least {target}", figure >= target))

    counted = [case["entrants"] for case in cases if case["group"] == "counts" and "entrants" in case]
    if counted:
        work = max(each["autofit, nothing checkpointed"]["over_the_floor"] for each in counted)
        what = "Work over the floor with nothing checkpointed, at worst"
        lines.append(harness.target_line(what, work, ".2f", f"at most {FLOOR_TARGET}", work <= FLOOR_TARGET))
    return lines


def summary(report: Report) -> str:
    rows = []
    for name, case in report["cases"].items():
        if over := ratios(case):
            best = min(over, key=over.__getitem__)
            work = [f"{case['entrants'][who]['over_the_floor']:.2f}" for who in ("autofit", best)]
            tuners = f"{over['tuners']:.2f}" if "tuners" in over else "-"
            rows.append((name, f"{case['distinct_share']:.0%}", tuners, f"{over[best]:.2f}", best, *work))
    heads = (
        "case",
        "distinct",
        "over the tuners",
        "over the best peer",
        "which is",
        "work over the floor",
        "the peer's",
    )
    parts = [harness.table(heads, rows)] if rows else []
    parts.append("\n".join([*_target_lines(list(report["cases"].values())), *failures(report)]))
    if not (report["real_text"] and report["real_lengths"]):
        parts.append("Without data= and lengths=, the rows that they would give are stand-ins.")
    if "environment" in report:
        parts.append(harness.machine_line(report))
    return "\n\n".join(parts)


def main(arguments: list[str]) -> int:
    given = {key: value for key, _, value in (word.partition("=") for word in arguments)}
    if given.keys() - _KEYS:
        raise BadInput("usage:\n" + __doc__.split("\n\n")[1])
    device = values.one_of("cpu", "cuda")("device", given.get("device", "cpu"))
    short = values.boolean("short", given.get("short", "no"))
    cases = chosen_cases(device, short, given.get("only"))
    if "budget" in given:
        tightness = values.one_of(*ROOM)("budget", given["budget"])
        cases = {name: dataclasses.replace(case, tightness=tightness) for name, case in cases.items()}
    tune = {key: value for key, _, value in (item.partition(":") for item in given.get("tune", "").split(",")) if key}
    cores = len(os.sched_getaffinity(0)) if device == "cpu" else 1
    jobs = values.whole_number(1, cores, 1)("jobs", given.get("jobs", cores))
    files = {key: Path(given[key]) for key in ("data", "lengths") if key in given}

    def after_each(name: str, report: Report) -> None:
        print(case_markdown(name, report["cases"][name]), end="\n\n", flush=True)
        if "out" in given:
            Path(given["out"]).write_text(json.dumps(report, indent=1) + "\n")

    report = run(device, short, cases, **files, tune=tune, jobs=jobs, after_each=after_each)
    print(summary(report))
    return int(bool(failures(report)))


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (BadInput, OSError) as error:
        sys.exit(str(error))
