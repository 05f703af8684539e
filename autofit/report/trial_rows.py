"""A run's trials with their place in it, which every table and chart starts from."""

import functools
from dataclasses import dataclass

from autofit.records.frontier import frontier
from autofit.records.ranking import card_of, standing
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.wording.settings import all_labels, winner_labels
from autofit.report.wording.trials import outcome_label
from autofit.safe_text import one_line
from autofit.spec.knobs import KNOBS, Candidate, Value


@dataclass(frozen=True, kw_only=True)
class Row:
    number: int
    """From 1, as the search printed it."""
    trial: Trial
    candidate: Candidate
    is_winner: bool
    on_frontier: bool
    on_method_frontier: bool
    stands: bool
    """It fitted, and no other trial of its candidate failed."""
    layers: int
    """How many the model has."""
    confirmed_as: int | None
    """The number of the confirmation that takes this screen's place."""
    is_winners_own: bool
    """It is an earlier trial of the winner, with dynamic batching or without, and so no rival."""

    @property
    def is_predicted(self) -> bool:
        return self.trial.evidence == "predicted"

    @property
    def has_figures(self) -> bool:
        return self.trial.needed_bytes is not None and bool(self.trial.tokens_per_second)

    @property
    def is_uncertain(self) -> bool:
        return self.trial.prediction is not None and self.trial.prediction.is_uncertain

    @property
    def outcome(self) -> str:
        if self.trial.fits and not self.stands:
            return "fitted, but failed in another trial"
        outcome = outcome_label(self.trial).replace("_", " ")
        return f"{outcome}, uncertain" if self.is_uncertain else outcome

    @property
    def card(self) -> str:
        """The card that it was predicted for. Empty for a measured trial."""
        return one_line(card_of(self.trial) or "")

    @property
    def is_regrouped(self) -> bool:
        """Dynamic batching overrides the split and the checkpointing that its knobs hold."""
        return self.trial.plan is not None and self.candidate.regroups

    @property
    def labels(self) -> tuple[str, ...]:
        """The method, and then each setting."""
        if self.is_regrouped:
            return tuple(map(one_line, winner_labels(self.trial, self.layers)))
        return labels_of(self.candidate, self.layers)

    @property
    def description(self) -> str:
        return ", ".join(self.labels)


@functools.lru_cache(maxsize=2**16)  # The table and each chart ask for every trial's.
def labels_of(candidate: Candidate, layers: int) -> tuple[str, ...]:
    return tuple(one_line(label) for label in all_labels(candidate, layers))


def rows_of(run: Run) -> list[Row]:
    # Trials are kept by identity: one holds a dict, so it has no hash, and searching a list for each is quadratic.
    on_frontier = {id(trial) for trial in frontier(run.trials)}
    methods = {trial.candidate.method for trial in run.trials}
    on_method_frontier = {id(trial) for method in methods for trial in frontier(run.trials, method)}
    stands = {id(trial) for trial in standing(run.trials)}
    winner = _winning_trial(run)
    winners_candidates = (winner.candidate, winner.fixed_split) if winner else ()
    numbered = list(enumerate(run.trials, start=1))
    confirmations = {trial.candidate: number for number, trial in numbered if trial.confirmed and id(trial) in stands}
    return [
        Row(
            number=number,
            trial=trial,
            candidate=trial.candidate,
            is_winner=trial is winner,
            on_frontier=id(trial) in on_frontier,
            on_method_frontier=id(trial) in on_method_frontier,
            stands=id(trial) in stands,
            layers=run.layers,
            confirmed_as=confirmations.get(trial.candidate) if trial.fits and not trial.confirmed else None,
            is_winners_own=id(trial) in stands and trial is not winner and trial.candidate in winners_candidates,
        )
        for number, trial in numbered
    ]


def _winning_trial(run: Run) -> Trial | None:
    """Return the one of `run.trials` that `run.best` is a copy of, or else the nearest with its knobs."""
    best = run.best
    if best is None:
        return None
    alike = [trial for trial in run.trials if trial.fits and trial.knobs == best.knobs]
    return max(alike, key=lambda trial: (trial == best, trial.confirmed), default=None)


def knob_names(rows: list[Row]) -> list[str]:
    """Return the knobs that any trial has: in the order they are declared, then those of a later release."""
    present = dict.fromkeys(knob for row in rows for knob in row.trial.knobs)
    return [knob for knob in {**KNOBS, **present} if knob in present]


def value_text(value: Value) -> str:
    """Return a knob's value as it is typed on the command line."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def value_order(value: Value) -> tuple[bool, int, str]:
    """Return a sort key that puts numbers first, by size, so that `all` layers comes after any count of them."""
    return (True, 0, value) if isinstance(value, str) else (False, value, "")
