"""Connects the planning of steps to a search: what is allowed before it, and the trials after its winner."""

import time
from collections.abc import Callable
from dataclasses import replace

from autofit.data.sample import Sample
from autofit.knobs import KNOBS, Candidate
from autofit.knobs.request import Request
from autofit.records.gradient import GradientCheck
from autofit.records.trial import Kind, Trial
from autofit.report.progress import Progress
from autofit.runner.pool import Runner
from autofit.searching.exactness import Exactness
from autofit.searching.planning import Planning, is_required, refusal
from autofit.searching.space import Space
from autofit.workload.step_plan import StepPlan


def leaving_room_for_plans(request: Request, exactness: Exactness, can_carry_one: bool) -> Request:
    """What warms up slowly would do so for each of a plan's shapes, and gains far less than the plan."""
    if is_required(request) and not exactness.batchings:
        raise refusal(request, exactness.notes[-1])
    choices = dict(request.choices)
    for name in choices.keys() - request.named.keys() if exactness.batchings and can_carry_one else ():
        slow = [option.value for option in KNOBS[name].options if option.cost.warm_up]
        choices[name] = tuple(value for value in choices[name] if value not in slow) or choices[name]
    return replace(request, choices=choices)


class PlanSearch:
    def __init__(self, runner: Runner, progress: Progress, earlier: tuple[Trial, ...], save: Callable[[], object]):
        self._runner, self._progress, self._save = runner, progress, save
        self.measurements = list(earlier)
        self.trials: list[Trial] = []
        self.notes: list[str] = []

    def best(
        self, request: Request, space: Space, sample: Sample, winner: Trial, exactness: Exactness, end: float
    ) -> Trial:
        """`end` is when the time limit runs out."""

        def measure(candidate: Candidate, kind: Kind, plan: StepPlan) -> Trial:
            for trial in self.measurements:
                is_same = (trial.candidate, trial.kind) == (candidate, kind) and not trial.worker_lost
                if is_same and trial.plan and trial.plan.budgets == plan.budgets:
                    return trial
            with self._progress.measuring(candidate, kind):
                trial = self._runner.measure(replace(space.context, step_plan=plan), candidate, kind)
            self.measurements.append(trial.model_copy(update={"plan": trial.plan or plan}))
            self._save()
            return self.measurements[-1]

        def check(candidate: Candidate, plan: StepPlan) -> GradientCheck:
            return exactness.of_winner(replace(space.context, step_plan=plan), candidate)

        floor = next((t.plan.floor_tokens for t in self.measurements if t.plan and t.kind != "retiming"), None)
        planning, script = (
            Planning(request, space, sample, winner, measure, check, floor),
            space.context.workload.script,
        )
        if script and not script.is_built:
            if time.monotonic() < end and (gain := planning.gain_of(exactness.batchings[0])):
                self.notes.append(
                    f"Planned steps were {gain:.2f} times as fast as this fixed split (measured), and arguments cannot "
                    "carry them. To have them, build your trainer, and call autofit.tune_trainer(trainer)."
                )
            return winner
        best = planning.best(exactness.batchings, lambda: time.monotonic() < end)
        self.trials, self.notes = planning.trials, planning.notes
        for trial in self.trials:
            self._progress.show(trial)
        return best
