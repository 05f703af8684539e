"""A search, from its settings to its saved result."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import yaml

from autofit.api.context import search_context, with_the_host
from autofit.api.keywords import SEARCH_KEYS, takes
from autofit.api.lengths import search_lengths, search_longest
from autofit.api.planned import PlanSearch, leaving_room_for_plans
from autofit.api.prior import predictor_for
from autofit.api.requests import check_run_size, keys_beside_config, on_this_machine, request_from
from autofit.api.scanning import check_data, with_data
from autofit.data.sample import Sample
from autofit.devices.prices import only_price
from autofit.errors import BadInput, NothingFits, NoWinner, explaining_a_full_disk
from autofit.knobs import Candidate
from autofit.knobs.parallel import ACCELERATE_FILE, accelerate_config, launch_command
from autofit.knobs.request import Request
from autofit.records.cost import with_time_and_cost
from autofit.records.file import result_file, save_run
from autofit.records.folder import STUDY_FILE, claim_folder
from autofit.records.ranking import failures, screens_standing
from autofit.records.run import Launch, Run, Suggestion
from autofit.records.trial import Kind, Trial
from autofit.report.data import data_notes
from autofit.report.progress import Progress
from autofit.report.summary import winner_text
from autofit.result import Result
from autofit.runner.messages import ProbeResult, TrialInputs
from autofit.runner.opening import open_runners
from autofit.runner.pool import Pool, Runner
from autofit.searching.exactness import Exactness, inexact_trial
from autofit.searching.machine import check_worth_measuring, memory_for, notes_on
from autofit.searching.planning import TIME_SHARE, wanted_batchings
from autofit.searching.space import Space
from autofit.searching.suggestions import find_suggestions
from autofit.workload.facts import SearchContext
from autofit.workload.settings import resolve_workload
from autofit.workload.workload import Workload

if TYPE_CHECKING:
    from autofit.api.keyword_types import SearchKeywords
    from autofit.searching.loop import Search

NoteOnSplit = Callable[[int], str | None]
"""What the user must know of a winner with this micro-batch."""


@explaining_a_full_disk()
@takes(SEARCH_KEYS)
def search(model: str | os.PathLike[str] | None = None, **settings: "Unpack[SearchKeywords]") -> Result:
    """Run real trials, and return the fastest configuration that fits at an exact effective batch.

    The keywords are the command line's keys, such as `seq=8192`, `effective_batch=32` and `strategy="lora"`.
    A knob given one value is pinned, and given a list is searched among those.
    Raises `NothingFits`, which carries the result, or another `AutofitError`.
    """
    return run_search(request_from({"model": model, **settings}))


def run_search(request: Request) -> Result:
    started, settings = time.monotonic(), request.settings
    if settings.gpu:
        raise BadInput("gpu names cards to predict for. Use `plan` with it; a search measures this machine's device.")
    if settings.images or settings.image_size:
        raise BadInput("images and image_size are for `plan`. To measure real images, use autofit.tune_trainer.")
    if settings.calibration:
        raise BadInput("calibration is for `plan`. A search measures this machine by itself, so leave it out.")
    only_price(settings.price)
    check_run_size(settings, keys_beside_config(request))
    workload = resolve_workload(settings)
    check_data(workload, settings)
    with open_runners(settings) as runner:
        return search_in(runner, request, workload, started)


def search_in(runner: Runner, request: Request, workload: Workload, started: float) -> Result:
    """Several searches can share a runner, and so pay for its imports once."""
    settings, progress = request.settings, Progress()
    if request.finds_longest or request.longer:

        def search_at(one: Request) -> Result:
            return search_in(runner, one, resolve_workload(one.settings), time.monotonic())

        return search_lengths(request, search_at) if request.longer else search_longest(runner, request, search_at)
    with progress.working("starting a worker"):
        probed = runner.probe(workload, settings.device)
    request = on_this_machine(request, probed.model, probed.device)
    workload, inputs = with_data(probed.workload, settings)
    return search_with(runner, request, replace(probed, workload=workload), inputs, started)


def search_with(
    runner: Runner,
    request: Request,
    probed: ProbeResult,
    inputs: TrialInputs,
    started: float,
    note_on_split: NoteOnSplit | None = None,
) -> Result:
    settings, progress, workload = request.settings, Progress(), probed.workload
    probed = with_the_host(runner, probed, None if settings.cluster else Path(settings.out or ".").expanduser())
    memory = memory_for(settings, probed.device)
    space = Space(request, search_context(probed, settings.budget_within(memory), settings.allow_spill))
    check_worth_measuring(settings, space)
    batchings = wanted_batchings(request, space, inputs.sample)
    fresh = Run(
        budget_bytes=space.context.budget_bytes,
        memory_bytes=memory,
        workload=probed.workload,
        environment=probed.environment,
        allow_spill=settings.allow_spill,
        prefer=settings.prefer,
        choices=space.choices,
        price=only_price(settings.price),
        layers=space.layers,
        left_out=tuple(space.left_out),
        notes=(*probed.notes, *(request.origin.notes if request.origin else ())),
        origin=request.origin,
    )
    with claim_folder(settings.out, fresh, memory_was_given=settings.memory is not None) as (folder, earlier):
        if earlier is not None:
            kept = ("seconds", "before", "baseline", "plan_trials")
            fresh = fresh.model_copy(update={name: getattr(earlier, name) for name in kept})
        progress.introduce(fresh, space.context, settings, folder, space.missed)
        if space.recipes and not workload.script:
            runner.fetch_weights(workload)
        with runner.working_in(folder), runner.with_inputs(inputs):
            in_folder = _SearchInFolder(request, space, fresh, folder, runner, progress, started, batchings)
            run = in_folder.run(inputs.sample, note_on_split)
    result = Result(run, folder)
    if run.best is None:
        raise (NoWinner if run.gave_up else NothingFits)(str(result), result)
    return result


class _NoCandidateCanHelp(Exception):
    pass


class _SearchInFolder:
    """Connects the search to the workers, the terminal and result.json, which is rewritten after every trial."""

    def __init__(
        self,
        request: Request,
        space: Space,
        run: Run,
        folder: Path,
        runner: Runner,
        progress: Progress,
        started: float,
        batchings: list[str],
    ) -> None:
        from autofit.searching.history import (
            History,
        )  # Not sooner: optuna is slow to import, and `load` does not need it.

        self._request, self._space, self._run, self._folder = request, space, run, folder
        self._runner, self._progress, self._started = runner, progress, started
        self._exactness = Exactness(self._compare, request.own)
        self._plans = PlanSearch(runner, progress, run.plan_trials, self._save)
        if space.recipes:
            self._rule_out_what_is_not_exact(batchings)
        if not result_file(folder).exists():  # First, so that a study is never without the run it belongs to.
            save_run(self._run, folder)
        self._history = History(self._space, folder / STUDY_FILE)

    def _rule_out_what_is_not_exact(self, batchings: list[str]) -> None:
        asked, script = self._request, self._run.workload.script
        self._request, context = self._exactness.narrow(asked, self._space, batchings)
        self._request = leaving_room_for_plans(self._request, self._exactness, not script or script.is_built)
        if context != self._space.context or self._request.choices != asked.choices:
            self._space = Space(self._request, context)
        found = {"gradient_checks": tuple(self._exactness.probes), "notes": (*self._run.notes, *self._exactness.notes)}
        workload = self._run.workload.model_copy(update={"script": context.workload.script})
        self._run = self._run.model_copy(update={**found, "workload": workload})
        self._progress.show_ruled_out(self._exactness.notes)

    def run(self, sample: Sample | None, note_on_split: NoteOnSplit | None) -> Run:
        from autofit.searching.diagnosis import diagnose
        from autofit.searching.loop import Search

        if self._space.recipes:
            self._progress.begin(self._history.trials)
        try:
            self._measure_own_settings()
            self._screen_first()
            with self._progress.working("predicting where to start"):
                predictor = predictor_for(self._runner, self._request, self._space)
            parts = self._space, self._request.settings, self._history, self._measure, self._on_trial
            pool = self._runner if isinstance(self._runner, Pool) else None
            loop = Search(*parts, predictor=predictor, side_by_side=pool)
            best, complete, limit_note, baseline, too_large = loop.run(
                self._started, self._run.before, self._run.baseline, 1 - TIME_SHARE * bool(self._exactness.batchings)
            )
            diagnosis = None
            if best is None and self._is_about_memory():
                diagnosis = diagnose(self._request, self._space, self._history.trials, self._screen_elsewhere)
            offers = self._suggestions(loop, best) if best and complete and self._run.workload.script else ()
            self._progress.show_timings(self._history.trials)
            if best and sample and self._exactness.batchings:
                end = self._started + (self._request.settings.time or self._space.context.device.type.time_limit)
                best = self._plans.best(self._request, self._space, sample, best, self._exactness, end)
        except _NoCandidateCanHelp:
            return self._end_after_training(self._history.trials[-1])
        except KeyboardInterrupt:
            so_far = winner_text(self._save(), self._folder)
            resuming = "" if self._run.workload.script else " The same command goes on from here."
            self._progress.console.print(f"\nInterrupted.{resuming}\n{so_far}", soft_wrap=True)
            raise
        self._progress.console.print()
        if limit_note and self._run.workload.script:  # Tuning does not resume.
            limit_note = f"{limit_note.partition('. ')[0]}. A higher time= or trials= searches further."
        notes = (
            *self._run.notes,
            *notes_on(best.candidate if best else None, self._space.context),
            *data_notes(self._run.workload, best.candidate.micro_batch if best and not best.plan else None),
            *self._plans.notes,
            *filter(None, [best and note_on_split and note_on_split(best.candidate.micro_batch), limit_note]),
        )
        ending = {"best": best, "complete": complete, "diagnosis": diagnosis, "gave_up": not (best or diagnosis)}
        ending |= {"baseline": baseline, "too_large": too_large, "before": self._run.before and baseline}
        return self._save(**ending, notes=notes, offers=offers, launch=best and self._launch(best))

    def _launch(self, best: Trial) -> Launch | None:
        if (processes := self._run.workload.processes) == 1:
            return None
        config = accelerate_config(best.candidate, processes)
        (self._folder / ACCELERATE_FILE).write_text(yaml.safe_dump(config, sort_keys=False))
        return Launch(command=launch_command(processes), accelerate_config=config)

    def _measure_own_settings(self) -> None:
        """They take part in the search, unless the user has pinned a knob to something else."""
        if (own := self._request.own) is None or self._run.before is not None:
            return
        trial = self._measure(own, "screen", None)
        if self._space.holds(own):
            self._history.record(trial)
        self._run = self._run.model_copy(update={"before": trial})
        self._save()
        self._progress.show(trial, is_own=True)

    def _screen_first(self) -> None:
        first = self._request.first
        if first and self._space.holds(first) and all(trial.candidate != first for trial in self._history.trials):
            self._history.record(trial := self._measure(first, "screen", None))
            self._on_trial(trial)

    def _suggestions(self, loop: "Search", best: Trial) -> tuple[Suggestion, ...]:
        return tuple(find_suggestions(self._space, best, loop.measure_aside))

    def _end_after_training(self, failed: Trial) -> Run:
        self._progress.console.print()
        note = f"Training fits, and the {failed.phase} does not: {failed.reason}."
        return self._save(complete=True, notes=(*self._run.notes, note))

    def _is_about_memory(self) -> bool:
        """If the user's own settings ran out, or the smallest candidate that ran did."""
        failed, memory = failures(self._history.trials), self._space.formula.memory
        if screens_standing(self._history.trials):  # Some fitted, and their confirmations failed.
            return False
        if self._run.before and self._run.before.ran_out:
            return True
        return not failed or min(failed, key=lambda trial: memory(trial.candidate).total).ran_out

    def _measure(self, candidate: Candidate, kind: Kind, deadline: float | None) -> Trial:
        # The check comes first, while a worker is still warm.
        check = self._exactness.of_winner(self._space.context, candidate) if kind == "confirmation" else None
        if check and check.is_exact is False:
            return inexact_trial(candidate, check, self._exactness.probes)
        with self._progress.measuring(candidate, kind):
            trial = self._runner.measure(self._space.context, candidate, kind, deadline)
        return trial.model_copy(update={"gradient": check})

    def _compare(self, context: SearchContext, candidate: Candidate) -> Trial:
        with self._progress.measuring(candidate, "comparison"):
            return self._runner.measure(context, candidate, "comparison")

    def _screen_elsewhere(self, context: SearchContext, candidate: Candidate) -> Trial:
        with self._progress.working("looking for a change that would fit"):
            return self._runner.measure(context, candidate, "screen")

    def _on_trial(self, trial: Trial) -> None:
        self._save()
        self._progress.show(trial)
        # By then the activations are gone. What is left, tuning can change only through the optimizer.
        is_past_training = trial.ran_out and trial.phase in ("evaluation", "save", "reload")
        if is_past_training and self._run.workload.script and len(self._space.choices["optim"]) == 1:
            raise _NoCandidateCanHelp

    def _save(self, **fields: object) -> Run:
        seconds = self._run.seconds + time.monotonic() - self._started
        trials = {
            "trials": (*self._history.trials, *self._plans.trials),
            "plan_trials": tuple(self._plans.measurements),
        }
        run = with_time_and_cost(self._run.model_copy(update={**trials, "seconds": seconds, **fields}))
        try:
            save_run(run, self._folder)
        except OSError as error:
            raise BadInput(
                f"Cannot write to {self._folder} ({error.strerror}). Name another folder with out=."
            ) from None
        return run
