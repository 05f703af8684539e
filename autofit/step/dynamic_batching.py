"""Dynamic batching at work in one trainer: which passes a step makes, and the model's state for each."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from autofit.hf.checkpointing import set_checkpoint_function
from autofit.models.layers import find_layers
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.checkpointing import checkpointed_layers
from autofit.spec.workload import Workload
from autofit.step.grouping import Group, Grouper
from autofit.step.regrouping import Regrouper, Row
from autofit.step.row_sizes import RowSizes
from autofit.techniques.attention import cudnn_attention
from autofit.techniques.recompute import NON_REENTRANT


class RowGroup(NamedTuple):
    """The rows of one forward and backward pass."""

    rows: list[Row]
    depth: int = 0
    """How many layers dynamic batching checkpoints for them."""


class DynamicBatcher:
    def __init__(
        self,
        batching: DynamicBatching,
        regrouper: Regrouper,
        *,
        candidate: Candidate,
        workload: Workload,
        model: nn.Module,
    ) -> None:
        self.batching = batching
        self.regrouper = regrouper
        self._candidate = candidate
        self._is_flat = candidate.batching == "flat"
        self._has_uniform_layers = workload.has_uniform_layers
        self._layers = find_layers(model)
        self._has_warned = False

    @property
    def grouper(self) -> Grouper:
        return Grouper(self.batching, is_flat=self._is_flat, micro_tokens=self._candidate.micro_tokens)

    def narrowed(self, token_share: float) -> "DynamicBatcher":
        """Return a copy with this share of each budget."""
        budgets = tuple((depth, max(int(token_share * tokens), 1)) for depth, tokens in self.batching.budgets)
        narrow = copy.copy(self)
        narrow.batching = self.batching.model_copy(update={"budgets": budgets})
        return narrow

    def sizes(self, rows: Sequence[Row], *, shares_prefixes: bool = False) -> RowSizes:
        lengths = [self.batching.length_of(row.tokens, row.target_tokens) for row in rows]
        sequences = [] if self.batching.longest_target else list(map(self.regrouper.sequences, rows))
        return RowSizes(lengths, sequences, shares_prefixes=shares_prefixes)

    def rows_of(self, batches: Sequence[Any]) -> list[Row]:
        """Take the batches apart. Return no rows if that fails, or if they are padded in a way that was not checked."""
        rows = self.regrouper.rows_of(batches) or []
        checked_padding = self.batching.padding
        if checked_padding is not None and not self.regrouper.padding.issubset(checked_padding):
            return []
        return rows

    def groups(self, batches: Sequence[Any], *, shares_prefixes: bool = False) -> list[RowGroup]:
        """Regroup the rows of these batches, or return no groups if they must keep their fixed split."""
        rows = self.rows_of(batches)
        if rows:
            return self.groups_of(rows, shares_prefixes=shares_prefixes)
        if not self._has_warned:
            self._has_warned = True
            why = "A step's batches are not rows of tokens, padded as those that were measured"
            warnings.warn(f"{why}, so it keeps fixed micro-batches. autofit.tune_trainer measures yours.", stacklevel=2)
        return []

    def groups_of(self, rows: Sequence[Row], *, shares_prefixes: bool = False) -> list[RowGroup]:
        groups = self.grouper.groups(self.sizes(rows, shares_prefixes=shares_prefixes))
        return [RowGroup([rows[place] for place in group.rows], group.depth) for group in groups]

    def for_evaluation(self, rows: Sequence[Row]) -> list[Group]:
        """Group an evaluation batch's rows, or return no groups if it must stay whole."""
        sizes = self.sizes(rows)
        longest = int(sizes.lengths.max())
        if longest > self.batching.longest:  # Nothing is known of the model at such a length.
            return []
        # Nothing is kept for backward, and no part of a batch needs more than the batch. So that is the one budget.
        whole_batch = len(rows) * longest
        batching = self.batching.model_copy(update={"budgets": ((0, whole_batch),)})
        return Grouper(batching, is_flat=False, micro_tokens=whole_batch).groups(sizes)

    @contextlib.contextmanager
    def running(self, group: RowGroup) -> Iterator[Any]:
        """Set the model up for a group's pass, and yield its batch."""
        with self._checkpointing(group.depth), cudnn_attention(self.batching.cudnn_attention):
            yield self.regrouper.masked(group.rows) if self._is_flat else self.regrouper.padded(group.rows)

    @contextlib.contextmanager
    def _checkpointing(self, depth: int) -> Iterator[None]:
        """Checkpoint this many layers, in place of the number that the fixed split has."""
        if depth == self._candidate.checkpointed(len(self._layers)):
            yield
            return
        chosen = checkpointed_layers(depth, len(self._layers), self._has_uniform_layers)
        before = [layer.gradient_checkpointing for layer in self._layers]
        for index, layer in enumerate(self._layers):
            layer.gradient_checkpointing = index in chosen
            if self._candidate.checkpointing == "none":  # Otherwise Trainer has given it the winner's mode.
                set_checkpoint_function(layer, NON_REENTRANT)
        try:
            yield
        finally:
            for layer, was_on in zip(self._layers, before, strict=True):
                layer.gradient_checkpointing = was_on
