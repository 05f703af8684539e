"""A plan's methods, cards and lengths, side by side."""

from autofit.predict.formula.pinned import ALL_LENGTHS_FACTOR
from autofit.records.queries import best_by_card, best_of_plan
from autofit.records.ranking import card_of, is_sure_fit
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.accounts.lengths import lengths_table, limit_text
from autofit.report.document import Bullets, Item, Paragraph, Section, Table
from autofit.report.wording.quantities import rounded, time_and_cost
from autofit.report.wording.settings import METHODS_DIFFER, describe_without_method, method_name, method_with_meaning
from autofit.report.wording.trials import method_with_doubt
from autofit.report.wording.workload import cards_text
from autofit.spec.knobs import METHODS
from autofit.values import GIB, format_bytes

_MARKS = {"-": "does not fit", "?": "may not fit", "*": "depends on the machine's CPU"}
_NO_MARK = " "
"""Takes a mark's place, so that the digits of a column line up."""


def comparison_sections(run: Run) -> list[Section]:
    if len(run.cards) == 1:
        return [_lengths_on_one_card(run), _methods_on_one_card(run)]
    if run.lengths and run.finds_longest:
        return [_longest_by_card(run), _methods_explained(run)]
    if run.lengths:
        return [_speed_by_length(run), _methods_explained(run)]
    return [_speed_by_method(run), _methods_explained(run), _time_by_card(run)]


def need_of(trial: Trial) -> int:
    """Return the bytes that a prediction needs.

    Where a mask or the allocator's gaps are what does not fit, its tensors would not show why, so the peak is given.
    """
    needed = trial.needed_bytes or 0
    if not trial.fits and trial.prediction and needed <= trial.prediction.budget_bytes:
        return max(trial.peak_bytes or 0, trial.padded_peak_bytes or 0)
    return needed


def host_memory_section(run: Run) -> Section:
    """Say which of the fits in the tables offload their checkpoints, and how much host memory that takes."""
    rows = []
    for where, seq, trial in _fits_in_the_tables(run):
        if trial.prediction and (pinned := trial.prediction.pinned_bytes):
            sizes = [f"~{format_bytes(size)}" for size in (pinned, ALL_LENGTHS_FACTOR * pinned)]
            rows.append([where, method_with_doubt(trial), f"{seq:,}", *sizes])
    if not rows:
        return []
    title = "These fit by offloading their checkpoints. The machine must have this much host memory free for each card:"
    heading = ("card", "method", "tokens", "full rows", "any lengths")
    return [Paragraph(title), Table(heading=heading, rows=rows, text_columns=2)]


def _fits_in_the_tables(run: Run) -> list[tuple[str, int, Trial]]:
    """Return each fit that is shown, after its cards and its length."""
    seq = run.workload.seq
    if run.card_counts:
        return [(cards_text(row.processes, row.card), seq, row.best) for row in run.card_counts if row.best]
    if run.lengths:
        return [(card_of(length.best) or "", length.seq, length.best) for length in run.lengths if length.best]
    fits = []
    for trials in _trials_by_method(run).values():
        fits += [(card, seq, best) for card, best in best_by_card(trials, run.prefer).items()]
    return fits


def _trials_by_method(run: Run) -> dict[str, list[Trial]]:
    groups = {method: [trial for trial in run.trials if trial.candidate.method == method] for method in METHODS}
    return {method: trials for method, trials in groups.items() if trials}


def _mark_of(best: Trial | None) -> str:
    if best is None:
        return "-"
    if not is_sure_fit(best):
        return "?"
    return "*" if best.speed_range else _NO_MARK


def _speed_cell(best: Trial | None) -> str:
    if best is None:
        return _mark_of(best) + _NO_MARK
    return f"~{rounded(best.tokens_per_second)}{_mark_of(best)}"


def _legend(bests: list[Trial | None]) -> str:
    used = {_mark_of(best) for best in bests}
    return "; ".join(f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in used)


def _speed_by_method(run: Run) -> Section:
    by_method = {method: best_by_card(trials, run.prefer) for method, trials in _trials_by_method(run).items()}
    short_names = [method_name(method).split()[0] + _NO_MARK for method in by_method]
    rows = []
    shown: list[Trial | None] = []
    for card in run.cards:
        bests = [by_card.get(card.name) for by_card in by_method.values()]
        rows.append([card.name, f"{card.budget_bytes / GIB:.1f} GiB", *map(_speed_cell, bests)])
        shown += bests
    return [
        Paragraph("Tokens a second, for each method's best fit. A budget is the memory, less a margin for safety:"),
        Table(heading=["card", "budget", *short_names], rows=rows, legend=_legend(shown)),
    ]


def _speed_by_length(run: Run) -> Section:
    seqs = dict.fromkeys(length.seq for length in run.lengths)
    heading = ["card", *(f"{seq:,}{_NO_MARK}" for seq in seqs)]
    rows = []
    for card in run.cards:
        cells = [_speed_cell(length.best) for length in run.lengths if length.card == card.name]
        rows.append([card.name, *cells])
    return [
        Paragraph("Tokens a second at each length, for the best fit of any method:"),
        Table(heading=heading, rows=rows, legend=_legend([length.best for length in run.lengths])),
    ]


def _longest_by_card(run: Run) -> Section:
    rows = []
    for length in run.lengths:
        if length.best:
            limit = "" if length.too_long else limit_text(length)
            rows.append([length.card or "", method_with_doubt(length.best), f"~{length.seq:,}", limit])
        else:
            rows.append([length.card or "", "nothing fits", "", ""])
    title = "The longest context on each card, with the settings that need the least memory"
    if any(length.best and length.best.candidate.offload for length in run.lengths):
        title += ", and checkpoints held in host memory"
    return [Paragraph(f"{title}:"), Table(heading=("card", "method", "tokens", ""), rows=rows, text_columns=2)]


def _methods_explained(run: Run) -> Section:
    methods = _trials_by_method(run)
    meanings = Bullets([Item(method_with_meaning(method)) for method in methods])
    if len(methods) > 1:
        return [Paragraph(METHODS_DIFFER), meanings]
    return [meanings]


def _time_by_card(run: Run) -> Section:
    bests = best_by_card(run.trials, run.prefer)
    if not any(best.run_seconds for best in bests.values()):
        return []
    rows = []
    for card in run.cards:
        if best := bests.get(card.name):
            price = f"${card.price * run.workload.processes:,.2f}" if card.price else ""
            rows.append([card.name, method_with_doubt(best), price, *time_and_cost(best)])
    title = "The whole run, with each card's best fit"
    if run.workload.processes > 1:
        title += f", on {run.workload.processes} of them"
    return [
        Paragraph(f"{title}:"),
        Table(heading=("card", "method", "an hour", "time", "cost"), rows=rows, text_columns=2),
    ]


def _lengths_on_one_card(run: Run) -> Section:
    if len(run.lengths) < 2:
        return []
    return [Paragraph("The best at each length:"), lengths_table(run)]


def _methods_on_one_card(run: Run) -> Section:
    methods = _trials_by_method(run)
    if len(methods) == 1 and run.diagnosis:
        return []  # The diagnosis has said it all.
    items = [Item(method_with_meaning(method), _how_it_does(run, trials)) for method, trials in methods.items()]
    if len(methods) > 1:
        return [Paragraph(f"{METHODS_DIFFER} Each one's best:"), Bullets(items)]
    return [Bullets(items)]


def _how_it_does(run: Run, trials: list[Trial]) -> str:
    """Describe the best of one method's predictions, or say how much the smallest needs."""
    best = best_of_plan(trials, run.prefer)
    if best is None:
        smallest = min(trials, key=need_of)
        verdict = "does not fit"
        if smallest.prediction and smallest.prediction.is_uncertain:
            verdict += " (by less than the error)"
        return f"{verdict}: it needs ~{format_bytes(need_of(smallest))} or more"

    figures = [f"~{rounded(best.tokens_per_second)} tokens/s", f"needs ~{format_bytes(best.needed_bytes or 0)}"]
    figures += filter(None, time_and_cost(best))
    if not is_sure_fit(best):
        figures.append("may not fit")
    text = ", ".join(figures)
    if best != run.best:  # The plan's own pick has its settings in a section below.
        text += f": {describe_without_method(best.candidate, run.layers)}"
    return text
