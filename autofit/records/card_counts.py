"""Which number of cards is the fastest and which the cheapest, as far as a prediction can tell them apart."""

from collections.abc import Callable, Sequence

from autofit.records.queries import best_by_card
from autofit.records.ranking import is_sure_fit, speed
from autofit.records.run import CardCount, Run

Worth = Callable[[CardCount], float]
"""What a row's speed is multiplied by, to give the figure of which more is better."""


def card_counts_of(runs: Sequence[Run]) -> tuple[CardCount, ...]:
    """Return a row for each card and each of these plans, which differ in their number of processes."""
    bests = [best_by_card(run.trials, run.prefer) for run in runs]
    rows = []
    for card in runs[0].cards:
        for run, best_on in zip(runs, bests, strict=True):
            processes = run.workload.processes
            row = CardCount(
                card=card.name,
                processes=processes,
                effective_batch=run.workload.effective_batch,
                price=card.price * processes if card.price else None,
                best=best_on.get(card.name),
            )
            rows.append(row)
    return tuple(rows)


def sure_fits(rows: Sequence[CardCount]) -> list[CardCount]:
    return [row for row in rows if row.best and is_sure_fit(row.best)]


def fastest(rows: Sequence[CardCount]) -> list[CardCount]:
    """Return the fastest row that fits, and those that tie with it, in their order."""
    return _leaders(rows, lambda row: 1.0)


def cheapest(rows: Sequence[CardCount]) -> list[CardCount]:
    """Return the cheapest row that fits, and those that tie with it, in their order.

    Rows of one kind of card compare at any price. Among several kinds, only those with a price do.
    """
    if len({row.card for row in rows}) == 1:
        return _leaders(rows, lambda row: 1 / row.processes)
    return _leaders([row for row in rows if row.price], lambda row: 1 / (row.price or 1))


def count_to_report(rows: Sequence[CardCount]) -> int:
    """Return the fewest cards that fit or, with prices, the fewest among the cheapest. Sure fits come first.

    If nothing fits, return the most cards.
    """
    fitting = sure_fits(rows) or [row for row in rows if row.best]
    if not fitting:
        return max(row.processes for row in rows)
    priced = [row for row in fitting if row.price]
    return min(row.processes for row in cheapest(priced) or fitting)


def _leaders(rows: Sequence[CardCount], worth: Worth) -> list[CardCount]:
    figures = [(row, _figures(row, worth)) for row in rows if row.best]
    if not figures:
        return []
    leader, (slow, usual, fast) = max(figures, key=lambda pair: pair[1][1])
    assert leader.best and leader.best.prediction
    least_tied = usual * (1 - leader.best.prediction.speed_band)

    tied = []
    for row, (its_slow, its_usual, its_fast) in figures:
        if row.card == leader.card:  # More cards of one machine have the same host.
            host_decides = its_slow >= slow or its_fast >= fast
        else:
            host_decides = its_usual >= slow or its_fast >= usual
        if its_usual >= least_tied or host_decides:
            tied.append(row)
    return tied


def _figures(row: CardCount, worth: Worth) -> tuple[float, float, float]:
    """Return the row's figure on a slow host, on the usual one and on a fast one."""
    assert row.best
    usual = speed(row.best)
    slow, fast = row.best.speed_range or (usual, usual)
    return slow * worth(row), usual * worth(row), fast * worth(row)
