"""What earlier trials rule out."""

from collections import defaultdict
from collections.abc import Sequence

from autofit.records.ranking import failures, inexact_in, standing
from autofit.records.trial import Trial
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate

_DOUBTS = (2.5, 1.3)
"""By how many times the estimate above a recipe's fixed needs may be too low. The safest assumption comes first."""
_OOMS_BEFORE_THE_LEANEST = 2
"""After so many, the estimate is not trusted, and the safest candidate is the one with every saving."""


class Pruner:
    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self._space = space
        self.tried = {trial.candidate for trial in trials}
        self.fitted = {trial.candidate for trial in standing(trials)}
        self._too_large: dict[Candidate, list[Candidate]] = defaultdict(list)
        """The candidates that ran out of memory, under each recipe that they say something of."""
        self._ran_out = sum(trial.ran_out for trial in failures(trials))
        self._broken: set[Candidate] = set()
        self._unloadable: set[object] = set()
        self._is_inexact = inexact_in(trials) if any(trial.inexact for trial in trials) else None
        for trial in failures(trials):
            if not trial.inexact:
                self._note_failure(trial)
        # An error that struck one size only, while another size ran, does not condemn the recipe.
        self._broken -= {trial.candidate.recipe for trial in trials if trial.fits}

    def _note_failure(self, trial: Trial) -> None:
        failed = trial.candidate
        if not trial.ran_out:
            self._broken.add(failed.recipe)
        elif trial.phase == "load":
            self._unloadable.add(failed.loading)
        else:
            self._too_large[failed.recipe].append(failed)
            # Not the other checkpointing mode, though: either can be the one that needs less.
            self._too_large[failed.recipe.changed(checkpointing="none")].append(failed)

    def is_open(self, candidate: Candidate) -> bool:
        """Return whether a trial of it could still tell the search something."""
        recipe = candidate.recipe
        if candidate in self.tried or recipe in self._broken or candidate.loading in self._unloadable:
            return False
        if self._is_inexact and self._is_inexact(candidate.knobs()):
            return False
        return not any(self._needs_no_less(candidate, failed) for failed in self._too_large.get(recipe, ()))

    def _needs_no_less(self, candidate: Candidate, failed: Candidate) -> bool:
        layers = self._space.layers
        if candidate.micro_batch < failed.micro_batch or candidate.checkpointed(layers) > failed.checkpointed(layers):
            return False
        # A whole batch at once holds no earlier gradients, so it may fit where a smaller micro-batch did not.
        stops_accumulating = candidate.accumulation == 1 < failed.accumulation
        return not (stops_accumulating and self._gradients_matter(whole=candidate, split=failed))

    def _gradients_matter(self, whole: Candidate, split: Candidate) -> bool:
        """Return whether the gradients could pay for the extra rows. Those of adapters are far too small."""
        before = self._space.formula.memory(split)
        after = self._space.formula.memory(whole)
        return 3 * before.gradients > after.activations - before.activations

    def lean_candidates(self, recipes: Sequence[Candidate]) -> list[Candidate]:
        """Return each recipe at its smallest size, if that is still open, from the least estimated memory up."""
        memory = self._space.formula.memory
        return sorted(filter(self.is_open, map(self._space.leanest, recipes)), key=lambda c: memory(c).total)

    def safest(self) -> Candidate | None:
        """Return the fastest candidate that fits even if its estimate is far too low. It suits a last trial."""
        formula = self._space.formula
        recipes = self._space.recipes
        lean = self.lean_candidates(recipes)
        if recipes and self._ran_out >= _OOMS_BEFORE_THE_LEANEST:
            smallest = min(recipes, key=lambda recipe: formula.memory(self._space.leanest(recipe)).total)
            return next(iter(self.lean_candidates([*recipes, *self._space.leaner_forms(smallest)])), None)
        for doubt in _DOUBTS:
            ample = [candidate for candidate in lean if self._fits_with(doubt, candidate)]
            if ample:
                return min(ample, key=lambda candidate: formula.seconds(candidate).total)
        return next(iter(lean), None)

    def _fits_with(self, doubt: float, candidate: Candidate) -> bool:
        formula = self._space.formula
        floor = formula.floor_bytes(candidate)
        total = formula.memory(candidate).total + formula.padding_bytes(candidate)
        return floor + doubt * (total - floor) <= self._space.context.budget_bytes
