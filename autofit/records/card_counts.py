"""The rows of a plan that compares numbers of cards, and the number that its result is for."""

from collections.abc import Sequence

from autofit.records.options import cheapest
from autofit.records.queries import best_by_card, each_method_on, has_room
from autofit.records.run import CardCount, Run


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
                by_method=each_method_on(card.name, run),
            )
            rows.append(row)
    return tuple(rows)


def count_to_report(rows: Sequence[CardCount]) -> int:
    """Return the fewest cards that fit or, with prices, the fewest among the cheapest. Fits with room come first.

    If nothing fits, return the most cards.
    """
    fits = [(row.processes, row.best) for row in rows if row.best]
    if not fits:
        return max(row.processes for row in rows)
    fits = [(count, best) for count, best in fits if has_room(best)] or fits
    leaders = cheapest([best for _, best in fits])
    return min(count for count, best in fits if best in leaders or not leaders)
