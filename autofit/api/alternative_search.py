"""Measuring a saved run's workload again, among the settings that a target can express."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from autofit.api.context import search_context, with_optimizers, with_the_host
from autofit.api.measuring import Measurer
from autofit.api.prior import predictor_for
from autofit.api.scanning import with_data_again
from autofit.errors import AutofitError, BadInput
from autofit.records.ranking import choose, failures, screens_standing
from autofit.records.real_steps import at_speed_of_steps
from autofit.records.run import Run
from autofit.records.target import Target
from autofit.records.trial import Kind, Outcome, Trial
from autofit.records.trust import may_run_model_code
from autofit.report.terminal.progress import Progress
from autofit.report.terminal.text import paragraph
from autofit.runner.messages import TrialInputs
from autofit.runner.opening import open_runners
from autofit.runner.pool import Runner
from autofit.searching.history import History
from autofit.searching.loop import Search
from autofit.searching.refining.backend import backend_matters
from autofit.searching.space import Space
from autofit.searching.timekeeper import Timekeeper
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import KNOBS, RECIPE_KNOBS, Candidate, Choices
from autofit.spec.knobs.request import Request
from autofit.spec.settings import Settings
from autofit.values import format_bytes


def search_for_target(
    run: Run,
    target: Target,
    *,
    earlier: Sequence[Trial],
    inputs: TrialInputs | None,
    scratch: Path,
    save: Callable[[Run], None],
) -> Run:
    """Return the trials as a run, whose `best` is None if nothing fits. `earlier` are those of an interrupted try."""
    assert run.best is not None
    request = _request(run, run.best, target)
    opening = f"Confirming the fastest {target.wanted}. It is measured once, and then kept."
    Progress().console.print(paragraph(opening), soft_wrap=True)
    with open_runners(request.settings) as runner:
        try:
            context, inputs = _context_here(runner, run, inputs, scratch)
        except AutofitError as error:
            raise target.error(
                f"A {target.wanted} is not confirmed yet, and cannot be measured here. {error}"
            ) from None
        has_whole_budget = context.budget_bytes == run.budget_bytes

        def keep(answer: Run) -> None:
            if has_whole_budget or answer.best:  # What fits in less memory holds. What ran out of it does not.
                save(answer)

        try:
            space = Space(request, context)
        except BadInput as error:
            raise target.error(f"No {target.wanted} works here. {error}") from None
        with runner.working_in(scratch), runner.with_inputs(inputs):
            search = _TargetSearch(run, target, request, space, runner=runner, save=keep)
            answer = search.run(earlier or run.trials)
    if answer.best is None and not has_whole_budget:
        raise target.error(
            f"Only {format_bytes(context.budget_bytes)} of the run's {format_bytes(run.budget_bytes)} is free here, "
            f"and no {target.wanted} fits in that. Ask again before you load a model."
        )
    return answer


def _request(run: Run, like: Trial, target: Target) -> Request:
    workload = run.workload
    choices = _choices(run, like, target)
    # Naming a value lifts the rules that only say it is not worth a trial, so the pinned knobs are named.
    pinned = {name: values[0] for name, values in choices.items() if name in RECIPE_KNOBS and len(values) == 1}
    # But naming a knob that applies to no candidate is an error.
    applying: set[str] = set()
    for autocast in choices["autocast"]:
        applying.update(like.candidate.changed(**pinned | {"autocast": autocast}).knobs())
    named: Choices = {name: (value,) for name, value in pinned.items() if name in applying}
    if like.gradient and like.gradient.accepted:  # The user chose a split that is not exact.
        named["micro_batch"] = choices["micro_batch"]
    settings = Settings(
        device=run.environment.type.setting,
        effective_batch=workload.effective_batch,
        processes=workload.processes,
        trust_remote_code=may_run_model_code(workload),
        prefer=run.prefer,
    )
    return Request(settings=settings, named=named, choices=choices)


def _choices(run: Run, like: Trial, target: Target) -> Choices:
    choices = run.choices | target.choices
    choices["checkpoint_layers"] = choices.get("checkpoint_layers") or (0,)
    if like.corrects_accumulation and not target.scales_accumulation:
        whole_batch = run.workload.process_batch
        if run.workload.processes > 1 or whole_batch not in choices["micro_batch"]:
            raise target.error(
                f"The stock Trainer scales this model's gradient wrongly when a batch is split, and {target.name} "
                "cannot correct that."
            )
        choices["micro_batch"] = (whole_batch,)
    # A saved run may be anyone's, so its values are read as typed ones are.
    return {name: KNOBS[name].read_all(name, list(values)) for name, values in choices.items() if name in KNOBS}


def _context_here(
    runner: Runner, run: Run, inputs: TrialInputs | None, scratch: Path
) -> tuple[SearchContext, TrialInputs]:
    """Probe this machine, and read the data again. The budget is the run's, or what is free now if that is less."""
    with Progress().working("starting a worker"):
        found = runner.probe(run.workload)
    if found.device.kind != run.environment.device:
        raise BadInput("This run was measured on a GPU. Ask for it once on such a machine, and its folder keeps it.")
    runner.fetch_weights(run.workload)
    if inputs is None:
        workload, inputs = with_data_again(found.workload)
        found = replace(found, workload=workload)
    found = with_the_host(runner, found, scratch)
    found = with_optimizers(runner, found, run.choices.get("optim", ()))
    budget = min(run.budget_bytes, found.device.available_bytes)
    return search_context(found, budget, run.allow_spill), inputs


class _TargetSearch:
    """Confirms the best saved screen that serves the target. If there is none, or it fails, a search follows."""

    def __init__(
        self, run: Run, target: Target, request: Request, space: Space, *, runner: Runner, save: Callable[[Run], None]
    ) -> None:
        self._run = run
        self._target = target
        self._runner = runner
        self._save = save
        self._progress = Progress()
        self._measurer = Measurer(runner, self._progress, earlier_probes=run.gradient_checks)
        self._companions: list[Trial] = []
        """The confirmations of the candidates that must fit as well: see `Target.companion`."""
        if space.recipes and not all(check.is_exact for check in run.gradient_checks):
            # Rule out again what the run's search ruled out.
            request, context = self._measurer.exactness.narrow(request, space)
            space = Space(request, context)
        self._request = request
        self._space = space
        self._history = History(space)

    def run(self, saved: Sequence[Trial]) -> Run:
        timekeeper = Timekeeper(time.monotonic())
        if not self._space.recipes:
            return self._keep(complete=True, notes=("The weights, gradients and optimizer state alone take more.",))
        for trial in filter(self._still_holds, saved):
            self._history.record(trial)
        self._progress.begin([])
        if leader := choose(screens_standing(self._history.trials), self._run.prefer):
            confirmation = self._measure(leader.candidate, "confirmation", None)
            self._history.record(confirmation)
            self._on_trial(confirmation)
            if confirmation.fits:
                # A confirmation's own speed is taken once, in a cold process.
                return self._keep(complete=True, best=self._on_real_steps(confirmation.at_speed_of(leader)))
        return self._search(timekeeper)

    def _search(self, timekeeper: Timekeeper) -> Run:
        search = Search(
            self._space,
            self._request.settings,
            self._history,
            self._measure,
            timekeeper,
            on_trial=self._on_trial,
            predictor=predictor_for(self._runner, self._request, self._space),
            with_baseline=False,
        )
        ending = search.run()
        if ending.best:
            return self._keep(complete=True, best=self._on_real_steps(ending.best))
        errors = [trial for trial in failures(self._history.trials) if not trial.ran_out]
        if errors:
            return self._keep(complete=False, notes=(f"A trial failed: {errors[-1].reason}.",))
        return self._keep(complete=ending.complete)

    def _on_real_steps(self, best: Trial) -> Trial:
        """Return it with its speed on changing shapes, where a screen would hide what cuDNN's attention costs."""
        context = self._space.context
        if not backend_matters(best.candidate, context):
            return best
        timed = self._measurer.measure(context, best.candidate, "backends")
        return at_speed_of_steps(best, timed.timings) if timed.fits else best.model_copy(update={"provisional": True})

    def _still_holds(self, trial: Trial) -> bool:
        """Return whether a saved trial carries over.

        An error does not, as it may be mended by now. Nor does a confirmation, as its companion has had none.
        """
        if not self._space.holds(trial.candidate):
            return False
        if not trial.fits:
            return trial.ran_out or bool(trial.inexact)
        is_within_budget = trial.worst_peak_bytes <= self._space.context.budget_bytes
        return is_within_budget and not trial.confirmed and self._serves(trial)

    def _serves(self, trial: Trial) -> bool:
        companion = self._target.companion(trial.candidate)
        return self._target.expresses(trial) and self._space.broken_rule(companion.recipe) is None

    def _measure(self, candidate: Candidate, kind: Kind, deadline: float | None) -> Trial:
        """Run a trial, which also fails if the target cannot express it or if its companion does not fit."""
        trial = self._measurer.measure(self._space.context, candidate, kind, deadline)
        if not trial.fits:
            return trial
        if not self._serves(trial):
            reason = f"{self._target.name} cannot express it"
            return Trial(knobs=trial.knobs, kind=kind, outcome=Outcome.UNSUPPORTED, reason=reason)
        companion = self._target.companion(candidate)
        if kind != "confirmation" or companion == candidate:
            return trial
        other = self._confirmed_companion(companion)
        if not other.fits:
            return other.model_copy(update={"knobs": trial.knobs, "inexact": {}})
        evaluations = filter(None, (trial.evaluation, other.evaluation))
        return trial.model_copy(update={"evaluation": min(evaluations, key=lambda each: each.batch, default=None)})

    def _confirmed_companion(self, companion: Candidate) -> Trial:
        budget = self._space.context.budget_bytes
        for trial in self._run.trials:
            if trial.confirmed and trial.candidate == companion and trial.worst_peak_bytes <= budget:
                return trial
        self._companions.append(self._measurer.measure(self._space.context, companion, "confirmation"))
        return self._companions[-1]

    def _on_trial(self, trial: Trial) -> None:
        self._keep(complete=False)
        self._progress.show(trial)

    def _keep(self, *, complete: bool, best: Trial | None = None, notes: tuple[str, ...] = ()) -> Run:
        answer = Run(
            budget_bytes=self._run.budget_bytes,
            workload=self._run.workload,
            environment=self._run.environment,
            layers=self._run.layers,
            trials=(*self._history.trials, *self._companions),
            best=best,
            complete=complete,
            notes=notes,
        )
        self._save(answer)
        return answer
