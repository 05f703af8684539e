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
        enter: Callable[[str], None],
        pad_above_bytes: float,
        repeats: bool,
        reference: ReferenceLayer | None = None,
    ) -> None:
        """A padded step is left out while the peak is below `pad_above_bytes`. `repeats` is for short timed steps."""
        self._pad_above_bytes, self._least_seconds = pad_above_bytes, MIN_TIMED_SECONDS * repeats
        self._builder, self._device, self._enter = builder, device, enter
        self._skipped, self._unverified = 0, builder.audited_appliers()
        self._micro_batch_ends: list[float] = []
        self._step_seconds: list[float] = []
        self._timed_seconds = self._began = 0.0
        self._audit, self._is_audited = contextlib.ExitStack(), False
        self._peak_before_evaluation = Peak(0)
        self._reference = reference

        self.gradient_bytes = self.optimizer_bytes = 0
        self.seconds_before_training = 0.0
        """A step's share of work that is done once."""
        self.training_seconds = self.compile_seconds = 0.0
        self.peak_before_padding: Peak | None = None

    @property
    def step_seconds(self) -> float | None:
        """One optimizer step at the effective batch, composed from the timed ones."""
        if not self._step_seconds:
            return None
        # A neighbour only adds time, so the least is the truest. The reference's time is a mean, though.
        return self.seconds_before_training + (statistics.fmean if self._reference else min)(self._step_seconds)

    @property
    def reference_seconds(self) -> float | None:
        return self._reference.seconds / self._reference.passes if self._reference else None

    def peak(self) -> Peak:
        """Over the whole trial, less the evaluation batches that were given up."""
        return self._device.peak().at_least(self._peak_before_evaluation)

    def train(
        self, trainer: Trainer, steps: list[Step], rows: FullRows | SampledRows, evaluator: Evaluator | None
    ) -> None:
        self._trainer, self._rows, self._evaluator = trainer, rows, evaluator
        self._steps, self._step = list(steps), steps[0]
        rows.serve(self._step, min(self._builder.candidate.accumulation, 2))
        train_on(trainer, rows)
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, LisaCallback):
                callback.draw = lambda *_: list(self._step.draw)  # type: ignore[method-assign]
        training_step, backward = trainer.training_step, trainer.accelerator.backward

        def watched_step(*args: Any, **kwargs: Any) -> torch.Tensor:
            self._enter("forward")
            if not self._is_audited and len(self._micro_batch_ends) >= self._step.short_passes:
                self._is_audited = True
                self._audit.enter_context(auditing(self._builder, self._trainer))
            loss = training_step(*args, **kwargs)
            self._after_micro_batch(loss.item())
            return loss

        def watched_backward(*args: Any, **kwargs: Any) -> None:
            self._enter("backward")
            backward(*args, **kwargs)

        trainer.training_step, trainer.accelerator.backward = watched_step, watched_backward
        with self._audit:
            trainer.train()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._step = self._steps[0]
        args.gradient_accumulation_steps = min(self._builder.candidate.accumulation, 1 + self._step.accumulates)
        self._rows.serve(self._step, args.gradient_accumulation_steps)
        if self._step.is_padded and self.peak_before_padding is None:
            self.peak_before_padding = self.peak()
        self._micro_batch_ends = []
        self._began = self._now()

    def _after_micro_batch(self, loss: float) -> None:
        ends = self._micro_batch_ends
        ends.append(self._now())
        if self._reference and self._step.is_timed:
            self._reference.run_after(ends[-1] - [self._began, *ends][-2])
        self._builder.check_loss(loss)
        self._audit.close()
        if not self._step.is_timed:
            held = sum(local_bytes(p.grad) for p in self._trainer.model.parameters() if p.grad is not None)
            self.gradient_bytes = max(self.gradient_bytes, held)
        if len(self._micro_batch_ends) == self._trainer.args.gradient_accumulation_steps:
            self._enter("optimizer")

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        seconds = self._now() - self._began
        self.training_seconds += seconds
        if self._trainer.accelerator.optimizer_step_was_skipped:  # It created no state, so it does not count.
            self._skipped += 1
            if self._skipped > MAX_SKIPPED_STEPS:
                raise KnobHadNoEffect("fp16 gradients overflow at every loss scale")
            return
        self._steps.pop(0)
        if self._step.is_timed:
            self._record_time(seconds)
        else:
            self._inspect_optimizer()
            if self._builder.candidate.compile and self._step.accumulates and not self.compile_seconds:
                self.compile_seconds, self.training_seconds = seconds, self.training_seconds - seconds
        if self.compile_seconds or not self._builder.candidate.compile:
            while self._unverified:
                self._unverified.pop().verify_step(self._builder, self._trainer)
        if self._step.evaluates_and_saves:
            self._evaluate()
            self._enter("save")
            control.should_save = self._builder.workload.owner.saves
            checkpoint = Path(args.output_dir) / f"checkpoint-{state.global_step}"
            _discard_optimizer_file(checkpoint)
            state.best_model_checkpoint = str(checkpoint) if args.load_best_model_at_end else None
        if self._steps and self._steps[0].is_padded and self._of_all_ranks(self.peak().total) < self._pad_above_bytes:
            self._steps.pop(0)
        control.should_training_stop = not self._steps
        if control.should_training_stop and state.best_model_checkpoint:
            self._enter("reload")

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Keep every rank in the save until rank 0 has written. One that went on would be timed as a hung step."""
        self._trainer.accelerator.wait_for_everyone()

    def _evaluate(self) -> None:
        if self._evaluator is not None:
            self._enter("evaluation")
            self._peak_before_evaluation = self.peak()
            self._evaluator.run(self._trainer)

    def _record_time(self, seconds: float) -> None:
        ends = self._micro_batch_ends
        # The second micro-batch adds to existing gradients, as all the later ones in a real step do.
        remaining = self._builder.candidate.accumulation - len(ends)
        each = ends[-1] - ends[0]
        if self._builder.candidate.parallel == "ddp":  # There only a step's last one exchanges gradients.
            each = min(each, ends[0] - self._began)
        if self._step.is_timed_by_last_pass:
            batches = self._builder.candidate.accumulation * each
        else:
            batches = ends[-1] - self._began + remaining * each
        optimizer = seconds - (ends[-1] - self._began)
        self._step_seconds.append(batches / self._rows.relative_size + optimizer)
        self._timed_seconds += self._of_all_ranks(seconds)
        if self._timed_seconds < self._least_seconds and len(self._step_seconds) < MAX_TIMED_STEPS:
            self._steps.insert(0, self._step._replace(evaluates_and_saves=False))

    def _inspect_optimizer(self) -> None:
        self.optimizer_bytes = max(self.optimizer_bytes, state_bytes(self._trainer.optimizer))

    def _of_all_ranks(self, value: float) -> float:
        return largest_of_all_ranks(value, self._device.kind)

    def _now(self) -> float:
        self._device.synchronize()
        return time.perf_counter() - (self._reference.seconds if self._reference else 0)


def _discard_optimizer_file(checkpoint: Path) -> None:
    """The optimizer is serialised as in any save, but its tens of gigabytes need not reach the disk."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    for name in ("optimizer.pt", "optimizer.bin"):
        with contextlib.suppress(FileExistsError):  # Another rank was first.
            (checkpoint / name).symlink_to(os.devnull)
