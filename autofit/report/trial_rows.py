"""A run's trials with their place in it, which every table and chart starts from."""

import functools
from dataclasses import dataclass

from autofit.records.frontier import frontier
from autofit.records.ranking import card_of, standing
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.wording.settings import describe, labels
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
    layers: int = 0
    """The model's."""
    confirmed_as: int | None = None
    """For a screen, the number of the confirmation that takes its place."""
    is_winners_own: bool = False
    """An earlier trial of the winner, with dynamic batching or without, and so no rival."""

    @property
    def is_predicted(self) -> bool:
        return self.trial.evidence == "predicted"

    @property
    def has_figures(self) -> bool:
        return self.trial.needed_bytes is not None and bool(self.trial.tokens_per_second)

    @property
    def outcome(self) -> str:
        if self.trial.fits and not self.stands:
            return "fitted, but failed in another trial"
        is_uncertain = self.trial.prediction is not None and self.trial.prediction.is_uncertain
        return outcome_label(self.trial).replace("_", " ") + ", uncertain" * is_uncertain

    @property
    def card(self) -> str:
        """Empty for a measured trial."""
        return one_line(card_of(self.trial) or "")

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(map(one_line, labels(self.candidate)))

    @property
    def label(self) -> str:
        return label_of(self.candidate, self.layers)


@functools.lru_cache(maxsize=2**16)  # The table and each chart ask for every trial's.
def label_of(candidate: Candidate, layers: int) -> str:
    return one_line(describe(candidate, layers))


def rows_of(run: Run) -> list[Row]:
    # By identity: a trial holds a dict, so it has no hash, and searching a list for each would be quadratic.
    overall = set(map(id, frontier(run.trials)))
    methods = {trial.candidate.method for trial in run.trials}
    by_method = {id(trial) for method in methods for trial in frontier(run.trials, method)}
    stands = set(map(id, standing(run.trials)))
    same = [trial for trial in run.trials if run.best and trial.fits and trial.knobs == run.best.knobs]
    winner = max(same, key=lambda trial: (trial == run.best, trial.confirmed), default=None)
    winners_own = (winner.candidate, winner.candidate.with_fixed_split) if winner else ()
    confirmations = {t.candidate: n for n, t in enumerate(run.trials, start=1) if t.confirmed and id(t) in stands}
    return [
        Row(
            number=number,
            trial=trial,
            candidate=trial.candidate,
            is_winner=trial is winner,
            on_frontier=id(trial) in overall,
            on_method_frontier=id(trial) in by_method,
            stands=id(trial) in stands,
            layers=run.layers,
            confirmed_as=confirmations.get(trial.candidate) if trial.fits and not trial.confirmed else None,
            is_winners_own=id(trial) in stands and trial is not winner and trial.candidate in winners_own,
        )
        for number, trial in enumerate(run.trials, start=1)
    ]


def knob_names(rows: list[Row]) -> list[str]:
    """Those that any trial has, in the order they are declared, then those of a later release."""
    present = dict.fromkeys(knob for row in rows for knob in row.trial.knobs)
    return [knob for knob in {**KNOBS, **present} if knob in present]


def value_text(value: Value) -> str:
    """As it is typed on the command line."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def value_order(value: Value) -> tuple[bool, int, str]:
    """Numbers first, by size, so that `all` layers comes after any count of them."""
    return (True, 0, value) if isinstance(value, str) else (False, value, "")


def workload_text(run: Run) -> str:
    workload, environment = run.workload, run.environment
    target = f" + {workload.target_seq:,} target" if workload.target_seq else ""
    parts = (
        workload.task,
        f"{workload.seq:,}{target} tokens",
        f"effective batch {workload.effective_batch}",
        f"{workload.processes} processes" if workload.processes > 1 else None,
        f"{len(run.cards)} cards compared" if len(run.cards) > 1 else environment.device_name or environment.device,
        run.evidence,
        None if run.complete else "incomplete",
    )
    return ", ".join(filter(None, parts))
