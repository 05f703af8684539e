"""The default sampler. Memory is predictable and speed is not, so it solves for memory and measures speed.

Each method gets one safe candidate. Then, for each micro-batch, the least recomputation that should fit is an edge.
The edges of the leader's recipe, and of those one knob away, are tried while one of them might be faster.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from autofit.predict import Predictor
from autofit.records.ranking import LEAST_TIE, best_index, choose, failures, screens_standing
from autofit.records.trial import Trial
from autofit.searching.choosing.calibration import Calibration
from autofit.searching.choosing.pruning import Pruner
from autofit.searching.space import Space
from autofit.spec.knobs import EXTRA_KNOBS, METHODS, RECIPE_KNOBS, Candidate

SCREENS = 12
"""For a method. The last two are kept for gains that are expected, not just possible."""
SCREENS_WHEN_BEHIND = 3
"""For a method that cannot win, and is searched only to show its best fit."""
NEEDED_GAIN = 0.05
"""A search is not complete while an untried candidate is expected to be faster by this much."""
_SAFE_SHARE = 0.85
"""Of the room above a recipe's fixed needs, for a first trial. Each failure applies it again."""
_MAX_ERRORS = 4
"""After so many failures that are not about memory, with no fit, a method is given up."""
_QUICK_SCREEN_SECONDS = 3
_WORTH_AN_OOM = 0.05
_LEAST_SURE_GAIN = 1.003
_VARIED = [knob for knob in RECIPE_KNOBS if knob != "method"]


class _Prospect(NamedTuple):
    candidate: Candidate
    expected: float
    possible: float
    """Gains over its method's leader, as logarithms of the speed."""


class Guided:
    def __init__(
        self,
        space: Space,
        prefer: str,
        predictor: Predictor,
        spare_seconds: Callable[[Candidate], float] = lambda _: math.inf,
    ) -> None:
        """`spare_seconds` gives what an optional screen would leave of the search's time. Negative means no room."""
        self._space, self._prefer, self._spare_seconds = space, prefer, spare_seconds
        self._calibration = Calibration(space, predictor)
        self._budget = space.context.budget_bytes * (1 - space.context.device.type.fragmentation)
        self.skipped_for_time: set[Candidate] = set()
        self._optional: set[Candidate] = set()
        """Of the latest proposals, those that a complete answer can do without."""

    def propose(self, trials: Sequence[Trial]) -> Candidate | None:
        return next(self._proposals(trials), None)

    def is_optional(self, proposed: Candidate) -> bool:
        return proposed in self._optional

    def still_needed(self, trials: Sequence[Trial]) -> list[Candidate]:
        return list(dict.fromkeys(each for each in self._proposals(trials) if not self.is_optional(each)))

    def propose_beside(self, trials: Sequence[Trial], first: Candidate, count: int) -> list[Candidate]:
        """A long warm-up would hold up all the others."""
        others = [each for each in dict.fromkeys(self._proposals(trials)) if each != first and not self._warm_up(each)]
        return [] if self._warm_up(first) else others[:count]

    def propose_extra(self, trials: Sequence[Trial]) -> Candidate | None:
        """For a sampler that leaves the extras alone."""
        self._observe(trials)
        leader, seen = choose(self._fits, self._prefer), {pair for trial in trials for pair in trial.knobs.items()}
        untried = (each for each, *_ in self._prospects(leader.candidate)) if leader else ()
        return next((c for c in untried if any(knob in EXTRA_KNOBS for knob, _ in c.knobs().items() - seen)), None)

    def propose_below(self, trials: Sequence[Trial], targets: Iterable[float]) -> Candidate | None:
        """For the frontier: the fastest untried candidate that should need no more than the first target it can."""
        self._observe(trials)
        recipes = {near: None for trial in self._fits for near in self._neighbours(trial.candidate.recipe)}
        edges = ([each for each in self._edges(recipes, target) if not self._warm_up(each)] for target in targets)
        return max(next(filter(None, edges), []), key=self._speed, default=None)

    def too_large(self, trials: Sequence[Trial], winner: Candidate) -> Trial | None:
        """The least hungry of the winner's other sizes that would be faster. A prediction, if none of them ran out."""
        self._observe(trials)
        needed, ran_out = self._calibration.needed_bytes, {t.candidate: t for t in failures(trials) if t.ran_out}
        sizes = [size for ladder in self._space.ladders(winner.recipe) for size in ladder]
        over = [*ran_out, *(size for size in sizes if needed(size) > self._space.context.budget_bytes)]
        faster = [c for c in over if c.method == winner.method and self._speed(c) > self._speed(winner) + LEAST_TIE]
        faster = [c for c in faster if not any(trial.candidate == c for trial in self._fits)]
        if (nearest := min(faster, key=lambda c: (c not in ran_out, needed(c)), default=None)) is None:
            return None
        predicted = {"evidence": "predicted", "outcome": "over_budget", "peak_bytes": int(needed(nearest))}
        return ran_out.get(nearest) or Trial.model_validate({"knobs": nearest.knobs(), **predicted})

    def _observe(self, trials: Sequence[Trial]) -> None:
        self._trials, self._fits, self._pruner = trials, screens_standing(trials), Pruner(self._space, trials)
        self._errors = [trial.candidate for trial in failures(trials) if not trial.ran_out]
        self._calibration.learn(trials)
        self._optional.clear()

    def _proposals(self, trials: Sequence[Trial]) -> Iterator[Candidate]:
        """The most pressing first."""
        self._observe(trials)
        leaders = {method: self._leader(method) for method in self._space.methods}
        # A fit for every method comes first: it shows which ones are worth refining, and a limit then misses none.
        for method in sorted(leaders, key=self._promise):
            yield from () if leaders[method] else self._first_fit(method)
        ranked = sorted(filter(None, leaders.values()), key=lambda leader: -self._speed(leader))
        ranked.sort(key=lambda leader: METHODS.index(leader.method) if self._prefer == "quality" else 0)
        prospects = {leader: self._prospects(leader) for leader in ranked}
        for leader in ranked if self._prefer == "speed" else ranked[:1]:
            behind = max(self._speed(ranked[0]) - self._speed(leader), 0)
            yield from self._improvements(leader, prospects[leader], behind)
        for leader in ranked[1:]:
            gains = [each for each, gain, _ in prospects[leader] if gain > 3 * LEAST_TIE and not self._warm_up(each)]
            left = max(SCREENS_WHEN_BEHIND - self._screens(leader.method), 0)
            yield from filter(self._take_as_optional, gains[:left])

    def _take_as_optional(self, candidate: Candidate) -> bool:
        """Return whether there is time for it."""
        self._optional.add(candidate)
        if self._spare_seconds(candidate) < 0:
            self.skipped_for_time.add(candidate)
            return False
        return True

    def _least_gain(self) -> float:
        """A gain inside a tie could not win. A slow screen must promise more, in proportion."""
        seconds = min(trial.training_seconds / (len(trial.timings) + 1) for trial in self._fits)
        return LEAST_TIE * max(seconds / _QUICK_SCREEN_SECONDS, 1)

    def _screens(self, method: str) -> int:
        return sum(trial.kind == "screen" and trial.candidate.method == method for trial in self._trials)

    def _speed(self, candidate: Candidate) -> float:
        return float(self._calibration.log_speeds(candidate)[0])

    def _warm_up(self, candidate: Candidate) -> float:
        return candidate.recipe.cost().warm_up_seconds(self._space.layers)

    def _promise(self, method: str) -> float:
        fastest = max(self._speed(self._space.leanest(each)) for each in self._space.recipes if each.method == method)
        return METHODS.index(method) if self._prefer == "quality" else -fastest

    def _best(self, candidates: list[Candidate]) -> Candidate:
        """By the calibration, which pools every timing: one alone is mostly noise."""
        speeds = [math.exp(self._speed(each)) for each in candidates]
        changes = [each.change_rank() for each in candidates]
        return candidates[best_index(speeds, changes, [-each for each in speeds], self._prefer, LEAST_TIE)]

    def _leader(self, method: str) -> Candidate | None:
        """Every neighbour of a candidate that warms up slowly would do so too, so such a one leads only if alone."""
        fits = [trial.candidate for trial in self._fits if trial.candidate.method == method]
        return self._best([each for each in fits if not self._warm_up(each)] or fits) if fits else None

    def _first_fit(self, method: str) -> Iterator[Candidate]:
        space, attempts = self._space, self._screens(method)
        errors = [error for error in self._errors if error.method == method]
        recipes = [recipe for recipe in space.recipes if recipe.method == method]
        if len(errors) >= _MAX_ERRORS:
            return
        if errors:  # Nothing says which knob is at fault, so change as many as can be.
            shared = {each: sum(a == b for e in errors for a, b in zip(each, e, strict=True)) for each in recipes}
            recipes = [recipe for recipe in recipes if shared[recipe] == min(shared.values())]
        floor = min(map(space.formula.floor_bytes, recipes))
        limit = floor + (self._budget - floor) * _SAFE_SHARE ** (attempts + 1)
        if attempts < _MAX_ERRORS and (edges := self._edges(recipes, limit)):
            yield self._best(edges)
            return
        # No method is said not to fit on a prediction: its smallest candidate runs, in each form that may need less.
        smallest = min(map(space.leanest, recipes), key=self._calibration.needed_bytes).recipe
        # Screens that led to a failed confirmation do not use up its turns.
        since = itertools.takewhile(lambda trial: trial.kind != "confirmation", reversed(self._trials))
        if sum(trial.kind == "screen" and trial.candidate.method == method for trial in since) < SCREENS:
            yield from self._pruner.lean_candidates([smallest, *space.leaner_forms(smallest)])[:1]

    def _improvements(self, leader: Candidate, prospects: list[_Prospect], behind: float) -> Iterator[Candidate]:
        """`behind` is how much this method's leader must gain to be the fastest of all."""
        left = SCREENS - self._screens(leader.method)
        least_gain = self._least_gain() + behind
        worth = [each for each, expected, possible in prospects if (possible if left > 2 else expected) > least_gain]
        worth.sort(key=self._turn_of)
        sure = self._with_less_recomputation(leader.method)
        worth = sure + worth if left == 1 else worth + sure
        needed = {
            each for each, expected, _ in prospects if expected > NEEDED_GAIN + behind and not self._warm_up(each)
        }
        owed = self._with_unmeasured_listed_value(prospects)
        in_time = (each for each in worth if each in needed or each in owed or self._take_as_optional(each))
        yield from itertools.islice(in_time, max(left, 0))
        yield from owed

    def _turn_of(self, candidate: Candidate) -> int:
        """A long warm-up waits for the quick trials, unless time would then run out."""
        if not (warm_up := self._warm_up(candidate)):
            return 0
        return -1 if self._spare_seconds(candidate) < warm_up / 2 else 1

    def _with_less_recomputation(self, method: str) -> list[Candidate]:
        """Such a change to the winner is a sure gain, also inside a tie."""
        winner = choose(self._fits, self._prefer)
        if winner is None or winner.candidate.method != method:
            return []
        own, seconds = winner.candidate, self._space.formula.seconds
        less = [each for each in self._edges([own.recipe], self._budget) if each.is_less_work_than(own)]
        return [c for c in less if not c.recompute or seconds(own).total > _LEAST_SURE_GAIN * seconds(c).total]

    def _with_unmeasured_listed_value(self, prospects: list[_Prospect]) -> list[Candidate]:
        """Every value that the user listed is measured once, whatever it promises. Return the next such candidate."""
        seen = {pair for trial in self._trials for pair in trial.knobs.items()}
        listed = {(knob, value) for knob in _VARIED if knob in self._space.named for value in self._space.choices[knob]}
        return [each for each, *_ in prospects if listed.intersection(each.knobs().items()) - seen][:1]

    def _prospects(self, leader: Candidate) -> list[_Prospect]:
        """The most promising first."""
        fitted = {pair for trial in self._fits for pair in trial.knobs.items()}
        broken = {
            pair for error in self._errors for pair in error.recipe.knobs().items() if pair[0] in _VARIED
        } - fitted
        margin, rank, found = 10 if self._prefer == "quality" else LEAST_TIE, leader.change_rank(), []
        limit = max(self._budget, 1.002 * self._calibration.needed_bytes(leader))  # What needs no more will fit too.
        recipes = self._neighbours(leader.recipe)
        likely = self._edges(recipes, limit)
        # A large gain is worth an OOM, even where it would take luck to fit.
        to_beat = max(map(self._speed, (leader, *likely))) + _WORTH_AN_OOM
        for each in (*likely, *(c for c in self._edges(recipes, limit, luck=2) if self._speed(c) > to_beat)):
            gains = self._calibration.log_speeds(each) - self._calibration.log_speeds(leader)
            gains += margin * ((each.change_rank() < rank) - (each.change_rank() > rank))
            if broken.isdisjoint(each.knobs().items()):
                found.append(
                    _Prospect(each, gains[0], gains.max() + 2 * self._calibration.spread_between(each, leader))
                )
        return sorted(found, key=lambda prospect: -prospect.expected - prospect.possible)

    def _neighbours(self, recipe: Candidate) -> list[Candidate]:
        return [recipe, *(each for knob in _VARIED for each in self._space.variations(recipe, knob))]

    def _edges(self, recipes: Iterable[Candidate], limit: float, luck: float = 0) -> list[Candidate]:
        ladders = (ladder for recipe in recipes for ladder in self._space.ladders(recipe))
        return list(dict.fromkeys(filter(None, (self._edge(ladder, limit, luck) for ladder in ladders))))

    def _edge(self, ladder: list[Candidate], limit: float, luck: float) -> Candidate | None:
        """The least recomputation that should fit, unless as little is known to. After an OOM, it bisects."""
        rung = bisect.bisect(ladder, limit, key=lambda size: self._calibration.needed_bytes(size, luck)) - 1
        tried = {ladder.index(c): self._pruner.has_fitted(c) for c in self._pruner.tried.intersection(ladder)}
        fitted = max((index for index, fits in tried.items() if fits and index <= rung), default=-1)
        failed = min((index for index, fits in tried.items() if not fits), default=len(ladder))
        if 0 <= fitted < failed <= rung:
            rung = (fitted + failed) // 2
        return next(filter(self._pruner.is_open, reversed(ladder[fitted + 1 : rung + 1])), None)
