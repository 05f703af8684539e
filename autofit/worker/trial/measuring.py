"""Leads the real Trainer through a trial's steps, and takes the times and the peak along the way."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from autofit.devices.protocol import Device, Peak
from autofit.devices.ranks import largest_of_all_ranks, local_bytes
from autofit.errors import KnobHadNoEffect
from autofit.hf.trainer import train_on
from autofit.searching.schedule import Step
from autofit.techniques.lisa import LisaCallback
from autofit.techniques.optimizer import state_bytes
from autofit.trainers.builder import Builder
from autofit.worker.trial.audit import auditing
from autofit.worker.trial.evaluation import Evaluator
from autofit.worker.trial.pace import ReferenceLayer
from autofit.worker.trial.rollout import RolloutSizer
from autofit.worker.trial.rows import FullRows, SampledRows

MIN_TIMED_SECONDS = 0.5
MAX_TIMED_STEPS = 5
MAX_SKIPPED_STEPS = 24
"""The fp16 loss scale halves at each skipped step, from 2**16."""


class MeasuringCallback(TrainerCallback):
    """Each step is an epoch of its own, of one or two micro-batches. The loop itself is Trainer's, unchanged."""

    def __init__(
        self,
        builder: Builder,
        device: Device,
        *,
        enter_phase: Callable[[str], None],
        pad_above_bytes: float,
        speed_counts: bool,
        reference: ReferenceLayer | None = None,
    ) -> None:
        """A padded step is left out while the peak is below `pad_above_bytes`.

        If `speed_counts`, a short timed step is repeated until there is enough time to go by.
        """
        self._builder = builder
        self._device = device
        self._enter_phase = enter_phase
        self._pad_above_bytes = pad_above_bytes
        self._least_timed_seconds = MIN_TIMED_SECONDS if speed_counts else 0.0
        self._reference = reference

        self._audit = contextlib.ExitStack()
        self._is_audited = False
        self._unverified_appliers = builder.audited_appliers()

        self._step_began = 0.0
        self._micro_batch_ends: list[float] = []
        self._step_seconds: list[float] = []
        self._timed_seconds = 0.0
        self._skipped_steps = 0
        self._peak_before_evaluation = Peak(0)

        self.gradient_bytes = 0
        self.optimizer_bytes = 0
        self.seconds_before_training = 0.0
        """A step's share of work that is done once."""
        self.training_seconds = 0.0
        self.compile_seconds = 0.0
        self.peak_before_padding: Peak | None = None

    @property
    def step_seconds(self) -> float | None:
        """The time of one optimizer step at the effective batch, composed from the timed ones."""
        if not self._step_seconds:
            return None
        if self._reference:  # It will be compared with the reference's time, which is a mean.
            return self.seconds_before_training + statistics.fmean(self._step_seconds)
        # A neighbour only adds time, so the least is the truest.
        return self.seconds_before_training + min(self._step_seconds)

    @property
    def reference_seconds(self) -> float | None:
        return self._reference.seconds / self._reference.passes if self._reference else None

    def peak(self) -> Peak:
        """Return the peak of the whole trial, without the evaluation batches that were given up."""
        return self._device.peak().at_least(self._peak_before_evaluation)

    def train(
        self,
        trainer: Trainer,
        steps: list[Step],
        rows: FullRows | SampledRows,
        evaluator: Evaluator | RolloutSizer | None,
    ) -> None:
        self._trainer = trainer
        self._rows = rows
        self._evaluator = evaluator
        self._steps_left = list(steps)
        self._step = steps[0]
        rows.serve(self._step, micro_batches=min(self._builder.candidate.accumulation, 2))
        train_on(trainer, rows)
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, LisaCallback):
                callback.draw = lambda *_: list(self._step.draw)  # type: ignore[method-assign]
        self._watch_passes(trainer)
        with self._audit:
            trainer.train()

    def _watch_passes(self, trainer: Trainer) -> None:
        """Wrap the trainer's forward and backward pass, for which Trainer has no callback."""
        training_step = trainer.training_step
        backward = trainer.accelerator.backward

        def watched_step(*args: Any, **kwargs: Any) -> torch.Tensor:
            self._enter_phase("forward")
            if not self._is_audited and len(self._micro_batch_ends) >= self._step.short_passes:
                self._is_audited = True
                self._audit.enter_context(auditing(self._builder, self._trainer))
            loss = training_step(*args, **kwargs)
            self._after_micro_batch(loss.item())
            return loss

        def watched_backward(*args: Any, **kwargs: Any) -> None:
            self._enter_phase("backward")
            backward(*args, **kwargs)

        trainer.training_step = watched_step
        trainer.accelerator.backward = watched_backward

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._step = self._steps_left[0]
        most_micro_batches = 2 if self._step.accumulates else 1
        args.gradient_accumulation_steps = min(self._builder.candidate.accumulation, most_micro_batches)
        self._rows.serve(self._step, micro_batches=args.gradient_accumulation_steps)
        if self._step.is_padded and self.peak_before_padding is None:
            self.peak_before_padding = self.peak()
        self._micro_batch_ends = []
        self._step_began = self._now()

    def _after_micro_batch(self, loss: float) -> None:
        ends = self._micro_batch_ends
        ends.append(self._now())
        if self._reference and self._step.is_timed:
            began = ends[-2] if len(ends) > 1 else self._step_began
            self._reference.run_after(ends[-1] - began)
        self._builder.check_loss(loss)
        self._audit.close()
        if not self._step.is_timed:
            held = sum(local_bytes(p.grad) for p in self._trainer.model.parameters() if p.grad is not None)
            self.gradient_bytes = max(self.gradient_bytes, held)
        if len(ends) == self._trainer.args.gradient_accumulation_steps:
            self._enter_phase("optimizer")

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        seconds = self._now() - self._step_began
        self.training_seconds += seconds
        if self._trainer.accelerator.optimizer_step_was_skipped:  # It created no state, so it runs again.
            self._skipped_steps += 1
            if self._skipped_steps > MAX_SKIPPED_STEPS:
                raise KnobHadNoEffect("fp16 gradients overflow at every loss scale")
            return

        self._steps_left.pop(0)
        if self._step.is_timed:
            self._record_timed_step(seconds)
        else:
            self._record_untimed_step(seconds)
        self._verify_knobs()
        if self._step.evaluates_and_saves:
            self._evaluate()
            self._ask_for_save(args, state, control)
        self._skip_needless_padded_step()

        control.should_training_stop = not self._steps_left
        if control.should_training_stop and state.best_model_checkpoint:
            self._enter_phase("reload")

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Keep every rank in the save until rank 0 has written. One that went on would be timed as a hung step."""
        self._trainer.accelerator.wait_for_everyone()

    def _record_timed_step(self, seconds: float) -> None:
        """Scale the step up to the effective batch, and queue it again if too little has been timed."""
        optimizer_seconds = seconds - (self._micro_batch_ends[-1] - self._step_began)
        self._step_seconds.append(self._seconds_of_all_passes() / self._rows.relative_size + optimizer_seconds)
        self._timed_seconds += largest_of_all_ranks(seconds, self._device.kind)
        if self._timed_seconds < self._least_timed_seconds and len(self._step_seconds) < MAX_TIMED_STEPS:
            self._steps_left.insert(0, self._step._replace(evaluates_and_saves=False))

    def _seconds_of_all_passes(self) -> float:
        """Estimate the time of all of a real step's micro-batches from the one or two that just ran."""
        candidate = self._builder.candidate
        ends = self._micro_batch_ends
        # The second micro-batch adds to existing gradients, as all the later ones in a real step do.
        each_later = ends[-1] - ends[0]
        if candidate.parallel == "ddp":  # There only a step's last one exchanges gradients.
            each_later = min(each_later, ends[0] - self._step_began)
        if self._step.is_timed_by_last_pass:
            return candidate.accumulation * each_later
        not_run = candidate.accumulation - len(ends)
        return ends[-1] - self._step_began + not_run * each_later

    def _record_untimed_step(self, seconds: float) -> None:
        self.optimizer_bytes = max(self.optimizer_bytes, state_bytes(self._trainer.optimizer))
        has_just_compiled = self._builder.candidate.compile and self._step.accumulates and not self.compile_seconds
        if has_just_compiled:
            self.compile_seconds = seconds
            self.training_seconds -= seconds

    def _verify_knobs(self) -> None:
        """Have each knob check its effect once, after the first step that runs as the later ones will."""
        if self._builder.candidate.compile and not self.compile_seconds:
            return
        while self._unverified_appliers:
            self._unverified_appliers.pop().verify_step(self._builder, self._trainer)

    def _evaluate(self) -> None:
        if self._evaluator is not None:
            self._enter_phase("evaluation")
            self._peak_before_evaluation = self.peak()
            if earlier_peak := self._evaluator.run(self._trainer):  # One that the device has forgotten since.
                self._peak_before_evaluation = self._peak_before_evaluation.at_least(earlier_peak)

    def _ask_for_save(self, args: Any, state: Any, control: Any) -> None:
        """Have Trainer save a checkpoint after this step, and load it at the end if the user's run would."""
        self._enter_phase("save")
        control.should_save = self._builder.workload.owner.saves
        checkpoint = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        _discard_optimizer_file(checkpoint)
        state.best_model_checkpoint = str(checkpoint) if args.load_best_model_at_end else None

    def _skip_needless_padded_step(self) -> None:
        if self._steps_left and self._steps_left[0].is_padded:
            peak_bytes = largest_of_all_ranks(self.peak().total, self._device.kind)
            if peak_bytes < self._pad_above_bytes:
                self._steps_left.pop(0)

    def _now(self) -> float:
        """Read a clock that waits for the device, and stands still while the reference layer runs."""
        self._device.synchronize()
        return time.perf_counter() - (self._reference.seconds if self._reference else 0)


def _discard_optimizer_file(checkpoint: Path) -> None:
    """The optimizer is serialised as in any save, but its tens of gigabytes need not reach the disk."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    for name in ("optimizer.pt", "optimizer.bin"):
        with contextlib.suppress(FileExistsError):  # Another rank was first.
            (checkpoint / name).symlink_to(os.devnull)
