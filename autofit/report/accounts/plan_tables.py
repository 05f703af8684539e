"""A plan's methods, cards and lengths, side by side."""

from autofit.predict.formula.pinned import ALL_LENGTHS_FACTOR
from autofit.records.queries import best_by_card, best_of_plan
from autofit.records.ranking import is_sure_fit
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.terminal.text import explained_lines, paragraph
from autofit.report.wording.settings import METHODS_DIFFER, describe, method_meaning, method_name
from autofit.report.wording.time_and_cost import columns, lengths_table, limit_text, method_cell, rounded, time_and_cost
from autofit.spec.knobs import METHODS
from autofit.values import GIB, format_bytes

_MARKS = {"-": "does not fit", "?": "may not fit", "*": "depends on the machine's CPU"}


def tables(run: Run) -> list[str]:
    if len(run.cards) == 1:
        by_length = ["The best at each length:", *lengths_table(run), ""] * (len(run.lengths) > 1)
        return [*by_length, *_one_card(run)]
    if run.lengths:
        return [*(_longest(run) if run.finds_longest else _by_length(run)), *_methods_explained(run)]
    return [*_comparison(run), *_methods_explained(run), *_times(run)]


def need_of(trial: Trial) -> int:
    """Where a mask or the allocator's gaps are what does not fit, the tensors of full rows would not show why."""
    needed = trial.needed_bytes or 0
    is_misleading = not trial.fits and trial.prediction and needed <= trial.prediction.budget_bytes
    return max(trial.peak_bytes or 0, trial.padded_peak_bytes or 0) if is_misleading else needed


def host_lines(run: Run) -> list[str]:
    """Say which of the fits in the tables offload their checkpoints, and how much host memory that takes."""
    fits = [(length.seq, length.best) for length in run.lengths if length.best]
    if not run.lengths:
        for trials in _trials_by_method(run).values():
            fits += [(run.workload.seq, best) for best in best_by_card(trials, run.prefer).values()]
    table = [["card", "method", "tokens", "full rows", "any lengths"]]
    for seq, trial in fits:
        if trial.prediction and (pinned := trial.prediction.pinned_bytes):
            sizes = [f"~{format_bytes(size)}" for size in (pinned, ALL_LENGTHS_FACTOR * pinned)]
            table.append([trial.prediction.card, method_cell(trial), f"{seq:,}", *sizes])
    if len(table) == 1:
        return []
    title = "These fit by offloading their checkpoints. The machine must have this much host memory free for each card:"
    return ["", paragraph(title), *columns(table, left=2)]


def _trials_by_method(run: Run) -> dict[str, list[Trial]]:
    groups = {method: [trial for trial in run.trials if trial.candidate.method == method] for method in METHODS}
    return {method: trials for method, trials in groups.items() if trials}


def _cell(best: Trial | None) -> str:
    if best is None:
        return "- "
    return f"~{rounded(best.tokens_per_second)}{'?' if not is_sure_fit(best) else '*' if best.speed_range else ' '}"


def _with_marks(title: str, table: list[list[str]]) -> list[str]:
    marks = {cell.strip()[-1:] for row in table[1:] for cell in row[1:]}
    legend = "; ".join(f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in marks)
    return [paragraph(title), *columns(table), *[f"  ({legend})"] * bool(legend)]


def _comparison(run: Run) -> list[str]:
    methods = {method: best_by_card(trials, run.prefer) for method, trials in _trials_by_method(run).items()}
    table = [["card", "budget", *(f"{method_name(method).split()[0]} " for method in methods)]]
    for card in run.cards:
        budget = f"{card.budget_bytes / GIB:.1f} GiB"
        table.append([card.name, budget, *(_cell(bests.get(card.name)) for bests in methods.values())])
    return _with_marks(
        "Tokens a second, for each method's best fit. A budget is the memory, less a margin for safety:", table
    )


def _by_length(run: Run) -> list[str]:
    table = [["card", *(f"{seq:,} " for seq in dict.fromkeys(each.seq for each in run.lengths))]]
    table += [[c.name, *(_cell(each.best) for each in run.lengths if each.card == c.name)] for c in run.cards]
    return _with_marks("Tokens a second at each length, for the best fit of any method:", table)


def _longest(run: Run) -> list[str]:
    table = [["card", "method", "tokens", ""]]
    for each in run.lengths:
        method = method_cell(each.best) if each.best else "nothing fits"
        limit = limit_text(each) * bool(each.best and not each.too_long)
        table.append([each.card or "", method, f"~{each.seq:,}" * bool(each.best), limit])
    offloads = any(each.best and each.best.candidate.offload for each in run.lengths)
    how = "the settings that need the least memory" + ", and checkpoints held in host memory" * offloads
    return [paragraph(f"The longest context on each card, with {how}:"), *columns(table, left=2)]


def _methods_explained(run: Run) -> list[str]:
    methods = _trials_by_method(run)
    lines = explained_lines((method_name(method), method_meaning(method)) for method in methods)
    return ["", *[paragraph(METHODS_DIFFER)] * (len(methods) > 1), *lines]


def _times(run: Run) -> list[str]:
    bests = best_by_card(run.trials, run.prefer)
    if not any(best.run_seconds for best in bests.values()):
        return []
    table = [["card", "method", "an hour", "time", "cost"]]
    for card in run.cards:
        if best := bests.get(card.name):
            price = f"${card.price:,.2f}" if card.price else ""
            table.append([card.name, method_cell(best), price, *time_and_cost(best)])
    return ["", "The whole run, with each card's best fit:", *columns(table, left=2)]


def _one_card(run: Run) -> list[str]:
    methods = _trials_by_method(run)
    if len(methods) == 1 and run.diagnosis:
        return []
    lines = [paragraph(f"{METHODS_DIFFER} Each one's best:")] * (len(methods) > 1)
    for method, trials in methods.items():
        lines += explained_lines([(method_name(method), method_meaning(method))])
        if best := best_of_plan(trials, run.prefer):
            figures = [f"~{rounded(best.tokens_per_second)} tokens/s", f"needs ~{format_bytes(best.needed_bytes or 0)}"]
            figures += [*time_and_cost(best), _MARKS["?"] * (not is_sure_fit(best))]
            settings = f": {describe(best.candidate, run.layers, False)}" * (best != run.best)
            lines.append(paragraph(", ".join(filter(None, figures)) + settings, " " * 6))
        else:
            smallest = min(trials, key=need_of)
            doubt = " (by less than the error)" * bool(smallest.prediction and smallest.prediction.is_uncertain)
            lines.append(f"      does not fit{doubt}: it needs ~{format_bytes(need_of(smallest))} or more")
    return lines
