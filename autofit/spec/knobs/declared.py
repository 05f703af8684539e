"""Every knob, in the order in which they are printed and settled."""

from autofit.spec.knobs import (
    allocator,
    attention,
    batch,
    batching,
    checkpointing,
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
    checkpointing,
    precision,
    optimizer,
    quantization,
    attention,
    loss,
    lora,
    mlp,
    reference,
    parallel,
    kernels,
    allocator,
    batching,
)

_DECLARED = declared_in(_FAMILIES, Knob)
KNOBS: dict[str, Knob] = {
    knob.name: knob
    for knob in sorted(_DECLARED, key=lambda knob: (knob.follows_winner, knob.is_extra and not knob.follows_winner))
}
SIZE_KNOBS = tuple(name for name, knob in KNOBS.items() if knob.is_size)
RECIPE_KNOBS = tuple(name for name in KNOBS if name not in SIZE_KNOBS)
EXTRA_KNOBS = tuple(name for name, knob in KNOBS.items() if knob.is_extra)
