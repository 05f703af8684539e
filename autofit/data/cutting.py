"""Making a tokenized row shorter."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autofit.data.sample import is_target

LABELS = ("labels", "label")


def can_cut(row: Any) -> bool:
    """Say whether a row holds only labels and values for each token. Any other column may point into the tokens."""
    if not isinstance(row, Mapping) or np.ndim(row.get("input_ids", 0)) != 1:
        return False
    others = (value for name, value in row.items() if not (is_target(name) or name in (*LABELS, "seq_lengths")))
    return all(hasattr(value, "__len__") and len(value) == len(row["input_ids"]) for value in others)


def sequences_in(row: Any) -> dict[str, list[int]]:
    """Return the prompt and the answers of a row that a collator joins, as TRL's do for preferences."""
    if not isinstance(row, Mapping) or "input_ids" in row:
        return {}
    return {name: ids for name, ids in row.items() if name.endswith("_ids") and isinstance(ids, list)}


def joined_length(row: Any) -> int:
    """Return the length of a row's prompt with its longest answer."""
    answers = sequences_in(row)
    prompt = answers.pop("prompt_ids", ())
    return len(prompt) + max(map(len, answers.values()), default=0)


def attended_span(row: Mapping[str, Any]) -> range:
    """Return the places of a row's tokens, between any padding that it has of its own."""
    attended = [place for place, is_seen in enumerate(row.get("attention_mask", ())) if is_seen]
    return range(attended[0], attended[-1] + 1) if attended else range(len(row["input_ids"]))


def last_tokens(row: Any, count: int) -> Any:
    """Return a row cut to its last `count` tokens, since its labels and its end token are at the end.

    A row of text, or one whose input_ids are several sequences, stays whole.
    """
    if parts := sequences_in(row):
        share = min(count / max(joined_length(row), 1), 1)
        return row | {name: ids[-max(round(share * len(ids)), 1) :] for name, ids in parts.items()}
    if not isinstance(row, Mapping) or "input_ids" not in row or np.ndim(row["input_ids"][0]):
        return row
    stop = attended_span(row).stop
    return tokens_at(row, range(max(stop - count, 0), stop))


def tokens_at(row: Mapping[str, Any], places: Sequence[int]) -> dict[str, Any]:
    """Return a row with only these places of each column that has a value for every token."""
    length = len(row["input_ids"])

    def cut(values: Any) -> Any:
        is_sequence = hasattr(values, "__len__") and not isinstance(values, str) and getattr(values, "ndim", 1) > 0
        if not is_sequence or len(values) != length:
            return values
        return values[list(places)] if hasattr(values, "ndim") else [values[place] for place in places]

    short = {name: cut(values) for name, values in row.items()}
    if "seq_lengths" in row:
        short["seq_lengths"] = [len(short["input_ids"])]
    return short
