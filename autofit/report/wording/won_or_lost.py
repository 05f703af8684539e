"""Why each trial won or lost, in a sentence. It follows the rules of records/ranking.py, in their order."""

from collections import defaultdict
from typing import NamedTuple

from autofit.records.queries import best_of_plan
from autofit.records.ranking import (
    contenders,
    inexact_in,
    is_sure_fit,
    least_work_among,
    screens_standing,
    speed,
    tie_width,
)
from autofit.records.run import Run
from autofit.records.trial import Outcome, Trial
from autofit.report.trial_rows import Row
from autofit.report.wording.trials import TIE_BREAKS
from autofit.safe_text import one_line
from autofit.spec.knobs import Candidate
from autofit.values import format_bytes

OUTCOMES = {
    Outcome.FITS: "fits",
    Outcome.OOM: "out of memory",
    Outcome.OVER_BUDGET: "over budget",
    Outcome.UNSUPPORTED: "not supported",
    Outcome.TIMEOUT: "timed out",
    Outcome.CRASHED: "crashed",
}
_PHASES = {
    "load": "while loading the model",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "save": "while saving",
    "reload": "while loading what it saved",
    "comparison": "in the gradient check",
}


class Verdict(NamedTuple):
    text: str
    detail: str = ""
    """The error's own words."""


def verdicts(run: Run, rows: list[Row]) -> dict[int, Verdict]:
    """By trial number."""
    judge = _PlanJudge(run, rows) if run.cards else _SearchJudge(run, rows)
    failed = {(row.candidate, row.card): row for row in rows if not row.trial.fits}
    inexact_like, row_of = inexact_in(run.trials), {id(row.trial): row for row in rows}

    def verdict(row: Row) -> Verdict:
        if not row.trial.fits:
            return _failure(row.trial, run)
        if row.stands:
            return judge.of(row)
        inexact = inexact_like(row.trial.knobs)
        other = row_of[id(inexact)] if inexact else failed[row.candidate, row.card]
        text, detail = _failure(other.trial, run)
        return Verdict(f"Fitted here, but trial {other.number} ruled it out. {text}", detail)

    return {row.number: verdict(row) for row in rows}


def _failure(trial: Trial, run: Run) -> Verdict:
    reason = one_line(trial.reason or "")
    where = " " + _PHASES.get(trial.phase, f"in the {one_line(trial.phase)}") if trial.phase else ""
    if trial.inexact:
        return Verdict(f"Not exact: {reason}.")
    if trial.outcome is not Outcome.OVER_BUDGET:
        return Verdict(f"{OUTCOMES[trial.outcome].capitalize()}{where}.", reason)
    # Its figure is the one that the table shows, so that a reader's own subtraction agrees.
    is_predicted = trial.evidence == "predicted"
    budget = trial.prediction.budget_bytes if trial.prediction else run.budget_bytes
    over = ((trial.needed_bytes if is_predicted else trial.peak_bytes) or 0) - budget
    if over <= 0:
        return Verdict(f"Over the budget of {format_bytes(budget)}{where}.", reason)
    amount = f"Needs ~{format_bytes(over)} more than" if is_predicted else f"Peaked {format_bytes(over)} over"
    doubt = " That is within the prediction's error." * bool(trial.prediction and trial.prediction.is_uncertain)
    return Verdict(f"{amount} the budget of {format_bytes(budget)}{where * (not is_predicted)}.{doubt}")


def _pace(trial: Trial, other: Trial, name: str) -> str:
    ratio, about = speed(trial) / (speed(other) or 1), "~" * (trial.evidence == "predicted")
    if ratio >= 2:
        return f"{about}{ratio:.1f} times as fast as {name}"
    if abs(ratio - 1) < 0.005:
        return f"As fast as {name}"
    return f"{about}{abs(ratio - 1):.0%} {'faster' if ratio > 1 else 'slower'} than {name}"


class _SearchJudge:
    def __init__(self, run: Run, rows: list[Row]) -> None:
        self._prefer = run.prefer
        self._winner = next((row for row in rows if row.is_winner), None)
        # The ranking compares screens, and dynamic batching is added to its winner afterwards.
        fits = [trial for trial in screens_standing(run.trials) if not trial.plan]
        self._fixed = self._winner.candidate.with_fixed_split if self._winner else None
        self._screens = {trial.candidate: trial for trial in fits}
        self._tie, among = tie_width(fits), contenders(fits, run.prefer)
        numbers = {id(row.trial): row.number for row in rows}
        self._contenders = {trial.candidate: numbers[id(trial)] for trial in among}
        self._less_work_than = least_work_among(self._contenders)
        self._fastest = max(among, key=speed, default=None)

    def of(self, row: Row) -> Verdict:
        winner, plan = self._winner, self._winner and self._winner.trial.plan
        if winner is None or self._fixed is None:
            return Verdict("Fitted, but the search ended with no winner confirmed.")
        if row.is_winner:
            return Verdict("Won, and was confirmed." if row.trial.confirmed else "Leads, but is not confirmed.")
        if row.candidate == winner.candidate:
            return Verdict(f"The winner's own first trial. Trial {winner.number} confirmed it.")
        if plan and row.candidate == self._fixed:
            if row.confirmed_as:
                return Verdict(
                    f"The winner's own first trial, with a fixed split. Trial {row.confirmed_as} confirmed it."
                )
            return Verdict(f"The winner with a fixed split. Dynamic batching makes it {plan.gain:.2f} times as fast.")
        if own := row.trial.plan:
            lost = f"the winner's plan gives {plan.gain:.2f}" if plan else "without a clear gain, the fixed split wins"
            return Verdict(f"This dynamic batching is {own.gain:.2f} times as fast as the fixed split; {lost}.")
        if not speed(row.trial):
            return Verdict("Fitted, but its speed was not measured.")
        return Verdict(self._against(row, self._screens.get(self._fixed, winner.trial), self._fixed))

    def _against(self, row: Row, best: Trial, ours: Candidate) -> str:
        trial, theirs = self._screens.get(row.candidate, row.trial), row.candidate
        name = "the winner's fixed split" if self._winner and self._winner.trial.plan else "the winner"
        pace, behind = _pace(trial, best, name), 1 - speed(trial) / (speed(best) or 1)
        if trial.provisional and not best.provisional:
            return f"{pace} on a rough timing. The search ended before it was timed properly."
        if behind > self._tie:
            return f"{pace}."
        if self._prefer == "quality" and theirs.change_rank() > ours.change_rank():
            return f"{pace}, but it changes learning more, and prefer=quality."
        if theirs not in self._contenders:
            who = "another fit"
            if ours.is_less_work_than(theirs):
                who = "the winner"
            elif leaner := self._less_work_than(theirs):
                who = f"trial {self._contenders[leaner]}"
            return f"{pace}, but it is {who} with more layers recomputed, and extra work never wins."
        if trial.compile_seconds and not best.compile_seconds and behind < 0:
            return f"{pace}, too little to repay {trial.compile_seconds:.0f} s of compiling."
        if theirs.tie_rank() > ours.tie_rank() and speed(best) >= speed(trial) * (1 - self._tie):
            parts = zip(TIE_BREAKS, ours.tie_rank(), theirs.tie_rank(), strict=False)
            why = next((reason for reason, one, other in parts if one != other), TIE_BREAKS[-1])
            return f"{pace}: a tie, within the noise of {self._tie:.0%}. The winner {why}."
        if self._fastest and speed(trial) < speed(self._fastest) * (1 - self._tie):
            return f"{pace}, and too far behind the fastest trial to tie with it (over {self._tie:.0%})."
        return f"{pace}, but it was not confirmed."


def _why_another_card(trial: Trial, best: Trial) -> str:
    """With prices the cheapest run is the best, and without them the smallest card."""
    if is_sure_fit(best) and not is_sure_fit(trial):
        return ""
    if not best.run_cost:
        return ", which is the smallest card that fits"
    if not trial.run_cost:
        return "; this card has no price"
    ratio = trial.run_cost / best.run_cost
    return f"; its run costs ~{f'{ratio:.1f} times as much' if ratio >= 2 else f'{ratio - 1:.0%} more'}"


class _PlanJudge:
    def __init__(self, run: Run, rows: list[Row]) -> None:
        by_card = defaultdict(list)
        for row in rows:
            by_card[row.card].append(row.trial)
        self._bests = {card: best_of_plan(trials, run.prefer) for card, trials in by_card.items()}
        self._prefer, self._winner = run.prefer, next((row for row in rows if row.is_winner), None)
        if self._winner:
            self._bests[self._winner.card] = self._winner.trial

    def of(self, row: Row) -> Verdict:
        trial, best, winner = row.trial, self._bests[row.card] or row.trial, self._winner
        doubt = " It is too near the budget, or too far from what was traced, to be a sure fit." * (
            not is_sure_fit(trial)
        )
        if row.is_winner or winner is None:
            why = ": the cheapest run" if trial.run_cost else ", on the smallest card that fits"
            return Verdict(f"The predicted best{why * (len(self._bests) > 1)}.{doubt}")
        if trial is best:
            pace = _pace(trial, winner.trial, f"the best on {winner.card}")
            return Verdict(f"The best on this card. {pace}{_why_another_card(trial, winner.trial)}.{doubt}")
        pace = _pace(trial, best, "the best on this card")
        changes_more = row.candidate.change_rank() > best.candidate.change_rank()
        if doubt and is_sure_fit(best):
            return Verdict(f"{pace}.{doubt}")
        if changes_more and self._prefer == "quality":
            return Verdict(f"{pace}. It changes learning more, and prefer=quality.")
        if speed(trial) < speed(best) and not (changes_more and speed(trial) >= 0.995 * speed(best)):
            return Verdict(f"{pace}.")
        why = "changes learning less" if changes_more else "does less work, or is nearer to the defaults"
        return Verdict(f"{pace}: a tie, which goes to the one that {why}.")
