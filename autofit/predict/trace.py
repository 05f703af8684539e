"""What one forward and backward allocates and computes, as plain data. Reading it needs no torch."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from autofit.errors import AutofitError
from autofit.spec.optimizer_facts import WeightShape

Array = np.ndarray


class Untraceable(AutofitError):
    """The model does not run without weights, usually because it branches on their values."""


class Category(IntEnum):
    """What a block of memory is for."""

    WEIGHTS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    ACTIVATIONS = 3
    LOGITS = 4


class Unit(IntEnum):
    """What bounds an operation's speed."""

    VIEW = 0
    """Nothing runs on the device."""
    MEMORY = 1
    SCATTERED_MEMORY = 2
    """Strided, broadcast or of mixed dtypes, so the kernel cannot use wide loads."""
    HALF_MATMUL = 3
    FP32_MATMUL = 4
    FLASH_ATTENTION = 5
    HALF_ATTENTION = 6
    FP32_ATTENTION = 7
    HOST_COPY = 8


class Work(NamedTuple):
    unit: Unit
    tensor_bytes: tuple[int, ...] = ()
    flops: int = 0
    depth: int = 0
    """The dimension that a matrix product sums over."""


class Weight(NamedTuple):
    elements: int
    sizes: tuple[int, ...]
    """The bytes of each of its tensors. A 4-bit weight has its scales beside it."""
    is_trainable: bool = False
    shape: WeightShape | None = None
    """None for a buffer or a quantized weight, which no optimizer is given."""
    is_quantized: bool = False
    loaded_bytes: int = 0
    """Its size on first reaching the device, before it is quantized or upcast. 0 for an adapter, which comes later."""


class LayerState(NamedTuple):
    """Layers that agree on this allocate and compute alike, so one of them is traced for all."""

    stack: int
    """The number of its list of layers. An encoder and a decoder are two stacks."""
    build: int
    """Tells apart the layers of a stack that differ in their shapes or their kind of attention."""
    is_first: bool
    is_last: bool
    is_checkpointed: bool = False
    trains: bool = True

    @property
    def is_an_end(self) -> bool:
        return self.is_first or self.is_last


class Place(NamedTuple):
    """A stretch of the step: one layer's forward or backward, or what lies between two stacks of layers."""

    layer: int | None
    """The index among the traced layers."""
    is_backward: bool


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One pass of a model that was cut down to one layer in each state."""

    layers: tuple[LayerState, ...]
    places: tuple[Place, ...]
    outer_weights: tuple[Weight, ...]
    layer_weights: tuple[tuple[Weight, ...], ...]
    row_bytes: int
    """The size of one row of the batch: its ids, mask and labels."""
    vocabulary: int
    checkpointing: str

    # These have a row for each block of memory.
    sizes: Array
    """Bytes that are fixed, and bytes for each row of the micro-batch. An exact trace has only the first."""
    holds: Array
    """Its `Category`."""
    born: Array
    """When it was allocated: the index of a place, and the count of events so far."""
    died: Array
    """When it was freed. Blocks that outlive the backward pass have the place -1."""
    added: Array
    """When a gradient was stored in its parameter. One from a later micro-batch is freed then."""

    # These have a row for each operation.
    work_places: Array
    """The index of the place where it ran."""
    units: Array
    """Its `Unit`."""
    amounts: Array
    """Bytes moved, flops and depth, each as a fixed part and a part for each row."""
