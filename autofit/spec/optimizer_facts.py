"""What an optimizer keeps and does for a weight of any shape, as plain data. probing/optimizers.py learns it."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

Sides = tuple[int, int, int]
"""A weight's shape as a stack of matrices: how many there are, their shorter side, and their longer side."""


class WeightKind(enum.Enum):
    """The weights that some optimizer tells apart."""

    VECTOR = enum.auto()
    EMBEDDING = enum.auto()
    LAYER_MATRIX = enum.auto()
    OTHER_MATRIX = enum.auto()
    STACK = enum.auto()
    """More than two dimensions, as fused experts have."""


class WeightShape(NamedTuple):
    kind: WeightKind
    sides: Sides

    @property
    def elements(self) -> int:
        return math.prod(self.sides)


@dataclass(frozen=True)
class TrainedWeights:
    """The weights that an optimizer is given."""

    outside_layers: tuple[WeightShape, ...] = ()
    layers: tuple[tuple[WeightShape, ...], ...] = ()


class Amount(NamedTuple):
    """A count of bytes or operations that grows with a weight: a factor times a power of each of its sides."""

    factor: float
    powers: Sides

    def at(self, sides: Sides) -> int:
        return math.ceil(self.factor * math.prod(map(pow, sides, self.powers)))


class Update(NamedTuple):
    """What it takes to update one weight, once its state exists."""

    temporaries: tuple[Amount, ...]
    """The bytes of each tensor that is alive at the worst moment."""
    lingering: tuple[Amount, ...]
    """The temporaries that are still alive at the next weight's worst moment."""
    is_at_once: bool
    """Whether all the weights' temporaries are alive together."""
    moved_bytes: tuple[Amount, ...]
    flops: tuple[Amount, ...]
    """The operations of its matrix products."""
    launches: int


@dataclass(frozen=True, kw_only=True)
class OptimizerFacts:
    """Tables by a weight's kind and the bytes of its dtype. Step counters and lookup tables are left out."""

    state: Mapping[tuple[WeightKind, int], tuple[Amount, ...]]
    """The bytes of each tensor that it keeps."""
    small_state: Mapping[tuple[WeightKind, int], tuple[Amount, ...]]
    smallest_large: int
    """A weight with fewer elements has `small_state`, which is not quantized."""
    updates: Mapping[tuple[WeightKind, int], Update]
    """Empty for an optimizer that updates each weight in one kernel."""
    foreach_updates: Mapping[tuple[WeightKind, int], Update]
    """The same, on a device where torch prefers its foreach kernels."""

    def state_of(self, shape: WeightShape, entry_bytes: int) -> tuple[Amount, ...]:
        table = self.state if shape.elements >= self.smallest_large else self.small_state
        return table[shape.kind, entry_bytes]
