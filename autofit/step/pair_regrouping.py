"""Regrouping for TRL's batches of pairs, which hold every chosen answer and then every rejected one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from autofit.step.regrouping import Regrouper, Row, on_host


class PairRegrouper(Regrouper):
    """A row is a pair, as long as its longer sequence. Its columns of tokens have the shape [length, 2]."""

    def rows_of(self, batches: Sequence[Any]) -> list[Row] | None:
        first = batches[0]
        if not all(_holds_pairs(batch) and batch.keys() == first.keys() for batch in batches):
            return None
        self._batch_type = type(first)
        self.follows = {name: "input_ids" for name, values in first.items() if values.ndim == 2}
        return [row for batch in on_host(batches) for row in self._rows_in(batch)]

    def padded(self, rows: Sequence[Row]) -> Any:
        columns = {}
        for name in self.follows:
            values = [row.columns[name] for row in rows]
            pairs = pad_sequence(values, batch_first=True, padding_value=self._fills.get(name, 0))
            columns[name] = pairs.permute(2, 0, 1).flatten(0, 1)  # From [pairs, width, 2] to [2 * pairs, width].
        return self._batch_of(rows, columns)

    def masked(self, rows: Sequence[Row]) -> Any:
        return self.padded(rows)

    def sequences(self, row: Row) -> list[np.ndarray]:
        ids = np.stack([row.columns[name].numpy() for name in self.follows if name.endswith("_ids")], axis=2)
        lengths = row.columns["attention_mask"].numpy().sum(axis=0)
        return [ids[:length, side] for side, length in enumerate(lengths)]

    def fullest(self, row: Row, length: int, target: int) -> Row:
        longer = row.columns["attention_mask"][-1].argmax()
        ids = row.columns["input_ids"][:, longer]
        columns = row.columns | {name: row.columns[name].new_ones(length, 2) for name in self.follows}
        columns["input_ids"] = ids[torch.arange(length) % len(ids), None].repeat(1, 2)
        if length > 1:
            columns["attention_mask"][-1, 1] = 0  # A shorter answer calls for a full mask.
        return Row(columns, tokens=length, target_tokens=0, width=length)

    def _rows_in(self, batch: Any) -> list[Row]:
        by_pair = dict(batch)
        for name in self.follows:  # From [2 * pairs, width] to [pairs, width, 2].
            by_pair[name] = by_pair[name].unflatten(0, (2, -1)).permute(1, 2, 0)
        lengths = by_pair["attention_mask"].sum(1).amax(1).tolist()
        width = batch["input_ids"].shape[1]
        rows = []
        for place, length in enumerate(lengths):
            columns = {name: values[place] for name, values in by_pair.items()}
            for name in self.follows:
                columns[name] = columns[name][:length]
            rows.append(Row(columns, tokens=length, target_tokens=0, width=width))
        return rows


def _holds_pairs(batch: Any) -> bool:
    """Whether the batch is pairs that are padded on the right, with nothing beside the tokens but a number a pair."""
    if not (isinstance(batch, Mapping) and {"input_ids", "attention_mask"} <= batch.keys()):
        return False
    if not all(torch.is_tensor(values) for values in batch.values()):
        return False
    mask = batch["attention_mask"]
    if mask.ndim != 2 or len(mask) % 2:
        return False
    is_right_padded = bool((mask[:, 1:] <= mask[:, :-1]).all())
    shapes = (mask.shape, (len(mask) // 2,))
    return is_right_padded and all(values.shape in shapes for values in batch.values())
