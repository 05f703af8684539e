"""Dynamic batching on top of a confirmed winner: find the budgets, confirm the worst groups, and time real steps."""

import itertools
import math
from collections.abc import Callable, Sequence

from autofit.data.sample import Sample
from autofit.errors import BadInput
from autofit.records.gradient import GradientCheck
from autofit.records.ranking import LEAST_TIE
from autofit.records.real_steps import is_clear_gain, with_dynamic_batching
from autofit.records.trial import Kind, Trial
from autofit.searching.refining.backend import may_use_cudnn
from autofit.searching.refining.budgets import Budget, Budgets
from autofit.searching.space import Space
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import ANY, KNOBS, Candidate
from autofit.spec.knobs.batching import rows_differ
from autofit.spec.knobs.request import Request
from autofit.values import format_setting

_SCREENS = 4
"""The most screens for the budget at the least depth. The winner's depth gets half as many."""
_WORTH_A_SCREEN = 1.15
"""The winner's depth is screened only if so many times the tokens that are known to fit may fit there."""
_CLOSE_ENOUGH = 1.08
_SHARES = (1, 0.85, 0.65)
"""Fractions of the token budgets to try after each OOM."""


def is_required(request: Request) -> bool:
    """Return whether the user has ruled the fixed split out."""
    return "fixed" not in request.choices["batching"] or ANY not in request.choices["micro_tokens"]


def wanted_batchings(request: Request, space: Space, sample: Sample | None) -> list[str]:
    """Return the kinds of dynamic batching to try, flat first. Raise if one is required and none can run."""
    is_asked_for = is_required(request) or "batching" in request.named
    # A micro-batch that the user names is meant to run as it is.
    names_split = any(ANY not in request.named.get(knob, (ANY,)) for knob in ("micro_batch", "accumulation"))
    if not is_asked_for and (names_split or not rows_differ(space.context.workload)):
        return []
    listed = [batching for batching in ("flat", "sorted") if batching in request.choices["batching"]]
    obstacles = {batching: _obstacle_to(batching, request, space, sample) for batching in listed}
    possible: list[str] = [batching for batching in listed if not obstacles[batching]]
    if is_required(request) and not possible:
        first_obstacle = next(iter(obstacles.values()), None)
        raise refusal(request, first_obstacle or "micro_tokens has no effect with batching=fixed")
    return possible


def _obstacle_to(batching: str, request: Request, space: Space, sample: Sample | None) -> str | None:
    if is_required(request) and not space.context.workload.owner.can_carry(KNOBS["batching"]):
        return "arguments cannot carry dynamic batching, and autofit.tune_trainer can"
    if sample and (sample.largest or not sample.pads):
        return "its batches are laid end to end already, or hold a second input whose size varies"
    reasons = [space.broken_rule(recipe.with_knobs(batching=batching)) for recipe in space.recipes]
    return reasons[0] if reasons and all(reasons) else None


def refusal(request: Request, reason: str) -> BadInput:
    named = [knob for knob in ("batching", "micro_tokens") if knob in request.named]
    asked = " ".join(format_setting(knob, request.choices[knob]) for knob in named) or "The strategy"
    return BadInput(f"{asked} cannot run: {reason.removesuffix('.')}. Use batching=fixed.")


class BatchingSearch:
    def __init__(
        self,
        request: Request,
        space: Space,
        sample: Sample,
        winner: Trial,
        measure: Callable[[Candidate, Kind, DynamicBatching], Trial],
        check: Callable[[Candidate, DynamicBatching], GradientCheck],
        floor_tokens: float | None = None,
    ) -> None:
        self._request = request
        self._space = space
        self._winner = winner
        self._measure = measure
        self._check = check
        self._budgets = Budgets(space, winner, sample, space.context.budget_bytes, floor=floor_tokens)
        self.trials: list[Trial] = []
        """The settings that were confirmed, timed and found exact."""
        self.notes: list[str] = []

    def try_each(self, batchings: Sequence[str]) -> None:
        """Try each that the user listed, or that is predicted to beat the best so far."""
        for batching, micro_tokens in itertools.product(batchings, self._request.choices["micro_tokens"]):
            is_listed = "batching" in self._request.named or micro_tokens != ANY
            best_gain = max((trial.plan.gain for trial in self.trials if trial.plan), default=1)
            if not is_listed and self._predicted_gain(batching) <= best_gain + LEAST_TIE:
                continue
            found = self._try(batching, most_tokens=math.inf if micro_tokens == ANY else int(micro_tokens))
            if isinstance(found, Trial):
                self.trials.append(found)
            else:
                self.notes.append(f"batching={batching} is not used: {found}.")

    def best(self) -> Trial:
        """Return the fastest. A tie goes to the fixed split, unless the user has ruled that out."""
        by_gain = {}
        for trial in self.trials:
            if trial.plan and (is_required(self._request) or is_clear_gain(trial.plan.gains)):
                by_gain[trial.plan.gain] = trial
        return by_gain[max(by_gain)] if by_gain else self._winner

    def gain_of(self, batching: str) -> float | None:
        """Measure its gain, if there is a clear one, without confirming it. That suits a run that cannot use it."""
        if self._predicted_gain(batching) < 1 + LEAST_TIE or self._broken_rule(batching):
            return None
        dynamic = self._budgets.ladder(*self._measured_budgets(batching, most_tokens=math.inf))
        timed = self._measure(self._candidate(batching, dynamic), "retiming", dynamic)
        if timed.fits and timed.plan and is_clear_gain(timed.plan.gains):
            return timed.plan.gain
        return None

    def _predicted_gain(self, batching: str) -> float:
        return self._budgets.predicted_gain(self._budgets.ladder(self._budgets.first_guess()), batching)

    def _broken_rule(self, batching: str) -> str | None:
        # No rule depends on the number of tokens.
        return self._space.broken_rule(self._winner.candidate.with_knobs(batching=batching, micro_tokens=2))

    def _candidate(self, batching: str, dynamic: DynamicBatching, most_tokens: float = math.inf) -> Candidate:
        _, largest_budget = dynamic.budgets[-1]
        return self._winner.candidate.with_knobs(batching=batching, micro_tokens=int(min(largest_budget, most_tokens)))

    def _try(self, batching: str, most_tokens: float) -> Trial | str:
        """Return the confirmed trial, or the reason why there is none."""
        if reason := self._broken_rule(batching):
            return reason
        if math.isfinite(most_tokens):
            self._budgets.useful_tokens = max(int(most_tokens), self._space.context.workload.seq)
        for dynamic in self._ladders(batching, most_tokens):
            candidate = self._candidate(batching, dynamic, most_tokens)
            confirmed = self._measure(candidate, "confirmation", dynamic)
            if not confirmed.ran_out:
                break
        if not confirmed.fits:
            return _why_it_failed(confirmed)
        timed = self._measure(candidate, "retiming", dynamic)
        if not timed.fits:
            return _why_it_failed(timed)
        check = self._check(candidate, dynamic)
        if check.is_refused:
            return f"it {check.finding()}"
        if with_cudnn := self._faster_with_cudnn(candidate, dynamic, without=timed):
            confirmed, timed = with_cudnn
        return with_dynamic_batching(self._winner, confirmed, timed).model_copy(update={"gradient": check})

    def _ladders(self, batching: str, most_tokens: float) -> list[DynamicBatching]:
        """Measure the budgets, and return ever safer ladders of them. The last rests on the winner alone."""
        least, deep = self._measured_budgets(batching, most_tokens)
        ladders = [self._budgets.ladder(least, deep, share) for share in _SHARES]
        ladders.append(self._budgets.ladder(least_tokens=None, share=_SHARES[1]))
        return list(dict.fromkeys(ladders))

    def _faster_with_cudnn(
        self, candidate: Candidate, dynamic: DynamicBatching, without: Trial
    ) -> tuple[Trial, Trial] | None:
        """Return a confirmation and a timing, if cuDNN gains here too. Groups have more shapes than a fixed split."""
        if not may_use_cudnn(self._winner.candidate, self._space.context):
            return None
        dynamic = dynamic.model_copy(update={"cudnn_attention": True})
        timed = self._measure(candidate, "retiming", dynamic)
        gains = [theirs / ours for ours, theirs in zip(without.timings, timed.timings, strict=False)]
        if not (timed.fits and is_clear_gain(gains)):
            return None
        confirmed = self._measure(candidate, "confirmation", dynamic)
        return (confirmed, timed) if confirmed.fits else None

    def _measured_budgets(self, batching: str, most_tokens: float) -> tuple[int | None, int | None]:
        """Return the tokens that fit at the least depth, and at the winner's if that has room to spare."""
        budgets = self._budgets
        known = budgets.known
        first = Budget(budgets.depths[0], budgets.first_guess())
        least = self._screen_budget(first, batching, most_tokens, screens=_SCREENS)
        guess = budgets.next_guess(known.tokens, self._winner.peak_bytes or self._space.context.budget_bytes)
        if known.depth == first.depth or guess < _WORTH_A_SCREEN * max(known.tokens, least or 0):
            return least, None
        return least, self._screen_budget(Budget(known.depth, guess), batching, most_tokens, screens=_SCREENS // 2)

    def _screen_budget(self, start: Budget, batching: str, most_tokens: float, screens: int) -> int | None:
        """Return the most tokens that fitted at this depth. Each screen's peak points to the next size to try."""
        tokens = start.tokens
        fitted = 0
        failed = math.inf
        for _ in range(screens):
            dynamic = self._budgets.with_budgets(Budget(start.depth, tokens))
            trial = self._measure(self._candidate(batching, dynamic, most_tokens), "screen", dynamic)
            if not (trial.fits or trial.ran_out):
                break
            guess = self._budgets.next_guess(tokens, trial.needed_bytes) if trial.needed_bytes else 0.7 * tokens
            if trial.fits:
                fitted = min(tokens, int(guess))  # A fit with too little room counts for what would leave enough.
            else:
                failed = tokens
            is_guess_refuted = not trial.fits and guess <= fitted
            tokens = int((fitted + failed) / 2 if is_guess_refuted else min(guess, 0.9 * failed))
            if tokens <= max(_CLOSE_ENOUGH * fitted, 2):
                break
        return fitted or None


def _why_it_failed(trial: Trial) -> str:
    return "its worst groups do not fit" if trial.ran_out else str(trial.reason)
