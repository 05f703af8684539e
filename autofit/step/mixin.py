"""The one Trainer mixin that autofit adds. It decides which passes a step makes, and what each weighs.

Trainer still counts its own micro-batches, so steps, schedule, logs, checkpoints and resuming do not change. Under
dynamic batching, all of a step's passes run when its last micro-batch comes up.
"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from transformers import Trainer

from autofit.hf.checkpointing import checkpointing_kept
from autofit.models.layers import base_model
from autofit.step.dynamic_batching import DynamicBatcher, Pass
from autofit.step.evaluation import Prediction, can_regroup_evaluation, predict_in_groups
from autofit.step.weighting import LabelWeighting, metrics_weighed_by_labels, trainer_shifts_labels

_TrainerBase = Trainer if TYPE_CHECKING else object


class StepMixin(_TrainerBase):  # type: ignore[misc, valid-type]
    """Each part is off until it is set, and then the trainer behaves as its own class does."""

    dynamic_batcher: DynamicBatcher | None = None
    label_weighting: LabelWeighting | None = None
    keeps_checkpointing = False
    """Whether to restore each layer's checkpointing after a reference model's pass."""

    _step_batches: Sequence[Any] = ()
    _batches_seen = 0

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Trainer calls this once at the start of each step, for all of its micro-batches."""
        batches, label_count = super().get_batch_samples(*args, **kwargs)
        self._step_batches = batches if self.dynamic_batcher else ()
        self._batches_seen = 0
        if self.label_weighting is None:
            return batches, label_count
        self.label_weighting.begin_step(batches, self.accelerator)
        return batches, None  # With no count, Trainer divides each loss by the number of micro-batches.

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Trainer calls this for each micro-batch, to run its forward and backward pass."""
        batcher, batches = self.dynamic_batcher, self._step_batches
        if batcher is None or not batches or inputs is not batches[self._batches_seen]:
            return super().training_step(model, inputs, *args, **kwargs)

        loss = torch.zeros((), device=self.args.device)
        self._batches_seen += 1
        if self._batches_seen < len(batches):
            return loss
        self._step_batches = ()

        passes = batcher.passes(batches, self.accelerator)
        if passes is None:
            for number, batch in enumerate(batches, start=1):
                with self._syncing(model, is_last=number == len(batches)):
                    loss += super().training_step(model, batch, *args, **kwargs)
            return loss

        with metrics_weighed_by_labels(self, "train") as count_labels:
            for number, each in enumerate(passes, start=1):
                with self._syncing(model, is_last=number == len(passes)), batcher.running(each) as batch:
                    count_labels(batch)
                    self._weigh_by_rows(each, passes)
                    loss += super().training_step(model, batch, *args, **kwargs)
        self.current_gradient_accumulation_steps: float = len(batches)
        return loss

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        weighting = self.label_weighting if torch.is_grad_enabled() else None  # An evaluation is not weighed.
        share = weighting.share_of(inputs) if weighting else None  # Before the loss, which may pop the labels.
        with checkpointing_kept(base_model(self.model)) if self.keeps_checkpointing else contextlib.nullcontext():
            loss = super().compute_loss(model, inputs, *args, **kwargs)
        if share is None:
            return loss
        return torch.where(share > 0, loss, 0) * share  # The mean over no labels is NaN, and its gradient is zero.

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Prediction:
        own_step = super().prediction_step

        def predict(batch: Any) -> Prediction:
            return own_step(model, batch, prediction_loss_only, *args, **kwargs)

        if self.dynamic_batcher is None or not can_regroup_evaluation(self, inputs, prediction_loss_only):
            return predict(inputs)
        return predict_in_groups(self, predict, inputs, prediction_loss_only)

    def _syncing(self, model: nn.Module, is_last: bool) -> contextlib.AbstractContextManager[object]:
        """Have the ranks reduce their gradients after a step's last pass only."""
        if is_last or self.accelerator.num_processes == 1:
            return contextlib.nullcontext()
        return self.accelerator.no_sync(model)

    def _weigh_by_rows(self, current: Pass, passes: list[Pass]) -> None:
        """Set what Trainer divides a mean loss by. A loss that is weighed by its labels needs nothing."""
        if self.label_weighting is None:
            step_rows = sum(len(each.rows) for each in passes)
            self.current_gradient_accumulation_steps = step_rows / len(current.rows)


def with_step_mixin(trainer: Trainer) -> StepMixin:
    """Put the mixin in front of the trainer's own class, once, and return the trainer."""
    if not isinstance(trainer, StepMixin):
        own_class = type(trainer)
        trainer.__class__ = type(own_class.__name__, (StepMixin, own_class), {"__module__": __name__})
    return cast(StepMixin, trainer)


def install_label_weighting(trainer: Trainer, shifts_labels: bool | None = None) -> None:
    """By default, Trainer's own guess says whether the model shifts its labels."""
    if shifts_labels is None:
        shifts_labels = trainer_shifts_labels(trainer)
    step = with_step_mixin(trainer)
    if step.label_weighting is None:
        step.label_weighting = LabelWeighting(shifts_labels)


def install_dynamic_batcher(trainer: Trainer, batcher: DynamicBatcher | None) -> None:
    """None removes the one that an earlier winner gave it."""
    if batcher is not None or isinstance(trainer, StepMixin):
        with_step_mixin(trainer).dynamic_batcher = batcher
