"""The longest context that fits. It is handed a way to try one length, by measuring or by predicting."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from autofit.errors import BadInput
from autofit.predict.formula import Formula
from autofit.records.ranking import is_sure_fit
from autofit.records.trial import Trial
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import Request
from autofit.spec.lengths import NO_STATED_LIMIT
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload

LEAST_STEP = 8
CONFIG_STEP = 64
"""Frameworks pad rows to a multiple of this, or of a divisor of it."""
STEPS_IN_A_DOUBLING = 32
_USUAL_SEQ = 2048


class Longest(NamedTuple):
    seq: int
    """The shortest that was tried, if none fits."""
    fit: Trial | None
    too_long: int | None
    """The next length, unless this is the last."""


def lengths_from(shortest: int, limit: int | None) -> list[int]:
    """Multiples of `shortest`, about 3% apart at most where that allows, and then the limit itself."""
    lengths, limit = [shortest], limit or NO_STATED_LIMIT
    while lengths[-1] < limit:
        step = max(2 ** (lengths[-1].bit_length() - 1) // STEPS_IN_A_DOUBLING, shortest)
        lengths.append(min(lengths[-1] + step, limit))
    return lengths


def check_lengths(workload: Workload, settings: Settings) -> None:
    if workload.task_type.has_target and settings.target_seq is None:
        raise BadInput("seq=max finds the longest input, so the target needs a length. Add target_seq=256.")


def at_length(context: SearchContext, seq: int) -> SearchContext:
    """On full rows."""
    return replace(context, workload=context.workload.model_copy(update={"seq": seq, "data": None, "eval_data": None}))


def leanest_of(space: Space, allows: Callable[[Candidate], bool] = lambda _: True) -> Candidate:
    """By the estimate, with the savings that a search keeps for a last resort."""

    def least(recipes: Sequence[Candidate]) -> Candidate:
        candidates = filter(allows, map(space.leanest, recipes))
        return min(candidates, key=lambda each: (space.formula.memory(each).total, space.formula.seconds(each).total))

    plain = least(space.workable).recipe
    return least([plain, *space.leaner_forms(plain)])


def narrowed(
    request: Request, context: SearchContext, allows: Callable[[Candidate], bool] = lambda _: True
) -> tuple[Request, Candidate]:
    """To the leanest method and optimizer, which do not change with the length. A whole space takes seconds to list."""
    usual = min(_USUAL_SEQ, context.model.max_seq or _USUAL_SEQ)
    lean = leanest_of(Space(request, at_length(context, usual)), allows)
    kept = {knob: (getattr(lean, knob),) for knob in ("method", "optim")}
    return replace(request, choices=request.choices | kept), lean


def longest_fit(
    lengths: Sequence[int],
    context: SearchContext,
    lean: Candidate,
    attempt: Callable[[int], Trial],
) -> Longest:
    """Goes where the estimate for `lean` points, corrected by the last peak, and bisects where that was wrong."""

    def estimate(seq: int) -> float:
        return Formula(at_length(context, seq)).memory(lean).total

    low, high, stride, fit = -1, len(lengths), 1, None
    scale, budget = 1.0, context.budget_bytes
    while high - low > 1:
        floor = estimate(lengths[0])
        place = bisect.bisect(lengths, floor + (budget - floor) / scale, key=estimate) - 1
        if not low < place < high:
            middle = (low + high) // 2
            place, stride = min(low + stride, middle) if place <= low else max(high - stride, middle), 2 * stride
        trial = attempt(lengths[place])
        low, high, fit = (place, high, trial) if is_sure_fit(trial) else (low, place, fit)
        lean = trial.candidate
        floor = estimate(lengths[0])
        if trial.needed_bytes and (grown := estimate(lengths[place]) - floor) > 0.1 * floor:
            scale = max((trial.needed_bytes - floor) / grown, 0.1)
    return Longest(lengths[max(low, 0)], fit, lengths[high] if high < len(lengths) else None)
