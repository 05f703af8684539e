"""The trials as an HTML table, for the report and for Jupyter."""

from autofit.report.html.escaping import escaped, tag
from autofit.report.trial_rows import Row
from autofit.report.wording.quantities import NEEDED, PEAK, RUN_COST, RUN_TIME, SPEED, Quantity, speed_range_text
from autofit.report.wording.won_or_lost import Verdict


def best_first(rows: list[Row]) -> list[Row]:
    """The winner with its own earlier trials, then the rest from the fastest down. A plan goes card by card."""
    cards = {card: place for place, card in enumerate(dict.fromkeys(row.card for row in rows))}

    def rank(row: Row) -> tuple[object, ...]:
        pace = SPEED.value(row.trial) or 0
        return not row.is_winner, not row.is_winners_own, not row.stands, cards[row.card], -pace

    return sorted(rows, key=rank)


def trial_table(rows: list[Row], verdicts: dict[int, Verdict]) -> str:
    """A column that would be empty, or would repeat another, is left out."""
    quantities = [each for each in (SPEED, RUN_TIME, RUN_COST, NEEDED, PEAK) if any(each.text(r.trial) for r in rows)]
    if all(NEEDED.text(row.trial) == PEAK.text(row.trial) for row in rows):
        quantities = [each for each in quantities if each is not NEEDED]
    has_cards = len({row.card for row in rows}) > 1
    evidence = ", ".join(sorted({row.trial.evidence for row in rows}))
    head = ["<th>#</th>", *["<th>card</th>"] * has_cards, "<th>settings</th>"]
    for each in quantities:
        source = "from the speed" if each.is_estimate and evidence == "measured" else evidence
        head.append(f'<th class="figure">{each.name} {tag("small", source)}</th>')
    usual = rows[0].label.split(", ") if rows else []
    body = (_row(row, verdicts[row.number], quantities, has_cards, rank, usual) for rank, row in enumerate(rows))
    return f"<table><thead><tr>{''.join(head)}<th>verdict</th></tr></thead><tbody>{''.join(body)}</tbody></table>"


def _row(row: Row, verdict: Verdict, quantities: list[Quantity], has_cards: bool, rank: int, usual: list[str]) -> str:
    """The settings that differ from the `usual` ones, which are the first row's, stand out."""
    parts = (escaped(part) if rank and part in usual else tag("strong", part) for part in row.label.split(", "))
    kind, badge = "", "frontier" * (row.on_frontier and not has_cards)  # Across cards, nearly every fit is on one.
    if row.is_winner:
        kind, badge = "winner", "best" if row.is_predicted else "winner"
    elif row.is_winners_own:
        kind, badge = "own", "the winner, earlier"
    elif not row.stands:
        kind = "failed"
    cells = [
        f'<td class="number" data-sort="{row.number}">{row.number}</td>',
        *[f'<td class="card" data-sort="{row.number}">{escaped(row.card)}</td>'] * has_cards,  # The smallest first.
        f'<td class="settings"><span>{", ".join(parts)}</span> {badge and tag("mark", badge)}</td>',
        *(_figure(each, row) for each in quantities),
        f'<td class="verdict" data-sort="{rank}">{escaped(verdict.text)} '
        f"{verdict.detail and tag('small', verdict.detail)}</td>",
    ]
    return f'<tr data-trial="{row.number}" class="{kind}">{"".join(cells)}</tr>'


def _figure(quantity: Quantity, row: Row) -> str:
    trial, value = row.trial, quantity.value(row.trial)
    if value is None:
        return '<td class="figure" data-sort=""></td>'
    under = ""
    if quantity is SPEED:
        spread = "" if trial.speed_spread is None else f"±{trial.speed_spread:.0%}"
        under = speed_range_text(trial) or ("rough" if trial.provisional else spread)
    text = f"{tag('span', quantity.text(trial))} {under and tag('small', under)}"
    return f'<td class="figure" data-name="{quantity.name}" data-sort="{value}">{text}</td>'
