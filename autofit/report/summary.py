"""How a search ends, as plain text: the winner to paste, or why there is none."""

import os
import shlex
from collections import Counter
from pathlib import Path

from autofit.knobs import EXTRA_KNOBS, KNOBS, Candidate, Value
from autofit.knobs.parallel import ACCELERATE_FILE
from autofit.records.ranking import best_of_each_method, choose, failures, screens_standing, speed
from autofit.records.regression import Check
from autofit.records.run import Diagnosis, Run
from autofit.records.trial import Trial
from autofit.report import words
from autofit.report.words import paragraph
from autofit.values import format_bytes
from autofit.workload.source import holds_weights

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
    lines = [f"{title}: {words.figures_text(trial)} of {format_bytes(run.budget_bytes)} ({trial.evidence})"]
    lines.append(paragraph(_notable(trial.knobs), "  "))
    script, change = run.workload.script, trial.candidate.describe_change()
    is_resplit = run.before is None or run.before.candidate.accumulation != trial.candidate.accumulation
    if script and script.splitting == "inexact" and is_resplit:
        change = "Another split of the batch changes this model's gradient. " + change * bool(trial.candidate.effects())
    lines.append(paragraph(change, "  "))
    if trial.compile_seconds:
        lines.append(f"  Compiling takes {trial.compile_seconds:.0f} s more, once.")
    lines += _before_and_after(run, trial) + _each_method(run)
    warning = words.accumulation_warning(trial)
    if warning and script:
        warning = _NOW_CORRECTED if is_resplit else None
    notes = [*words.caveats(trial), *filter(None, [warning]), *run.notes]
    lines += ["", *words.notes(notes)] if notes else []
    return "\n".join([*lines, "", paste_text(run, trial, folder)])


def _before_and_after(run: Run, best: Trial) -> list[str]:
    if (before := run.before) is None:
        return []

    def line(title: str, trial: Trial) -> str:
        labels = words.labels(trial.candidate)
        split = f"{labels.batch}, checkpointing {labels.checkpointing}"
        return f"{title:<8}{split}: {words.figures_text(trial) if trial.fits else words.outcome_label(trial)}"

    # Screens compare best with each other: a confirmation runs later, in another process.
    screens = {screen.candidate: screen for screen in screens_standing(run.trials)}
    failed = {trial.candidate: trial for trial in failures(run.trials)}
    before = failed.get(before.candidate) or screens.get(before.candidate, before)
    after = screens.get(best.candidate, best)
    gain = f" ({speed(after) / speed(before):.2f} times the speed)" if before.fits and after is not before else ""
    lines = ["", line("Before", before), line("After", after) + gain]
    script, evaluation = run.workload.script, best.evaluation
    if script and evaluation and evaluation.batch != script.evaluation_batch:
        lines.append(
            f"The evaluation does not fit at a batch of {script.evaluation_batch}, and does at {evaluation.batch}."
        )
    for suggestion in run.offers:
        gain = f"{suggestion.tokens_per_second / speed(after):.2f} times as fast again (measured)"
        keywords = ", ".join(f"{key}={value!r}" for key, value in suggestion.settings.items())
        lines.append(paragraph(f"Not taken: {keywords} is {gain}, but {suggestion.change}."))
    return lines


def paste_text(run: Run, trial: Trial, folder: Path) -> str:
    """Python that trains as it is. The measured fields are spelt out, and the builder adds what they cannot say."""
    candidate, workload = trial.candidate, run.workload
    loading = f"autofit.load({str(folder.absolute())!r})"
    if workload.script:
        return f"# To skip the trials next time, with your trainer or your arguments:\n{loading}.apply(trainer)"
    if not trial.confirmed:
        return "# There is code to paste once a winner is confirmed."
    layers = max(run.layers, candidate.checkpointed(0))
    fields = candidate.arguments(workload, layers, renamed=_has_renamed_checkpointing(run))
    fields |= trial.evaluation.fields() if trial.evaluation else {}
    if os.path.isabs(workload.location) and workload.weights == "random" and not holds_weights(workload.location):
        fields = {"weights": "random"} | fields
    rows = f"    train_dataset=dataset,  # Yours: input_ids and labels, of up to {workload.seq} tokens."
    needs = [f"{candidate.dtype} weights", *candidate.beyond_arguments(workload, layers)]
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
    if run.diagnosis:
        lines = _diagnosis_lines(run, run.diagnosis)
    else:
        lines = ["There is no winner, and not for lack of memory." if errors else "Nothing fits."]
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
    best = best_of_each_method(run.trials, run.prefer)
    lines = ["", "The best fit of each method, as screened:"]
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


def _has_renamed_checkpointing(run: Run) -> bool:
    version = run.environment.versions.get("transformers", "0.0").split(".")[:2]
    return tuple(int(part) if part.isdigit() else 0 for part in version) >= (5, 23)
