"""For one card: the best candidate of each method, found in the cost table and then predicted exactly."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autofit.devices.gpus import Gpu
from autofit.devices.types import CUDA
from autofit.predict.cards import family_of
from autofit.predict.planning.job import Job
from autofit.predict.replay.cost_table import graph_of, shortlist
from autofit.predict.trace import Array, Untraceable
from autofit.records.prediction import MEMORY_BAND
from autofit.records.ranking import best_index, is_sure_fit
from autofit.records.trial import Trial
from autofit.spec.knobs import SIZE_KNOBS, Candidate, Value

MAX_ATTEMPTS = 4
USUAL_GAPS = 0.02
"""The share of the budget first left for the allocator's gaps. Each failed attempt leaves as much again, and more."""


class _Grid(NamedTuple):
    """Every size of some recipes. The arrays are indexed by recipe, micro-batch and number of checkpointed layers."""

    recipes: list[Candidate]
    needed_bytes: Array
    """Infinite for a size that is not in the space."""
    seconds: Array


class _Choice(NamedTuple):
    candidate: Candidate
    needed_bytes: float
    """What the cost table says, which leaves out the allocator's gaps."""


class Planner:
    """Serves all the cards of one family, which share their traces."""

    def __init__(self, job: Job, example: Gpu, prefer: str) -> None:
        space = job.space
        self.predict = job.predict
        self._tracer = job.tracer
        self._untraced = job.untraced
        self._space = space
        self._prefer = prefer
        self._rows = tuple(map(int, space.choices["micro_batch"]))
        graphs = shortlist(space, space.workable)
        self._table = self._tracer.cost_table(space.context.model, graphs, family_of(example), self._rows)
        self._recipes = self._traced_recipes()

        why = next(iter(self._table.problems.values()), "no candidate is left")
        if not self._recipes:
            raise Untraceable(why)
        traced = {method for method, _ in self._recipes}
        untraced = dict.fromkeys(recipe.method for recipe in space.workable if recipe.method not in traced)
        self.left_out = [f"method={method} cannot be traced: {why}" for method in untraced]

    def _traced_recipes(self) -> dict[tuple[str, str | None], list[Candidate]]:
        """Return the recipes that the cost table covers, by their method and their kind of parallelism."""
        # The table does not tell the two modes of checkpointing apart, so it would always take the first.
        modes = [mode for mode in self._space.choices["checkpointing"] if mode != "none"][:1]
        recipes = defaultdict(list)
        for recipe in self._space.workable:
            if graph_of(recipe) in self._table.traces and recipe.checkpointing in ("none", *modes):
                recipes[recipe.method, recipe.parallel].append(recipe)
        return recipes

    def trials(self, gpu: Gpu, budget_bytes: int, lower_points: int) -> Iterator[Trial]:
        """Yield each method's best fit, or else its smallest candidate. Up to `lower_points` smaller fits follow it."""
        for recipes in self._recipes.values():
            grid = self._grid(recipes, gpu)
            if others := self._other_recomputes(grid, gpu, budget_bytes):
                grid = self._grid([*recipes, *others], gpu)
            best = self._best_sure_fit(grid, gpu, budget_bytes) or self._smallest(grid, gpu, budget_bytes)
            yield best
            if best.fits:
                for candidate in self._frontier_below(best, grid, lower_points):
                    yield self.predict(candidate, gpu, budget_bytes)

    def _frontier_below(self, best: Trial, grid: _Grid, count: int) -> list[Candidate]:
        """Return the best candidates under `count` limits, evenly spaced from the least memory to the best's."""
        top = best.needed_bytes or 0
        below: list[Candidate] = []
        for limit in np.linspace(1.02 * grid.needed_bytes.min(), top, count, endpoint=False):
            choice = self._choose(grid, limit)
            if choice and limit < top and choice.candidate not in (best.candidate, *below):
                below.append(choice.candidate)
        return below

    def _other_recomputes(self, grid: _Grid, gpu: Gpu, budget_bytes: int) -> list[Candidate]:
        """Trace the other values of `recompute`. Each costs a trace, so only the best recipe gets them."""
        choice = self._choose(grid, budget_bytes / (1 + MEMORY_BAND))
        if choice is None or not choice.candidate.recompute:
            return []
        others = self._space.variations(choice.candidate.recipe, "recompute")
        method = graph_of(choice.candidate).method
        has_lisa = any(graph_of(recipe).method == method and recipe.lisa_layers for recipe in self._space.workable)
        new = {graph_of(each): has_lisa for each in others if graph_of(each) not in self._table.traces}
        self._tracer.add_to(self._table, self._space.context.model, new, family_of(gpu))
        return [each for each in others if graph_of(each) in self._table.traces]

    def _best_sure_fit(self, grid: _Grid, gpu: Gpu, budget_bytes: int) -> Trial | None:
        """Predict the table's best exactly, under ever lower limits until it is sure to fit."""
        limit = budget_bytes / (1 + MEMORY_BAND) * (1 - USUAL_GAPS) - CUDA.margin_bytes
        for attempt in range(1, MAX_ATTEMPTS + 1):
            choice = self._choose(grid, limit)
            if choice is None:
                return None
            trial = self.predict(choice.candidate, gpu, budget_bytes)
            if is_sure_fit(trial):
                return trial
            share_that_fits = limit / (trial.needed_bytes or 1)
            limit = choice.needed_bytes * min(1 - attempt * USUAL_GAPS, share_that_fits)
        return None

    def _smallest(self, grid: _Grid, gpu: Gpu, budget_bytes: int) -> Trial:
        """Predict the smallest candidate in the table or, if that does not fit, a leaner form of it that does."""
        smallest = self._choose(grid, 1.005 * grid.needed_bytes.min())
        assert smallest is not None
        trial = self.predict(smallest.candidate, gpu, budget_bytes)
        if trial.fits or self._space.formula.floor_bytes(trial.candidate) > budget_bytes:
            return trial
        # The extras are not in the table. As in a search, they are the last resort.
        sizes = {knob: getattr(trial.candidate, knob) for knob in SIZE_KNOBS}
        forms = [form.changed(**sizes) for form in self._space.leaner_forms(trial.candidate.recipe)]
        forms = [form for form in forms if form.recompute and all(option.is_traced for option in form.options())]
        for form in sorted(forms, key=lambda form: self._space.formula.seconds(form).total):
            if self._is_worth_a_trace(form, trial, budget_bytes):
                leaner = self.predict(form, gpu, budget_bytes)
                if leaner.fits:
                    return leaner
        return trial

    def _is_worth_a_trace(self, form: Candidate, too_large: Trial, budget_bytes: int) -> bool:
        """Return whether the formula says that this form saves at least half of what is lacking."""
        memory = self._space.formula.memory
        saved = memory(too_large.candidate).total - memory(form).total
        lacking = max((too_large.needed_bytes or 0) - budget_bytes, 0)
        return saved > lacking / 2

    def _grid(self, recipes: list[Candidate], gpu: Gpu) -> _Grid:
        context = self._space.context
        needed = []
        seconds = []
        for recipe in recipes:
            traced = self._table.grid(self._untraced.as_traced(recipe), gpu, context.allow_spill)
            needed.append(np.where(self._allowed_depths(recipe), traced.needed_bytes, np.inf) + self._masks(recipe))
            seconds.append(traced.step_seconds)
        grid = _Grid(recipes, np.array(needed), np.array(seconds))
        if context.workload.processes > 1 or self._untraced.has_any:
            self._add_what_is_not_traced(grid, gpu)
        return grid

    def _allowed_depths(self, recipe: Candidate) -> Array:
        """Return whether the space has the recipe at each number of checkpointed layers."""
        layers = self._space.layers
        counts = np.arange(layers + 1)
        if recipe.checkpointing == "none":
            return counts == 0
        depths = [layers if depth == "all" else int(depth) for depth in self._space.choices["checkpoint_layers"]]
        return np.isin(counts, depths)

    def _masks(self, recipe: Candidate) -> Array:
        """Return the bytes that a padded batch adds, by micro-batch and number of checkpointed layers.

        It adds the same for each row in each layer that keeps its attention mask.
        """
        context = self._space.context
        layers = self._space.layers
        two_rows = recipe.with_knobs(
            micro_batch=2, checkpointing="non-reentrant", checkpoint_layers="all", recompute="layer"
        )
        one_mask = self._space.formula.padding_bytes(two_rows) / 2
        padded_rows = [
            rows if context.workload.needs_mask(rows, context.device.has_flash) else 0 for rows in self._rows
        ]
        if recipe.recompute == "pointwise":
            layers_keeping = np.full(layers + 1, layers)
        else:  # Those that are not checkpointed, and the one that is being recomputed.
            layers_keeping = np.minimum(layers + 1 - np.arange(layers + 1), layers)
        return np.outer(one_mask * np.array(padded_rows), layers_keeping)

    def _add_what_is_not_traced(self, grid: _Grid, gpu: Gpu) -> None:
        """Add the estimates for what a trace of one process does not see, in place."""
        formula = self._space.formula
        batch = self._space.context.workload.process_batch
        for index, recipe in enumerate(grid.recipes):
            for row, rows in enumerate(self._rows):
                candidate = recipe.with_knobs(micro_batch=rows, accumulation=batch // rows)
                untraced = self._untraced.cost(candidate)
                grid.needed_bytes[index, row] += untraced.bytes + formula.parallel_bytes(candidate)
                grid.needed_bytes[index, row] += formula.gathered_bytes(candidate)  # The room that a job asks for.
                grid.seconds[index, row] *= untraced.slowdown
                grid.seconds[index, row] += formula.exchange_seconds(candidate, gpu.name)

    def _choose(self, grid: _Grid, limit: float) -> _Choice | None:
        """Return the best candidate within the limit, as a search would rank them."""
        fits = grid.needed_bytes <= limit
        if not fits.any():
            return None
        places = np.argwhere(fits)
        ranks = [recipe.change_rank() for recipe in grid.recipes]
        best = best_index(
            speeds=(1 / grid.seconds[fits]).tolist(),
            changes=[ranks[index] for index in places[:, 0].tolist()],
            costs=grid.needed_bytes[fits].tolist(),
            prefer=self._prefer,
        )
        index, row, _ = places[best]

        # Less recomputation is a sure gain, however small, so checkpointing is not left to the tie.
        plain = [recipe.changed(checkpointing="none") for recipe in grid.recipes]
        is_alike = np.array([recipe == plain[index] for recipe in plain])[:, None]
        seconds = np.where(is_alike & fits[:, row], grid.seconds[:, row], np.inf)
        index, count = np.unravel_index(np.argmin(seconds), seconds.shape)
        candidate = self._space.sized(grid.recipes[index], self._rows[row], self._depth_knob(int(count)))
        return _Choice(candidate, float(grid.needed_bytes[index, row, count]))

    def _depth_knob(self, count: int) -> Value | None:
        if count == 0:
            return None
        return "all" if count == self._space.layers else count
