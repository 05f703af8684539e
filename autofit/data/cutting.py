"""Making a tokenized row shorter."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from autofit.data.sample import is_target

LABELS = ("labels", "label")


def can_cut(row: Any) -> bool:
    """Any other column than these may point into the tokens, as an answer's start does."""
    if not isinstance(row, Mapping) or np.ndim(row.get("input_ids", 0)) != 1:
        return False
    others = (value for name, value in row.items() if not (is_target(name) or name in (*LABELS, "seq_lengths")))
    return all(hasattr(value, "__len__") and len(value) == len(row["input_ids"]) for value in others)


def sequences_in(row: Any) -> dict[str, list[int]]:
    """Of a row that a collator joins from a prompt and its answers, as TRL's do for preferences."""
    is_in_parts = isinstance(row, Mapping) and "input_ids" not in row
    return (
        {name: ids for name, ids in row.items() if name.endswith("_ids") and isinstance(ids, list)}
        if is_in_parts
        else {}
    )


def joined_length(row: Any) -> int:
    answers = sequences_in(row)
    return len(answers.pop("prompt_ids", ())) + max(map(len, answers.values()), default=0)


def last_token(row: Mapping[str, Any]) -> int:
    """Where its padding starts."""
    seen = (index + 1 for index, is_seen in enumerate(row.get("attention_mask", ())) if is_seen)
    return max(seen, default=len(row["input_ids"]))


def last_tokens(row: Any, count: int, end: int | None = None) -> Any:
    """The end of a row has its labels and its end token. One of text, or of a table of sequences, stays whole."""
    if parts := sequences_in(row):
        share = min(count / max(joined_length(row), 1), 1)
        return row | {name: ids[-max(round(share * len(ids)), 1) :] for name, ids in parts.items()}
    if not isinstance(row, Mapping) or "input_ids" not in row or np.ndim(row["input_ids"][0]):
        return row
    length, stop = len(row["input_ids"]), end or last_token(row)

    def cut(values: Any) -> Any:
        is_per_token = hasattr(values, "__len__") and not isinstance(values, str) and getattr(values, "ndim", 1) > 0
        return values[max(stop - count, 0) : stop] if is_per_token and len(values) == length else values

    short = {name: cut(values) for name, values in row.items()}
    return short | ({"seq_lengths": [len(short["input_ids"])]} if "seq_lengths" in row else {})
