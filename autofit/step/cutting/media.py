"""Batches of tokens with images, videos or audio beside them."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autofit.spec.tasks import Task
from autofit.step.cutting.flat import is_flat
from autofit.step.cutting.media_layout import media_layout
from autofit.step.cutting.protocol import Cutter
from autofit.step.cutting.slicing import Slicer
from autofit.step.modalities import media_in
from autofit.step.regrouping import Regrouper, Row

_MEDIA = "media of the row"
"""The name under which a row holds its `_RowMedia`, by modality."""


class _RowMedia(NamedTuple):
    columns: dict[str, Tensor]
    is_used: bool
    """False for a row of text alone. Its columns are then empty, or only padding."""


class MediaCutter:
    """Shares the media among the rows, and leaves the text to another cutter. Images keep their padding."""

    def __init__(self, task: Task, placeholders: dict[str, int]) -> None:
        """`placeholders` maps each modality to the token that stands for it in the text."""
        self._placeholders = placeholders
        self._trimming = Regrouper(task, pad_token_id=0)
        self._slicer = Slicer()
        self._text_cutter: Cutter = self._slicer
        self._batch_type: type = dict
        self._has_position_axes = False

    def rows_of(self, batches: Sequence[Any]) -> list[Row] | None:
        first = batches[0]
        if not all(_has_text_and_media(batch) and batch.keys() == first.keys() for batch in batches):
            return None
        if any(_media_shapes(batch) != _media_shapes(first) for batch in batches):
            return None
        media = []
        for batch in batches:
            media_of_rows = self._media_of_rows(batch)
            if media_of_rows is None:
                return None
            media += media_of_rows

        texts = [_text_of(batch) for batch in batches]
        text_cutter: Cutter = self._trimming
        rows = text_cutter.rows_of(texts)
        if rows is None or not self._can_trim(batches, rows):
            text_cutter = self._slicer
            rows = text_cutter.rows_of(texts)
        if rows is None:
            return None
        self._text_cutter = copy.copy(text_cutter)
        self._batch_type = type(first)
        self._has_position_axes = _has_position_axes(first)
        return [row._replace(columns=row.columns | {_MEDIA: each}) for row, each in zip(rows, media, strict=True)]

    def padded(self, rows: Sequence[Row]) -> Any:
        text_rows = []
        for row in rows:
            text = {name: values for name, values in row.columns.items() if name != _MEDIA}
            text_rows.append(row._replace(columns=text))
        columns = self._text_cutter.padded(text_rows)
        if self._has_position_axes:
            columns["position_ids"] = columns["position_ids"].movedim(-1, 0).contiguous()

        for modality in rows[0].columns[_MEDIA]:
            parts = [row.columns[_MEDIA][modality] for row in rows]
            if any(part.is_used for part in parts):  # A processor gives rows of text alone no columns for media.
                columns |= {name: torch.cat([part.columns[name] for part in parts]) for name in parts[0].columns}
        return self._batch_type(columns)

    def _media_of_rows(self, batch: Any) -> list[dict[str, _RowMedia]] | None:
        ids = batch["input_ids"].cpu()
        media_of_rows: list[dict[str, _RowMedia]] = [{} for _ in ids]
        for modality, columns in media_in(batch).items():
            if modality in self._placeholders:
                placeholders = ids == self._placeholders[modality]
            elif not self._placeholders and all(len(values) == len(ids) for values in columns.values()):
                placeholders = torch.ones_like(ids, dtype=torch.bool)  # Such a model takes one item with each row.
            else:
                return None
            layout = media_layout(columns, placeholders)
            if layout is None:
                return None
            has_as_many_items_as_rows = any(len(values) == len(ids) for values in columns.values())
            if has_as_many_items_as_rows and not layout.has_an_item_a_row and _has_unknown_columns(batch):
                return None  # They could go with the items as well as with the rows.
            for media, parts, is_used in zip(media_of_rows, layout.parts, placeholders.any(1).tolist(), strict=True):
                media[modality] = _RowMedia(parts, is_used)
        return media_of_rows

    def _can_trim(self, batches: Sequence[Any], trimmed: list[Row]) -> bool:
        """Trimming must keep every placeholder, and cannot reach a column of media that has a value for each token."""
        for batch in batches:
            if any(values.shape[:2] == batch["input_ids"].shape for values in _media_columns(batch).values()):
                return False
        for token in self._placeholders.values():
            before = sum(int(batch["input_ids"].eq(token).sum()) for batch in batches)
            after = sum(int(row.columns["input_ids"].eq(token).sum()) for row in trimmed)
            if after != before:
                return False
        return True


def _has_text_and_media(batch: Any) -> bool:
    if not isinstance(batch, Mapping) or getattr(batch.get("input_ids"), "ndim", None) != 2:
        return False
    return bool(media_in(batch) or _has_position_axes(batch)) and not is_flat(batch)


def _has_position_axes(batch: Any) -> bool:
    """Return whether the positions are [axes, rows, width], with an axis for each of time, height and width."""
    positions = batch.get("position_ids")
    return torch.is_tensor(positions) and positions.shape[1:] == batch["input_ids"].shape


def _media_columns(batch: Any) -> dict[str, Tensor]:
    return {name: values for columns in media_in(batch).values() for name, values in columns.items()}


def _media_shapes(batch: Any) -> dict[str, torch.Size]:
    return {name: values.shape[1:] for name, values in _media_columns(batch).items()}


def _text_of(batch: Any) -> dict[str, Any]:
    """Return the batch without its media, and with the rows first in every column."""
    media = _media_columns(batch)
    text = {name: values for name, values in batch.items() if name not in media}
    if _has_position_axes(batch):
        text["position_ids"] = text["position_ids"].movedim(0, -1)
    return text


def _has_unknown_columns(batch: Any) -> bool:
    """Return whether the batch has a tensor that is not media, and of which it is not known that it goes by row."""
    for name, values in _text_of(batch).items():
        is_known = name.endswith(("labels", "input_ids", "_mask", "rope_deltas")) or not torch.is_tensor(values)
        if not is_known and values.ndim > 0 and values.shape[:2] != batch["input_ids"].shape:
            return True
    return False
