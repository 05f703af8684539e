"""Whether a user's trainer gives one gradient, however a step's rows are split into micro-batches."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from autofit.data.sample import Sample
from autofit.data.shapes import IGNORED
from autofit.worker.rows import last_tokens

TOLERANCE = 0.05
"""Above half precision's rounding, and far below a wrong scale or rows that are weighed wrongly."""
_LENGTHS = (24, 8, 16, 12)
_WATCHED_TENSORS = 4
_LARGEST_WATCHED = 2**24


def splits_exactly(trainer: Trainer, sample: Sample) -> bool:
    """Runs the trainer's own step on a few short rows: once together, and once one by one."""
    collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
    rows = [last_tokens(kept.row, length) for kept, length in zip(_varied(sample), _LENGTHS, strict=True)]
    try:
        whole = dict(collate(rows))
    except (ValueError, RuntimeError):  # The default collator, among others, takes rows of one length only.
        shortest = min(len(row["input_ids"]) for row in rows)
        whole = dict(collate(rows := [last_tokens(row, shortest) for row in rows]))
    if all(torch.is_tensor(values) and values.shape[:1] == (len(rows),) for values in whole.values()):
        # Sliced rather than collated again, because a collator may mask at random.
        _make_label_counts_differ(whole)
        singles = [{name: values[index : index + 1] for name, values in whole.items()} for index in range(len(rows))]
    else:
        singles = [dict(collate([row])) for row in rows]
    with _last_tensors_alone(trainer.model) as watched:
        together, apart = (_gradient(trainer, batches, watched) for batches in ([whole], singles))
    return bool((together - apart).norm() <= TOLERANCE * together.norm())


def _varied(sample: Sample) -> list[Any]:
    """Of several classes, if there are classes, so that class weights show."""
    by_class = {str(row.get("labels", row.get("label"))): kept for kept in sample.drawn if (row := kept.row)}
    chosen = list(by_class.values())[: len(_LENGTHS)]
    return [chosen[index % len(chosen)] for index in range(len(_LENGTHS))]


def _make_label_counts_differ(batch: dict[str, torch.Tensor]) -> None:
    labels = batch.get("labels")
    if labels is not None and labels.dim() == 2 and not labels.is_floating_point():
        labels = batch["labels"] = labels.clone()
        labels[:, 1] = labels.max(dim=1).values.clamp(min=0)  # A row with no label at all has no mean.
        labels[0, 2:] = IGNORED


@contextlib.contextmanager
def _last_tensors_alone(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """Backward then ends soon after the loss. Dropout stays off, although Trainer asks for train mode."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    watched = [p for p in trainable if p.numel() <= _LARGEST_WATCHED][-_WATCHED_TENSORS:] or trainable[-1:]
    for parameter in set(trainable).difference(watched):
        parameter.requires_grad_(False)
    model.eval()
    model.train = lambda mode=True: model
    try:
        yield watched
    finally:
        del model.train
        for parameter in trainable:
            parameter.requires_grad_(True)


def _gradient(trainer: Trainer, batches: list[dict[str, Any]], watched: list[nn.Parameter]) -> torch.Tensor:
    trainer.model.zero_grad()
    trainer.args.gradient_accumulation_steps = trainer.current_gradient_accumulation_steps = len(batches)
    batches, count = trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)
    trainer.accelerator.scaler = None  # Its first scales overflow.
    for batch in batches:
        with trainer.accelerator.autocast():
            trainer.training_step(trainer.model, dict(batch), count)
    return torch.cat([p.grad.float().flatten() for p in watched if p.grad is not None])
