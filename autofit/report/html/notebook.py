"""A run as Jupyter shows it. It brings no style of its own, so it follows the notebook's theme."""

from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.accounts.no_winner import no_winner_account
from autofit.report.accounts.plan import plan_account
from autofit.report.html.escaping import escaped, tag, tag_if_any
from autofit.report.html.trial_table import best_first, trial_table
from autofit.report.speed_source import speed_source
from autofit.report.terminal.text import render_text
from autofit.report.trial_rows import rows_of
from autofit.report.won_or_lost import verdicts
from autofit.report.wording.quantities import PEAK, SPEED
from autofit.report.wording.time_and_cost import whole_run_text
from autofit.report.wording.trials import change_text
from autofit.report.wording.workload import workload_text
from autofit.values import format_bytes

_MOST_ROWS = 12


def notebook_view(run: Run) -> str:
    """Return a plan's account, or a search's winner and frontier."""
    content = tag("pre", render_text(plan_account(run))) if run.cards else _search(run)
    # The classes keep MathJax away from dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _search(run: Run) -> str:
    parts = [f"<p>{tag('b', run.workload.model)}: {escaped(workload_text(run))}</p>"]
    if run.best:
        parts.append(_winner(run, run.best))
    elif run.diagnosis:
        parts.append(tag("pre", render_text(no_winner_account(run))))
    else:
        parts.append(tag("p", "No confirmed winner."))
    rows = rows_of(run)
    notable = [row for row in rows if row.is_winner or row.on_frontier] or rows
    if shown := best_first(notable)[:_MOST_ROWS]:
        parts.append(trial_table(run, shown, verdicts(run, rows)))
        parts.append(tag("p", f"{len(shown)} of {len(rows)} trials; to_pandas() has them all."))
    return "".join(parts)


def _winner(run: Run, best: Trial) -> str:
    speed = f"{SPEED.text(best)} tokens/s, {speed_source(run, best)}."
    memory = f"It peaks at {PEAK.text(best)} of {format_bytes(run.budget_bytes)} ({best.evidence})."
    summary = escaped(f"{speed} {memory} {change_text(best, run.workload)}")
    return f"<p><b>Winner:</b> {summary}</p>" + tag_if_any("p", whole_run_text(run, best))
