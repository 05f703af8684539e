"""Numbers of cards side by side, with the cheapest and the fastest."""

from collections.abc import Callable, Sequence

from autofit.records.card_counts import cheapest, fastest, sure_fits
from autofit.records.ranking import is_sure_fit
from autofit.records.run import CardCount, Run
from autofit.report.document import Bullets, Item, Paragraph, Section, Table
from autofit.report.wording.quantities import SPEED, time_and_cost
from autofit.report.wording.settings import METHODS_DIFFER, method_name
from autofit.report.wording.time_and_cost import run_size_text
from autofit.report.wording.workload import cards_text, row_length_text
from autofit.spec.knobs import KNOBS

_HEADING = ("cards", "fits", "method", "parallel", "tokens/s", "an hour", "time", "cost")
_MOST_NAMED = 6
"""How many kinds of card a tie names. The rest are counted."""

Leaders = Callable[[Sequence[CardCount]], list[CardCount]]


def card_counts_sections(run: Run) -> list[Section]:
    """Return the answer, the table, and what its rows do not have in common."""
    if not any(row.best for row in run.card_counts):
        return [[Paragraph(f"{_headline(run)}: nothing fits.")]]
    return [_answer(run), _table(run), _differences(run)]


def _headline(run: Run) -> str:
    rows = run.card_counts
    question = f"{run.workload.model}, at {row_length_text(run.workload)}"
    if len({row.effective_batch for row in rows}) == 1:
        question += f" and a batch of {run.workload.effective_batch}"
    counts = _joined([str(count) for count in sorted({row.processes for row in rows})], "or")
    return f"PREDICTED: {question}, on {counts} cards"


def _answer(run: Run) -> Section:
    rows = run.card_counts
    cheap = "cheapest" if any(row.price for row in rows) else "cheapest at any price"
    picks = [*_picks(cheap, cheapest, rows), *_picks("fastest", fastest, rows)]
    return [Paragraph(f"{_headline(run)}:"), Bullets([Item(text) for text in picks])]


def _picks(title: str, leaders_of: Leaders, rows: Sequence[CardCount]) -> list[str]:
    """Name the leaders. If none of them is sure to fit, also name the leaders of those that are."""
    leaders = leaders_of(rows)
    if not leaders:
        return []
    sentences = [f"The {title} {_verdict(leaders)}."]
    if not sure_fits(leaders) and (sure := leaders_of(sure_fits(rows))):
        sentences.append(f"Of the sure fits, the {title} {_verdict(sure)}.")
    return sentences


def _verdict(leaders: Sequence[CardCount]) -> str:
    unsure = len(leaders) - len(sure_fits(leaders))
    if len(leaders) > 1:
        text = f"is a tie, within the prediction's range: {_names(leaders)}"
        if unsure == len(leaders):
            return f"{text}. None is sure to fit"
        return f"{text}. Not all are sure to fit" if unsure else text
    [row] = leaders
    assert row.best
    figures = list(filter(None, time_and_cost(row.best))) or [f"{SPEED.text(row.best)} tokens/s"]
    text = f"is {cards_text(row.processes, row.card)}: {', '.join(figures)}"
    return f"{text}. It may not fit" if unsure else text


def _names(rows: Sequence[CardCount]) -> str:
    """Return the rows' names by kind of card, as in "1, 2 or 4 x l4; 1 x h100"."""
    counts_by_card: dict[str, list[str]] = {}
    for row in rows:
        counts_by_card.setdefault(row.card, []).append(str(row.processes))
    names = [cards_text(_joined(counts, "or"), card) for card, counts in counts_by_card.items()]
    if len(names) > _MOST_NAMED + 1:
        names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED} other kinds of card"]
    return "; ".join(names)


def _joined(words: Sequence[str], last_joint: str) -> str:
    *others, last = words
    return f"{', '.join(others)} {last_joint} {last}" if others else last


def _table(run: Run) -> Section:
    rows = run.card_counts
    bests = [row.best for row in rows if row.best]
    has_costs = any(best.run_cost for best in bests)
    title = "The best predicted fit on each"
    if any(best.run_seconds for best in bests):
        title += f", for {run_size_text(run, ends_sentence=True)}"
    if has_costs:
        title += ". A price is for all the cards of its row"
    # A screen has no room for both the speed and the price, and the time says as much as the speed.
    cells = [_cells(row, shows_speed=not has_costs) for row in rows]
    section: Section = [Paragraph(f"{title}:"), Table(heading=_HEADING, rows=cells, text_columns=4)]
    if advice := _what_is_missing(run):
        section.append(Paragraph(advice))
    return section


def _cells(row: CardCount, *, shows_speed: bool) -> list[str]:
    name = cards_text(row.processes, row.card)
    best = row.best
    if best is None:
        return [name, "no", "", "", "", "", "", ""]
    return [
        name,
        "yes" if is_sure_fit(best) else "maybe",
        method_name(best.candidate.method).split()[0],
        KNOBS["parallel"].label(best.candidate) if best.candidate.parallel else "",
        SPEED.text(best) if shows_speed else "",
        f"${row.price:,.2f}" if row.price and best.run_cost else "",
        *time_and_cost(best),
    ]


def _what_is_missing(run: Run) -> str:
    """Say what to add for the times and costs that the table lacks."""
    fitting = [row for row in run.card_counts if row.best]
    has_prices = any(row.price for row in run.card_counts)
    if not any(row.best and row.best.run_seconds for row in fitting):
        return "For time and cost, add rows=50000." if has_prices else "For time and cost, add rows=50000 and price=."
    if not has_prices:
        return "For the cost, add price=, which is of one card for an hour."
    unpriced = dict.fromkeys(row.card for row in fitting if not row.price)
    return f"No price was given for {', '.join(unpriced)}." if unpriced else ""


def _differences(run: Run) -> Section:
    section: Section = []
    if len({row.best.candidate.method for row in run.card_counts if row.best}) > 1:
        section.append(Paragraph(METHODS_DIFFER))
    batches = {row.processes: row.effective_batch for row in run.card_counts}
    if len(set(batches.values())) > 1:
        sizes = _joined([str(batch) for batch in batches.values()], "and")
        growth = f"The file gives one card's batch, so these rows have batches of {sizes}, and learn differently."
        section.append(Paragraph(f"{growth} To keep it the same, add batch={max(batches.values())} or the like."))
    return section
