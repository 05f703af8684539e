"""Right gradients under accumulation, for models that ignore the label count that Trainer hands them.

Such a model returns the mean over its own micro-batch. Trainer either sums those means, which multiplies the
gradient by the accumulation, or averages them, which weighs short and long rows alike.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autofit.data.examples.shapes import IGNORED
from autofit.hf.trainer import guesses_shifted_labels
from autofit.hf.trl import metrics_logged_as_one_batch


class LabelWeighting:
    """Weighs each micro-batch's mean loss by its share of the step's labels."""

    def __init__(self, shifts_labels: bool) -> None:
        self.shifts_labels = shifts_labels
        self._mean_count = torch.ones(())

    def begin_step(self, batches: Sequence[Any], accelerator: Any) -> None:
        total = sum(count_labels(batch, self.shifts_labels) for batch in batches)
        mean = torch.as_tensor(total / max(len(batches), 1), dtype=torch.float32)
        if accelerator.num_processes > 1:  # Ranks' gradients are averaged, so their counts are too.
            mean = accelerator.reduce(mean.to(accelerator.device), "mean")
        self._mean_count = mean.clamp(min=1e-9)

    def share_of(self, batch: Any) -> Tensor:
        """Return the batch's labels over those of the step's mean micro-batch."""
        return count_labels(batch, self.shifts_labels) / self._mean_count


def count_labels(batch: Any, shifts_labels: bool) -> Tensor:
    """A model that shifts its labels never scores the first. In a batch without labels, each row counts alike."""
    if "labels" not in batch:
        return torch.tensor(len(batch["input_ids"]))
    labels = batch["labels"][..., 1:] if shifts_labels else batch["labels"]
    return labels.ne(IGNORED).sum()


def trainer_shifts_labels(trainer: Any) -> bool:
    """Return what the label weighting found of the trainer's model, or else Trainer's own guess."""
    weighting = getattr(trainer, "label_weighting", None)
    if weighting is not None:
        return weighting.shifts_labels
    return guesses_shifted_labels(trainer)


def metrics_weighed_by_labels(trainer: Any, mode: str) -> contextlib.AbstractContextManager[Callable[[Any], None]]:
    """TRL gives each pass's metrics the same weight. With sorted rows, that would favour the short ones."""
    shifts_labels = trainer_shifts_labels(trainer)
    return metrics_logged_as_one_batch(trainer, mode, weight_of=lambda batch: int(count_labels(batch, shifts_labels)))
