"""A plan's tables that have a column for each method, and the host memory that its fits need."""

from collections.abc import Callable

from autofit.predict.formula.pinned import ALL_LENGTHS_FACTOR
from autofit.records.options import Option, options_of
from autofit.records.ranking import is_sure_fit
from autofit.records.run import Length, Run
from autofit.records.trial import Trial
from autofit.report.accounts.lengths import limit_text
from autofit.report.accounts.plan_methods import in_usual_order, short_name, where
from autofit.report.document import Paragraph, Section, Table
from autofit.report.wording.quantities import rounded
from autofit.report.wording.time_and_cost import cost_range_text, time_range_text
from autofit.values import GIB, format_bytes

_MARKS = {"-": "does not fit", "?": "may not fit", "*": "depends on the machine's CPU"}
_NO_MARK = " "
"""Takes a mark's place, so that the digits of a column line up."""


def comparison_sections(run: Run) -> list[Section]:
    """Return the speed, the time and the cost of every method on every card."""
    options = options_of(run)
    fits = [option.trial for option in options if option.trial.fits]
    if not fits:
        return []
    sections = [_by_method(run, options, "tokens a second", lambda trial: f"~{rounded(trial.tokens_per_second)}")]
    if any(trial.run_seconds for trial in fits):
        sections.append(_by_method(run, options, "time", time_range_text))
    if any(trial.run_cost for trial in fits):
        sections.append(_by_method(run, options, "cost", cost_range_text))
    return sections


def longest_section(run: Run) -> Section:
    """Return each method's longest context on each card, with the host memory that it needs."""
    found = {}
    for length in run.longest_by_method or run.lengths:  # An older plan has only each card's leanest method.
        if method := length.method or (length.best and length.best.candidate.method):
            found[length.card, method] = length
    methods = in_usual_order(method for _, method in found)
    rows = [[card.name, *(_longest_cell(found.get((card.name, each))) for each in methods)] for card in run.cards]

    fits = [length for length in found.values() if length.best]
    meanings = []
    if len(fits) < len(run.cards) * len(methods):
        meanings.append(f"- {_MARKS['-']}")
    if not all(length.best and is_sure_fit(length.best) for length in fits):
        meanings.append(f"? {_MARKS['?']}")
    if at_limit := next((length for length in fits if not length.too_long), None):
        meanings.append(f"{at_limit.seq:,} is {limit_text(at_limit)}")
    section: Section = [Table(heading=["card", *map(short_name, methods)], rows=rows, legend="; ".join(meanings))]
    if any(map(_host_gib, fits)):
        offload = (
            "[N] offloads checkpoints, and needs up to N GiB of free host memory for each card, or half that if every "
            "row is full. For lengths that need none, add offload=false."
        )
        section.append(Paragraph(offload))
    return section


def host_memory_section(run: Run) -> Section:
    """Say which fits offload their checkpoints, and how much host memory that takes."""
    rows = []
    for option in options_of(run):
        trial = option.trial
        if trial.fits and trial.prediction and (pinned := trial.prediction.pinned_bytes):
            sizes = [f"~{format_bytes(size)}" for size in (pinned, ALL_LENGTHS_FACTOR * pinned)]
            rows.append([where(option, run), short_name(option.method), f"{option.seq:,}", *sizes])
    if not rows:
        return []
    title = "These fit by offloading their checkpoints. The machine must have this much host memory free for each card:"
    heading = ("card", "method", "tokens", "full rows", "any lengths")
    return [Paragraph(title), Table(heading=heading, rows=rows, text_columns=2)]


def _host_gib(length: Length) -> float:
    if length.best and length.best.prediction:
        return ALL_LENGTHS_FACTOR * length.best.prediction.pinned_bytes / GIB
    return 0


def _longest_cell(length: Length | None) -> str:
    if length is None or length.best is None:
        return "-"
    text = f"{length.seq:,}" if is_sure_fit(length.best) else f"{length.seq:,}?"
    if host := _host_gib(length):
        text += f" [{max(host, 1):,.0f}]"
    return text


def _mark_of(trial: Trial | None) -> str:
    if trial is None or not trial.fits:
        return "-"
    if not is_sure_fit(trial):
        return "?"
    return "*" if trial.speed_range else _NO_MARK


def _by_method(run: Run, options: list[Option], title: str, figure: Callable[[Trial], str]) -> Section:
    methods = in_usual_order(option.method for option in options)
    has_lengths = len({option.seq for option in options}) > 1
    trials_by_row: dict[tuple[str, str], dict[str, Trial]] = {}
    for option in options:
        row = where(option, run), f"{option.seq:,}" if has_lengths else ""
        trials_by_row.setdefault(row, {})[option.method] = option.trial

    rows = []
    marks = set()
    for row, by_method in trials_by_row.items():
        cells = []
        for trial in map(by_method.get, methods):
            marks.add(mark := _mark_of(trial))
            cells.append(figure(trial) + mark if trial and trial.fits else mark + _NO_MARK)
        rows.append([*row, *cells])
    heading = ["card", "tokens", *(short_name(method) + _NO_MARK for method in methods)]
    legend = "; ".join(f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in marks)
    return [
        Paragraph(f"Predicted {title}, for each method's best fit:"),
        Table(heading=heading, rows=rows, legend=legend),
    ]
