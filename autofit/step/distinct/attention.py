"""Keeping a batch's rows apart in attention, when its tokens are packed in one sequence.

A `PackedMask` goes through the layers in the place of the batch's mask. It holds all that they need, so a checkpointed
layer finds it again in backward.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function

from autofit.models.row_groups import MustRunWhole
from autofit.step.distinct.bounds import Bounds, suits_torchs_kernel
from autofit.step.distinct.buckets import BucketedAttention, Pattern
from autofit.step.distinct.layout import Layout, layout_of
from autofit.step.distinct.packing import Narrowing, Packing, as_one_row


class PackedMask:
    def __init__(
        self, layout: Layout, packing: Packing, narrowing: Narrowing | None, pattern: Pattern, attention: str
    ) -> None:
        self.packing = packing
        self.narrowing = narrowing
        """The tokens that the loss reads, if it is known not to read them all."""
        self.pattern = pattern
        self._layout = layout
        self._is_flash = "flash" in attention
        self._may_take_bounds = not pattern.is_local_in(layout.lines) and torchs_kernel_works(packing.device)

    def __getitem__(self, index: Any) -> "PackedMask":
        """Allow what selects all of a mask, as a model's code does when it is to keep all the logits."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and not part.start and part.stop is part.step is None for part in parts):
            raise MustRunWhole("it takes a part of its mask")
        return self

    def attend(
        self,
        attention: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **options: Any,
    ) -> Tensor:
        """Run the model's own `attention` function. It takes [1, heads, tokens, size], and returns the tokens first."""
        if key.shape[2] != self.packing.count or options.get("position_bias") is not None:
            raise MustRunWhole("its attention takes more than the keys of its own tokens")
        query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
        narrowing = self.narrowing if len(query) < len(key) else None
        if narrowing:
            query = narrowing.widen(query)
        output = self._attend_in_lines(attention, module, query, key, value, **options)
        if len(output) < len(query):  # The others attend to nothing.
            output = nn.functional.pad(output, (0, 0, 0, 0, 0, len(query) - len(output)))
        if narrowing:
            output = narrowing.narrow(output)
        return as_one_row(output)

    def _attend_in_lines(
        self,
        attention: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **options: Any,
    ) -> Tensor:
        if self._is_flash:
            bounds = self._bounds
            inputs = (each.transpose(0, 1)[None] for each in (bounds.queries(query), *map(bounds.keys, (key, value))))
            return attention(module, *inputs, None, **options | bounds.options_for_flash())[0].squeeze(0)
        has_extras = options.get("dropout") or options.get("softcap")
        if self._may_take_bounds and suits_torchs_kernel(query, value) and not has_extras:
            return self._bounds.attend_in_torch(query, key, value, self.pattern.is_causal, options.get("scaling"))
        return self._buckets(attention, module, query, key, value, **options)

    @functools.cached_property
    def _bounds(self) -> Bounds:
        return Bounds(self._layout, self.packing.device)

    @functools.cached_property
    def _buckets(self) -> BucketedAttention:
        return BucketedAttention(self._layout, self.pattern, self.packing.device)


def pattern_of(options: dict[str, Any]) -> Pattern:
    """Read the keywords with which a model asks for a mask. It lets a plain one be skipped, and no other."""
    is_causal = bool(options.get("allow_is_causal_skip"))
    if not (is_causal or options.get("allow_is_bidirectional_skip")):
        raise MustRunWhole("it has a mask of its own")
    return Pattern(is_causal, window=options.get("local_size"), sees=options["mask_function"])


@functools.cache
def torchs_kernel_works(device: torch.device) -> bool:
    """Try torch's kernel for bounds on rows that begin alike, and return whether it gives what sdpa does.

    The gradient check runs in fp32, where that kernel cannot, so this is its only check.
    """
    ids = np.array([[1] * 40 + [2] * 8, [1] * 40 + [3] * 8, [4] * 48])
    attended = np.arange(48) < np.array([[48], [45], [21]])
    layout = layout_of(attended, ids[..., None], is_causal=True)
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(layout.places), heads, 64) for heads in (4, 2, 2)]
    query, key, value = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        try:
            found = Bounds(layout, device).attend_in_torch(query.half(), key.half(), value.half(), True, scale=0.2)
        except (RuntimeError, TypeError) as error:  # It has no code for this device, or takes other arguments.
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return False
        buckets = BucketedAttention(layout, Pattern(True, None, causal_mask_function), device)
        repeated = (each.repeat_interleave(2, dim=1) for each in (key, value))
        expected = buckets(sdpa_attention_forward, nn.Module(), query, *repeated, scaling=0.2)
    return torch.allclose(found.float(), expected, atol=0.02)
