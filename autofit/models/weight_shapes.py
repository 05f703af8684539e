"""A model's weights as an optimizer sees them: by their kind and their shape."""

import functools
import math
from collections.abc import Iterable, Sequence

from torch import nn

from autofit.models.layers import find_layers, find_tower_layers
from autofit.spec.optimizer_facts import Sides, TrainedWeights, WeightKind, WeightShape

_shared_shape = functools.cache(WeightShape)
"""Equal shapes are one object, which keeps a message to a worker small."""


def shapes_of(model: nn.Module) -> dict[nn.Parameter, WeightShape]:
    """Return the shape of every parameter. An adapter's matrices are of their layer."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    layers = (*find_layers(model), *find_tower_layers(model))
    in_layers = {weight for layer in layers for weight in layer.parameters()}

    def kind_of(weight: nn.Parameter) -> WeightKind:
        if weight.ndim < 2:
            return WeightKind.VECTOR
        if weight.ndim > 2:
            return WeightKind.STACK
        if weight in embeddings:
            return WeightKind.EMBEDDING
        return WeightKind.LAYER_MATRIX if weight in in_layers else WeightKind.OTHER_MATRIX

    return {weight: _shared_shape(kind_of(weight), sides_of(weight.shape)) for weight in model.parameters()}


def sides_of(shape: Sequence[int]) -> Sides:
    *stack, rows, columns = (1, 1, *shape)
    return math.prod(stack), min(rows, columns), max(rows, columns)


def trained_weights(model: nn.Module) -> TrainedWeights:
    """Return the shapes of the parameters that require a gradient."""
    unplaced = {weight: shape for weight, shape in shapes_of(model).items() if weight.requires_grad}

    def take(weights: Iterable[nn.Parameter]) -> tuple[WeightShape, ...]:
        # Layers may share a weight, and it has only one state.
        return tuple(unplaced.pop(weight) for weight in weights if weight in unplaced)

    layers = tuple(take(layer.parameters()) for layer in find_layers(model))
    return TrainedWeights(outside_layers=tuple(unplaced.values()), layers=layers)
