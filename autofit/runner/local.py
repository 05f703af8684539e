"""Measuring from the search's process, which never imports torch: a candidate in, a trial out, whatever happens."""

import contextlib
import errno
import functools
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from autofit.devices.choosing import may_use_cards
from autofit.errors import AutofitError, BadInput, explaining_a_full_disk
from autofit.predict.formula import Formula
from autofit.records.ranking import speed
from autofit.records.trial import Kind, Outcome, Trial
from autofit.runner.failures import Verdict, read_death
from autofit.runner.messages import Call, Died, Done, Job, ProbeResult, TrialInputs
from autofit.runner.processes import IMPORT_SECONDS, Server, Worker, WorkerLost, worker_environment
from autofit.safe_text import without_secrets
from autofit.scratch import temporary_folder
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
_SLOWEST_PACE = 30
"""How many times longer than the formula says a pass may take."""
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
        """Start a fork server. Workers use only what is on disk, unless `online`: remote code is fetched on import.

        Runners that work side by side are told apart by `number`. Each has so many `cards` and `threads`.
        """
        if sys.platform != "linux":
            raise BadInput("Trials need Linux; on Windows, use WSL2. Saved runs open anywhere.")
        self._device = device
        self._cards = cards
        self._number = number
        self._notes = notes
        own_cards = range(number * cards, (number + 1) * cards)
        self._environment = functools.partial(worker_environment, device, own_cards, threads, online)
        self._held = contextlib.ExitStack()
        folder = self._held.enter_context(temporary_folder())
        self._log_file = folder / LOG_FILE
        self._scratch = folder / "scratch"
        self._preload = True
        """Whether the server imports the libraries once, for all of its workers."""
        self._server = Server(self._environment(), self._log_file, preload=self._preload)
        self._worker: Worker | None = None
        self._worker_ignores_memory = False
        self._inputs = TrialInputs()
        self._is_interrupted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self._retire_worker()
            self._server.close()

    @contextlib.contextmanager
    def working_in(self, folder: Path) -> Iterator[None]:
        """Let confirmations save their checkpoints in the user's folder, and leave the workers' log there."""
        own_scratch = self._scratch
        self._scratch = folder.absolute() / f".scratch{self._number or ''}"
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
        """Yield an array that, on leaving, is filled with what the workers printed. No worker is left then."""
        log = bytearray()
        log_start = self._log_file.stat().st_size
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
        """Describe the model and the device. Its available bytes are the least that any one rank can count on."""

        def of_card(card: int) -> ProbeResult:
            return self.call("autofit.worker.serving:probe", workload, device or self._device, card)

        try:
            probed = of_card(0)
        except AutofitError as error:
            if isinstance(error, BadInput) or not may_use_cards(self._device):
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
        facts = replace(probed.device, available_bytes=room)
        return replace(probed, device=facts, notes=(*self._notes, *probed.notes))

    def call(self, function: str, *arguments: object, relay: Callable[[str], None] | None = None) -> Any:
        """Call the function `package.module:name` in a worker of its own, and return its result.

        With `relay`, it may take any time, and the last line that it has printed is passed on every few seconds.
        """
        try:
            worker = self._fresh_worker()
            worker.send(Call(function, arguments))
            while relay and not worker.has_spoken_within(RELAY_SECONDS):
                lines = self._read_log().strip().splitlines()
                relay(lines[-1] if lines else "")
            answer = worker.receive(IMPORT_SECONDS)
        except (WorkerLost, TimeoutError):
            _refuse_a_full_disk(self._log_file.parent)
            status = self._retire_worker()
            reason = read_death(status, "cpu", self._read_log()).reason
            raise AutofitError(f"A worker could not answer: {reason}") from None
        finally:
            self._retire_worker()  # After Ctrl-C too: the caller's model is about to need the card again.
        if isinstance(answer, AutofitError):
            raise answer
        return answer

    def measure(self, context: SearchContext, candidate: Candidate, kind: Kind, deadline: float | None = None) -> Trial:
        """Run one trial. Raise TimeoutError if `deadline`, on the monotonic clock, passes first: that is no verdict."""
        started = time.monotonic()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        job = Job(context=context, candidate=candidate, kind=kind, scratch=self._scratch, inputs=self._inputs)
        if job.ignores_memory:  # The default allocator holds more, and the screen has judged the fit.
            job = replace(job, context=replace(context, budget_bytes=context.device.available_bytes))
        trial = self._run(job, deadline)
        try:
            if trial.outcome is Outcome.CRASHED:
                trial = self._after_checking_the_disk(trial)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)  # The trial's record needs the room.
        return trial.model_copy(update={"seconds": time.monotonic() - started})

    def _run(self, job: Job, deadline: float | None) -> Trial:
        """Send the job to a worker, and follow it until every rank has answered, or the worker hangs or dies."""
        log_start = self._log_file.stat().st_size
        phase = "load"
        ranks: list[Trial] = []
        try:
            worker = self._worker_for(job)
            worker.send(job)
            while not _is_over(ranks, job.context.workload.processes):
                patience = self._patience(job.context, job.candidate, phase)
                seconds = patience if deadline is None else min(patience, deadline - time.monotonic())
                message = worker.receive(seconds)
                if isinstance(message, Died):
                    raise WorkerLost(message.status)
                if isinstance(message, Done):
                    ranks.append(message.trial)
                else:
                    phase = message.phase
        except TimeoutError:
            self._retire_worker()
            if deadline is not None and time.monotonic() >= deadline:
                raise
            verdict = Verdict(Outcome.TIMEOUT, f"no sign of life for {patience:.0f} s")
            return failed_trial(job.candidate, job.kind, phase, verdict)
        except WorkerLost as lost:
            worker_status = self._retire_worker()
            status = worker_status if lost.rank_status is None else lost.rank_status
            verdict = read_death(status, job.context.device.kind, self._read_log(log_start))
            return failed_trial(job.candidate, job.kind, phase, verdict)
        if self._needs_own_worker(job) or not message.is_clean:
            self._retire_worker()
        return _worst_of(ranks)

    def _after_checking_the_disk(self, crashed: Trial) -> Trial:
        """Raise if a full disk caused the crash, which is then no verdict. A writer's own error seldom says so."""
        folder = self._scratch.parent
        if crashed.phase != "save":
            _refuse_a_full_disk(self._log_file.parent)
            _refuse_a_full_disk(folder)
        elif _is_full(folder):  # The search goes on, since a smaller checkpoint may still find room.
            return crashed.model_copy(update={"reason": f"{os.strerror(errno.ENOSPC)}: {folder}"})
        return crashed

    def _patience(self, context: SearchContext, candidate: Candidate, phase: str) -> float:
        """Return how many seconds a worker may stay silent in this phase."""
        formula = Formula(context)
        if phase in ("load", "save", "reload"):
            allowance = formula.floor_bytes(candidate) / _SLOW_DISK_BYTES_PER_SECOND
            if not self._preload:
                allowance += IMPORT_SECONDS
        else:
            seconds = formula.seconds(candidate)
            allowance = _SLOWEST_PACE * (seconds.total / candidate.accumulation + seconds.optimizer)
            if candidate.compile:
                allowance += COMPILE_SECONDS
        return SILENCE_SECONDS + allowance

    def _read_log(self, start: int = 0) -> str:
        return self._log_file.read_bytes()[start:].decode(errors="replace")

    def _worker_for(self, job: Job) -> Worker:
        """Return the last job's worker if it can take this one too, or else a fresh one."""
        suits_the_job = self._worker_ignores_memory == job.ignores_memory and not self._needs_own_worker(job)
        if self._worker and suits_the_job and self._worker.is_idle:
            return self._worker
        worker = self._fresh_worker()
        self._worker_ignores_memory = job.ignores_memory
        return worker

    def _needs_own_worker(self, job: Job) -> bool:
        """Return whether the job needs a worker that ran nothing before it, and runs nothing after."""
        device = job.context.device
        if job.kind == "confirmation" or job.context.workload.processes > 1:
            return True
        # A worker keeps what cuDNN has prepared for each shape, and the user's run starts with none of that.
        if job.times_real_steps and device.has_cudnn_attention:
            return True
        if job.candidate.optimizer.is_paged and device.type.supports("paging"):  # Paged memory is never freed.
            return True
        return any(option.needs_own_worker for option in job.candidate.options())

    def _fresh_worker(self) -> Worker:
        self._retire_worker()
        if self._is_interrupted:
            raise WorkerLost
        if not self._server.is_alive:
            self._server.close()
            self._server = Server(self._environment(), self._log_file, preload=self._preload)
        self._worker = self._fork()
        return self._worker

    def _fork(self) -> Worker:
        return self._server.fork()

    def _retire_worker(self) -> int | None:
        """End the worker, if there is one, and return its exit status."""
        worker = self._worker
        self._worker = None
        return worker.end() if worker else None


def _is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _FULL_DISK_BYTES


@explaining_a_full_disk()
def _refuse_a_full_disk(folder: Path) -> None:
    if _is_full(folder):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def _is_over(ranks: list[Trial], processes: int) -> bool:
    """Return whether these are all the answers that will come. After a rank fails, the others wait for it forever."""
    has_failed = any(trial.outcome not in (Outcome.FITS, Outcome.OVER_BUDGET) for trial in ranks)
    return has_failed or len(ranks) == processes


def _worst_of(ranks: list[Trial]) -> Trial:
    """Return a group's trial. It holds what its fullest rank holds, and runs at the speed of its slowest."""
    worst = max(ranks, key=lambda trial: (not trial.fits, trial.peak_bytes is None, trial.worst_peak_bytes))
    if not worst.fits:
        return worst
    return worst.model_copy(update={"tokens_per_second": min(map(speed, ranks))})


def failed_trial(candidate: Candidate, kind: Kind, phase: str, verdict: Verdict) -> Trial:
    """Return the trial of a worker that gave no answer."""
    return Trial(
        knobs=candidate.knobs(),
        kind=kind,
        outcome=verdict.outcome,
        phase=phase,
        reason=verdict.reason,
        worker_lost=verdict.outcome is not Outcome.OOM,
    )
