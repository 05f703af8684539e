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
        self._table = table
        self._space = space
        self._gpu = gpu_like(space.context.device)
        self._grid = functools.cache(lambda recipe: table.grid(recipe, self._gpu, space.context.allow_spill))
        self._nearest = functools.cache(self._nearest_traced)

    def expect(self, candidate: Candidate) -> Expectation:
        formula = self._space.formula
        context = self._space.context
        recipe = self._nearest(candidate.recipe)
        grid = self._grid(recipe)
        cell = self._table.micro_batches.index(candidate.micro_batch), candidate.checkpointed(self._space.layers)
        needed = grid.needed_bytes[cell]
        # A trace is of one process on full-length rows. For more, or for real lengths, its time is no better a guess.
        is_as_traced = candidate.parallel is None and context.workload.data is None
        seconds = None
        if is_as_traced and grid.step_seconds is not None:
            seconds = grid.step_seconds[cell]

        if recipe != candidate.recipe:
            traced = recipe.with_knobs(**{knob: getattr(candidate, knob) for knob in SIZE_KNOBS})
            needed *= formula.memory(candidate).total / formula.memory(traced).total
            if seconds:
                seconds = seconds * formula.seconds(candidate).total / formula.seconds(traced).total
        if not seconds:
            seconds = formula.seconds(candidate).total
        untabled_context = context.device.context_bytes if self._gpu is None else 0  # The grid has a card's.
        needed += formula.parallel_bytes(candidate) + untabled_context
        is_traced = is_as_traced and _runs_alike(recipe, candidate.recipe)
        return Expectation(float(needed), float(seconds), is_traced)

    def _nearest_traced(self, recipe: Candidate) -> Candidate:
        """Return the recipe with as few knobs changed as it takes for the table to have it."""
        own = graph_of(recipe)

        def differences(graph: Candidate) -> int:
            return sum(theirs != ours for theirs, ours in zip(graph, own, strict=True))

        nearest = min((graph for graph in self._table.traces if graph.method == own.method), key=differences)
        knobs = {knob: getattr(nearest, knob) for knob in GRAPH_KNOBS}
        for knob in recipe.declarations():
            if not knob.option(recipe).is_traced:
                knobs[knob.name] = knob.stock
        if recipe.offload:
            knobs["offload"] = False
        return recipe.changed(**knobs)


def _runs_alike(traced: Candidate, recipe: Candidate) -> bool:
    """Return whether the trace holds for the recipe. Autocast changes next to nothing where all is half already."""
    is_all_half = recipe.autocast == recipe.dtype == recipe.trainable_dtype and not recipe.upcast
    return traced == recipe or (is_all_half and traced == recipe.with_knobs(autocast="none"))
