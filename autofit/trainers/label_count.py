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
    device = type_of(model.device.type)
    can_use_fp16 = device.supports("fp16-autocast")
    has_fp16 = any(parameter.dtype == torch.float16 for parameter in model.parameters())
    has_bf16 = any(parameter.dtype == torch.bfloat16 for parameter in model.parameters())
    attention = attention_of(model)
    needs_autocast = can_use_fp16 and (has_fp16 or "flash" in attention)
    if workload.upcasts_trained and workload.modules_to_save and has_bf16:
        needs_autocast = True  # What trains in full is in fp32, beside weights in bf16.
    if "flash" in attention and not device.supports("flash-attention"):
        # Under FSDP, the model waits on the host until it is sharded.
        model.set_attn_implementation("eager")
    half = torch.float16 if can_use_fp16 and (has_fp16 or not needs_autocast) else torch.bfloat16
    was_training = model.training
    model.eval()
    try:
        no_cache = mock.patch.dict(vars(model.config.get_text_config()), use_cache=False)  # As Trainer has it.
        with no_cache, torch.no_grad(), torch.autocast(model.device.type, half, enabled=needs_autocast):
            return float(model(**row, **extra).loss)
    finally:
        model.train(was_training)
        if attention_of(model) != attention:
            model.set_attn_implementation(attention)
