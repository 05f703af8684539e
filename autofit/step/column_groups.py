"""Gradient caching for a loss that calls its backbone once for each column, and may cache gradients itself.

Every call is checkpointed, however few its rows, or the columns of a small batch would add up to more than a group.
Where padding is dropped, rows are sorted by length and each group is cut to its own width. A group then takes as many
rows as have no more positions than a measured group of the longest rows.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from autofit.models.backbones import has_users_code_inside
from autofit.models.patching import patch
from autofit.models.row_groups import MustRunWhole, count_rows, join_outputs, split_inputs
from autofit.step.distinct.layout import Positions
from autofit.step.distinct.packing import Packing
from autofit.step.distinct.tokens import DistinctTokens, dropping_padding_of
from autofit.techniques import gradient_caching
from autofit.techniques.gradient_caching import Forward, GroupedCall, is_in_backward, named_inputs, note_call, replaying
from autofit.techniques.rope import switching_ropes

Inputs = dict[str, Any]


class _Group(NamedTuple):
    rows: np.ndarray
    """Their places in the batch."""
    width: int


def group_columns(backbone: nn.Module, size: int, longest: int) -> None:
    """Have a backbone run `size` rows of up to `longest` tokens at a time. A size of 0 leaves its calls whole."""

    @functools.wraps(type(backbone).forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own_forward = type(self).forward  # During a pass, it may be one that drops padding.
        if is_in_backward():  # A loss that caches is running one of its mini-batches again.
            note_call(None)
            with replaying(self):
                return own_forward(self, *args, **kwargs)
        # That loss's first pass must draw the same dropout as its second, and `encode` has a batch size of its own.
        is_first_of_two = self.training and not torch.is_grad_enabled()
        if not size or is_first_of_two or torch.is_inference_mode_enabled():
            return own_forward(self, *args, **kwargs)
        try:
            output = _in_groups(self, own_forward, named_inputs(self, args, kwargs), size, longest)
        except MustRunWhole as reason:
            note_call(str(reason))
        else:
            note_call(None)
            return output
        return own_forward(self, *args, **kwargs)

    patch(backbone, forward)


def _in_groups(backbone: Any, own_forward: Forward, inputs: Inputs, size: int, longest: int) -> Any:
    if has_users_code_inside(backbone):  # It may have been added since the search.
        raise MustRunWhole("your own code runs inside it")
    if "cu_seq_lens_q" in inputs:
        raise MustRunWhole("its rows are laid end to end already")
    rows = count_rows(inputs, backbone.main_input_name)
    distinct = dropping_padding_of(backbone)
    if distinct and _can_be_cut(backbone, inputs):
        positions = size * longest
        if gradient_caching.IS_IN_GRADIENT_CHECK:
            positions = min(positions, inputs["attention_mask"].numel() // 2)
        return _by_length(backbone, own_forward, inputs, positions, distinct)

    if gradient_caching.IS_IN_GRADIENT_CHECK:
        size = min(size, max(rows // 2, 1))
    sizes = [min(size, rows - start) for start in range(0, rows, size)]
    outputs = GroupedCall(backbone, own_forward).outputs_of(split_inputs(inputs, sizes), inputs.get("position_ids"))
    return join_outputs(outputs, sizes)


def _can_be_cut(backbone: Any, inputs: Inputs) -> bool:
    """Whether every tensor has one value for each position, and nothing in the backbone depends on the width."""
    mask = inputs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or switching_ropes(backbone):
        return False
    if inputs.get("output_attentions") or backbone.config.output_attentions:
        return False
    return all(value.shape == mask.shape for value in inputs.values() if isinstance(value, Tensor))


def _by_length(backbone: Any, own_forward: Forward, inputs: Inputs, positions: int, distinct: DistinctTokens) -> Any:
    mask = inputs["attention_mask"]
    groups = _groups_within(mask.cpu().numpy() > 0, positions)

    def counted_forward(module: nn.Module, **group: Any) -> Any:
        if torch.is_grad_enabled():
            rows, width = group["attention_mask"].shape
            distinct.seen.add(Positions(padding=rows * (mask.shape[1] - width)))
        return own_forward(module, **group)

    parts = [_inputs_of(group, inputs) for group in groups]
    outputs = GroupedCall(backbone, counted_forward).outputs_of(parts, None)
    return _in_the_batchs_shape(outputs, groups, mask, distinct)


def _groups_within(is_attended: np.ndarray, positions: int) -> list[_Group]:
    """Return groups of rows, the longest first, each of which has at most so many positions or a single row."""
    ends = is_attended.shape[1] - is_attended[:, ::-1].argmax(axis=1)
    waiting = np.argsort(-ends, kind="stable")
    groups = []
    while len(waiting):
        width = int(ends[waiting[0]])
        count = max(positions // width, 1)
        groups.append(_Group(waiting[:count], width))
        waiting = waiting[count:]
    return groups


def _inputs_of(group: _Group, inputs: Inputs) -> Inputs:
    rows = torch.as_tensor(group.rows, device=inputs["attention_mask"].device)
    return {name: value[rows, : group.width] if isinstance(value, Tensor) else value for name, value in inputs.items()}


def _in_the_batchs_shape(outputs: list[Any], groups: list[_Group], mask: Tensor, distinct: DistinctTokens) -> Any:
    """Join the groups' outputs, which this empties. A position that was cut off gets some other token's value."""
    width = mask.shape[1]
    places = np.concatenate([(group.rows[:, None] * width + np.arange(group.width)).flatten() for group in groups])
    tokens = np.full(mask.numel(), -1)
    tokens[places] = np.arange(len(places))
    packing = Packing(places, tokens.reshape(mask.shape), mask.device, distinct.watch)
    order = np.concatenate([group.rows for group in groups])
    own_order = torch.as_tensor(np.argsort(order), device=mask.device)

    def joined(parts: Sequence[Any]) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0]
        pairs = list(zip(parts, groups, strict=True))
        if all(part.ndim == 3 and part.shape[:2] == (len(group.rows), group.width) for part, group in pairs):
            return torch.cat([part.flatten(0, 1) for part in parts])[None]
        if all(part.ndim == 2 and len(part) == len(group.rows) for part, group in pairs):
            return torch.cat(list(parts))[own_order]
        raise MustRunWhole(f"its output of shape {tuple(parts[0].shape)} cannot be joined by rows")

    structure = tree_flatten(outputs[0])[1]
    leaves = list(map(joined, zip(*(tree_flatten(output)[0] for output in outputs), strict=True)))
    outputs.clear()  # So that the hidden states are never held three times.
    spread = [packing.spread(leaf) if isinstance(leaf, Tensor) and leaf.ndim == 3 else leaf for leaf in leaves]
    return tree_unflatten(spread, structure)
