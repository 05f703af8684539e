"""The account of a search that has a winner, or a leader so far."""

import math
import statistics
from pathlib import Path

from autofit.records.queries import best_by_method, can_recover
from autofit.records.ranking import choose, screens_standing, tie_width, timing_noise
from autofit.records.run import Length, Run
from autofit.records.trial import Trial
from autofit.report.accounts.lengths import lengths_table, limit_text
from autofit.report.accounts.rivals import rivals_section
from autofit.report.accounts.training_code import code_section
from autofit.report.document import Bullets, Document, Inset, Item, Lines, Notes, Paragraph, Section, Table
from autofit.report.wording.quantities import time_and_cost
from autofit.report.wording.settings import (
    METHODS_DIFFER,
    describe_without_method,
    explained_as_it_trains,
    method_name,
    method_with_meaning,
    settings_text,
)
from autofit.report.wording.time_and_cost import whole_run_text
from autofit.report.wording.trials import caveats, change_text, figures_text, speed_text
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import EXTRA_KNOBS, KNOBS, Candidate
from autofit.values import counted, format_bytes

_TOO_WIDE_A_TIE = 0.05


def winner_account(run: Run, folder: Path) -> Document:
    """Return the winner, why it won, and the code that trains it. An interrupted run has its leader so far."""
    trial = run.best or choose(screens_standing(run.trials), run.prefer)
    if trial is None:
        return [[Paragraph("No candidate has fitted so far."), Notes(run.notes)]]
    return [
        _answer(run, trial),
        _lengths(run),
        _settings(run, trial),
        rivals_section(run, trial),
        _dynamic_batching(trial),
        _each_method(run),
        [Notes(notes_on_winner(run, trial))],
        code_section(run, trial, folder),
    ]


def notes_on_winner(run: Run, trial: Trial) -> list[str]:
    """Return the notes, beginning with those that decide whether it fits and what it learns."""
    notes = caveats(trial, recovers=can_recover(run, trial))
    return [*notes, *_accumulation_notes(run, trial), *run.notes, *_noise_notes(run)]


def _answer(run: Run, trial: Trial) -> Section:
    section: Section = []
    if run.finds_longest and run.lengths[0].best:
        section.append(Paragraph(longest_text(run.lengths[0])))
    title = "Winner, confirmed" if trial.confirmed else "Best so far, UNCONFIRMED"
    subject = method_name(trial.candidate.method)
    if run.lengths:
        subject += f" at {run.workload.seq:,} tokens"
    peak = f"{format_bytes(trial.peak_bytes or 0)} of the {format_bytes(run.budget_bytes)} budget"
    figures = f"runs at {speed_text(trial)}, and peaks at {peak} ({trial.evidence})"
    section.append(Paragraph(f"{title}: {subject} {figures}."))
    if whole_run := whole_run_text(run, trial):
        section.append(Paragraph(whole_run))
    return section


def longest_text(length: Length) -> str:
    beyond = f"{length.too_long:,} did not fit" if length.too_long else limit_text(length)
    return f"The longest context that fits is {length.seq:,} tokens (measured; {beyond})."


def _lengths(run: Run) -> Section:
    if run.finds_longest or not run.lengths:
        return []
    return [
        Paragraph("The winner at each length (measured):"),
        lengths_table(run),
        Paragraph("Each has its own run:"),
        Lines([f"{length.seq:,}: {length.folder}" for length in run.lengths]),
    ]


def _settings(run: Run, trial: Trial) -> Section:
    items = [Item(setting.text) for setting in explained_as_it_trains(trial, run.layers)]
    if trial.compile_seconds:
        items.append(Item(f"Compiling takes {trial.compile_seconds:.0f} s more, once."))
    # Extras that are off would bury the rest.
    keys = {knob: value for knob, value in trial.knobs.items() if knob not in EXTRA_KNOBS or value != KNOBS[knob].stock}
    keys.pop("backward", None)  # Only tuning takes it.
    return [
        Paragraph(change_text(trial, run.workload)),
        Paragraph("The winner's settings:"),
        Bullets(items),
        Paragraph(f"To pin them in a search: {settings_text(keys)}", hangs=True),
    ]


def _dynamic_batching(trial: Trial) -> Section:
    """Show where the gain of dynamic batching came from."""
    batching = trial.plan
    if not (batching and batching.before and batching.after):
        return []
    fixed, dynamic = batching.before, batching.after
    steps = counted(len(batching.gains), "step")
    rows = [("padding", f"{fixed.padding:.0%}", f"{dynamic.padding:.0%}")]
    if round(fixed.shared, 2):
        rows.append(("shared prefixes", f"{fixed.shared:.0%}", f"{dynamic.shared:.0%}"))
    rows.append(("distinct tokens", f"{fixed.distinct:.0%}", f"{dynamic.distinct:.0%}"))
    remarks = [_gain_of_each_saving(trial.candidate, batching)]
    if trial.candidate.regroups:
        rows.append(("micro-batches a step", f"{fixed.micro_batches:.1f}", f"{dynamic.micro_batches:.1f}"))
        rows.append(("recomputed", f"{fixed.recomputed:.0%}", f"{dynamic.recomputed:.0%}"))
        budgets = [f"{tokens:,} tokens with {counted(depth, 'layer')}" for depth, tokens in batching.budgets]
        remarks.append(f"A micro-batch holds up to {', or '.join(budgets)} checkpointed.")
    else:
        remarks.append("Each micro-batch stays whole. The saving is inside the model.")
    return [
        Paragraph(f"Dynamic batching is {batching.gain:.2f} times as fast as fixed micro-batches, measured on {steps}"),
        Table(heading=("", "fixed", "dynamic"), rows=rows, least_widths=(22, 5, 7)),
        Inset(" ".join(filter(None, remarks))),
    ]


def _gain_of_each_saving(candidate: Candidate, batching: DynamicBatching) -> str:
    """Divide the gain among the savings, which were timed one on top of another. Say nothing if there is only one."""
    later = {
        "sharing prefixes": batching.sharing_gains,
        "balancing the ranks": batching.balancing_gains,
        "compiling": batching.compiling_gains,
    }
    gains = {name: statistics.median(each) for name, each in later.items() if each}
    if not gains:
        return ""
    first = "regrouping without padding" if candidate.regroups else "dropping padding"
    if candidate.batching == "sorted":
        first = "regrouping"
    gains = {first: batching.gain / math.prod(gains.values())} | gains
    return f"Gains: {', '.join(f'{gain:.2f} from {name}' for name, gain in gains.items())}."


def _each_method(run: Run) -> Section:
    methods = [str(method) for method in run.choices.get("method", ())]
    if len(methods) < 2:
        return []
    bests = best_by_method(run)
    items = [Item(method_with_meaning(method), _how_it_did(run, method, bests.get(method))) for method in methods]
    return [Paragraph(f"{METHODS_DIFFER} Each one's best:"), Bullets(items)]


def _how_it_did(run: Run, method: str, best: Trial | None) -> str:
    if best:
        figures = ", ".join(filter(None, [figures_text(best), *time_and_cost(best)]))
        return f"{figures}: {describe_without_method(best.candidate, run.layers)}"
    if any(trial.candidate.method == method for trial in run.trials):
        return "tried, and nothing fitted to the end"
    if any(line.startswith(f"method={method}:") for line in run.left_out):
        return "cannot fit"
    return "not tried"


def _accumulation_notes(run: Run, trial: Trial) -> list[str]:
    accumulation = trial.candidate.accumulation
    if not trial.corrects_accumulation or accumulation == 1:
        return []
    if run.workload.owner.splitting is not None:  # A tuned trainer keeps its own gradient.
        return []
    return [
        "The stock Trainer scales this model's gradients wrongly when it accumulates, "
        f"by up to {accumulation} times. result.trainer() and result.apply(trainer) correct that."
    ]


def _noise_notes(run: Run) -> list[str]:
    fits = [trial for trial in screens_standing(run.trials) if not trial.plan]  # As the ranking had them.
    if len(fits) < 2 or tie_width(fits) <= _TOO_WIDE_A_TIE:
        return []
    return [
        f"The machine was too busy to rank closely: single timings varied by {timing_noise(fits):.0%}, so mean "
        f"speeds within {tie_width(fits):.0%} counted as a tie. For a finer answer, search again when it is idle."
    ]
