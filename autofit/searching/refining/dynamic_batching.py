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
from autofit.searching.refining.budgets import Budgets
from autofit.searching.space import Space
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import ANY, KNOBS, Candidate
from autofit.spec.knobs.batching import rows_differ
from autofit.spec.knobs.request import Request
from autofit.values import format_setting

_SCREENS, _WORTH_A_SCREEN = 4, 1.15
_SHARES = (1, 0.85, 0.65)
"""Fractions of the token budgets to try after each OOM."""


def is_required(request: Request) -> bool:
    return "fixed" not in request.choices["batching"] or ANY not in request.choices["micro_tokens"]


def wanted_batchings(request: Request, space: Space, sample: Sample | None) -> list[str]:
    """Flat first. A micro-batch that the user names is meant to run, so then a plan must be asked for too."""
    listed = [value for value in ("flat", "sorted") if value in request.choices["batching"]]
    names_split = any(ANY not in request.named.get(knob, (ANY,)) for knob in ("micro_batch", "accumulation"))
    is_asked_for = is_required(request) or "batching" in request.named
    if not is_asked_for and (names_split or not rows_differ(space.context.workload)):
        return []
    can_be_carried = space.context.workload.owner.can_carry(KNOBS["batching"])

    def why_not(batching: str) -> str | None:
        if is_required(request) and not can_be_carried:
            return "arguments cannot carry dynamic batching, and autofit.tune_trainer can"
        if sample and (sample.largest or not sample.pads):
            return "its batches are laid end to end already, or hold a second input whose size varies"
        reasons = [space.broken_rule(recipe.with_knobs(batching=batching)) for recipe in space.recipes]
        return reasons[0] if reasons and all(reasons) else None

    reasons = {batching: why_not(batching) for batching in listed}
    if is_required(request) and all(reasons.values()):
        raise refusal(request, next(iter(reasons.values()), None) or "micro_tokens has no effect with batching=fixed")
    return [batching for batching in listed if not reasons[batching]]


def refusal(request: Request, reason: str) -> BadInput:
    asked = [format_setting(k, request.choices[k]) for k in ("batching", "micro_tokens") if k in request.named]
    return BadInput(f"{' '.join(asked) or 'The strategy'} cannot run: {reason.removesuffix('.')}. Use batching=fixed.")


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
        self._request, self._space, self._winner, self._measure, self._check = request, space, winner, measure, check
        self._budgets = Budgets(space, winner, sample, space.context.budget_bytes, floor_tokens)
        self.trials: list[Trial] = []
        """The plans that were confirmed, timed and found exact."""
        self.notes: list[str] = []

    def try_each(self, batchings: Sequence[str]) -> None:
        for batching, most in itertools.product(batchings, self._request.choices["micro_tokens"]):
            is_listed = "batching" in self._request.named or most != ANY
            to_beat = max((trial.plan.gain for trial in self.trials if trial.plan), default=1) + LEAST_TIE
            if not (is_listed or self._predicted_gain(batching) > to_beat):
                continue
            found = self._try(batching, math.inf if most == ANY else int(most))
            if isinstance(found, Trial):
                self.trials.append(found)
            else:
                self.notes.append(f"batching={batching} is not used: {found}.")

    def best(self) -> Trial:
        """A tie goes to the fixed split, unless the user has ruled that out."""
        must = is_required(self._request)
        gains = {t.plan.gain: t for t in self.trials if t.plan and (must or is_clear_gain(t.plan.gains))}
        return gains[max(gains)] if gains else self._winner

    def gain_of(self, batching: str) -> float | None:
        """For a run that cannot take a plan, and so needs no confirmation of one."""
        if self._predicted_gain(batching) < 1 + LEAST_TIE or self._space.broken_rule(self._with_batching(batching, 2)):
            return None
        plan = self._budgets.ladder(*self._measured_budgets(batching, math.inf))
        timed = self._measure(self._with_batching(batching, plan.budgets[-1][1]), "retiming", plan)
        return timed.plan.gain if timed.fits and timed.plan and is_clear_gain(timed.plan.gains) else None

    def _predicted_gain(self, batching: str) -> float:
        return self._budgets.predicted_gain(self._budgets.ladder(self._budgets.first_guess()), batching)

    def _with_batching(self, batching: str, micro_tokens: float) -> Candidate:
        return self._winner.candidate.with_knobs(batching=batching, micro_tokens=int(micro_tokens))

    def _try(self, batching: str, most_tokens: float) -> Trial | str:
        """Return the confirmed trial, or the reason why there is none."""
        if reason := self._space.broken_rule(self._with_batching(batching, 2)):
            return reason
        if math.isfinite(most_tokens):
            self._budgets.useful_tokens = max(int(most_tokens), self._space.context.workload.seq)
        least, deep = self._measured_budgets(batching, most_tokens)
        ladders = [
            *(self._budgets.ladder(least, deep, share) for share in _SHARES),
            self._budgets.ladder(None, None, _SHARES[1]),
        ]
        for plan in dict.fromkeys(ladders):
            candidate = self._with_batching(batching, min(plan.budgets[-1][1], most_tokens))
            last = confirmed = self._measure(candidate, "confirmation", plan)
            if not confirmed.ran_out:
                break
        if confirmed.fits and (last := self._measure(candidate, "retiming", plan)).fits:
            if (check := self._check(candidate, plan)).is_refused:
                return f"it {check.finding()}"
            confirmed, last = self._faster_with_cudnn(candidate, plan, last) or (confirmed, last)
            return with_dynamic_batching(self._winner, confirmed, last).model_copy(update={"gradient": check})
        return "its worst groups do not fit" if last.ran_out else str(last.reason)

    def _faster_with_cudnn(
        self, candidate: Candidate, plan: DynamicBatching, without: Trial
    ) -> tuple[Trial, Trial] | None:
        """Return a confirmation and a timing, if cuDNN gains here too. Groups have more shapes than a fixed split."""
        if not may_use_cudnn(self._winner.candidate, self._space.context):
            return None
        plan = plan.model_copy(update={"cudnn_attention": True})
        timed = self._measure(candidate, "retiming", plan)
        gains = [theirs / ours for ours, theirs in zip(without.timings, timed.timings, strict=False)]
        if not (timed.fits and is_clear_gain(gains)):
            return None
        confirmed = self._measure(candidate, "confirmation", plan)
        return (confirmed, timed) if confirmed.fits else None

    def _measured_budgets(self, batching: str, most_tokens: float) -> tuple[int | None, int | None]:
        """At the least depth, and at the winner's if that has room to spare."""
        budgets, (depth, known) = self._budgets, self._budgets.known
        least = self._budget_at(budgets.depths[0], budgets.first_guess(), batching, most_tokens, _SCREENS)
        guess = budgets.next_guess(known, self._winner.peak_bytes or self._space.context.budget_bytes)
        if depth == budgets.depths[0] or guess < _WORTH_A_SCREEN * max(known, least or 0):
            return least, None
        return least, self._budget_at(depth, guess, batching, most_tokens, _SCREENS // 2)

    def _budget_at(self, depth: int, tokens: int, batching: str, most_tokens: float, screens: int) -> int | None:
        budgets, fitted, failed = self._budgets, 0, math.inf
        for _ in range(screens):
            candidate = self._with_batching(batching, min(tokens, most_tokens))
            trial = self._measure(candidate, "screen", budgets.plan((depth, tokens)))
            if not (trial.fits or trial.ran_out):
                break
            guess = budgets.next_guess(tokens, trial.needed_bytes) if trial.needed_bytes else 0.7 * tokens
            fitted, failed = (min(tokens, int(guess)), failed) if trial.fits else (fitted, tokens)
            tokens = int(min(guess, 0.9 * failed) if guess > fitted or trial.fits else (fitted + failed) / 2)
            if tokens <= max(1.08 * fitted, 2):
                break
        return fitted or None
