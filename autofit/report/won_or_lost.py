"""Why each trial won or lost, in a sentence. The reason is the one that records/ranking.py gives."""

from collections import defaultdict
from typing import NamedTuple

from autofit.records.options import cheapest
from autofit.records.queries import has_room, ranking_of_plan
from autofit.records.ranking import inexact_in, is_sure_fit, ranking_behind, screens_standing, speed
from autofit.records.real_steps import is_clear_gain
from autofit.records.run import Run
from autofit.records.trial import Outcome, Trial
from autofit.report.trial_rows import Row
from autofit.report.wording.losses import compared_speed, loss_text
from autofit.safe_text import one_line
from autofit.spec.dynamic_batching import DynamicBatching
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


class _SearchJudge:
    """Explains the measured trials that still stand."""

    def __init__(self, run: Run, rows: list[Row]) -> None:
        self._winner = next((row for row in rows if row.is_winner), None)
        self._screens = {trial.candidate: trial for trial in screens_standing(run.trials)}
        if self._winner:
            self._ranking, self._winners_screen = ranking_behind(run.trials, self._winner.trial, run.prefer)

    def sentence(self, row: Row) -> str:
        winner = self._winner
        if winner is None:
            return "Fitted, but the search ended with no winner confirmed."
        if row.is_winner:
            return "Won, and was confirmed." if row.trial.confirmed else "Leads, but is not confirmed."
        if row.candidate == winner.candidate:
            return f"The winner's own first trial. Trial {winner.number} confirmed it."

        winners_batching = winner.trial.plan
        if row.candidate == self._winners_screen.candidate:
            if row.confirmed_as:
                return f"The winner's own first trial. Trial {row.confirmed_as} confirmed it."
            if winners_batching:
                gain = f"{winners_batching.gain:.2f} times as fast"
                return f"The winner with fixed micro-batches. Timed in turns on the same steps, dynamic is {gain}."
            return "The winner with another attention kernel, which was slower on your data."
        if batching := row.trial.plan:
            return _why_other_batching_lost(batching, winners_batching)
        if winners_batching and row.candidate == winner.trial.fixed_split:
            return "The winner with fixed micro-batches, and the attention kernel that was faster on your data."
        if not speed(row.trial):
            return "Fitted, but its speed was not measured."

        name = "the winner"
        if speed(self._winners_screen) != speed(winner.trial):
            name = "the winner's first trial"
        return loss_text(self._ranking, self._screens.get(row.candidate, row.trial), self._winners_screen, name)


def _why_other_batching_lost(batching: DynamicBatching, winners: DynamicBatching | None) -> str:
    """Kinds of dynamic batching are ranked by their gains, since each was timed beside the fixed micro-batches."""
    text = f"Here dynamic batching is {batching.gain:.2f} times as fast as fixed micro-batches on the same steps"
    if batching.gains and not is_clear_gain(batching.gains):
        text += ", which is no clear gain over their noise"
    if winners:
        text += f"; for the winner it is {winners.gain:.2f} times"
    return f"{text}."


class _PlanJudge:
    """Explains the predictions that fit."""

    def __init__(self, run: Run, rows: list[Row]) -> None:
        self._winner = next((row for row in rows if row.is_winner), None)
        by_card = defaultdict(list)
        for row in rows:
            by_card[row.card].append(row.trial)
        self._rankings = {card: ranking_of_plan(trials, run.prefer) for card, trials in by_card.items()}
        self._bests = {card: ranking.winner for card, ranking in self._rankings.items()}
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
            pace = compared_speed(trial, overall, f"the best on {self._winner.card}")
            return f"The best on this card. {pace}{_why_another_card(trial, overall)}.{doubt}"

        name = "the best on this card"
        if doubt and (is_sure_fit(best) or (has_room(best) and not has_room(trial))):
            return f"{compared_speed(trial, best, name)}.{doubt}"
        return loss_text(self._rankings[row.card], trial, best, name)

    def _why_this_card(self, best: Trial) -> str:
        if len(self._bests) <= 1:
            return ""
        return ": its range of cost has the lowest middle" if best.run_cost else ", on the smallest card that fits"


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
    text = f"; its run costs ~{ratio - 1:.0%} more"
    if len(cheapest([trial, best])) > 1:
        text += ", but their ranges of cost overlap"
    return text
