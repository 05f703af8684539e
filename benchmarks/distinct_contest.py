"""The measuring behind distinct_tokens.py, for one case. Whatever uses torch here runs in a fork."""

import importlib
import json
import math
import random
from pathlib import Path
from typing import Any

import workloads
from distinct_cases import Case
from distinct_peers import Peers, kinds_for, peak_of, steps_of
from distinct_rows import TOKENS, Row, length_of
from distinct_scripts import Script, Setting, Step, Stopwatch
from harness import Report, in_child, say
from op_counts import OpCounter
from whole_steps import open_context

from autofit import search, tune_trainer  # noqa: F401  Imported once for every fork, and outside any cap.
from autofit.devices.opening import open_device
from autofit.errors import NoWinner
from autofit.values import format_bytes

_HEADROOM = 0.05
_FINALISTS, _HOPELESS = 2, 0.7
"""Of each kind, so many go on from the heats, unless their speed is under this share of the kind's best."""
_PINS = {
    "nothing checkpointed": {"checkpointing": "none"},
    "all checkpointed": {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "recompute": "layer"},
}


def _named(case: Case) -> workloads.Case:
    return workloads.Case(
        model=case.model, method=case.method, tightness=case.tightness, seq=case.seq, batch=case.batch
    )


def _tune(script: Script, rows: list[Row], settings: dict[str, Any]) -> Report:
    try:
        if script.case.starts_from_a_name:
            named = _named(script.case)
            given = named.settings(script.device, Path(settings["out"]).parent) | named.pinned(script.device)
            result = search(**given | settings, data=rows)
        else:
            result = script.tune(rows, **settings)
    except NoWinner as error:
        return {"text": str(error)}
    return {
        "knobs": result.best.knobs,
        "text": str(result).split("import autofit")[0],
        "environment": result.environment.model_dump(mode="json"),
    }


def _peak_under_the_cap(script: Script, winner: Setting, rows: list[Row], budget_bytes: int) -> float:
    """Train real steps, the longest rows, and those again with no beginning in common. An OOM gives infinity."""
    batch = script.case.batch
    longest = sorted(rows, key=length_of)[-batch:]
    first = "prompt" if script.case.loss == "dpo" else "input_ids"
    unshared = [row | {first: [TOKENS[number], *row[first][1:]]} for number, row in enumerate(longest)]
    cap_bytes = int(budget_bytes / (1 - _HEADROOM))
    steps = [*steps_of(winner, rows, batch, 2), [longest], [unshared]]
    return peak_of(script, winner, steps, cap_bytes)


def _counts(script: Script, setting: Setting, step: Step) -> Report:
    counter = OpCounter(script.device)
    script.take(setting, step, counter)
    counts = counter.counts
    return {
        "over_the_floor": counts["matrix_work"] / script.floor(step),
        "kernel_calls": counts["kernel_calls"],
        "attention_calls_a_layer": counts["attention_calls"] / script.layers,
        "reads": counts["reads"],
    }


def _speed(script: Script, setting: Setting, step: Step) -> tuple[int, float]:
    """Return the step's real tokens, and its seconds."""
    stopwatch = Stopwatch(script.device)
    script.take(setting, step, stopwatch)
    return script.tokens(step).real, stopwatch.seconds


def _finalists(script: Script, field: list[Setting], rows: list[Row]) -> list[Setting]:
    if len(field) <= 1:
        return field
    heats = {}
    for setting in field:
        tokens, seconds = _speed(script, setting, steps_of(setting, rows, script.case.batch, 1)[0])
        heats[setting] = tokens / seconds
    fastest = sorted(field, key=heats.__getitem__, reverse=True)[:_FINALISTS]
    return [setting for setting in fastest if heats[setting] >= _HOPELESS * heats[fastest[0]]]


def _race(script: Script, rows: list[Row], peers: list[Setting], winner: Setting) -> dict[str, Report]:
    """Return the speed and the counts of autofit's winner, and of the fastest peer of each kind."""
    case = script.case
    open_device(script.device, is_for_timing=True)
    # Each model takes a step first, which makes its optimizer's state. A compiled winner compiles in it.
    for setting in {bool(peer.checkpointed): peer for peer in peers}.values():
        _speed(script, setting, steps_of(setting, rows, case.batch, 1)[0][:1])
    for step in steps_of(winner, rows[-2 * case.batch :], case.batch, 2):
        _speed(script, winner, step)

    entrants = [winner]
    for kind in kinds_for(case):
        entrants += _finalists(script, [peer for peer in peers if peer.kind == kind], rows)
    steps = {setting: steps_of(setting, rows, case.batch, case.steps) for setting in entrants}
    tokens, seconds = dict.fromkeys(entrants, 0), dict.fromkeys(entrants, 0.0)
    for number in range(case.steps):
        for setting in random.Random(number).sample(entrants, len(entrants)):
            step_tokens, step_seconds = _speed(script, setting, steps[setting][number])
            tokens[setting] += step_tokens
            seconds[setting] += step_seconds

    speeds = {setting: tokens[setting] / seconds[setting] for setting in entrants}
    best_of_kind = {setting.kind: setting for setting in sorted(entrants, key=speeds.__getitem__)}
    return {
        kind: {"tokens_per_second": speeds[setting], "setting": _in_words(setting)}
        | _counts(script, setting, steps[setting][0])
        for kind, setting in best_of_kind.items()
    }


def _in_words(setting: Setting) -> str:
    return f"micro-batch {setting.micro_batch}, {setting.checkpointed} checkpointed"


def _knobs_in_words(knobs: dict[str, object]) -> str:
    shown = ("batching", "share_prefixes", "micro_batch", "checkpoint_layers", "gradient_caching", "loss", "compile")
    shown += ("precompute_ref_log_probs",)
    return " ".join(f"{name}={str(knobs[name]).lower()}" for name in shown if knobs.get(name))


def _timed_case(name: str, script: Script, rows: list[Row], settings: dict[str, Any], folder: Path) -> Report:
    say(f"{name}: measuring the peers' peaks")
    peers = Peers(script, rows)
    fitting = peers.that_fit()
    say(f"{name}: tuning, against {len(fitting)} settings that fit {format_bytes(peers.budget_bytes)}")
    run = str(folder / "run")
    limits = {"memory": peers.budget_bytes, "headroom": "0%", "out": run}
    tuned = in_child(script.device, _tune, script, rows, limits | settings)
    say(f"{name}: {tuned['text']}")
    report = tuned | {"budget_bytes": peers.budget_bytes}
    if "knobs" not in tuned:
        return report | {"error": "autofit found no winner."}
    winner = Setting("autofit", script.case.batch, run=run)
    peak = _peak_under_the_cap(script, winner, rows, peers.budget_bytes)
    report["trained"] = math.isfinite(peak)
    if report["trained"]:
        report["trained_peak_bytes"] = peak
    say(f"{name}: timing")
    report["entrants"] = in_child(script.device, _race, script, rows, fitting, winner)
    report["entrants"]["autofit"]["setting"] = _knobs_in_words(tuned["knobs"])
    return report


def _counts_of_a_second_step(script: Script, setting: Setting, step: Step) -> Report:
    _speed(script, setting, step)  # The first makes the optimizer's state.
    return _counts(script, setting, step)


def _counted_case(name: str, script: Script, rows: list[Row], settings: dict[str, Any], folder: Path) -> Report:
    batch, entrants = script.case.batch, {}
    for (depth, pins), layers in zip(_PINS.items(), (0, script.layers), strict=True):
        say(f"{name}: tuning with {depth}")
        run = str(folder / depth.replace(" ", "-"))
        tuned = in_child(script.device, _tune, script, rows, pins | {"compile": False, "out": run} | settings)
        say(f"{name}: {tuned['text']}")
        if "knobs" not in tuned:
            return tuned | {"error": "autofit found no winner."}
        plain, winner = Setting("script", batch, layers), Setting("autofit", batch, run=run)
        for setting, words in ((plain, _in_words(plain)), (winner, _knobs_in_words(tuned["knobs"]))):
            counts = in_child(script.device, _counts_of_a_second_step, script, setting, [rows[:batch]])
            entrants[f"{setting.kind}, {depth}"] = counts | {"setting": words}
    return {"entrants": entrants, "environment": tuned["environment"]}


def measure(device: str, short: bool, folder: Path, job_file: str) -> Report:
    job = json.loads(Path(job_file).read_text())
    case, rows, settings = Case(**job["case"]), job["rows"], job["tune"]
    if not settings.keys() & {"time", "trials"}:
        if short:
            settings["trials"] = 2
        elif case.group == "counts":  # Little is left to choose, and a limit on time would make counts vary.
            settings["trials"] = 3
        elif device == "cpu":
            settings["trials"] = case.trials
    if case.loss == "dpo":  # Once, for every fork.
        importlib.import_module("trl.trainer.dpo_trainer")
    context = open_context(_named(case), device, folder)
    script = Script(case, dict(context.workload.config), device, folder, context)

    tokens = [script.tokens(step) for step in steps_of(Setting("whole", case.batch), rows, case.batch, case.steps)]
    distinct_share = sum(each.distinct for each in tokens) / sum(each.real for each in tokens)
    measure_case = _counted_case if case.group == "counts" else _timed_case
    return measure_case(job["name"], script, rows, settings, folder) | {"distinct_share": distinct_share}
