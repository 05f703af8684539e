"""Training a candidate in whole optimizer steps with the real Trainer. Whatever uses torch here runs in a fork."""

import contextlib
import dataclasses
import importlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import RanOut, in_child, in_children
from torch import nn
from transformers import PrinterCallback, Trainer, TrainerCallback, set_seed
from workloads import Case, budget_between

from autofit.data.examples.shapes import IGNORED
from autofit.devices.opening import open_device
from autofit.devices.protocol import Device, Peak
from autofit.probing.probe import probe_model
from autofit.runner.messages import Job, ProbeResult
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload
from autofit.spec.workload import Workload
from autofit.techniques.lisa import unwrap_optimizer
from autofit.trainers.label_count import ignores_label_count
from autofit.trainers.random_rows import RandomRows
from autofit.trainers.supervised import SupervisedBuilder
from autofit.worker.serving import _warm_up, probe_result

STEPS_TO_PEAK = 2
"""Optimizer state appears in the first step, so the peak is in the second."""
QUIET = {"report_to": "none", "logging_strategy": "no", "save_strategy": "no", "disable_tqdm": True}


class StepClock(TrainerCallback):
    """Times each optimizer step from the end of the one before, so that fetching its rows counts."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._last = 0.0

    def on_epoch_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self._last = self._now(args.device)

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        began, self._last = self._last, self._now(args.device)
        self.seconds.append(self._last - began)

    @staticmethod
    def _now(device: torch.device) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


class Training:
    """A model and its optimizer, kept between turns. Each turn has a new Trainer: two cannot live in one process."""

    def __init__(self, context: SearchContext, candidate: Candidate) -> None:
        workload, layers = context.workload, len(context.model.layers)
        self._builder = SupervisedBuilder(
            workload=workload, candidate=candidate, device=context.device.kind, layers=layers
        )
        set_seed(workload.seed)
        self.model: nn.Module = self._builder.model("random")
        self._weigh_labels = ignores_label_count(self.model, workload)
        self._optimizer: torch.optim.Optimizer | None = None

    def trainer(self, steps: int, folder: str, **arguments: Any) -> Trainer:
        builder, workload = self._builder, self._builder.workload
        trainer = builder.trainer(
            self.model,
            builder.arguments(output_dir=folder, max_steps=steps, seed=workload.seed, **QUIET, **arguments),
            builder.callbacks(),
            weigh_labels=self._weigh_labels,
            train_dataset=_rows(workload, self.model.config, steps * workload.effective_batch),
            optimizers=(self._optimizer, None),
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def take_steps(self, steps: int) -> list[float]:
        """Returns the seconds of each."""
        with tempfile.TemporaryDirectory() as folder:
            trainer, clock = self.trainer(steps, folder), StepClock()
            trainer.add_callback(clock)
            trainer.train()
        self._optimizer = unwrap_optimizer(trainer.optimizer)
        return clock.seconds


def _rows(workload: Workload, config: Any, count: int) -> list[dict[str, torch.Tensor]]:
    random_rows = RandomRows(workload, config, count)
    rows = [random_rows[index] for index in range(count)]
    if prompt := getattr(workload, "prompt", 0):
        rows = [row | {"labels": row["labels"].index_fill(0, torch.arange(prompt), IGNORED)} for row in rows]
    return rows


def warmed_device(context: SearchContext) -> Device:
    """The device as a search's worker has it, so that both count from the same idle process."""
    device = open_device(context.device.kind)
    with tempfile.TemporaryDirectory() as scratch:
        _warm_up(device, Job(context=context, candidate=Candidate(), kind="screen", scratch=Path(scratch)))
    return device


@contextlib.contextmanager
def capped(device: Device, budget_bytes: int) -> Iterator[None]:
    device.start_counting()
    device.reset_peak()
    device.cap(budget_bytes)
    try:
        yield
    finally:
        device.lift_cap()


def peak_of(context: SearchContext, candidate: Candidate) -> Peak:
    """Loads and trains under the context's budget. Raises if that runs out."""
    device = warmed_device(context)
    with capped(device, context.budget_bytes):
        Training(context, candidate).take_steps(STEPS_TO_PEAK)
    return device.peak()


def time_in_rounds(
    context: SearchContext, candidates: Sequence[Candidate], rounds: int
) -> dict[Candidate, list[float]]:
    """One step of each in turn, after a round to warm up. There is no cap, and the allocator keeps its defaults."""
    trainings = {candidate: Training(context, candidate) for candidate in candidates}
    seconds: dict[Candidate, list[float]] = {candidate: [] for candidate in candidates}
    for turn in range(rounds + 1):
        first = turn % len(candidates)  # Nobody always goes first.
        for candidate in (*candidates[first:], *candidates[:first]):
            seconds[candidate] += trainings[candidate].take_steps(1)
    return {candidate: steps[1:] for candidate, steps in seconds.items()}


def _describe(workload: Workload, device: str) -> SearchContext:
    workload, model, _ = probe_model(workload)
    facts = open_device(device).describe()
    return SearchContext(workload=workload, model=model, device=facts, budget_bytes=facts.available_bytes)


def probed(context: SearchContext) -> ProbeResult:
    return probe_result(open_device(context.device.kind), context.device, context.workload, context.model, [])


def open_context(case: Case, device: str, folder: Path) -> SearchContext:
    """The case on this machine, with all the free memory as its budget."""
    workload = resolve_workload(read_request(case.settings(device, folder)).settings)
    workload = workload.model_copy(update={"prompt": case.prompt} if case.prompt else {})
    for model_type in {"llama", workload.config["model_type"]}:  # Once, for every fork. The warm-up is a Llama.
        importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    if device == "cpu":  # Elsewhere it would start CUDA.
        importlib.import_module("bitsandbytes")
    return in_child(device, _describe, workload, device)


def budgeted_context(case: Case, device: str, folder: Path) -> SearchContext:
    """The case under the budget that the rule gives for its two measured peaks."""
    context = open_context(case, device, folder)
    peaks = in_children(device, [partial(peak_of, context, case.candidate(device, 1, on)) for on in (True, False)])
    if any(isinstance(peak, RanOut) for peak in peaks):
        raise RanOut(f"{case.name} needs more free memory: its budget is set from a run without checkpointing.")
    # Allocated, not reserved: with room to spare, CUDA's allocator reserves more than it needs.
    checkpointed, plain = (peak.allocated + peak.context for peak in peaks)
    return dataclasses.replace(context, budget_bytes=budget_between(checkpointed, plain, case.tightness))


def search_settings(case: Case, context: SearchContext, folder: Path) -> dict[str, Any]:
    """The keywords of a search with exactly the context's budget."""
    device = context.device.kind
    limits = {"memory": context.budget_bytes, "headroom": "0%", "out": tempfile.mkdtemp(dir=folder)}
    return case.settings(device, folder) | case.pinned(device) | limits
