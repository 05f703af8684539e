"""The predictions, corrected by the trials so far. They choose what to try, and never declare a fit or a winner.

Both corrections are Bayesian linear regressions. Each feature is scaled by the error that is expected in it, so every
coefficient has a standard normal prior.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autofit.predict import Predictor
from autofit.records.ranking import screens_standing, speed, timing_noise
from autofit.records.trial import Trial
from autofit.searching.choosing.matrices import inverse, product
from autofit.searching.space import Space
from autofit.spec.knobs import KNOBS, RECIPE_KNOBS, Candidate

Array = np.ndarray

_MEMORY_SPREAD = np.array([0.03, 0.3, 0.3])
"""The error to expect in the static, the kept and the short-lived part of the memory."""
_LEAST_ERROR = -2
"""A fitted error below so many spreads is not believed: more rows would seem to need less memory."""
_OTHER_RECIPE = 0.05
"""What a peak says of another recipe is this much less sure, for each knob between them."""

_FLOORS = 2 ** np.arange(-3, 5.1, 0.5)
"""What a micro-batch's fixed cost may be, as multiples of the formula's. Hosts differ by that much."""
_FIRST_NOISE = 0.05
"""The noise of one timing, until repeats have measured it."""
_PROVISIONAL_NOISE = 0.15
_REGRESSION_NOISE = 0.02
"""The regression is itself only about right, however often a candidate is timed."""
_RECOMPUTE_SPREAD = 0.08
_PROVISIONAL_SPREAD = 1.0
_PACE_SPREAD = 3.0
_PROVISIONAL_FEATURE = -2


class Calibration:
    def __init__(self, space: Space, predictor: Predictor) -> None:
        self._memory = _Memory(space, predictor)
        self._speed = _Speed(space)
        self.learn([])

    def learn(self, trials: Sequence[Trial]) -> None:
        self._speed.learn(screens_standing(trials))
        self._memory.learn(trials)

    def needed_bytes(self, candidate: Candidate, luck: float = 0) -> float:
        """Return the expected memory, less `luck` standard deviations."""
        return self._memory.needed_bytes(candidate, luck)

    def log_speeds(self, candidate: Candidate) -> Array:
        """Return the log of the speed under each fixed cost that the timings allow, the likeliest first."""
        return self._speed.log_speeds(candidate)

    def spread_between(self, one: Candidate, other: Candidate) -> float:
        """Return how unsure the difference between two log speeds still is, at a given fixed cost."""
        return self._speed.spread_between(one, other)


class _Peak(NamedTuple):
    candidate: Candidate
    bytes: float
    doubt_bytes: float = 0.0
    """More than 0 for a peak that is guessed from an OOM."""


class _Memory:
    """Fits how far off each of the three parts of the predicted memory is."""

    def __init__(self, space: Space, predictor: Predictor) -> None:
        self._space = space
        self._predictor = predictor
        self._peaks: list[_Peak] = []
        self._terms = functools.cache(self._terms_of)
        self._errors = functools.cache(self._errors_of)

    def learn(self, trials: Sequence[Trial]) -> None:
        budget = self._space.context.budget_bytes
        padding = self._space.formula.padding_bytes
        self._peaks = [_Peak(t.candidate, t.needed_bytes + padding(t.candidate)) for t in trials if t.needed_bytes]
        self._errors.cache_clear()
        for trial in trials:
            if not trial.ran_out or trial.needed_bytes or trial.phase == "load":
                continue
            # An OOM says only that the need is over the budget. The greater the surprise, the further over,
            # and the less that guess may outweigh a measured peak.
            surprise = budget - self.needed_bytes(trial.candidate)
            if surprise > 0:
                self._peaks.append(_Peak(trial.candidate, 1.02 * budget + surprise / 2, doubt_bytes=surprise / 4))
                self._errors.cache_clear()

    def needed_bytes(self, candidate: Candidate, luck: float = 0) -> float:
        predicted, parts = self._terms(candidate)
        errors, covariance = self._errors(candidate.recipe)
        expected = predicted + float((parts * errors).sum())
        if not luck:
            return expected
        return expected - luck * _spread(parts, covariance)

    def _terms_of(self, candidate: Candidate) -> tuple[float, Array]:
        """Return the predicted bytes, and one spread of error in each of their three parts."""
        formula = self._space.formula
        memory = formula.memory(candidate)
        short_lived = memory.logits + memory.working
        static = memory.total - memory.activations - short_lived
        predicted = self._predictor.expect(candidate).needed_bytes + formula.padding_bytes(candidate)
        return predicted, np.array([static, memory.activations, short_lived]) * _MEMORY_SPREAD

    def _errors_of(self, recipe: Candidate) -> tuple[Array, Array]:
        """Return the fitted errors and their covariance. The peaks of the nearest recipes count the most."""
        precision = np.eye(3)
        evidence = np.zeros(3)
        for peak in self._peaks:
            predicted, parts = self._terms(peak.candidate)
            knobs_apart = sum(getattr(peak.candidate, knob) != getattr(recipe, knob) for knob in RECIPE_KNOBS)
            varying_bytes = (parts / _MEMORY_SPREAD)[1:].sum()
            variance = (0.01 * peak.bytes + peak.doubt_bytes) ** 2 + knobs_apart * (_OTHER_RECIPE * varying_bytes) ** 2
            precision += np.outer(parts, parts) / variance
            evidence += parts * (peak.bytes - predicted) / variance
        if product(inverse(precision), evidence)[1:].min() < _LEAST_ERROR:
            precision[0, 0] -= 0.99  # It must be the static part that is far off, so its prior is widened tenfold.
        covariance = inverse(precision)
        return product(covariance, evidence), covariance


class _Speed:
    """Fits what each knob's value does to the log of the speed, once for each possible fixed cost of a micro-batch."""

    def __init__(self, space: Space) -> None:
        self._space = space
        values = [(name, value) for name, values in space.choices.items() for value in values]
        self._values = [(name, value) for name, value in values if KNOBS[name].speed_spread]
        spreads = [KNOBS[name].speed_spread / math.sqrt(2) for name, _ in self._values]
        self._spreads = np.array([*spreads, _RECOMPUTE_SPREAD, _PROVISIONAL_SPREAD, _PACE_SPREAD])
        self._terms = functools.cache(self._terms_of)

    def learn(self, fits: list[Trial]) -> None:
        features = np.zeros((len(fits), len(self._spreads)))
        errors = np.zeros((len(fits), len(_FLOORS)))
        variances = np.zeros(len(fits))
        usual_noise = timing_noise(fits) or _FIRST_NOISE
        for row, trial in enumerate(fits):
            predicted, features[row] = self._terms(trial.candidate)
            features[row, _PROVISIONAL_FEATURE] = _PROVISIONAL_SPREAD if trial.provisional else 0
            errors[row] = math.log(speed(trial)) - predicted
            noise = _PROVISIONAL_NOISE if trial.provisional else usual_noise
            variances[row] = noise**2 / trial.times_timed + _REGRESSION_NOISE**2

        # Solved over the trials rather than the features, as there are fewer of them.
        precision = inverse(product(features, features.T) + np.diag(variances))
        weights = product(precision, errors)
        self._covariance = np.eye(len(self._spreads)) - product(features.T, product(precision, features))
        # Twice the negative log posterior of each floor. Those within 2 of the best stay in play.
        surprise = (errors * weights).sum(0) + np.log(_FLOORS / 2) ** 2
        plausible = (surprise < surprise.min() + 2).sum()
        self._floors = np.argsort(surprise)[:plausible]
        self._effects = product(features.T, weights).T[self._floors]

    def log_speeds(self, candidate: Candidate) -> Array:
        predicted, features = self._terms(candidate)
        return predicted[self._floors] + product(self._effects, features)

    def spread_between(self, one: Candidate, other: Candidate) -> float:
        apart = self._terms(one)[1] - self._terms(other)[1]
        return _spread(apart, self._covariance)

    def _terms_of(self, candidate: Candidate) -> tuple[Array, Array]:
        """Return the formula's log speed under each of the `_FLOORS`, and the candidate's features."""
        context = self._space.context
        seconds = self._space.formula.seconds(candidate)
        launching = _FLOORS * seconds.launch
        arithmetic = seconds.compute + seconds.recompute
        overlap = context.device.type.overlap
        passes = (launching**overlap + arithmetic**overlap) ** (1 / overlap)
        log_speeds = np.log(context.workload.tokens_per_step / (passes + seconds.optimizer))

        has_value = [getattr(candidate, name) == value for name, value in self._values]
        share_checkpointed = candidate.checkpointed(self._space.layers) / max(self._space.layers, 1)
        # The last two are whether the timing is provisional, which `learn` sets, and the machine's own pace.
        return log_speeds, self._spreads * [*has_value, share_checkpointed, 0, 1]


def _spread(features: Array, covariance: Array) -> float:
    """Return the standard deviation of a prediction with these features."""
    return math.sqrt(max((features * product(covariance, features)).sum(), 0))
