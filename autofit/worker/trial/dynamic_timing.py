"""Timing dynamic batching: the fixed cost of one pass, then real steps with it and without it, in turns."""

import math
import statistics
from collections.abc import Callable, Generator, Iterator
from typing import Any

from transformers import Trainer

from autofit.devices.protocol import Device
from autofit.runner.messages import Job
from autofit.searching.refining.backend import may_use_cudnn
from autofit.searching.schedule import Shape
from autofit.spec.dynamic_batching import StepWork
from autofit.step.grouping import fixed_groups, work_of
from autofit.worker.trial.dynamic_rows import FEW_TOKENS, DynamicRows
from autofit.worker.trial.savings_timing import SavingsTiming
from autofit.worker.trial.step_timing import RealStep, Timed

_MOST_REPEATS = 3
_ENOUGH_SECONDS = 1
"""A step is not repeated once it has run for this long."""
_EXTRA_SMALL_PASSES = 3


class DynamicTiming(SavingsTiming):
    """For a winner whose rows are regrouped."""

    def __init__(self, job: Job, trainer: Trainer, device: Device, enter_phase: Callable[[str], None]) -> None:
        super().__init__(job, trainer, device, enter_phase)
        self._rows = DynamicRows(job, trainer)
        self._batcher = self._rows.batcher

    def warm_up(self, step: RealStep) -> Iterator[Any]:
        floor_tokens = yield from self._measure_floor(step.batches)
        self._batcher.batching = self._batcher.batching.model_copy(update={"floor_tokens": floor_tokens})
        # A run prepares its commonest shapes only once.
        if may_use_cudnn(self.job.candidate, self.job.context) or self.job.candidate.compile:
            yield from super().warm_up(step)

    def findings(self, steps: list[RealStep]) -> dict[str, Any]:
        found = self._work_before_and_after(steps)
        padding = tuple(sorted(self._batcher.regrouper.padding))
        return found | {"floor_tokens": self._batcher.batching.floor_tokens, "padding": padding}

    def _measure_floor(self, batches: list[Any]) -> Generator[Any, None, float]:
        """Time a small pass and a large one, and return the fixed cost of a pass in tokens."""
        batching = self._batcher.batching
        small, large = self._small_and_large_pass()
        yield from self._least_seconds(batches, [small])  # The optimizer makes its state.
        # Each of these steps includes the optimizer's, so the cost of a pass is a difference between two.
        one_small = yield from self._least_seconds(batches, [small])
        more_small = yield from self._least_seconds(batches, [small] * (1 + _EXTRA_SMALL_PASSES))
        small_and_large = yield from self._least_seconds(batches, [small, large])
        self._rows.stop_forcing()

        small_seconds = (more_small - one_small) / _EXTRA_SMALL_PASSES
        large_seconds = small_and_large - one_small
        if small_seconds <= 0 or large_seconds <= 0:  # Lost in the noise.
            return batching.floor_tokens
        # A pass's time is proportional to (floor**norm + tokens**norm) ** (1 / norm). Solve the two for the floor.
        norm = batching.overlap
        ratio = (large_seconds / small_seconds) ** norm
        few = sum(small.lengths) ** norm
        many = sum(large.lengths) ** norm
        return (max(many - ratio * few, 1) / max(ratio - 1, 0.1)) ** (1 / norm)

    def _small_and_large_pass(self) -> tuple[Shape, Shape]:
        """Return a pass of a few tokens, and one that fills the first budget with rows of about the median length."""
        batching = self._batcher.batching
        depth, budget = batching.budgets[0]
        tokens = min(budget, self.job.candidate.micro_tokens)
        median_length = statistics.median_high(self._rows.lengths)
        count = min(math.ceil(tokens / median_length), self.job.context.workload.process_batch)
        small = Shape((min(FEW_TOKENS, batching.longest, tokens),), depth)
        large = Shape((min(tokens // count, batching.longest),) * count, depth)
        return small, large

    def _least_seconds(self, batches: list[Any], shapes: list[Shape]) -> Timed:
        """Run a step that consists of these passes a few times, and return its least time."""
        self._rows.force(tuple(shapes))
        times: list[float] = []
        while len(times) < _MOST_REPEATS and sum(times) < _ENOUGH_SECONDS:
            seconds = yield from self.step(batches)
            times.append(seconds)
        return min(times)

    def _work_before_and_after(self, steps: list[RealStep]) -> dict[str, StepWork]:
        """Sum up where these steps' time goes under the fixed split, and under dynamic batching."""
        candidate = self.job.candidate
        layers = len(self.job.context.model.layers)
        depth = candidate.checkpointed(layers)
        is_cut_from_larger_batches = self.trainer.args.per_device_train_batch_size != candidate.micro_batch
        grouper = self._batcher.grouper
        sizes = []
        unshared = []
        fixed = []
        for step in steps:
            rows = self._rows.rows_of(step.batches)
            sizes.append(self._batcher.sizes(rows, shares_prefixes=bool(candidate.share_prefixes)))
            unshared.append(grouper.groups(self._batcher.sizes(rows)))
            widths = [] if is_cut_from_larger_batches else self._padded_lengths(step)
            fixed.append(fixed_groups(sizes[-1], candidate.micro_batch, depth, widths))
        groups = {"before": fixed, "after": list(map(grouper.groups, sizes))}
        if candidate.share_prefixes:
            groups["after_unshared"] = unshared
        return {name: work_of(each, sizes, layers) for name, each in groups.items()}

    def _padded_lengths(self, step: RealStep) -> list[int]:
        """Return the length of each of a step's rows as it was collated, which is the width of its batch."""
        batching = self._batcher.batching
        lengths = []
        for batch in step.batches:
            sequences, width = batch["input_ids"].shape
            rows = sequences // self.job.context.workload.trainer_kind.sequences
            target_width = batch["labels"].shape[1] if batching.longest_target else 0
            lengths += [batching.length_of(width, target_width)] * rows
        return lengths
