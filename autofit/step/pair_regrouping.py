"""Regrouping for TRL's batches of pairs, which hold every chosen answer and then every rejected one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from autofit.step.regrouping import Regrouper, Row


class PairRegrouper(Regrouper):
    """A row is a pair, as long as its longer sequence. Each of its columns of tokens has two values at every place."""

    def rows_of(self, batches: Sequence[Any]) -> list[Row] | None:
        if not all(_holds_pairs(batch) and batch.keys() == batches[0].keys() for batch in batches):
            return None
        self._batch_type = type(batches[0])
        self.follows = {name: "input_ids" for name, values in batches[0].items() if values.ndim == 2}
        return [row for batch in batches for row in self._rows_in(batch)]

    def padded(self, rows: Sequence[Row]) -> Any:
        def pad(name: str) -> torch.Tensor:
            columns = pad_sequence([row.columns[name] for row in rows], True, self._fills.get(name, 0))
            return columns.permute(2, 0, 1).flatten(0, 1)

        return self._batch_of(rows, {name: pad(name) for name in self.follows})

    def fullest(self, row: Row, length: int, target: int) -> Row:
        ids = row.columns["input_ids"][:, row.columns["attention_mask"][-1].argmax()]
        columns = row.columns | {name: row.columns[name].new_ones(length, 2) for name in self.follows}
        columns["input_ids"] = ids[torch.arange(length) % len(ids), None].repeat(1, 2)
        columns["attention_mask"][-1, 1] = length == 1  # A shorter answer calls for a full mask.
        return Row(columns, length, 0, length)

    def _rows_in(self, batch: Any) -> list[Row]:
        own = {name: values.cpu() for name, values in batch.items()}
        own |= {name: own[name].unflatten(0, (2, -1)).permute(1, 2, 0) for name in self.follows}
        lengths, width = own["attention_mask"].sum(1).amax(1).tolist(), batch["input_ids"].shape[1]
        return [
            Row({name: v[at, :length] if name in self.follows else v[at] for name, v in own.items()}, length, 0, width)
            for at, length in enumerate(lengths)
        ]


def _holds_pairs(batch: Any) -> bool:
    """Padded on the right, and with nothing beside the tokens but a number for each pair."""
    if not (isinstance(batch, Mapping) and {"input_ids", "attention_mask"} <= batch.keys()):
        return False
    if not all(map(torch.is_tensor, batch.values())) or (mask := batch["attention_mask"]).ndim != 2 or len(mask) % 2:
        return False
    is_right_padded = bool((mask[:, 1:] <= mask[:, :-1]).all())
    return is_right_padded and all(values.shape in (mask.shape, (len(mask) // 2,)) for values in batch.values())
