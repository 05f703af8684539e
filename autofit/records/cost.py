"""How long the whole training run takes at a trial's speed, and what it costs."""

from autofit.records.ranking import card_of
from autofit.records.run import Length, Run
from autofit.records.trial import Trial
from autofit.spec.workload import Workload

HOUR = 3600


def run_rows(workload: Workload) -> int | None:
    """Return the rows in an epoch, if that is known. Only the start of a stream was counted."""
    if workload.rows:
        return workload.given_rows
    return workload.data.rows if workload.data and not workload.data.is_sampled else None


def with_time_and_cost(run: Run) -> Run:
    """Set `run_seconds` and `run_cost` on each trial that fitted."""
    workload = run.workload
    tokens = workload.run_tokens if workload.run_steps or run_rows(workload) else None
    prices = {None: run.price} | {card.name: card.price for card in run.cards}

    def timed(trial: Trial, run_tokens: float | None = tokens) -> Trial:
        if not (trial.fits and trial.tokens_per_second):
            return trial
        seconds = None
        cost = None
        if run_tokens:
            seconds = run_tokens / trial.tokens_per_second + trial.compile_seconds
            if price := prices.get(card_of(trial)):
                cost = seconds / HOUR * price * workload.processes
        return trial.model_copy(update={"run_seconds": seconds, "run_cost": cost})

    def timed_at_its_length(length: Length) -> Length:
        if length.best is None:
            return length
        row_tokens = length.row_tokens or workload.model_copy(update={"seq": length.seq}).row_tokens
        run_tokens = tokens * row_tokens / workload.source_row_tokens if tokens else None
        return length.model_copy(update={"best": timed(length.best, run_tokens)})

    changes: dict[str, object] = {
        "trials": tuple(map(timed, run.trials)),
        "lengths": tuple(map(timed_at_its_length, run.lengths)),
    }
    for name in ("best", "baseline", "before"):
        if trial := getattr(run, name):
            changes[name] = timed(trial)
    return run.model_copy(update=changes)
