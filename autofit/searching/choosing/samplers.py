"""The samplers behind one method: the trials so far in, the next candidate out."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autofit.records.ranking import screens_standing, speed
from autofit.records.study import memory_constraint, quiet_study
from autofit.records.trial import Trial
from autofit.searching.choosing.guided import Guided
from autofit.searching.choosing.pruning import Pruner
from autofit.searching.space import Space
from autofit.spec.knobs import RECIPE_KNOBS, Candidate, Value

TPE_SCREENS = 40
_TPE_ASKS_PER_SCREEN = 30
_DRAWN_BY_POSITION = ("micro_batch", "checkpoint_layers")
"""These are drawn as positions among their choices, so that the sampler sees that sizes have an order."""


class Sampler(Protocol):
    def propose(self, trials: Sequence[Trial]) -> Candidate | None:
        """Return a candidate of the space that is not among the trials, or None when the sampler is done."""

    def propose_beside(self, trials: Sequence[Trial], first: Candidate, count: int) -> list[Candidate]:
        """Return up to `count` other candidates, to run while the one just proposed does."""


class Grid:
    """Tries every candidate, whatever the earlier ones showed. Those that share a loaded model come together."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._candidates = space.candidates()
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
        self._space = space
        self._guided = guided
        self._study = quiet_study(sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True))
        self._asked: dict[Candidate, optuna.Trial] = {}
        self._told = 0
        """How many of the search's trials Optuna has heard of."""
        self._values: dict[str, list[Value]] = {}
        self._distributions: dict[str, BaseDistribution] = {}
        for knob in RECIPE_KNOBS:
            used = dict.fromkeys(getattr(recipe, knob) for recipe in space.recipes)
            # None is no value to draw: it would favour the recipes that a knob does not apply to.
            self._values[knob] = [value for value in used if value is not None]
            if len(self._values[knob]) > 1:
                self._distributions[knob] = CategoricalDistribution(self._values[knob])
        for knob in _DRAWN_BY_POSITION:
            self._distributions[knob] = IntDistribution(0, max(len(space.choices[knob]) - 1, 0))

    def propose(self, trials: Sequence[Trial]) -> Candidate | None:
        self._catch_up(trials)
        if not screens_standing(trials):  # Chance alone does not get to say that nothing fits.
            return self._guided.propose(trials)
        has_screens_left = sum(trial.kind == "screen" for trial in trials) < TPE_SCREENS
        if has_screens_left and (drawn := self._draw(trials)):
            return drawn
        return self._guided.propose_extra(trials)

    def propose_beside(self, trials: Sequence[Trial], first: Candidate, count: int) -> list[Candidate]:
        if not screens_standing(trials):
            return self._guided.propose_beside(trials, first, count)
        # Optuna steers away from the trials that it has been asked for and not yet told of.
        others = dict.fromkeys(self.propose(trials) for _ in range(min(count, TPE_SCREENS)))
        return [candidate for candidate in others if candidate and candidate != first]

    def _catch_up(self, trials: Sequence[Trial]) -> None:
        """Tell Optuna of the screens that have ended since the last proposal."""
        for trial in trials[self._told :]:
            if trial.kind == "screen":
                asked = self._asked.pop(trial.candidate, None) or self._ask_for(trial.candidate)
                self._tell(asked, trial)
        self._told = len(trials)

    def _draw(self, trials: Sequence[Trial]) -> Candidate | None:
        """Ask until a draw is worth a trial. The others are answered from what is known."""
        pruner = Pruner(self._space, trials)
        known = {trial.candidate: trial for trial in trials}
        for _ in range(_TPE_ASKS_PER_SCREEN):
            asked = self._study.ask(self._distributions)
            candidate = self._nearest(asked.params)
            if pruner.is_open(candidate):
                self._asked[candidate] = asked
                return candidate
            self._tell(asked, known.get(candidate))
        return None

    def _tell(self, asked: optuna.Trial, trial: Trial | None) -> None:
        """Answer a draw. With no trial, the candidate was ruled out by another's failure."""
        asked.set_constraint("memory", memory_constraint(trial, self._space.context.budget_bytes))
        self._study.tell(asked, speed(trial) if trial else 0.0)

    def _ask_for(self, candidate: Candidate) -> optuna.Trial:
        """Make Optuna draw a candidate that it did not choose, such as one from before a resume."""
        params: dict[str, Value] = {}
        for knob, value in candidate.knobs().items():
            if knob in _DRAWN_BY_POSITION:
                params[knob] = self._space.choices[knob].index(value)
            elif knob in self._distributions and value in self._values[knob]:
                params[knob] = value
        self._study.enqueue_trial(params)
        return self._study.ask(self._distributions)

    def _nearest(self, params: dict[str, Any]) -> Candidate:
        """Return the candidate of the space that is most like a draw. The method outweighs every other knob."""

        def distance(recipe: Candidate) -> tuple[bool, int]:
            drawn = [knob for knob in params if knob in self._values]
            differing = [knob for knob in drawn if getattr(recipe, knob) not in (params[knob], None)]
            return "method" in differing, len(differing)

        recipe = min(self._space.recipes, key=distance)
        depths = 1 if recipe.checkpointing == "none" else len(self._space.choices["checkpoint_layers"])
        position = params["micro_batch"] * depths + min(params["checkpoint_layers"], depths - 1)
        sizes = self._space.sizes(recipe)
        return sizes[min(position, len(sizes) - 1)]  # The host may lack room for the last ones' offloaded checkpoints.


def make_sampler(name: str, space: Space, guided: Guided, seed: int) -> Sampler:
    if name == "grid":
        return Grid(space)
    if name == "tpe":
        return Tpe(space, guided, seed)
    return guided
