"""The one screen that a search or a tuning ends with. `--verbose` and `autofit show` have the whole account."""

from pathlib import Path

from autofit import shell_text
from autofit.records.ranking import speed
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.accounts.rivals import evaluation_change, gain_over, not_taken
from autofit.report.accounts.search import notes_on_winner
from autofit.report.document import Definitions, Document, Lines, Notes, Paragraph, Section
from autofit.report.terminal.ending import ending_text
from autofit.report.terminal.text import render_text
from autofit.report.wording.settings import describe, split_and_checkpointing
from autofit.report.wording.time_and_cost import whole_run_text
from autofit.report.wording.trials import change_text, figures_or_outcome, speed_text
from autofit.values import counted, format_bytes

MOST_LINES = 24


def answer_text(run: Run, folder: Path) -> str:
    """Return a measured winner in brief, with as many notes as there is room for. Any other run has its account."""
    best = run.best
    if best is None or run.cards or run.lengths:
        return ending_text(run, folder)
    notes = [*evaluation_change(run, best), *notes_on_winner(run, best)]
    for shown in reversed(range(len(notes) + 1)):
        document: Document = [_winner(run, best), [Notes(notes[:shown])], _next(run, folder, len(notes) - shown)]
        text = render_text(document)
        if len(text.splitlines()) <= MOST_LINES:
            break
    return text


def _winner(run: Run, best: Trial) -> Section:
    peak = f"{format_bytes(best.peak_bytes or 0)} at its peak, of a budget of {format_bytes(run.budget_bytes)}"
    gains = [("Could gain", not_taken(offer, best)) for offer in run.offers]
    entries = [
        ("Speed", speed_text(best) + _comparison(run, best)),
        ("Memory", f"{peak} (measured in a fresh process)"),
        ("Learning", change_text(best, run.workload)),
    ]
    if whole_run := whole_run_text(run, best):
        entries.append(("Time", whole_run))
    if run.before and run.before.knobs == best.knobs:
        own = split_and_checkpointing(best.candidate, run.layers)
        kept = f"nothing changed. No trial was clearly faster than your own settings: {own}"
        entries = [("Winner", kept), *gains, *entries]
    else:
        entries = [("Winner", describe(best.candidate, run.layers)), *entries, *gains]
    return [Definitions(entries, name_width=11)]


def _comparison(run: Run, best: Trial) -> str:
    baseline = run.baseline
    if baseline is None or baseline.knobs == best.knobs:
        return ""
    settings = split_and_checkpointing(baseline.candidate, run.layers)
    if run.before:
        settings = f"your own settings ({settings})"
    if gain := gain_over(baseline, best):
        return f", {gain} the {speed(baseline):,.0f} of {settings}"
    return f". With {settings}: {figures_or_outcome(baseline)}"


def _next(run: Run, folder: Path, hidden_notes: int) -> Section:
    show = shell_text.command("autofit", "show", folder)
    more = f"{counted(hidden_notes, 'more note')}, every trial" if hidden_notes else "every trial"
    if not run.workload.owner.can_be_rebuilt:
        return [Paragraph(f"The script's next start reuses this winner. For {more} and a report:"), Lines([show])]
    export = shell_text.command("autofit", "export", folder)
    exported = "your config, tuned" if run.origin else "a script that trains it"
    return [Paragraph(f"For {exported}; and for {more}, a report and Python to paste:"), Lines([export, show])]
