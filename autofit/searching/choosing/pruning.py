"""What earlier trials rule out."""

from collections import defaultdict
from collections.abc import Sequence

from autofit.records.ranking import failures, inexact_in, standing
from autofit.records.trial import Trial
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate


class Pruner:
    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self._space = space
        self.tried = {trial.candidate for trial in trials}
        self.has_fitted = {trial.candidate for trial in standing(trials)}.__contains__
        self._too_large: dict[Candidate, list[Candidate]] = defaultdict(list)
        self._broken: set[Candidate] = set()
        self._unloadable: set[object] = set()
        self._is_inexact = inexact_in(trials) if any(trial.inexact for trial in trials) else None
        for trial in (trial for trial in failures(trials) if not trial.inexact):
            failed = trial.candidate
            if not trial.ran_out:
                self._broken.add(failed.recipe)
            elif trial.phase == "load":
                self._unloadable.add(failed.loading)
            else:
                self._too_large[failed.recipe].append(failed)
                # Not the other checkpointing mode, though: either can be the one that needs less.
                self._too_large[failed.recipe.changed(checkpointing="none")].append(failed)
        # An error that struck one size only, while another size ran, does not condemn the recipe.
        self._broken -= {trial.candidate.recipe for trial in trials if trial.fits}

    def is_open(self, candidate: Candidate) -> bool:
        """Whether a trial of it could still tell us something."""
        recipe = candidate.recipe
        if candidate in self.tried or recipe in self._broken or candidate.loading in self._unloadable:
            return False
        if self._is_inexact and self._is_inexact(candidate.knobs()):
            return False
        return not any(self._needs_no_less(candidate, failed) for failed in self._too_large.get(recipe, ()))

    def _needs_no_less(self, candidate: Candidate, failed: Candidate) -> bool:
        # A whole batch at once holds no earlier gradients, so it may fit where a smaller micro-batch did not.
        saves_gradients = candidate.accumulation == 1 < failed.accumulation and self._gradients_matter(
            candidate, failed
        )
        checkpoints_more = candidate.checkpointed(self._space.layers) > failed.checkpointed(self._space.layers)
        return candidate.micro_batch >= failed.micro_batch and not checkpoints_more and not saves_gradients

    def _gradients_matter(self, whole: Candidate, split: Candidate) -> bool:
        """Adapters' gradients, say, are far too small to pay for the extra rows."""
        before, after = map(self._space.formula.memory, (split, whole))
        return 3 * before.gradients > after.activations - before.activations

    def lean_candidates(self, recipes: Sequence[Candidate]) -> list[Candidate]:
        """Each recipe at its smallest size, if that is still open, from the least estimated memory up."""
        memory = self._space.formula.memory
        return sorted(filter(self.is_open, map(self._space.leanest, recipes)), key=lambda c: memory(c).total)

    def safest(self) -> Candidate | None:
        """For when one trial is all that is left: the fastest that fits even if its estimate is far too low."""
        formula, lean = self._space.formula, self.lean_candidates(self._space.recipes)
        for doubt in (2.5, 1.3):
            ample = [candidate for candidate in lean if self._fits_with(doubt, candidate)]
            if ample:
                return min(ample, key=lambda candidate: formula.seconds(candidate).total)
        return next(iter(lean), None)

    def _fits_with(self, doubt: float, candidate: Candidate) -> bool:
        floor, total = self._space.formula.floor_bytes(candidate), self._space.formula.memory(candidate).total
        total += self._space.formula.padding_bytes(candidate)
        return floor + doubt * (total - floor) <= self._space.context.budget_bytes
