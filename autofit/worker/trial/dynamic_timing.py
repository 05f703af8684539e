"""Timing dynamic batching: the fixed cost of one pass, then real steps with it and without it, in turns."""

import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from transformers import Trainer

from autofit.devices.protocol import Device
from autofit.runner.messages import Job
from autofit.searching.refining.backend import may_use_cudnn
from autofit.searching.schedule import Shape
from autofit.step.grouping import fixed_groups, work_of
from autofit.worker.trial.dynamic_rows import FEW_TOKENS, DynamicRows
from autofit.worker.trial.step_timing import StepTiming, Timed

_REPEATS, _SLOW_PASS_SECONDS = 3, 1
_MORE_PASSES = 3


class DynamicTiming(StepTiming):
    """The fixed split runs with the attention backend that was faster for it, so the gain is over its best."""

    def __init__(self, job: Job, trainer: Trainer, device: Device, enter_phase: Callable[[str], None]) -> None:
        super().__init__(job, trainer, device, enter_phase)
        self._rows = DynamicRows(job, trainer)
        self._batcher = self._rows.batcher

    def timings(self) -> Iterator[Any]:
        lengths = self._rows.lengths
        steps, warm_up = self.real_steps(lengths)
        floor_tokens = yield from self._floor_tokens(steps[0].batches, sorted(lengths)[len(lengths) // 2])
        self._batcher.plan = self._batcher.plan.model_copy(update={"floor_tokens": floor_tokens})
        if may_use_cudnn(self.job.candidate, self.job.context):  # A run prepares its commonest shapes only once.
            yield from self.in_turns([warm_up], self._use_plan)
        dynamic, fixed = yield from self.in_turns(steps, self._use_plan)
        found = {
            "gains": tuple(ours / theirs for ours, theirs in zip(dynamic, fixed, strict=True)),
            "padding": tuple(sorted(self._batcher.regrouper.padding)),
            **self._work_of([step.batches for step in steps]),
        }
        self.figures = {"plan": self._batcher.plan.model_copy(update=found), "timings": dynamic}

    def _use_plan(self, is_used: bool) -> None:
        self.trainer.dynamic_batcher = self._batcher if is_used else None

    def _floor_tokens(self, batches: list[Any], median: int) -> Generator[Any, None, float]:
        plan = self._batcher.plan
        depth, tokens = plan.budgets[0][0], min(plan.budgets[0][1], self.job.candidate.micro_tokens)
        count = min(-(-tokens // median), self.job.context.workload.process_batch)
        small = Shape((min(FEW_TOKENS, plan.longest, tokens),), depth)
        large = Shape((min(tokens // count, plan.longest),) * count, depth)
        least = functools.partial(self._least_seconds, batches)
        yield from least(small)  # The optimizer makes its state.
        alone = yield from least(small)
        floor = ((yield from least(*[small] * (1 + _MORE_PASSES))) - alone) / _MORE_PASSES
        full = (yield from least(small, large)) - alone
        del self._batcher.passes
        if floor <= 0 or full <= 0:  # Lost in the noise.
            return plan.floor_tokens
        ratio, (few, many) = (full / floor) ** plan.overlap, (sum(s.lengths) ** plan.overlap for s in (small, large))
        return (max(many - ratio * few, 1) / max(ratio - 1, 0.1)) ** (1 / plan.overlap)

    def _least_seconds(self, batches: list[Any], *shapes: Shape) -> Timed:
        self._rows.force(shapes)
        times = [(yield from self.step(batches))]
        while len(times) < _REPEATS and sum(times) < _SLOW_PASS_SECONDS:
            times.append((yield from self.step(batches)))
        return min(times)

    def _work_of(self, steps: list[list[Any]]) -> dict[str, Any]:
        candidate, layers, plan = self.job.candidate, len(self.job.context.model.layers), self._batcher.plan
        real = [self._batcher.lengths(self._rows.rows_of(batches)) for batches in steps]

        def widths(batch: Any) -> list[int]:
            rows, width = batch["input_ids"].shape
            rows //= self.job.context.workload.trainer_kind.sequences
            return [plan.length_of(width, batch["labels"].shape[1] if plan.longest_target else 0)] * rows

        collated = ([width for batch in batches for width in widths(batch)] for batches in steps)
        fixed = [fixed_groups(each, candidate.micro_batch, candidate.checkpointed(layers)) for each in collated]
        planned = list(map(self._batcher.grouper.groups, real))
        return {"before": work_of(fixed, real, layers), "after": work_of(planned, real, layers)}
