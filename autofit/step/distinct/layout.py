"""Which of a batch's positions are distinct tokens. Padding is none, and rows that begin alike share those tokens."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from autofit.data.prefixes import common_length


class Line(NamedTuple):
    """A row as attention sees it: its new tokens are the queries, and all of its tokens are the keys."""

    row: int
    columns: np.ndarray
    """Where its tokens are in the row."""
    tokens: np.ndarray
    """The number of each among the distinct tokens."""
    shared: int
    """How many of the first belong to an earlier line."""

    @property
    def new(self) -> int:
        return len(self.tokens) - self.shared


class Layout(NamedTuple):
    lines: list[Line]
    """A row that is all the beginning of another has none. Their new tokens are numbered in this order."""
    places: np.ndarray
    """Where each distinct token first comes in the flattened batch."""
    tokens: np.ndarray
    """[rows, width]: the number of each position's distinct token, or -1 for padding that is dropped."""

    def positions(self) -> "Positions":
        kept = int((self.tokens >= 0).sum())
        return Positions(padding=self.tokens.size - kept, shared=kept - len(self.places), distinct=len(self.places))


@dataclasses.dataclass
class Positions:
    """Counts of positions, by what they hold."""

    padding: int = 0
    shared: int = 0
    """Tokens that repeat the beginning of another row."""
    distinct: int = 0

    @property
    def total(self) -> int:
        return self.padding + self.shared + self.distinct

    def add(self, other: "Positions") -> None:
        self.padding += other.padding
        self.shared += other.shared
        self.distinct += other.distinct


def layout_of(attended: np.ndarray, identities: np.ndarray | None, *, is_causal: bool) -> Layout:
    """Lay out a batch, given its attention mask.

    `identities` is [rows, width, any]: all that tells a token from another. Without it, nothing is shared.
    """
    row_count, width = attended.shape
    columns = [np.flatnonzero(row) for row in attended]
    order = sorted(range(row_count), key=lambda row: -len(columns[row]))
    shared_counts = [0] * row_count
    if identities is not None:
        sequences = [identities[row, columns[row]] for row in range(row_count)]
        # In this order, a row shares no more with any earlier one than with the one just before it.
        order.sort(key=lambda row: sequences[row].tobytes(), reverse=True)
        for before, row in itertools.pairwise(order):
            shared_counts[row] = common_length(sequences[before], sequences[row])

    lines = []
    places = []
    tokens = np.full((row_count, width), -1)
    count = 0
    before_tokens = np.arange(0)
    for row in order:
        shared = shared_counts[row]
        new_columns = columns[row][shared:]
        own_tokens = np.concatenate([before_tokens[:shared], count + np.arange(len(new_columns))])
        tokens[row, columns[row]] = own_tokens
        if len(new_columns):
            lines.append(Line(row, columns[row], own_tokens, shared))
            places.append(row * width + new_columns)
        count += len(new_columns)
        before_tokens = own_tokens

    if is_causal:  # The last of a row's left padding predicts its first token. It attends to nothing.
        last_paddings = np.array([row * width + own[0] - 1 for row, own in enumerate(columns) if own[0]], dtype=int)
        tokens.flat[last_paddings] = count + np.arange(len(last_paddings))
        places.append(last_paddings)
    return Layout(lines, np.concatenate(places), tokens)
