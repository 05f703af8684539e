"""The optimizer's part of the formula, which many recipes share."""

from typing import NamedTuple

from autofit.predict.optimizer import TrainedWeight, optimizer_costs
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.precision import BYTES


class OptimizerTotals(NamedTuple):
    unpaged_bytes: int
    paged_bytes: int
    temporary_bytes: int
    flops: int


class OptimizerFormula:
    def __init__(self, context: SearchContext) -> None:
        self._context = context
        self._known: dict[object, OptimizerTotals] = {}

    def totals(self, recipe: Candidate) -> OptimizerTotals:
        key = recipe.optim, recipe.has_adapters, recipe.lisa_layers, recipe.trainable_dtype
        if key not in self._known:
            facts = self._context.model.facts_of(recipe.optimizer)
            costs = optimizer_costs(self._weights(recipe), recipe.optimizer, facts, self._context.device.type)
            self._known[key] = OptimizerTotals(
                unpaged_bytes=sum(costs.state),
                paged_bytes=costs.paged_bytes,
                temporary_bytes=sum(costs.temporaries),
                flops=costs.flops,
            )
        return self._known[key]

    def _weights(self, recipe: Candidate) -> list[TrainedWeight]:
        """Return those that train together. Under LISA, they are the largest layers that it can draw."""
        model = self._context.model
        trained = model.trained_with_adapters if recipe.has_adapters else model.trained_in_full
        layers = list(trained.layers)
        if recipe.lisa_layers:
            layers.sort(key=lambda layer: sum(shape.elements for shape in layer), reverse=True)
            layers = layers[: recipe.lisa_layers]
        entry_bytes = BYTES[recipe.trainable_dtype]
        return [TrainedWeight(shape, entry_bytes) for part in (*layers, trained.outside_layers) for shape in part]
