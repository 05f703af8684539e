"""What a trace's weights hold, and which of them the optimizer is given."""

from collections.abc import Sequence

from autofit.predict.optimizer import TrainedWeight
from autofit.predict.trace import Weight
from autofit.spec.knobs import Candidate

_SCALES_PER_BLOCK = 256


def weight_sizes(weights: Sequence[Weight], candidate: Candidate) -> list[int]:
    """Return the bytes of each tensor."""
    sizes: list[int] = []
    for weight in weights:
        if weight.is_quantized and candidate.double_quant:  # Each scale becomes a byte, with scales of its own.
            entries, scales = weight.sizes
            sizes += [entries, scales // 4, scales // _SCALES_PER_BLOCK]
        else:
            sizes += weight.sizes
    return sizes


def trained_among(weights: Sequence[Weight]) -> list[TrainedWeight]:
    return [
        TrainedWeight(weight.shape, entry_bytes=weight.sizes[0] // weight.elements)
        for weight in weights
        if weight.is_trainable and weight.shape and weight.elements
    ]
