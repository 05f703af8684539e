"""The measurements that take no part in a search's ranking, such as the baseline's."""

from collections.abc import Iterable

from autofit.records.ranking import fold_retimings
from autofit.records.trial import Trial
from autofit.searching.history import History
from autofit.spec.knobs import Candidate


class Aside:
    def __init__(self, history: History) -> None:
        self._history = history
        self.measurements: list[Trial] = []

    @property
    def trials(self) -> list[Trial]:
        """The screens with their retimings merged in, at speeds that compare with the search's."""
        return fold_retimings(self.measurements, beside=self._history.measurements)

    def begin_with(self, earlier: Iterable[Trial]) -> None:
        """Start from what was measured before the search, less what the search has among its own trials."""
        self.measurements = [trial for trial in earlier if not self._history.has(trial.candidate)]

    def known(self, candidate: Candidate) -> Trial | None:
        """Return the candidate's latest screen or failure, from the search or from beside it."""
        for trial in reversed([*self.trials, *self._history.trials]):
            if trial.candidate == candidate and trial.kind != "confirmation":
                return trial
        return None

    def withdraw(self, candidate: Candidate) -> list[Trial]:
        """Remove and return a candidate's measurements."""
        withdrawn = [trial for trial in self.measurements if trial.candidate == candidate]
        self.measurements = [trial for trial in self.measurements if trial.candidate != candidate]
        return withdrawn
