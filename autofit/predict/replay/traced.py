"""The Predictor that reads a cost table. It needs no torch."""

import functools
from typing import TYPE_CHECKING

from autofit.predict import Expectation
from autofit.predict.cards import gpu_like
from autofit.predict.replay.cost_table import GRAPH_KNOBS, CostTable, graph_of
from autofit.spec.knobs import SIZE_KNOBS, Candidate

if TYPE_CHECKING:
    from autofit.searching.space import Space


class TracedPredictor:
    """For a recipe that was not traced, the formula scales the figures of the nearest one that was."""

    def __init__(self, table: CostTable, space: "Space") -> None:
        self._table, self._space, self._gpu = table, space, gpu_like(space.context.device)
        self._grid = functools.cache(lambda recipe: table.grid(recipe, self._gpu, space.context.allow_spill))
        self._nearest = functools.cache(self._nearest_traced)

    def expect(self, candidate: Candidate) -> Expectation:
        formula, recipe = self._space.formula, self._nearest(candidate.recipe)
        grid = self._grid(recipe)
        at = self._table.micro_batches.index(candidate.micro_batch), candidate.checkpointed(self._space.layers)
        needed, seconds = grid.needed_bytes[at], None if grid.step_seconds is None else grid.step_seconds[at]
        if recipe != candidate.recipe:
            traced = recipe.with_knobs(**{knob: getattr(candidate, knob) for knob in SIZE_KNOBS})
            needed *= formula.memory(candidate).total / formula.memory(traced).total
            seconds = seconds and seconds * formula.seconds(candidate).total / formula.seconds(traced).total
        # A trace is of one process on full-length rows. For more, or for real lengths, its time is no better a guess.
        is_as_traced = candidate.parallel is None and self._space.context.workload.data is None
        seconds = seconds if seconds and is_as_traced else formula.seconds(candidate).total
        needed += formula.parallel_bytes(candidate) + (0 if self._gpu else self._space.context.device.context_bytes)
        return Expectation(float(needed), float(seconds), is_as_traced and _runs_alike(recipe, candidate.recipe))

    def _nearest_traced(self, recipe: Candidate) -> Candidate:
        own = graph_of(recipe)
        graphs = (graph for graph in self._table.traces if graph.method == own.method)
        nearest = min(graphs, key=lambda graph: sum(a != b for a, b in zip(graph, own, strict=True)))
        knobs = {knob: getattr(nearest, knob) for knob in GRAPH_KNOBS}
        knobs |= {knob.name: knob.stock for knob in recipe.declarations() if not knob.option(recipe).is_traced}
        return recipe.changed(**knobs, offload=recipe.offload and False)


def _runs_alike(traced: Candidate, recipe: Candidate) -> bool:
    """Autocast changes next to nothing where all is in half precision already, so that is not worth a screen."""
    is_all_half = recipe.autocast == recipe.dtype == recipe.trainable_dtype and not recipe.upcast
    return traced == recipe or (is_all_half and traced == recipe.with_knobs(autocast="none"))
