"""Dynamic batching on top of a confirmed winner: find the budgets, confirm the worst groups, and time real steps."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence

from autofit.data.sample import Sample
from autofit.records.gradient import GradientCheck
from autofit.records.ranking import LEAST_TIE, speed
from autofit.records.real_steps import is_clear_gain, with_dynamic_batching, without_balancing, without_sharing
from autofit.records.trial import Kind, Outcome, Trial
from autofit.searching.refining.backend import may_use_cudnn
from autofit.searching.refining.budgets import Budget, Budgets
from autofit.searching.refining.ways import is_named, is_required, must_balance, must_share, on_all_ranks
from autofit.searching.space import Space
from autofit.spec.dynamic_batching import DynamicBatching, Way
from autofit.spec.knobs import ANY, Candidate
from autofit.spec.knobs.request import Request

_SCREENS = 4
"""The most screens for the budget at the least depth. The winner's depth gets half as many."""
_WORTH_A_SCREEN = 1.15
"""The winner's depth is screened only if so many times the tokens that are known to fit may fit there."""
_CLOSE_ENOUGH = 1.08
_SMALLER_GROUPS = 2
"""The most sizes of gradient caching to try, for flat batching that does not fit the winner."""
_DOES_NOT_FIT = "its worst groups do not fit"
_CUTS = (0.85, 0.75, 0.75)
"""The fraction of the token budgets to keep after each OOM. A trial that has a peak is cut by its overshoot instead."""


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
        self._sample = sample
        self._winner = winner
        self._measure = measure
        self._check = check
        self._floor_tokens = floor_tokens
        self.trials: list[Trial] = []
        """The settings that were confirmed, timed and found exact."""
        self.notes: list[str] = []

    def try_each(self, ways: Sequence[Way]) -> None:
        """Try each that the user listed, or that is predicted to beat the best so far. Then try compiling the best."""
        for way, micro_tokens in itertools.product(ways, self._request.choices["micro_tokens"]):
            budgets = self._budgets_for(way)
            best_gain = max((trial.plan.gain for trial in self.trials if trial.plan), default=1)
            is_listed = is_named(self._request) or is_required(self._request)
            if not is_listed and budgets.predicted_gain() <= best_gain + LEAST_TIE:
                continue
            found = self._try(budgets, most_tokens=math.inf if micro_tokens == ANY else int(micro_tokens))
            if found == _DOES_NOT_FIT and not way.regroups:
                found = self._try_in_smaller_groups(budgets)
            if isinstance(found, Trial):
                self.trials.append(found)
            else:
                self.notes.append(f"batching={way.batching} is not used: {found}.")
        if compiled := self._faster_when_compiled(self.best()):
            self.trials.append(compiled)

    def best(self) -> Trial:
        """Return the fastest. A tie goes to the fixed split, unless the user has ruled that out."""
        by_gain = {}
        for trial in self.trials:
            if trial.plan and trial.plan.compiling_gains:  # It has beaten the best of the others.
                return trial
            if trial.plan and (is_required(self._request) or is_clear_gain(trial.plan.gains)):
                by_gain[trial.plan.gain] = trial
        return by_gain[max(by_gain)] if by_gain else self._winner

    def gain_of(self, way: Way) -> float | None:
        """Measure its gain, if there is a clear one, without confirming it. That suits a run that cannot use it."""
        budgets = self._budgets_for(way)
        if budgets.predicted_gain() < 1 + LEAST_TIE or self._broken_rule(budgets):
            return None
        dynamic = budgets.ladder(*self._measured_budgets(budgets, most_tokens=math.inf))
        timed = self._measure(budgets.candidate(dynamic), "retiming", dynamic)
        if timed.fits and timed.plan and is_clear_gain(timed.plan.gains):
            return timed.plan.gain
        return None

    def _budgets_for(self, way: Way) -> Budgets:
        budget_bytes = self._space.context.budget_bytes
        way = on_all_ranks(way, self._request, self._space, self._winner.candidate)
        return Budgets(self._space, self._winner, self._sample, budget_bytes, way=way, floor=self._floor_tokens)

    def _broken_rule(self, budgets: Budgets) -> str | None:
        return self._space.broken_rule(budgets.candidate(budgets.with_budgets(budgets.known)))

    def _try(self, budgets: Budgets, most_tokens: float) -> Trial | str:
        """Return the confirmed trial, or the reason why there is none."""
        if reason := self._broken_rule(budgets):
            return reason
        if math.isfinite(most_tokens):
            budgets.useful_tokens = max(int(most_tokens), self._space.context.workload.seq)
        dynamic, confirmed = self._confirm_budgets(budgets, most_tokens)
        if not confirmed.fits:
            return _why_it_failed(confirmed)
        candidate = budgets.candidate(dynamic, most_tokens)
        timed = self._measure(candidate, "retiming", dynamic)
        if not (timed.fits and timed.plan):
            return _why_it_failed(timed)
        if with_cudnn := self._faster_with_cudnn(candidate, dynamic, without=timed):
            confirmed, timed = with_cudnn

        assert timed.plan
        drops_sharing = not (must_share(self._request) or self._is_kept("share_prefixes", timed.plan.sharing_gains))
        if drops_sharing and candidate.balance_ranks:  # That was timed on top of sharing.
            confirmed = confirmed.model_copy(update={"knobs": confirmed.knobs | {"share_prefixes": False}})
            as_timed = dynamic.model_copy(update={"cudnn_attention": timed.plan.cudnn_attention})
            timed = self._measure(confirmed.candidate, "retiming", as_timed)
            if not (timed.fits and timed.plan):
                return _why_it_failed(timed)
        trial = with_dynamic_batching(self._winner, confirmed, timed)
        if drops_sharing and trial.candidate.share_prefixes:
            trial = without_sharing(trial)
        assert trial.plan
        if not (must_balance(self._request) or self._is_kept("balance_ranks", trial.plan.balancing_gains)):
            trial = without_balancing(trial)
        return self._checked(trial, dynamic)

    def _try_in_smaller_groups(self, budgets: Budgets) -> Trial | str:
        """Its timing sets it against a fixed split in the same groups, so it must also beat the winner's own speed."""
        found: Trial | str = _DOES_NOT_FIT
        for smaller in itertools.islice(budgets.in_smaller_groups(), _SMALLER_GROUPS):
            found = self._try(smaller, most_tokens=math.inf)
            if found != _DOES_NOT_FIT:
                break
        if not isinstance(found, Trial):
            return found
        if speed(found) <= speed(self._winner) and not is_required(self._request):
            return "it fits only in smaller groups, which are slower"
        self.notes.append(
            f"batching=flat needed gradient caching in groups of {found.candidate.gradient_caching} to fit. "
            "The fixed micro-batches that it was timed against had those groups too."
        )
        return found

    def _is_kept(self, knob: str, gains: Sequence[float]) -> bool:
        """Return False for a saving that was timed and showed no clear gain, and note that."""
        if not gains or is_clear_gain(gains):
            return True
        gain = statistics.median(gains)
        if not any(note.startswith(f"{knob} is not used") for note in self.notes):  # Each kind of batching times it.
            self.notes.append(f"{knob} is not used: it was {gain:.2f} times as fast, which is no clear gain.")
        return False

    def _checked(self, trial: Trial, dynamic: DynamicBatching) -> Trial | str:
        """Return the trial with its gradient check, or why it failed. No earlier check could balance the ranks."""
        check = self._check(trial.candidate, dynamic)
        if trial.candidate.balance_ranks and not check.is_exact:
            if must_balance(self._request):
                return f"with balance_ranks=true it {check.finding()}"
            self.notes.append(f"balance_ranks is not used: it {check.finding()}.")
            return self._checked(without_balancing(trial), dynamic)
        if check.is_refused:
            return f"it {check.finding()}"
        return trial.model_copy(update={"gradient": check})

    def _confirm_budgets(self, budgets: Budgets, most_tokens: float) -> tuple[DynamicBatching, Trial]:
        """Measure the budgets, and shrink them until a confirmation fits. Return the last ones, with their trial."""

        def confirm(dynamic: DynamicBatching) -> Trial:
            return self._measure(budgets.candidate(dynamic, most_tokens), "confirmation", dynamic)

        if not budgets.way.regroups:
            dynamic = budgets.with_budgets(budgets.known)
            return dynamic, confirm(dynamic)

        least, deep = self._measured_budgets(budgets, most_tokens)
        share = spare_factor = 1.0
        dynamic = budgets.ladder(least, deep)
        confirmed = confirm(dynamic)
        for cut in _CUTS:
            if not confirmed.ran_out:
                break
            if confirmed.outcome is Outcome.OVER_BUDGET and confirmed.peak_bytes:
                share *= budgets.share_that_fits(confirmed.peak_bytes)
            else:  # An OOM leaves no peak to go by, and spare positions may take far more than was thought.
                share *= cut
                spare_factor /= cut**2
            dynamic = budgets.ladder(least, deep, share, spare_factor)
            confirmed = confirm(dynamic)
        if confirmed.ran_out:  # Ignore the screens, and stay below the tokens that the fixed split held.
            dynamic = budgets.ladder(least_tokens=None, share=_CUTS[0]).model_copy(update={"spare_sizes": ()})
            confirmed = confirm(dynamic)
        return dynamic, confirmed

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

    def _faster_when_compiled(self, eager: Trial) -> Trial | None:
        """Return the trial with its layers compiled, if that repays its time, fits, and is exact."""
        candidate = eager.candidate.with_knobs(compile="regional")
        if eager.plan is None or eager.candidate.compile or "regional" not in self._request.choices["compile"]:
            return None
        if self._space.broken_rule(candidate):
            return None
        dynamic = eager.plan.model_copy(update={"fixed_knobs": eager.plan.fixed_knobs | {"compile": False}})
        timed = self._measure(candidate, "retiming", dynamic)
        if not (timed.fits and timed.plan and self._repays_compiling(timed, timed.plan.compiling_gains)):
            return None
        confirmed = self._measure(candidate, "confirmation", dynamic)
        if not confirmed.fits:
            return None
        check = self._check(candidate, dynamic)
        if check.is_refused:
            self.notes.append(f"compile=regional is not used: it {check.finding()}.")
            return None
        return with_dynamic_batching(self._winner, confirmed, timed).model_copy(update={"gradient": check})

    def _repays_compiling(self, timed: Trial, gains: Sequence[float]) -> bool:
        run_seconds = (self._space.context.workload.run_tokens or math.inf) / statistics.harmonic_mean(timed.timings)
        return is_clear_gain(gains) and run_seconds * (statistics.median(gains) - 1) > timed.compile_seconds

    def _measured_budgets(self, budgets: Budgets, most_tokens: float) -> tuple[int | None, int | None]:
        """Return the tokens that fit at the least depth, and at a greater one if that has room to spare."""
        known = budgets.known
        first = Budget(budgets.depths[0], budgets.first_guess())
        least = self._screen_budget(budgets, first, most_tokens, screens=_SCREENS)
        guess = budgets.deep_guess()
        if budgets.deep == first.depth or guess < _WORTH_A_SCREEN * max(known.tokens, least or 0):
            return least, None
        screens = _SCREENS if budgets.way.shares_prefixes else _SCREENS // 2
        return least, self._screen_budget(budgets, Budget(budgets.deep, guess), most_tokens, screens=screens)

    def _screen_budget(self, budgets: Budgets, start: Budget, most_tokens: float, screens: int) -> int | None:
        """Return the most tokens that fitted at this depth. Each screen's peak points to the next size to try."""
        tokens = start.tokens
        fitted = 0
        failed = math.inf
        for _ in range(screens):
            tried = Budget(start.depth, tokens)
            dynamic = budgets.with_budgets(tried)
            trial = self._measure(budgets.candidate(dynamic, most_tokens), "screen", dynamic)
            if not (trial.fits or trial.ran_out):
                break
            guess = budgets.next_guess(tried, trial.needed_bytes) if trial.needed_bytes else 0.7 * tokens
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
    return _DOES_NOT_FIT if trial.ran_out else str(trial.reason)
