"""What it takes to cut a collated batch into smaller ones."""

from collections.abc import Sequence
from typing import Any, Protocol

from autofit.step.regrouping import Row


class Cutter(Protocol):
    """`rows_of` rebinds what `padded` needs and never mutates it, so a shallow copy can outlive the next call."""

    def rows_of(self, batches: Sequence[Any]) -> list[Row] | None:
        """Return the batches' rows in order, or None if it is not certain which values belong to which row."""

    def padded(self, rows: Sequence[Row]) -> Any:
        """Return a batch of some of the rows from the last call of `rows_of`, laid out as the collator does it."""
