"""Every knob, in the order in which they are printed and settled."""

from autofit.spec.knobs import (
    allocator,
    attention,
    backward,
    batch,
    batching,
    checkpointing,
    generation,
    gradient_caching,
    kernels,
    lora,
    loss,
    method,
    mlp,
    optimizer,
    parallel,
    precision,
    quantization,
    reference,
)
from autofit.spec.knobs.knob import Knob, declared_in

_FAMILIES = (
    method,
    batch,
    gradient_caching,
    checkpointing,
    precision,
    optimizer,
    quantization,
    attention,
    loss,
    lora,
    mlp,
    backward,
    reference,
    generation,
    parallel,
    kernels,
    allocator,
    batching,
)


def _stage(knob: Knob) -> int:
    """Return when a search settles the knob: with the recipe, on the leader, or on the confirmed winner."""
    if knob.follows_winner:
        return 2
    return 1 if knob.is_extra else 0


KNOBS: dict[str, Knob] = {knob.name: knob for knob in sorted(declared_in(_FAMILIES, Knob), key=_stage)}
SIZE_KNOBS = tuple(name for name, knob in KNOBS.items() if knob.is_size)
RECIPE_KNOBS = tuple(name for name in KNOBS if name not in SIZE_KNOBS)
EXTRA_KNOBS = tuple(name for name, knob in KNOBS.items() if knob.is_extra)
