"""The public functions: the only place that wires the parts together."""

import os
import time
from pathlib import Path

from autofit.errors import BadInput, NothingFits, NoWinner
from autofit.measure.lab import Lab
from autofit.measure.messages import Findings
from autofit.records.file import read_run, result_file, save_run
from autofit.records.folder import STUDY_FILE, claim_folder
from autofit.records.ranking import failures
from autofit.records.run import Run
from autofit.records.trial import Kind, Trial
from autofit.report.progress import Progress
from autofit.report.summary import winner_text
from autofit.result import Result
from autofit.space.candidate import Candidate
from autofit.space.machine import check_worth_measuring, memory_for, notes_on
from autofit.space.request import Request, read_request
from autofit.space.space import Space
from autofit.workload.facts import Situation
from autofit.workload.source import download_weights, holds_weights
from autofit.workload.workload import resolve_workload


def search(model: str | os.PathLike[str] | None = None, **settings: object) -> Result:
    """Run real trials, and return the fastest configuration that fits at an exact effective batch.

    The keywords are the command line's keys, such as `seq=8192`, `effective_batch=32` and `strategy="lora"`.
    A knob given one value is pinned, and given a list is searched among those.
    Raises `NothingFits`, which carries the result, or another `AutofitError`.
    """
    return run_search(read_request({"model": model, **settings}))


def load(run: str | os.PathLike[str]) -> Result:
    """Open a saved run, by its folder or its result.json. It needs neither torch nor a GPU."""
    return Result(read_run(run), result_file(run).parent)


def run_search(request: Request) -> Result:
    started, settings, progress = time.monotonic(), request.settings, Progress()
    workload = resolve_workload(settings)
    with Lab(settings.device, online=settings.trust_remote_code) as lab:
        with progress.working("starting a worker"):
            findings = lab.probe(workload)
        memory = memory_for(settings, findings.device)
        space = _space(request, findings, settings.budget_within(memory))
        check_worth_measuring(settings, space)
        fresh = Run(
            budget_bytes=space.situation.budget_bytes,
            memory_bytes=memory,
            workload=findings.workload,
            environment=findings.environment,
            allow_spill=settings.allow_spill,
            prefer=settings.prefer,
            choices=space.choices,
            layers=space.layers,
        )
        with claim_folder(settings.out, fresh, memory_was_given=settings.memory is not None) as (folder, earlier):
            if earlier is not None:
                fresh = fresh.model_copy(update=earlier.model_dump(include={"budget_bytes", "memory_bytes", "seconds"}))
                space = _space(request, findings, earlier.budget_bytes)
            fresh = fresh.model_copy(update={"left_out": tuple(space.left_out), "notes": findings.notes})
            progress.introduce(fresh, space.situation, settings, folder)
            if workload.weights == "real" and space.recipes and not holds_weights(workload.location):
                download_weights(workload.location, workload.revision)
            lab.work_in(folder)
            try:
                run = _SearchInFolder(request, space, fresh, folder, lab, progress, started).run()
            finally:
                lab.close()
    result = Result(run, folder)
    if run.best is None:
        raise (NothingFits if run.diagnosis else NoWinner)(str(result), result)
    return result


def _space(request: Request, findings: Findings, budget_bytes: int) -> Space:
    situation = Situation(
        workload=findings.workload,
        model=findings.model,
        device=findings.device,
        budget_bytes=budget_bytes,
        allow_spill=request.settings.allow_spill,
    )
    return Space(request, situation)


class _SearchInFolder:
    """Connects the driver to the workers, the terminal and result.json, which is rewritten after every trial."""

    def __init__(
        self, request: Request, space: Space, run: Run, folder: Path, lab: Lab, progress: Progress, started: float
    ) -> None:
        from autofit.driver.ledger import Ledger  # Not sooner: optuna is slow to import, and `load` does not need it.

        self._request, self._space, self._run, self._folder = request, space, run, folder
        self._lab, self._progress, self._started = lab, progress, started
        if not result_file(folder).exists():  # First, so that a study is never without the run it belongs to.
            save_run(run, folder)
        self._ledger = Ledger(space, folder / STUDY_FILE)

    def run(self) -> Run:
        from autofit.driver.diagnosis import diagnose
        from autofit.driver.search import Search

        if self._space.recipes:
            self._progress.begin(self._ledger.trials)
        try:
            driver = Search(self._space, self._request.settings, self._ledger, self._measure, self._on_trial)
            best, complete, limit_note = driver.run(self._started)
            diagnosis = None
            if best is None and self._is_about_memory():
                diagnosis = diagnose(self._request, self._space, self._ledger.trials, self._screen_elsewhere)
        except KeyboardInterrupt:
            so_far = winner_text(self._save(), self._folder)
            self._progress.console.print(
                f"\nInterrupted. The same command goes on from here.\n{so_far}", soft_wrap=True
            )
            raise
        self._progress.console.print()
        notes = (
            *self._run.notes,
            *notes_on(best.candidate if best else None, self._space.situation),
            *filter(None, [limit_note]),
        )
        return self._save(best=best, complete=complete, diagnosis=diagnosis, notes=notes)

    def _is_about_memory(self) -> bool:
        """Unless the smallest candidate that ran failed for another reason."""
        failed, memory = failures(self._ledger.trials), self._space.estimator.memory
        return not failed or min(failed, key=lambda trial: memory(trial.candidate).total).ran_out

    def _measure(self, candidate: Candidate, kind: Kind, deadline: float | None) -> Trial:
        with self._progress.measuring(candidate, kind):
            return self._lab.measure(self._space.situation, candidate, kind, deadline)

    def _screen_elsewhere(self, situation: Situation, candidate: Candidate) -> Trial:
        with self._progress.working("looking for a change that would fit"):
            return self._lab.measure(situation, candidate, "screen")

    def _on_trial(self, trial: Trial) -> None:
        self._save()
        self._progress.show(trial)

    def _save(self, **fields: object) -> Run:
        seconds = self._run.seconds + time.monotonic() - self._started
        run = self._run.model_copy(update={"trials": tuple(self._ledger.trials), "seconds": seconds, **fields})
        try:
            save_run(run, self._folder)
        except OSError as error:
            raise BadInput(
                f"Cannot write to {self._folder} ({error.strerror}). Name another folder with out=."
            ) from None
        return run
