"""Right gradients under accumulation, for models that ignore the label count that Trainer hands them.

Such a model returns the mean over its own micro-batch. Trainer either sums those means, which multiplies the
gradient by the accumulation, or averages them, which weighs short and long rows alike.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from autofit.data.examples.shapes import IGNORED
from autofit.hf.trainer import guesses_shifted_labels


class LabelWeighting:
    """Weighs a batch's mean loss by its labels, over those of one of Trainer's micro-batches."""

    def __init__(self, shifts_labels: bool, batch_labels: int = 1) -> None:
        self.shifts_labels = shifts_labels
        self._mean_count = torch.tensor(float(batch_labels))

    def begin_step(self, batches: Sequence[Any], accelerator: Any) -> None:
        """Weigh by the step's mean micro-batch, which gives every label of the step the same weight."""
        total = sum(count_labels(batch, self.shifts_labels) for batch in batches)
        mean = torch.as_tensor(total / max(len(batches), 1), dtype=torch.float32)
        if accelerator.num_processes > 1:  # Ranks' gradients are averaged, so their counts are too.
            mean = accelerator.reduce(mean.to(accelerator.device), "mean")
        self._mean_count = mean.clamp(min=1e-9)

    def share_of(self, batch: Any) -> Tensor:
        return count_labels(batch, self.shifts_labels) / self._mean_count


def weighed(loss: Any, share: Tensor) -> Any:
    """Multiply what `compute_loss` returned, with the model's outputs or without, by this share."""
    if isinstance(loss, tuple):
        return weighed(loss[0], share), *loss[1:]
    return torch.where(share > 0, loss, 0) * share  # The mean over no labels is NaN, and its gradient is zero.


def has_labels(batch: Any) -> bool:
    return isinstance(batch, Mapping) and torch.is_tensor(batch.get("labels"))


def count_labels(batch: Any, shifts_labels: bool) -> Tensor:
    """A model that shifts its labels never scores the first. In a batch without labels, each row counts alike."""
    if not has_labels(batch):
        return torch.tensor(first_dimension(batch))
    labels = batch["labels"][..., 1:] if shifts_labels else batch["labels"]
    return labels.ne(IGNORED).sum()


def first_dimension(batch: Any) -> int:
    """Return the number of sequences in a batch, or else the length of its first tensor."""
    if isinstance(batch, Mapping):
        batch = batch.get("input_ids", dict(batch))
    return next((len(leaf) for leaf in tree_leaves(batch) if torch.is_tensor(leaf) and leaf.ndim), 0)


def trainer_shifts_labels(trainer: Any) -> bool:
    """Return what autofit found of the trainer's model, or else Trainer's own guess."""
    for name in ("label_weighting", "splitter"):
        if (part := getattr(trainer, name, None)) is not None:
            return part.shifts_labels
    return guesses_shifted_labels(trainer)
