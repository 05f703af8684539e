"""The longest context that fits. A search hands it a way to measure one length, and a plan a way to predict it."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from autofit.errors import BadInput
from autofit.predict.formula import Formula
from autofit.records.ranking import is_sure_fit
from autofit.records.run import Length
from autofit.records.trial import Outcome, Trial
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import Request
from autofit.spec.lengths import NO_STATED_LIMIT
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload

LEAST_STEP = 8
CONFIG_STEP = 64
"""Frameworks pad rows to a multiple of this, or of a divisor of it."""
STEPS_IN_A_DOUBLING = 32
_USUAL_SEQ = 2048

Attempt = Callable[[Space, Candidate], Trial]
"""Measures or predicts a candidate, at the length of the space's workload."""
Allows = Callable[[Candidate], bool]


class Longest(NamedTuple):
    seq: int
    """If no length fits, the shortest."""
    fit: Trial | None
    too_long: int | None
    """The next length, which does not fit. None if `seq` is the last."""

    def as_record(self, card: str | None = None) -> Length:
        return Length(seq=self.seq, card=card, best=self.fit, too_long=self.too_long)


class LengthSearch:
    """Tries each length on full rows, with the candidate that needs the least memory among those that it `allows`."""

    def __init__(self, request: Request, context: SearchContext, allows: Allows = lambda _: True) -> None:
        self._context = context
        self._allows = allows
        usual_seq = min(_USUAL_SEQ, context.model.max_seq or _USUAL_SEQ)
        self._lean = leanest_of(Space(request, _at_length(context, usual_seq)), allows)
        # A whole space takes seconds to list, and the leanest method and optimizer are the same at every length.
        kept = {"method": (self._lean.method,), "optim": (self._lean.optim,)}
        self._request = replace(request, choices=request.choices | kept)

    def find(self, lengths: Sequence[int], budget_bytes: int, attempt: Attempt) -> Longest:
        context = replace(self._context, budget_bytes=budget_bytes)
        return longest_fit(lengths, context, self._lean, lambda seq: self._try(seq, attempt))

    def confirm(self, lengths: Sequence[int], found: Longest, attempt: Attempt) -> Longest:
        """Return the longest length that passes a stricter attempt too, beginning with the one that was found."""
        if found.fit is None:
            return found
        no_longer = [seq for seq in lengths if seq <= found.seq]
        confirmed = _search_lengths(no_longer, lambda seq: self._try(seq, attempt), guess=lambda: len(no_longer) - 1)
        return confirmed._replace(too_long=confirmed.too_long or found.too_long)

    def _try(self, seq: int, attempt: Attempt) -> Trial:
        try:
            space = Space(self._request, _at_length(self._context, seq))
        except BadInput as error:  # Shorter rows had candidates. With offload=true, these outgrow the host's memory.
            return Trial(knobs=self._lean.knobs(), evidence="predicted", outcome=Outcome.UNSUPPORTED, reason=str(error))
        return attempt(space, leanest_of(space, self._allows))


def lengths_from(shortest: int, limit: int | None) -> list[int]:
    """Return multiples of `shortest`, at most about 3% apart where that allows, and then the limit itself."""
    limit = limit or NO_STATED_LIMIT
    lengths = [shortest]
    while lengths[-1] < limit:
        power_of_two = 2 ** (lengths[-1].bit_length() - 1)
        step = max(power_of_two // STEPS_IN_A_DOUBLING, shortest)
        lengths.append(min(lengths[-1] + step, limit))
    return lengths


def check_lengths(workload: Workload, settings: Settings) -> None:
    if workload.task_type.has_target and settings.target_seq is None:
        raise BadInput("seq=max finds the longest input, so the target needs a length. Add target_seq=256.")


def leanest_of(space: Space, allows: Allows = lambda _: True) -> Candidate:
    """Return the candidate with the least estimated memory, counting the savings that are a search's last resort."""

    def leanest_among(recipes: Sequence[Candidate]) -> Candidate:
        candidates = filter(allows, map(space.leanest, recipes))
        return min(candidates, key=lambda each: (space.formula.memory(each).total, space.formula.seconds(each).total))

    plain = leanest_among(space.workable).recipe
    return leanest_among([plain, *space.leaner_forms(plain)])


def longest_fit(
    lengths: Sequence[int], context: SearchContext, lean: Candidate, attempt: Callable[[int], Trial]
) -> Longest:
    """Find the longest length that fits, guided by the estimate for `lean`, which each trial's peak corrects."""
    estimate = _LengthEstimate(lengths, context, lean)

    def attempt_and_learn(seq: int) -> Trial:
        trial = attempt(seq)
        estimate.learn(seq, trial)
        return trial

    return _search_lengths(lengths, attempt_and_learn, guess=estimate.last_that_fits)


def _search_lengths(lengths: Sequence[int], attempt: Callable[[int], Trial], guess: Callable[[], int]) -> Longest:
    """Close in on the last length that fits. `guess` gives the index to try next.

    When a guess is already known to be wrong, the search strides away from the nearer bound instead. Each such stride
    is twice the last, up to the middle of what is left, so a useless guess costs only about two bisections.
    """
    last_fit = -1
    first_failure = len(lengths)
    fit = None
    stride = 1
    while first_failure - last_fit > 1:
        index = guess()
        middle = (last_fit + first_failure) // 2
        if index <= last_fit:
            index = min(last_fit + stride, middle)
            stride *= 2
        elif index >= first_failure:
            index = max(first_failure - stride, middle)
            stride *= 2

        trial = attempt(lengths[index])
        if is_sure_fit(trial):
            last_fit = index
            fit = trial
        else:
            first_failure = index
    too_long = lengths[first_failure] if first_failure < len(lengths) else None
    return Longest(seq=lengths[max(last_fit, 0)], fit=fit, too_long=too_long)


class _LengthEstimate:
    """The formula's memory at each length. What longer rows add to the shortest is scaled to match the last peak."""

    def __init__(self, lengths: Sequence[int], context: SearchContext, candidate: Candidate) -> None:
        self._lengths = lengths
        self._context = context
        self._candidate = candidate
        self._scale = 1.0

    def last_that_fits(self) -> int:
        """Return the index of the longest length that should fit, or -1."""
        floor = self._bytes_at(self._lengths[0])
        limit = floor + (self._context.budget_bytes - floor) / self._scale
        return bisect.bisect(self._lengths, limit, key=self._bytes_at) - 1

    def learn(self, seq: int, trial: Trial) -> None:
        self._candidate = trial.candidate
        if not trial.needed_bytes:
            return
        floor = self._bytes_at(self._lengths[0])
        growth = self._bytes_at(seq) - floor
        if growth > 0.1 * floor:  # Less would be lost in the error of the floor.
            self._scale = max((trial.needed_bytes - floor) / growth, 0.1)

    def _bytes_at(self, seq: int) -> float:
        return Formula(_at_length(self._context, seq)).memory(self._candidate).total


def _at_length(context: SearchContext, seq: int) -> SearchContext:
    """Return the context for full rows of this length, with no data."""
    workload = context.workload.model_copy(update={"seq": seq, "data": None, "eval_data": None})
    return replace(context, workload=workload)
