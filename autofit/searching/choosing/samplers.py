"""The samplers behind one method: the trials so far in, the next candidate out."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autofit.records.ranking import screens_standing
from autofit.records.trial import Trial
from autofit.searching.choosing.guided import Guided
from autofit.searching.choosing.pruning import Pruner
from autofit.searching.history import quiet_study, tell
from autofit.searching.space import Space
from autofit.spec.knobs import RECIPE_KNOBS, Candidate

TPE_SCREENS = 40
_TPE_ASKS_PER_SCREEN = 30


class Sampler(Protocol):
    def propose(self, trials: Sequence[Trial]) -> Candidate | None:
        """A candidate of the space that is not among the trials, or None when the sampler is done."""

    def propose_beside(self, trials: Sequence[Trial], first: Candidate, count: int) -> list[Candidate]:
        """Up to `count` others, to run while the one just proposed does."""


class Grid:
    """Every candidate, whatever the earlier ones showed. Those that share a loaded model come together."""

    def __init__(self, space: Space) -> None:
        self._space, self._candidates = space, space.candidates()
        self._next: Candidate | None = None

    def propose(self, trials: Sequence[Trial]) -> Candidate | None:
        tried = {trial.candidate for trial in trials}
        if self._next is None or self._next in tried:
            self._next = next((candidate for candidate in self._candidates if candidate not in tried), None)
        return self._next

    def propose_beside(self, trials: Sequence[Trial], first: Candidate, count: int) -> list[Candidate]:
        taken = {first, *(trial.candidate for trial in trials)}
        return list(itertools.islice((each for each in self._space.candidates() if each not in taken), count))


class Tpe:
    """Optuna's sampler, with memory as a constraint. It proposes knobs freely, so each is moved to a real candidate."""

    def __init__(self, space: Space, guided: Guided, seed: int) -> None:
        self._space, self._guided = space, guided
        self._study = quiet_study(sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True))
        self._asked: dict[Candidate, optuna.Trial] = {}
        self._told = 0
        # None is no value to draw: it would favour the recipes that a knob does not apply to.
        used = {knob: dict.fromkeys(getattr(recipe, knob) for recipe in space.recipes) for knob in RECIPE_KNOBS}
        self._values = {knob: [value for value in values if value is not None] for knob, values in used.items()}
        self._distributions: dict[str, BaseDistribution] = {
            **{knob: CategoricalDistribution(values) for knob, values in self._values.items() if len(values) > 1},
            # By position, so that the sampler sees that sizes have an order.
            "micro_batch": IntDistribution(0, len(space.choices["micro_batch"]) - 1),
            "checkpoint_layers": IntDistribution(0, max(len(space.choices["checkpoint_layers"]) - 1, 0)),
        }

    def propose(self, trials: Sequence[Trial]) -> Candidate | None:
        for trial in trials[self._told :]:
            if trial.kind == "screen":
                asked = self._asked.pop(trial.candidate) if trial.candidate in self._asked else self._recall(trial)
                tell(self._study, asked, trial, self._space)
        self._told = len(trials)
        if not screens_standing(trials):  # Chance alone does not get to say that nothing fits.
            return self._guided.propose(trials)
        pruner, known = Pruner(self._space, trials), {trial.candidate: trial for trial in trials}
        if sum(trial.kind == "screen" for trial in trials) < TPE_SCREENS:
            for _ in range(_TPE_ASKS_PER_SCREEN):
                asked = self._study.ask(self._distributions)
                if pruner.is_open(candidate := self._nearest(asked.params)):
                    self._asked[candidate] = asked
                    return candidate
                tell(self._study, asked, known.get(candidate), self._space)
        return self._guided.propose_extra(trials)

    def propose_beside(self, trials: Sequence[Trial], first: Candidate, count: int) -> list[Candidate]:
        """Optuna steers away from the trials that it has been asked for and not yet told of."""
        if not screens_standing(trials):
            return self._guided.propose_beside(trials, first, count)
        others = dict.fromkeys(self.propose(trials) for _ in range(min(count, TPE_SCREENS)))
        return [candidate for candidate in others if candidate and candidate != first]

    def _recall(self, trial: Trial) -> optuna.Trial:
        """A trial that this sampler did not ask for: one from before a resume, say."""
        candidate, choices = trial.candidate, self._space.choices
        params = {k: v for k in self._distributions if (v := getattr(candidate, k)) in self._values.get(k, ())}
        for knob in ("micro_batch", "checkpoint_layers"):
            if getattr(candidate, knob) is not None:
                params[knob] = choices[knob].index(getattr(candidate, knob))
        self._study.enqueue_trial(params)
        return self._study.ask(self._distributions)

    def _nearest(self, params: dict[str, object]) -> Candidate:
        def distance(recipe: Candidate) -> int:
            differs = [k for k in params if k in self._values and getattr(recipe, k) not in (params[k], None)]
            return len(differs) + 100 * ("method" in differs)

        recipe, choices = min(self._space.recipes, key=distance), self._space.choices
        depths = 1 if recipe.checkpointing == "none" else len(choices["checkpoint_layers"])
        rows, depth = (int(str(params[knob])) for knob in ("micro_batch", "checkpoint_layers"))
        sizes = self._space.sizes(recipe)  # The host may lack room for the last ones' offloaded checkpoints.
        return sizes[min(rows * depths + min(depth, depths - 1), len(sizes) - 1)]


def make_sampler(name: str, space: Space, guided: Guided, seed: int) -> Sampler:
    if name == "grid":
        return Grid(space)
    return Tpe(space, guided, seed) if name == "tpe" else guided
