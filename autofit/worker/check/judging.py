"""Whether two gradients are the same. Tensor by tensor, because a wrong router or adapter is lost in the whole."""

from typing import NamedTuple

import torch

from autofit.records.gradient import GradientCheck, share_text
from autofit.worker.check.gradient import Gradient

_LEAST_TOLERANCE = 1e-4
"""The tolerance in fp32, where a long sum in another order rounds more than any single output does."""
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
    """Whether the gradients are the same however large the rounding is, so that it need not be measured."""
    allowed = _LEAST_TOLERANCE * _scales(plain, least_share=1e-3)
    return bool((distances(changed, plain) <= allowed).all())


def judge(changed: Gradient, plain: Gradient, rounding: Rounding | None) -> GradientCheck:
    """Say whether rounding explains the gradients' difference. `rounding` is None if fp32's alone does."""
    apart = distances(changed, plain)
    norm = plain.projections.norm()
    difference = float(apart.norm() / norm)
    if rounding is None:
        return GradientCheck(is_exact=True, difference=difference)

    rounding_share = float(rounding.moves.norm() / norm)
    scales = _scales(plain, least_share=1e-3)
    last_bit = max(rounding.epsilon, _LEAST_TOLERANCE)
    rounding_moves = rounding.moves.maximum(rounding_share * scales)  # One tensor may move little by chance.
    allowed = _TIMES_ROUNDING * rounding_moves + last_bit * scales
    excess = apart / allowed
    # A model that changes from one step to the next would pass that off as rounding.
    is_beyond_any_rounding = difference > 100 * last_bit
    if excess.max() > 1 or is_beyond_any_rounding:
        worst = int(excess.argmax())
        return GradientCheck(
            is_exact=False,
            difference=difference,
            rounding=rounding_share,
            worst_tensor=plain.names[worst],
            worst_difference=float(apart[worst] / scales[worst]),
        )
    has_distant_tensor = (apart > MOST_TOLERANCE * _scales(plain, least_share=0.1)).any()
    if difference > MOST_TOLERANCE or has_distant_tensor:
        problem = f"it does not run in fp32, and rounding of about {share_text(rounding_share)} could hide a mistake"
        return GradientCheck(difference=difference, rounding=rounding_share, problem=problem)
    return GradientCheck(is_exact=True, difference=difference, rounding=rounding_share)


def _scales(plain: Gradient, least_share: float) -> torch.Tensor:
    """Return what each tensor's difference is a share of: its own norm, or at least `least_share` of a typical one.

    Some gradients are zero but for rounding, as a key's bias is. A few elements can also cancel by chance.
    """
    norms = plain.projections.norm(dim=1)
    typical = norms.square().mean().sqrt()
    return norms.maximum(typical * torch.where(plain.elements < _FEW_ELEMENTS, 1, least_share))
