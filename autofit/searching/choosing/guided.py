"""The default sampler. Memory is predictable and speed is not, so it solves for memory and measures speed.

Each method gets one safe candidate. Then, for each micro-batch, the least recomputation that should fit is an *edge*.
The edges of the leader's recipe, and of those one knob away, are tried while one of them might be faster.
Speeds are logarithms throughout, so a difference of 0.05 is a gain of about 5%.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from autofit.predict import Predictor
from autofit.records.ranking import LEAST_TIE, best_index, choose, failures, screens_standing
from autofit.records.trial import Outcome, Trial
from autofit.searching.choosing.calibration import Calibration
from autofit.searching.choosing.pruning import Pruner
from autofit.searching.space import Space, knobs_apart
from autofit.spec.knobs import EXTRA_KNOBS, METHODS, RECIPE_KNOBS, Candidate, Value

SCREENS = 12
"""The most screens that one method gets."""
_LAST_SCREENS = 2
"""So many of them are kept for gains that are expected, and not just possible."""
SCREENS_WHEN_BEHIND = 3
"""The most screens for a method that cannot win, and is searched only to show its best fit."""
NEEDED_GAIN = 0.05
"""A search is not complete while an untried candidate is expected to be faster by this much."""
_SAFE_SHARE = 0.85
"""A first trial aims at this share of the room above its recipe's fixed needs. Each failure applies it again."""
_MAX_ERRORS = 4
"""A method with no fit is given up after so many failures that are not about memory."""
_QUICK_SCREEN_SECONDS = 3
_WORTH_AN_OOM = 0.05
"""A candidate that would need luck to fit is tried if it promises this much more than any other."""
_LEAST_SURE_GAIN = 1.003
_OUTWEIGHS_ANY_SPEED = 10
_VARIED = [knob for knob in RECIPE_KNOBS if knob != "method"]


class _Prospect(NamedTuple):
    """An untried candidate, with its gain over the leader of its method."""

    candidate: Candidate
    expected_gain: float
    possible_gain: float


class Guided:
    def __init__(
        self,
        space: Space,
        prefer: str,
        predictor: Predictor,
        spare_seconds: Callable[[Candidate], float] = lambda _: math.inf,
        keeps_announced_time: Callable[[Candidate], bool] = lambda _: True,
    ) -> None:
        """`spare_seconds` gives what an optional screen would leave of the search's time. Negative means no room."""
        self._space = space
        self._prefer = prefer
        self._spare_seconds = spare_seconds
        self._keeps_announced_time = keeps_announced_time
        self._calibration = Calibration(space, predictor)
        self._budget = space.context.budget_bytes * (1 - space.context.device.type.fragmentation)
        self.skipped_for_time: set[Candidate] = set()
        self.gave_up_a_gain = False
        """Whether the latest proposals left out a large expected gain, to keep the time that was announced."""
        self._optional: set[Candidate] = set()
        """The latest proposals that a complete answer can do without."""

    def propose(self, trials: Sequence[Trial]) -> Candidate | None:
        return next(self._proposals(trials), None)

    def is_optional(self, proposed: Candidate) -> bool:
        return proposed in self._optional

    def still_needed(self, trials: Sequence[Trial]) -> list[Candidate]:
        return list(dict.fromkeys(each for each in self._proposals(trials) if not self.is_optional(each)))

    def propose_beside(self, trials: Sequence[Trial], first: Candidate, count: int) -> list[Candidate]:
        proposals = dict.fromkeys(self._proposals(trials))
        # A long warm-up would hold up all the others, so such a candidate runs alone.
        if self._warm_up(first):
            return []
        return [each for each in proposals if each != first and not self._warm_up(each)][:count]

    def propose_extra(self, trials: Sequence[Trial]) -> Candidate | None:
        """Return the leader with an untried value of an extra knob, for a sampler that leaves those alone."""
        self._observe(trials)
        leader = choose(self._fits, self._prefer)
        if leader is None:
            return None
        tried = _values_in(trials)
        for prospect in self._prospects(leader.candidate):
            untried = prospect.candidate.knobs().items() - tried
            if any(knob in EXTRA_KNOBS for knob, _ in untried):
                return prospect.candidate
        return None

    def propose_below(self, trials: Sequence[Trial], limits: Iterable[float]) -> Candidate | None:
        """Return a point for the frontier: the fastest untried candidate within the first limit that has any."""
        self._observe(trials)
        recipes = dict.fromkeys(near for trial in self._fits for near in self._neighbours(trial.candidate.recipe))
        for limit in limits:
            if edges := [each for each in self._edges(recipes, limit) if not self._warm_up(each)]:
                return max(edges, key=self._speed)
        return None

    def too_large(self, trials: Sequence[Trial], winner: Candidate) -> Trial | None:
        """Return the smallest candidate that would be faster than the winner, and does not fit.

        It is a trial that ran out if there is one, and otherwise a prediction for another size of the winner.
        """
        self._observe(trials)
        needed_bytes = self._calibration.needed_bytes
        fitted = {trial.candidate for trial in self._fits}

        def would_win(candidate: Candidate) -> bool:
            is_rival = candidate.method == winner.method and candidate not in fitted
            return is_rival and self._speed(candidate) > self._speed(winner) + LEAST_TIE

        ran_out = {trial.candidate: trial for trial in failures(trials) if trial.ran_out}
        if measured := list(filter(would_win, ran_out)):
            return ran_out[min(measured, key=needed_bytes)]
        sizes = [size for ladder in self._space.ladders(winner.recipe) for size in ladder]
        over_budget = [size for size in sizes if needed_bytes(size) > self._space.context.budget_bytes]
        nearest = min(filter(would_win, over_budget), key=needed_bytes, default=None)
        if nearest is None:
            return None
        peak_bytes = int(needed_bytes(nearest))
        return Trial(knobs=nearest.knobs(), evidence="predicted", outcome=Outcome.OVER_BUDGET, peak_bytes=peak_bytes)

    def _observe(self, trials: Sequence[Trial]) -> None:
        self._trials = trials
        self._fits = screens_standing(trials)
        self._errors = [trial.candidate for trial in failures(trials) if not trial.ran_out]
        self._pruner = Pruner(self._space, trials)
        self._calibration.learn(trials)
        self._optional.clear()
        self.gave_up_a_gain = False

    def _proposals(self, trials: Sequence[Trial]) -> Iterator[Candidate]:
        """Yield the candidates that are worth a screen, the most pressing first."""
        self._observe(trials)
        leader_of = {method: self._leader(method) for method in self._space.methods}
        # A fit for every method comes first: it shows which ones are worth refining, and a limit then misses none.
        for method in sorted(leader_of, key=self._method_rank):
            if leader_of[method] is None and (first := self._first_fit(method)):
                yield first

        leaders = [leader for leader in leader_of.values() if leader]
        if self._prefer == "quality":
            leaders.sort(key=lambda leader: METHODS.index(leader.method))
            may_win = leaders[:1]
        else:
            leaders.sort(key=self._speed, reverse=True)
            may_win = leaders
        prospects = {leader: self._prospects(leader) for leader in leaders}
        for leader in may_win:
            behind = max(self._speed(leaders[0]) - self._speed(leader), 0)
            yield from self._improvements(leader, prospects[leader], behind)
        for leader in leaders[1:]:
            yield from self._improvements_to_show(leader, prospects[leader])

    def _take_as_optional(self, candidate: Candidate) -> bool:
        """Mark a proposal as optional, and return whether there is time for it."""
        self._optional.add(candidate)
        if self._spare_seconds(candidate) < 0:
            self.skipped_for_time.add(candidate)
            return False
        return True

    def _least_gain(self) -> float:
        """Return the gain that is worth a screen. One inside a tie could not win, and a slow screen needs more."""
        seconds = min(trial.training_seconds / (len(trial.timings) + 1) for trial in self._fits)
        return LEAST_TIE * max(seconds / _QUICK_SCREEN_SECONDS, 1)

    def _speed(self, candidate: Candidate) -> float:
        return float(self._calibration.log_speeds(candidate)[0])

    def _warm_up(self, candidate: Candidate) -> float:
        return candidate.recipe.cost().warm_up_seconds(self._space.layers)

    def _method_rank(self, method: str) -> float:
        """Return a lower number for a method that is more likely to win."""
        if self._prefer == "quality":
            return METHODS.index(method)
        return -max(self._speed(self._space.leanest(recipe)) for recipe in self._space.recipes_of(method))

    def _best(self, candidates: list[Candidate]) -> Candidate:
        """Choose by the calibration, which pools every timing. One timing alone is mostly noise."""
        speeds = [math.exp(self._speed(each)) for each in candidates]
        changes = [each.change_rank() for each in candidates]
        slowness = [-each for each in speeds]
        return candidates[best_index(speeds, changes, costs=slowness, prefer=self._prefer, tie=LEAST_TIE)]

    def _leader(self, method: str) -> Candidate | None:
        fits = [trial.candidate for trial in self._fits if trial.candidate.method == method]
        if not fits:
            return None
        # Every neighbour of a candidate that warms up slowly would do so too, so it leads only if no other fits.
        quick = [each for each in fits if not self._warm_up(each)]
        return self._best(quick or fits)

    def _first_fit(self, method: str) -> Candidate | None:
        """Return a candidate that is likely to fit, for a method that has no fit yet."""
        errors = [error for error in self._errors if error.method == method]
        if len(errors) >= _MAX_ERRORS:
            return None
        recipes = _least_like(errors, self._space.recipes_of(method))
        attempts = _screens_of(method, self._trials)
        if attempts < _MAX_ERRORS:
            floor = min(map(self._space.formula.floor_bytes, recipes))
            limit = floor + (self._budget - floor) * _SAFE_SHARE ** (attempts + 1)
            # The last resort would be groups of one row, which is a very slow trial of a large batch.
            in_groups = (each for recipe in recipes for each in self._space.variations(recipe, "gradient_caching"))
            if edges := self._edges(recipes, limit) or self._edges(in_groups, limit):
                return self._best(edges)
        return self._last_resort(method, recipes)

    def _last_resort(self, method: str, recipes: list[Candidate]) -> Candidate | None:
        """Return the smallest candidate, in each of its leaner forms in turn. No prediction rules a method out."""
        # Screens that led to a failed confirmation do not use up the method's turns.
        since_confirming = itertools.takewhile(lambda trial: trial.kind != "confirmation", reversed(self._trials))
        if _screens_of(method, since_confirming) >= SCREENS:
            return None
        smallest = min(map(self._space.leanest, recipes), key=self._calibration.needed_bytes).recipe
        untried = self._pruner.lean_candidates([smallest, *self._space.leaner_forms(smallest)])
        return untried[0] if untried else None

    def _improvements(self, leader: Candidate, prospects: list[_Prospect], behind: float) -> Iterator[Candidate]:
        """Yield what may make this method win. `behind` is how much its leader must gain to be the fastest of all."""
        screens_left = SCREENS - _screens_of(leader.method, self._trials)
        least_gain = self._least_gain() + behind
        if screens_left > _LAST_SCREENS:
            promising = [each.candidate for each in prospects if each.possible_gain > least_gain]
        else:
            promising = [each.candidate for each in prospects if each.expected_gain > least_gain]
        promising.sort(key=self._turn_of)
        sure = self._with_less_recomputation(leader.method)
        in_order = sure + promising if screens_left == 1 else promising + sure

        owed = self._with_unmeasured_listed_value(prospects)
        needed = set(owed)
        for prospect in prospects:
            if prospect.expected_gain <= NEEDED_GAIN + behind or self._warm_up(prospect.candidate):
                continue
            if self._keeps_announced_time(prospect.candidate):
                needed.add(prospect.candidate)
            else:
                self.gave_up_a_gain = True
        in_time = (each for each in in_order if each in needed or self._take_as_optional(each))
        yield from itertools.islice(in_time, max(screens_left, 0))
        yield from owed

    def _improvements_to_show(self, leader: Candidate, prospects: list[_Prospect]) -> Iterator[Candidate]:
        """Yield a few clear gains for a method that is behind, so that its best fit is a fair one."""
        screens_left = max(SCREENS_WHEN_BEHIND - _screens_of(leader.method, self._trials), 0)
        clear_gains = [each.candidate for each in prospects if each.expected_gain > 3 * LEAST_TIE]
        quick = [each for each in clear_gains if not self._warm_up(each)]
        yield from filter(self._take_as_optional, quick[:screens_left])

    def _turn_of(self, candidate: Candidate) -> int:
        """Return a sort key. A long warm-up waits for the quick trials, unless time would then run out."""
        warm_up = self._warm_up(candidate)
        if not warm_up:
            return 0
        return -1 if self._spare_seconds(candidate) < warm_up / 2 else 1

    def _with_less_recomputation(self, method: str) -> list[Candidate]:
        """Return the winner with fewer layers checkpointed, where that should fit. It is a gain even inside a tie."""
        winner = choose(self._fits, self._prefer)
        if winner is None or winner.candidate.method != method:
            return []
        own = winner.candidate
        seconds = self._space.formula.seconds
        less = [each for each in self._edges([own.recipe], self._budget) if each.is_less_work_than(own)]
        return [c for c in less if not c.recompute or seconds(own).total > _LEAST_SURE_GAIN * seconds(c).total]

    def _with_unmeasured_listed_value(self, prospects: list[_Prospect]) -> list[Candidate]:
        """Return at most one candidate. Every value that the user listed is measured once, whatever it promises."""
        listed = {(knob, value) for knob in _VARIED if knob in self._space.named for value in self._space.choices[knob]}
        unmeasured = listed - _values_in(self._trials)
        return [each.candidate for each in prospects if unmeasured.intersection(each.candidate.knobs().items())][:1]

    def _prospects(self, leader: Candidate) -> list[_Prospect]:
        """Return the edges around a leader, the most promising first."""
        limit = max(self._budget, 1.002 * self._calibration.needed_bytes(leader))  # What needs no more will fit too.
        recipes = self._neighbours(leader.recipe)
        likely = self._edges(recipes, limit)
        to_beat = max(map(self._speed, (leader, *likely))) + _WORTH_AN_OOM
        long_shots = [each for each in self._edges(recipes, limit, luck=2) if self._speed(each) > to_beat]

        suspects = self._values_that_only_failed()
        prospects = [
            self._prospect(each, leader) for each in (*likely, *long_shots) if suspects.isdisjoint(each.knobs().items())
        ]
        return sorted(prospects, key=lambda each: each.expected_gain + each.possible_gain, reverse=True)

    def _prospect(self, candidate: Candidate, leader: Candidate) -> _Prospect:
        gains = self._calibration.log_speeds(candidate) - self._calibration.log_speeds(leader)
        # Less change to learning wins a tie, and under prefer=quality it wins outright.
        margin = _OUTWEIGHS_ANY_SPEED if self._prefer == "quality" else LEAST_TIE
        if candidate.change_rank() < leader.change_rank():
            gains += margin
        elif candidate.change_rank() > leader.change_rank():
            gains -= margin
        spread = self._calibration.spread_between(candidate, leader)
        return _Prospect(candidate, expected_gain=gains[0], possible_gain=gains.max() + 2 * spread)

    def _values_that_only_failed(self) -> set[tuple[str, Value]]:
        """Return the knob values that were in an error, and in no fit."""
        in_errors = {pair for error in self._errors for pair in error.recipe.knobs().items()}
        return {(knob, value) for knob, value in in_errors - _values_in(self._fits) if knob in _VARIED}

    def _neighbours(self, recipe: Candidate) -> list[Candidate]:
        return [recipe, *(each for knob in _VARIED for each in self._space.variations(recipe, knob))]

    def _edges(self, recipes: Iterable[Candidate], limit: float, luck: float = 0) -> list[Candidate]:
        """Return each edge within `limit` bytes, if the estimate is too high by `luck` standard deviations."""
        edges = (self._edge(ladder, limit, luck) for recipe in recipes for ladder in self._space.ladders(recipe))
        return list(dict.fromkeys(edge for edge in edges if edge))

    def _edge(self, ladder: list[Candidate], limit: float, luck: float) -> Candidate | None:
        """Return the ladder's highest open rung that should fit, or None if one as high has fitted already."""
        rung = bisect.bisect(ladder, limit, key=lambda size: self._calibration.needed_bytes(size, luck)) - 1
        tried = {ladder.index(each): each in self._pruner.fitted for each in self._pruner.tried.intersection(ladder)}
        last_fit = max((index for index, fits in tried.items() if fits and index <= rung), default=-1)
        first_failure = min((index for index, fits in tried.items() if not fits), default=len(ladder))
        if 0 <= last_fit < first_failure <= rung:  # A trial has proved the estimate wrong, so bisect.
            rung = (last_fit + first_failure) // 2
        untried = ladder[last_fit + 1 : rung + 1]
        return next(filter(self._pruner.is_open, reversed(untried)), None)


def _values_in(trials: Iterable[Trial]) -> set[tuple[str, Value]]:
    return {pair for trial in trials for pair in trial.knobs.items()}


def _screens_of(method: str, trials: Iterable[Trial]) -> int:
    return sum(trial.kind == "screen" and trial.candidate.method == method for trial in trials)


def _least_like(errors: list[Candidate], recipes: list[Candidate]) -> list[Candidate]:
    """Return the recipes that share the fewest values with those that failed. Nothing says which knob is at fault."""
    if not errors:
        return recipes
    distances = {recipe: sum(knobs_apart(recipe, error) for error in errors) for recipe in recipes}
    furthest = max(distances.values())
    return [recipe for recipe in recipes if distances[recipe] == furthest]
