"""A plan as plain text: the cards side by side, the best prediction, and the search that would confirm it."""

import shlex

from autofit.knobs import METHODS
from autofit.records.queries import best_of_plan
from autofit.records.ranking import card_of, is_sure_fit
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report import words
from autofit.report.words import WIDTH, paragraph
from autofit.values import GIB, format_bytes


def plan_text(run: Run) -> str:
    workload, band = run.workload, next((trial.prediction for trial in run.trials if trial.prediction), None)
    target = f" + {workload.target_seq:,} target" if workload.target_seq else ""
    group = f", on {workload.processes} cards" * (workload.processes > 1)
    batch = f"effective batch {workload.effective_batch}{group}"
    lines = [
        "PREDICTED from a trace of the model. Nothing was measured.",
        paragraph(f"{workload.model}: {workload.seq:,}{target} tokens, {batch}"),
    ]
    if band:
        errors = f"Allow {band.memory_band:.0%} either way on memory, and {band.speed_band:.0%} on speed."
        errors += " A slow host can halve the speed of small micro-batches."
        lines.append(paragraph(f"{errors} A fit within {band.memory_band:.0%} of the budget is uncertain."))
    lines += ["", *(_comparison(run) if len(run.cards) > 1 else _one_card(run)), words.LEGEND]
    lines += ["", *(_best_lines(run, run.best) if run.best else _nothing_fits(run))]
    notes = [*(words.caveats(run.best) if run.best else ()), *run.left_out, *run.notes]
    return "\n".join([*lines, *[""] * bool(notes), *words.notes(notes)])


def need_of(trial: Trial) -> int:
    """Where a mask or the allocator's gaps are what does not fit, the tensors of full rows would not show why."""
    needed = trial.needed_bytes or 0
    is_misleading = not trial.fits and trial.prediction and needed <= trial.prediction.budget_bytes
    return max(trial.peak_bytes or 0, trial.padded_peak_bytes or 0) if is_misleading else needed


def _trials_by_method(run: Run) -> dict[str, list[Trial]]:
    groups = {method: [trial for trial in run.trials if trial.candidate.method == method] for method in METHODS}
    return {method: trials for method, trials in groups.items() if trials}


def _comparison(run: Run) -> list[str]:
    def cell(trials: list[Trial], card: str) -> str:
        best = best_of_plan([trial for trial in trials if card_of(trial) == card], run.prefer)
        return f"~{best.tokens_per_second or 0:,.0f}" + "?" * (not is_sure_fit(best)) if best else "-"

    methods, width = _trials_by_method(run), max(len(card.name) for card in run.cards)
    table = [["card", "budget", *methods]]
    for card in run.cards:
        budget = f"{card.budget_bytes / GIB:.1f} GiB"
        table.append([card.name, budget, *(cell(trials, card.name) for trials in methods.values())])
    lines = ["Tokens per second of each method's best fit (-: none fits, ?: uncertain):"]
    lines += [f"  {name:<{width}}" + "".join(f"{each:>11}" for each in cells) for name, *cells in table]
    lines += ["", "The smallest card that fits each method:"]
    for method, trials in methods.items():
        if best := best_of_plan(trials, run.prefer):
            lines.append(_row(best, f"{card_of(best)}, {_figures(best)}"))
        else:
            lines.append(f"  {method:<12}none: it needs ~{format_bytes(min(map(need_of, trials)))} or more")
    return lines


def _one_card(run: Run) -> list[str]:
    name = run.environment.device_name
    lines = [f"The best fit of each method on {name}, in a budget of {format_bytes(run.budget_bytes)}:"]
    for method, trials in _trials_by_method(run).items():
        if best := best_of_plan(trials, run.prefer):
            lines.append(_row(best, _figures(best)))
        else:
            smallest = min(trials, key=lambda trial: trial.needed_bytes or 0)
            doubt = " (uncertain)" * bool(smallest.prediction and smallest.prediction.is_uncertain)
            lines.append(f"  {method:<12}does not fit{doubt}: its smallest needs ~{format_bytes(need_of(smallest))}")
    return lines


def _figures(trial: Trial) -> str:
    doubt = ", uncertain" * (not is_sure_fit(trial))
    return f"~{trial.tokens_per_second or 0:,.0f} tokens/s, needs ~{format_bytes(trial.needed_bytes or 0)}{doubt}"


def _row(trial: Trial, figures: str) -> str:
    method, batch, checkpointing, others = words.labels(trial.candidate)
    return f"  {method:<12}{figures}\n{'':14}batch {batch}, ckpt {checkpointing}, {others}"


def _best_lines(run: Run, best: Trial) -> list[str]:
    name = card_of(best) or ""
    where = f"{name}, the smallest card that fits" if len(run.cards) > 1 else name
    lines = [paragraph(f"Predicted best on {where}: {words.labels(best.candidate).method}, {_figures(best)}", "", "  ")]
    lines.append(paragraph(best.candidate.describe_change(), "  "))
    if best.breakdown:
        parts = (f"{part} {format_bytes(size)}" for part, size in best.breakdown.parts().items() if size)
        reserved = f"With the allocator's cache it holds {format_bytes(best.peak_bytes or 0)}."
        lines.append(paragraph(f"At its peak: {', '.join(parts)}. {reserved}", "  "))
    if command := next((card.command for card in run.cards if card.name == name), None):
        count = run.workload.processes
        machine = f"a machine with {count} such cards" if count > 1 else "that card"
        lines += ["", f"To confirm it, run this on {machine}:", _continued(command)]
    return lines


def _nothing_fits(run: Run) -> list[str]:
    closest = min(run.trials, key=need_of, default=None)
    lines = [f"Nothing is predicted to fit in {format_bytes(run.budget_bytes)}."]
    if closest and closest.breakdown:
        labels, need = words.labels(closest.candidate), need_of(closest)
        lines.append(
            paragraph(f"The smallest candidate ({labels.method}, {labels.others}) needs ~{format_bytes(need)}:")
        )
        lines += words.breakdown_lines(closest.breakdown, {"masks and gaps": need - (closest.needed_bytes or 0)})
    return [*lines, "Try a shorter seq, fewer pinned knobs, another method, or a larger gpu."]


def _continued(command: str) -> str:
    """Broken between its words, never inside one, so that it still runs when pasted."""
    try:
        parts = list(map(shlex.quote, shlex.split(command)))
    except ValueError:
        parts = [shlex.quote(command)]
    lines = [" "]
    for part in parts:
        if len(lines[-1]) + len(part) + 3 > WIDTH and lines[-1].strip():
            lines.append("   ")
        lines[-1] += f" {part}"
    return " \\\n".join(lines)
