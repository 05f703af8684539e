"""Batches without an attention mask, whose sequences lie end to end: padding-free ones and packed ones.

Such a batch has the shape [lines, width]. It says where its sequences start by `position_ids`, `seq_idx` or
`cu_seq_lens_q`. A padding-free batch has one line. TRL gives each packed row a line of its own, where the model allows.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autofit.data.examples.shapes import IGNORED
from autofit.spec.workload import Workload
from autofit.step.regrouping import Row, is_constant

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")
_LONGEST = ("max_length_q", "max_length_k")
_LABELS = ("labels", "shift_labels")
_STARTS = "sequence starts"
"""A column that only the rows have: whether a sequence starts at each token."""
_BOUNDS_MULTIPLE = 16
"""TRL repeats the last bound up to a multiple of this, so that a kernel sees few shapes."""


class FlatCutter:
    """A row is a line of a batch that has several. Otherwise it is a sequence, or a packed run of sequences."""

    def __init__(self, workload: Workload, config: Any) -> None:
        self._packed_tokens = workload.seq if workload.packing else 0
        self._packs_in_lines = workload.packing and not workload.padding_free and _has_attention_alone(config)
        self._batch_type: type = dict
        self._constants: dict[str, Any] = {}
        self._bound_types: dict[str, torch.dtype] = {}
        self._pads_bounds = False
        self._has_a_line_a_row = False

    def rows_of(self, batches: Sequence[Any]) -> list[Row] | None:
        first = batches[0]
        if not all(is_flat(batch) and batch.keys() == first.keys() for batch in batches):
            return None
        if any(_constants_in(batch) != _constants_in(first) for batch in batches):
            return None
        rows = []
        for batch in batches:
            rows_in_batch = self._rows_in(batch)
            if not rows_in_batch:
                return None
            rows += rows_in_batch

        self._batch_type = type(first)
        self._constants = _constants_in(first) | {name: 0 for name in _LONGEST if name in first}
        self._bound_types = {name: first[name].dtype for name in _BOUNDS if name in first}
        self._pads_bounds = any(bool(first[name][-1] == first[name][-2]) for name in self._bound_types)
        has_lines = any(len(batch["input_ids"]) > 1 for batch in batches)
        self._has_a_line_a_row = has_lines or (self._packs_in_lines and len(rows) == len(batches))
        return rows

    def padded(self, rows: Sequence[Row]) -> Any:
        if self._has_a_line_a_row:
            width = max(row.tokens for row in rows)
            lines = [_widened(row, width) for row in rows]
            columns = {name: torch.stack([line[name] for line in lines]) for name in lines[0]}
        else:
            columns = {name: torch.cat([row.columns[name] for row in rows])[None] for name in rows[0].columns}

        starts = columns.pop(_STARTS)
        if "seq_idx" in columns:
            numbers = starts.flatten().cumsum(0) - 1
            columns["seq_idx"] = numbers.view_as(starts).to(columns["seq_idx"].dtype)
        bounds = _bounds_of(starts)
        longest = max(stop - start for start, stop in itertools.pairwise(bounds))
        if self._pads_bounds:
            bounds += bounds[-1:] * (-len(bounds) % _BOUNDS_MULTIPLE)
        columns |= {name: torch.tensor(bounds, dtype=dtype) for name, dtype in self._bound_types.items()}
        lengths = {name: longest for name in _LONGEST if name in self._constants}
        return self._batch_type(columns | self._constants | lengths)

    def _rows_in(self, batch: Any) -> list[Row]:
        """Return no rows if the batch holds anything but tokens, or if a cut would lose a label."""
        shape = batch["input_ids"].shape
        columns = {}
        for name, values in batch.items():
            if name in _BOUNDS + _LONGEST or is_constant(values):
                continue
            if not torch.is_tensor(values) or values.shape != shape:
                return []
            columns[name] = values.cpu()
        starts = _starts_in(batch)
        if starts is None:
            return []
        columns[_STARTS] = starts

        lines, width = shape
        if lines > 1:
            return [_row_at(columns, line, 0, width) for line in range(lines)]
        if "labels" not in columns or columns["labels"][starts].ne(IGNORED).any():
            return []  # A first token's label is predicted from the sequence before it.
        bounds = _bounds_of(starts)
        if len(bounds) > 2 and _is_padding(columns, bounds[-2]):
            bounds.pop()
        return [_row_at(columns, 0, start, stop) for start, stop in itertools.pairwise(self._row_bounds(bounds))]

    def _row_bounds(self, sequence_bounds: list[int]) -> list[int]:
        """Fill each row with as many whole sequences as fit. That never takes more rows than the packing had."""
        bounds = sequence_bounds[:1]
        for start, stop in itertools.pairwise(sequence_bounds[1:]):
            if stop - bounds[-1] > self._packed_tokens:
                bounds.append(start)
        return [*bounds, sequence_bounds[-1]]


def is_flat(batch: Any) -> bool:
    """Return whether the batch has no attention mask, and says in another way where its sequences start."""
    if not isinstance(batch, Mapping) or batch.get("attention_mask") is not None:
        return False
    if getattr(batch.get("input_ids"), "ndim", None) != 2:
        return False
    return any(torch.is_tensor(batch.get(name)) for name in ("position_ids", "seq_idx", *_BOUNDS))


def _has_attention_alone(config: Any) -> bool:
    """The kernels of recurrent layers take packed sequences in one line only."""
    text_config = config.get_text_config() if hasattr(config, "get_text_config") else config
    return set(getattr(text_config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}


def _constants_in(batch: Any) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if is_constant(value) and name not in _LONGEST}


def _starts_in(batch: Any) -> Tensor | None:
    """Mark the first token of each sequence. Return None if the columns that say so disagree."""
    shape = batch["input_ids"].shape
    found = []
    for name, step in (("position_ids", 1), ("seq_idx", 0)):
        if batch.get(name) is not None:
            starts = torch.ones(shape, dtype=torch.bool)
            starts[:, 1:] = batch[name].cpu().diff() != step
            found.append(starts)
    for name in _BOUNDS:
        if name in batch:
            if not torch.is_tensor(batch[name]) or batch[name].flatten()[-1] != shape.numel():
                return None
            found.append(torch.isin(torch.arange(shape.numel()), batch[name].cpu()).view(shape))
    if found[0][:, 0].all() and all(torch.equal(starts, found[0]) for starts in found):
        return found[0]
    return None


def _bounds_of(starts: Tensor) -> list[int]:
    """Return where each sequence starts and where the last one ends, counting through the lines."""
    return [*starts.flatten().nonzero().flatten().tolist(), starts.numel()]


def _is_padding(columns: dict[str, Tensor], start: int) -> bool:
    """TRL pads a line with one more sequence, which repeats a token and has no label."""
    ids = columns["input_ids"][0, start:]
    has_labels = any(columns[name][0, start:].ne(IGNORED).any() for name in _LABELS if name in columns)
    return len(ids) > 1 and not has_labels and bool(ids.eq(ids[0]).all())


def _row_at(columns: dict[str, Tensor], line: int, start: int, stop: int) -> Row:
    parts = {name: values[line, start:stop] for name, values in columns.items()}
    return Row(parts, tokens=stop - start, target_tokens=0, width=columns["input_ids"].shape[1])


def _widened(row: Row, width: int) -> dict[str, Tensor]:
    """Pad the row with a sequence that has no labels."""
    places = torch.arange(width - row.tokens)
    paddings = {"position_ids": places, _STARTS: places == 0}
    paddings |= {name: torch.full_like(places, IGNORED) for name in _LABELS}
    zeros = torch.zeros_like(places)
    return {name: torch.cat([part, paddings.get(name, zeros).to(part.dtype)]) for name, part in row.columns.items()}
