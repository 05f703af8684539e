"""A run as Jupyter shows it."""

from autofit.records.run import Run
from autofit.report.accounts.plan import plan_text
from autofit.report.accounts.search import no_winner_text
from autofit.report.html.escaping import escaped, tag
from autofit.report.html.trial_table import best_first, trial_table
from autofit.report.trial_rows import rows_of, workload_text
from autofit.report.wording.time_and_cost import run_lines
from autofit.report.wording.trials import change_text, figures_text
from autofit.report.wording.won_or_lost import verdicts
from autofit.values import format_bytes

_MOST_NOTEBOOK_ROWS = 12


def notebook_view(run: Run) -> str:
    """The winner and the frontier. It brings no style of its own, so it follows the notebook's theme."""
    if run.cards:
        return f'<div class="tex2jax_ignore mathjax_ignore">{tag("pre", plan_text(run))}</div>'
    rows = rows_of(run)
    parts = [f"<p>{tag('b', run.workload.model)}: {escaped(workload_text(run))}</p>"]
    if run.best:
        figures = f"{figures_text(run.best)} of {format_bytes(run.budget_bytes)} ({run.best.evidence}). "
        parts.append(f"<p><b>Winner:</b> {escaped(figures + change_text(run.best, run.workload))}</p>")
        parts += [tag("p", line) for line in run_lines(run, run.best)]
    else:
        parts.append(tag("pre", no_winner_text(run)) if run.diagnosis else tag("p", "No confirmed winner."))
    notable = [row for row in rows if row.is_winner or row.on_frontier] or rows
    if shown := best_first(notable)[:_MOST_NOTEBOOK_ROWS]:
        parts.append(trial_table(shown, verdicts(run, rows)))
        parts.append(tag("p", f"{len(shown)} of {len(rows)} trials; to_pandas() has them all."))
    # The classes keep MathJax away from dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
