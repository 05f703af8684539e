"""The predictions, corrected by the trials so far. They choose what to try, and never declare a fit or a winner."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from autofit.predict import Predictor
from autofit.records.ranking import screens_standing, speed, timing_noise
from autofit.records.trial import Trial
from autofit.searching.space import Space
from autofit.spec.knobs import KNOBS, RECIPE_KNOBS, Candidate

Array = np.ndarray

_FLOORS = 2 ** np.arange(-3, 5.1, 0.5)
"""What a micro-batch's floor may be, over the formula's. Hosts differ by that much."""
_MEMORY_SPREAD = np.array([0.03, 0.3, 0.3])
"""The error to expect in the static, the kept and the short-lived part of the memory."""
_LEAST_ERROR = -2
"""In those spreads. Much lower, and more rows would seem to need less memory."""
_OTHER_RECIPE = 0.05
"""What a peak says of another recipe is this much less sure, for each knob between them."""
_FIRST_NOISE, _PROVISIONAL_NOISE = 0.05, 0.15
"""Of one timing: until it has been measured, and for a timing that does not compare with others."""
_RECOMPUTE_SPREAD = 0.08


class Calibration:
    def __init__(self, space: Space, predictor: Predictor) -> None:
        self._space, self._predictor = space, predictor
        values = [(name, value) for name, values in space.choices.items() for value in values]
        self._values = [pair for pair in values if KNOBS[pair[0]].speed_spread]
        spreads = [KNOBS[name].speed_spread / math.sqrt(2) for name, _ in self._values]
        # Last come the share of layers checkpointed, whether the timing is provisional, and the machine's pace.
        self._spreads = np.array([*spreads, _RECOMPUTE_SPREAD, 1.0, 3.0])
        self._memory_terms = functools.cache(self._memory_terms_of)
        self._time_terms = functools.cache(self._time_terms_of)
        self.learn([])

    def learn(self, trials: Sequence[Trial]) -> None:
        self._learn_time(screens_standing(trials))
        budget, padding = self._space.context.budget_bytes, self._space.formula.padding_bytes
        self._peaks = [(t.candidate, t.needed_bytes + padding(t.candidate), 0.0) for t in trials if t.needed_bytes]
        self._memory_errors = functools.cache(self._memory_errors_of)
        for trial in trials:
            # An OOM says only that the need is over the budget. The greater the surprise, the further over,
            # and the less that guess may outweigh a measured peak.
            is_bound = trial.ran_out and not trial.needed_bytes and trial.phase != "load"
            if is_bound and (room := budget - self.needed_bytes(trial.candidate)) > 0:
                self._peaks.append((trial.candidate, 1.02 * budget + room / 2, room / 4))
                self._memory_errors.cache_clear()

    def needed_bytes(self, candidate: Candidate, luck: float = 0) -> float:
        """Less `luck` standard deviations."""
        (expected, parts), (errors, covariance) = self._memory_terms(candidate), self._memory_errors(candidate.recipe)
        return expected + float(parts @ errors) - (luck and luck * math.sqrt(parts @ covariance @ parts))

    def log_speeds(self, candidate: Candidate) -> Array:
        """Under each floor that the timings allow, the likeliest first."""
        expected, features = self._time_terms(candidate)
        return expected[self._floors] + self._effects @ features

    def spread_between(self, one: Candidate, other: Candidate) -> float:
        """How unsure the difference between their log speeds still is, beside the floor."""
        apart = self._time_terms(one)[1] - self._time_terms(other)[1]
        return math.sqrt(max(apart @ self._covariance @ apart, 0))

    def _memory_terms_of(self, candidate: Candidate) -> tuple[float, Array]:
        formula = self._space.formula
        memory = formula.memory(candidate)
        passing = memory.logits + memory.working
        parts = np.array([memory.total - memory.activations - passing, memory.activations, passing]) * _MEMORY_SPREAD
        return self._predictor.expect(candidate).needed_bytes + formula.padding_bytes(candidate), parts

    def _memory_errors_of(self, recipe: Candidate) -> tuple[Array, Array]:
        """A ridge regression of the peaks on the three parts, which trusts the nearest recipes most."""
        moments, sums = np.eye(3), np.zeros(3)
        for candidate, peak, error in self._peaks:
            expected, parts = self._memory_terms(candidate)
            apart = sum(getattr(candidate, knob) != getattr(recipe, knob) for knob in RECIPE_KNOBS)
            variance = (0.01 * peak + error) ** 2 + apart * (_OTHER_RECIPE * (parts / _MEMORY_SPREAD)[1:].sum()) ** 2
            moments, sums = moments + np.outer(parts, parts) / variance, sums + parts * (peak - expected) / variance
        if np.linalg.solve(moments, sums)[1:].min() < _LEAST_ERROR:  # Then it is the static part that is far off.
            moments[0, 0] -= 0.99
        return (covariance := np.linalg.inv(moments)) @ sums, covariance

    def _time_terms_of(self, candidate: Candidate) -> tuple[Array, Array]:
        seconds, context = self._space.formula.seconds(candidate), self._space.context
        floor, arithmetic = _FLOORS * seconds.launch, seconds.compute + seconds.recompute
        overlap = context.device.type.overlap
        step = (floor**overlap + arithmetic**overlap) ** (1 / overlap)
        features = [getattr(candidate, name) == value for name, value in self._values]
        features += [candidate.checkpointed(self._space.layers) / max(self._space.layers, 1), 0, 1]
        return np.log(context.workload.tokens_per_step / (step + seconds.optimizer)), self._spreads * features

    def _learn_time(self, fits: list[Trial]) -> None:
        """For each floor, a ridge regression of what is left on the knobs' values."""
        features, errors = np.zeros((len(fits), len(self._spreads))), np.zeros((len(fits), len(_FLOORS)))
        noise, variances = timing_noise(fits) or _FIRST_NOISE, np.zeros(len(fits))
        for row, trial in enumerate(fits):
            expected, features[row] = self._time_terms(trial.candidate)
            errors[row], features[row, -2] = math.log(speed(trial)) - expected, trial.provisional
            # The regression is itself only about right, however often a candidate is timed.
            variances[row] = (_PROVISIONAL_NOISE if trial.provisional else noise) ** 2 / trial.times_timed + 0.02**2
        precision = np.linalg.inv(features @ features.T + np.diag(variances))
        weights, self._covariance = precision @ errors, np.eye(len(self._spreads)) - features.T @ precision @ features
        surprise = (errors * weights).sum(0) + np.log(_FLOORS / 2) ** 2
        self._floors = np.argsort(surprise)[: (surprise < surprise.min() + 2).sum()]
        self._effects = (features.T @ weights).T[self._floors]
