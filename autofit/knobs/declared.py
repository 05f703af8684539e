"""Every knob, in the order in which they are printed and settled."""

from autofit.knobs import (
    allocator,
    attention,
    batch,
    checkpointing,
    kernels,
    loss,
    method,
    optimizer,
    parallel,
    precision,
    quantization,
)
from autofit.knobs.knob import Knob

_FAMILIES = (
    method,
    batch,
    checkpointing,
    precision,
    optimizer,
    quantization,
    attention,
    loss,
    parallel,
    kernels,
    allocator,
)

_DECLARED = [
    each()
    for family in _FAMILIES
    for each in vars(family).values()
    if isinstance(each, type) and issubclass(each, Knob) and each.__module__ == family.__name__
]
KNOBS: dict[str, Knob] = {knob.name: knob for knob in sorted(_DECLARED, key=lambda knob: knob.is_extra)}
SIZE_KNOBS = tuple(name for name, knob in KNOBS.items() if knob.is_size)
RECIPE_KNOBS = tuple(name for name in KNOBS if name not in SIZE_KNOBS)
EXTRA_KNOBS = tuple(name for name, knob in KNOBS.items() if knob.is_extra)
