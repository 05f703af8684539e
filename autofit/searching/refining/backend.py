"""Whether sdpa uses cuDNN's kernel, where the rows differ in length.

That kernel is the fastest on a shape that it has seen, and takes up to a second to prepare each new one. A screen
repeats one batch, so it would show the gain and hide the cost. Candidates are therefore compared without cuDNN, and the
winner is then timed with it and without it, on real steps.
"""

from collections.abc import Callable
from dataclasses import replace

from autofit.records.real_steps import at_speed_of_steps, is_clear_gain
from autofit.records.trial import Kind, Trial
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.knobs.batching import rows_differ
from autofit.spec.knobs.request import Request

_KNOB = "cudnn_attention"


def with_backends_to_compare(request: Request, context: SearchContext) -> Request:
    """Add the knob to a search in which it matters, unless the answer is bare arguments, which cannot carry it."""
    can_be_carried = context.workload.owner.can_carry(KNOBS[_KNOB])
    if _KNOB in request.choices or not _shapes_change(context) or not can_be_carried:
        return request
    return replace(request, choices=request.choices | {_KNOB: (True, False)})


def backend_matters(candidate: Candidate, context: SearchContext) -> bool:
    return _shapes_change(context) and KNOBS[_KNOB].applies(candidate)


def may_use_cudnn(candidate: Candidate, context: SearchContext) -> bool:
    return backend_matters(candidate, context) and candidate.cudnn_attention is not False


def _shapes_change(context: SearchContext) -> bool:
    return context.device.has_cudnn_attention and rows_differ(context.workload)


def with_faster_backend(space: Space, winner: Trial, measure: Callable[[Candidate, Kind], Trial]) -> Trial:
    """Return the winner with its speed on real steps, or with the other backend if that is faster and is confirmed."""
    timed = measure(winner.candidate, "backends")
    if not timed.fits:
        return winner
    uses_cudnn = winner.candidate.cudnn_attention is not False
    other = winner.candidate.with_knobs(cudnn_attention=not uses_cudnn)
    gains = [theirs / ours for ours, theirs in zip(timed.timings, timed.other_backend_timings, strict=True)]
    if other.cudnn_attention in space.choices.get(_KNOB, ()) and is_clear_gain(gains):
        confirmed = measure(other, "confirmation")
        if confirmed.fits:
            # The gradient check computes in fp32, where no kernel is cuDNN's, so its verdict holds for both.
            checked = confirmed.model_copy(update={"gradient": winner.gradient})
            return at_speed_of_steps(checked, timed.other_backend_timings)
    return at_speed_of_steps(winner, timed.timings)
