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

from autofit.devices.protocol import Device
from autofit.devices.ranks import is_in_a_group, rank_count
from autofit.models.weights import DTYPES
from autofit.predict.formula import Formula
from autofit.records.trial import Outcome, Trial
from autofit.runner.failures import Verdict, read_error
from autofit.runner.messages import Done, Job
from autofit.searching.schedule import SLOW_PASS_SECONDS, with_short_passes
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import Candidate
from autofit.techniques.checkpointing import Checkpointing
from autofit.trainers.builder import Builder, KeptSplit
from autofit.values import MIB, format_bytes
from autofit.worker.check.comparison import Comparer
from autofit.worker.trial.dynamic_timing import DynamicTiming
from autofit.worker.trial.findings import Findings, Phases, judge_memory
from autofit.worker.trial.job import HeldBatches, builder_of, evaluator_for, rows_for, steps_for
from autofit.worker.trial.loaded import Loaded
from autofit.worker.trial.measuring import MeasuringCallback
from autofit.worker.trial.pace import ReferenceLayer
from autofit.worker.trial.precomputing import as_if_precomputed, measure_precomputing
from autofit.worker.trial.rows import FullRows, SampledRows
from autofit.worker.trial.savings_timing import SavingsTiming
from autofit.worker.trial.spill import SharedPagedState
from autofit.worker.trial.step_timing import BackendTiming, StepTiming

LEFTOVER_BYTES = 16 * MIB
"""What may remain after a reset: the heap's own slack, and the math library's buffers."""

_ANY_BUDGET = DynamicBatching(budgets=((0, 1),), safest_depth=0, longest=1, floor_tokens=0)
"""A placeholder for a gradient check before the search. The check chooses its groups itself."""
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


class TrialRunner:
    def __init__(self, device: Device, announce: Callable[[str], None], read_log: Callable[[], str]) -> None:
        """`announce` is told each phase as it begins. `read_log` returns what was printed since its last call."""
        self._device = device
        self._announce = announce
        self._read_log = read_log
        self._loaded: Loaded | None = None
        self._comparer = Comparer(self._trainer_to_compare)

    def run(self, job: Job) -> Done:
        self._read_log()  # Skips what earlier trials printed.
        findings = Findings()
        phases = Phases(self._device, self._announce)
        error = self._attempt(job, phases, findings)

        # A rank that has failed must not wait for its device, where kernels may be waiting for the other ranks.
        is_stuck = error is not None and (error.spoils_worker or rank_count() > 1)
        is_clean = not is_stuck and (self._reset() or job.ignores_memory)

        ran_out = error is not None and error.outcome is Outcome.OOM
        intruder = self._device.intruder(job.context.budget_bytes) if ran_out else None
        verdict = Verdict(Outcome.CRASHED, intruder) if intruder else judge_memory(job, phases, findings, error)
        ran_to_the_end = verdict is None or verdict.outcome is Outcome.OVER_BUDGET
        measured = findings.all_fields() if ran_to_the_end else findings.times()
        trial = Trial(
            knobs=job.candidate.knobs(),
            kind=job.kind,
            confirmed=job.kind == "confirmation" and verdict is None,
            outcome=verdict.outcome if verdict else Outcome.FITS,
            phase=phases.current if verdict else None,
            reason=verdict.reason if verdict else None,
            provisional=not (job.ignores_memory or self._device.type.times_under_cap),
            worker_lost=intruder is not None,
            **measured,
        )
        return Done(trial=trial, is_clean=is_clean)

    def _attempt(self, job: Job, phases: Phases, findings: Findings) -> Verdict | None:
        """Run the job, and return the verdict on any error.

        It is a function of its own, so that the exception and the tensors in its frames are gone when it returns.
        """
        try:
            try:
                if job.kind == "comparison":
                    findings.others["gradient"] = self._comparer.compare(job, phases.enter)
                else:
                    self._train(job, phases, findings)
            finally:
                self._device.lift_cap()
        except Exception as error:
            verdict = read_error(error, self._device.kind, self._read_log())
            if verdict.outcome is not Outcome.OOM:
                traceback.print_exc()
            return verdict
        return None

    def _train(self, job: Job, phases: Phases, findings: Findings) -> None:
        """Load the model, cap the device, and run the job's steps."""
        self._announce("load")
        self._device.set_aside(job.context.device.context_bytes if job.context.workload.data else 0)
        started = time.perf_counter()
        loaded, builder = self._load(job)
        findings.load_seconds = time.perf_counter() - started
        phases.highest_bytes = loaded.peak.allocated

        spill = self._cap_for_training(job, loaded, phases)
        if job.times_real_steps:
            trainer = _trainer(job, builder.with_owners_split(), loaded, spill=spill)
            findings.others |= _timing_class(job)(job, trainer, self._device, phases.enter).run()
        else:
            self._measure_steps(job, builder, loaded, spill=spill, phases=phases, findings=findings)

    def _cap_for_training(self, job: Job, loaded: Loaded, phases: Phases) -> SharedPagedState | None:
        """Hold the device to the budget. Return the stand-in for a paged optimizer's state, if that may spill."""
        context = job.context
        paged_bytes = Formula(context).paged_bytes(job.candidate)
        spill = SharedPagedState(loaded.model, job.candidate) if context.allow_spill and paged_bytes else None
        if paged_bytes:
            phases.current = "optimizer"  # If the cap fails, the paged state is to blame.
        self._device.reset_peak()
        self._device.cap(_cap_bytes(job, spill), spill.paged_bytes if spill else paged_bytes)
        phases.current = "load"
        return spill

    def _measure_steps(
        self,
        job: Job,
        builder: Builder,
        loaded: Loaded,
        *,
        spill: SharedPagedState | None,
        phases: Phases,
        findings: Findings,
    ) -> None:
        """Run the few steps that stand for a whole run, and record their speed and their peak."""
        candidate = job.candidate
        speed_counts = job.ignores_memory or (self._device.type.times_under_cap and job.kind != "confirmation")
        needs_reference = job.ignores_memory and job.context.workload.processes == 1
        measuring = MeasuringCallback(
            builder,
            self._device,
            enter_phase=phases.enter,
            pad_above_bytes=_peak_that_calls_for_padding(job),
            speed_counts=speed_counts,
            reference=ReferenceLayer() if needs_reference else None,
        )
        trainer = _trainer(job, builder, loaded, spill=spill, measuring=measuring)
        rows = rows_for(job, builder, trainer)
        trainer.callback_handler.callbacks.insert(0, HeldBatches(rows.batch_bytes(), builder))
        evaluator = evaluator_for(
            job, builder, rows, device=self._device, budget_bytes=_cap_bytes(job, spill), enter_phase=phases.enter
        )

        final_peak = None
        try:
            if candidate.precompute_ref_log_probs and isinstance(rows, SampledRows):
                phases.enter("forward")
                precomputing = measure_precomputing(job, trainer, rows.sample, self._device)
                findings.others["precompute_batch"] = precomputing.batch
                measuring.seconds_before_training = precomputing.step_seconds
            steps = steps_for(job, builder, rows)
            if _can_shorten_passes(job, rows):
                steps = with_short_passes(steps, candidate, speed_counts=speed_counts)
            measuring.train(trainer, steps, rows, evaluator)
            final_peak = measuring.peak()
        finally:  # The padded step comes last, and the steps before it count even if it runs out of memory.
            self._device.lift_cap()
            findings.training_seconds = measuring.training_seconds
            peak = measuring.peak_before_padding or final_peak
            if peak is not None:
                findings.add_steps(job, loaded, trainer, measuring, peak)
                findings.others |= evaluator.findings() if evaluator else {}
            if measuring.peak_before_padding is not None:
                findings.add_padded_step(final_peak, job.context.budget_bytes, spills=spill is not None)

    def _trainer_to_compare(self, job: Job, candidate: Candidate, kept: KeptSplit | None) -> Trainer:
        """Build a trainer for the gradient check. The budget is for training, so this may take whatever is free."""
        if self._loaded is not None:
            self._loaded.restore()
        if is_in_a_group():  # DDP and FSDP take a model once.
            self._loaded = None
        loaded, builder = self._load(job)
        self._device.cap(max(job.context.device.available_bytes, job.context.budget_bytes))
        batching = builder.dynamic_batching or _ANY_BUDGET
        builder = dataclasses.replace(builder, candidate=candidate, dynamic_batching=batching, kept_split=kept)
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

    def _reset(self) -> bool:
        """Undo what the trial did, and return whether memory is back where it was after the load."""
        if self._loaded is not None:
            self._loaded.restore()
        torch.backends.cuda.enable_cudnn_sdp(True)  # A trial that was stopped halfway may have left it off.
        optim = sys.modules.get("bitsandbytes.optim")
        if optim is not None:
            # It holds on to embeddings, and would apply their 32-bit override to the next optimizer's tensors.
            optim.GlobalOptimManager.get_instance().initialize()
        model_bytes = self._loaded.held_bytes if self._loaded else 0
        leftover = self._device.release() - model_bytes
        if leftover > LEFTOVER_BYTES:
            print(f"{format_bytes(leftover)} was left after the reset, so this worker retires.", flush=True)
        return leftover <= LEFTOVER_BYTES


def _timing_class(job: Job) -> type[StepTiming]:
    if job.kind == "backends":
        return BackendTiming
    return DynamicTiming if job.candidate.regroups else SavingsTiming


def _cap_bytes(job: Job, spill: SharedPagedState | None) -> int:
    """Return the budget, plus the stand-in for spilled state, which is on the card but is not counted."""
    return job.context.budget_bytes + (spill.paged_bytes if spill else 0)


def _peak_that_calls_for_padding(job: Job) -> float:
    """Return the peak above which the trial also runs a padded step. A screen skips one that would surely fit."""
    if job.kind == "confirmation":
        return 0
    return 0.97 * job.context.budget_bytes - 2 * Formula(job.context).padding_bytes(job.candidate)


def _can_shorten_passes(job: Job, rows: FullRows | SampledRows) -> bool:
    """Whether a trial's passes are slow, and short rows can stand in for some. A confirmation runs them all in full."""
    candidate = job.candidate
    if job.kind == "confirmation" or candidate.compile or candidate.parallel:
        return False
    pass_seconds = Formula(job.context).seconds(candidate).total / candidate.accumulation
    # Some encoders change their kind of attention for good when they meet a short row.
    takes_short_rows = isinstance(rows, FullRows) and job.context.workload.task_type.is_causal
    return pass_seconds > SLOW_PASS_SECONDS and takes_short_rows


def _trainer(
    job: Job,
    builder: Builder,
    loaded: Loaded,
    *,
    spill: SharedPagedState | None = None,
    measuring: MeasuringCallback | None = None,
) -> Trainer:
    """Build a trial's trainer. The candidate's own callbacks come after `spill` and before `measuring`."""
    builder.set_up(loaded.model)
    args = builder.arguments(output_dir=str(job.scratch), seed=job.context.workload.seed, **_TRIAL_ARGUMENTS)
    callbacks = [callback for callback in (spill, *builder.callbacks(), measuring) if callback is not None]
    trainer = builder.trial_trainer(loaded.model, args, callbacks, loaded.weigh_labels)
    trainer.remove_callback(PrinterCallback)
    if builder.candidate.precompute_ref_log_probs:
        as_if_precomputed(trainer)
    return trainer


@contextlib.contextmanager
def _as_if_mapping_the_weights(job: Job) -> Iterator[None]:
    """Hold as much memory as the weights' file would, while a model with random weights is loaded.

    On a CPU, the user's run maps that file beside the model, unless it can use the file as it is.
    """
    workload = job.context.workload
    candidate = job.candidate
    shares_the_budget = not job.context.device.type.has_own_memory
    has_file = workload.location and not os.path.isabs(workload.location)
    if shares_the_budget and has_file and workload.weights == "random":
        saved = getattr(torch, workload.saved_dtype or "bfloat16", torch.float32)
        if candidate.method == "qlora" or DTYPES[candidate.dtype] != saved:
            _file = torch.ones(job.context.model.parameters, dtype=saved)
    yield
