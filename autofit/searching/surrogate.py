"""What the trials so far suggest about the candidates not yet tried.

Two Gaussian processes learn how far the rough estimates are off, one for memory and one for time. Their kernels follow
the estimates' parts, so that one measured peak corrects every other micro-batch and number of checkpointed layers.
A prediction takes the estimates' place where there is one, with narrower deviations while the trials bear it out.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from autofit.knobs import RECIPE_KNOBS, Candidate
from autofit.records.trial import Outcome, Trial
from autofit.searching.space import Space
from autofit.values import MIB

Array = np.ndarray
Prior = Callable[[Candidate], tuple[float, float, bool]]
"""A candidate's predicted need in bytes, its seconds for a step, and whether a trace stands behind those."""

TIMING_NOISE = {"cuda": 0.015, "cpu": 0.1}
"""The relative spread of one screen's speed."""
_UNEXPLAINED_BYTES = {"cuda": 200 * MIB, "cpu": 10 * MIB}
_FRAGMENTATION = {"cuda": 0.03, "cpu": 0.003}
"""How far the point of failure may lie from the measured need, as a share of the budget."""
_MEMORY_DEVIATION = np.array([0.03, 0.3, 0.35])
"""The relative error expected in the static, the kept and the short-lived part of the memory."""
_TIME_DEVIATION = np.array([0.8, 0.3, 0.4, 0.8])
"""The same for the launches, the arithmetic, the recomputation and the optimizer."""
_KNOB_DEVIATION = {"method": 0.15, "dtype": 0.12, "adapter_dtype": 0.06, "autocast": 0.05, "attention": 0.06}
_KNOB_DEVIATION |= {"upcast": 0.06, "loss": 0.03, "kernels": 0.08, "compile": 0.1, "offload": 0.05}
_KNOB_VARIANCE = np.array([_KNOB_DEVIATION.get(knob, 0.012) ** 2 for knob in RECIPE_KNOBS])
_MICRO_BATCH_DEVIATION = {"cuda": 0.05, "cpu": 0.1}
"""Speed may rise or fall with the micro-batch, beyond what the launches explain."""
_TRACED_MEMORY_DEVIATION = 0.1
_TRACED_TIME_DEVIATION = {"cuda": 0.3, "cpu": 1.0}
"""What is left of those deviations for a traced candidate. A CPU's time is not predicted."""
_PRIOR_SCALE_DEVIATION = {True: 0.015, False: 0.3}
"""An error common to all predicted memory, by whether the prediction still holds."""
_PRIOR_HOLDS_WITHIN = {"memory": 0.08, "oom": 0.15, "time": 0.2, "slowness": 0.3}
"""A larger surprise ends the trust: in a peak, in an OOM below the budget, between two candidates' speeds, or in a
speed far below the prediction, which is how a slow host shows."""


class Points(NamedTuple):
    """Candidates as numbers, one row each."""

    knobs: Array
    sizes: Array
    """The micro-batch in doublings, and the share of layers checkpointed."""
    memory_parts: Array
    memory: Array
    time_shares: Array
    log_speed: Array
    is_traced: Array

    def at(self, index: object) -> "Points":
        return Points(*(column[index] for column in self))  # type: ignore[call-overload]


Kernel = Callable[[Points, Points], Array]


class Forecast(NamedTuple):
    memory: Array
    memory_spread: Array
    log_speed: Array
    speed_spread: Array
    """Of the difference from the first candidate in the list."""

    def chance_within(self, budget_bytes: float) -> Array:
        return normal_cdf((budget_bytes - self.memory) / self.memory_spread)


def normal_cdf(z: Array) -> Array:
    """Within 0.01 everywhere, with tails that stay above zero."""
    return 1 / (1 + np.exp(-np.clip(1.702 * z, -60, 60)))


class _Process:
    def __init__(self, kernel: Kernel, seen: Points, errors: Array, noise_variance: Array) -> None:
        self._kernel, self._seen = kernel, seen
        covariance = self._between(seen, seen) + np.diag(noise_variance)
        self._whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        self._errors = self._whiten @ errors

    @property
    def surprise(self) -> float:
        """Above 1 when the trials have strayed further than the kernel expects, so that all deviations widen."""
        return max(1.0, math.sqrt((2 + self._errors @ self._errors) / (2 + len(self._errors))))

    def _between(self, rows: Points, columns: Points) -> Array:
        return self._kernel(rows.at(np.s_[:, None]), columns.at(np.s_[None]))

    def predict(self, points: Points) -> tuple[Array, Array, Array]:
        """Mean, variance, and covariance with the first point."""
        weights = self._whiten @ self._between(self._seen, points)
        variance = np.maximum(self._kernel(points, points) - (weights**2).sum(0), 0)
        return self._errors @ weights, variance, self._kernel(points, points.at(np.s_[:1])) - weights[:, 0] @ weights


class Surrogate:
    def __init__(self, space: Space, prior: Prior | None = None) -> None:
        self._space, self._kind, self._prior = space, space.context.device.kind, prior
        self._budget = space.context.budget_bytes
        self._codes: dict[object, int] = {}
        self._rows: dict[Candidate, tuple[float, ...]] = {}
        self.learn([])

    def learn(self, trials: Sequence[Trial]) -> None:
        timed = [trial for trial in trials if trial.tokens_per_second and not trial.confirmed]
        points = self._points([trial.candidate for trial in timed])
        errors = np.log([trial.tokens_per_second or 1 for trial in timed]) - points.log_speed
        noise = np.array([TIMING_NOISE[self._kind] ** 2 / max(len(trial.timings), 1) for trial in timed])
        self._memory_holds = self._prior is not None and all(map(self._bears_out_prior, trials))
        strays = errors[points.is_traced > 0]
        self._time_holds = self._prior is not None and (len(strays) < 2 or np.ptp(strays) < _PRIOR_HOLDS_WITHIN["time"])
        self._time_holds &= bool(strays.min(initial=0) > -_PRIOR_HOLDS_WITHIN["slowness"])
        self._time = _Process(self._time_kernel, points, errors, noise)
        self._learn_memory(trials)

    @property
    def prior_holds(self) -> bool:
        """Whether both memory and speed are predicted, and no trial has contradicted that."""
        workload = self._space.context.workload
        is_as_traced = self._kind == "cuda" and workload.data is None and workload.processes == 1
        return self._memory_holds and self._time_holds and is_as_traced

    def needed_bytes(self, candidate: Candidate) -> float:
        """Before any trial, and with full rows."""
        return self._prior(candidate)[0] if self._prior else self._space.formula.memory(candidate).total

    def _bears_out_prior(self, trial: Trial) -> bool:
        if self._prior is None or not self._prior(trial.candidate)[2]:
            return True
        expected = self.needed_bytes(trial.candidate)
        if trial.needed_bytes:
            return abs(trial.needed_bytes / expected - 1) < _PRIOR_HOLDS_WITHIN["memory"]
        expected += self._space.formula.padding_bytes(trial.candidate)
        return not trial.ran_out or expected > (1 - _PRIOR_HOLDS_WITHIN["oom"]) * self._budget

    def forecast(self, candidates: Sequence[Candidate]) -> Forecast:
        points = self._points(candidates)
        memory_error, memory_variance, _ = self._memory.predict(points)
        speed_error, variance, covariance = self._time.predict(points)
        spread = np.sqrt(memory_variance * self._memory.surprise**2 + self._threshold_variance)
        difference = np.sqrt(np.maximum(variance + variance[0] - 2 * covariance, 1e-8))
        return Forecast(points.memory + memory_error, spread, points.log_speed + speed_error, difference)

    @property
    def _threshold_variance(self) -> float:
        return (_FRAGMENTATION[self._kind] * self._budget) ** 2

    def expected_trial(self, candidate: Candidate) -> Trial:
        """To choose the next candidate while this one runs. It is never recorded."""
        forecast, knobs = self.forecast([candidate]), candidate.knobs()
        if forecast.chance_within(self._budget)[0] < 0.5:
            return Trial(knobs=knobs, outcome=Outcome.OOM, phase="forward")
        peak = int(forecast.memory[0] - self._space.formula.padding_bytes(candidate))
        return Trial(
            knobs=knobs, outcome=Outcome.FITS, peak_bytes=peak, tokens_per_second=math.exp(forecast.log_speed[0])
        )

    def _learn_memory(self, trials: Sequence[Trial]) -> None:
        measured = [trial for trial in trials if trial.needed_bytes]
        ran_out = [trial for trial in trials if trial.ran_out and not trial.needed_bytes and trial.phase != "load"]
        points = self._points([trial.candidate for trial in (*measured, *ran_out)])
        errors = [(trial.needed_bytes or 0) - self.needed_bytes(trial.candidate) for trial in measured]
        noise = [(0.005 * (trial.needed_bytes or 0)) ** 2 + 1 for trial in measured]
        for index in range(len(measured), len(points.memory) + 1):
            self._memory = _Process(self._memory_kernel, points.at(np.s_[:index]), np.array(errors), np.array(noise))
            if index < len(points.memory):
                mean, variance, _ = self._memory.predict(points.at(np.s_[index : index + 1]))
                bound = self._budget - points.memory[index]
                error, extra = _observe_above(bound, mean[0], variance[0] + self._threshold_variance)
                errors.append(error)
                noise.append(extra + self._threshold_variance)

    def _memory_kernel(self, a: Points, b: Points) -> Array:
        alike = 0.75 ** (a.knobs != b.knobs).sum(-1)
        parts = (a.memory_parts * b.memory_parts * _MEMORY_DEVIATION**2).sum(-1) + _UNEXPLAINED_BYTES[self._kind] ** 2
        # The peak can move to another phase, so it is not quite linear in the sizes.
        bends = 0.05**2 * a.memory_parts[..., 1:].sum(-1) * b.memory_parts[..., 1:].sum(-1) * _nearness(a, b)
        scale = _PRIOR_SCALE_DEVIATION[self._memory_holds] ** 2 * a.memory * b.memory if self._prior else 0
        deviations = _deviations(a, b, _TRACED_MEMORY_DEVIATION if self._memory_holds else 1)
        return (parts * (0.75 + 0.25 * alike) + bends * alike) * deviations + scale

    def _time_kernel(self, a: Points, b: Points) -> Array:
        same = a.knobs == b.knobs
        alike = 0.75 ** (~same).sum(-1)
        parts = (a.time_shares * b.time_shares * _TIME_DEVIATION**2).sum(-1) * (0.96 + 0.04 * alike)
        micro_batch = _MICRO_BATCH_DEVIATION[self._kind] ** 2 * np.exp(-np.abs(a.sizes[..., 0] - b.sizes[..., 0]) / 2)
        deviations = _deviations(a, b, _TRACED_TIME_DEVIATION[self._kind] if self._time_holds else 1)
        micro_batch *= np.sqrt(deviations)  # No prediction knows which shapes the kernels were tuned for.
        return 1 + (same @ _KNOB_VARIANCE + parts) * deviations + micro_batch + 0.01**2 * alike * _nearness(a, b)

    def _points(self, candidates: Sequence[Candidate]) -> Points:
        knobs = len(RECIPE_KNOBS)
        table = np.array([self._row(candidate) for candidate in candidates]).reshape(-1, knobs + 12)
        codes, sizes, parts, memory, shares, rest = np.split(table, np.cumsum([knobs, 2, 3, 1, 4]), axis=1)
        return Points(codes, sizes, parts, memory[:, 0], shares, rest[:, 0], rest[:, 1])

    def _row(self, candidate: Candidate) -> tuple[float, ...]:
        if candidate not in self._rows:
            space = self._space
            memory, seconds = space.formula.memory(candidate), space.formula.seconds(candidate)
            needed, step, is_traced = self._prior(candidate) if self._prior else (memory.total, seconds.total, False)
            self._rows[candidate] = (
                *(self._codes.setdefault(getattr(candidate, knob), len(self._codes)) for knob in RECIPE_KNOBS),
                math.log2(candidate.micro_batch),
                candidate.checkpointed(space.layers) / max(space.layers, 1),
                memory.weights + memory.gradients + memory.optimizer,
                memory.activations,
                memory.logits + memory.working,
                needed + space.formula.padding_bytes(candidate),
                *(part / seconds.total for part in seconds),
                math.log(space.context.workload.tokens_per_step / step),
                is_traced,
            )
        return self._rows[candidate]


def _deviations(a: Points, b: Points, when_traced: float) -> Array:
    return np.where(a.is_traced, when_traced, 1) * np.where(b.is_traced, when_traced, 1)


def _nearness(a: Points, b: Points) -> Array:
    return np.exp(-np.abs(a.sizes - b.sizes) @ np.array([0.5, 1.5]))


def _observe_above(bound: float, mean: float, variance: float) -> tuple[float, float]:
    """An OOM says only that the need is above the budget. Returns the noisy reading that teaches the same."""
    spread = math.sqrt(variance)
    z = min(max((bound - mean) / spread, -5), 8)
    hazard = math.exp(-z * z / 2) / math.sqrt(2 * math.pi) / (math.erfc(z / math.sqrt(2)) / 2)
    shrinkage = hazard * (hazard - z)
    # A failure far beyond belief shows the model is wrong there, so it is read as well past the budget.
    reading = max(mean + spread * hazard / shrinkage, bound + 0.25 * (bound - mean))
    return reading, variance * (1 - shrinkage) / shrinkage
