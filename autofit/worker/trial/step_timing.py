"""Timing whole steps of the user's data, whose shapes change from one to the next as they will in the run."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers import Trainer

from autofit.devices.protocol import Device
from autofit.devices.ranks import largest_of_all_ranks
from autofit.hf.trainer import collator_of
from autofit.runner.messages import Job

_MOST_STEPS = 6
_ENOUGH_SECONDS = 8
_ENOUGH_SECONDS_FOR_ONE_STEP = 24
"""A second step is timed unless the first alone took this long."""

Timed = Generator[Any, None, float]
"""Yields a step's batches, and returns its seconds."""
Speeds = tuple[float, ...]
"""The real tokens a second of each step."""


class RealStep(NamedTuple):
    batches: list[Any]
    """This rank's own."""
    tokens: int
    """The tokens of all the ranks together, without padding."""


class _Finished(Exception):
    """Ends the training when everything has been timed."""


class StepTiming(torch.utils.data.IterableDataset):
    """Trainer asks for the next batch only when a step has ended, so the loader itself can hold the clock.

    A subclass says in `timings` what to run, by yielding batches, and leaves the trial's fields in `trial_fields`.
    """

    def __init__(self, job: Job, trainer: Trainer, device: Device, enter_phase: Callable[[str], None]) -> None:
        assert job.inputs.sample is not None
        self.job = job
        self.trainer = trainer
        self._device = device
        self._sample = job.inputs.sample
        self.trial_fields: dict[str, Any] = {}
        backward = trainer.accelerator.backward

        def announced(*args: Any, **kwargs: Any) -> None:
            enter_phase("backward")
            backward(*args, **kwargs)

        trainer.accelerator.backward = announced

    def run(self) -> dict[str, Any]:
        """Train on what `timings` yields, and return the fields of the trial."""
        loader = torch.utils.data.DataLoader(self, batch_size=None, collate_fn=copy.copy)
        self.trainer.get_train_dataloader = lambda: loader
        self.trainer.args.max_steps = 10**6
        with contextlib.suppress(_Finished):
            self.trainer.train()
        return self.trial_fields

    def __iter__(self) -> Iterator[Any]:
        yield from self.timings()
        raise _Finished

    def timings(self) -> Iterator[Any]:
        raise NotImplementedError

    def real_steps(self) -> tuple[list[RealStep], RealStep]:
        """Return the steps to time, the most typical first, and one to warm up on.

        Ranks take a step's micro-batches in turn, as in the run, so that one may have to wait for another.
        """
        workload = self.job.context.workload
        micro_batch = self.trainer.args.per_device_train_batch_size
        collate = collator_of(self.trainer)
        steps = []
        typical = self._sample.typical_steps(workload.effective_batch, micro_batch, workload.processes)
        for kept in typical[: _MOST_STEPS + 1]:
            starts = range(0, len(kept), micro_batch)[self.trainer.args.process_index :: workload.processes]
            batches = [collate([each.row for each in kept[start : start + micro_batch]]) for start in starts]
            tokens = sum(each.size.tokens + each.size.target for each in kept)
            steps.append(RealStep(batches, tokens))
        return steps[:-1], steps[-1]

    def in_turns(
        self, steps: list[RealStep], ways: Sequence[Callable[[], object]]
    ) -> Generator[Any, None, list[Speeds]]:
        """Run each step in each way, and return the speeds of each. A way is a function that switches to it."""
        speeds: list[list[float]] = [[] for _ in ways]
        spent = 0.0
        for number, step in enumerate(steps):
            order = list(enumerate(ways))
            for index, switch in order if number % 2 == 0 else reversed(order):  # None is always the one that is cold.
                switch()
                seconds = yield from self.step(step.batches)
                speeds[index].append(step.tokens / seconds)
                spent += seconds
            enough_seconds = _ENOUGH_SECONDS_FOR_ONE_STEP if number == 0 else _ENOUGH_SECONDS
            if spent > enough_seconds:
                break
        return list(map(tuple, speeds))

    def step(self, batches: list[Any]) -> Timed:
        self._device.synchronize()
        began = time.perf_counter()
        yield from batches
        self._device.synchronize()
        return largest_of_all_ranks(time.perf_counter() - began, self._device.kind)


class BackendTiming(StepTiming):
    """Times a fixed split with cuDNN's attention and without."""

    def timings(self) -> Iterator[Any]:
        steps, warm_up = self.real_steps()
        backends = [functools.partial(torch.backends.cuda.enable_cudnn_sdp, is_on) for is_on in (True, False)]
        # This step's costs are paid once in a run: the optimizer's state, and the commonest shapes.
        yield from self.in_turns([warm_up], backends)
        with_cudnn, without = yield from self.in_turns(steps, backends)
        if self.job.candidate.cudnn_attention is False:
            self.trial_fields = {"timings": without, "other_backend_timings": with_cudnn}
        else:
            self.trial_fields = {"timings": with_cudnn, "other_backend_timings": without}
