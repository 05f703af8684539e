"""How long the whole training run takes at a trial's speed, and what it costs."""

import math
from typing import NamedTuple

from autofit.records.ranking import card_of, speed
from autofit.records.run import CardCount, Length, Run
from autofit.records.trial import Trial
from autofit.spec.workload import Workload

HOUR = 3600


class Range(NamedTuple):
    low: float
    high: float

    def rounded(self, finest: float) -> "Range":
        """Widen it to ends that have two significant digits at most, and no digit finer than `finest`."""

        def step(value: float) -> float:
            return max(10 ** (math.floor(math.log10(max(value, finest))) - 1), finest)

        low = math.floor(round(self.low / step(self.low), 6)) * step(self.low)
        high = math.ceil(round(self.high / step(self.high), 6)) * step(self.high)
        return Range(low, max(high, finest))


def time_range(trial: Trial) -> Range | None:
    """Return the seconds between which a predicted run should end, if its size is known."""
    return _spread(trial.run_seconds, trial) if trial.run_seconds else None


def cost_range(trial: Trial) -> Range | None:
    """Return what a predicted run should cost, in whole dollars. Costs are compared as they are shown."""
    return _spread(trial.run_cost, trial).rounded(finest=1) if trial.run_cost else None


def _spread(figure: float, trial: Trial) -> Range:
    """Spread a figure that grows with the run's time over the error in speed, and over a slow and a fast host."""
    band = trial.prediction.speed_band if trial.prediction else 0
    shares = [max(1 - band, 0), 1 + band]
    shares += [speed(trial) / on_host for on_host in trial.speed_range or () if on_host]
    return Range(figure * min(shares), figure * max(shares))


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

    def timed(trial: Trial, run_tokens: float | None = tokens, processes: int = workload.processes) -> Trial:
        if not (trial.fits and trial.tokens_per_second):
            return trial
        seconds = None
        cost = None
        if run_tokens:
            seconds = run_tokens / trial.tokens_per_second + trial.compile_seconds
            if price := prices.get(card_of(trial)):
                cost = seconds / HOUR * price * processes
        return trial.model_copy(update={"run_seconds": seconds, "run_cost": cost})

    def timed_at_its_length(length: Length) -> Length:
        if length.best is None:
            return length
        row_tokens = length.row_tokens or workload.model_copy(update={"seq": length.seq}).row_tokens
        run_tokens = tokens * row_tokens / workload.source_row_tokens if tokens else None
        by_method = tuple(timed(trial, run_tokens) for trial in length.by_method)
        return length.model_copy(update={"best": timed(length.best, run_tokens), "by_method": by_method})

    def timed_on_its_cards(row: CardCount) -> CardCount:
        price = prices.get(row.card)
        best = timed(row.best, processes=row.processes) if row.best else None
        return row.model_copy(update={"best": best, "price": price * row.processes if price else None})

    changes: dict[str, object] = {
        "trials": tuple(map(timed, run.trials)),
        "lengths": tuple(map(timed_at_its_length, run.lengths)),
        "longest_by_method": tuple(map(timed_at_its_length, run.longest_by_method)),
    }
    if run.elsewhere:
        changes["elsewhere"] = tuple(map(timed_on_its_cards, run.elsewhere))
    for name in ("best", "baseline", "before"):
        if trial := getattr(run, name):
            changes[name] = timed(trial)
    return run.model_copy(update=changes)
