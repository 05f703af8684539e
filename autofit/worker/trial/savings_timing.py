"""Timing real steps with the fixed split, and then with one saving of dynamic batching after another, in turns."""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import Trainer

from autofit.devices.protocol import Device
from autofit.runner.messages import Job
from autofit.spec.dynamic_batching import StepWork
from autofit.step.distinct.layout import Positions
from autofit.techniques import chunked_loss
from autofit.worker.trial.step_timing import RealStep, Speeds, StepTiming


class SavingsTiming(StepTiming):
    """By itself it is for a winner whose batches stay whole.

    The fixed split runs as it was confirmed, with the attention backend that was faster for it.
    """

    def __init__(self, job: Job, trainer: Trainer, device: Device, enter_phase: Callable[[str], None]) -> None:
        super().__init__(job, trainer, device, enter_phase)
        assert job.context.dynamic_batching is not None
        self._batching = job.context.dynamic_batching
        self._parts = (trainer.splitter.batcher, trainer.splitter.distinct)
        self._balancer = trainer.balancer
        self._savings = ["batching"]
        if job.candidate.share_prefixes:
            self._savings.append("sharing")
        if job.candidate.balance_ranks:
            self._savings.append("balancing")
        if "compile" in self._batching.fixed_knobs:
            self._savings.append("compiling")
        counts = range(len(self._savings) + 1)
        self._ways = [functools.partial(self._switch_to, self._savings[:count]) for count in counts]
        self._counts: dict[bool, tuple[Positions, Positions]] = {}
        """The positions that were seen and those that were computed, with beginnings shared and without."""

    def timings(self) -> Iterator[Any]:
        steps, warm_up = self.real_steps()
        began = time.perf_counter()
        try:
            yield from self.warm_up(warm_up)
            warm_up_seconds = time.perf_counter() - began
            self._counts.clear()
            speeds = yield from self.in_turns(steps, self._ways)
        finally:
            self._switch_to(self._savings)

        gains_of = dict(zip(self._savings, itertools.starmap(_gains, itertools.pairwise(speeds)), strict=True))
        gains = _gains(speeds[0], speeds[-1])
        typical = gains.index(statistics.median_low(gains))
        steps.insert(0, steps.pop(typical))  # The findings keep the first as their example.
        found = self.findings(steps) | {
            "gains": gains,
            "example_step": typical,
            "sharing_gains": gains_of.get("sharing", ()),
            "balancing_gains": gains_of.get("balancing", ()),
            "compiling_gains": gains_of.get("compiling", ()),
        }
        self.trial_fields = {"plan": self._batching.model_copy(update=found), "timings": speeds[-1]}
        if self.job.candidate.compile:
            self.trial_fields["compile_seconds"] = warm_up_seconds

    def warm_up(self, step: RealStep) -> Iterator[Any]:
        """Run what is paid once in a run: the optimizer's state, compiling, and cuDNN's commonest shapes."""
        yield from self.in_turns([step], [self._ways[-1], self._ways[0]])

    def findings(self, steps: list[RealStep]) -> dict[str, Any]:
        """Return the fields of the dynamic batching that say where the steps' time went."""
        seen, computed = self._counts[bool(self.job.candidate.share_prefixes)]
        if not seen.total:
            return {}
        found = {"before": self._work_of(seen), "after": self._work_of(computed)}
        if self.job.candidate.share_prefixes:
            _, unshared = self._counts[False]  # It has taken the tokens that repeat for distinct ones.
            found["after_unshared"] = self._work_of(dataclasses.replace(seen, padding=unshared.padding))
        return found

    def _work_of(self, positions: Positions) -> StepWork:
        layers = len(self.job.context.model.layers)
        return StepWork(
            padding=positions.padding / positions.total,
            shared=positions.shared / positions.total,
            micro_batches=self.job.candidate.accumulation,
            recomputed=self.job.candidate.checkpointed(layers) / max(layers, 1),
        )

    def _switch_to(self, savings: list[str]) -> None:
        splitter = self.trainer.splitter
        splitter.batcher, splitter.distinct = self._parts if savings else (None, None)
        self.trainer.balancer = self._balancer if "balancing" in savings else None
        if distinct := splitter.distinct:
            distinct.shares_prefixes = "sharing" in savings
            counts = self._counts.setdefault(distinct.shares_prefixes, (Positions(), Positions()))
            distinct.seen, distinct.computed = counts
        chunked_loss.IS_PAUSED = not savings and "loss" in self._batching.fixed_knobs
        if "compiling" in self._savings:
            torch.compiler.set_stance("default" if "compiling" in savings else "force_eager")


def _gains(before: Speeds, after: Speeds) -> tuple[float, ...]:
    return tuple(faster / slower for slower, faster in zip(before, after, strict=True))
