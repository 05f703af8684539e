"""Attention over packed tokens with a kernel that takes only padded batches: one call for each bucket of like lines."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from autofit.step.distinct.layout import Layout, Line
from autofit.step.distinct.packing import Gather

MOST_CALLS = 8
_LEAST_PADDING = 64
"""Another call costs about as much as so many padded positions."""
_TOKENS_PER_PADDING = 48
"""In a large pass, a bucket may have one padded position for so many of the pass's tokens."""
_ALIGNMENT = 16
"""On CUDA, sdpa copies a mask in every layer unless its rows start at multiples of this."""


class Pattern(NamedTuple):
    """Which of its row's tokens a token sees, as the model asked for it."""

    is_causal: bool
    window: int | None
    """Within so many columns, it sees all that `is_causal` allows."""
    sees: Callable[..., Tensor]
    """Takes the row, the head, the query's column and the key's."""

    def is_local_in(self, lines: list[Line]) -> bool:
        return self.window is not None and any(line.columns[-1] - line.columns[0] >= self.window for line in lines)


class _Bucket:
    """Lines that are padded to the same numbers of queries and keys."""

    def __init__(self, lines: list[Line], pattern: Pattern, device: torch.device) -> None:
        self.lines = lines
        self.queries = max(line.new for line in lines)
        self.keys = max(len(line.tokens) for line in lines)
        self._pattern = pattern
        self._device = device
        self._masks: dict[tuple[torch.dtype, int], Tensor] = {}
        if pattern.is_causal:  # No token sees the padding after it.
            is_plain = not any(line.shared for line in lines)
        else:
            is_plain = all(len(line.tokens) == self.keys for line in lines)
        self._needs_mask = not is_plain or pattern.is_local_in(lines)

    def attend(
        self,
        attention: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **options: Any,
    ) -> Tensor:
        """Take and return tensors of the shape [lines x positions, heads, size]."""
        query, key, value = (each.unflatten(0, (len(self.lines), -1)).transpose(1, 2) for each in (query, key, value))
        if not self._needs_mask:
            options["is_causal"] = self._pattern.is_causal
            return attention(module, query, key, value, None, **options)[0].flatten(0, 1)

        # Given a mask, transformers would copy grouped keys for every head. So a group's heads become more queries,
        # and it is not given the module, from which it would read that they are grouped.
        group = query.shape[1] // key.shape[1]
        query = query.unflatten(1, (-1, group)).flatten(2, 3)
        options["is_causal"] = False
        output = attention(None, query, key, value, self._mask(compute_dtype(query), group), **options)[0]
        return output.unflatten(1, (group, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3).flatten(0, 1)

    def _mask(self, dtype: torch.dtype, group: int) -> Tensor:
        """Return what is added to the scores. sdpa would make that of a boolean mask in every layer, and keep it."""
        if (dtype, group) not in self._masks:
            visible = self._visible()
            lines, _, queries, keys = visible.shape
            copies = group if queries > 1 else 1
            room = torch.zeros(lines, copies, queries, keys + -keys % _ALIGNMENT, dtype=dtype, device=self._device)
            room[..., :keys].masked_fill_(~visible, -torch.inf)
            self._masks[dtype, group] = room.view(lines, 1, copies * queries, -1)[..., :keys]
        return self._masks[dtype, group]

    def _visible(self) -> Tensor:
        """Return [lines, 1, queries, keys], with one query where all see the same. Padding sees what the last does."""
        on_device = functools.partial(torch.as_tensor, device=self._device)
        lines = self.lines
        lengths = on_device([len(line.tokens) for line in lines])
        visible = torch.arange(self.keys, device=self._device) < lengths[:, None, None, None]
        if not (self._pattern.is_causal or self._pattern.is_local_in(lines)):
            return visible
        query_columns = np.stack([_filled(line.columns[line.shared :], self.queries) for line in lines])
        key_columns = np.stack([_filled(line.columns, self.keys) for line in lines])
        rows = on_device([line.row for line in lines])[:, None, None, None]
        head = torch.zeros_like(rows[:1])
        sees = self._pattern.sees(
            rows, head, on_device(query_columns)[:, None, :, None], on_device(key_columns)[:, None, None, :]
        )
        return visible & sees


class BucketedAttention:
    def __init__(self, layout: Layout, pattern: Pattern, device: torch.device) -> None:
        self._buckets = [_Bucket(lines, pattern, device) for lines in _bucketed(layout.lines)]
        self._query_sizes = [len(bucket.lines) * bucket.queries for bucket in self._buckets]
        self._key_sizes = [len(bucket.lines) * bucket.keys for bucket in self._buckets]
        queries = np.full(sum(self._query_sizes), -1)
        keys = np.full(sum(self._key_sizes), -1)
        query_start = key_start = 0
        for bucket in self._buckets:
            for line in bucket.lines:
                queries[query_start : query_start + line.new] = line.tokens[line.shared :]
                keys[key_start : key_start + len(line.tokens)] = line.tokens
                query_start += bucket.queries
                key_start += bucket.keys

        count = len(layout.places)
        self._queries = Gather(queries, count, device)
        self._keys = Gather(keys, count, device)
        tokens, outputs = np.unique(queries, return_index=True)
        self._outputs = Gather(outputs[tokens >= 0], len(queries), device)

    def __call__(
        self,
        attention: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **options: Any,
    ) -> Tensor:
        """Take tensors of the shape [tokens, heads, size], and return that for the tokens that are in a line."""
        queries = _split(self._queries(query), self._query_sizes)
        keys = _split(self._keys(key), self._key_sizes)
        values = _split(self._keys(value), self._key_sizes)
        outputs = []
        for bucket, *inputs in zip(self._buckets, queries, keys, values, strict=True):
            outputs.append(bucket.attend(attention, module, *inputs, **options))
        return self._outputs(torch.cat(outputs) if len(outputs) > 1 else outputs[0])


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which attention takes this tensor."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def _bucketed(lines: list[Line]) -> list[list[Line]]:
    """Sort the lines into a few buckets that have little padding."""
    # The causal kernel skips half the scores and needs no mask. That beats leaving out under half the queries.
    whole = [line._replace(shared=0) for line in lines if line.shared < line.new]
    continuing = [line for line in lines if line.shared >= line.new]
    most_padding = max(sum(len(line.tokens) for line in lines) // _TOKENS_PER_PADDING, _LEAST_PADDING)
    while True:
        buckets = _cut(whole, most_padding) + _cut(continuing, most_padding)
        if len(buckets) <= MOST_CALLS:
            return buckets
        most_padding *= 2


def _cut(lines: list[Line], most_padding: int) -> list[list[Line]]:
    """Begin a new bucket whenever the next line would bring the padded queries or keys over `most_padding`."""
    buckets: list[list[Line]] = []
    queries = keys = most_queries = 0
    for line in sorted(lines, key=lambda line: -len(line.tokens)):
        queries += line.new
        keys += len(line.tokens)
        most_queries = max(most_queries, line.new)
        if buckets:
            count = len(buckets[-1]) + 1
            most_keys = len(buckets[-1][0].tokens)
            if max(count * most_queries - queries, count * most_keys - keys) <= most_padding:
                buckets[-1].append(line)
                continue
        buckets.append([line])
        queries = most_queries = line.new
        keys = len(line.tokens)
    return buckets


def _filled(columns: np.ndarray, length: int) -> np.ndarray:
    """Repeat the last column up to this length."""
    return columns[np.minimum(np.arange(length), len(columns) - 1)]


def _split(tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    return tensor.split(sizes) if len(sizes) > 1 else (tensor,)  # The backward pass of a split makes a copy.
