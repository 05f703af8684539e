"""Taking a step's collated batches apart into rows, and putting any of those together again, padded or end to end.

It works on what the collator made, so that the loader, its workers and its random numbers are the fixed split's.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from autofit.data.examples.shapes import IGNORED
from autofit.data.sample import is_target
from autofit.spec.tasks import Task

_INPUT, _TARGET = "input_ids", "labels"
LEFT, LABELLED = "left", "labelled"


class Row(NamedTuple):
    columns: dict[str, Any]
    """Without their padding."""
    tokens: int
    target_tokens: int
    width: int
    """Of the batch that it came in."""


class Regrouper:
    """It learns from the batches how the collator pads."""

    def __init__(self, task: Task, pad_token_id: int) -> None:
        self._task, self._batch_type = task, dict[str, Any]
        self._fills: dict[str, Any] = {_INPUT: pad_token_id, _TARGET: IGNORED}
        self._pads_left: dict[str, bool] = {}
        self._per_row: set[str] = set()
        self._constants: dict[str, Any] = {}
        self.follows: dict[str, str] = {}
        """For each column with a value for every token, the column whose length it has."""
        self.padding: set[str] = set()
        """What it has seen of padding that a gradient check or a confirmation must have seen too."""

    def rows_of(self, batches: Sequence[Any]) -> list[Row] | None:
        """None if they are not rows of tokens, or hold something that cannot be told apart by row."""
        if not all(self._is_regular(batch) and batch.keys() == batches[0].keys() for batch in batches):
            return None
        self._batch_type = type(batches[0])
        self._constants = {name: value for name, value in batches[0].items() if _is_constant(value)}
        self.follows = {name: lead for name in batches[0] if (lead := self._lead_of(name, batches))}
        self._per_row |= batches[0].keys() - self.follows.keys()
        for name in batches[0].keys() - self.follows.keys():
            if len({_form_of(batch[name]) for batch in batches}) > 1:
                return None
        rows = [row for batch in batches for row in self._rows_in(batch)]
        # A collator that has padded nothing so far may pad in its own way.
        is_unknown = "attention_mask" in self.follows and _INPUT not in self._pads_left and len(rows) > len(batches)
        return None if is_unknown and len({row.tokens for row in rows}) > 1 else rows

    def padded(self, rows: Sequence[Row]) -> Any:
        def pad(name: str) -> torch.Tensor:
            side = "left" if self._pads_left.get(self.follows[name]) else "right"
            return pad_sequence([row.columns[name] for row in rows], True, self._fills.get(name, 0), side)

        return self._batch_of(rows, {name: pad(name) for name in self.follows})

    def flat(self, rows: Sequence[Row]) -> Any:
        joined = {name: torch.cat([row.columns[name] for row in rows])[None] for name in self.follows}
        places = torch.cat([torch.arange(row.tokens) for row in rows])[None]
        # Otherwise a row's last token would learn to predict the next row's first.
        joined[_TARGET] = joined[_TARGET].masked_fill(places == 0, IGNORED)
        return self._batch_of(rows, {"position_ids": places, "attention_mask": torch.ones_like(places)} | joined)

    def fullest(self, row: Row, length: int, target: int) -> Row:
        """The row's end, repeated if need be. Every token has a label, as a loss may keep only those."""
        columns = dict(row.columns)
        for name, lead in self.follows.items():
            values, count = columns[name], length if lead == _INPUT else target
            columns[name] = values[torch.arange(len(values) - count, len(values)) % len(values)]
        if _TARGET in self.follows and len(known := row.columns[_TARGET][row.columns[_TARGET] != IGNORED]):
            columns[_TARGET] = columns[_TARGET].where(columns[_TARGET] != IGNORED, known[0])
        if LABELLED in self.padding and length > 1:  # Such padding stays, and calls for a full mask.
            columns["attention_mask"][-1] = 0
        return Row(columns, length, target, length)

    def _batch_of(self, rows: Sequence[Row], per_token: dict[str, torch.Tensor]) -> Any:
        others = {name: [row.columns[name] for row in rows] for name in rows[0].columns if name not in self.follows}
        stacked = {name: torch.stack(each) if torch.is_tensor(each[0]) else each for name, each in others.items()}
        return self._batch_type(per_token | stacked | self._constants)

    def _is_regular(self, batch: Any) -> bool:
        leads = (_INPUT, _TARGET) if self._task.has_target else (_INPUT,)
        if not (
            isinstance(batch, Mapping) and all(torch.is_tensor(batch.get(n)) and batch[n].ndim == 2 for n in leads)
        ):
            return False
        if "position_ids" in batch and "attention_mask" not in batch:  # Several rows are laid end to end already.
            return False
        rows, mask = len(batch[_INPUT]), batch.get("attention_mask", batch[_INPUT])
        return getattr(mask, "shape", None) == batch[_INPUT].shape and all(
            _is_constant(value) or (len(value) if isinstance(value, list) else _rows_in_tensor(value)) == rows
            for value in batch.values()
        )

    def _lead_of(self, name: str, batches: Sequence[Any]) -> str | None:
        """A column that once had another width is no column of tokens, although its width may match by chance."""
        lead = _TARGET if self._task.has_target and is_target(name) else _INPUT
        matches = all(torch.is_tensor(batch[name]) and batch[name].shape[:2] == batch[lead].shape for batch in batches)
        return lead if matches and name not in self._per_row else None

    def _rows_in(self, batch: Any) -> list[Row]:
        own = {name: v.cpu() if torch.is_tensor(v) else v for name, v in batch.items() if name not in self._constants}
        spans = {lead: self._spans(own, lead) for lead in set(self.follows.values())}
        rows = []
        for place in range(len(own[_INPUT])):
            columns = {
                name: values[place, spans[self.follows[name]][place]] if name in self.follows else values[place]
                for name, values in own.items()
            }
            target_tokens = len(columns[_TARGET]) if _TARGET in spans else 0
            rows.append(Row(columns, len(columns[_INPUT]), target_tokens, own[_INPUT].shape[1]))
        return rows

    def _spans(self, batch: dict[str, Any], lead: str) -> list[slice]:
        """Of each row, all that is attended to or has a label."""
        mask = batch.get("attention_mask") if lead == _INPUT else None
        has_labels = self.follows.get(_TARGET) == lead and batch[_TARGET].ndim == 2
        labelled = batch[_TARGET].ne(IGNORED).numpy() if has_labels else np.zeros(batch[lead].shape, bool)
        if mask is not None:
            attended = mask.ne(0).numpy()
            kept = attended | labelled
            self.padding |= {LABELLED} if (kept != attended).any() else set()
            self.padding |= {LEFT} if not attended[:, 0].all() else set()
        else:  # Nothing that a decoder reads after its last label reaches the loss.
            kept = labelled | (lead == _INPUT and not self._task.is_causal)
        width = kept.shape[1]
        starts, stops = kept.argmax(1) * (mask is not None), width - kept[:, ::-1].argmax(1)
        shortest = int((stops - starts).argmin())
        shows_padding = (mask is not None or lead == _TARGET) and stops[shortest] - starts[shortest] < width
        if shows_padding and lead not in self._pads_left:
            self._pads_left[lead] = is_left = bool(starts[shortest])
            for name in (name for name, each in self.follows.items() if each == lead):
                self._fills[name] = batch[name][shortest, 0 if is_left else -1].flatten()[0].item()
        return list(map(slice, starts.tolist(), stops.tolist()))


def _is_constant(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _rows_in_tensor(value: Any) -> int | None:
    return len(value) if torch.is_tensor(value) and value.ndim else None


def _form_of(value: Any) -> object:
    """What must be alike in two batches for their rows to be stacked."""
    return value if _is_constant(value) else getattr(value, "shape", (0,))[1:]
