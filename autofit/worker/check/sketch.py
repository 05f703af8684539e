"""A count sketch: a few numbers for each tensor, which keep its norm and its distance from another."""

import torch
from torch import Tensor, nn

_SIZE = 256
"""The length of a sketch."""
_SIGNS = 2**20
"""How many random signs are kept. A larger tensor is taken in rows of this length, each with a sign of its own."""


class Sketcher:
    """Makes sketches. It is linear, so the sketches of a gradient's parts add up to the sketch of their sum."""

    def __init__(self, device: torch.device) -> None:
        bits = torch.randint(2, (_SIGNS,), generator=torch.Generator().manual_seed(0))
        self._signs = bits.to(device) * 2.0 - 1

    def of(self, gradient: Tensor | None) -> Tensor:
        total = self._signs.new_zeros(_SIZE)
        if gradient is None:
            return total
        values = getattr(gradient, "_local_tensor", gradient).to_dense().flatten().float()
        rows = len(values) // _SIGNS
        if rows:
            whole_rows = values[: rows * _SIGNS].view(rows, _SIGNS)
            total += self._folded(self._signs[:rows] @ whole_rows)
        return total + self._signs[rows] * self._folded(values[rows * _SIGNS :])

    def _folded(self, row: Tensor) -> Tensor:
        """Give each value its sign, and add them up into `_SIZE` buckets."""
        signed = nn.functional.pad(row * self._signs[: len(row)], (0, -len(row) % _SIZE))
        return signed.view(len(signed) // _SIZE, _SIZE).sum(0)
