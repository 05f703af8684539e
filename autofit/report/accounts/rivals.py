"""Why a search's winner won: how it compares with the baseline, the runner-up, and what did not fit."""

from autofit.python_text import keyword
from autofit.records.ranking import runner_up, screens_standing, speed, tie_width
from autofit.records.run import Run, Suggestion
from autofit.records.trial import Trial
from autofit.report.document import Definitions, Paragraph, Section
from autofit.report.wording.settings import changes, split_and_checkpointing
from autofit.report.wording.trials import figures_or_outcome, outcome_label, speed_text, tie_break
from autofit.spec.knobs import KNOBS
from autofit.values import format_bytes


def rivals_section(run: Run, best: Trial) -> Section:
    section: Section = []
    rivals = _rivals(run, best)
    if run.baseline and run.before:  # The baseline is the user's own settings.
        section.append(_before_and_after(run, run.baseline, best))
    elif rivals:
        section.append(Paragraph("Against the winner (the baseline is the usual safe setting):"))
    if rivals:
        section.append(Definitions(rivals, name_width=11))

    section += map(Paragraph, evaluation_change(run, best))
    section += [Paragraph(f"Not taken: {not_taken(suggestion, best)}") for suggestion in run.offers]
    return section


def evaluation_change(run: Run, best: Trial) -> list[str]:
    asked = run.workload.owner.evaluation_batch
    if asked and best.evaluation and best.evaluation.batch != asked:
        return [f"The evaluation does not fit at a batch of {asked}, and does at {best.evaluation.batch}."]
    return []


def _before_and_after(run: Run, before: Trial, best: Trial) -> Definitions:
    """Compare the settings that the user began with to the winner."""
    after = _split_and_figures(best, run.layers)
    if before.knobs == best.knobs:
        return Definitions([("Nothing changed:", f"{after}. No trial was clearly faster.")], name_width=17)
    if gain := gain_over(before, best):
        after += f" ({gain} the speed)"
    return Definitions([("Before", _split_and_figures(before, run.layers)), ("After", after)], name_width=8)


def _split_and_figures(trial: Trial, layers: int) -> str:
    candidate = trial.candidate
    split = KNOBS["batching"].label(candidate) if trial.plan else split_and_checkpointing(candidate, layers)
    return f"{split}: {figures_or_outcome(trial)}"


def gain_over(baseline: Trial, best: Trial) -> str | None:
    # A provisional speed was taken with a slower allocator, so it compares with no other.
    if not baseline.fits or baseline.provisional or baseline.knobs == best.knobs:
        return None
    return f"{speed(best) / speed(baseline):.2f} times"


def _rivals(run: Run, best: Trial) -> list[tuple[str, str]]:
    """Return a title for each trial that the winner is set against, with how it differs and how it did."""
    results = []
    if run.baseline and not run.before:
        results.append(("Baseline", run.baseline, _baseline_result(run.baseline, best)))
    if rival := _runner_up(run, best):
        results.append(("Runner-up", rival, f"{speed_text(rival)}, {_why_it_lost(run, rival, best)}"))
    if run.too_large:
        results.append(("Too large", run.too_large, _too_large_result(run.too_large)))

    entries = []
    for title, trial, result in results:
        differences = changes(trial.candidate, best.candidate, run.layers)
        entries.append((title, f"with {differences}: {result}" if differences else "the winner itself"))
    return entries


def _runner_up(run: Run, best: Trial) -> Trial | None:
    rival = runner_up(run.trials, best, run.prefer)
    if rival and best.plan and rival.candidate == best.fixed_split:
        return None  # The section on dynamic batching compares these two.
    return rival


def _baseline_result(baseline: Trial, best: Trial) -> str:
    if gain := gain_over(baseline, best):
        return f"{speed_text(baseline)}. The winner is {gain} as fast"
    return outcome_label(baseline)


def _too_large_result(trial: Trial) -> str:
    if trial.evidence == "predicted":
        return f"predicted to be faster, and to need about {format_bytes(trial.peak_bytes or 0)}"
    return f"predicted to be faster, and ran out of memory in {trial.phase}"


def _why_it_lost(run: Run, rival: Trial, best: Trial) -> str:
    behind = 1 - speed(rival) / speed(best)
    tie = tie_width(screens_standing(run.trials))
    would_win_a_tie = rival.candidate.tie_rank() < best.candidate.tie_rank()
    if behind > tie or (would_win_a_tie and behind > 0):
        return f"{behind:.0%} slower"
    if would_win_a_tie:  # The winner was timed on real steps, or is the same with less to compute again.
        return f"a tie within {tie:.0%}" if behind >= -2 * tie else "but it was not timed as the winner was"
    reason = tie_break(best.candidate, rival.candidate)
    if behind >= -2 * tie:
        return f"a tie within {tie:.0%}, and the winner {reason}"
    return f"but the winner {reason}"


def not_taken(suggestion: Suggestion, best: Trial) -> str:
    keywords = ", ".join(keyword(name, value) for name, value in suggestion.settings.items())
    return (
        f"{keywords} ran at {suggestion.tokens_per_second / speed(best):.2f} times this speed, but {suggestion.change}."
    )
