"""How many tokens any group of a step's rows comes to: padded, laid end to end, or with shared beginnings once."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from autofit.data.prefixes import common_length, distinct_tokens


class RowSizes:
    """A row may be a pair of sequences. Then its tokens count half, as its length is that of one sequence."""

    def __init__(
        self, lengths: Sequence[int], sequences: Sequence[Sequence[np.ndarray]] = (), *, shares_prefixes: bool = False
    ) -> None:
        """`lengths` are the rows' own, when padded alone. `sequences` has each row's tokens, if those are known."""
        self.lengths = np.array(lengths)
        self.shares_prefixes = shares_prefixes and bool(sequences)
        self._sequences = sequences
        self.real = self.lengths.astype(float)
        """Each row's tokens without padding."""
        if sequences:
            self.real = np.array([sum(map(len, own)) / len(own) for own in sequences])
        self.alone = self.real
        """Each row's tokens in a group of its own, with no padding and nothing shared twice."""
        if self.shares_prefixes:
            self.alone = np.array([distinct_tokens(own) / len(own) for own in sequences])

    def __len__(self) -> int:
        return len(self.lengths)

    def by_beginning(self, rows: Sequence[int]) -> list[int]:
        """Sort the rows so that those that begin alike are side by side."""
        return sorted(rows, key=self._ranks.__getitem__)

    def added(self, order: Sequence[int]) -> np.ndarray:
        """Return the tokens that each row adds to a group that has the one before it. Another may save it more."""
        added = self.alone[list(order)]
        if self.shares_prefixes:
            added[1:] -= [self._shared(one, other) for one, other in itertools.pairwise(order)]
        return added

    def distinct(self, rows: Sequence[int]) -> float:
        """Return the tokens of these rows in one group."""
        return float(self.added(self.by_beginning(rows) if self.shares_prefixes else rows).sum())

    def _shared(self, one: int, other: int) -> float:
        first, last = sorted((self._ranks[one], self._ranks[other]))
        return float(self._shared_with_next[first:last].min())

    @functools.cached_property
    def _beginnings(self) -> list[np.ndarray]:
        """What all of each row's sequences begin with."""
        return [own[0][: min(common_length(own[0], other) for other in own)] for own in self._sequences]

    @functools.cached_property
    def _ranks(self) -> dict[int, int]:
        order = sorted(range(len(self)), key=lambda row: self._beginnings[row].tobytes())
        return {row: rank for rank, row in enumerate(order)}

    @functools.cached_property
    def _shared_with_next(self) -> np.ndarray:
        beginnings = [self._beginnings[row] for row in self._ranks]
        lengths = [common_length(one, other) for one, other in itertools.pairwise(beginnings)]
        return np.array(lengths) / len(self._sequences[0])
