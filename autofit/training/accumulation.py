"""Right gradients under accumulation, for models that ignore the label count that Trainer hands them.

Such a model returns the mean over its own micro-batch. Trainer either sums those means, which multiplies the
gradient by the accumulation, or averages them, which weighs short and long rows alike.
"""

from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import Trainer

from autofit.data.shapes import IGNORED
from autofit.training.data import RandomRows
from autofit.workload.workload import Workload


def ignores_label_count(model: nn.Module, workload: Workload) -> bool:
    """Asks the model itself: does its loss change with `num_items_in_batch`?"""
    try:
        one, thousand = (_loss_on_a_short_row(model, workload, num_items_in_batch=count) for count in (1, 1000))
    except TypeError:  # Its forward does not take the count at all.
        return True
    return abs(one) <= 2 * abs(thousand)


def skips_first_label(model: nn.Module, workload: Workload) -> bool:
    """Most causal models shift their labels, and never score the first. A few expect them shifted already."""
    if not workload.task_type.is_causal:
        return False
    return _loss_on_a_short_row(model, workload) == _loss_on_a_short_row(model, workload, hide_first_label=True)


def _loss_on_a_short_row(model: nn.Module, workload: Workload, hide_first_label: bool = False, **extra: int) -> float:
    short = workload.model_copy(update={"seq": min(workload.seq, 8), "target_seq": workload.target_seq and 2})
    row = {name: values[None].to(model.device) for name, values in RandomRows(short, model.config, 1)[0].items()}
    if hide_first_label:
        row["labels"][:, 0] = IGNORED
    # Flash attention on fp32 weights, and an fp32 head on fp16 ones, run only under autocast.
    on_cuda = model.device.type == "cuda"
    has_fp16 = any(parameter.dtype == torch.float16 for parameter in model.parameters())
    has_bf16 = any(parameter.dtype == torch.bfloat16 for parameter in model.parameters())
    attention = model.config._attn_implementation
    needs_autocast = on_cuda and (has_fp16 or "flash" in attention)
    if workload.upcasts_trained and workload.modules_to_save and has_bf16:
        needs_autocast = True  # What trains in full is in fp32, beside weights in bf16.
    if "flash" in attention and not on_cuda:  # Under FSDP, the model waits on the host until it is sharded.
        model.set_attn_implementation("eager")
    half = torch.float16 if on_cuda and (has_fp16 or not needs_autocast) else torch.bfloat16
    was_training = model.training
    model.eval()
    try:
        no_cache = mock.patch.dict(vars(model.config.get_text_config()), use_cache=False)  # As Trainer has it.
        with no_cache, torch.no_grad(), torch.autocast(model.device.type, half, enabled=needs_autocast):
            return float(model(**row, **extra).loss)
    finally:
        model.train(was_training)
        if model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)


class LabelWeighting:
    """A Trainer mixin that weighs each micro-batch's mean loss by its share of the step's labels."""

    accelerator: Any
    model_accepts_loss_kwargs: bool
    shifts_labels = False

    def _count_labels(self, batch: dict[str, Any]) -> torch.Tensor:
        labels = batch["labels"]
        return (labels[..., 1:] if self.shifts_labels else labels).ne(IGNORED).sum()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], None]:
        batches, _ = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        self._mean_label_count = sum(map(self._count_labels, batches)) / max(len(batches), 1)
        if self.accelerator.num_processes > 1:  # Ranks' gradients are averaged, so their counts are too.
            count = torch.as_tensor(self._mean_label_count, dtype=torch.float32, device=self.accelerator.device)
            self._mean_label_count = self.accelerator.reduce(count, "mean")
        # With no count, Trainer divides each loss by the number of micro-batches in the step.
        return batches, None

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # An evaluation.
            return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
        count = self._count_labels(inputs)
        loss = super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
        # The mean over no labels is NaN, and its gradient is zero.
        return torch.where(count > 0, loss, 0) * (count / torch.as_tensor(self._mean_label_count).clamp(min=1e-9))


def install_label_weighting(trainer: Trainer, shifts_labels: bool | None = None) -> None:
    """By default, Trainer's own guess says whether the model shifts its labels."""
    if not isinstance(trainer, LabelWeighting):
        shifts = getattr(trainer, "_loss_shifts_labels", False) if shifts_labels is None else shifts_labels
        trainer.__class__ = type(type(trainer).__name__, (LabelWeighting, type(trainer)), {"shifts_labels": shifts})
