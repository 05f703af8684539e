"""What a job's trial runs: its rows, its steps and its evaluation."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from autofit.devices.protocol import Device
from autofit.hf.trainer import collator_of
from autofit.runner.messages import Job
from autofit.searching.schedule import Step, trial_steps
from autofit.trainers.builder import Builder, builder_for
from autofit.worker.trial.dynamic_rows import DynamicRows
from autofit.worker.trial.evaluation import EvaluationSet, Evaluator
from autofit.worker.trial.packed_rows import PackedRows
from autofit.worker.trial.rollout import RolloutSizer
from autofit.worker.trial.rows import FullRows, SampledRows


class HeldBatches(TrainerCallback):
    """Takes the memory of the batches that a real step holds on the device, where a trial's step has only two.

    Trainer holds a whole step's batches, and two steps' for a moment while it fetches the next.
    """

    def __init__(self, batch_bytes: int, builder: Builder) -> None:
        self._step_bytes = builder.candidate.accumulation * batch_bytes
        missing_bytes = max(self._step_bytes - 2 * batch_bytes, 0)
        if builder.workload.owner.kept_micro_batch not in (None, builder.candidate.micro_batch):
            missing_bytes += batch_bytes  # Each pass is then a copy of some rows of the loader's batches.
        self._held = torch.ones(missing_bytes, dtype=torch.uint8, device=builder.device)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._held.new_ones(max(2 * self._step_bytes - len(self._held), 0))  # Freed at once, but the peak has seen it.


def builder_of(job: Job) -> Builder:
    context = job.context
    return builder_for(
        workload=context.workload,
        candidate=job.candidate,
        device=context.device.kind,
        layers=len(context.model.layers),
        dynamic_batching=context.dynamic_batching,
    )


def rows_for(job: Job, builder: Builder, trainer: Trainer) -> FullRows | SampledRows:
    workload = job.context.workload
    micro_batch = job.candidate.micro_batch
    if job.candidate.regroups:
        return DynamicRows(job, trainer)
    if job.candidate.batching == "flat":
        return PackedRows(job, trainer)
    if not _has_sample(job, builder):
        return FullRows(workload, trainer.model.config, micro_batch)
    sample = job.inputs.sample or builder.full_length_sample(trainer.model.config)
    collate = collator_of(trainer)
    return SampledRows(sample, micro_batch=micro_batch, workload=workload, collate=collate, kind=job.kind)


def steps_for(job: Job, builder: Builder, rows: FullRows | SampledRows) -> list[Step]:
    if isinstance(rows, DynamicRows):
        return rows.steps()
    candidate = job.candidate
    batch_counts = (len(rows.worst), len(rows.varied)) if isinstance(rows, SampledRows) else None
    steps = trial_steps(
        job.kind,
        candidate,
        job.context.model,
        checkpointed=builder.checkpointed_layers(),
        batches=batch_counts,
        device=builder.device_type,
    )
    # Even where it need not fit, a padded step decides on a warning and on exports. It is left out in a screen, which
    # has no time for it; on several ranks, where none may fail; and with a collator that has shown what it pads.
    is_informative = job.kind == "confirmation" and not (candidate.parallel or builder.has_own_collator)
    if is_informative or must_fit_padded(job):
        return steps
    return [step for step in steps if not step.is_padded]


def must_fit_padded(job: Job) -> bool:
    """Whether the trial fails unless a step on padded rows fits too."""
    builder = builder_of(job)
    # Among the worst batches of a sample is one that is padded already, if its rows can differ.
    rows = 1 if _has_sample(job, builder) else job.candidate.micro_batch
    return builder.needs_padded_step(rows, job.context.device.has_flash)


def _has_sample(job: Job, builder: Builder) -> bool:
    return bool(job.inputs.sample or job.inputs.evaluation_samples or builder.has_own_collator)


def evaluator_for(
    job: Job,
    builder: Builder,
    rows: FullRows | SampledRows,
    *,
    device: Device,
    budget_bytes: int,
    enter_phase: Callable[[str], None],
) -> Evaluator | RolloutSizer | None:
    if job.context.workload.trainer_kind.generates:  # Its evaluation is a rollout too.
        return RolloutSizer(job, device, budget_bytes=budget_bytes, enter_phase=enter_phase)
    batch = job.context.evaluation_batch or builder.evaluation_batch()
    if batch is None:
        return None
    samples = job.inputs.evaluation_samples
    if isinstance(rows, SampledRows) and samples:
        sets = [EvaluationSet(each.facts.rows, functools.partial(rows.for_evaluation, sample=each)) for each in samples]
    else:
        sets = [EvaluationSet(rows=2 * batch, worst_batches=rows.for_evaluation)]
    may_shrink = not job.context.workload.trainer_kind.keeps_batches_whole
    return Evaluator(device, budget_bytes=budget_bytes, sets=sets, largest_batch=batch, may_shrink=may_shrink)
