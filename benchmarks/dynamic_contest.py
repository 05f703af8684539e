"""The measuring behind dynamic_batching.py, for one model and one set of lengths."""

import csv
import dataclasses
import itertools
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from dynamic_batching import GROUPING_TARGETS, KINDS
from harness import RanOut, Report, in_child, say
from transformers import DataCollatorWithFlattening, PrinterCallback, set_seed
from transformers.trainer_pt_utils import BatchRebalanceSampler, get_length_grouped_indices
from whole_steps import QUIET, StepClock, capped, open_context, search_settings, warmed_device
from workloads import Case, budget_between

import autofit
from autofit.devices.opening import open_device
from autofit.errors import NothingFits
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.techniques.lisa import unwrap_optimizer
from autofit.trainers.builder import TrialModel
from autofit.trainers.random_rows import PadToLongest
from autofit.trainers.supervised import SupervisedBuilder
from autofit.worker.trial.loaded import Loaded

_CUT, _STEPS, _HEADROOM = 2048, 6, 0.05
_case = partial(Case, method="lora", tightness="tight")
CASES = {
    "cpu": {
        "compute": _case(model="wide-llama", seq=384, batch=16),
        "dispatch": _case(model="narrow-llama", seq=384, batch=16),
        "smollm2-135m": _case(model="smollm2-135m", seq=256, batch=8),
        "short": _case(model="narrow-llama", seq=320, batch=4),
    },
    "cuda": {
        "compute": _case(model="mistral-7b", seq=_CUT, batch=32),
        "dispatch": _case(model="qwen2.5-0.5b", seq=_CUT, batch=32),
        "smollm2-135m": _case(model="smollm2-135m", seq=_CUT, batch=32),
        "short": _case(model="llama-3.2-1b", seq=_CUT, batch=16),
    },
}
Row = dict[str, list[int]]
Step = list[list[Row]]


class Setting(NamedTuple):
    kind: str
    candidate: Candidate
    dynamic_batching: DynamicBatching | None = None


def rows_of(name: str, file: str, longest: int) -> list[Row]:
    draw = random.Random(0)
    if file:
        with Path(file).open(newline="") as text:
            own = [line for line in csv.DictReader(text) if line["set"] == name]
        pairs = [(int(line["prompt_tokens"]), int(line["answer_tokens"])) for line in own]
    else:
        pairs = [(int(draw.lognormvariate(4.5, 1)), int(draw.lognormvariate(5.6, 0.9))) for _ in range(300)]
    scale, rows = min(longest / min(max(map(sum, pairs)), _CUT), 1), []
    for prompt, answer in pairs:
        length = max(round(scale * min(prompt + answer, _CUT)), 3)
        ids, hidden = draw.choices(range(5, 1000), k=length), min(max(round(scale * prompt), 1), length - 1)
        rows.append({"input_ids": ids, "labels": [-100] * hidden + ids[hidden:]})
    return draw.sample(rows, len(rows))


def _length(row: Row) -> int:
    return len(row["input_ids"])


def _cut(rows: list[Any], size: int) -> list[list[Any]]:
    return [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]


def steps_of(setting: Setting, rows: list[Row], count: int) -> list[Step]:
    size, accumulation = setting.candidate.micro_batch, setting.candidate.accumulation
    batch = size * accumulation
    if setting.kind == "group_by_length":  # Its batches differ most, so these are spread evenly over all of them.
        order = get_length_grouped_indices(list(map(_length, rows)), batch, generator=torch.Generator().manual_seed(0))
        batches = sorted(_cut([rows[index] for index in order], size), key=lambda each: sum(map(_length, each)))
        taken = [batches[int((n + 0.5) * len(batches) / (count * accumulation))] for n in range(count * accumulation)]
        return [taken[first::count] for first in range(count)]
    steps = _cut(rows, batch)[:count]
    if setting.kind != "batch_rebalance":
        return [_cut(step, size) for step in steps]
    sampler = partial(BatchRebalanceSampler, effective_batch_size=batch, dp_size=1, grad_accum=accumulation)
    return [[[step[i] for i in each] for each in sampler(lengths=list(map(_length, step)))] for step in steps]


def worst_step(setting: Setting, rows: list[Row]) -> Step:
    if setting.kind == "batch_rebalance":
        batches = itertools.chain(*steps_of(setting, rows, len(rows)))
        worst = max(batches, key=lambda each: len(each) * max(map(_length, each)))
    else:
        *worst, last = sorted(rows, key=_length, reverse=True)[: setting.candidate.micro_batch]
        worst.append({name: values[: -1 if worst else None] for name, values in last.items()})  # With padding.
    return [[min(rows, key=_length)]] * (setting.candidate.accumulation > 1) + [worst]


class Training:
    """One model for every setting, put back as it was loaded before each turn."""

    def __init__(self, context: SearchContext, setting: Setting, device: Any) -> None:
        where = {"workload": context.workload, "device": context.device.kind, "layers": len(context.model.layers)}
        self._builder = lambda each: SupervisedBuilder(
            candidate=each.candidate, dynamic_batching=each.dynamic_batching, **where
        )
        set_seed(0)
        builder = self._builder(setting)
        self._loaded = Loaded(None, TrialModel(builder, builder.load("random")), device)
        self._optimizer = None

    def seconds(self, setting: Setting, steps: list[Step]) -> float:
        builder, model, clock = self._builder(setting), self._loaded.model, StepClock()
        collate = DataCollatorWithFlattening() if setting.kind == "padding_free" else PadToLongest(0)
        self._loaded.restore()
        builder.set_up(model)
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"max_steps": len(steps), "gradient_accumulation_steps": len(steps[0])}
            args = builder.arguments(output_dir=folder, **sizes, **QUIET)
            trainer = builder.trainer(
                model, args, [*builder.callbacks(), clock], False, optimizers=(self._optimizer, None)
            )
            batches = [collate(batch) for step in steps for batch in step]
            trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(batches, batch_size=None)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        self._optimizer, self.trainer = unwrap_optimizer(trainer.optimizer), trainer
        return sum(clock.seconds)


def peak_of(context: SearchContext, setting: Setting, *turns: list[Step]) -> int:
    device = warmed_device(context)
    with capped(device, context.budget_bytes):
        training = Training(context, setting, device)
        for steps in turns:
            training.seconds(setting, steps)
    return (peak := device.peak()).allocated + peak.context


def _peak(context: SearchContext, setting: Setting, *turns: list[Step]) -> float:
    try:
        return in_child(context.device.kind, peak_of, context, setting, *turns)
    except RanOut:
        return float("inf")


def _peaks(case: Case, context: SearchContext, rows: list[Row], tightnesses: list[str]) -> tuple[dict, dict]:
    """The budgets, and the peak of each peer's setting that fits the larger."""
    known: dict[object, float] = {}

    def peak(kind: str, size: int, on: bool) -> tuple[Setting, float]:
        setting = Setting(kind, case.candidate(context.device.kind, size, on))
        step = worst_step(setting, rows)
        key = on, kind == "padding_free" and size > 1, len(step), tuple(map(_length, step[-1]))
        if key not in known:  # Optimizer state appears in the first step.
            known[key] = _peak(context, setting, [[[min(rows, key=_length)]] * len(step), step])
        return setting, known[key]

    checkpointed, plain = (int(peak("tuners", 1, on)[1]) for on in (True, False))
    budgets = {each: budget_between(checkpointed, plain, each) for each in tightnesses}
    context, peaks = dataclasses.replace(context, budget_bytes=int(1.1 * max(budgets.values()))), {}
    for kind, on in itertools.product(KINDS, (False, True)):
        # At one row a batch, every kind is the first.
        sizes = (peak(kind, 2**power, on) for power in range(kind != "tuners", case.batch.bit_length()))
        peaks |= itertools.takewhile(lambda pair: pair[1] <= max(budgets.values()), sizes)
    return budgets, peaks


def _race(context: SearchContext, rows: list[Row], fields: list[list[Setting]], ours: list[Setting], count: int) -> Any:
    """Real tokens a second of the finalists, and the share of a step that grouping takes."""
    device = open_device(context.device.kind, is_for_timing=True)
    training = Training(context, ours[0], device)

    def tokens_and_seconds(setting: Setting, step: Step) -> tuple[int, float]:
        return sum(map(_length, itertools.chain(*step))), training.seconds(setting, [step])

    tokens_and_seconds(ours[0], steps_of(ours[0], rows, 1)[0])
    contested = dict.fromkeys(each for field in fields if len(field) > 2 for each in field)
    heats = {each: tokens_and_seconds(each, steps_of(each, rows, 1)[0]) for each in contested}
    fields = [sorted(f, key=lambda each: heats[each][1] / heats[each][0])[:2] if len(f) > 2 else f for f in fields]
    steps = {each: steps_of(each, rows, count) for each in (*itertools.chain(*fields), *ours)}
    turns: dict[Setting, list[tuple[int, float]]] = {each: [] for each in steps}
    for number in range(count):
        for each in random.Random(number).sample(list(steps), len(steps)):
            turns[each].append(tokens_and_seconds(each, steps[each][number]))
    speeds = {each: sum(t for t, _ in own) / sum(s for _, s in own) for each, own in turns.items()}
    grouping = dict.fromkeys(GROUPING_TARGETS, 0.0)
    for each, size in itertools.product((each for each in ours if each.dynamic_batching), grouping):
        training.seconds(each, [[[min(rows, key=_length)]]])
        drawn = random.Random(0).choices(rows, k=int(size))
        batches = list(map(PadToLongest(0), _cut(drawn, each.candidate.micro_batch)))
        seconds = min(_grouping_seconds(training.trainer.splitter.batcher, batches) for _ in range(3))
        grouping[size] = max(grouping[size], seconds / (sum(map(_length, drawn)) / speeds[each]))
    return speeds, grouping


def _grouping_seconds(batcher: Any, batches: list[Any]) -> float:
    began = time.perf_counter()
    for each in batcher.groups(batches):
        with batcher.running(each):
            pass
    return time.perf_counter() - began


def measure(device: str, short: bool, folder: Path, model: str, name: str, file: str) -> Report:
    rows = rows_of(name, "" if name == "log-normal" else file, CASES[device][model].seq)
    case = dataclasses.replace(CASES[device][model], seq=max(map(_length, rows)))
    is_slow = short or (device == "cpu" and model == "smollm2-135m")
    context = open_context(case, device, folder)
    say(f"{model}, {name}: measuring the peers' peaks")
    budgets, peaks = _peaks(case, context, rows, ["tight", "loose"][: 2 - is_slow])
    ours, trained = {}, {}
    for tightness, budget in budgets.items():
        settings = search_settings(case, dataclasses.replace(context, budget_bytes=budget), folder)
        limit = {"trials": 2 if short else 4} if is_slow else {"time": "70s"} if device == "cpu" else {}
        try:
            result = autofit.search(**settings, data=rows, **limit)
        except NothingFits as error:
            say(str(error))
            continue
        say(str(result).split("import autofit")[0])
        ours[tightness] = best = Setting("autofit", result.best.candidate, result.best.plan)
        longest = _cut(sorted(rows, key=_length)[-case.batch :], best.candidate.micro_batch)
        with_headroom = dataclasses.replace(context, budget_bytes=int(budget / (1 - _HEADROOM)))
        trained[tightness] = (
            _peak(with_headroom, best, [*steps_of(best, rows, 2), longest]) <= with_headroom.budget_bytes
        )
    if not ours:
        raise RanOut(f"autofit found no winner for {model} on {name}, at any budget.")
    say(f"{model}, {name}: timing")
    fields = {
        (tightness, kind): [each for each, peak in peaks.items() if each.kind == kind and peak <= budget]
        for (tightness, budget), kind in itertools.product(budgets.items(), KINDS)
        if tightness in ours
    }
    fields |= {
        (each, "fixed split"): [Setting("autofit", best.candidate.with_fixed_split)] for each, best in ours.items()
    }
    count = 2 if short else _STEPS // (1 + is_slow)
    speeds, grouping = in_child(device, _race, context, rows, list(fields.values()), list(ours.values()), count)
    table = []
    for tightness, best in ours.items():
        timed = {kind: [each for each in fields[tightness, kind] if each in speeds] for kind in (*KINDS, "fixed split")}
        picks = {kind: max(field, key=speeds.__getitem__) for kind, field in timed.items() if field}
        table.append(
            {"model": model, "set": name, "tightness": tightness, "budget_bytes": budgets[tightness]}
            | {
                "knobs": best.candidate.knobs(),
                "dynamic_batching": best.dynamic_batching and best.dynamic_batching.model_dump(),
                "trained": trained[tightness],
            }
            | {
                "tokens_per_second": speeds[best],
                "picks": {kind: each.candidate.knobs() for kind, each in picks.items()},
            }
            | {"ratios": {kind: speeds[best] / speeds[each] for kind, each in picks.items()}}
        )
    say(f"{model}, {name}: {[(row['tightness'], row['trained'], row['ratios']) for row in table]} {grouping}")
    missing = [f"{model}, {name}, {tightness}" for tightness in budgets if tightness not in ours]
    return {"rows": table, "grouping": grouping, "no_winner": missing} | {
        "environment": result.environment.model_dump(mode="json")
    }
