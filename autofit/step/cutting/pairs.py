"""TRL's batches of pairs that are no plain table of tokens, such as those with images."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autofit.step.cutting.protocol import Cutter
from autofit.step.regrouping import Row

_CHOSEN, _REJECTED = "chosen sequence", "rejected sequence"


class PairCutter:
    """Has another cutter take apart the sequences: every chosen one, then every rejected one. A row is a pair."""

    def __init__(self, sequences: Cutter) -> None:
        self._sequences = sequences

    def rows_of(self, batches: Sequence[Any]) -> list[Row] | None:
        first = batches[0]
        if not all(_has_pairs(batch) and batch.keys() == first.keys() for batch in batches):
            return None
        numbers = [_numbers_of_pairs(batch) for batch in batches]
        without_numbers = []
        for batch, names in zip(batches, numbers, strict=True):
            without_numbers.append(type(batch)({name: values for name, values in batch.items() if name not in names}))
        self._sequences = copy.copy(self._sequences)  # A copy of this cutter keeps the one that it has.
        sequences = self._sequences.rows_of(without_numbers)
        if sequences is None or len(sequences) != sum(len(batch["input_ids"]) for batch in batches):
            return None

        rows = []
        for batch, columns in zip(batches, numbers, strict=True):
            pair_count = len(batch["input_ids"]) // 2
            for place in range(pair_count):
                chosen = sequences[place]
                rejected = sequences[pair_count + place]
                pair = {name: values[place] for name, values in columns.items()}
                pair |= {_CHOSEN: chosen, _REJECTED: rejected}
                rows.append(Row(pair, tokens=max(chosen.tokens, rejected.tokens), target_tokens=0, width=chosen.width))
            sequences = sequences[2 * pair_count :]
        return rows

    def padded(self, rows: Sequence[Row]) -> Any:
        batch = self._sequences.padded([row.columns[side] for side in (_CHOSEN, _REJECTED) for row in rows])
        for name in rows[0].columns:
            if name not in (_CHOSEN, _REJECTED):
                batch[name] = torch.stack([row.columns[name] for row in rows])
        return batch


def _has_pairs(batch: Any) -> bool:
    return isinstance(batch, Mapping) and torch.is_tensor(batch.get("input_ids")) and len(batch["input_ids"]) % 2 == 0


def _numbers_of_pairs(batch: Any) -> dict[str, Any]:
    """Return the columns that have a number for each pair, such as a margin."""
    shape = (len(batch["input_ids"]) // 2,)
    return {name: values for name, values in batch.items() if getattr(values, "shape", None) == shape}
