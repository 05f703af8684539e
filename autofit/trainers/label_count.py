"""Asking a model how its loss treats labels, by running it on one short row."""

from unittest import mock

import torch
from torch import nn

from autofit.data.examples.shapes import IGNORED
from autofit.devices.types import type_of
from autofit.hf.attention import attention_of
from autofit.spec.workload import Workload
from autofit.trainers.random_rows import RandomRows


def ignores_label_count(model: nn.Module, workload: Workload) -> bool:
    """Whether the model's loss stays about the same when `num_items_in_batch` is a thousand times as large."""
    try:
        one = _loss_on_a_short_row(model, workload, num_items_in_batch=1)
        thousand = _loss_on_a_short_row(model, workload, num_items_in_batch=1000)
    except TypeError:  # Its forward does not take the count at all.
        return True
    return abs(one) <= 2 * abs(thousand)


def skips_first_label(model: nn.Module, workload: Workload) -> bool:
    """Whether the model shifts its labels, and so never scores the first. A few causal ones expect them shifted."""
    if not workload.task_type.is_causal:
        return False
    return _loss_on_a_short_row(model, workload) == _loss_on_a_short_row(model, workload, hide_first_label=True)


def _loss_on_a_short_row(model: nn.Module, workload: Workload, hide_first_label: bool = False, **extra: int) -> float:
    row = _short_row(model, workload)
    if hide_first_label:
        row["labels"][:, 0] = IGNORED
    autocast = _autocast_for(model, workload)
    attention = attention_of(model)
    if "flash" in attention and not type_of(model.device.type).supports("flash-attention"):
        # Under FSDP, the model waits on the host until it is sharded.
        model.set_attn_implementation("eager")
    was_training = model.training
    model.eval()
    try:
        no_cache = mock.patch.dict(vars(model.config.get_text_config()), use_cache=False)  # As Trainer has it.
        with no_cache, torch.no_grad(), autocast:
            return float(model(**row, **extra).loss)
    finally:
        model.train(was_training)
        if attention_of(model) != attention:
            model.set_attn_implementation(attention)


def _short_row(model: nn.Module, workload: Workload) -> dict[str, torch.Tensor]:
    """Return a batch of one random row of a few tokens, on the model's device."""
    lengths = {"seq": min(workload.seq, 8), "target_seq": 2 if workload.target_seq else None}
    row = RandomRows(workload.model_copy(update=lengths), model.config, rows=1)[0]
    return {name: values[None].to(model.device) for name, values in row.items()}


def _autocast_for(model: nn.Module, workload: Workload) -> torch.autocast:
    """Return an autocast that is on only if the model cannot run without it."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    can_use_fp16 = type_of(model.device.type).supports("fp16-autocast")
    has_fp16 = torch.float16 in dtypes
    # Flash attention on fp32 weights, and an fp32 head on fp16 ones, run only under autocast.
    is_needed = can_use_fp16 and (has_fp16 or "flash" in attention_of(model))
    if workload.upcasts_trained and workload.modules_to_save and torch.bfloat16 in dtypes:
        is_needed = True  # What trains in full is in fp32, beside weights in bf16.
    half = torch.float16 if can_use_fp16 and (has_fp16 or not is_needed) else torch.bfloat16
    return torch.autocast(model.device.type, half, enabled=is_needed)
