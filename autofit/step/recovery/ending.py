"""When no rung is left: the error, which says what ran out and what would have fitted."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from autofit.errors import AutofitError
from autofit.step.cutting.flat import is_flat
from autofit.step.recovery.rewind import width_of
from autofit.values import MIB, format_bytes


class TrainingOutOfMemory(AutofitError, torch.OutOfMemoryError):
    """A run is out of memory, with nothing left to try."""


class Shortage(NamedTuple):
    """What was known of the memory when an allocation failed."""

    asked_bytes: int | None
    free_bytes: int

    def in_words(self) -> str:
        if self.asked_bytes is None:
            return f"{format_bytes(self.free_bytes)} was free."
        short = self.asked_bytes - self.free_bytes
        asked = f"It asked for {format_bytes(self.asked_bytes)} with {format_bytes(self.free_bytes)} free"
        return f"{asked}, so it is at least {format_bytes(short)} short." if short > 0 else f"{asked}, in pieces."


def longest_row_in_words(batches: Sequence[Any]) -> str:
    """Say where a step's longest row is, or nothing if its tokens do not come in rows."""
    number = max(range(len(batches)), key=lambda index: width_of(batches[index]), default=None)
    if number is None or not width_of(batches[number]) or is_flat(batches[number]):
        return ""
    batch: Mapping[str, Any] = batches[number]
    mask = batch.get("attention_mask")
    lengths = mask.sum(-1).tolist() if isinstance(mask, torch.Tensor) and mask.ndim == 2 else [width_of(batch)]
    row = lengths.index(max(lengths))
    return f"Its longest row has {int(lengths[row]):,} tokens, and is row {row + 1} of micro-batch {number + 1}."


def what_would_fit(*, width: int, widest_finished: int, lost_bytes: int) -> str:
    """`lost_bytes` is how much less memory is free between steps than early in the run."""
    remedies = []
    if 0 < widest_finished < width:
        remedies.append(f"rows of up to {widest_finished:,} tokens have fitted")
    if lost_bytes >= MIB:
        remedies.append(f"earlier steps fitted with {format_bytes(lost_bytes)} more free memory")
    if not remedies:
        return "It needs more memory, shorter rows or fewer weights that train."
    return f"What would fit: {', and '.join(remedies)}."
