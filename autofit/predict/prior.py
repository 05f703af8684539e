"""A survey as the starting point of a search. It needs no torch."""

import functools
from typing import TYPE_CHECKING

from autofit.knobs import Candidate
from autofit.predict import Expectation
from autofit.predict.cards import gpu_like
from autofit.predict.survey import Sheet, Survey, graph_of

if TYPE_CHECKING:
    from autofit.searching.space import Space


class SurveyPrior:
    """Gives a candidate's needed bytes and seconds for a step. Rough estimates bridge to what was not traced."""

    def __init__(self, survey: Survey, space: "Space") -> None:
        self._survey, self._space, self._gpu = survey, space, gpu_like(space.context.device)
        self._sheet, self._twin = functools.cache(self._sheet_of), functools.cache(self._traced_twin)

    def expect(self, candidate: Candidate) -> Expectation:
        formula, recipe = self._space.formula, self._twin(candidate.recipe)
        sheet = self._sheet(recipe)
        at = self._survey.micro_batches.index(candidate.micro_batch), candidate.checkpointed(self._space.layers)
        needed, seconds = sheet.needed_bytes[at], None if sheet.step_seconds is None else sheet.step_seconds[at]
        if recipe != candidate.recipe:
            twin = recipe.with_knobs(
                **{k: getattr(candidate, k) for k in ("micro_batch", "accumulation", "checkpoint_layers")}
            )
            needed *= formula.memory(candidate).total / formula.memory(twin).total
            seconds = seconds and seconds * formula.seconds(candidate).total / formula.seconds(twin).total
        # A trace is of one process on full-length rows. For more, or for real lengths, its time is no better a guess.
        is_as_traced = candidate.parallel is None and self._space.context.workload.data is None
        seconds = seconds if seconds and is_as_traced else formula.seconds(candidate).total
        needed += formula.parallel_bytes(candidate) + (0 if self._gpu else self._space.context.device.context_bytes)
        return Expectation(float(needed), float(seconds), is_as_traced and _runs_alike(recipe, candidate.recipe))

    def _sheet_of(self, recipe: Candidate) -> Sheet:
        return self._survey.sheet(recipe, self._gpu, self._space.context.allow_spill)

    def _traced_twin(self, recipe: Candidate) -> Candidate:
        own = graph_of(recipe)
        graphs = (graph for graph in self._survey.traces if graph.method == own.method)
        nearest = min(graphs, key=lambda graph: sum(a != b for a, b in zip(graph, own, strict=True)))
        traced = {
            knob: getattr(nearest, knob) for knob in ("dtype", "adapter_dtype", "autocast", "upcast", "attention")
        }
        return recipe.with_knobs(**traced, kernels="stock", compile=False, offload=recipe.offload and False)


def _runs_alike(traced: Candidate, recipe: Candidate) -> bool:
    """Autocast changes next to nothing where all is in half precision already, so that is not worth a screen."""
    is_all_half = recipe.autocast == recipe.dtype == recipe.trainable_dtype and not recipe.upcast
    return traced == recipe or (is_all_half and traced == recipe.with_knobs(autocast="none"))
