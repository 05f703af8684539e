"""A plan's answer as options: each method, on each of the cards, numbers of cards and lengths that it compares."""

from collections.abc import Sequence
from typing import NamedTuple

from autofit.records.cost import cost_range
from autofit.records.queries import each_method_on, has_room
from autofit.records.ranking import speed
from autofit.records.run import CardCount, Length, Run
from autofit.records.trial import Trial


class Option(NamedTuple):
    trial: Trial
    """The method's best fit, or else its smallest candidate."""
    card: str
    processes: int
    seq: int
    price: float | None
    """What an hour of all its cards costs."""

    @property
    def method(self) -> str:
        return self.trial.candidate.method


def options_of(run: Run) -> list[Option]:
    """Return the options that were asked about, from the smallest card."""
    if run.card_counts:
        return _of_counts(run.card_counts, run.workload.seq)
    processes = run.workload.processes
    options = []
    for card in run.cards:
        trials_by_seq = {run.workload.seq: each_method_on(card.name, run)}
        if run.lengths and not run.finds_longest:
            trials_by_seq = {length.seq: _trials_in(length) for length in run.lengths if length.card == card.name}
        price = card.price * processes if card.price else None
        for seq, trials in trials_by_seq.items():
            options += [Option(trial, card.name, processes, seq, price) for trial in trials]
    return options


def offers_of(run: Run) -> list[Option]:
    """Return the other cards, and numbers of cards, for the methods that fit on none that was asked about."""
    return _of_counts(run.elsewhere or (), run.workload.seq)


def cheapest(trials: Sequence[Trial]) -> list[Trial]:
    """Return the priced fits whose range of cost overlaps the lowest. Only one that is alone here is the cheapest."""
    costs = [(trial, cost) for trial in trials if (cost := cost_range(trial))]
    ceiling = min((cost.high for _, cost in costs), default=0)
    return [trial for trial, cost in costs if cost.low <= ceiling]


def picks(options: Sequence[Option]) -> list[Option]:
    """Return the fits among one method's options that are worth showing, the likeliest choice first.

    With prices those are the priced ones, by cost. Otherwise they are the fewest and smallest cards, and the fastest.
    """
    fits = [option for option in options if option.trial.fits]
    if priced := [option for option in fits if option.trial.run_cost]:
        return sorted(priced, key=lambda option: (not has_room(option.trial), option.trial.run_cost))
    fits = [option for option in fits if has_room(option.trial)] or fits
    if not fits:
        return []
    smallest = min(fits, key=lambda option: option.processes)
    fastest = max(fits, key=lambda option: speed(option.trial))
    return [smallest] if fastest is smallest else [smallest, fastest]


def main_methods(methods: Sequence[str]) -> list[str]:
    """Leave out LISA on adapters where LISA and LoRA are both there, since it differs little from LoRA in cost."""
    if "lisa" in methods and "lora" in methods:
        return [method for method in methods if method != "lisa-lora"]
    return list(methods)


def _of_counts(rows: Sequence[CardCount], seq: int) -> list[Option]:
    return [Option(trial, row.card, row.processes, seq, row.price) for row in rows for trial in _trials_in(row)]


def _trials_in(row: CardCount | Length) -> tuple[Trial, ...]:
    if row.by_method or row.best is None:
        return row.by_method
    return (row.best,)  # An older plan kept no more, and an offer is for one method.
