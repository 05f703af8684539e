"""A Trainer that runs each step as its plan says.

Trainer still counts its own micro-batches, so steps, schedule, logs, checkpoints and resuming do not change. All of a
step's passes run when its last micro-batch comes up.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from autofit.data.shapes import IGNORED
from autofit.training.accumulation import LabelWeighting
from autofit.training.step_planner import Pass, StepPlanner

_OF_LIBRARIES = ("transformers.", "trl.", "autofit.")


class PlannedSteps:
    """A Trainer mixin."""

    accelerator: Any
    args: Any
    label_names: list[str]
    model_accepts_loss_kwargs: bool
    current_gradient_accumulation_steps: float
    step_planner: StepPlanner | None = None
    _step_batches: Sequence[Any] = ()
    _batches_seen = 0

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, label_count = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        self._step_batches, self._batches_seen = batches if self.step_planner else (), 0
        return batches, label_count

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        planner, batches = self.step_planner, self._step_batches
        if planner is None or not batches or inputs is not batches[self._batches_seen]:
            return super().training_step(model, inputs, *args, **kwargs)  # type: ignore[misc]
        loss = torch.zeros((), device=self.args.device)
        self._batches_seen += 1
        if self._batches_seen < len(batches):
            return loss
        self._step_batches = ()
        passes = planner.passes(batches, self.accelerator)
        try:
            for index in range(count := len(passes or batches)):
                with contextlib.ExitStack() as stack:
                    if index < count - 1 and self.accelerator.num_processes > 1:
                        stack.enter_context(self.accelerator.no_sync(model))
                    batch = stack.enter_context(planner.running(passes[index])) if passes else batches[index]
                    if passes:
                        self._weigh_by_rows(passes[index], passes)
                    loss += super().training_step(model, batch, *args, **kwargs)  # type: ignore[misc]
        finally:
            self.current_gradient_accumulation_steps = len(batches)
        return loss

    def _weigh_by_rows(self, each: Pass, passes: list[Pass]) -> None:
        """Trainer divides a mean loss by this. A loss that is weighed by its labels needs nothing."""
        if not isinstance(self, LabelWeighting):
            self.current_gradient_accumulation_steps = sum(len(rows) for rows, _ in passes) / len(each.rows)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        def predict(batch: Any) -> tuple[Any, Any, Any]:
            step = super(PlannedSteps, self).prediction_step  # type: ignore[misc]
            return step(model, batch, prediction_loss_only, *args, **kwargs)

        planner = self.step_planner if self._evaluation_adds_up(inputs, prediction_loss_only) else None
        rows = planner and planner.regrouper.rows_of([inputs])
        if not (planner and rows) or len(groups := planner.for_evaluation(rows)) == 1:
            return predict(inputs)
        batches = [planner.regrouper.padded([rows[place] for place in group.rows]) for group in groups]
        counts = torch.stack([self._labels_in(batch) for batch in batches]).to(self.args.device)
        losses, logits, _ = zip(*map(predict, batches), strict=True)
        loss = (torch.stack(losses).where(counts > 0, 0) * counts).sum() / counts.sum()
        if prediction_loss_only:
            return loss, None, None
        if not all(torch.is_tensor(each) and each.ndim == 2 for each in logits):  # Hidden states came along, say.
            return predict(inputs)
        order = torch.tensor([place for group in groups for place in group.rows]).argsort()
        return loss, torch.cat(logits)[order], inputs["labels"].to(self.args.device)

    def _evaluation_adds_up(self, inputs: Any, is_loss_only: bool) -> bool:
        """For a stock loss, which is a mean over the labels, and for predictions of which each row has one."""
        if self.accelerator.num_processes > 1 or self.label_names != ["labels"] or "labels" not in inputs:
            return False
        weighs_labels = isinstance(self, LabelWeighting) or self.model_accepts_loss_kwargs or inputs["labels"].ndim == 1
        return weighs_labels and not own_loss_of(self) and (is_loss_only or inputs["labels"].ndim == 1)

    def _labels_in(self, batch: Any) -> torch.Tensor:
        shifts = getattr(self, "shifts_labels", getattr(self, "_loss_shifts_labels", False))
        return (batch["labels"][..., 1:] if shifts else batch["labels"]).ne(IGNORED).sum()


def own_loss_of(trainer: Any) -> str | None:
    """The part of a trainer through which the user's own code shapes the loss."""
    function = trainer.compute_loss_func
    if function and not str(getattr(function, "__module__", "")).startswith(_OF_LIBRARIES):
        return "compute_loss_func"
    own = (kind for kind in type(trainer).__mro__ if not kind.__module__.startswith(_OF_LIBRARIES))
    methods = ("compute_loss", "training_step", "prediction_step")
    return next((f"{kind.__name__}.{name}" for kind in own for name in methods if name in vars(kind)), None)


def install_planner(trainer: Trainer, planner: StepPlanner | None) -> None:
    if planner and not isinstance(trainer, PlannedSteps):
        trainer.__class__ = type(type(trainer).__name__, (PlannedSteps, type(trainer)), {"__module__": __name__})
    if isinstance(trainer, PlannedSteps):
        trainer.step_planner = planner
