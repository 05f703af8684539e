"""Tables of tokens, whose passes lose the padding that no row of theirs needs."""

import copy
from collections.abc import Sequence
from typing import Any

from autofit.step.regrouping import LEFT, Regrouper, Row


class TrimmingCutter:
    """Takes only batches whose loss cannot tell that they were trimmed. Any other is left to be sliced as it is."""

    def __init__(self, regrouper: Regrouper) -> None:
        self._regrouper = regrouper

    def rows_of(self, batches: Sequence[Any]) -> list[Row] | None:
        regrouper = self._regrouper
        rows = regrouper.rows_of(batches)
        if rows is None or LEFT in regrouper.padding:  # Without it, a row's tokens would have other positions.
            return None
        if "labels" not in batches[0]:  # The loss of question answering is a softmax over all positions.
            return None
        return rows

    def padded(self, rows: Sequence[Row]) -> Any:
        return self._regrouper.padded(rows)

    def __copy__(self) -> "TrimmingCutter":
        return TrimmingCutter(copy.copy(self._regrouper))
