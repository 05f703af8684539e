"""Several runners, each with devices of its own, that measure side by side. All that must compare runs in the first."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

from autofit.errors import AutofitError
from autofit.records.trial import Kind, Trial
from autofit.runner.cluster import RemoteRunner, RunnerLost
from autofit.runner.local import LocalRunner
from autofit.runner.messages import ProbeResult, TrialInputs
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload

Member = LocalRunner | RemoteRunner


class Pool(contextlib.AbstractContextManager["Pool"]):
    def __init__(self, runners: Sequence[Member]) -> None:
        self._runners = list(runners)
        # A runner keeps one thread for good: a fork server dies with the thread that started it.
        self._threads = {runner: ThreadPoolExecutor(1) for runner in runners}

    def __exit__(self, *_: object) -> None:
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)

    @property
    def width(self) -> int:
        return len(self._runners)

    def probe(self, workload: Workload, device: str | None = None) -> ProbeResult:
        """Probe every runner, and keep those that are like the first: speeds from unlike machines do not compare."""
        found = dict(self._in_each(lambda runner: runner.probe(workload, device)))
        first = found[self._runners[0]]
        unlike = {runner: each for runner, each in found.items() if each.environment != first.environment}
        self._runners = [runner for runner in self._runners if runner not in unlike]
        notes = list(first.notes)
        if unlike:
            names = sorted({each.device.name for each in unlike.values()})
            notes.append(
                f"{len(unlike)} of {len(found)} workers stayed idle, because their device or libraries differ from the "
                f"first one's: {', '.join(names)}."
            )
        room = min(found[runner].device.available_bytes for runner in self._runners)
        if not first.device.type.has_own_memory:  # Cores may share their memory.
            room //= self.width
        return replace(first, device=replace(first.device, available_bytes=room), notes=tuple(notes))

    def call(self, function: str, *arguments: object) -> Any:
        return self._in_first(lambda runner: runner.call(function, *arguments))

    def fetch_weights(self, workload: Workload) -> None:
        for runner in self._runners:
            runner.fetch_weights(workload)

    def measure(self, context: SearchContext, candidate: Candidate, kind: Kind, deadline: float | None = None) -> Trial:
        return self._in_first(lambda runner: runner.measure(context, candidate, kind, deadline))

    def screen_all(
        self, context: SearchContext, candidates: Sequence[Candidate], deadline: float | None
    ) -> Iterator[Trial]:
        """Screen one candidate in each runner, and yield the trials as they end.

        One that the deadline cut off, or whose runner was lost, is left out.
        """
        given = dict(zip(self._runners, candidates, strict=False))

        def screen(runner: Member) -> Trial | None:
            if runner not in given:
                return None
            try:
                return runner.measure(context, given[runner], "screen", deadline)
            except TimeoutError:
                return None

        for _, trial in self._in_each(screen):
            if trial is not None:
                yield trial.model_copy(update={"side_by_side": True})

    @contextlib.contextmanager
    def working_in(self, folder: Path) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for runner in self._runners:
                stack.enter_context(runner.working_in(folder))
            yield

    @contextlib.contextmanager
    def with_inputs(self, inputs: TrialInputs) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for runner in self._runners:
                stack.enter_context(runner.with_inputs(inputs))
            yield

    def _in_first(self, work: Callable[[Member], Any]) -> Any:
        """Do the work in the first runner. If its machine is lost, the next one becomes the first."""
        while True:
            for _, answer in self._in_each(work, self._runners[:1]):
                return answer

    def _in_each(self, work: Callable[[Member], Any], runners: Sequence[Member] = ()) -> Iterator[tuple[Member, Any]]:
        """Do the work in these runners, or in all, and yield each one's answer as it comes. Drop any that is lost."""
        running: dict[Future[Any], Member] = {}
        for runner in runners or self._runners:
            running[self._threads[runner].submit(work, runner)] = runner
        try:
            for future in as_completed(running):
                try:
                    yield running[future], future.result()
                except RunnerLost:
                    self._runners.remove(running[future])
        finally:
            for future, runner in running.items():
                if not future.done():
                    runner.interrupt()
                    future.exception()  # Waits until it has ended.
        if not self._runners:
            raise AutofitError("Every worker's machine was lost. The same command goes on from here.")


Runner = LocalRunner | Pool
"""What a search measures with."""
