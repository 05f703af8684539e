"""Which of a batch's labels a loss has to score, where rows share tokens: each token once for each of its targets."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from autofit.data.examples.shapes import IGNORED


class Scored(NamedTuple):
    places: np.ndarray
    """Where each distinct pair of a token and its target first comes in the flattened batch."""
    counts: np.ndarray
    """How many positions hold that pair."""
    numbers: np.ndarray
    """[rows, width]: the number of each position's pair, or -1 where it has no label."""
    tokens: int
    """The batch's distinct tokens, with labels or without."""

    @classmethod
    def of(cls, tokens: np.ndarray, targets: np.ndarray) -> "Scored":
        """`tokens` has the number of each position's distinct token, and `targets` what that is to predict."""
        labelled = np.flatnonzero(targets != IGNORED)
        pairs = tokens.flat[labelled] * (targets.max() + 1) + targets.flat[labelled]
        _, firsts, inverse, counts = np.unique(pairs, return_index=True, return_inverse=True, return_counts=True)
        numbers = np.full(tokens.shape, -1)
        numbers.flat[labelled] = inverse
        return cls(labelled[firsts], counts, numbers, tokens=int(tokens.max()) + 1)

    def leave_on(self, hidden: Tensor) -> None:
        """Tell the loss that gets these hidden states."""
        vars(_whole(hidden))["scored"] = self


def scored_of(hidden: Tensor) -> Scored | None:
    """Return what a backbone left on its output, if these hidden states are all of that."""
    whole = _whole(hidden)
    scored = vars(whole).get("scored")
    is_all_of_it = hidden.numel() == whole.numel() and hidden.is_contiguous()
    return scored if scored and is_all_of_it and hidden.shape[:-1] == scored.numbers.shape else None


def _whole(tensor: Tensor) -> Tensor:
    """Return what the tensor is a view of. A model slices its hidden states, even to keep them all."""
    return tensor if tensor._base is None else tensor._base
