"""What each family of knobs does to a model or a trainer, and the check that it did."""

from typing import Any

from torch import nn

from autofit.spec.knobs.knob import declared_in
from autofit.techniques import (
    allocator,
    attention,
    backward,
    checkpointing,
    gradient_caching,
    kernels,
    lean_lora,
    loss,
    method,
    optimizer,
    parallel,
    precision,
    quantization,
    tiled_mlp,
    tower,
)
from autofit.techniques.applier import Applier

# In the order in which they are applied: the allocator before any tensor, and peft's preparation before its adapters.
_FAMILIES = (
    allocator,
    quantization,
    method,
    checkpointing,
    tower,
    backward,
    precision,
    optimizer,
    attention,
    loss,
    lean_lora,
    tiled_mlp,
    gradient_caching,
    parallel,
    kernels,
)

APPLIERS: list[Applier] = declared_in(_FAMILIES, Applier)


def knobs_of(model: nn.Module) -> dict[str, Any]:
    """Return the value of each knob that the model was loaded with."""
    return {knob: value for applier in APPLIERS for knob, value in applier.read(model).items()}
