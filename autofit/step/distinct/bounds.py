"""Attention over packed tokens in one call, with a kernel that takes the lines' bounds: flash attention's, or torch's.

Where a line has fewer queries than keys, both kernels take the queries for the last tokens.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from autofit.step.distinct.buckets import compute_dtype
from autofit.step.distinct.layout import Layout
from autofit.step.distinct.packing import Gather

_TAKES_GROUPED_KEYS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
"""Before it had this option, it handed them to a kernel that takes them anyway."""


class Bounds:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        query_counts = [line.new for line in layout.lines]
        key_counts = [len(line.tokens) for line in layout.lines]
        self.queries = Gather(np.arange(sum(query_counts)), len(layout.places), device)
        self.keys = Gather(np.concatenate([line.tokens for line in layout.lines]), len(layout.places), device)
        self._query_bounds = torch.tensor(np.cumsum([0, *query_counts]), dtype=torch.int32, device=device)
        self._key_bounds = torch.tensor(np.cumsum([0, *key_counts]), dtype=torch.int32, device=device)
        self._most_queries = max(query_counts)
        self._most_keys = max(key_counts)

    def options_for_flash(self) -> dict[str, Any]:
        """Return the keywords with which transformers calls flash attention's kernel."""
        return {
            "cu_seq_lens_q": self._query_bounds,
            "cu_seq_lens_k": self._key_bounds,
            "max_length_q": self._most_queries,
            "max_length_k": self._most_keys,
        }

    def attend_in_torch(
        self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None
    ) -> Tensor:
        """Take tensors of the shape [tokens, heads, size], and return that for the tokens that are in a line."""
        dtype = compute_dtype(query)
        options = {"enable_gqa": True} if _TAKES_GROUPED_KEYS else {}
        return varlen.varlen_attn(
            self.queries(query.to(dtype)),
            self.keys(key.to(dtype)),
            self.keys(value.to(dtype)),
            self._query_bounds,
            self._key_bounds,
            self._most_queries,
            self._most_keys,
            scale=scale,
            window_size=(-1, 0) if is_causal else (-1, -1),
            **options,
        )


def suits_torchs_kernel(query: Tensor, value: Tensor) -> bool:
    """Return whether it has code for tensors of this dtype and size."""
    size = query.shape[-1]
    return compute_dtype(query).itemsize == 2 and size == value.shape[-1] and size <= 128 and size % 8 == 0
