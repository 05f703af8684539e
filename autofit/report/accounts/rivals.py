"""Why a search's winner won: how it compares with the baseline, the runner-up, and what did not fit."""

from typing import NamedTuple

from autofit.python_text import keyword
from autofit.records.ranking import ranking_behind, runner_up, speed
from autofit.records.run import Run, Suggestion
from autofit.records.trial import Trial
from autofit.report.document import Definitions, Paragraph, Section
from autofit.report.wording.losses import loss_text
from autofit.report.wording.settings import changes, split_and_checkpointing
from autofit.report.wording.trials import figures_or_outcome, outcome_label, speed_text
from autofit.spec.knobs import KNOBS
from autofit.values import format_bytes


def rivals_section(run: Run, best: Trial) -> Section:
    section: Section = []
    rivals = _rivals(run, best)
    if run.baseline and run.before:  # The baseline is the user's own settings.
        section.append(_before_and_after(run, run.baseline, best))
    elif rivals:
        baseline = f" (the baseline is {baseline_name(run)})" if run.baseline else ""
        section.append(Paragraph(f"Against the winner{baseline}:"))
    if rivals:
        section.append(Definitions(rivals, name_width=11))

    section += map(Paragraph, evaluation_change(run, best))
    section += [Paragraph(f"Not taken: {not_taken(suggestion, best)}") for suggestion in run.offers]
    return section


def baseline_name(run: Run) -> str:
    if run.before:
        return "your own settings"
    if not run.stock_trials:
        return "a safe setting"
    if run.baseline and not run.baseline.fits:
        return "the smallest stock Trainer arguments"
    return "the best stock Trainer arguments found"


def baseline_in_brief(baseline: Trial, layers: int) -> str:
    """Return its micro-batch and checkpointing, and say so if a gain over it rests on a single timing."""
    text = split_and_checkpointing(baseline.candidate, layers)
    if baseline.fits and baseline.times_timed == 1:
        text += "; timed once"
    return text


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
    if gain := gain_over_baseline(run, best):
        after += f" ({gain} the speed{_remark_on_gain(gain, best)})"
    return Definitions([("Before", _split_and_figures(before, run.layers)), ("After", after)], name_width=8)


def _split_and_figures(trial: Trial, layers: int) -> str:
    candidate = trial.candidate
    split = KNOBS["batching"].label(candidate) if trial.plan else split_and_checkpointing(candidate, layers)
    return f"{split}: {figures_or_outcome(trial)}"


class Gain(NamedTuple):
    ratio: float
    is_a_tie: bool
    """Whether the noise of the timings could explain it."""

    def __str__(self) -> str:
        return f"{self.ratio:.2f} times"


def gain_over_baseline(run: Run, best: Trial) -> Gain | None:
    """Return the winner's gain, from timings that were taken alike and at the same time.

    Whole steps are timed later than the baseline, and in turns with the winner's own fixed micro-batches. So their gain
    over those is multiplied by the gain of those over the baseline.
    """
    baseline = run.baseline
    # A provisional speed was taken with a slower allocator, so it compares with no other.
    if baseline is None or not baseline.fits or baseline.provisional or baseline.knobs == best.knobs:
        return None
    ranking, as_ranked = ranking_behind(run.trials, best, run.prefer)
    gain = speed(as_ranked) / speed(baseline)
    if best.plan and not as_ranked.plan:
        gain *= best.plan.gain
    return Gain(gain, is_a_tie=min(gain, 1 / gain) >= 1 - ranking.tie)


def _remark_on_gain(gain: Gain, best: Trial) -> str:
    if gain.is_a_tie:
        return ", which is within the noise"
    return ", from timings taken in turns" if best.plan else ""


def _rivals(run: Run, best: Trial) -> list[tuple[str, str]]:
    """Return a title for each trial that the winner is set against, with how it differs and how it did."""
    results = []
    if run.baseline and not run.before:
        results.append(("Baseline", run.baseline, _baseline_result(run, run.baseline, best)))
    if rival := _runner_up(run, best):
        results.append(("Runner-up", rival, f"{speed_text(rival)}. {_why_it_lost(run, rival, best)}"))
    if run.too_large:
        results.append(("Too large", run.too_large, _too_large_result(run.too_large)))

    entries = []
    for title, trial, result in results:
        differences = changes(trial.candidate, best.candidate, run.layers)
        entries.append((title, f"with {differences}: {result}" if differences else "the winner itself"))
    return entries


def _runner_up(run: Run, best: Trial) -> Trial | None:
    _, own = ranking_behind(run.trials, best, run.prefer)
    # The section on dynamic batching compares the winner with its own earlier trials.
    others = [trial for trial in run.trials if trial.knobs != own.knobs and not trial.plan]
    return runner_up(others, best, run.prefer)


def _baseline_result(run: Run, baseline: Trial, best: Trial) -> str:
    if gain := gain_over_baseline(run, best):
        return f"{speed_text(baseline)}. The winner is {gain} as fast{_remark_on_gain(gain, best)}"
    return outcome_label(baseline)


def _too_large_result(trial: Trial) -> str:
    if trial.evidence == "predicted":
        return f"predicted to be faster, but to pass the budget, at about {format_bytes(trial.peak_bytes or 0)}"
    return f"predicted to be faster, and ran out of memory in {trial.phase}"


def _why_it_lost(run: Run, rival: Trial, best: Trial) -> str:
    ranking, own = ranking_behind(run.trials, best, run.prefer)
    name = "the winner"
    if speed(own) != speed(best):  # The winner's stated speed is from real steps, which the rival never ran.
        name = f"the winner's first trial ({speed(own):,.0f} tokens/s)"
    return loss_text(ranking, rival, own, name)


def not_taken(suggestion: Suggestion, best: Trial) -> str:
    keywords = ", ".join(keyword(name, value) for name, value in suggestion.settings.items())
    return (
        f"{keywords} ran at {suggestion.tokens_per_second / speed(best):.2f} times this speed, but {suggestion.change}."
    )
