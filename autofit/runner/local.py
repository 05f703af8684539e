"""Measuring from the search's process, which never imports torch: a candidate in, a trial out, whatever happens."""

import contextlib
import errno
import functools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from autofit.errors import AutofitError, BadInput, explaining_a_full_disk
from autofit.predict.formula import Formula
from autofit.records.ranking import speed
from autofit.records.trial import Kind, Outcome, Trial
from autofit.runner.failures import Verdict, read_death
from autofit.runner.messages import Call, Died, Done, Job, ProbeResult, TrialInputs
from autofit.runner.processes import IMPORT_SECONDS, Server, Worker, WorkerLost, worker_environment
from autofit.safe_text import without_secrets
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.source import download_weights, weights_on_disk
from autofit.spec.workload import Workload

LOG_FILE = "workers.log"
SILENCE_SECONDS = 60.0
"""A worker reports each phase. It counts as hung after this long, plus an allowance for the size of the work."""
COMPILE_SECONDS = 1800.0
RELAY_SECONDS = 5.0
_SLOW_DISK_BYTES_PER_SECOND = 20e6
_FULL_DISK_BYTES = 2**16


class LocalRunner:
    @explaining_a_full_disk("the temporary folder")
    def __init__(
        self,
        device: str,
        *,
        online: bool = False,
        cards: int = 1,
        number: int = 0,
        threads: int | None = None,
        notes: tuple[str, ...] = (),
    ) -> None:
        """Workers use only what is on disk, unless `online`: remote code is fetched as it is imported.

        `number` counts the runners that work side by side, each with so many `cards` and `threads`.
        """
        if sys.platform != "linux":
            raise BadInput("Trials need Linux; on Windows, use WSL2. Saved runs open anywhere.")
        self._device, self._cards, self._number, self._preload = device, cards, number, True
        self._notes, self._ignores_memory = notes, False
        own_cards = range(number * cards, (number + 1) * cards)
        self._environment = functools.partial(worker_environment, device, own_cards, threads, online)
        self._temporary = tempfile.TemporaryDirectory(prefix="autofit-")
        self._log_file = Path(self._temporary.name) / LOG_FILE
        self._scratch = Path(self._temporary.name) / "scratch"
        self._server = Server(self._environment(), self._log_file, preload=True)
        self._worker: Worker | None = None
        self._inputs, self._is_interrupted = TrialInputs(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._retire_worker()
        self._server.close()
        self._temporary.cleanup()

    @contextlib.contextmanager
    def working_in(self, folder: Path) -> Iterator[None]:
        """The confirmation saves a checkpoint, so it goes on the disk that the user chose. The log stays there."""
        own_scratch, self._scratch = self._scratch, folder.absolute() / f".scratch{self._number or ''}"
        log = bytearray()
        try:
            with self.recording() as log:
                yield
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = own_scratch
            with contextlib.suppress(OSError), (folder / LOG_FILE).open("ab") as kept:
                kept.write(without_secrets(log.decode(errors="replace")).encode())

    @contextlib.contextmanager
    def recording(self) -> Iterator[bytearray]:
        """At its end, no worker is left, and the array holds what they printed."""
        log, log_start = bytearray(), self._log_file.stat().st_size
        try:
            yield log
        finally:
            self._retire_worker()
            log += self._log_file.read_bytes()[log_start:]

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._server.kill()

    def fetch_weights(self, workload: Workload) -> None:
        if workload.weights == "real" and not weights_on_disk(workload.location, workload.revision):
            if os.path.isabs(workload.location):
                raise BadInput(f"There are no weights in {workload.location}.")
            download_weights(workload.location, workload.revision)

    @contextlib.contextmanager
    def with_inputs(self, inputs: TrialInputs) -> Iterator[None]:
        self._inputs = inputs
        try:
            yield
        finally:
            self._inputs = TrialInputs()

    @property
    def worker_pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    def probe(self, workload: Workload, device: str | None = None) -> ProbeResult:
        def of_card(card: int) -> ProbeResult:
            return self.call("autofit.worker.serving:probe", workload, device or self._device, card)

        try:
            probed = of_card(0)
        except AutofitError as error:
            if isinstance(error, BadInput) or self._device == "cpu":
                raise
            # If an import started CUDA in the server, no fork of it can. Each worker then imports for itself.
            self._preload = False
            self._server.close()
            probed = of_card(0)
        room = probed.device.available_bytes
        if probed.device.type.has_own_memory:
            for card in range(1, self._cards):
                room = min(room, of_card(card).device.available_bytes)
        else:
            room //= workload.processes
        return replace(probed, device=replace(probed.device, available_bytes=room), notes=(*self._notes, *probed.notes))

    def call(self, function: str, *arguments: object, relay: Callable[[str], None] | None = None) -> Any:
        """What `package.module:name` returns in a worker of its own.

        With `relay`, it may take any time, and the last line that it has printed is passed on every few seconds.
        """
        try:
            worker = self._fresh_worker()
            worker.send(Call(function, arguments))
            while relay and not worker.has_spoken_within(RELAY_SECONDS):
                relay("".join(self._log_file.read_text(errors="replace").strip().splitlines()[-1:]))
            answer = worker.receive(IMPORT_SECONDS)
        except (WorkerLost, TimeoutError):
            _refuse_a_full_disk(self._log_file.parent)
            reason = read_death(self._retire_worker(), "cpu", self._log_file.read_text(errors="replace")).reason
            raise AutofitError(f"A worker could not answer: {reason}") from None
        finally:
            self._retire_worker()  # After Ctrl-C too: the caller's model is about to need the card again.
        if isinstance(answer, AutofitError):
            raise answer
        return answer

    def measure(self, context: SearchContext, candidate: Candidate, kind: Kind, deadline: float | None = None) -> Trial:
        """Raises TimeoutError if `deadline`, on the monotonic clock, passes first. That is no verdict."""
        started, log_start = time.monotonic(), self._log_file.stat().st_size
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        job = Job(context=context, candidate=candidate, kind=kind, scratch=self._scratch, inputs=self._inputs)
        is_alone = kind == "confirmation" or _spoils_worker(context, candidate)
        # A worker keeps what cuDNN has prepared for each shape, and the user's run starts with none of that.
        is_alone |= job.times_real_steps and context.device.has_cudnn_attention
        if job.ignores_memory:  # The default allocator holds more, and the screen has judged the fit.
            job = replace(job, context=replace(context, budget_bytes=context.device.available_bytes))
        phase, ranks = "load", []
        try:
            is_usable = (
                self._worker and self._worker.is_idle and not is_alone and self._ignores_memory == job.ignores_memory
            )
            worker, self._ignores_memory = (is_usable and self._worker) or self._fresh_worker(), job.ignores_memory
            worker.send(job)
            while True:
                patience = self._patience(context, candidate, phase)
                message = worker.receive(patience if deadline is None else min(patience, deadline - time.monotonic()))
                if isinstance(message, Died):
                    raise WorkerLost(message.status)
                if not isinstance(message, Done):
                    phase = message.phase
                    continue
                ranks.append(message.trial)
                # After any other ending, the other ranks are waiting for this one.
                has_finished = message.trial.outcome in (Outcome.FITS, Outcome.OVER_BUDGET)
                if len(ranks) == context.workload.processes or not has_finished:
                    break
            trial = _worst_of(ranks)
            if is_alone or not message.is_clean:
                self._retire_worker()
        except TimeoutError:
            self._retire_worker()
            if deadline is not None and time.monotonic() >= deadline:
                raise
            trial = failed_trial(
                candidate, kind, phase, Verdict(Outcome.TIMEOUT, f"no sign of life for {patience:.0f} s")
            )
        except WorkerLost as lost:
            status, log = self._retire_worker(), self._log_file.read_bytes()[log_start:].decode(errors="replace")
            trial = failed_trial(
                candidate, kind, phase, read_death(next(iter(lost.args), status), context.device.kind, log)
            )
        try:
            # A writer's own error seldom names the cause, and a crash that the disk caused is no verdict.
            if trial.outcome is Outcome.CRASHED:
                if trial.phase != "save":
                    _refuse_a_full_disk(self._log_file.parent)
                    _refuse_a_full_disk(self._scratch.parent)
                elif _is_full(self._scratch.parent):  # A smaller checkpoint may still find room.
                    trial = trial.model_copy(update={"reason": f"{os.strerror(errno.ENOSPC)}: {self._scratch.parent}"})
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)  # The trial's record needs the room.
        return trial.model_copy(update={"seconds": time.monotonic() - started})

    def _patience(self, context: SearchContext, candidate: Candidate, phase: str) -> float:
        formula = Formula(context)
        if phase in ("load", "save", "reload"):
            allowance = formula.floor_bytes(candidate) / _SLOW_DISK_BYTES_PER_SECOND
            return SILENCE_SECONDS + allowance + (0 if self._preload else IMPORT_SECONDS)
        seconds = formula.seconds(candidate)
        allowance = 30 * (seconds.total / candidate.accumulation + seconds.optimizer)
        return SILENCE_SECONDS + allowance + (COMPILE_SECONDS if candidate.compile else 0)

    def _fresh_worker(self) -> Worker:
        self._retire_worker()
        if self._is_interrupted:
            raise WorkerLost
        if not self._server.is_alive:
            self._server.close()
            self._server = Server(self._environment(), self._log_file, preload=self._preload)
        self._worker = self._server.fork()
        return self._worker

    def _retire_worker(self) -> int | None:
        worker, self._worker = self._worker, None
        return worker.end() if worker else None


def _is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _FULL_DISK_BYTES


@explaining_a_full_disk()
def _refuse_a_full_disk(folder: Path) -> None:
    if _is_full(folder):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def _worst_of(ranks: list[Trial]) -> Trial:
    """A group holds what its fullest rank holds, and runs at the speed of its slowest."""
    worst = max(ranks, key=lambda trial: (not trial.fits, trial.peak_bytes is None, trial.worst_peak_bytes))
    if not worst.fits:
        return worst
    return worst.model_copy(update={"tokens_per_second": min(map(speed, ranks))})


def _spoils_worker(context: SearchContext, candidate: Candidate) -> bool:
    # Paged memory is never freed.
    is_really_paged = candidate.optimizer.is_paged and context.device.type.supports("paging")
    return is_really_paged or any(option.needs_own_worker for option in candidate.options())


def failed_trial(candidate: Candidate, kind: Kind, phase: str, verdict: Verdict) -> Trial:
    outcome, reason, _ = verdict
    lost = outcome is not Outcome.OOM
    return Trial(knobs=candidate.knobs(), kind=kind, outcome=outcome, phase=phase, reason=reason, worker_lost=lost)
