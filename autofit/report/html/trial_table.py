"""The trials as an HTML table, for the page and for Jupyter."""

from autofit.records.run import Run
from autofit.report.html.escaping import escaped, tag, tag_if_any
from autofit.report.speed_source import is_from_real_steps, timings_range
from autofit.report.trial_rows import Row
from autofit.report.won_or_lost import Verdict
from autofit.report.wording.quantities import NEEDED, PEAK, RUN_COST, RUN_TIME, SPEED, Quantity, speed_range_text


def best_first(rows: list[Row]) -> list[Row]:
    """Sort the winner and its earlier trials first, then the rest from the fastest down. A plan goes card by card."""
    cards = dict.fromkeys(row.card for row in rows)
    card_places = {card: place for place, card in enumerate(cards)}

    def rank(row: Row) -> tuple[object, ...]:
        speed = SPEED.value(row.trial) or 0
        return not row.is_winner, not row.is_winners_own, not row.stands, card_places[row.card], -speed

    return sorted(rows, key=rank)


def trial_table(run: Run, rows: list[Row], verdicts: dict[int, Verdict]) -> str:
    """Return the table, with the rows in the order given. The settings that differ from the first row's stand out."""
    quantities = _quantities_to_show(rows)
    has_cards = _has_several_cards(rows)
    body = []
    for rank, row in enumerate(rows):
        cells = [f'<td class="number" data-sort="{row.number}">{row.number}</td>']
        if has_cards:  # Predictions are numbered from the smallest card up.
            cells.append(f'<td class="card" data-sort="{row.number}">{escaped(row.card)}</td>')
        cells.append(_settings_cell(row, usual=rows[0].labels if rank else (), badge=_badge(row, has_cards)))
        cells += [_figure_cell(run, quantity, row) for quantity in quantities]
        cells.append(_verdict_cell(verdicts[row.number], rank))
        body.append(f'<tr data-trial="{row.number}" class="{_css_class(row)}">{"".join(cells)}</tr>')
    return f"<table><thead>{_heading(rows, quantities, has_cards)}</thead><tbody>{''.join(body)}</tbody></table>"


def table_note(rows: list[Row]) -> str:
    """Explain the marks and columns that the table of these rows has."""
    trials = [row.trial for row in rows]
    notes = []
    if len(rows) > 1:
        notes.append(f"Settings in grey are those of #{rows[0].number} too.")
    if any(row.is_predicted or row.trial.run_seconds for row in rows):
        notes.append("~ marks a prediction, or an estimate for the whole run.")
    if any(trial.speed_range for trial in trials):
        notes.append("The range beside a speed is from a machine with a slow CPU to one with a fast CPU.")
    if any(trial.tokens_per_second for trial in trials if trial.evidence == "measured"):
        notes.append("A speed is scaled up from timed micro-batches, unless whole steps of your data were timed.")
    if any(map(timings_range, trials)):
        notes.append("The range beside it is from its slowest timing to its fastest.")
    if not _has_several_cards(rows) and any(row.on_frontier for row in rows):
        notes.append("No other trial is both smaller and faster than one on the frontier.")
    if any(trial.needed_bytes != trial.peak_bytes for trial in trials):
        notes.append("A trial needs what its tensors hold. Its peak adds the allocator's reserve, and any padded step.")
    return " ".join(notes)


def _has_several_cards(rows: list[Row]) -> bool:
    return len({row.card for row in rows}) > 1


def _quantities_to_show(rows: list[Row]) -> list[Quantity]:
    """Leave out a column that would be empty, or would repeat another."""
    quantities = [SPEED, RUN_TIME, RUN_COST, NEEDED, PEAK]
    if all(NEEDED.text(row.trial) == PEAK.text(row.trial) for row in rows):
        quantities.remove(NEEDED)
    return [quantity for quantity in quantities if any(quantity.text(row.trial) for row in rows)]


def _heading(rows: list[Row], quantities: list[Quantity], has_cards: bool) -> str:
    evidence = ", ".join(sorted({row.trial.evidence for row in rows}))
    cells = ["<th>#</th>"]
    if has_cards:
        cells.append("<th>card</th>")
    cells.append("<th>settings</th>")
    for quantity in quantities:
        source = evidence
        if quantity is SPEED:
            source = evidence.replace("measured", "from timings")
        elif quantity.is_estimate and evidence == "measured":
            source = "from the speed"
        cells.append(f'<th class="figure">{quantity.name} {tag("small", source)}</th>')
    cells.append("<th>verdict</th>")
    return f"<tr>{''.join(cells)}</tr>"


def _css_class(row: Row) -> str:
    if row.is_winner:
        return "winner"
    if row.is_winners_own:
        return "own"
    return "" if row.stands else "failed"


def _badge(row: Row, has_cards: bool) -> str:
    if row.is_winner:
        return "best" if row.is_predicted else "winner"
    if row.is_winners_own:
        return "the winner, earlier"
    if row.on_frontier and not has_cards:  # Across cards, nearly every fit is on a frontier.
        return "frontier"
    return ""


def _settings_cell(row: Row, *, usual: tuple[str, ...], badge: str) -> str:
    labels = [escaped(label) if label in usual else tag("strong", label) for label in row.labels]
    return f'<td class="settings"><span>{", ".join(labels)}</span> {tag_if_any("mark", badge)}</td>'


def _figure_cell(run: Run, quantity: Quantity, row: Row) -> str:
    value = quantity.value(row.trial)
    if value is None:
        return '<td class="figure" data-sort=""></td>'
    remark = _speed_remark(run, row) if quantity is SPEED else ""
    text = f"{tag('span', quantity.text(row.trial))} {tag_if_any('small', remark)}"
    return f'<td class="figure" data-name="{quantity.name}" data-sort="{value}">{text}</td>'


def _speed_remark(run: Run, row: Row) -> str:
    trial = row.trial
    if speed_range := speed_range_text(trial):
        return speed_range
    if trial.provisional:
        return "rough"
    if is_from_real_steps(run, trial):
        return "whole steps"
    return timings_range(trial)


def _verdict_cell(verdict: Verdict, rank: int) -> str:
    return f'<td class="verdict" data-sort="{rank}">{escaped(verdict.text)} {tag_if_any("small", verdict.detail)}</td>'
