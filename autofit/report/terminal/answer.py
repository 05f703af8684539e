"""The one screen that a search or a tuning ends with. `--verbose` and `autofit show` have the whole account."""

from pathlib import Path

from autofit import shell_text
from autofit.records.ranking import speed
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.accounts.rivals import (
    baseline_in_brief,
    baseline_name,
    evaluation_change,
    gain_over_baseline,
    not_taken,
)
from autofit.report.accounts.search import longest_text, notes_on_winner
from autofit.report.document import Definitions, Lines, Notes, Paragraph, Section
from autofit.report.terminal.ending import ending_text
from autofit.report.terminal.one_screen import in_one_screen
from autofit.report.terminal.plan_answer import plan_answer_text
from autofit.report.wording.settings import split_and_checkpointing, winner_labels
from autofit.report.wording.time_and_cost import whole_run_text
from autofit.report.wording.trials import change_text, figures_or_outcome, speed_text
from autofit.values import counted, format_bytes


def answer_text(run: Run, folder: Path) -> str:
    """Return a measured winner in brief, with as many notes as there is room for. Any other run has its account."""
    best = run.best
    if run.cards:
        return plan_answer_text(run, folder)
    if best is None:
        return ending_text(run, folder)
    notes = [*evaluation_change(run, best), *notes_on_winner(run, best)]
    winner = _winner(run, best)
    return in_one_screen(notes, lambda shown, hidden: [winner, [Notes(shown)], _next(run, folder, hidden)])


def _winner(run: Run, best: Trial) -> Section:
    peak = f"peak {format_bytes(best.peak_bytes or 0)} of the {format_bytes(run.budget_bytes)} budget"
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
        entries = [("Winner", ", ".join(winner_labels(best, run.layers))), *entries, *gains]
    return [Definitions([*_lengths(run), *entries], name_width=11)]


def _lengths(run: Run) -> list[tuple[str, str]]:
    """Return the entry that a search over lengths begins with. The winner below it is that of the longest."""
    if not run.lengths:
        return []
    if run.finds_longest and run.lengths[0].best:
        return [("Length", longest_text(run.lengths[0]))]
    results = []
    for length in run.lengths:
        result = f"{speed(length.best):,.0f} tokens/s" if length.best else "nothing fits"
        results.append(f"at {length.seq:,}, {result}")
    return [("Length", f"The winner below is for {run.workload.seq:,} tokens. Measured: {'; '.join(results)}.")]


def _comparison(run: Run, best: Trial) -> str:
    baseline = run.baseline
    if baseline is None:
        return ""
    if baseline.knobs == best.knobs:
        return ", which stock Trainer arguments reach by themselves" if run.stock_trials else ""
    rival = f"{baseline_name(run)} ({baseline_in_brief(baseline, run.layers)})"
    gain = gain_over_baseline(run, best)
    if gain is None:
        return f". With {rival}: {figures_or_outcome(baseline)}"
    if gain.is_a_tie:
        return f", a tie within the noise with {rival}"
    return f", {gain} as fast as {rival}"


def _next(run: Run, folder: Path, hidden_notes: int) -> Section:
    show = shell_text.command("autofit", "show", folder)
    more = f"{counted(hidden_notes, 'more note')}, every trial" if hidden_notes else "every trial"
    if not run.workload.owner.can_be_rebuilt:
        return [Paragraph(f"The script's next start reuses this winner. For {more} and a report:"), Lines([show])]
    export = shell_text.command("autofit", "export", folder)
    exported = "your config, tuned" if run.origin else "a script that trains the winner"
    return [
        Paragraph(f"For {exported}:"),
        Lines([export]),
        Paragraph(f"For {more}, a report and Python to paste:"),
        Lines([show]),
    ]
