"""How long a search's own trials will take: from the formula at first, and then from the trials that have run."""

import statistics
from collections.abc import Sequence

from autofit.records.ranking import speed
from autofit.records.trial import Trial
from autofit.searching.schedule import full_passes, trial_steps
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate

_SCREEN_PASSES = 3
"""The forward and backward passes of a screen."""
_SCREEN_PASSES_ON_DATA = 8
"""On data, a screen also runs the worst batches, and some of other sizes."""
_SHORTEST_SCREEN_SECONDS = 0.5
_CONFIRMATION_SCREENS_ON_DATA = 5
"""On data, a confirmation trains for about as long as this many screens."""
_CONFIRMATION_MARGIN = 1.15
_CHECK_SCREENS = 0.2
"""A winner's gradient check takes about this share of its screen."""
_RETIMING_OVERHEAD = 1.2
_LOAD_BYTES_PER_SECOND = 2e9
_SAVE_BYTES_PER_SECOND = 1e9
_OPENING_SECONDS = 20
"""The time of the trace, and of the gradient checks that come before the first trial."""
_SCREENS_FOR_A_FIRST_FIT = 1.5
_SCREENS_TO_IMPROVE = 3
_DYNAMIC_BATCHING_SCREENS = 4
_MARGIN = 1.5
"""A whole search's training time is multiplied by this, as its estimate rests on one timed matrix product."""


class Durations:
    def __init__(self, space: Space, measurements: Sequence[Trial] = ()) -> None:
        """`measurements` is the search's own list, and is read anew as it grows."""
        self._space = space
        self._measurements = measurements
        self._worker_seconds = space.context.device.type.worker_start_seconds

    def screen(self, candidate: Candidate) -> float:
        return self._starting(candidate) + self._training(candidate)

    def retiming(self, candidate: Candidate) -> float:
        """Estimate it by the last one, or else by the screen, which takes about as long."""
        earlier = [t for t in self._measurements if t.kind == "retiming" and t.fits and t.candidate == candidate]
        if not earlier:
            return self.screen(candidate)
        return self._starting(candidate) + _RETIMING_OVERHEAD * earlier[-1].training_seconds

    def confirmation(self, candidate: Candidate) -> float:
        """Estimate the gradient check, and the confirmation that follows it in a fresh worker."""
        check = self._starting(candidate) + _CHECK_SCREENS * self._training(candidate)
        return check + self._fresh_start(candidate) + self._confirming(candidate) + self._saving(candidate)

    def dynamic_batching(self, winner: Candidate) -> float:
        """Estimate its screens, its confirmation, and two whole steps with it and without."""
        screens = _DYNAMIC_BATCHING_SCREENS * self._training(winner)
        seconds = screens + self.confirmation(winner) + self.real_steps(winner)
        if self._space.context.device.type.supports("quick-compile"):  # Its layers are then compiled on top.
            compiled = winner.with_knobs(compile="regional")
            seconds += self.confirmation(compiled) + self.real_steps(compiled)
        return seconds

    def real_steps(self, winner: Candidate) -> float:
        """Estimate the timing of whole steps, which runs two of them in each of two ways."""
        return self._fresh_start(winner) + 4 * self._space.formula.seconds(winner).total

    def whole_search(self, *, with_dynamic_batching: bool) -> float:
        """Estimate all that a complete answer needs, with a margin, before anything has been measured."""
        space = self._space
        leanest = [self._quickest_lean_candidate(method) for method in space.methods]
        likeliest = min(leanest, key=self._training)
        training = _SCREENS_FOR_A_FIRST_FIT * sum(map(self._training, leanest))
        training += (_SCREENS_TO_IMPROVE + 1) * self._training(likeliest)  # One more is the baseline's.
        training += self._confirming(likeliest)
        loading = sum(map(self._load, leanest)) + 2 * self._worker_seconds + 2 * self._fresh_start(likeliest)
        seconds = _OPENING_SECONDS + loading + self._saving(likeliest) + _MARGIN * training
        if with_dynamic_batching:
            seconds += _MARGIN * self.dynamic_batching(likeliest)
        return seconds

    def _quickest_lean_candidate(self, method: str) -> Candidate:
        lean = map(self._space.leanest, self._space.recipes_of(method))
        return min(lean, key=lambda candidate: self._space.formula.seconds(candidate).total)

    def _training(self, candidate: Candidate) -> float:
        """Estimate the training steps of its screen."""
        screens = [trial for trial in self._screens() if trial.training_seconds]
        if own := [trial for trial in screens if trial.candidate == candidate]:
            return own[0].training_seconds
        if screens:
            passes = statistics.median(trial.training_seconds / self._one_pass(trial.candidate) for trial in screens)
        else:
            passes = _SCREEN_PASSES_ON_DATA if self._space.context.workload.data else _SCREEN_PASSES
        return max(passes * self._one_pass(candidate), _SHORTEST_SCREEN_SECONDS)

    def _one_pass(self, candidate: Candidate) -> float:
        return self._space.formula.seconds(candidate).total / candidate.accumulation

    def _confirming(self, candidate: Candidate) -> float:
        context = self._space.context
        if context.workload.data:
            return _CONFIRMATION_SCREENS_ON_DATA * self._training(candidate)
        steps = trial_steps("confirmation", candidate, context.model, [], device=context.device.type)
        return _CONFIRMATION_MARGIN * full_passes(steps, candidate) * self._pass_here(candidate)

    def _pass_here(self, candidate: Candidate) -> float:
        """Estimate one pass at the pace of the screens so far. On a CPU, a confirmation has their slow allocator."""
        tokens = self._space.context.workload.tokens_per_step
        measured = {t.candidate: tokens / speed(t) / t.candidate.accumulation for t in self._screens() if speed(t)}
        if candidate in measured:
            return measured[candidate]
        paces = [seconds / self._one_pass(other) for other, seconds in measured.items()]
        return statistics.median(paces or [1]) * self._one_pass(candidate)

    def _screens(self) -> list[Trial]:
        return [trial for trial in self._measurements if trial.kind == "screen" and trial.fits]

    def _saving(self, candidate: Candidate) -> float:
        memory = self._space.formula.memory(candidate)
        saved = memory.gradients if candidate.has_adapters else memory.weights
        return (saved + memory.optimizer) / _SAVE_BYTES_PER_SECOND

    def _starting(self, candidate: Candidate) -> float:
        """Estimate the wait before its first step, if it follows the last trial."""
        last = self._measurements[-1] if self._measurements else None
        if last is None or last.kind == "confirmation" or _is_alone(last.candidate) or _is_alone(candidate):
            return self._fresh_start(candidate)
        if last.candidate.loading != candidate.loading:
            return self._load(candidate)
        return 0

    def _fresh_start(self, candidate: Candidate) -> float:
        compiled = [trial.compile_seconds for trial in self._measurements if trial.candidate == candidate]
        warm_up = max(compiled, default=0) or candidate.cost().warm_up_seconds(self._space.layers)
        return self._worker_seconds + self._load(candidate) + warm_up

    def _load(self, candidate: Candidate) -> float:
        if longest := max((trial.load_seconds for trial in self._measurements), default=0):
            return longest
        return self._space.formula.memory(candidate).weights / _LOAD_BYTES_PER_SECOND


def _is_alone(candidate: Candidate) -> bool:
    """Return whether it gets a worker of its own."""
    return candidate.optimizer.is_paged or any(option.needs_own_worker for option in candidate.options())
