"""The default sampler. It tries whatever promises the most gain over the leader, given the chance that it fits."""

import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from autofit.knobs import EXTRA_KNOBS, METHODS, RECIPE_KNOBS, Candidate, Value
from autofit.records.ranking import TIE, best_of_each_method, choose, failures, screens_standing, speed
from autofit.records.trial import Trial
from autofit.searching.pruning import Pruner
from autofit.searching.space import Space
from autofit.searching.surrogate import Array, Prior, Surrogate, normal_cdf

SCREENS_PER_METHOD = 12
SCREENS_WHILE_PREDICTED = 6
"""For as long as the trials bear the prediction out."""
SCREENS_KEPT_FOR_COMPARISONS = 2
MAX_EXTRA_SCREENS = 6
WIDEST_ROUND = 16
"""Beyond it, choosing the candidates takes longer than screening them side by side saves."""
MAX_ERRORS = 4
"""After this many failures that are not about memory, with no fit, a method is given up."""
WORTH_A_TRIAL = {"cuda": 0.002, "cpu": 0.015}
"""The least expected gain in speed; a CPU's timing is so noisy that a smaller one could not be seen."""
QUICK_SCREEN_SECONDS = 3
"""A screen that trains for longer must promise more, in proportion."""
WORTH_A_TRIAL_OUT_OF_THE_RACE = 0.05
SCREENS_OUT_OF_THE_RACE = 4
"""For a method that is far behind, and is searched only to show its best fit."""
FAINT_CHANCE = 0.02
SLOWEST_ON_THE_FRONTIER = 4
"""A point this many times slower than the leader is not worth its trial."""

_VARIED_KNOBS = tuple(knob for knob in RECIPE_KNOBS if knob != "method" and knob not in EXTRA_KNOBS)
_TWINS: dict[Value, Value] = {"reentrant": "non-reentrant", "adamw_bnb_8bit": "paged_adamw_8bit"}
_TWINS |= {twin: value for value, twin in _TWINS.items()}
"""Pairs with no known order, in memory or in speed. If the leader has one of a pair, the other is measured too."""


class Guided:
    def __init__(self, space: Space, prefer: str, prior: Prior | None = None) -> None:
        self._space, self._prefer = space, prefer
        self._surrogate = Surrogate(space, prior)
        self._recipes = {method: [r for r in space.recipes if r.method == method] for method in space.methods}
        self._settled: dict[str, Candidate | None] = {}
        """The leader that each finished method ended with. The method reopens if that one falls."""
        self._observe([])
        self._methods = sorted(space.methods, key=METHODS.index if prefer == "quality" else self._hoped_for_seconds)

    def propose(self, trials: Sequence[Trial]) -> Candidate | None:
        self._observe(trials)
        # A fit for every method comes first: it shows which ones are worth refining, and a limit then misses none.
        for method in self._methods:
            if self._leader(method) is None and self._settled.get(method, "open") is not None:
                if candidate := self._find_a_fit(method):
                    return candidate
                self._settled[method] = None
        for trial in sorted(best_of_each_method(trials, self._prefer).values(), key=self._place_in_the_race):
            leader = trial.candidate
            if self._settled.get(leader.method) != leader:
                if candidate := self._improve(leader):
                    return candidate
                self._settled[leader.method] = leader
        return self._try_extras()

    def propose_beside(self, trials: Sequence[Trial], first: Candidate, count: int) -> list[Candidate]:
        """What would come next if each trial turned out as expected."""
        settled, imagined, chosen = dict(self._settled), list(trials), [first]
        while len(chosen) < min(count + 1, WIDEST_ROUND):
            imagined.append(self._surrogate.expected_trial(chosen[-1]))
            candidate = self.propose(imagined)
            # The extras belong on a leader that is real, and a compilation would hold up all the others.
            if not candidate or candidate.compile != first.compile or self._is_extra(candidate) > self._is_extra(first):
                break
            chosen.append(candidate)
        self._settled = settled
        return chosen[1:]

    def _is_extra(self, candidate: Candidate) -> bool:
        return candidate.recipe not in self._recipes[candidate.method]

    def propose_extra(self, trials: Sequence[Trial]) -> Candidate | None:
        self._observe(trials)
        return self._try_extras()

    def propose_below(self, trials: Sequence[Trial], targets: Iterable[float]) -> Candidate | None:
        """For the frontier: the fastest untried candidate that should need no more than the first target it can."""
        self._observe(trials)
        seeds = [trial.candidate.recipe for trial in self._fitted]
        pool = self._pool([*seeds, *(lean.recipe for lean in self._pruner.lean_candidates(self._space.recipes)[:1])])
        if not pool:
            return None
        forecast = self._surrogate.forecast(pool)
        is_usable = forecast.log_speed > np.log(max(map(speed, self._fitted), default=1) / SLOWEST_ON_THE_FRONTIER)
        for target in targets:
            chance = forecast.chance_within(target) * is_usable
            if chance.max() > 0.5:
                return pool[int(np.argmax(np.where(chance > 0.5, forecast.log_speed, -np.inf)))]
        return None

    def _observe(self, trials: Sequence[Trial]) -> None:
        self._trials, self._fitted = trials, screens_standing(trials)
        self._errors = [trial.candidate for trial in failures(trials) if not trial.ran_out]
        self._pruner = Pruner(self._space, trials)
        self._surrogate.learn(trials)

    def _leader(self, method: str | None = None) -> Candidate | None:
        best = choose([trial for trial in self._fitted if method in (None, trial.candidate.method)], self._prefer)
        return best.candidate if best else None

    def _place_in_the_race(self, trial: Trial) -> float:
        return METHODS.index(trial.candidate.method) if self._prefer == "quality" else -speed(trial)

    def _screened(self, method: str) -> list[Candidate]:
        return [t.candidate for t in self._trials if t.kind == "screen" and t.candidate.method == method]

    def _hoped_for_seconds(self, method: str) -> float:
        recipes = self._promising_recipes(method)
        return self._space.formula.seconds(self._space.leanest(recipes[0])).total

    def _promising_recipes(self, method: str) -> list[Candidate]:
        """Where to look besides around the leader: the fastest recipe likely to fit, and the smallest."""
        lean = self._pruner.lean_candidates(self._recipes[method])
        if not lean:
            return []
        forecast = self._surrogate.forecast(lean)
        score = forecast.log_speed + 2 * np.log(self._chance(lean, forecast.chance_within(self._budget)))
        return [lean[int(np.argmax(score))].recipe, lean[0].recipe]

    @property
    def _budget(self) -> int:
        return self._space.context.budget_bytes

    def _find_a_fit(self, method: str) -> Candidate | None:
        screened = self._screened(method)
        if sum(error.method == method for error in self._errors) >= MAX_ERRORS:
            return None
        pool = self._pool(self._promising_recipes(method))
        if pool and len(screened) < SCREENS_PER_METHOD // 2:
            forecast = self._surrogate.forecast(pool)
            chance = self._chance(pool, forecast.chance_within(self._budget))
            # Each failure makes the next choice more careful.
            best = int(np.argmax(forecast.log_speed + (1 + len(screened)) * np.log(chance)))
            if chance[best] > FAINT_CHANCE:
                return pool[best]
        return self._last_resort(method, screened)

    def _last_resort(self, method: str, screened: list[Candidate]) -> Candidate | None:
        """No method is said not to fit on an estimate: its smallest candidate runs, in each checkpointing mode."""
        space, needed = self._space, self._surrogate.needed_bytes
        broken = {error.recipe for error in self._errors}
        smallest = sorted(
            (space.leanest(recipe) for recipe in self._recipes[method] if recipe not in broken),
            key=lambda candidate: (needed(candidate), space.formula.seconds(candidate).total),
        )
        forms = [each.recipe for each in smallest[:1]]
        for knob in ("checkpointing", "offload", "kernels", "allocator"):
            forms += [each for recipe in forms[:1] for each in space.variations(recipe, knob)]
        if hopeless := self._pruner.lean_candidates(forms):
            return max(hopeless, key=lambda candidate: candidate.checkpointing != "none")
        pool = self._pool([*self._promising_recipes(method), *forms[:1]])
        if not pool or len(screened) >= SCREENS_PER_METHOD:
            return None
        chance = self._chance(pool, self._surrogate.forecast(pool).chance_within(self._budget))
        return pool[int(np.argmax(chance))] if chance.max() > FAINT_CHANCE else None

    def _improve(self, leader: Candidate) -> Candidate | None:
        screened = self._screened(leader.method)
        plain = set(self._recipes[leader.method])
        spent = sum(candidate.recipe in plain for candidate in screened)
        owed = self._owed_comparison(leader)
        most, kept = SCREENS_PER_METHOD, SCREENS_KEPT_FOR_COMPARISONS
        if self._surrogate.prior_holds:  # What the user listed comes before a twin, and is owed past the limit too.
            listed = self._owed_comparison(leader, with_twins=False)
            most, kept = SCREENS_WHILE_PREDICTED, max(self._listed_and_unseen(leader), 1)
            owed = listed or (owed if spent < most else None)
        if owed and spent >= most - kept:
            return owed
        seeds = [leader.recipe, *self._promising_recipes(leader.method)]
        pool = self._pool(seeds, also=[candidate.recipe for candidate in screened])
        # A leader that fell after its screen leaves a gap that the screens so far took for filled.
        fallen = sum(trial.kind in ("retiming", "confirmation") for trial in failures(self._trials))
        may_try_plain = spent < most + 2 * fallen
        may_try_extra = len(screened) - spent < MAX_EXTRA_SCREENS
        pool = [candidate for candidate in pool if (may_try_plain if candidate.recipe in plain else may_try_extra)]
        if pool:
            gains = self._expected_gains(leader, pool)
            if gains.max() > self._least_gain(leader, len(screened)):
                # Among near equals, stay with the model that is loaded.
                reloads = np.array([candidate.loading != screened[-1].loading for candidate in pool])
                return pool[int(np.argmax(gains * np.where(reloads, 0.7, 1)))]
        return owed or self._less_recomputation(leader, pool)

    def _less_recomputation(self, leader: Candidate, pool: list[Candidate]) -> Candidate | None:
        """Less recomputation is a sure gain, even where it is too small to stand out from the noise of the timings."""
        layers = self._space.layers
        recipes = leader.recipe, leader.recipe.changed(checkpointing="none")
        less = [
            candidate
            for candidate in pool
            if candidate.recipe in recipes
            and candidate.micro_batch == leader.micro_batch
            and leader.checkpointed(layers) - candidate.checkpointed(layers) >= layers / 12
        ]
        if not less or not self._is_in_the_race(leader):
            return None
        nearest = max(less, key=lambda candidate: candidate.checkpointed(layers))
        return nearest if self._surrogate.forecast([nearest]).chance_within(self._budget)[0] > 0.15 else None

    def _least_gain(self, leader: Candidate, screens: int) -> float:
        if self._is_in_the_race(leader):
            seconds = statistics.median(t.training_seconds / max(len(t.timings), 1) for t in self._fitted)
            return WORTH_A_TRIAL[self._space.context.device.kind] * max(seconds / QUICK_SCREEN_SECONDS, 1)
        # Past its few screens, only a gain that would bring it back into the race counts.
        return WORTH_A_TRIAL_OUT_OF_THE_RACE * (1 if screens < SCREENS_OUT_OF_THE_RACE else 3)

    def _is_in_the_race(self, leader: Candidate) -> bool:
        if self._prefer == "quality":
            return leader == self._leader()
        own = max(speed(trial) for trial in self._fitted if trial.candidate.method == leader.method)
        return own > 0.9 * max(map(speed, self._fitted))

    def _owed_comparison(self, leader: Candidate, with_twins: bool = True) -> Candidate | None:
        """Every value that the user listed, and the twin of the leader's own, is measured once whatever it promises."""
        for knob in _VARIED_KNOBS:
            twin = _TWINS.get(getattr(leader, knob)) if with_twins and self._is_in_the_race(leader) else None
            seen = {getattr(trial.candidate, knob) for trial in self._trials}
            seen_in_method = {getattr(candidate, knob) for candidate in self._screened(leader.method)}
            for recipe in self._space.variations(leader.recipe, knob):
                value = getattr(recipe, knob)
                is_owed = (knob in self._space.named and value not in seen) or value == twin
                if is_owed and value not in seen_in_method and (candidate := self._comparable(leader, recipe)):
                    return candidate
        return None

    def _listed_and_unseen(self, leader: Candidate) -> int:
        return sum(
            all(getattr(trial.candidate, knob) != getattr(recipe, knob) for trial in self._trials)
            for knob in _VARIED_KNOBS
            if knob in self._space.named
            for recipe in self._space.variations(leader.recipe, knob)
        )

    def _comparable(self, leader: Candidate, recipe: Candidate) -> Candidate | None:
        """The recipe at the leader's sizes, so that one knob differs, or else where it is likeliest to fit."""
        pool = list(filter(self._pruner.is_open, self._space.sizes(recipe)))
        if not pool:
            return None
        chance = self._surrogate.forecast(pool).chance_within(self._budget)
        sizes = leader.micro_batch, leader.checkpoint_layers
        same = np.array([(candidate.micro_batch, candidate.checkpoint_layers) == sizes for candidate in pool])
        return pool[int(np.argmax(chance + 0.7 * same))]

    def _try_extras(self) -> Candidate | None:
        if (leader := self._leader()) is None:
            return None
        for knob in sorted(EXTRA_KNOBS, key=lambda knob: knob == "compile"):
            seen = {getattr(trial.candidate, knob) for trial in self._trials}
            for recipe in self._space.variations(leader.recipe, knob):
                pool = list(filter(self._pruner.is_open, self._space.sizes(recipe)))
                if pool and getattr(recipe, knob) not in seen:
                    self._settled.pop(leader.method, None)  # What it frees may be worth spending.
                    return pool[int(np.argmax(self._expected_gains(leader, pool)))]
        return None

    def _expected_gains(self, leader: Candidate, pool: list[Candidate]) -> Array:
        forecast = self._surrogate.forecast([leader, *pool])
        rank = leader.change_rank()
        # A tie goes to the least change to learning, and with prefer=quality so does everything else.
        margin = 10.0 if self._prefer == "quality" else TIE
        ranks = [candidate.recipe.change_rank() for candidate in pool]
        lead = forecast.log_speed[1:] - forecast.log_speed[0]
        lead += margin * np.array([(other < rank) - (other > rank) for other in ranks])
        spread = forecast.speed_spread[1:]
        gain = lead * normal_cdf(lead / spread) + spread * np.exp(-((lead / spread) ** 2) / 2) / np.sqrt(2 * np.pi)
        chance = self._chance(pool, forecast.chance_within(self._budget)[1:])
        return np.maximum(gain, 1e-9) * chance**1.5 * (chance > FAINT_CHANCE)  # An OOM teaches less than a fit.

    def _chance(self, pool: Sequence[Candidate], fits: Array) -> Array:
        """The chance of fitting, lowered for knob values that have so far been seen only in errors."""
        for error in self._errors:
            suspects = [
                (knob, getattr(error, knob))
                for knob in RECIPE_KNOBS
                if not any(getattr(trial.candidate, knob) == getattr(error, knob) for trial in self._fitted)
            ]
            if suspects:
                shared = np.array([sum(getattr(c, knob) == value for knob, value in suspects) for c in pool])
                fits = fits * (1.01 - shared / len(suspects)) ** (1 if self._fitted else 0.25)
        return fits

    def _pool(self, seeds: Iterable[Candidate], also: Iterable[Candidate] = ()) -> list[Candidate]:
        """The open sizes of the seeds, of every recipe one knob away from them, and of `also`."""
        recipes = dict.fromkeys(seeds)
        for seed in list(recipes):
            recipes |= dict.fromkeys(each for knob in _VARIED_KNOBS for each in self._space.variations(seed, knob))
        recipes |= dict.fromkeys(also)
        return [size for recipe in recipes for size in self._space.sizes(recipe) if self._pruner.is_open(size)]
