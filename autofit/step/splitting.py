"""Running Trainer's micro-batches as other passes, which add up to the same gradient. The loader never changes.

A mean loss gives each row or label of a micro-batch the weight 1 / (their number in it). A pass may hold rows of
several micro-batches only if that weight is the same in all of them. Such micro-batches form a *pool*.
"""

import collections
import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers import Trainer

from autofit.data.examples.shapes import IGNORED
from autofit.spec.workload import Workload
from autofit.step.cutting import cutters_for
from autofit.step.cutting.protocol import Cutter
from autofit.step.distinct.tokens import DistinctTokens
from autofit.step.dynamic_batching import DynamicBatcher, RowGroup
from autofit.step.neftune import noise_as_in_own_batches
from autofit.step.regrouping import Regrouper, Row
from autofit.step.users_code import watches_micro_batches
from autofit.step.weighting import count_labels, first_dimension, has_labels
from autofit.techniques.rope import positions_reaching


class Pass(NamedTuple):
    """One forward and backward."""

    running: Callable[[], contextlib.AbstractContextManager[Any]]
    """Yields the pass's batch, with the model set up for it."""
    row_share: float = 1
    """Its rows, over those of one of Trainer's micro-batches."""
    batch_labels: int | None = None
    """The labels in one of Trainer's micro-batches, if the pass is weighed by its share of those instead."""
    rows: Sequence[Row] = ()
    """Empty for a micro-batch that runs as it is."""


class Share(NamedTuple):
    """The rows of all ranks' step that this rank runs, in place of those of its own micro-batches."""

    rows: list[Row]
    drawn: int
    """How many rows its own micro-batches have."""


class Splitter:
    def __init__(
        self,
        trainer: Trainer,
        workload: Workload,
        regrouper: Regrouper,
        *,
        micro_batch: int,
        batcher: DynamicBatcher | None = None,
        distinct: DistinctTokens | None = None,
        weighs_by_labels: bool = False,
        shifts_labels: bool = False,
    ) -> None:
        """`weighs_by_labels` is for a loss that is a mean over the labels of its own micro-batch."""
        self.batcher = batcher
        """Chooses the groups, if batching is dynamic. Otherwise each has `micro_batch` rows."""
        self.distinct = distinct
        """Runs the layers on a pass's distinct tokens, if batching is flat."""
        self.forced: list[RowGroup] | None = None
        """A trial sets this, to run its worst groups in place of a step's own."""
        self.share: Share | None = None
        """Set for each step in which the ranks have dealt their rows out anew."""
        self.has_regrouped = False
        self.shifts_labels = shifts_labels
        self.sequences = workload.trainer_kind.sequences
        self._micro_batch = micro_batch
        self.weighs_by_labels = weighs_by_labels
        self._loader_rows = trainer.args.per_device_train_batch_size
        self._model = trainer.model
        self._has_noise = bool(trainer.neftune_noise_alpha)
        self._rope_switches = workload.rope_switch is not None
        self._runs_users_code = workload.owner.users_code is not None
        self._is_watched = workload.owner.watches_micro_batches or watches_micro_batches(trainer)
        self._cutters = cutters_for(regrouper, workload, trainer.model)

    @property
    def shares_prefixes(self) -> bool:
        return self.distinct is not None and self.distinct.shares_prefixes

    def narrowed(self, rows: int, token_share: float) -> "Splitter":
        """Return a copy whose passes have at most so many rows, or this share of dynamic batching's tokens."""
        narrow = copy.copy(self)
        narrow._micro_batch = rows
        narrow.batcher = self.batcher.narrowed(token_share) if self.batcher else None
        return narrow

    def pools(self, batches: Sequence[Any], *, weigh_alike: bool) -> list[list[Any]]:
        """Return, for each of a step's micro-batches, the pool that it completes, or an empty list.

        `weigh_alike` says that every label of the step has the same weight, whichever micro-batch it is in.
        """
        if not self._merges():
            return [[batch] for batch in batches]
        places_by_weight: dict[Hashable, list[int]] = collections.defaultdict(list)
        for place, batch in enumerate(batches):
            is_all_one = weigh_alike or self.forced is not None
            places_by_weight[None if is_all_one else self._size_of(batch)].append(place)
        pools: list[list[Any]] = [[] for _ in batches]
        for places in places_by_weight.values():
            pools[places[-1]] = [batches[place] for place in places]
        return pools

    def common_weight(self, pools: Sequence[list[Any]], *, weigh_alike: bool) -> Hashable | None:
        """Return what decides a row's weight, if dynamic batching takes the whole step as one pool, and else None."""
        is_one_pool = bool(pools) and len(pools[-1]) == len(pools)
        if self._runs_users_code or not (is_one_pool and self.batcher and self._merges()):
            return None
        if self.distinct and self.distinct.has_unforeseen_hooks():
            return None
        return len(pools), None if weigh_alike else self._size_of(pools[-1][0])

    def passes(self, pool: Sequence[Any]) -> list[Pass]:
        """Return the passes that stand for these micro-batches. What cannot be regrouped runs as it is."""
        if passes := self._dynamic_passes(pool):
            return self._on_distinct_tokens(passes)
        passes = self._fixed_passes(pool)
        if not passes and len(pool) > 1:
            passes = [each for batch in pool for each in self._fixed_passes([batch]) or [as_it_is(batch)]]
        passes = passes or [as_it_is(pool[0])]
        # What a batcher has passed over is unlike the batches that were checked.
        return passes if self.batcher else self._on_distinct_tokens(passes)

    def _on_distinct_tokens(self, passes: list[Pass]) -> list[Pass]:
        distinct = self.distinct
        if distinct is None:
            return passes

        @contextlib.contextmanager
        def running(own: Pass) -> Iterator[Any]:
            with own.running() as batch, distinct.running():
                yield batch

        return [each._replace(running=functools.partial(running, each)) for each in passes]

    def _merges(self) -> bool:
        if self._rope_switches:  # A row's rope depends on the micro-batch that it came in.
            return False
        if self._is_watched and self.forced is None:
            return False
        return self.batcher is not None or self._loader_rows % self._micro_batch != 0

    def _size_of(self, batch: Any) -> int:
        """Return what a mean loss divides this micro-batch by, or a number in proportion to that."""
        if self.weighs_by_labels and has_labels(batch):
            return int(count_labels(batch, self.shifts_labels))
        return first_dimension(batch)

    def _dynamic_passes(self, pool: Sequence[Any]) -> list[Pass]:
        batcher = self.batcher
        if batcher is None:
            return []
        if self.distinct and self.distinct.has_unforeseen_hooks():  # The layers would get all of a group's positions.
            warnings.warn(
                "A hook was added to the model after tuning, so steps keep fixed micro-batches.", stacklevel=2
            )
            return []
        if self.forced:
            groups = self.forced
        elif self.share:
            groups = batcher.groups_of(self.share.rows, shares_prefixes=self.shares_prefixes)
        else:
            groups = batcher.groups(pool, shares_prefixes=self.shares_prefixes)
        return self._weighed(groups, pool, batcher.running)

    def _fixed_passes(self, pool: Sequence[Any]) -> list[Pass]:
        if self.share and self.batcher:  # Other ranks run this one's own rows by now.
            return self._cut_evenly(self.share.rows, pool, self.batcher.regrouper)
        if len(pool) == 1 and self._loader_rows <= self._micro_batch:
            return []
        for cutter in self._cutters:
            if rows := cutter.rows_of(pool):
                return self._cut_evenly(rows, pool, cutter)
        return []

    def _cut_evenly(self, rows: list[Row], pool: Sequence[Any], cutter: Cutter) -> list[Pass]:
        starts = range(0, len(rows), self._micro_batch)
        groups = [RowGroup(rows[start : start + self._micro_batch]) for start in starts]
        # A copy, since the cutter may be asked about another batch before these passes run.
        return self._weighed(groups, pool, functools.partial(self._padded, copy.copy(cutter), pool[0]))

    def _weighed(
        self,
        groups: list[RowGroup],
        pool: Sequence[Any],
        running: Callable[[RowGroup], contextlib.AbstractContextManager[Any]],
    ) -> list[Pass]:
        if not groups:
            return []
        self.has_regrouped |= len(groups) > 1 or len(pool) > 1 or self.share is not None
        drawn = self.share.drawn if self.share else sum(len(group.rows) for group in groups)
        rows_in_a_batch = drawn / len(pool)
        batch_labels = None
        if self.weighs_by_labels and has_labels(pool[0]):
            batch_labels = self._size_of(pool[0])
        return [
            Pass(
                running=functools.partial(self._running, running, group),
                row_share=len(group.rows) / rows_in_a_batch,
                batch_labels=batch_labels,
                rows=group.rows,
            )
            for group in self._each_with_labels(groups)
        ]

    def _each_with_labels(self, groups: list[RowGroup]) -> list[RowGroup]:
        """A user's mean over no labels would be NaN, and so would every weight after it."""
        if not self._runs_users_code:
            return groups
        labelled = [group for group in groups if any(map(self._has_a_label, group.rows))]
        if not labelled:
            return groups
        if self.weighs_by_labels:  # The others weigh nothing.
            return labelled
        others = [group for group in groups if not any(map(self._has_a_label, group.rows))]
        for number, group in enumerate(others):
            place = number % len(labelled)
            labelled[place] = labelled[place]._replace(rows=labelled[place].rows + group.rows)
        return labelled

    def _has_a_label(self, row: Row) -> bool:
        labels: Any = row.columns.get("labels")
        if not torch.is_tensor(labels):
            return True
        if self.shifts_labels and labels.ndim:
            labels = labels[..., 1:]
        return bool(labels.ne(IGNORED).any())

    @contextlib.contextmanager
    def _running(
        self, running: Callable[[RowGroup], contextlib.AbstractContextManager[Any]], group: RowGroup
    ) -> Iterator[Any]:
        with running(group) as batch, contextlib.ExitStack() as stack:
            if self._has_noise:
                stack.enter_context(noise_as_in_own_batches(group.rows, batch, self._model))
            yield batch

    @contextlib.contextmanager
    def _padded(self, cutter: Cutter, source: Any, group: RowGroup) -> Iterator[Any]:
        """Yield a batch of the group's rows, which came in the micro-batch `source`."""
        with contextlib.ExitStack() as stack:
            if self._rope_switches:
                stack.enter_context(positions_reaching(self._model, _positions_in(source)))
            yield cutter.padded(group.rows)


def as_it_is(batch: Any) -> Pass:
    return Pass(functools.partial(contextlib.nullcontext, batch))


def _positions_in(batch: Any) -> int:
    if batch.get("position_ids") is not None:
        return int(batch["position_ids"].max()) + 1
    return batch["input_ids"].shape[-1]
