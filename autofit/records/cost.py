"""How long the whole training run takes at a trial's speed, and what it costs."""

from autofit.records.ranking import card_of
from autofit.records.run import Length, Run
from autofit.records.trial import Trial
from autofit.spec.workload import Workload

HOUR = 3600


def run_rows(workload: Workload) -> int | None:
    """In an epoch. Only the start of a stream was counted."""
    return workload.rows or (workload.data.rows if workload.data and not workload.data.is_sampled else None)


def with_time_and_cost(run: Run) -> Run:
    whole = run.workload.run_tokens if run.workload.run_steps or run_rows(run.workload) else None
    prices = {None: run.price} | {card.name: card.price for card in run.cards}

    def timed(trial: Trial | None, row_tokens: float = run.workload.source_row_tokens) -> Trial | None:
        tokens = whole and whole * row_tokens / run.workload.source_row_tokens
        if not (trial and trial.fits and trial.tokens_per_second):
            return trial
        seconds = tokens and tokens / trial.tokens_per_second + trial.compile_seconds
        price = prices.get(card_of(trial))
        cost = seconds and price and seconds / HOUR * price * run.workload.processes
        return trial.model_copy(update={"run_seconds": seconds, "run_cost": cost})

    def at_its_length(length: Length) -> Length:
        full_row = run.workload.model_copy(update={"seq": length.seq}).row_tokens
        return length.model_copy(update={"best": timed(length.best, length.row_tokens or full_row)})

    named = {name: timed(getattr(run, name)) for name in ("best", "baseline", "before")}
    lengths = tuple(map(at_its_length, run.lengths))
    return run.model_copy(update={"trials": tuple(map(timed, run.trials)), "lengths": lengths, **named})
