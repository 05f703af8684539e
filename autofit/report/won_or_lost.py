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
from autofit.report.wording.quantities import marked
from autofit.report.wording.trials import tie_break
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
_SAME_SPEED = 0.005
"""A smaller difference would be shown as 0%."""


class Verdict(NamedTuple):
    text: str
    detail: str = ""
    """The error's own words."""


def verdicts(run: Run, rows: list[Row]) -> dict[int, Verdict]:
    """Return each trial's verdict, by its number."""
    judge = _PlanJudge(run, rows) if run.cards else _SearchJudge(run, rows)
    failed = {(row.candidate, row.card): row for row in rows if not row.trial.fits}
    inexact_like = inexact_in(run.trials)
    row_of = {id(row.trial): row for row in rows}

    def verdict(row: Row) -> Verdict:
        if not row.trial.fits:
            return _failure(row.trial, run)
        if row.stands:
            return Verdict(judge.sentence(row))
        inexact = inexact_like(row.trial.knobs)
        other = row_of[id(inexact)] if inexact else failed[row.candidate, row.card]
        text, detail = _failure(other.trial, run)
        return Verdict(f"Fitted here, but trial {other.number} ruled it out. {text}", detail)

    return {row.number: verdict(row) for row in rows}


def _failure(trial: Trial, run: Run) -> Verdict:
    reason = one_line(trial.reason or "")
    if trial.inexact:
        return Verdict(f"Not exact: {reason}.")
    where = ""
    if trial.phase:
        where = " " + _PHASES.get(trial.phase, f"in the {one_line(trial.phase)}")
    if trial.outcome is not Outcome.OVER_BUDGET:
        return Verdict(f"{OUTCOMES[trial.outcome].capitalize()}{where}.", reason)

    # The figure is the one that the table shows, so that a reader's own subtraction agrees.
    is_predicted = trial.evidence == "predicted"
    shown_bytes = trial.needed_bytes if is_predicted else trial.peak_bytes
    budget_bytes = trial.prediction.budget_bytes if trial.prediction else run.budget_bytes
    over_bytes = (shown_bytes or 0) - budget_bytes
    budget = f"the budget of {format_bytes(budget_bytes)}"
    if over_bytes <= 0:
        return Verdict(f"Over {budget}{where}.", reason)
    if not is_predicted:
        return Verdict(f"Peaked {format_bytes(over_bytes)} over {budget}{where}.")
    text = f"Needs ~{format_bytes(over_bytes)} more than {budget}."
    if trial.prediction and trial.prediction.is_uncertain:
        text += " That is within the prediction's error."
    return Verdict(text)


def _compared_speed(trial: Trial, other: Trial, others_name: str) -> str:
    ratio = speed(trial) / (speed(other) or 1)
    if ratio >= 2:
        return marked(f"{ratio:.1f} times as fast as {others_name}", trial.evidence)
    if abs(ratio - 1) < _SAME_SPEED:
        return f"As fast as {others_name}"
    direction = "faster" if ratio > 1 else "slower"
    return marked(f"{abs(ratio - 1):.0%} {direction} than {others_name}", trial.evidence)


class _SearchJudge:
    """Explains the measured trials that still stand."""

    def __init__(self, run: Run, rows: list[Row]) -> None:
        self._prefer = run.prefer
        self._winner = next((row for row in rows if row.is_winner), None)
        # The ranking compares screens, and dynamic batching is added to its winner afterwards.
        screens = [trial for trial in screens_standing(run.trials) if not trial.plan]
        self._screens = {trial.candidate: trial for trial in screens}
        self._tie = tie_width(screens)
        in_the_race = contenders(screens, run.prefer)
        numbers = {id(row.trial): row.number for row in rows}
        self._contender_numbers = {trial.candidate: numbers[id(trial)] for trial in in_the_race}
        self._less_work_than = least_work_among(self._contender_numbers)
        self._fastest = max(in_the_race, key=speed, default=None)

    def sentence(self, row: Row) -> str:
        winner = self._winner
        if winner is None:
            return "Fitted, but the search ended with no winner confirmed."
        if row.is_winner:
            return "Won, and was confirmed." if row.trial.confirmed else "Leads, but is not confirmed."
        if row.candidate == winner.candidate:
            return f"The winner's own first trial. Trial {winner.number} confirmed it."

        winners_batching = winner.trial.plan
        if winners_batching and row.candidate == winner.trial.fixed_split:
            if row.confirmed_as:
                return f"The winner's own first trial, with a fixed split. Trial {row.confirmed_as} confirmed it."
            return (
                f"The winner with a fixed split. Dynamic batching makes it {winners_batching.gain:.2f} times as fast."
            )
        if batching := row.trial.plan:
            gain = f"Here dynamic batching is {batching.gain:.2f} times as fast as the fixed split"
            if winners_batching:
                return f"{gain}; for the winner it is {winners_batching.gain:.2f} times."
            return f"{gain}; without a clear gain, the fixed split wins."
        if not speed(row.trial):
            return "Fitted, but its speed was not measured."
        return self._why_it_lost(row, winner)

    def _why_it_lost(self, row: Row, winner: Row) -> str:
        """Compare a trial's screen with the winner's, both with a fixed split."""
        ours = winner.trial.fixed_split
        theirs = row.candidate
        best = self._screens.get(ours, winner.trial)
        trial = self._screens.get(theirs, row.trial)
        pace = _compared_speed(trial, best, "the winner's fixed split" if winner.trial.plan else "the winner")
        behind = 1 - speed(trial) / (speed(best) or 1)

        if trial.provisional and not best.provisional:
            return f"{pace} on a rough timing. The search ended before it was timed properly."
        if behind > self._tie:
            return f"{pace}."
        if self._prefer == "quality" and theirs.change_rank() > ours.change_rank():
            return f"{pace}, but it changes learning more, and prefer=quality."
        if theirs not in self._contender_numbers:
            leaner = self._who_does_less_work(theirs, winner=ours)
            return f"{pace}, but it is {leaner} with more layers recomputed, and extra work never wins."
        if trial.compile_seconds and not best.compile_seconds and behind < 0:
            return f"{pace}, too little to repay {trial.compile_seconds:.0f} s of compiling."
        if theirs.tie_rank() > ours.tie_rank() and speed(best) >= speed(trial) * (1 - self._tie):
            return f"{pace}: a tie, within the noise of {self._tie:.0%}. The winner {tie_break(ours, theirs)}."
        if self._fastest and speed(trial) < speed(self._fastest) * (1 - self._tie):
            return f"{pace}, and too far behind the fastest trial to tie with it (over {self._tie:.0%})."
        return f"{pace}, but it was not confirmed."

    def _who_does_less_work(self, candidate: Candidate, *, winner: Candidate) -> str:
        if winner.is_less_work_than(candidate):
            return "the winner"
        if leaner := self._less_work_than(candidate):
            return f"trial {self._contender_numbers[leaner]}"
        return "another fit"


class _PlanJudge:
    """Explains the predictions that fit."""

    def __init__(self, run: Run, rows: list[Row]) -> None:
        self._prefer = run.prefer
        self._winner = next((row for row in rows if row.is_winner), None)
        by_card = defaultdict(list)
        for row in rows:
            by_card[row.card].append(row.trial)
        self._bests = {card: best_of_plan(trials, run.prefer) for card, trials in by_card.items()}
        if self._winner:
            self._bests[self._winner.card] = self._winner.trial

    def sentence(self, row: Row) -> str:
        trial = row.trial
        best = self._bests[row.card] or trial
        doubt = ""
        if not is_sure_fit(trial):
            doubt = " It is too near the budget, or too far from what was traced, to be a sure fit."
        if row.is_winner or self._winner is None:
            return f"The predicted best{self._why_this_card(trial)}.{doubt}"
        if trial is best:
            overall = self._winner.trial
            pace = _compared_speed(trial, overall, f"the best on {self._winner.card}")
            return f"The best on this card. {pace}{_why_another_card(trial, overall)}.{doubt}"

        pace = _compared_speed(trial, best, "the best on this card")
        if doubt and is_sure_fit(best):
            return f"{pace}.{doubt}"
        changes_more = row.candidate.change_rank() > best.candidate.change_rank()
        if changes_more and self._prefer == "quality":
            return f"{pace}. It changes learning more, and prefer=quality."
        if changes_more and speed(trial) >= (1 - _SAME_SPEED) * speed(best):
            return f"{pace}: a tie, which goes to the one that changes learning less."
        if speed(trial) < speed(best):
            return f"{pace}."
        return f"{pace}: a tie, which goes to the one that does less work, or is nearer to the defaults."

    def _why_this_card(self, best: Trial) -> str:
        if len(self._bests) <= 1:
            return ""
        return ": the cheapest run" if best.run_cost else ", on the smallest card that fits"


def _why_another_card(trial: Trial, best: Trial) -> str:
    """Say why the best is on another card: with prices it is the cheapest run, and without them the smallest card."""
    if is_sure_fit(best) and not is_sure_fit(trial):
        return ""
    if not best.run_cost:
        return ", which is the smallest card that fits"
    if not trial.run_cost:
        return "; this card has no price"
    ratio = trial.run_cost / best.run_cost
    if ratio >= 2:
        return f"; its run costs ~{ratio:.1f} times as much"
    return f"; its run costs ~{ratio - 1:.0%} more"
