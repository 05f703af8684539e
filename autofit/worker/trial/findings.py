"""What a trial has measured so far, and whether its peak is within the budget."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformers import Trainer

from autofit.devices.protocol import Device, Peak
from autofit.devices.ranks import local_bytes
from autofit.predict.formula import Formula
from autofit.records.trial import Breakdown, Outcome
from autofit.runner.failures import Verdict
from autofit.runner.messages import Job
from autofit.trainers.held_models import models_of
from autofit.values import format_bytes
from autofit.worker.trial.job import must_fit_padded
from autofit.worker.trial.loaded import Loaded
from autofit.worker.trial.measuring import MeasuringCallback


class Phases:
    """Tracks which phase the trial is in, and in which its memory peaked."""

    def __init__(self, device: Device, announce: Callable[[str], None]) -> None:
        self._device = device
        self._announce = announce
        self.current = "load"
        self.of_peak = "load"
        self.highest_bytes = 0

    def enter(self, phase: str) -> None:
        allocated = self._device.peak_allocated()
        if allocated > self.highest_bytes:
            self.highest_bytes = allocated
            self.of_peak = self.current
        self.current = phase
        self._announce(phase)


@dataclass(kw_only=True)
class Findings:
    """Fields of the `Trial`, filled in as it runs, so that an error leaves those that were measured before it."""

    load_seconds: float = 0.0
    training_seconds: float = 0.0
    compile_seconds: float = 0.0
    reference_seconds: float | None = None
    peak_bytes: int | None = None
    padding_fits: bool | None = None
    padded_peak_bytes: int | None = None
    others: dict[str, Any] = field(default_factory=dict)
    """The remaining fields, which the worker only passes on."""

    def times(self) -> dict[str, Any]:
        """Return the fields that hold even if the trial failed."""
        return {
            "load_seconds": self.load_seconds,
            "training_seconds": self.training_seconds,
            "compile_seconds": self.compile_seconds,
            "reference_seconds": self.reference_seconds,
        }

    def all_fields(self) -> dict[str, Any]:
        memory = {
            "peak_bytes": self.peak_bytes,
            "padding_fits": self.padding_fits,
            "padded_peak_bytes": self.padded_peak_bytes,
        }
        return self.times() | memory | self.others

    def add_steps(self, job: Job, loaded: Loaded, trainer: Trainer, measuring: MeasuringCallback, peak: Peak) -> None:
        """Record the speed and the memory of the steps. `peak` is the one before any step on padded rows."""
        context = job.context
        spilled_bytes = Formula(context).paged_bytes(job.candidate) if context.allow_spill else 0
        peak = peak.at_least(loaded.peak)
        optimizer_bytes = measuring.optimizer_bytes
        if spilled_bytes:
            peak = peak._replace(paged=0)
            optimizer_bytes = 0
        breakdown = _breakdown(
            job, trainer, peak, gradient_bytes=measuring.gradient_bytes, optimizer_bytes=optimizer_bytes
        )
        step_seconds = measuring.step_seconds

        self.peak_bytes = peak.total
        self.compile_seconds = measuring.compile_seconds
        self.reference_seconds = measuring.reference_seconds
        self.others |= {
            "peak_allocated_bytes": peak.allocated,
            "peak_reserved_bytes": peak.reserved,
            "tokens_per_second": context.workload.tokens_per_step / step_seconds if step_seconds else None,
            "context_bytes": peak.context,
            "paged_bytes": peak.paged,
            "spilled_bytes": spilled_bytes,
            "allocator_retries": peak.retries,
            "corrects_accumulation": loaded.weigh_labels,
            "run_tokens": context.workload.run_tokens if job.candidate.compile else None,
            "breakdown": breakdown,
        }

    def add_padded_step(self, peak: Peak | None, budget_bytes: int, *, spills: bool) -> None:
        """Record what the step on padded rows took. `peak` is None if it ran out of memory."""
        self.padding_fits = False
        if peak is None:
            return
        total = peak.total - peak.paged if spills else peak.total
        self.padded_peak_bytes = total
        if total <= budget_bytes:
            self.padding_fits = True
            self.peak_bytes = max(self.peak_bytes or 0, total)


def judge_memory(job: Job, phases: Phases, findings: Findings, error: Verdict | None) -> Verdict | None:
    """Return why the trial failed, or None if it fits. `error` is the verdict on what it raised, if anything.

    A trial that raised nothing may still be over the budget. One that ran out only on padded rows may still fit.
    """
    ran_out_when_padded = error is not None and error.outcome is Outcome.OOM and findings.padding_fits is not None
    if findings.peak_bytes is None or (error is not None and not ran_out_when_padded):
        return error
    over = findings.peak_bytes - job.context.budget_bytes
    if over > 0:
        phases.current = phases.of_peak
        return Verdict(Outcome.OVER_BUDGET, f"{format_bytes(over)} over the budget")
    if findings.padding_fits is False and must_fit_padded(job):
        if not ran_out_when_padded:
            phases.current = phases.of_peak
        return Verdict(Outcome.OOM, "full rows fit, but a padded batch, which needs a full attention mask, does not")
    return None


def _breakdown(job: Job, trainer: Trainer, peak: Peak, *, gradient_bytes: int, optimizer_bytes: int) -> Breakdown:
    """Divide a peak into its parts. Logits are sized by the formula, and activations are what remains."""
    weight_bytes = sum(map(local_bytes, models_of(trainer).parameters()))
    rest = max(peak.allocated + peak.paged - weight_bytes - gradient_bytes - optimizer_bytes, 0)
    logit_bytes = min(int(Formula(job.context).memory(job.candidate).logits), rest)
    return Breakdown(
        weights_bytes=weight_bytes,
        gradients_bytes=gradient_bytes,
        optimizer_bytes=optimizer_bytes,
        activations_bytes=rest - logit_bytes,
        logits_bytes=logit_bytes,
        **{job.context.device.type.context_part: peak.context},
    )
