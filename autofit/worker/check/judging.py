"""Whether two gradients are the same. Tensor by tensor, because a wrong router or adapter is lost in the whole."""

from typing import NamedTuple

import torch

from autofit.records.gradient import GradientCheck, share_text
from autofit.worker.check.gradient import Gradient

_LEAST_TOLERANCE = 1e-4
"""For fp32, where a long sum in another order rounds more than any single output does."""
_TIMES_ROUNDING = 4
MOST_TOLERANCE = 0.03
"""No larger difference is called exact, whatever the rounding: it could be a mistake of 5%."""
_FEW_ELEMENTS = 32


class Rounding(NamedTuple):
    moves: torch.Tensor
    """How far each tensor's gradient moves when everything is rounded differently."""
    epsilon: float
    """The last bit of the coarsest dtype that the step computes in."""


def distances(one: Gradient, other: Gradient) -> torch.Tensor:
    return (one.projections - other.projections).norm(dim=1)


def is_as_close_as_fp32_allows(changed: Gradient, plain: Gradient) -> bool:
    """If so, they are the same however large the rounding is, and it need not be measured."""
    return bool((distances(changed, plain) <= _LEAST_TOLERANCE * _scales(plain, least_share=1e-3)).all())


def judge(changed: Gradient, plain: Gradient, rounding: Rounding | None) -> GradientCheck:
    """`rounding` is None for two that are as close as fp32 allows."""
    apart, norm = distances(changed, plain), plain.projections.norm()
    difference = float(apart.norm() / norm)
    if rounding is None:
        return GradientCheck(is_exact=True, difference=difference)

    rounding_share = float(rounding.moves.norm() / norm)
    scales, least = _scales(plain, least_share=1e-3), max(rounding.epsilon, _LEAST_TOLERANCE)
    excess = apart / (_TIMES_ROUNDING * rounding.moves.maximum(rounding_share * scales) + least * scales)
    # A model that changes from one step to the next would pass that off as rounding.
    if excess.max() > 1 or difference > 100 * least:
        worst = int(excess.argmax())
        return GradientCheck(
            is_exact=False,
            difference=difference,
            rounding=rounding_share,
            worst_tensor=plain.names[worst],
            worst_difference=float(apart[worst] / scales[worst]),
        )
    if difference > MOST_TOLERANCE or (apart > MOST_TOLERANCE * _scales(plain, least_share=0.1)).any():
        problem = f"it does not run in fp32, and rounding of about {share_text(rounding_share)} could hide a mistake"
        return GradientCheck(difference=difference, rounding=rounding_share, problem=problem)
    return GradientCheck(is_exact=True, difference=difference, rounding=rounding_share)


def _scales(plain: Gradient, least_share: float) -> torch.Tensor:
    """What each tensor's difference is a share of: its own norm, or at least `least_share` of a typical one.

    Some gradients are zero but for rounding, as a key's bias is. A few elements can also cancel by chance.
    """
    norms = plain.projections.norm(dim=1)
    typical = norms.square().mean().sqrt()
    return norms.maximum(typical * torch.where(plain.elements < _FEW_ELEMENTS, 1, least_share))
