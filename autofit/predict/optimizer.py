"""What an optimizer holds and does for a whole model, tensor by tensor. The formula and the trace both use it."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autofit.devices.types import DeviceType
from autofit.spec.optimizer_facts import Amount, OptimizerFacts, WeightShape
from autofit.spec.optimizers import SMALLEST_PAGED, Optimizer

_CLIPPING_PASSES = 3
"""The gradients are read for their norm, and then read and written to scale them."""


class TrainedWeight(NamedTuple):
    shape: WeightShape
    entry_bytes: int


class OptimizerCosts(NamedTuple):
    state: list[int]
    """The bytes of each tensor in torch's allocator."""
    paged_bytes: int
    temporaries: list[int]
    """The bytes of each tensor that is alive at the worst moment of its step."""
    moved_bytes: int
    flops: int
    launches: int
    waits: int
    """How often the host waits for the device."""


class _WeightCosts(NamedTuple):
    """One weight's part. The fields are those of `OptimizerCosts` and `Update`."""

    state: list[int]
    paged_bytes: int
    temporaries: list[int]
    moved_bytes: int
    launches: int
    flops: int = 0
    lingering: Sequence[int] = ()
    is_at_once: bool = False


def optimizer_costs(
    weights: Sequence[TrainedWeight], optimizer: Optimizer, facts: OptimizerFacts, device: DeviceType
) -> OptimizerCosts:
    costs_of = functools.cache(functools.partial(_weight_costs, optimizer=optimizer, facts=facts, device=device))
    parts = [costs_of(weight) for weight in weights]
    gradient_bytes = sum(weight.shape.elements * weight.entry_bytes for weight in weights)
    return OptimizerCosts(
        state=[size for part in parts for size in part.state],
        paged_bytes=sum(part.paged_bytes for part in parts),
        temporaries=_worst_temporaries(parts),
        moved_bytes=_CLIPPING_PASSES * gradient_bytes + sum(part.moved_bytes for part in parts),
        flops=sum(part.flops for part in parts),
        launches=sum(part.launches for part in parts),
        waits=len(parts) if optimizer.is_bitsandbytes else 0,
    )


def _weight_costs(
    weight: TrainedWeight, optimizer: Optimizer, facts: OptimizerFacts, device: DeviceType
) -> _WeightCosts:
    shape, entry_bytes = weight

    def sizes(amounts: Iterable[Amount]) -> list[int]:
        return [amount.at(shape.sides) for amount in amounts]

    state = sizes(facts.state_of(shape, entry_bytes))
    state_bytes = sum(state)
    moments = [size for size in state if size >= shape.elements]  # The others are the scales of quantized blocks.
    paged_bytes = 0
    if optimizer.is_paged and device.supports("paging") and shape.elements >= SMALLEST_PAGED:
        paged_bytes = sum(moments)
        state = [size for size in state if size not in moments]

    if optimizer.updates_in_one_kernel:
        copies = 0
        if optimizer.is_bitsandbytes and device.costs.bitsandbytes_copies:
            copies = device.costs.bitsandbytes_copies + _unpacked_copies(weight, moments)
        return _WeightCosts(
            state=state,
            paged_bytes=paged_bytes,
            temporaries=[4 * shape.elements] * copies,
            # It reads the gradient, and reads and writes the weight and the state.
            moved_bytes=3 * shape.elements * entry_bytes + 2 * state_bytes,
            launches=0 if optimizer.is_fused else 1,
        )

    updates = facts.foreach_updates if device.supports("foreach") else facts.updates
    update = updates[shape.kind, entry_bytes]
    return _WeightCosts(
        state=state,
        paged_bytes=paged_bytes,
        temporaries=sizes(update.temporaries),
        moved_bytes=sum(sizes(update.moved_bytes)),
        launches=update.launches,
        flops=sum(sizes(update.flops)),
        lingering=sizes(update.lingering),
        is_at_once=update.is_at_once,
    )


def _unpacked_copies(weight: TrainedWeight, moments: list[int]) -> int:
    """Count the fp32 copies that an update makes of a weight in half precision, and of 8-bit moments."""
    copies = 1 if weight.entry_bytes < 4 else 0
    if moments and min(moments) < 4 * weight.shape.elements:
        copies += sum(moments) // weight.shape.elements
    return copies


def _worst_temporaries(parts: Sequence[_WeightCosts]) -> list[int]:
    at_once = [size for part in parts if part.is_at_once for size in part.temporaries]
    in_turn = [part for part in parts if part.temporaries and not part.is_at_once]
    moments = [at_once, *(part.temporaries for part in in_turn[:1])]
    moments += ([*earlier.lingering, *later.temporaries] for earlier, later in itertools.pairwise(in_turn))
    return max(moments, key=sum)
