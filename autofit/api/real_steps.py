"""What follows a confirmed winner on rows of mixed length, and is measured on real, changing steps."""

from collections.abc import Callable
from dataclasses import replace

from autofit.data.sample import Sample
from autofit.records.gradient import GradientCheck
from autofit.records.ranking import without_accidents
from autofit.records.run import Unmeasured
from autofit.records.trial import Kind, Trial
from autofit.report.terminal.progress import Progress
from autofit.runner.pool import Runner
from autofit.searching.durations import Durations
from autofit.searching.exactness import Exactness
from autofit.searching.refining.backend import backend_matters, with_faster_backend
from autofit.searching.refining.dynamic_batching import BatchingSearch
from autofit.searching.refining.ways import is_required, refusal
from autofit.searching.space import Space
from autofit.searching.timekeeper import Timekeeper
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.knobs.request import Request


def leaving_room_for_dynamic_batching(request: Request, exactness: Exactness, can_be_carried: bool) -> Request:
    """Leave out what warms up slowly, since a fixed split does so for many shapes. Flat batching may compile later."""
    if is_required(request) and not exactness.ways:
        raise refusal(request, exactness.why_not_more_ways)
    if not (exactness.ways and can_be_carried):
        return request
    choices = dict(request.choices)
    for name in choices.keys() - request.named.keys():
        slow = [option.value for option in KNOBS[name].options if option.cost.warm_up]
        choices[name] = tuple(value for value in choices[name] if value not in slow) or choices[name]
    return replace(request, choices=choices)


class RealSteps:
    """Chooses the attention backend of the winner's fixed split, and then tries dynamic batching against that."""

    def __init__(
        self,
        runner: Runner,
        progress: Progress,
        timekeeper: Timekeeper,
        exactness: Exactness,
        earlier: tuple[Trial, ...],
        save: Callable[[], object],
    ) -> None:
        """`earlier` are the measurements of a search that is being resumed. Only its accidents are repeated."""
        self._runner = runner
        self._progress = progress
        self._timekeeper = timekeeper
        self._exactness = exactness
        self._save = save
        self.measurements = without_accidents(earlier)
        self.trials: list[Trial] = []
        """The confirmed settings that were found, other than the winner that it was given."""
        self.notes: list[str] = []
        self.unmeasured: list[Unmeasured] = []

    def best(self, request: Request, space: Space, sample: Sample, winner: Trial) -> Trial | None:
        """Return None if the user asked for dynamic batching, and there was no time to confirm it."""
        if backend_matters(winner.candidate, space.context):
            winner = self._with_faster_backend(space, winner)
        best = self._with_dynamic_batching(request, space, sample, winner) if self._exactness.ways else winner
        if self.trials:
            self._progress.say("The best of those, with other settings, timed on steps of your data:")
        for trial in self.trials:
            self._progress.show(trial)
        return best

    def _with_faster_backend(self, space: Space, winner: Trial) -> Trial:
        try:
            best = with_faster_backend(space, winner, lambda each, kind: self._measure(space.context, each, kind))
        except TimeoutError:
            seconds = Durations(space).real_steps(winner.candidate)
            self.unmeasured.append(Unmeasured(what="the winner's speed on your data", seconds=seconds))
            return winner
        if best.candidate != winner.candidate:
            self.trials.append(best)
        return best

    def _with_dynamic_batching(self, request: Request, space: Space, sample: Sample, winner: Trial) -> Trial | None:
        def measure(candidate: Candidate, kind: Kind, batching: DynamicBatching) -> Trial:
            return self._measure(replace(space.context, dynamic_batching=batching), candidate, kind)

        def check(candidate: Candidate, batching: DynamicBatching) -> GradientCheck:
            return self._exactness.of_winner(replace(space.context, dynamic_batching=batching), candidate)

        floor = self._earlier_floor_tokens()
        search = BatchingSearch(request, space, sample, winner, measure, check, floor)
        try:
            if space.context.workload.owner.can_carry(KNOBS["batching"]):
                search.try_each(self._exactness.ways)
            else:
                self._note_what_arguments_miss(search)
        except TimeoutError:
            seconds = Durations(space).dynamic_batching(winner.candidate)
            self.unmeasured.append(Unmeasured(what="dynamic batching", seconds=seconds))
            if is_required(request) and not search.trials:
                return None
        self.trials += search.trials
        self.notes += search.notes
        return search.best()

    def _earlier_floor_tokens(self) -> float | None:
        """Return the fixed cost of a pass that a resumed search began with, so that it tries the same budgets."""
        for trial in self.measurements:
            if trial.plan and trial.kind != "retiming":
                return trial.plan.floor_tokens
        return None

    def _note_what_arguments_miss(self, search: BatchingSearch) -> None:
        if gain := search.gain_of(self._exactness.ways[0]):
            self.notes.append(
                f"Dynamic batching was {gain:.2f} times as fast as these fixed micro-batches (measured), but "
                "TrainingArguments cannot express it. To have it, build your trainer, and call "
                "autofit.tune_trainer(trainer)."
            )

    def _measure(self, context: SearchContext, candidate: Candidate, kind: Kind) -> Trial:
        """Return an earlier measurement of the same thing, or take one. Raise TimeoutError at the time limit."""
        batching = context.dynamic_batching
        for trial in self.measurements:
            is_same = (trial.candidate, trial.kind, _runs_as(trial.plan)) == (candidate, kind, _runs_as(batching))
            if is_same and not trial.worker_lost:
                return trial
        if not self._timekeeper.has_time_for(0):
            raise TimeoutError
        with self._progress.measuring(candidate, kind):
            trial = self._runner.measure(context, candidate, kind, self._timekeeper.deadline())
        self.measurements.append(trial.model_copy(update={"plan": trial.plan or batching}))
        self._timekeeper.note_progress()
        self._save()
        return self.measurements[-1]


def _runs_as(batching: DynamicBatching | None) -> object:
    """Return the parts of dynamic batching that tell one measurement from another."""
    return (batching.budgets, batching.spare_sizes, batching.cudnn_attention) if batching else None
