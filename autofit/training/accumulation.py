"""Right gradients under accumulation, for models that ignore the label count that Trainer hands them.

Such a model returns the mean over its own micro-batch. Trainer either sums those means, which multiplies the
gradient by the accumulation, or averages them, which weighs short and long rows alike.
"""

from typing import Any

import torch
from torch import nn
from transformers import Trainer

from autofit.training.chunked_loss import IGNORED
from autofit.training.data import RandomRows
from autofit.workload.workload import Workload


def ignores_label_count(model: nn.Module, workload: Workload) -> bool:
    """Asks the model itself, on one short row: does its loss change with `num_items_in_batch`?"""
    short = workload.model_copy(update={"seq": min(workload.seq, 8), "target_seq": workload.target_seq and 2})
    row = {name: values[None].to(model.device) for name, values in RandomRows(short, model.config, 1)[0].items()}
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), _autocast_for(model):
            losses = [model(**row, num_items_in_batch=count).loss for count in (1, 1000)]
    except TypeError:  # Its forward does not take the count at all.
        return True
    finally:
        model.train(was_training)
    return bool(losses[0].abs() <= 2 * losses[1].abs())


def _autocast_for(model: nn.Module) -> torch.autocast:
    """Under fp16 an fp32 head sits on fp16 weights, and only autocast lets it run."""
    return torch.autocast(model.device.type, torch.float16, enabled=model.device.type == "cuda" and _has_fp16(model))


def _has_fp16(model: nn.Module) -> bool:
    return any(parameter.dtype == torch.float16 for parameter in model.parameters())


class LabelWeighting:
    """A Trainer mixin that weighs each micro-batch's mean loss by its share of the step's labels."""

    model_accepts_loss_kwargs: bool
    shifts_labels = False

    def _count_labels(self, batch: dict[str, Any]) -> torch.Tensor:
        labels = batch["labels"]
        return (labels[..., 1:] if self.shifts_labels else labels).ne(IGNORED).sum()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], None]:
        batches, _ = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        self._mean_label_count = sum(map(self._count_labels, batches)) / max(len(batches), 1)
        # With no count, Trainer divides each loss by the number of micro-batches in the step.
        return batches, None

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
        count = self._count_labels(inputs)
        loss = super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
        # The mean over no labels is NaN, and its gradient is zero.
        return torch.where(count > 0, loss, 0) * (count / torch.as_tensor(self._mean_label_count).clamp(min=1e-9))


def with_label_weighting(trainer_class: type[Trainer], workload: Workload) -> type[Trainer]:
    attributes = {"shifts_labels": workload.task == "causal-lm"}
    return type(trainer_class.__name__, (LabelWeighting, trainer_class), attributes)
