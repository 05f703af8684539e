"""Runs trials one after another in a worker, and proves after each that it left nothing behind."""

import contextlib
import dataclasses
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import IntervalStrategy, PrinterCallback, Trainer, set_seed
from transformers.trainer_utils import SaveStrategy

from autofit.devices.protocol import Device, Peak
from autofit.devices.ranks import local_bytes, rank_count
from autofit.models.weights import DTYPES
from autofit.predict.formula import Formula
from autofit.records.trial import Breakdown, Outcome, Trial
from autofit.runner.failures import Verdict, read_error
from autofit.runner.messages import Done, Job
from autofit.searching.schedule import SLOW_PASS_SECONDS, with_short_passes
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import Candidate
from autofit.techniques.checkpointing import Checkpointing
from autofit.trainers.builder import Builder, Callbacks
from autofit.trainers.held_models import models_of
from autofit.values import MIB, format_bytes
from autofit.worker.check.comparison import Comparer
from autofit.worker.trial.dynamic_timing import DynamicTiming
from autofit.worker.trial.job import HeldBatches, builder_of, evaluator_for, must_fit_padded, rows_for, steps_for
from autofit.worker.trial.loaded import Loaded
from autofit.worker.trial.measuring import MeasuringCallback
from autofit.worker.trial.pace import ReferenceLayer
from autofit.worker.trial.precomputing import as_if_precomputed, measure_precomputing
from autofit.worker.trial.rows import FullRows, SampledRows
from autofit.worker.trial.spill import SharedPagedState
from autofit.worker.trial.step_timing import BackendTiming

LEFTOVER_BYTES = 16 * MIB
"""What may remain after a reset: the heap's own slack, and the math library's buffers."""

_ANY_BUDGET = DynamicBatching(budgets=((0, 1),), safest_depth=0, longest=1, floor_tokens=0)
"""For a gradient check before the search, which chooses the groups itself."""
_TRIAL_ARGUMENTS: dict[str, Any] = {
    "learning_rate": 0.0,  # The same kernels run, and the weights stay fit for the next trial.
    "weight_decay": 0.01,  # The user may turn it on, and some optimizers then copy the gradients.
    "num_train_epochs": 1000,
    "report_to": "none",
    "logging_strategy": IntervalStrategy.NO,
    "save_strategy": SaveStrategy.NO,
    "disable_tqdm": True,
    "logging_nan_inf_filter": False,
    "train_sampling_strategy": "sequential",
}


class Phases:
    """Where the trial is, and where its memory peaked."""

    def __init__(self, device: Device, announce: Callable[[str], None]) -> None:
        self._device, self._announce = device, announce
        self.current = self.of_peak = "load"
        self.highest = 0

    def enter(self, phase: str) -> None:
        if (allocated := self._device.peak_allocated()) > self.highest:
            self.highest, self.of_peak = allocated, self.current
        self.current = phase
        self._announce(phase)


class TrialRunner:
    def __init__(self, device: Device, announce: Callable[[str], None], read_log: Callable[[], str]) -> None:
        self._device, self._announce, self._read_log = device, announce, read_log
        self._loaded: Loaded | None = None
        self._comparer = Comparer(self._trainer_to_compare)

    def run(self, job: Job) -> Done:
        figures: dict[str, Any] = {}
        self._read_log()
        phases = Phases(self._device, self._announce)
        verdict = self._attempt(job, phases, figures)
        # A rank that has failed must not wait for its device, where kernels may be waiting for the other ranks.
        is_stuck = verdict is not None and (verdict.spoils_worker or rank_count() > 1)
        is_clean = not is_stuck and (self._reset() or job.ignores_memory)
        ran_out = verdict is not None and verdict.outcome is Outcome.OOM
        intruder = self._device.intruder(job.context.budget_bytes) if ran_out else None
        if intruder:
            verdict = Verdict(Outcome.CRASHED, intruder)
        elif "peak_bytes" in figures and (verdict is None or (ran_out and "padding_fits" in figures)):
            verdict = _judge_peak(job, phases, figures, verdict)
        if verdict is not None and verdict.outcome is not Outcome.OVER_BUDGET:
            figures = {name: value for name, value in figures.items() if name.endswith("_seconds")}
        trial = Trial(
            knobs=job.candidate.knobs(),
            kind=job.kind,
            confirmed=job.kind == "confirmation" and verdict is None,
            outcome=verdict.outcome if verdict else Outcome.FITS,
            phase=phases.current if verdict else None,
            reason=verdict.reason if verdict else None,
            provisional=not (job.ignores_memory or self._device.type.times_under_cap),
            worker_lost=intruder is not None,
            **figures,
        )
        return Done(trial=trial, is_clean=is_clean)

    def _attempt(self, job: Job, phases: Phases, figures: dict[str, Any]) -> Verdict | None:
        """A function of its own, so that the exception and the tensors in its frames are gone when it returns."""
        try:
            try:
                if job.kind == "comparison":
                    figures["gradient"] = self._comparer.compare(job, phases.enter)
                else:
                    self._train(job, phases, figures)
            finally:
                self._device.lift_cap()
        except Exception as error:
            verdict = read_error(error, self._device.kind, self._read_log())
            if verdict.outcome is not Outcome.OOM:
                traceback.print_exc()
            return verdict
        return None

    def _train(self, job: Job, phases: Phases, figures: dict[str, Any]) -> None:
        context = job.context
        candidate = job.candidate
        workload = context.workload
        self._announce("load")
        self._device.set_aside(context.device.context_bytes if workload.data else 0)

        started = time.perf_counter()
        loaded, builder = self._load(job)
        figures["load_seconds"] = time.perf_counter() - started
        phases.highest = loaded.peak.allocated

        formula = Formula(context)
        paged_bytes = formula.paged_bytes(candidate)
        spill = SharedPagedState(loaded.model, candidate) if context.allow_spill and paged_bytes else None
        phases.current = "optimizer" if paged_bytes else "load"
        self._device.reset_peak()
        shared = spill.paged_bytes if spill else 0  # On the card, though outside the budget.
        self._device.cap(context.budget_bytes + shared, shared if spill else paged_bytes)
        phases.current = "load"
        first_callbacks = [spill] if spill else []

        if job.times_real_steps:
            trainer = _trainer(job, builder, loaded, first=first_callbacks)
            timing = BackendTiming if job.kind == "backends" else DynamicTiming
            figures |= timing(job, trainer, self._device, phases.enter).run()
            return

        clear_of_padding = 0.97 * context.budget_bytes - 2 * formula.padding_bytes(candidate)
        pad_above_bytes = 0 if job.kind == "confirmation" else clear_of_padding
        repeats = job.ignores_memory or (self._device.type.times_under_cap and job.kind != "confirmation")
        reference = ReferenceLayer() if job.ignores_memory and workload.processes == 1 else None
        measuring = MeasuringCallback(
            builder,
            self._device,
            enter=phases.enter,
            pad_above_bytes=pad_above_bytes,
            repeats=repeats,
            reference=reference,
        )

        trainer = _trainer(job, builder, loaded, first=first_callbacks, last=[measuring])
        rows = rows_for(job, builder, trainer)
        trainer.callback_handler.callbacks.insert(0, HeldBatches(rows.batch_bytes(), builder))
        evaluator = evaluator_for(job, builder, rows, self._device, context.budget_bytes + shared)
        padded_peak = None
        try:
            if candidate.precompute_ref_log_probs and isinstance(rows, SampledRows):
                phases.enter("forward")
                precomputing = measure_precomputing(job, trainer, rows.sample, self._device)
                figures["precompute_batch"] = precomputing.batch
                measuring.seconds_before_training = precomputing.step_seconds
            steps = steps_for(job, builder, rows)
            if _can_save_passes(job, rows, formula):
                steps = with_short_passes(steps, candidate, speed_counts=repeats)
            measuring.train(trainer, steps, rows, evaluator)
            padded_peak = measuring.peak()
        finally:
            self._device.lift_cap()
            figures["training_seconds"] = measuring.training_seconds
            if peak := measuring.peak_before_padding or padded_peak:
                figures |= self._figures(job, loaded, trainer, measuring, peak)
                figures["evaluation"] = evaluator.chosen if evaluator else None
            if measuring.peak_before_padding is not None:
                _add_padded_step(figures, padded_peak, context.budget_bytes, spills=spill is not None)

    def _trainer_to_compare(self, job: Job, candidate: Candidate) -> Trainer:
        """The budget is for training. The check's few rows may take whatever is free."""
        if self._loaded is not None:
            self._loaded.restore()
        if rank_count() > 1:  # DDP and FSDP take a model once.
            self._loaded = None
        loaded, builder = self._load(job)
        self._device.cap(max(job.context.device.available_bytes, job.context.budget_bytes))
        builder = dataclasses.replace(
            builder, candidate=candidate, dynamic_batching=builder.dynamic_batching or _ANY_BUDGET
        )
        Checkpointing().set_up(builder, loaded.model)  # Also where the user has turned it on in the model itself.
        return _trainer(job, builder, loaded)

    def _load(self, job: Job) -> tuple[Loaded, Builder]:
        """Return the job's model, which is loaded unless the last job's will do, and the builder for its trial."""
        context = job.context
        key = (context.workload, job.candidate.loading, context.budget_bytes)
        if self._loaded is None or self._loaded.key != key:
            self._loaded = None
            self._device.release()
            self._device.reset_peak()
            self._device.cap(context.budget_bytes)
            set_seed(context.workload.seed)
            with _as_if_mapping_the_weights(job):
                model = builder_of(job).load_for_trials(job.inputs.script)
            self._loaded = Loaded(key, model, self._device)
        builder = dataclasses.replace(
            self._loaded.builder, candidate=job.candidate, dynamic_batching=context.dynamic_batching
        )
        return self._loaded, builder

    def _figures(
        self, job: Job, loaded: Loaded, trainer: Trainer, measuring: MeasuringCallback, peak: Peak
    ) -> dict[str, Any]:
        context, formula = job.context, Formula(job.context)
        spilled = formula.paged_bytes(job.candidate) if context.allow_spill else 0
        peak = peak.at_least(loaded.peak)._replace(paged=0 if spilled else peak.paged)
        optimizer_bytes = 0 if spilled else measuring.optimizer_bytes
        weight_bytes = sum(map(local_bytes, models_of(trainer).parameters()))
        rest = max(peak.allocated + peak.paged - weight_bytes - measuring.gradient_bytes - optimizer_bytes, 0)
        logits = min(int(formula.memory(job.candidate).logits), rest)
        return {
            "peak_bytes": peak.total,
            "peak_allocated_bytes": peak.allocated,
            "peak_reserved_bytes": peak.reserved,
            "tokens_per_second": (seconds := measuring.step_seconds) and context.workload.tokens_per_step / seconds,
            "reference_seconds": measuring.reference_seconds,
            "context_bytes": peak.context,
            "paged_bytes": peak.paged,
            "spilled_bytes": spilled,
            "allocator_retries": peak.retries,
            "corrects_accumulation": loaded.weigh_labels,
            "training_seconds": measuring.training_seconds,
            "compile_seconds": measuring.compile_seconds,
            "run_tokens": context.workload.run_tokens if job.candidate.compile else None,
            "breakdown": Breakdown(
                weights_bytes=weight_bytes,
                gradients_bytes=measuring.gradient_bytes,
                optimizer_bytes=optimizer_bytes,
                activations_bytes=rest - logits,
                logits_bytes=logits,
                **{self._device.type.context_part: peak.context},
            ),
        }

    def _reset(self) -> bool:
        """Whether memory is back where it was after the load."""
        if self._loaded is not None:
            self._loaded.restore()
        torch.backends.cuda.enable_cudnn_sdp(True)  # A trial that was stopped halfway may have left it off.
        if (optim := sys.modules.get("bitsandbytes.optim")) is not None:
            # It holds on to embeddings, and would apply their 32-bit override to the next optimizer's tensors.
            optim.GlobalOptimManager.get_instance().initialize()
        leftover = self._device.release() - (self._loaded.held_bytes if self._loaded else 0)
        if leftover > LEFTOVER_BYTES:
            print(f"{format_bytes(leftover)} was left after the reset, so this worker retires.", flush=True)
        return leftover <= LEFTOVER_BYTES


def _add_padded_step(figures: dict[str, Any], peak: Peak | None, budget_bytes: int, *, spills: bool) -> None:
    """Record what the step on padded rows took. `peak` is None if it ran out of memory."""
    figures["padded_peak_bytes"] = None
    figures["padding_fits"] = False
    if peak is None:
        return
    total = peak.total - peak.paged if spills else peak.total
    figures["padded_peak_bytes"] = total
    if total <= budget_bytes:
        figures["padding_fits"] = True
        figures["peak_bytes"] = max(figures["peak_bytes"], total)


def _can_save_passes(job: Job, rows: FullRows | SampledRows, formula: Formula) -> bool:
    """Whether a trial's passes are slow, and short rows can stand in for some. A confirmation runs them all in full."""
    workload, candidate = job.context.workload, job.candidate
    if job.kind == "confirmation" or candidate.compile or candidate.parallel:
        return False
    is_slow = formula.seconds(candidate).total / candidate.accumulation > SLOW_PASS_SECONDS
    # Some encoders change their kind of attention for good when they meet a short row.
    return is_slow and isinstance(rows, FullRows) and workload.task_type.is_causal


def _trainer(job: Job, builder: Builder, loaded: Loaded, *, first: Callbacks = (), last: Callbacks = ()) -> Trainer:
    """Build a trial's trainer. The candidate's own callbacks come between `first` and `last`."""
    builder.set_up(loaded.model)
    args = builder.arguments(output_dir=str(job.scratch), seed=job.context.workload.seed, **_TRIAL_ARGUMENTS)
    trainer = builder.trial_trainer(loaded.model, args, [*first, *builder.callbacks(), *last], loaded.weigh_labels)
    trainer.remove_callback(PrinterCallback)
    if builder.candidate.precompute_ref_log_probs:
        as_if_precomputed(trainer)
    return trainer


@contextlib.contextmanager
def _as_if_mapping_the_weights(job: Job) -> Iterator[None]:
    """On a CPU, the user's run maps the weights' file beside the model, unless it can use the file as it is."""
    workload = job.context.workload
    candidate = job.candidate
    shares_the_budget = not job.context.device.type.has_own_memory
    has_file = workload.location and not os.path.isabs(workload.location)
    if shares_the_budget and has_file and workload.weights == "random":
        saved = getattr(torch, workload.saved_dtype or "bfloat16", torch.float32)
        if candidate.method == "qlora" or DTYPES[candidate.dtype] != saved:
            _file = torch.ones(job.context.model.parameters, dtype=saved)
    yield


def _judge_peak(job: Job, phases: Phases, figures: dict[str, Any], padded_oom: Verdict | None) -> Verdict | None:
    """The absence of an error is not enough. Rows of unequal length are padded, so that must fit too."""
    if (over := figures["peak_bytes"] - job.context.budget_bytes) > 0:
        phases.current = phases.of_peak
        return Verdict(Outcome.OVER_BUDGET, f"{format_bytes(over)} over the budget")
    if figures.get("padding_fits") is False and must_fit_padded(job):
        phases.current = phases.current if padded_oom else phases.of_peak
        return Verdict(Outcome.OOM, "full rows fit, but a padded batch, which needs a full attention mask, does not")
    return None
