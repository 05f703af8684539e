"""The trials of one search so far."""

from typing import TYPE_CHECKING

from autofit.records.ranking import fold_retimings, without_accidents
from autofit.records.trial import Trial
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate

if TYPE_CHECKING:
    from autofit.records.study import Study


class History:
    def __init__(self, space: Space, study: "Study | None" = None) -> None:
        """Begin with the trials in the `study`, and add each new one to it. With no study, nothing is saved."""
        self._space = space
        self._study = study
        saved = study.measurements(space.context.workload) if study else []
        self.measurements = without_accidents(saved)
        """Every measurement in order, retimings too."""
        self.trials = fold_retimings(self.measurements)
        """The same, with each retiming merged into its screen."""

    def has(self, candidate: Candidate) -> bool:
        return any(trial.candidate == candidate for trial in self.trials)

    def record(self, trial: Trial) -> None:
        if self._study:
            self._study.add(trial, self._space.choices, self._space.context.budget_bytes)
        self.measurements.append(trial)
        self.trials = fold_retimings(self.measurements)
