"""Has a worker compare one step's gradient with the plain step's, and remembers what it found."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from autofit.records.gradient import GradientCheck
from autofit.records.trial import Outcome, Trial
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import KNOBS, Candidate, Value

Compare = Callable[[SearchContext, Candidate], Trial]
"""Runs a trial of the kind `comparison`."""


class Comparisons:
    """Runs each comparison once, even across a resume."""

    def __init__(self, compare: Compare, earlier: Sequence[GradientCheck], on_check: Callable[[], object]) -> None:
        self._compare = compare
        self._on_check = on_check
        self._cannot_run_in_fp32: set[tuple[object, ...]] = set()
        """The ways to load the model on which the plain step has failed in fp32."""
        self.made = [check for check in earlier if check.fingerprint]

    def check(
        self, context: SearchContext, candidate: Candidate, changes: dict[str, Value], *, keeps_split: bool
    ) -> GradientCheck:
        """Return the verdict on a candidate. `changes` names what sets it apart from the plain step."""
        context = replace(context, keeps_split=keeps_split)
        # Some of the knobs that play no part in the gradient would cost a worker of their own.
        idle = {name: knob.stock for name, knob in KNOBS.items() if not knob.shapes_gradient}
        candidate = candidate.with_knobs(**idle)
        fingerprint = _fingerprint(context, candidate)
        for check in self.made:
            if check.fingerprint == fingerprint:
                return check.model_copy(update={"changes": changes})

        trials = self._attempts(context, candidate)
        facts = {
            "changes": changes,
            "seconds": sum(trial.seconds for trial in trials),
            "fingerprint": None if trials[-1].worker_lost else fingerprint,  # A lost worker is no verdict to reuse.
        }
        check = _verdict(trials[-1]).model_copy(update=facts)
        self.made.append(check)
        self._on_check()
        return check

    def _attempts(self, context: SearchContext, candidate: Candidate) -> list[Trial]:
        """Compare in fp32, and then in the candidate's own precision if that failed.

        A user's code may insist on half precision, and a step in fp32 takes more memory.
        """
        in_own_precision = replace(context, own_precision=True)
        if candidate.loading in self._cannot_run_in_fp32:
            return [self._compare(in_own_precision, candidate)]
        first = self._compare(context, candidate)
        is_the_same_step = candidate.computes_in_fp32 and not context.workload.runs_users_code
        precision_is_no_help = is_the_same_step or first.phase == "load" or first.outcome is Outcome.UNSUPPORTED
        if first.gradient or precision_is_no_help:
            return [first]
        if first.phase == "plain step" and not first.worker_lost:
            self._cannot_run_in_fp32.add(candidate.loading)
        return [first, self._compare(in_own_precision, candidate)]


def _verdict(trial: Trial) -> GradientCheck:
    """Return what the trial found. A step that fails where the plain one ran is not exact."""
    if trial.gradient:
        return trial.gradient
    is_broken = trial.phase == "comparison" and trial.outcome in (Outcome.CRASHED, Outcome.UNSUPPORTED)
    if is_broken and not trial.worker_lost:
        return GradientCheck(is_exact=False, problem=trial.reason)
    return GradientCheck(problem=trial.reason)


def _fingerprint(context: SearchContext, candidate: Candidate) -> str:
    """Hash what can differ between two checks in one folder, which holds one workload on one kind of machine."""
    dynamic = context.dynamic_batching
    facts = {
        "knobs": candidate.knobs(),
        "keeps_split": context.keeps_split,
        "processes": context.workload.processes,
        "splitting": context.workload.owner.splitting,
        "depths": (dynamic.budgets[0][0], dynamic.safest_depth) if dynamic else None,
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
