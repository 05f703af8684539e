"""How a search ends, as plain text: the winner to paste, or why there is none."""

import os
import shlex
from collections import Counter
from pathlib import Path

from autofit.knobs import EXTRA_KNOBS, KNOBS, Candidate, Value
from autofit.knobs.parallel import ACCELERATE_FILE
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
from autofit.records.regression import Check
from autofit.records.run import Diagnosis, Run
from autofit.records.trial import Trial
from autofit.report import words
from autofit.report.words import paragraph
from autofit.values import format_bytes
from autofit.workload.source import holds_weights

_TOO_WIDE_A_TIE = 0.05
_NOW_CORRECTED = (
    "This trainer's gradient would change with the split. It now weighs each micro-batch by its share of the labels, "
    "which gives the gradient of the whole batch. Bare arguments cannot do that."
)


def winner_text(run: Run, folder: Path) -> str:
    """For a run that was interrupted, the leader so far."""
    trial = run.best or choose(screens_standing(run.trials), run.prefer)
    if trial is None:
        return "No candidate has fitted so far."
    title = "Winner, confirmed" if trial.confirmed else "Best so far, UNCONFIRMED"
    peak = f"{format_bytes(trial.peak_bytes or 0)} of {format_bytes(run.budget_bytes)}"
    lines = [f"{title}: {words.speed_text(trial)}, {peak} ({trial.evidence})"]
    lines.append(paragraph(_notable(trial.knobs), "  "))
    script, is_resplit = (
        run.workload.script,
        not run.before or run.before.knobs["accumulation"] != trial.knobs["accumulation"],
    )
    lines.append(paragraph(words.change_text(trial, run.workload), "  "))
    if trial.compile_seconds:
        lines.append(f"  Compiling takes {trial.compile_seconds:.0f} s more, once.")
    lines += _comparisons(run, trial) + _plan_lines(trial) + _each_method(run)
    warning = words.accumulation_warning(trial)
    if warning and script:
        warning = _NOW_CORRECTED if is_resplit or trial.plan else None
    notes = [*words.caveats(trial), *filter(None, [warning]), *_noise_note(run), *run.notes]
    lines += ["", *words.notes(notes)] if notes else []
    return "\n".join([*lines, "", paste_text(run, trial, folder)])


def _comparisons(run: Run, best: Trial) -> list[str]:
    """Why it won."""
    baseline, rival, lines = run.baseline or run.before, runner_up(run.trials, best, run.prefer), []

    def add(title: str, trial: Trial, verdict: str) -> None:
        changes = {k: v for k, v in trial.knobs.items() if best.knobs.get(k, False) != v and k != "accumulation"}
        which = words.settings_text(changes) or "the winner itself"
        lines.append(paragraph(f"{title:<11}{which}{f': {verdict}' * bool(changes)}", following=" " * 11))

    if baseline:
        gain = f"{speed(best) / speed(baseline):.2f} times" if baseline.fits and baseline.knobs != best.knobs else ""
        if run.before:
            lines += [_split_line("Before", baseline), _split_line("After", best) + f" ({gain} the speed)" * bool(gain)]
        else:
            faster = f"{words.speed_text(baseline)}. The winner is {gain} as fast"
            add("Baseline", baseline, faster if baseline.fits else words.outcome_label(baseline))
    if rival:
        add("Runner-up", rival, f"{words.speed_text(rival)}, {_why_it_lost(run, rival, best)}")
    if (large := run.too_large) and large.evidence == "predicted":
        add("Too large", large, f"predicted to be faster, and to need about {format_bytes(large.peak_bytes or 0)}")
    elif large:
        add("Too large", large, f"predicted to be faster, and ran out of memory in {large.phase}")
    lines.insert(0, "") if lines else None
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
    lines = ["", f"Planned steps are {plan.gain:.2f} times as fast as the fixed split, measured on {steps}"]
    lines.append(f"{'':24}{'fixed':>7}{'planned':>9}")
    parts = ("padding", "padding", ".0%"), ("micro-batches a step", "micro_batches", ".1f")
    for title, part, style in (*parts, ("recomputed", "recomputed", ".0%")):
        lines.append(f"  {title:<22}{getattr(plan.before, part):>7{style}}{getattr(plan.after, part):>9{style}}")
    budgets = ", ".join(f"{tokens:,} at {depth}" for depth, tokens in plan.budgets)
    return [*lines, paragraph(f"Tokens that fit, by checkpointed layers: {budgets}.", "  ")]


def _split_line(title: str, trial: Trial) -> str:
    labels, outcome = (
        words.labels(trial.candidate),
        words.figures_text(trial) if trial.fits else words.outcome_label(trial),
    )
    split = f"{labels.batch}, checkpointing {labels.checkpointing}"
    return f"{title:<8}{f'planned steps, {trial.candidate.batching}' if trial.plan else split}: {outcome}"


def _why_it_lost(run: Run, rival: Trial, best: Trial) -> str:
    theirs, ours, behind = rival.candidate.tie_rank(), best.candidate.tie_rank(), 1 - speed(rival) / speed(best)
    if behind > (tie := tie_width(screens_standing(run.trials))) or theirs < ours:
        return f"{behind:.0%} slower"
    reasons = ("changes learning less", "recomputes less", "runs fewer micro-batches", *["is nearer to stock"] * 2)
    reason = next(reason for reason, a, b in zip(reasons, ours, theirs, strict=True) if a != b)
    return f"a tie within {tie:.0%}, and the winner {reason}" if behind >= -2 * tie else f"but the winner {reason}"


def _noise_note(run: Run) -> list[str]:
    fits = screens_standing(run.trials)
    if len(fits) < 2 or tie_width(fits) <= _TOO_WIDE_A_TIE:
        return []
    return [
        f"The machine was too busy to rank closely: timings of one setting varied by {timing_noise(fits):.0%}, so "
        f"speeds within {tie_width(fits):.0%} counted as a tie. For a finer answer, search again when it is idle."
    ]


def paste_text(run: Run, trial: Trial, folder: Path) -> str:
    """Python that trains as it is. The measured fields are spelt out, and the builder adds what they cannot say."""
    candidate, workload = trial.candidate, run.workload
    loading = f"autofit.load({str(folder.absolute())!r})"
    if workload.script:
        return f"# To skip the trials next time, with your trainer or your arguments:\n{loading}.apply(trainer)"
    if not trial.confirmed:
        return "# There is code to paste once a winner is confirmed."
    layers = max(run.layers, candidate.checkpointed(0))
    fields = candidate.arguments(workload, layers, renamed=run.environment.has_renamed_checkpointing)
    fields |= trial.batch_fields()
    if os.path.isabs(workload.location) and workload.weights == "random" and not holds_weights(workload.location):
        fields = {"weights": "random"} | fields
    columns = "prompt, chosen and rejected" if workload.has_pairs else "input_ids and labels"
    rows = f"    train_dataset=dataset,  # Yours: {columns}, of up to {workload.seq} tokens."
    needs = [f"{candidate.dtype} weights", *candidate.beyond_arguments(workload, layers)]
    needs += ["planned steps, which regroup the fixed split below"] * bool(trial.plan)
    lines = ["import autofit", "", f"result = {loading}"]
    lines.append(paragraph(f"This builds what was measured, with {'; '.join(needs)}.", "# "))
    lines += ["trainer = result.trainer(", *[rows] * (not workload.trains_on_its_data), "    output_dir='trained',"]
    lines += [*(f"    {key}={value!r}," for key, value in fields.items()), ")", "trainer.train()"]
    lines.append("# Or, with a model and a Trainer of your own: result.apply(trainer)")
    if run.origin:
        lines += ["# Or have your config back, tuned:", f"#   autofit export {_for_a_shell(folder)}"]
    if run.launch:
        lines += ["# Start the job with either of:", f"#   {run.launch.command}"]
        lines += [f"#   accelerate launch --config_file {_for_a_shell(folder / ACCELERATE_FILE)} train.py"]
    return "\n".join(lines)


def _for_a_shell(path: Path) -> str:
    """On one line, as it stands in a comment."""
    return shlex.quote(str(path)).replace("\n", "?")


def no_winner_text(run: Run) -> str:
    errors = Counter((t.phase, t.reason) for t in failures(run.trials) if not t.ran_out)
    own = run.before if run.before and run.before.ran_out else None
    if run.diagnosis:
        lines = _diagnosis_lines(run, run.diagnosis)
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
    return "\n".join([*lines, *words.notes(run.notes)])


def check_text(check: Check) -> str:
    lines = [paragraph(_notable(check.then.knobs))]
    lines.append(f"  then: {words.figures_text(check.then)}")
    lines.append(f"  now:  {words.figures_text(check.now) if check.now.fits else words.outcome_label(check.now)}")
    if not check.speed_is_judged:
        lines.append("Speed is only reported: it is judged on the same kind of GPU alone.")
    lines.append("What differs:" if check.differences else "The versions and settings are the same.")
    lines += [paragraph(difference, "  ") for difference in check.differences]
    lines += [paragraph(f"REGRESSION: {regression}") for regression in check.regressions]
    return "\n".join([*lines, "Search again for a new winner." if check.regressions else "The winner still holds."])


def _diagnosis_lines(run: Run, diagnosis: Diagnosis) -> list[str]:
    about = "about " if diagnosis.evidence == "estimated" else ""
    candidate = Candidate.from_knobs(diagnosis.knobs)
    happened = "ran out" if any(trial.candidate == candidate for trial in run.trials) else "would run out"
    lines = [f"Nothing {'fits' if run.complete else 'has fitted so far'} in {format_bytes(run.budget_bytes)}."]
    lines += [paragraph(diagnosis.other_processes)] if diagnosis.other_processes else []
    lines += [
        paragraph(
            f"The closest candidate {happened} in the {diagnosis.phase} phase. It needs {about}"
            f"{format_bytes(diagnosis.needed_bytes)}, a shortfall of {format_bytes(diagnosis.shortfall_bytes)} "
            f"({diagnosis.evidence}):"
        ),
        paragraph(_notable(diagnosis.knobs), "  "),
        f"What holds the memory ({diagnosis.evidence}):",
    ]
    lines += words.breakdown_lines(diagnosis.breakdown)
    lines += ["Any one of these would fit:"] * bool(diagnosis.remedies)
    for remedy in diagnosis.remedies:
        figures = f"{format_bytes(remedy.peak_bytes)}, {remedy.evidence}"
        lines.append(f"  {words.settings_text(remedy.settings)}  ({figures})")
    return lines


def _each_method(run: Run) -> list[str]:
    methods = run.choices.get("method", ())
    if len(methods) < 2:
        return []
    best = best_by_method(run)
    lines = ["", "The best fit of each method:"]
    for method in map(str, methods):
        if trial := best.get(method):
            name, *labels = words.labels(trial.candidate)
            lines.append(f"  {name:<12}{words.figures_text(trial)}: {', '.join(labels)}")
        else:
            was_tried = any(trial.candidate.method == method for trial in run.trials)
            lines.append(f"  {method:<12}{'none of its trials fitted' if was_tried else 'not tried'}")
    return lines


def _notable(knobs: dict[str, Value]) -> str:
    """Less the extras that are off."""
    return words.settings_text({k: v for k, v in knobs.items() if k not in EXTRA_KNOBS or v != KNOBS[k].stock})
