"""When nothing fits: how far off it is, what holds the memory, and the nearest change that would fit.

`with_remedies` serves a search and a plan alike. Each hands it a judge: a search's screens a change, and a plan's
traces it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from autofit.predict.formula import Formula
from autofit.predict.formula.recipe_costs import Memory
from autofit.records.ranking import failures
from autofit.records.run import Diagnosis, Evidence, Remedy
from autofit.records.trial import Breakdown, Trial
from autofit.searching.remedies import Change, more_memory, most_saving, other_knobs, shorter_rows
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import Request
from autofit.values import MIB, format_bytes

Screen = Callable[[SearchContext, Candidate], Trial]

MAX_SCREENS = 5
MAX_SCREEN_SECONDS = 10.0
"""A change whose micro-batch is estimated to take longer is offered on its estimate, with no screen."""


class Judge(Protocol):
    """Finds out whether a change would fit."""

    def can_judge(self, candidate: Candidate) -> bool: ...

    def first_that_fits(self, changes: Iterable[Change]) -> Remedy | None: ...

    def shorter_rows_that_fit(self, closest: Candidate) -> Remedy | None: ...

    def as_remedy(self, change: Change) -> Remedy:
        """Return the change with its memory, whether or not that fits."""


def with_remedies(shortfall: Diagnosis, request: Request, context: SearchContext, judge: Judge) -> Diagnosis:
    """Add the nearest other knobs that fit, and the rows that do. Where no knob is enough, name the best one."""
    closest = Candidate.from_knobs(shortfall.knobs)
    changes = [change for change in other_knobs(request, context) if judge.can_judge(change.candidate)]
    by_knobs = judge.first_that_fits(changes)
    by_rows = judge.shorter_rows_that_fit(closest)

    helps_most = None
    if by_knobs is None and (saver := most_saving(changes, Formula(context).memory(closest).total)):
        helps_most = judge.as_remedy(saver)
    remedies = tuple(remedy for remedy in (by_knobs, by_rows, *shortfall.remedies) if remedy)
    return shortfall.model_copy(update={"remedies": remedies, "helps_most": helps_most})


def diagnose(request: Request, space: Space, trials: Sequence[Trial], screen: Screen) -> Diagnosis:
    """Explain a search in which nothing fitted."""
    shortfall = _shortfall(request, space, trials)
    return with_remedies(shortfall, request, space.context, _ScreeningJudge(space.context, screen))


def _shortfall(request: Request, space: Space, trials: Sequence[Trial]) -> Diagnosis:
    """No trial goes past the user's budget, so the shortfall is measured only if one ran to its end over it."""
    context = space.context
    formula = space.formula
    ran_out = [trial for trial in failures(trials) if trial.ran_out]
    closest = min(ran_out, key=lambda trial: formula.memory(trial.candidate).total, default=None)
    if closest and closest.peak_bytes:  # Where peaks were measured, they know better than the formula.
        closest = min((trial for trial in ran_out if trial.peak_bytes), key=lambda trial: trial.peak_bytes or 0)
    candidate = closest.candidate if closest else _smallest(space)

    evidence: Evidence
    if closest and closest.peak_bytes and closest.breakdown:
        evidence = "measured"
        breakdown = closest.breakdown
        needed_bytes = closest.peak_bytes
    else:
        evidence = "estimated"
        breakdown = _as_breakdown(formula.memory(candidate), context)
        needed_bytes = sum(breakdown.parts().values())
        if needed_bytes <= context.budget_bytes:  # It did run out, whatever the estimate says.
            needed_bytes = int(1.02 * context.budget_bytes)
    return Diagnosis(
        knobs=candidate.knobs(),
        phase=closest.phase if closest and closest.phase else _phase_by_arithmetic(breakdown, context),
        evidence=evidence,
        needed_bytes=needed_bytes,
        shortfall_bytes=needed_bytes - context.budget_bytes,
        least_bytes=_least_bytes(space),
        breakdown=breakdown,
        remedies=(more_memory(request, needed_bytes),),
        other_processes=_other_processes(request, context),
    )


class _ScreeningJudge:
    """Screens a few changes that are quick to run, and takes the formula's word for the others."""

    def __init__(self, context: SearchContext, screen: Screen) -> None:
        self._context = context
        self._screen = screen
        self._screens_left = MAX_SCREENS

    def can_judge(self, candidate: Candidate) -> bool:
        return True

    def first_that_fits(self, changes: Iterable[Change]) -> Remedy | None:
        budget = self._context.budget_bytes
        for change in changes:
            if not self._may_screen(change):
                if change.estimated_bytes <= 0.9 * budget:
                    return self.as_remedy(change)
            elif change.estimated_bytes <= 1.05 * budget:
                self._screens_left -= 1
                trial = self._screen(change.context, change.candidate)
                if trial.fits and trial.peak_bytes is not None:
                    return Remedy(settings=change.settings, evidence="measured", peak_bytes=trial.peak_bytes)
        return None

    def shorter_rows_that_fit(self, closest: Candidate) -> Remedy | None:
        return self.first_that_fits(shorter_rows(self._context, closest))

    def as_remedy(self, change: Change) -> Remedy:
        peak_bytes = change.estimated_bytes
        return Remedy(settings=change.settings, evidence="estimated", peak_bytes=peak_bytes, is_uncertain=True)

    def _may_screen(self, change: Change) -> bool:
        """A search that was turned down without a trial should stay that quick, and take no memory."""
        context = change.context
        if not self._screens_left or (context.device.type.is_fallback and context.model.parameters > 10**9):
            return False
        pass_seconds = Formula(context).seconds(change.candidate).total / change.candidate.accumulation
        return pass_seconds < MAX_SCREEN_SECONDS


def _least_bytes(space: Space) -> int:
    """Return what the smallest candidate holds in every optimizer step, whatever its activations take."""
    floor = min(map(space.formula.floor_bytes, space.workable))
    return int(space.context.workload.owner.certain_bytes(floor))


def _smallest(space: Space) -> Candidate:
    formula = space.formula
    lean = map(space.leanest, space.workable)
    return min(lean, key=lambda candidate: (formula.memory(candidate).total, formula.seconds(candidate).total))


def _other_processes(request: Request, context: SearchContext) -> str | None:
    device = context.device
    if device.others_bytes <= 256 * MIB or request.settings.memory is not None:
        return None
    holders = f": {device.other_processes}" if device.other_processes else ""
    return f"Other processes hold {format_bytes(device.others_bytes)} of this card{holders}."


def _as_breakdown(memory: Memory, context: SearchContext) -> Breakdown:
    context_bytes = context.device.context_bytes
    return Breakdown(
        weights_bytes=int(memory.weights),
        gradients_bytes=int(memory.gradients),
        optimizer_bytes=int(memory.optimizer),
        activations_bytes=int(memory.activations + memory.working + memory.overhead - context_bytes),
        logits_bytes=int(memory.logits),
        **{context.device.type.context_part: context_bytes},
    )


def _phase_by_arithmetic(breakdown: Breakdown, context: SearchContext) -> str:
    loaded = context.device.context_bytes + breakdown.weights_bytes
    if loaded > context.budget_bytes:
        return "load"
    if loaded + breakdown.gradients_bytes > context.budget_bytes:
        return "backward"
    return "optimizer"
