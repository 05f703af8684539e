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
from autofit.spec.knobs import SIZE_KNOBS, Candidate

MAX_ATTEMPTS = 4
USUAL_GAPS = 0.02
"""The share of the budget first left for the allocator's gaps. Each failed attempt leaves as much again, and more."""


class _Options(NamedTuple):
    """Every size of some recipes: a row for each recipe, then the micro-batches, then the checkpointed layers."""

    recipes: list[Candidate]
    needed: Array
    """Infinite for a size that is not in the space."""
    seconds: Array


class Planner:
    """Serves all the cards of one family, which share their traces."""

    def __init__(self, job: Job, example: Gpu, prefer: str) -> None:
        tracer, space = job.tracer, job.space
        self._tracer, self._space, self._prefer, self.predict = tracer, space, prefer, job.predict
        self._rows = tuple(map(int, space.choices["micro_batch"]))
        self._untraced = job.untraced
        self._table = tracer.cost_table(
            space.context.model, shortlist(space, space.workable), family_of(example), self._rows
        )
        self._recipes: dict[tuple[str, str | None], list[Candidate]] = defaultdict(list)
        # The cost table does not tell the two modes of checkpointing apart, so it would always take the first.
        modes = [mode for mode in space.choices["checkpointing"] if mode != "none"][:1]
        for recipe in space.workable:
            if graph_of(recipe) in self._table.traces and recipe.checkpointing in ("none", *modes):
                self._recipes[recipe.method, recipe.parallel].append(recipe)
        why = next(iter(self._table.problems.values()), "no candidate is left")
        if not self._recipes:
            raise Untraceable(why)
        traced = {method for method, _ in self._recipes}
        untraced = dict.fromkeys(recipe.method for recipe in space.workable if recipe.method not in traced)
        self.left_out = [f"method={method} cannot be traced: {why}" for method in untraced]

    def trials(self, gpu: Gpu, budget_bytes: int, lower_points: int) -> Iterator[Trial]:
        """For each method its best fit, or else its smallest candidate. Then some that need less, for the frontier."""
        for recipes in self._recipes.values():
            options = self._options(recipes, gpu)
            if others := self._other_recomputes(options, gpu, budget_bytes):
                options = self._options([*recipes, *others], gpu)
            best = self._best(options, gpu, budget_bytes)
            yield best
            found, least = {best.candidate}, options.needed.min()
            for limit in np.linspace(1.02 * least, best.needed_bytes or 0, lower_points * best.fits, endpoint=False):
                choice = self._choose(options, limit)
                if choice and limit < (best.needed_bytes or 0) and choice[0] not in found:
                    found.add(choice[0])
                    yield self.predict(choice[0], gpu, budget_bytes)

    def _other_recomputes(self, options: _Options, gpu: Gpu, budget_bytes: int) -> list[Candidate]:
        """Each costs a trace, so they are tried on the best recipe alone, and only if that checkpoints."""
        choice = self._choose(options, budget_bytes / (1 + MEMORY_BAND))
        if not (choice and choice[0].recompute):
            return []
        others = self._space.variations(choice[0].recipe, "recompute")
        has_lisa = any(graph_of(r).method == graph_of(choice[0]).method and r.lisa_layers for r in self._space.workable)
        new = {graph_of(each): has_lisa for each in others if graph_of(each) not in self._table.traces}
        self._tracer.add_to(self._table, self._space.context.model, new, family_of(gpu))
        return [each for each in others if graph_of(each) in self._table.traces]

    def _best(self, options: _Options, gpu: Gpu, budget_bytes: int) -> Trial:
        """A sure fit is better than a faster one that is uncertain."""
        limit = budget_bytes / (1 + MEMORY_BAND) * (1 - USUAL_GAPS) - CUDA.margin_bytes
        for attempt in range(1, MAX_ATTEMPTS + 1):
            if (choice := self._choose(options, limit)) is None:
                break
            candidate, tabled_bytes = choice
            if is_sure_fit(trial := self.predict(candidate, gpu, budget_bytes)):
                return trial
            limit = tabled_bytes * min(1 - attempt * USUAL_GAPS, limit / (trial.needed_bytes or 1))
        smallest = self._choose(options, 1.005 * options.needed.min())
        assert smallest is not None
        trial = self.predict(smallest[0], gpu, budget_bytes)
        if trial.fits or self._space.formula.floor_bytes(trial.candidate) > budget_bytes:
            return trial
        # The extras are not in the table. As in a search, they are the last resort.
        sizes = {knob: getattr(trial.candidate, knob) for knob in SIZE_KNOBS}
        forms = [form.changed(**sizes) for form in self._space.leaner_forms(trial.candidate.recipe)]
        forms = [form for form in forms if form.recompute and all(option.is_traced for option in form.options())]
        for form in sorted(forms, key=lambda form: self._space.formula.seconds(form).total):
            if self._may_fit(form, trial, budget_bytes) and (leaner := self.predict(form, gpu, budget_bytes)).fits:
                return leaner
        return trial

    def _may_fit(self, form: Candidate, too_large: Trial, budget_bytes: int) -> bool:
        """A trace takes seconds, so the estimate must save at least half of what is lacking."""
        before, after = (self._space.formula.memory(each).total for each in (too_large.candidate, form))
        return before - after > max((too_large.needed_bytes or 0) - budget_bytes, 0) / 2

    def _options(self, recipes: list[Candidate], gpu: Gpu) -> _Options:
        space, layers = self._space, self._space.layers
        grids = [
            self._table.grid(self._untraced.as_traced(recipe), gpu, space.context.allow_spill) for recipe in recipes
        ]
        needed = np.array([grid.needed_bytes for grid in grids])
        depths = [layers if depth == "all" else int(depth) for depth in space.choices["checkpoint_layers"]]
        is_plain = np.array([recipe.checkpointing == "none" for recipe in recipes])[:, None, None]
        counts = np.arange(layers + 1)
        needed = np.where(np.where(is_plain, counts == 0, np.isin(counts, depths)), needed, np.inf)
        # A padded batch adds the same for each row and each layer that is not checkpointed.
        pair = {"micro_batch": 2, "checkpointing": "non-reentrant", "checkpoint_layers": "all", "recompute": "layer"}
        masks = np.array([space.formula.padding_bytes(recipe.with_knobs(**pair)) / 2 for recipe in recipes])
        has_flash = space.context.device.has_flash
        padded_rows = np.array([rows * space.context.workload.needs_mask(rows, has_flash) for rows in self._rows])
        keeping = np.array([np.minimum(layers + 1 - counts * (r.recompute != "pointwise"), layers) for r in recipes])
        needed += masks[:, None, None] * padded_rows[:, None] * keeping[:, None]
        seconds, workload = np.array([grid.step_seconds for grid in grids]), space.context.workload
        batch = workload.process_batch
        if workload.processes > 1 or self._untraced.has_any:
            split = [[r.with_knobs(micro_batch=m, accumulation=batch // m) for m in self._rows] for r in recipes]
            beside = np.array([[self._untraced.cost(candidate)[:2] for candidate in each] for each in split])
            needed, seconds = needed + beside[..., :1], seconds * beside[..., 1:]
            needed += np.array([list(map(space.formula.parallel_bytes, each)) for each in split])[..., None]
            exchanges = [[space.formula.exchange_seconds(candidate, gpu.name) for candidate in each] for each in split]
            seconds += np.array(exchanges)[..., None]
        return _Options(recipes, needed, seconds)

    def _choose(self, options: _Options, limit: float) -> tuple[Candidate, float] | None:
        """The best within the limit, as a search would rank them, and what it needs."""
        fits = options.needed <= limit
        if not fits.any():
            return None
        at, ranks = np.argwhere(fits), [recipe.change_rank() for recipe in options.recipes]
        speeds, changes = (1 / options.seconds[fits]).tolist(), [ranks[index] for index in at[:, 0].tolist()]
        index, row, _ = at[best_index(speeds, changes, options.needed[fits].tolist(), self._prefer)]
        # Less recomputation is a sure gain, however small, so the layers are not left to the tie.
        plain = [recipe.changed(checkpointing="none") for recipe in options.recipes]
        is_alike = np.array([recipe == plain[index] for recipe in plain])[:, None]
        seconds = np.where(is_alike & fits[:, row], options.seconds[:, row], np.inf)
        index, count = np.unravel_index(np.argmin(seconds), seconds.shape)
        rows, batch = self._rows[row], self._space.context.workload.process_batch
        depth = None if count == 0 else "all" if count == self._space.layers else int(count)
        candidate = options.recipes[index].with_knobs(
            micro_batch=rows, accumulation=batch // rows, checkpoint_layers=depth
        )
        return candidate, float(options.needed[index, row, count])
