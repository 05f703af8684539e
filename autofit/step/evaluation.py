"""Dynamic batching of an evaluation's batch: the same loss and predictions, with less padding."""

from collections.abc import Callable
from typing import Any

import torch

from autofit.step.metrics import metrics_weighed_by_labels
from autofit.step.users_code import own_loss_of
from autofit.step.weighting import count_labels, trainer_shifts_labels

Prediction = tuple[Any, Any, Any]
"""The loss, the logits and the labels, as `Trainer.prediction_step` returns them."""


def can_regroup_evaluation(trainer: Any, inputs: Any, is_loss_only: bool) -> bool:
    """Groups add up under a stock loss, which is a mean over the labels, if each row has one prediction at most."""
    if trainer.accelerator.num_processes > 1 or trainer.label_names != ["labels"] or own_loss_of(trainer):
        return False
    if not torch.is_tensor(inputs.get("labels")):
        return False
    if inputs["labels"].ndim == 1:
        return True
    is_weighed = trainer.label_weighting is not None or trainer.splitter.weighs_by_labels
    return is_loss_only and (is_weighed or trainer.model_accepts_loss_kwargs)


def predict_in_groups(
    trainer: Any, predict: Callable[[Any], Prediction], inputs: Any, is_loss_only: bool
) -> Prediction:
    batcher = trainer.splitter.batcher
    device = trainer.args.device
    rows = batcher.rows_of([inputs])
    groups = batcher.for_evaluation(rows) if rows else []
    if len(groups) < 2:
        return predict(inputs)

    batches = [batcher.regrouper.padded([rows[place] for place in group.rows]) for group in groups]
    shifts_labels = trainer_shifts_labels(trainer)
    counts = torch.stack([count_labels(batch, shifts_labels) for batch in batches]).to(device)
    predictions = []
    with metrics_weighed_by_labels(trainer, "eval") as count_labels_of:
        for batch in batches:
            count_labels_of(batch)
            predictions.append(predict(batch))
    losses, logits, _ = zip(*predictions, strict=True)
    loss = (torch.stack(losses).where(counts > 0, 0) * counts).sum() / counts.sum()
    if is_loss_only:
        return loss, None, None

    if not all(torch.is_tensor(each) and each.ndim == 2 for each in logits):  # Hidden states came along, say.
        return predict(inputs)
    original_order = torch.tensor([place for group in groups for place in group.rows]).argsort()
    return loss, torch.cat(logits)[original_order], inputs["labels"].to(device)
