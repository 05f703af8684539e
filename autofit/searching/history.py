"""The trials of one search so far."""

from typing import TYPE_CHECKING

from autofit.records.ranking import failures, fold_retimings
from autofit.records.trial import Trial
from autofit.searching.space import Space

if TYPE_CHECKING:
    from autofit.records.study import Study


class History:
    def __init__(self, space: Space, study: "Study | None" = None) -> None:
        """Begin with the trials in the `study`, and add each new one to it. With no study, nothing is saved."""
        self._space = space
        self._study = study
        saved = study.measurements(space.context.workload) if study else []
        accidents = [trial for trial in failures(saved) if _is_worth_repeating(trial)]
        self.measurements = [trial for trial in saved if trial not in accidents]
        """Every measurement in order, retimings too."""
        self.trials = fold_retimings(self.measurements)
        """The same, with each retiming merged into its screen."""

    def record(self, trial: Trial) -> None:
        if self._study:
            self._study.add(trial, self._space.choices, self._space.context.budget_bytes)
        self.measurements.append(trial)
        self.trials = fold_retimings(self.measurements)


def _is_worth_repeating(failed: Trial) -> bool:
    """A full disk, a lost worker or a crowded card may be over by the time that a search is resumed."""
    return failed.worker_lost or (failed.kind == "confirmation" and failed.outcome == "crashed")
