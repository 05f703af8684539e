"""How a search ends, as plain text: the winner to paste, or why there is none."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from autofit.records.queries import best_by_method
from autofit.records.ranking import (
    choose,
    failures,
    runner_up,
    screens_standing,
    speed,
    tie_width,
    timing_noise,
)
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.accounts.nothing_fits import diagnosis_lines
from autofit.report.accounts.training_code import paste_text
from autofit.report.terminal.text import explained_lines, note_lines, paragraph
from autofit.report.wording.settings import (
    METHODS_DIFFER,
    changes,
    describe,
    explained,
    method_meaning,
    method_name,
    settings_text,
)
from autofit.report.wording.time_and_cost import lengths_table, longest_text, run_lines, time_and_cost
from autofit.report.wording.trials import (
    TIE_BREAKS,
    accumulation_note,
    caveats,
    change_text,
    figures_text,
    outcome_label,
    speed_text,
)
from autofit.spec.knobs import EXTRA_KNOBS, KNOBS, Value
from autofit.values import format_bytes

_TOO_WIDE_A_TIE = 0.05
_NOW_CORRECTED = (
    "This trainer's gradient would change with the split. It now weighs each micro-batch by its share of the labels, "
    "which gives the gradient of the whole batch. Bare arguments cannot do that."
)


def winner_text(run: Run, folder: Path, fold: Callable[[str], str] = str) -> str:
    """For a run that was interrupted, the leader so far. `fold` leaves the code alone, so that it runs when pasted."""
    trial = run.best or choose(screens_standing(run.trials), run.prefer)
    if trial is None:
        return "\n".join(["No candidate has fitted so far.", *note_lines(run.notes)])
    lines = [*_answer(run, trial), *_lengths(run), "", *_settings(run, trial)]
    lines += _comparisons(run, trial) + _plan_lines(trial) + _each_method(run)
    notes = [*caveats(trial), *_accumulation_notes(run, trial), *_noise_note(run), *run.notes]
    lines += ["", *note_lines(notes)] if notes else []
    return fold("\n".join(lines)) + "\n\n" + paste_text(run, trial, folder)


def _accumulation_notes(run: Run, trial: Trial) -> list[str]:
    if (note := accumulation_note(trial)) is None:
        return []
    if run.workload.script is None:
        return [note]
    keeps_own_split = run.before is not None and run.before.candidate.accumulation == trial.candidate.accumulation
    return [] if keeps_own_split and not trial.plan else [_NOW_CORRECTED]


def _answer(run: Run, trial: Trial) -> list[str]:
    title = "Winner, confirmed" if trial.confirmed else "Best so far, UNCONFIRMED"
    method = method_name(trial.candidate.method)
    peak = f"{format_bytes(trial.peak_bytes or 0)} of the {format_bytes(run.budget_bytes)} budget"
    lines = [longest_text(run.lengths[0])] if run.finds_longest and run.lengths[0].best else []
    at = f" at {run.workload.seq:,} tokens" * bool(run.lengths)
    lines.append(f"{title}: {method}{at} runs at {speed_text(trial)}, and peaks at {peak} ({trial.evidence}).")
    return [*map(paragraph, lines), *run_lines(run, trial)]


def _lengths(run: Run) -> list[str]:
    if run.finds_longest or not run.lengths:
        return []
    folders = (f"  {length.seq:,}: {length.folder}" for length in run.lengths)
    return ["", "The winner at each length (measured):", *lengths_table(run), "Each has its own run:", *folders]


def _settings(run: Run, trial: Trial) -> list[str]:
    lines = [paragraph(change_text(trial, run.workload)), "The winner's settings:"]
    lines += explained_lines(explained(trial.candidate, run.layers))
    if trial.compile_seconds:
        lines.append(f"  Compiling takes {trial.compile_seconds:.0f} s more, once.")
    return [*lines, paragraph(f"As keys for a search: {_notable(trial.knobs)}", following="  ")]


def _comparisons(run: Run, best: Trial) -> list[str]:
    """Why it won."""
    baseline, rival, lines = run.baseline or run.before, runner_up(run.trials, best, run.prefer), []
    rival = (
        None if best.plan and rival and rival.candidate == best.candidate.with_fixed_split else rival
    )  # It is shown below.

    def add(title: str, trial: Trial, verdict: str) -> None:
        differences = changes(trial.candidate, best.candidate, run.layers)
        text = f"with {differences}: {verdict}" if differences else "the winner itself"
        lines.append(paragraph(f"{title:<11}{text}", following=" " * 11))

    if baseline:
        gain = None
        # A provisional speed was taken with a slower allocator, so it compares with no other.
        if baseline.fits and not baseline.provisional and baseline.knobs != best.knobs:
            gain = f"{speed(best) / speed(baseline):.2f} times"
        if run.before:
            lines.append(_split_line("Before", baseline, run.layers))
            lines.append(_split_line("After", best, run.layers, f" ({gain} the speed)" if gain else ""))
        elif gain:
            add("Baseline", baseline, f"{speed_text(baseline)}. The winner is {gain} as fast")
        else:
            add("Baseline", baseline, outcome_label(baseline))
    if rival:
        add("Runner-up", rival, f"{speed_text(rival)}, {_why_it_lost(run, rival, best)}")
    if (large := run.too_large) and large.evidence == "predicted":
        add("Too large", large, f"predicted to be faster, and to need about {format_bytes(large.peak_bytes or 0)}")
    elif large:
        add("Too large", large, f"predicted to be faster, and ran out of memory in {large.phase}")
    lines[:0] = (
        ["", *["Against the winner (the baseline is the usual safe setting):"] * (not run.before)] if lines else []
    )
    script, evaluation = run.workload.script, best.evaluation
    if script and evaluation and evaluation.batch != script.evaluation_batch:
        lines.append(
            f"The evaluation does not fit at a batch of {script.evaluation_batch}, and does at {evaluation.batch}."
        )
    for suggestion in run.offers:
        gain = f"{suggestion.tokens_per_second / speed(best):.2f} times as fast again (measured)"
        keywords = ", ".join(f"{key}={value!r}" for key, value in suggestion.settings.items())
        lines.append(paragraph(f"Not taken: {keywords} is {gain}, but {suggestion.change}."))
    return lines


def _plan_lines(trial: Trial) -> list[str]:
    """Where a plan's gain came from."""
    if not ((plan := trial.plan) and plan.before and plan.after):
        return []
    steps = f"{len(plan.gains)} step{'s' * (len(plan.gains) > 1)}"
    lines = ["", f"Dynamic batching is {plan.gain:.2f} times as fast as the fixed split, measured on {steps}"]
    lines.append(f"{'':24}{'fixed':>7}{'dynamic':>9}")
    parts = ("padding", "padding", ".0%"), ("micro-batches a step", "micro_batches", ".1f")
    for title, part, style in (*parts, ("recomputed", "recomputed", ".0%")):
        lines.append(f"  {title:<22}{getattr(plan.before, part):>7{style}}{getattr(plan.after, part):>9{style}}")
    budgets = ", ".join(f"{tokens:,} with {depth} layers checkpointed" for depth, tokens in plan.budgets)
    return [*lines, paragraph(f"The most tokens at once: {budgets}.", "  ")]


def _split_line(title: str, trial: Trial, layers: int, gain: str = "") -> str:
    outcome = figures_text(trial) if trial.fits else outcome_label(trial)
    split = ", ".join(label for label, _ in explained(trial.candidate, layers)[:2])
    planned = KNOBS["batching"].label(trial.candidate)
    return paragraph(f"{title:<8}{planned if trial.plan else split}: {outcome}{gain}", following=" " * 8)


def _why_it_lost(run: Run, rival: Trial, best: Trial) -> str:
    theirs, ours, behind = rival.candidate.tie_rank(), best.candidate.tie_rank(), 1 - speed(rival) / speed(best)
    if behind > (tie := tie_width(screens_standing(run.trials))) or theirs < ours:
        return f"{behind:.0%} slower"
    reasons = (reason for reason, a, b in zip(TIE_BREAKS, ours, theirs, strict=True) if a != b)
    reason = next(reasons, TIE_BREAKS[-1])  # Two optimizers of a user's own script can tie in every rank.
    return f"a tie within {tie:.0%}, and the winner {reason}" if behind >= -2 * tie else f"but the winner {reason}"


def _noise_note(run: Run) -> list[str]:
    fits = screens_standing(run.trials)
    if len(fits) < 2 or tie_width(fits) <= _TOO_WIDE_A_TIE:
        return []
    return [
        f"The machine was too busy to rank closely: single timings varied by {timing_noise(fits):.0%}, so mean "
        f"speeds within {tie_width(fits):.0%} counted as a tie. For a finer answer, search again when it is idle."
    ]


def no_winner_text(run: Run) -> str:
    errors = Counter((t.phase, t.reason) for t in failures(run.trials) if not t.ran_out)
    own = run.before if run.before and run.before.ran_out else None
    if run.diagnosis:
        shortest = (
            f" at {run.workload.seq:,} tokens" + ", the shortest that was tried" * (not run.lengths[0].best)
            if run.lengths
            else ""
        )
        lines = [
            f"Nothing {'fits' if run.complete else 'has fitted so far'} in {format_bytes(run.budget_bytes)}{shortest}."
        ]
        lines += diagnosis_lines(run, run.diagnosis)
    elif errors:
        lines = ["There is no winner." if own else "There is no winner, and not for lack of memory."]
    else:
        lines = ["Nothing fits."]
    if own:
        lines.insert(1, f"Your own settings ran out of memory, in the {own.phase} phase.")
    if errors and run.diagnosis:
        lines.append("Some trials failed for another reason:")
    lines += [f"  {count} in {phase}: {reason}" for (phase, reason), count in errors.most_common(3)]
    if errors:
        lines.append("The tracebacks are in workers.log, in the run's folder.")
    return "\n".join([*lines, *note_lines(run.notes)])


def _each_method(run: Run) -> list[str]:
    methods = run.choices.get("method", ())
    if len(methods) < 2:
        return []
    best = best_by_method(run)
    lines = ["", paragraph(f"{METHODS_DIFFER} Each one's best:")]
    for method in map(str, methods):
        lines += explained_lines([(method_name(method), method_meaning(method))])
        if trial := best.get(method):
            figures = ", ".join(filter(None, [figures_text(trial), *time_and_cost(trial)]))
            lines.append(paragraph(f"{figures}: {describe(trial.candidate, run.layers, False)}", " " * 6))
        elif any(trial.candidate.method == method for trial in run.trials):
            lines.append("      tried, and nothing fitted to the end")
        else:
            is_too_large = any(line.startswith(f"method={method}:") for line in run.left_out)
            lines.append(f"      {'cannot fit' if is_too_large else 'not tried'}")
    return lines


def _notable(knobs: dict[str, Value]) -> str:
    """Less the extras that are off."""
    return settings_text({k: v for k, v in knobs.items() if k not in EXTRA_KNOBS or v != KNOBS[k].stock})
