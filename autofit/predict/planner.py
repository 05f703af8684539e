"""For one card: the best candidate of each method, found in the survey and then predicted exactly."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from autofit.devices.gpus import Gpu
from autofit.knobs import Candidate
from autofit.predict.cards import device_like, family_of
from autofit.predict.group import in_a_group
from autofit.predict.predictor import KERNELS_STILL_TO_LOAD, Runs, predict
from autofit.predict.shortlist import shortlist
from autofit.predict.survey import graph_of
from autofit.predict.surveyor import take_survey
from autofit.predict.trace import Array, Untraceable
from autofit.predict.tracer import Tracer
from autofit.records.prediction import MEMORY_BAND
from autofit.records.ranking import TIE, is_sure_fit
from autofit.records.trial import Trial

if TYPE_CHECKING:
    from autofit.searching.space import Space

MAX_ATTEMPTS = 4
USUAL_GAPS = 0.02
"""The share of the budget first left for the allocator's gaps. Each failed attempt leaves as much again, and more."""


class _Options(NamedTuple):
    """Every size of some recipes: a row for each recipe, then the micro-batches, then the checkpointed layers."""

    recipes: list[Candidate]
    needed: Array
    """Infinite for a size that is not in the space."""
    seconds: Array
    ranks: Array


class Planner:
    """Serves all the cards of one family, which share their traces."""

    def __init__(self, tracer: Tracer, space: "Space", example: Gpu, prefer: str) -> None:
        self._tracer, self._space, self._prefer = tracer, space, prefer
        self._rows = tuple(map(int, space.choices["micro_batch"]))
        self._runs: Runs = {}
        graphs = shortlist(space, space.workable)
        self._survey = take_survey(tracer, space.context.model, graphs, self._rows, family_of(example))
        self._recipes: dict[tuple[str, str | None], list[Candidate]] = defaultdict(list)
        # The survey does not tell the two modes of checkpointing apart, so it would always take the first.
        modes = [mode for mode in space.choices["checkpointing"] if mode != "none"][:1]
        for recipe in space.workable:
            if graph_of(recipe) in self._survey.traces and recipe.checkpointing in ("none", *modes):
                self._recipes[recipe.method, recipe.parallel].append(recipe)
        if not self._recipes:
            raise Untraceable(next(iter(self._survey.problems.values()), "no candidate is left"))
        traced = {method for method, _ in self._recipes}
        untraced = dict.fromkeys(recipe.method for recipe in space.workable if recipe.method not in traced)
        why = next(iter(self._survey.problems.values()), "")
        self.left_out = [f"method={method} cannot be traced: {why}" for method in untraced]

    def trials(self, gpu: Gpu, budget_bytes: int, lower_points: int) -> Iterator[Trial]:
        """For each method its best fit, or else its smallest candidate. Then some that need less, for the frontier."""
        for recipes in self._recipes.values():
            options = self._options(recipes, gpu)
            best = self._best(options, gpu, budget_bytes)
            yield best
            found, least = {best.candidate}, options.needed.min()
            for limit in np.linspace(1.02 * least, best.needed_bytes or 0, lower_points * best.fits, endpoint=False):
                choice = self._choose(options, limit)
                if choice and limit < (best.needed_bytes or 0) and choice[0] not in found:
                    found.add(choice[0])
                    yield self.predict(choice[0], gpu, budget_bytes)

    def _best(self, options: _Options, gpu: Gpu, budget_bytes: int) -> Trial:
        """A sure fit is better than a faster one that is uncertain."""
        limit = budget_bytes / (1 + MEMORY_BAND) * (1 - USUAL_GAPS) - KERNELS_STILL_TO_LOAD
        for attempt in range(1, MAX_ATTEMPTS + 1):
            if (choice := self._choose(options, limit)) is None:
                break
            candidate, surveyed = choice
            if is_sure_fit(trial := self.predict(candidate, gpu, budget_bytes)):
                return trial
            limit = surveyed * min(1 - attempt * USUAL_GAPS, limit / (trial.needed_bytes or 1))
        smallest = self._choose(options, 1.005 * options.needed.min())
        assert smallest is not None
        return self.predict(smallest[0], gpu, budget_bytes)

    def predict(self, candidate: Candidate, gpu: Gpu, budget_bytes: int) -> Trial:
        context, formula = self._space.context, self._space.formula
        added, alone = int(formula.parallel_bytes(candidate)), candidate.with_knobs(parallel=None)
        trial = predict(self._tracer, alone, gpu, budget_bytes - added, context.allow_spill, self._runs)
        if candidate.parallel is None:
            return trial
        exchange = formula.exchange_seconds(candidate, device_like(gpu, has_flash_attention=False))
        return in_a_group(trial, candidate, context.workload, added, exchange)

    def _options(self, recipes: list[Candidate], gpu: Gpu) -> _Options:
        space, layers = self._space, self._space.layers
        sheets = [self._survey.sheet(recipe, gpu, space.context.allow_spill) for recipe in recipes]
        needed = np.array([sheet.needed_bytes for sheet in sheets])
        depths = [layers if depth == "all" else int(depth) for depth in space.choices["checkpoint_layers"]]
        is_plain = np.array([recipe.checkpointing == "none" for recipe in recipes])[:, None, None]
        counts = np.arange(layers + 1)
        needed = np.where(np.where(is_plain, counts == 0, np.isin(counts, depths)), needed, np.inf)
        # A padded batch adds the same for each row and each layer that is not checkpointed.
        pair = {"micro_batch": 2, "checkpointing": "non-reentrant", "checkpoint_layers": "all"}
        masks = np.array([space.formula.padding_bytes(recipe.with_knobs(**pair)) / 2 for recipe in recipes])
        padded_rows = np.array([rows * space.context.workload.needs_mask(rows) for rows in self._rows])
        needed += masks[:, None, None] * padded_rows[:, None] * np.minimum(layers + 1 - counts, layers)
        order = sorted(set(map(Candidate.change_rank, recipes)))
        ranks = np.array([order.index(recipe.change_rank()) for recipe in recipes])[:, None, None]
        seconds, workload = np.array([sheet.step_seconds for sheet in sheets]), space.context.workload
        if workload.processes > 1:
            device, batch = device_like(gpu, has_flash_attention=False), workload.process_batch
            split = [[r.with_knobs(micro_batch=m, accumulation=batch // m) for m in self._rows] for r in recipes]
            needed += np.array([list(map(space.formula.parallel_bytes, each)) for each in split])[..., None]
            seconds += np.array([[space.formula.exchange_seconds(c, device) for c in each] for each in split])[
                ..., None
            ]
        return _Options(recipes, needed, seconds, ranks)

    def _choose(self, options: _Options, limit: float) -> tuple[Candidate, float] | None:
        """As a search ranks its trials: the fastest, and in a tie the least change to learning, then less memory."""
        fits = options.needed <= limit
        if not fits.any():
            return None

        def least_change(among: Array) -> Array:
            return among & (options.ranks == np.where(among, options.ranks, np.inf).min())

        fits = least_change(fits) if self._prefer == "quality" else fits
        tied = least_change(fits & (options.seconds * (1 - TIE) <= options.seconds[fits].min()))
        index, row, _ = np.unravel_index(np.argmin(np.where(tied, options.needed, np.inf)), tied.shape)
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
