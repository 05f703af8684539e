"""What recovery costs: speed once memory has returned, time when nothing fails, and memory after many recoveries."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import recovery_scripts
import torch
import transformers
from harness import Report
from recovery_cases import Run
from recovery_memory import Caps
from recovery_runs import Bench

from autofit.step.recovery.last_step import LastFinishedStep
from autofit.step.recovery.training import RecoveringRun

STEPS_TO_RETURN = 20
_WARM_STEPS, _SQUEEZED_STEPS = 2, 4


class _StepTimes(transformers.TrainerCallback):
    def __init__(self, device: str) -> None:
        self._device = device
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = self._now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(self._now() - self._began)

    def _now(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


class _Yardstick(_StepTimes):
    """Times a pass of another model after some steps, which tells a machine's changing speed from the run's."""

    def __init__(self, bench: Bench, workload: str, is_due: Callable[[int], bool]) -> None:
        super().__init__(bench.device)
        untuned = recovery_scripts.build(Run(workload=workload, surprise="memory taken"), bench.device, bench.folder)
        self._model = untuned.model
        self._batch = next(iter(untuned.get_train_dataloader()))
        self._is_due = is_due

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        began = self._now()
        if self._is_due(state.global_step):
            self._model(**self._batch).loss.backward()
        self.seconds.append(self._now() - began)


def _trainer_of(bench: Bench, workload: str, steps: int) -> Any:
    """Its rows come round again every few steps, all with the same lengths."""
    run = Run(workload=workload, surprise="memory taken")
    return bench.tuned_trainer(run, max_steps=steps, logging_strategy="no")


def speed_after_return(bench: Bench, workload: str, cap: int, timed_steps: int) -> Report:
    """Return the speed from the 20th step after the cap is lifted, over that before any OOM."""
    taken = _WARM_STEPS + timed_steps
    returned = taken + _SQUEEZED_STEPS
    later = returned + STEPS_TO_RETURN - 1
    yardstick = _Yardstick(bench, workload, lambda step: step <= taken or step > later)
    trainer = _trainer_of(bench, workload, later + timed_steps)
    times = _StepTimes(bench.device)
    trainer.add_callback(Caps(bench.device, lambda step: cap if taken < step <= returned else None))
    trainer.add_callback(times)
    trainer.add_callback(yardstick)
    trainer.train()
    if not trainer.recovery.recoveries:
        raise RuntimeError("No step ran out of memory under the cap, so there is no return to time.")

    def before_over_later(seconds: list[float]) -> float:
        return statistics.median(seconds[_WARM_STEPS:taken]) / statistics.median(seconds[later:])

    in_yardsticks = [step / other for step, other in zip(times.seconds, yardstick.seconds, strict=True)]
    return {
        "returned": before_over_later(in_yardsticks),
        "by_the_clock": before_over_later(times.seconds),
        "slowed_steps_after_return": trainer.recovery.slowed_steps - _SQUEEZED_STEPS,
    }


class _Bookkeeping(transformers.TrainerCallback):
    """Adds up each step's time in recovery's own code, without the passes that this calls."""

    def __init__(self) -> None:
        self.seconds: list[float] = [0]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(0)

    def timed(self, function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds[-1] += sign * (time.perf_counter() - began)

        return call

    def without_its_last_argument(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return self.timed(lambda *args: method(*args[:-1], self.timed(args[-1], sign=-1)))

    def without_its_body(self, manager: Callable[..., Any]) -> Callable[..., Any]:
        @contextlib.contextmanager
        def entered(*args: Any) -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                self.timed(stack.enter_context)(manager(*args))
                yield
                self.timed(stack.close)()

        return entered

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, wrap in (
                (RecoveringRun, "run_micro_batch", self.without_its_last_argument),
                (RecoveringRun, "_run_backbone", self.without_its_last_argument),
                (RecoveringRun, "at_rung", self.without_its_body),
                (RecoveringRun, "splitter_for_rung", self.timed),
                (RecoveringRun, "note_fetched_batches", self.timed),
                *((LastFinishedStep, event, self.timed) for event in vars(LastFinishedStep) if event.startswith("on_")),
            ):
                stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
            yield


def overhead(bench: Bench, workload: str, timed_steps: int) -> Report:
    """Timing whole steps with and without recovery could not resolve 1%, so its own code is timed."""
    trainer = _trainer_of(bench, workload, _WARM_STEPS + timed_steps)
    times, bookkeeping = _StepTimes(bench.device), _Bookkeeping()
    trainer.add_callback(times)
    trainer.add_callback(bookkeeping)
    with bookkeeping.installed():
        trainer.train()
    own, step = (statistics.median(each.seconds[_WARM_STEPS:][:timed_steps]) for each in (bookkeeping, times))
    return {"seconds": own, "step_seconds": step, "share": own / step}


def memory_after_recoveries(bench: Bench, workload: str, cap: int, recoveries: int) -> Report:
    """Take memory in every other step. Return what the process holds after the first recovery, and after the last."""
    trainer = _trainer_of(bench, workload, 3 * recoveries)
    caps = Caps(bench.device, lambda step: None if step % 2 else cap)
    held = {}

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            count = trainer.recovery.recoveries
            if count in (1, recoveries) and count not in held:
                held[count] = caps.memory.held()
            control.should_training_stop |= count == recoveries

    trainer.add_callback(caps)
    trainer.add_callback(Watch)
    trainer.train()
    if recoveries not in held:
        raise RuntimeError(f"Only {trainer.recovery.recoveries} of {recoveries} squeezed steps ran out of memory.")
    return {"recoveries": recoveries, "first": held[1], "last": held[recoveries]}
