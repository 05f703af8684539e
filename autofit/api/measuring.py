"""Runs a search's trials in its workers, with a line on the terminal and the gradient check that a winner needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from autofit.records.gradient import GradientCheck
from autofit.records.trial import Kind, Trial
from autofit.report.terminal.progress import Progress
from autofit.runner.pool import Runner
from autofit.searching.exactness import Exactness, inexact_trial
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate


class Measurer:
    def __init__(
        self,
        runner: Runner,
        progress: Progress,
        *,
        own: Candidate | None = None,
        earlier_checks: Sequence[GradientCheck] = (),
        on_check: Callable[[], object] = lambda: None,
        check_deadline: Callable[[], float | None] = lambda: None,
        earlier_probes: Sequence[GradientCheck] = (),
    ) -> None:
        """`own`, `earlier_checks` and `on_check` are passed to `Exactness`.

        `earlier_probes` are another search's checks. A failed check does not blame a change that they cleared.
        """
        self._runner = runner
        self._progress = progress
        self._check_deadline = check_deadline
        self._earlier_probes = earlier_probes
        self.exactness = Exactness(self._compare, own, earlier=earlier_checks, on_check=on_check)

    def measure(self, context: SearchContext, candidate: Candidate, kind: Kind, deadline: float | None = None) -> Trial:
        """Run one trial, and raise TimeoutError at the deadline. A confirmation must pass the gradient check."""
        check = fallbacks = None
        if kind == "confirmation":  # The check comes first, while a worker is still warm.
            check = self.exactness.of_winner(context, candidate)
            if check.is_refused:
                return inexact_trial(candidate, check, probes=[*self._earlier_probes, *self.exactness.probes])
            fallbacks = self.exactness.fallbacks_of(context, candidate)
        with self._progress.measuring(candidate, kind):
            trial = self._runner.measure(context, candidate, kind, deadline)
            while trial.ran_out and trial.phase == "evaluation" and (smaller := _with_smaller_evaluation(context)):
                context = smaller
                trial = self._runner.measure(context, candidate, kind, deadline)
        return trial.model_copy(update={"gradient": check, "fallbacks": fallbacks})

    def _compare(self, context: SearchContext, candidate: Candidate) -> Trial:
        with self._progress.measuring(candidate, "comparison"):
            return self._runner.measure(context, candidate, "comparison", self._check_deadline())


def _with_smaller_evaluation(context: SearchContext) -> SearchContext | None:
    """One worker halves the user's evaluation batch by itself. A group cannot go on after an OOM, and starts anew."""
    batch = context.evaluation_batch or context.workload.owner.evaluation_batch or 1
    if context.workload.processes == 1 or batch == 1 or context.workload.trainer_kind.keeps_batches_whole:
        return None
    return replace(context, evaluation_batch=batch // 2)
