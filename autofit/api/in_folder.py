"""One search in its folder: connects the loop to the workers, the terminal, study.log and result.json."""

from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from autofit.api.measuring import Measurer
from autofit.api.prior import predictor_for
from autofit.api.real_steps import RealSteps, leaving_room_for_dynamic_batching
from autofit.api.splits import OtherRows
from autofit.data.sample import Sample
from autofit.errors import BadInput
from autofit.files import write_whole
from autofit.predict import Predictor
from autofit.records.cost import with_time_and_cost
from autofit.records.file import result_file, save_run
from autofit.records.folder import STUDY_FILE
from autofit.records.queries import can_recover
from autofit.records.ranking import failures, screens_standing
from autofit.records.run import Launch, Run, Unmeasured
from autofit.records.trial import Kind, Outcome, Trial
from autofit.report.accounts.search import winner_account
from autofit.report.terminal.progress import Progress
from autofit.report.terminal.text import render_text
from autofit.report.wording.data_scan import data_notes
from autofit.report.wording.time_limit import unmeasured_note
from autofit.runner.pool import Pool, Runner
from autofit.searching.diagnosis import diagnose
from autofit.searching.durations import Durations
from autofit.searching.history import History
from autofit.searching.machine import notes_on
from autofit.searching.refining.suggestions import find_suggestions, is_worth_offering
from autofit.searching.space import Space
from autofit.searching.timekeeper import Timekeeper
from autofit.spec.dynamic_batching import Way
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.knobs.parallel import ACCELERATE_FILE, accelerate_config, launch_command
from autofit.spec.knobs.request import Request

if TYPE_CHECKING:
    from autofit.records.study import Study
    from autofit.searching.loop import Ending, Search

_PHASES_BETWEEN_STEPS = ("evaluation", "save", "reload", "generation", "scoring", "reward model")
_SECONDS_FOR_A_TRACE = 90
"""With less of a named limit left, the formula guides the search. A trace takes up to 20 s, and has no deadline."""


class _NoCandidateCanHelp(Exception):
    """Training fits, and what follows it does not, for a reason that no knob can change."""


def save_again(answer: Run, folder: Path) -> None:
    """Write the files of a search that had already ended. One may be damaged or gone, or have another price."""
    from autofit.records.study import Study

    _write_files(answer, folder, Study(folder / STUDY_FILE))


def _write_files(run: Run, folder: Path, study: "Study") -> None:
    study.save(run)
    if run.launch:
        write_whole(folder / ACCELERATE_FILE, yaml.safe_dump(run.launch.accelerate_config, sort_keys=False))
    save_run(run, folder)


class SearchInFolder:
    """Saves the run after every trial and every gradient check: to the study, and then as result.json."""

    def __init__(
        self,
        request: Request,
        space: Space,
        run: Run,
        folder: Path,
        *,
        runner: Runner,
        progress: Progress,
        timekeeper: Timekeeper,
    ) -> None:
        from autofit.records.study import Study  # Not sooner: optuna is slow to import, and bad input should not wait.

        self._request = request
        self._space = space
        self._run = run
        self._folder = folder
        self._runner = runner
        self._progress = progress
        self._timekeeper = timekeeper
        self._measurer = Measurer(
            runner,
            progress,
            own=request.own,
            earlier_checks=run.gradient_checks,
            on_check=self._on_check,
            check_deadline=timekeeper.deadline,
        )
        self._exactness = self._measurer.exactness
        self._real_steps = RealSteps(
            runner, progress, timekeeper, self._exactness, earlier=run.plan_trials, save=self._save
        )

        if not result_file(folder).exists():  # First, so that the folder says whose it is at any moment of a kill.
            save_run(run, folder)
        self._study = Study(folder / STUDY_FILE)
        if not self._study.has_run:
            self._study.save(run)
        self._history = History(space, self._study)

    def run(self, ways: list[Way], sample: Sample | None, other_rows: OtherRows | None) -> Run:
        """Search, and return the saved run. `ways` are the kinds of dynamic batching to try on the sample."""
        try:
            return self._search(ways, sample, other_rows)
        except _NoCandidateCanHelp:
            return self._end_after_training(self._history.trials[-1])
        except KeyboardInterrupt:
            so_far = render_text(winner_account(self._save(), self._folder))
            self._progress.console.print(
                f"\nInterrupted. The same command goes on from here.\n{so_far}", soft_wrap=True
            )
            raise

    def _search(self, ways: list[Way], sample: Sample | None, other_rows: OtherRows | None) -> Run:
        asked = self._request
        try:
            if self._space.recipes:
                self._rule_out_what_is_not_exact(ways)
                self._progress.begin(self._history.trials)
            self._measure_own_settings()
            self._screen_known_fit()
        except TimeoutError:
            return self._end_before_the_trials(ways)
        loop = self._new_loop()
        ending = loop.run(own=self._run.before, stock_trials=self._run.stock_trials)
        if ending.best is None and not ending.unmeasured and self._is_about_memory() and self._allow_a_split(asked):
            loop = self._new_loop()
            ending = loop.run(own=self._run.before, stock_trials=self._run.stock_trials)

        offers = []
        if ending.best and ending.complete and self._run.workload.owner.suggested_knobs:
            offers = list(find_suggestions(self._space, ending.best, loop.measure_aside))
        self._progress.show_timings(self._history.trials)
        best = ending.best
        if best and sample:
            best = self._real_steps.best(asked, self._space, sample, best)
        diagnosis = None
        if best is None and not ending.unmeasured and self._is_about_memory():
            diagnosis = diagnose(self._request, self._space, self._history.trials, self._screen_elsewhere)
        self._progress.console.print()

        unmeasured = (*ending.unmeasured, *self._real_steps.unmeasured)
        return self._save(
            best=best,
            complete=ending.complete and not unmeasured,
            unmeasured=unmeasured,
            diagnosis=diagnosis,
            gave_up=not (best or diagnosis or unmeasured),
            baseline=ending.baseline,
            stock_trials=ending.stock_trials,
            before=ending.baseline if self._run.before else None,  # The baseline is the same trial, timed again.
            too_large=ending.too_large,
            notes=self._notes(best, ending, unmeasured, other_rows),
            offers=tuple(offer for offer in offers if best and is_worth_offering(offer.tokens_per_second, best)),
            launch=self._launch_of(best) if best else None,
        )

    def _new_loop(self) -> "Search":
        from autofit.searching.loop import Search  # It imports optuna too.

        return Search(
            self._space,
            self._request.settings,
            self._history,
            self._measure,
            self._timekeeper,
            on_trial=self._on_trial,
            predictor=self._predictor(),
            side_by_side=self._runner if isinstance(self._runner, Pool) else None,
            with_dynamic_batching=bool(self._exactness.ways),
        )

    def _rule_out_what_is_not_exact(self, ways: list[Way]) -> None:
        can_be_carried = self._run.workload.owner.can_carry(KNOBS["batching"])
        request, context = self._exactness.narrow(self._request, self._space, ways)
        self._search_among(leaving_room_for_dynamic_batching(request, self._exactness, can_be_carried), context)

    def _allow_a_split(self, asked: Request) -> bool:
        """When nothing fits with the user's batch whole, open the splits that pass the gradient check, if any do."""
        try:
            request, context = self._exactness.split_as_last_resort(asked, self._request, self._space)
        except TimeoutError:
            return False
        has_new_choices = request.choices != self._request.choices
        self._search_among(request, context)
        return has_new_choices

    def _search_among(self, request: Request, context: SearchContext) -> None:
        """Take the candidates that the gradient check leaves, and tell the user what it has found."""
        if context != self._space.context or request.choices != self._request.choices:
            self._space = Space(request, context)
        self._request = request
        workload = self._run.workload.with_splitting(context.workload.owner.splitting)
        found = [note for note in self._exactness.notes if note not in self._run.notes]
        self._run = self._run.model_copy(update={"notes": (*self._run.notes, *found), "workload": workload})
        self._progress.show_ruled_out(found)

    def _measure_own_settings(self) -> None:
        """Screen the user's settings. They take part in the search, unless a knob is pinned to something else."""
        own = self._request.own
        if own is None or self._run.before is not None:
            return
        trial = self._measure(own, "screen", self._timekeeper.deadline())
        if self._space.holds(own):
            self._history.record(trial)
        self._run = self._run.model_copy(update={"before": trial, "baseline": trial})
        self._timekeeper.note_progress()
        self._save()
        self._progress.show(trial, is_own=True)

    def _screen_known_fit(self) -> None:
        first = self._request.first
        if first and self._space.holds(first) and all(trial.candidate != first for trial in self._history.trials):
            trial = self._measure(first, "screen", self._timekeeper.deadline())
            self._history.record(trial)
            self._timekeeper.note_progress()
            self._on_trial(trial)

    def _predictor(self) -> Predictor:
        if self._timekeeper.left() < _SECONDS_FOR_A_TRACE:
            return self._space.formula
        with self._progress.working("predicting where to start"):
            return predictor_for(self._runner, self._request, self._space)

    def _is_about_memory(self) -> bool:
        """Return whether the user's own settings ran out of memory, or the smallest candidate that ran did."""
        if screens_standing(self._history.trials):  # Some fitted, and their confirmations failed.
            return False
        if self._run.before and self._run.before.ran_out:
            return True
        failed = failures(self._history.trials)
        if not failed:  # Every candidate was too large for a trial.
            return True
        smallest = min(failed, key=lambda trial: self._space.formula.memory(trial.candidate).total)
        return smallest.ran_out

    def _notes(
        self, best: Trial | None, ending: "Ending", unmeasured: tuple[Unmeasured, ...], other_rows: OtherRows | None
    ) -> tuple[str, ...]:
        candidate = best.candidate if best else None
        fixed_micro_batch = best.candidate.micro_batch if best and not best.plan else None
        recovers = best is not None and can_recover(self._run, best)
        notes = [
            *self._run.notes,
            *notes_on(candidate, self._space.context),
            *data_notes(self._run.workload, fixed_micro_batch, recovers=recovers),
            *self._real_steps.notes,
        ]
        if best and best.rollout:
            notes[:0] = best.rollout.notes_on_learning()  # First, since a short answer shows only a few.
        changes_loader = not self._run.workload.owner.keeps_loader
        if candidate and changes_loader and other_rows and (change := other_rows(candidate.micro_batch)):
            notes.append(f"At the micro-batch that you named, {change}.")
        if ending.note:
            notes.append(ending.note)
        if unmeasured:
            notes.append(self._unmeasured_note(unmeasured))
        return tuple(notes)

    def _unmeasured_note(self, unmeasured: tuple[Unmeasured, ...]) -> str:
        return unmeasured_note(unmeasured, needs_new_limit=self._run.key is not None)

    def _launch_of(self, best: Trial) -> Launch | None:
        processes = self._run.workload.processes
        if processes == 1 or self._run.workload.is_users_job:
            return None
        config = accelerate_config(best.candidate, processes)
        return Launch(command=launch_command(processes), accelerate_config=config)

    def _end_before_the_trials(self, ways: list[Way]) -> Run:
        seconds = Durations(self._space).whole_search(with_dynamic_batching=bool(ways))
        unmeasured = (Unmeasured(what="the gradient checks and the trials", seconds=seconds),)
        self._progress.console.print()
        return self._save(unmeasured=unmeasured, notes=(*self._run.notes, self._unmeasured_note(unmeasured)))

    def _end_after_training(self, failed: Trial) -> Run:
        self._progress.console.print()
        note = f"Training fits, and the {failed.phase} does not: {failed.reason}."
        return self._save(complete=True, notes=(*self._run.notes, note))

    def _measure(self, candidate: Candidate, kind: Kind, deadline: float | None) -> Trial:
        return self._measurer.measure(self._space.context, candidate, kind, deadline)

    def _screen_elsewhere(self, context: SearchContext, candidate: Candidate) -> Trial:
        """Screen a change for the diagnosis. It is outside the space, and so is not one of the search's trials."""
        try:
            with self._progress.working("looking for a change that would fit"):
                return self._runner.measure(context, candidate, "screen", self._timekeeper.deadline())
        except TimeoutError:
            return Trial(knobs=candidate.knobs(), outcome=Outcome.TIMEOUT, reason="the search's time ran out")

    def _on_check(self) -> None:
        self._run = self._run.model_copy(update={"gradient_checks": tuple(self._exactness.checks)})
        self._save()

    def _on_trial(self, trial: Trial) -> None:
        self._save()
        self._progress.show(trial)
        # By then the activations are gone. What is left, tuning can change only through the optimizer.
        is_past_training = trial.ran_out and trial.phase in _PHASES_BETWEEN_STEPS
        keeps_the_model = "method" in self._run.workload.owner.fixed_knobs
        if is_past_training and keeps_the_model and len(self._space.choices["optim"]) == 1:
            raise _NoCandidateCanHelp

    def _save(self, **fields: object) -> Run:
        so_far = {
            "trials": (*self._history.trials, *self._real_steps.trials),
            "plan_trials": tuple(self._real_steps.measurements),
            "seconds": self._run.seconds + self._timekeeper.elapsed(),
        }
        run = with_time_and_cost(self._run.model_copy(update=so_far | fields))
        try:
            _write_files(run, self._folder, self._study)
        except OSError as error:
            raise BadInput(
                f"Cannot write to {self._folder} ({error.strerror}). Name another folder with out=."
            ) from None
        return run
