"""Attention over rows that are laid end to end. Under plain sdpa they would get one dense mask, and be slower."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from autofit.hf.attention import attention_replaced, mask_maker_replaced


class _RowMasks(list[Tensor | None]):
    """A mask for each row. It goes through the layers in the place of the batch's mask."""


@contextlib.contextmanager
def rows_kept_apart(attention: str, batch: Any, lengths: Sequence[int]) -> Iterator[None]:
    """Keep each row of a flat batch from attending to the others, in forward and backward. This may change `batch`."""
    bounds = list(itertools.accumulate(lengths, initial=0))
    if "flash" in attention:  # Its kernel takes the bounds, but only if there is no mask.
        del batch["attention_mask"]
        for side in "qk":
            batch[f"cu_seq_lens_{side}"] = torch.tensor(bounds, dtype=torch.int32)
            batch[f"max_length_{side}"] = max(lengths)
        yield
        return
    make_mask = ALL_MASK_ATTENTION_FUNCTIONS[attention]
    attend = ALL_ATTENTION_FUNCTIONS[attention]
    has_padding = not batch["attention_mask"].all()

    def masks(**options: Any) -> Any:
        """Each row gets the model's own mask for a row alone: none if it is causal, or its sliding window."""
        if options["q_length"] != bounds[-1]:
            return make_mask(**options)
        paddings = options["attention_mask"].split(list(lengths), 1) if has_padding else [None] * len(lengths)
        row_masks = _RowMasks()
        for length, padding in zip(lengths, paddings, strict=True):
            of_row = {"q_length": length, "kv_length": length, "attention_mask": padding}
            row_masks.append(make_mask(**options | of_row))
        return row_masks

    def row_by_row(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
        mask = args[0] if args else options.pop("attention_mask")
        if not isinstance(mask, _RowMasks):
            return attend(module, query, key, value, mask, *args[1:], **options)
        queries, keys, values = (each.split(list(lengths), 2) for each in (query, key, value))
        rows = zip(queries, keys, values, mask, strict=True)
        outputs = [attend(module, *row, *args[1:], **options)[0] for row in rows]
        return torch.cat(outputs, 1), None

    with mask_maker_replaced(attention, masks), attention_replaced(attention, row_by_row):
        yield
