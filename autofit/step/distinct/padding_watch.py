"""Noticing that a user's loss reads padded positions. A term that begins late in a run is beyond any gradient check."""

import functools

import torch
from torch import Tensor


class PaddingWatch:
    def __init__(self) -> None:
        self._findings: list[Tensor] = []

    def follow(self, spread: Tensor, is_padding: Tensor) -> None:
        """Look in backward for a gradient at these positions of a tensor of the shape [rows, width, any]."""
        if spread.requires_grad:
            spread.register_hook(functools.partial(self._look, is_padding))

    def has_seen_a_gradient(self) -> bool:
        """Return whether any reached padding since the last call. This waits for the device."""
        findings, self._findings = self._findings, []
        return any(map(bool, findings))

    def _look(self, is_padding: Tensor, gradient: Tensor) -> None:
        # An overflow elsewhere gives NaN here, which is not above zero.
        is_read = torch.linalg.vector_norm(gradient, dim=-1) > 0
        self._findings.append((is_read & is_padding.to(gradient.device)).any())
