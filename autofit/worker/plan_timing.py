"""Timing a plan: the two constants of a pass's time, then real steps with it and without it, in turns."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from transformers import Trainer

from autofit.data.grouping import fixed_groups, typical_steps, work_of
from autofit.devices.protocol import Device
from autofit.devices.ranks import largest_of_all_ranks
from autofit.runner.messages import Job
from autofit.worker.planned_rows import FEW_TOKENS, PlannedRows
from autofit.worker.schedule import Shape
from autofit.workload.step_plan import StepPlan

_MOST_STEPS, _ENOUGH_SECONDS = 6, 8
_REPEATS, _SLOW_PASS_SECONDS = 3, 1
_MORE_PASSES = 3

Timed = Generator[Any, None, float]
"""Yields a step's batches, and returns its seconds."""


class _Finished(Exception):
    pass


class PlanTiming(torch.utils.data.IterableDataset):
    """Trainer asks for the next batch only when a step has ended, so the loader itself can hold the clock."""

    def __init__(self, job: Job, trainer: Trainer, device: Device, enter_phase: Callable[[str], None]) -> None:
        assert job.inputs.sample is not None
        self._job, self._trainer, self._device, self._drawn = job, trainer, device, job.inputs.sample.drawn
        self._rows = PlannedRows(job, trainer)
        self._planner = self._rows.planner
        backward = trainer.accelerator.backward

        def announced(*args: Any, **kwargs: Any) -> None:
            enter_phase("backward")
            backward(*args, **kwargs)

        trainer.accelerator.backward = announced

    def run(self) -> StepPlan:
        loader = torch.utils.data.DataLoader(self, batch_size=None, collate_fn=copy.copy)
        self._trainer.get_train_dataloader, self._trainer.args.max_steps = lambda: loader, 10**6
        with contextlib.suppress(_Finished):
            self._trainer.train()
        return self._planner.plan

    def __iter__(self) -> Iterator[Any]:
        micro_batch, batch = self._job.candidate.micro_batch, self._job.context.workload.process_batch
        lengths = self._rows.lengths
        steps = [
            [
                self._rows.collated([self._drawn[i] for i in step[n : n + micro_batch]])
                for n in range(0, batch, micro_batch)
            ]
            for step in typical_steps(lengths, batch, micro_batch)[:_MOST_STEPS]
        ]
        floor_tokens = yield from self._floor_tokens(steps[0], sorted(lengths)[len(lengths) // 2])
        self._planner.plan = self._planner.plan.model_copy(update={"floor_tokens": floor_tokens})
        gains, spent = [], 0.0
        for number, batches in enumerate(steps):
            seconds = {}
            for is_planned in (number % 2 == 0, number % 2 == 1):
                self._trainer.step_planner = self._planner if is_planned else None
                seconds[is_planned] = yield from self._step(batches)
            gains.append(seconds[False] / seconds[True])
            if (spent := spent + sum(seconds.values())) > _ENOUGH_SECONDS * (1 if number else 3):
                break
        found = {"gains": tuple(gains), "padding": tuple(sorted(self._planner.regrouper.padding))}
        self._planner.plan = self._planner.plan.model_copy(update=found | self._work_of(steps))
        raise _Finished

    def _floor_tokens(self, batches: list[Any], median: int) -> Generator[Any, None, float]:
        plan = self._planner.plan
        depth, tokens = plan.budgets[0][0], min(plan.budgets[0][1], self._job.candidate.micro_tokens)
        count = min(-(-tokens // median), self._job.context.workload.process_batch)
        small = Shape((min(FEW_TOKENS, plan.longest, tokens),), depth)
        large = Shape((min(tokens // count, plan.longest),) * count, depth)
        least = functools.partial(self._least_seconds, batches)
        yield from least(small)  # The optimizer makes its state.
        alone = yield from least(small)
        floor = ((yield from least(*[small] * (1 + _MORE_PASSES))) - alone) / _MORE_PASSES
        full = (yield from least(small, large)) - alone
        del self._planner.passes
        if floor <= 0 or full <= 0:  # Lost in the noise.
            return plan.floor_tokens
        ratio, (few, many) = (full / floor) ** plan.overlap, (sum(s.lengths) ** plan.overlap for s in (small, large))
        return (max(many - ratio * few, 1) / max(ratio - 1, 0.1)) ** (1 / plan.overlap)

    def _least_seconds(self, batches: list[Any], *shapes: Shape) -> Timed:
        self._rows.force(shapes)
        times = [(yield from self._step(batches))]
        while len(times) < _REPEATS and sum(times) < _SLOW_PASS_SECONDS:
            times.append((yield from self._step(batches)))
        return min(times)

    def _step(self, batches: list[Any]) -> Timed:
        self._device.synchronize()
        began = time.perf_counter()
        yield from batches
        self._device.synchronize()
        return largest_of_all_ranks(time.perf_counter() - began, self._device.kind)

    def _work_of(self, steps: list[list[Any]]) -> dict[str, Any]:
        candidate, layers, plan = self._job.candidate, len(self._job.context.model.layers), self._planner.plan
        real = [self._planner.lengths(self._rows.rows_of(batches)) for batches in steps]

        def widths(batch: Any) -> list[int]:
            rows, width = batch["input_ids"].shape
            rows //= self._job.context.workload.objective_type.sequences
            return [plan.length_of(width, batch["labels"].shape[1] if plan.longest_target else 0)] * rows

        collated = ([width for batch in batches for width in widths(batch)] for batches in steps)
        fixed = [fixed_groups(each, candidate.micro_batch, candidate.checkpointed(layers)) for each in collated]
        planned = list(map(self._planner.grouper.groups, real))
        return {"before": work_of(fixed, real, layers), "after": work_of(planned, real, layers)}
