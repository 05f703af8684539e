"""What the weights and the optimizer hold, tensor by tensor."""

from collections.abc import Sequence
from typing import NamedTuple

from autofit.predict.trace import Weight
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.optimizer import SMALLEST_8BIT, SMALLEST_PAGED

_STATE_BLOCK = 256


class OptimizerCosts(NamedTuple):
    state: list[int]
    """The bytes of each tensor in torch's allocator."""
    paged_bytes: int
    temporaries: list[int]
    """Held together at the worst moment of its step."""
    moved_bytes: int
    launches: int
    waits: int
    """How often the host waits for the device."""


def weight_sizes(weights: Sequence[Weight], candidate: Candidate) -> list[int]:
    sizes: list[int] = []
    for weight in weights:
        if weight.is_quantized and candidate.double_quant:  # Each scale becomes a byte, with scales of its own.
            entries, scales = weight.sizes
            sizes += [entries, scales // 4, scales // _STATE_BLOCK]
        else:
            sizes += weight.sizes
    return sizes


def optimizer_costs(weights: Sequence[Weight], candidate: Candidate, on_cuda: bool) -> OptimizerCosts:
    trained = [weight for weight in weights if weight.is_trainable and weight.elements]
    gradients = [weight.sizes[0] for weight in trained]
    optimizer, clipping = candidate.optimizer, 3 * sum(gradients)
    if not optimizer.is_bitsandbytes:
        entries = (
            int(weight.elements * optimizer.entry_bytes(weight.sizes[0] / weight.elements)) for weight in trained
        )
        state = [size for size in entries for _ in range(optimizer.states)]
        if optimizer.is_fused:
            return OptimizerCosts(state, 0, [], clipping + 7 * sum(gradients), 0, 0)
        # CUDA takes the root of every second moment at once. A CPU takes one, and divides it, beside the last one.
        pairs = ([last, size, size] for last, size in zip([0, *gradients], gradients, strict=False))
        temporaries = gradients if on_cuda else max(pairs, key=sum, default=[])
        return OptimizerCosts(state, 0, temporaries, clipping + 20 * sum(gradients), len(trained), 0)

    state, paged, temporaries = [], 0, []
    for weight in trained:
        # Trainer keeps the embeddings' state in 32 bits.
        is_8bit = optimizer.bits == 8 and weight.elements >= SMALLEST_8BIT and not weight.is_embedding
        moments = [weight.elements * (1 if is_8bit else 4)] * optimizer.states
        if optimizer.is_paged and on_cuda and weight.elements >= SMALLEST_PAGED:
            paged += sum(moments)
        else:
            state += moments
        state += [4 * -(-weight.elements // _STATE_BLOCK)] * optimizer.states * is_8bit
        if not on_cuda:  # In fp32: the gradient, a root and its quotient, a half weight, and unpacked moments.
            copies = 3 + (weight.sizes[0] < 4 * weight.elements) + optimizer.states * is_8bit
            temporaries = max(temporaries, [4 * weight.elements] * copies, key=sum)
    moved = clipping + 3 * sum(gradients) + 2 * (sum(state) + paged)
    return OptimizerCosts(state, paged, temporaries, moved, len(trained), len(trained))
