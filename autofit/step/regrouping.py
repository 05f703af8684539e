"""Taking a step's collated batches apart into rows, and putting any of those together again.

It works on what the collator made, so that the loader, its workers and its random numbers are the untuned run's.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from autofit.data.examples.shapes import IGNORED
from autofit.data.sample import is_target
from autofit.spec.tasks import Task
from autofit.step.modalities import media_in

_INPUT, _TARGET, _MASK = "input_ids", "labels", "attention_mask"
LEFT, LABELLED = "left", "labelled"
"""The unusual kinds of padding: before the tokens, and with labels."""


class Row(NamedTuple):
    columns: dict[str, Any]
    """The row's part of each of the batch's columns, without padding."""
    tokens: int
    target_tokens: int
    width: int
    """The padded width of the batch that the row came in."""
    source: int | None = None
    """Which of the batches that were taken apart together that was."""


class Regrouper:
    """Learns from the batches how the collator pads, and pads new groups in the same way."""

    def __init__(self, task: Task, pad_token_id: int) -> None:
        self._task = task
        self._batch_type: type = dict
        self._fills: dict[str, Any] = {_INPUT: pad_token_id, _TARGET: IGNORED}
        self._pads_left: dict[str, bool] = {}
        self._not_of_tokens: set[str] = set()
        self._not_of_rows: set[str] = set()
        self._constants: dict[str, Any] = {}
        self.follows: dict[str, str] = {}
        """Maps each column that has a value for every token to its lead: the column whose length it has."""
        self.padding: set[str] = set()
        """The unusual kinds of padding seen so far. A gradient check and a confirmation must have seen them too."""

    def rows_of(self, batches: Sequence[Any]) -> list[Row] | None:
        """Return None if the batches are not rows of tokens, or hold something that cannot be told apart by row."""
        first = batches[0]
        if not all(self._is_regular(batch) and batch.keys() == first.keys() for batch in batches):
            return None
        self._batch_type = type(first)
        self._constants = {name: value for name, value in first.items() if is_constant(value)}
        self.follows = {name: lead for name in first if (lead := self._lead_of(name, batches))}
        other_columns = first.keys() - self.follows.keys()
        self._not_of_tokens |= other_columns
        for name in other_columns:
            if len({_form_of(batch[name]) for batch in batches}) > 1:
                return None
            if name != _TARGET and any(_is_rows_by_rows(batch[name]) for batch in batches):
                return None

        by_batch = map(self._rows_in, on_host(batches))
        rows = [row._replace(source=place) for place, own in enumerate(by_batch) for row in own]
        # A collator that has padded nothing so far may pad in its own way.
        has_unseen_padding = _MASK in self.follows and _INPUT not in self._pads_left and len(rows) > len(batches)
        if has_unseen_padding and len({row.tokens for row in rows}) > 1:
            return None
        return rows

    def padded(self, rows: Sequence[Row]) -> Any:
        """Return a batch of these rows, padded to the longest as the collator does it."""
        return self._batch_of(rows, self._padded_columns(rows, self._pads_left))

    def masked(self, rows: Sequence[Row]) -> Any:
        """Return a batch for a backbone that drops padding: its rows begin in one column, and a mask marks them."""
        mask = pad_sequence([torch.ones(row.tokens, dtype=torch.long) for row in rows], batch_first=True)
        return self._batch_of(rows, {_MASK: mask} | self._padded_columns(rows, pads_left={}))

    def sequences(self, row: Row) -> list[np.ndarray]:
        """Return each of a row's sequences as a table of all that tells one of its tokens from another."""
        names = [name for name in self.follows if name.endswith("_ids") and row.columns[name].ndim == 1]
        return [np.stack([row.columns[name].numpy() for name in names], axis=1)]

    def _padded_columns(self, rows: Sequence[Row], pads_left: Mapping[str, bool]) -> dict[str, torch.Tensor]:
        columns = {}
        for name, lead in self.follows.items():
            columns[name] = pad_sequence(
                [row.columns[name] for row in rows],
                batch_first=True,
                padding_value=self._fills.get(name, 0),
                padding_side="left" if pads_left.get(lead) else "right",
            )
        return columns

    def fullest(self, row: Row, length: int, target: int) -> Row:
        """Make a trial's row of these lengths from the end of a real one, repeated if need be.

        Every token gets a label, as a loss may keep logits only for those.
        """
        columns = dict(row.columns)
        for name, lead in self.follows.items():
            values = columns[name]
            count = length if lead == _INPUT else target
            columns[name] = values[torch.arange(len(values) - count, len(values)) % len(values)]
        if _TARGET in self.follows:
            real_labels = row.columns[_TARGET][row.columns[_TARGET] != IGNORED]
            if len(real_labels):
                columns[_TARGET] = columns[_TARGET].where(columns[_TARGET] != IGNORED, real_labels[0])
        if LABELLED in self.padding and length > 1:  # Such padding stays, and calls for a full mask.
            columns[_MASK][-1] = 0
        return Row(columns, tokens=length, target_tokens=target, width=length)

    def _batch_of(self, rows: Sequence[Row], token_columns: dict[str, torch.Tensor]) -> Any:
        columns: dict[str, Any] = dict(token_columns)
        for name in rows[0].columns:
            if name not in self.follows:
                values = [row.columns[name] for row in rows]
                columns[name] = torch.stack(values) if torch.is_tensor(values[0]) else values
        return self._batch_type(columns | self._constants)

    def _is_regular(self, batch: Any) -> bool:
        """Whether the batch is a table of padded tokens, and every other column is constant or has a value a row."""
        if not isinstance(batch, Mapping):
            return False
        leads = (_INPUT, _TARGET) if self._task.has_target else (_INPUT,)
        if not all(torch.is_tensor(batch.get(name)) and batch[name].ndim == 2 for name in leads):
            return False
        if "position_ids" in batch and _MASK not in batch:  # Several rows are laid end to end already.
            return False
        if _MASK in batch and getattr(batch[_MASK], "shape", None) != batch[_INPUT].shape:
            return False
        positions = batch.get("position_ids")
        if isinstance(positions, torch.Tensor) and positions.shape[:2] != batch[_INPUT].shape:  # [3, rows, width], say.
            return False
        if media_in(batch):  # As many images as rows need not be one for each.
            return False
        if any(self._is_another_text(name) for name in batch):
            return False
        for name, value in batch.items():
            if not is_constant(value) and _row_count(value) != len(batch[_INPUT]):
                self._not_of_rows.add(name)  # If it has as many values as rows later, that is by chance.
        return self._not_of_rows.isdisjoint(batch)

    def _is_another_text(self, name: str) -> bool:
        """Whether the column is a text with padding of its own, even where it is as wide as the first."""
        is_for_the_decoder = self._task.has_target and is_target(name)
        return _INPUT in name and name != _INPUT and not is_for_the_decoder

    def _lead_of(self, name: str, batches: Sequence[Any]) -> str | None:
        """Return the column whose length this one has, or None if it has no value for each token."""
        if name in self._not_of_tokens:  # It once had another width, so a match would be by chance.
            return None
        lead = _TARGET if self._task.has_target and is_target(name) else _INPUT
        if all(torch.is_tensor(batch[name]) and batch[name].shape[:2] == batch[lead].shape for batch in batches):
            return lead
        return None

    def _rows_in(self, batch: Any) -> list[Row]:
        batch = {name: values for name, values in batch.items() if name not in self._constants}
        spans = {lead: self._spans(batch, lead) for lead in set(self.follows.values())}
        row_count, width = batch[_INPUT].shape
        rows = []
        for place in range(row_count):
            columns = {name: values[place] for name, values in batch.items()}
            for name, lead in self.follows.items():
                columns[name] = columns[name][spans[lead][place]]
            target_tokens = len(columns[_TARGET]) if _TARGET in spans else 0
            rows.append(Row(columns, tokens=len(columns[_INPUT]), target_tokens=target_tokens, width=width))
        return rows

    def _spans(self, batch: dict[str, Any], lead: str) -> list[slice]:
        """Return the part of each row that is attended to or has a label."""
        row_count, width = batch[lead].shape
        labelled = np.zeros((row_count, width), bool)
        if self.follows.get(_TARGET) == lead and batch[_TARGET].ndim == 2:
            labelled = batch[_TARGET].ne(IGNORED).numpy()

        has_mask = lead == _INPUT and batch.get(_MASK) is not None
        starts = np.zeros(row_count, int)
        if has_mask:
            attended = batch[_MASK].ne(0).numpy()
            kept = attended | labelled
            starts = kept.argmax(1)
            if (kept != attended).any():
                self.padding.add(LABELLED)
            if not attended[:, 0].all():
                self.padding.add(LEFT)
        elif lead == _INPUT and not self._task.is_causal:
            kept = np.ones_like(labelled)
        else:  # Nothing that a decoder reads after its last label reaches the loss.
            kept = labelled
        stops = width - kept[:, ::-1].argmax(1)

        shortest = int((stops - starts).argmin())
        is_padded = stops[shortest] - starts[shortest] < width
        if is_padded and (has_mask or lead == _TARGET) and lead not in self._pads_left:
            self._learn_padding(batch, lead, row=shortest, is_left=bool(starts[shortest]))
        return [slice(start, stop) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def _learn_padding(self, batch: dict[str, Any], lead: str, *, row: int, is_left: bool) -> None:
        self._pads_left[lead] = is_left
        padded_place = 0 if is_left else -1
        for name, its_lead in self.follows.items():
            if its_lead == lead:
                self._fills[name] = batch[name][row, padded_place].flatten()[0].item()


def on_host(batches: Sequence[Any]) -> list[dict[str, Any]]:
    """Return the batches' columns on the host. All the ids, masks and labels come in one read of the device."""
    copies = [dict(batch) for batch in batches]
    ids = copies[0][_INPUT]
    alike = []
    for copy in copies:
        for name, values in copy.items():
            if torch.is_tensor(values) and (values.dtype, values.device) == (ids.dtype, ids.device):
                alike.append((copy, name))
            elif torch.is_tensor(values):
                copy[name] = values.cpu()
    joined = torch.cat([copy[name].flatten() for copy, name in alike]).cpu()
    for (copy, name), part in zip(alike, joined.split([copy[name].numel() for copy, name in alike]), strict=True):
        copy[name] = part.view(copy[name].shape)
    return copies


def pad_token_of(trainer: Any) -> int:
    """Prefer the model's padding token to the tokenizer's: a decoder that classifies finds each row's end by it."""
    config = getattr(trainer.model, "config", None)
    text_config = config.get_text_config() if config and hasattr(config, "get_text_config") else None
    for owner in (text_config, trainer.processing_class):
        token = getattr(owner, "pad_token_id", None)
        if isinstance(token, int) and token >= 0:
            return token
    return 0


def is_constant(value: object) -> bool:
    """Return whether a batch's value is the same for all of its rows."""
    return value is None or isinstance(value, bool | int | float | str)


def _is_rows_by_rows(value: Any) -> bool:
    """Return whether the value could have a number for each two rows, or be several inputs that each have the rows."""
    if isinstance(value, list):
        return len(value) > 1 and all(torch.is_tensor(part) and _row_count(part) == len(value) for part in value)
    return torch.is_tensor(value) and value.ndim == 2 and value.shape[0] == value.shape[1] > 1


def _row_count(value: Any) -> int | None:
    if isinstance(value, list) or (torch.is_tensor(value) and value.ndim > 0):
        return len(value)
    return None


def _form_of(value: Any) -> object:
    """Return what must be alike in two batches for their rows to be stacked."""
    if is_constant(value):
        return value
    return value.shape[1:] if torch.is_tensor(value) else ()
