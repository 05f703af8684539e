"""How much of a step's tokens repeat a beginning that another of its rows has too."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from autofit.data.sample import Kept, Sample

_STEPS = 8
_LEAST_SHARED = 0.05
"""The share of a step's real tokens from which rows begin alike. A lone start token is less, in all but tiny rows."""
_ANSWERS = ("chosen_ids", "rejected_ids", "completion_ids")
"""TRL's columns for what follows `prompt_ids`. KTO's `KL_completion_ids` has a pass of its own, with no gradient."""


class TokenShares(NamedTuple):
    """Shares of the positions that a fixed split computes. They add up to 1."""

    padding: float
    shared: float
    """The tokens that repeat the beginning of another sequence of their step."""
    distinct: float


class _Tokens(NamedTuple):
    """One row, as its collator leaves it."""

    sequences: list[np.ndarray]
    width: int
    """The length of each sequence with the row's own padding."""


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """Return how many leading entries are equal. In arrays of [length, columns], every column must be."""
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    if differs.ndim > 1:
        differs = differs.any(axis=1)
    return int(differs.argmax()) if differs.any() else length


def sequences_of(row: Any) -> list[np.ndarray]:
    """Return the token sequences that a row trains on, without padding, or none if only its collator makes tokens.

    A packed row is one sequence. A collator may yet cut the sequences to its `max_length`.
    """
    if not isinstance(row, Mapping):
        return []
    if "input_ids" in row:
        return _without_padding(row["input_ids"], row.get("attention_mask"))
    prompt = _as_ids(row.get("prompt_ids", ()))
    return [np.concatenate([prompt, _as_ids(row[name])]) for name in _ANSWERS if name in row]


def _without_padding(ids: Any, mask: Any) -> list[np.ndarray]:
    if len(ids) and np.ndim(ids[0]):  # Several sequences, as for multiple choice.
        masks = [None] * len(ids) if mask is None else mask
        return list(itertools.chain.from_iterable(map(_without_padding, ids, masks)))
    tokens = _as_ids(ids)
    is_real = np.asarray(mask, dtype=bool)
    return [tokens[is_real] if is_real.shape == tokens.shape else tokens]


def _as_ids(values: Any) -> np.ndarray:
    return np.asarray(values, dtype=np.int64)


def distinct_tokens(sequences: Iterable[np.ndarray]) -> int:
    """Return the number of tokens when each shared beginning counts once: the nodes of the sequences' trie."""
    # The order of bytes is not that of numbers, but it too puts the sequences with one beginning side by side.
    in_order = sorted(map(_as_ids, sequences), key=np.ndarray.tobytes)
    repeated = sum(common_length(one, other) for one, other in itertools.pairwise(in_order))
    return sum(map(len, in_order)) - repeated


def token_shares(sample: Sample, step_rows: int, micro_batch: int) -> TokenShares | None:
    """Return what a few steps compute at `micro_batch` rows to a pass, or None if the rows have no tokens yet."""
    # A packed sample is made of repeated rows, and the same placeholder tokens stand for different images.
    can_share = not (sample.facts.is_packed or sample.facts.has_media)
    read = functools.cache(_tokens_of)
    positions = real = distinct = 0
    # A step of more rows than were drawn would repeat some, which the real one does not.
    for step in sample.steps(min(step_rows, len(sample.drawn)), _STEPS):
        rows = [read(kept) for kept in step]
        sequences = [sequence for row in rows for sequence in row.sequences]
        tokens = sum(map(len, sequences))
        real += tokens
        positions += _padded_positions(rows, micro_batch) if sample.pads else tokens
        distinct += distinct_tokens(sequences) if can_share else tokens
    if not real:
        return None
    return TokenShares(
        padding=(positions - real) / positions, shared=(real - distinct) / positions, distinct=distinct / positions
    )


def begin_alike(sample: Sample, step_rows: int) -> bool:
    """Say whether enough of a step's real tokens repeat a shared beginning for sharing to be worth a trial."""
    shares = token_shares(sample, step_rows, micro_batch=1)
    return shares is not None and shares.shared >= _LEAST_SHARED * (shares.shared + shares.distinct)


def trained_sequences(kept: Kept) -> list[np.ndarray]:
    """Return a sampled row's sequences as its collator leaves them, or none if only that makes its tokens."""
    return _tokens_of(kept).sequences


def _tokens_of(kept: Kept) -> _Tokens:
    """Return a row's sequences, cut to the width that the scan saw. TRL truncates a pair only as it collates."""
    sequences = sequences_of(kept.row)
    if not sequences:
        return _Tokens([], width=0)
    axes = [extent for name, extent in kept.size.extents if name.startswith("input_ids[")]
    width = axes[-1] if axes else kept.size.length // len(sequences)
    return _Tokens([sequence[:width] for sequence in sequences], width)


def _padded_positions(rows: list[_Tokens], micro_batch: int) -> int:
    positions = 0
    for start in range(0, len(rows), micro_batch):
        batch = rows[start : start + micro_batch]
        positions += max(row.width for row in batch) * sum(len(row.sequences) for row in batch)
    return positions
