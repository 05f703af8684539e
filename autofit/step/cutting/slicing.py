"""Batches of any structure whose tensors all have the rows as their first dimension. Nothing is trimmed."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autofit.step.cutting.flat import is_flat
from autofit.step.regrouping import Row, is_constant

_NEVER_ROWS_BY_ROWS = (
    "input_ids",
    "attention_mask",
    "completion_mask",
    "token_type_ids",
    "position_ids",
    "image_sizes",
    "labels",
)
"""How the names of the libraries' own columns end. One of these is as wide as the batch has rows only by chance."""


@dataclasses.dataclass(frozen=True)
class _Column:
    """Stands for a column in the outline of a batch. Batches can be merged if their outlines are equal."""

    name: str
    row_shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    sequence_type: type | None = None
    """list or tuple, for a column that is no tensor."""


@dataclasses.dataclass(frozen=True)
class _Scalar:
    """Stands for a tensor that has no dimensions, and is the same for all the rows."""

    value: float
    dtype: torch.dtype


class _NotOfRows(Exception):
    """Something in a batch has no part for each row."""


class Slicer:
    """A row's columns are named by their paths, such as `query.input_ids`, and keep a first dimension of one."""

    def __init__(self, placeholders: Collection[int] = ()) -> None:
        """`placeholders` are the tokens that stand for an image, a video or audio."""
        self._placeholders = tuple(placeholders)
        self._outline: Any = None
        self._uneven: frozenset[frozenset[str]] = frozenset()
        """The names of the tensors in each batch whose first dimensions differed. If they agree later, it is chance."""
        self._not_square: frozenset[str] = frozenset()

    def rows_of(self, batches: Sequence[Any]) -> list[Row] | None:
        if len(batches) > 1 and any(map(is_flat, batches)):  # Not every kernel finds the sequences in several lines.
            return None
        outlines = []
        rows = []
        for source, batch in enumerate(batches):
            row_count = self._row_count(batch)
            if not row_count:
                return None
            columns: dict[str, Any] = {}
            try:
                outlines.append(_outline_of(batch, "", row_count, columns))
            except _NotOfRows:
                return None
            if not all(self._is_by_row(name, values) for name, values in columns.items()):
                return None
            rows += [_row_at(columns, place, source) for place in range(row_count)]
        if any(outline != outlines[0] for outline in outlines):
            return None
        self._outline = outlines[0]
        return rows

    def padded(self, rows: Sequence[Row]) -> Any:
        return _filled(self._outline, rows)

    def _row_count(self, batch: Any) -> int | None:
        """Return the first dimension that the batch's tensors share."""
        # A list may have a tensor for each row, so its tensors count only if there are no others.
        tensors = dict(_tensors_in(batch, "", opens_lists=False)) or dict(_tensors_in(batch, "", opens_lists=True))
        counts = {len(tensor) for tensor in tensors.values()}
        if len(counts) > 1:
            self._uneven |= {frozenset(tensors)}
        if not counts or frozenset(tensors) in self._uneven:
            return None
        return counts.pop()

    def _is_by_row(self, name: str, values: Any) -> bool:
        """Return False for a column that shows the batch to be laid out otherwise than its first dimensions say."""
        if not torch.is_tensor(values) or len(values) == 1:
            return True
        if name.endswith("input_ids"):
            for token in self._placeholders:
                has_media = values.eq(token).reshape(len(values), -1).any(1)
                if has_media.any() and not has_media.all():  # As many images as rows need not be one for each.
                    return False
        if values.shape != (len(values), len(values)):
            self._not_square |= {name}
        return name in self._not_square or name.endswith(_NEVER_ROWS_BY_ROWS)


def _parts_of(container: Any, name: str) -> Iterator[tuple[Any, str, Any]]:
    """Yield the key, the path and the value of each part of a mapping, list or tuple."""
    parts = container.items() if isinstance(container, Mapping) else enumerate(container)
    for key, value in parts:
        yield key, f"{name}.{key}" if name else str(key), value


def _tensors_in(value: Any, name: str, *, opens_lists: bool) -> Iterator[tuple[str, Tensor]]:
    if torch.is_tensor(value) and value.ndim > 0:
        yield name, value
    elif isinstance(value, Mapping) or (opens_lists and isinstance(value, list | tuple)):
        for _, path, part in _parts_of(value, name):
            yield from _tensors_in(part, path, opens_lists=opens_lists)


def _outline_of(value: Any, name: str, row_count: int, columns: dict[str, Any]) -> Any:
    """Return the value with a `_Column` in the place of each column, and add the columns to `columns`."""
    if is_constant(value):
        return value
    if torch.is_tensor(value):
        if value.ndim == 0:
            return _Scalar(value.item(), value.dtype)
        if len(value) != row_count:
            raise _NotOfRows
        columns[name] = value
        return _Column(name, row_shape=tuple(value.shape[1:]), dtype=value.dtype)
    if isinstance(value, Mapping):
        outlines = {key: _outline_of(part, path, row_count, columns) for key, path, part in _parts_of(value, name)}
        return type(value)(outlines)  # type: ignore[call-arg]
    if not isinstance(value, list | tuple):
        raise _NotOfRows

    counts = {len(tensor) for _, tensor in _tensors_in(value, name, opens_lists=True)}
    could_be_several_inputs = counts == {row_count}
    could_be_a_column = bool(name) and len(value) == row_count
    if could_be_several_inputs == could_be_a_column:
        raise _NotOfRows
    if could_be_a_column:
        columns[name] = value
        return _Column(name, sequence_type=type(value))
    return type(value)(_outline_of(part, path, row_count, columns) for _, path, part in _parts_of(value, name))


def _filled(outline: Any, rows: Sequence[Row]) -> Any:
    """Return the outline with these rows' values in the place of each `_Column`."""
    if isinstance(outline, _Column):
        parts = [row.columns[outline.name] for row in rows]
        if outline.sequence_type:
            return outline.sequence_type(part[0] for part in parts)
        return torch.cat(parts)
    if isinstance(outline, _Scalar):
        return torch.tensor(outline.value, dtype=outline.dtype)
    if isinstance(outline, Mapping):
        return type(outline)({key: _filled(part, rows) for key, part in outline.items()})  # type: ignore[call-arg]
    if isinstance(outline, list | tuple):
        return type(outline)(_filled(part, rows) for part in outline)
    return outline


def _row_at(columns: dict[str, Any], place: int, source: int) -> Row:
    parts = {name: values[place : place + 1] for name, values in columns.items()}
    width = parts["input_ids"].shape[-1] if torch.is_tensor(parts.get("input_ids")) else 0
    return Row(parts, tokens=width, target_tokens=0, width=width, source=source)
