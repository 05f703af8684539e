"""Why nothing fits, and what to change, for a search and a plan alike."""

from autofit.records.run import Diagnosis, Remedy, Run
from autofit.report.document import Inset, Lines, Paragraph, Section, Table
from autofit.report.wording.settings import describe, settings_text
from autofit.spec.knobs import KNOBS, Candidate
from autofit.values import GIB, MIB, format_bytes

_LEAST_GAPS = 0.01
"""The share of the need that masks and gaps must take to have a row of their own."""
_EVIDENCE = {"measured": "measured", "predicted": "predicted", "estimated": "roughly predicted"}


def advice_section(diagnosis: Diagnosis) -> Section:
    """Return the blocks that follow the sentence that says that nothing fits."""
    sentences = (diagnosis.other_processes, _most_help(diagnosis))
    return [Paragraph(sentence) for sentence in sentences if sentence]


def closest_section(run: Run, diagnosis: Diagnosis) -> Section:
    """Describe the candidate that came closest, what holds its memory, and each change that may fit."""
    closest = Candidate.from_knobs(diagnosis.knobs)
    return [
        Paragraph(_what_happened(run, diagnosis, closest)),
        Inset(describe(closest, run.layers)),
        Paragraph(_need(run, diagnosis, closest)),
        Paragraph(f"What holds the memory ({_EVIDENCE[diagnosis.evidence]}):"),
        _breakdown(run, diagnosis),
        *_remedies(diagnosis),
    ]


def _was_tried(run: Run, closest: Candidate) -> bool:
    return any(trial.candidate == closest and trial.ran_out and not trial.prediction for trial in run.trials)


def _what_happened(run: Run, diagnosis: Diagnosis, closest: Candidate) -> str:
    happened = "ran out of memory" if _was_tried(run, closest) else "would run out of memory"
    if diagnosis.phase:
        happened += f" in the {diagnosis.phase} phase"
    return f"The closest candidate {happened}:"


def _need(run: Run, diagnosis: Diagnosis, closest: Candidate) -> str:
    """Say what is known of the memory that it needs, and keep that apart from what is only predicted."""
    needed = format_bytes(diagnosis.needed_bytes)
    shortfall = format_bytes(diagnosis.shortfall_bytes)
    if diagnosis.evidence == "measured":
        return f"It peaked at {needed}, which is {shortfall} over the budget (measured)."
    if diagnosis.evidence == "predicted":
        return f"It needs about {needed}, a shortfall of {shortfall} (predicted)."

    sentences = []
    if diagnosis.least_bytes > run.budget_bytes:
        least = format_bytes(_rounded_down(diagnosis.least_bytes))
        sentences.append(f"It needs at least {least}, for weights, gradients and optimizer state alone.")
    elif _was_tried(run, closest):  # A trial that runs out shows only that the budget is too small.
        sentences.append("It needs more than the budget, and no trial could measure how much more.")
    if diagnosis.has_figure:
        sentences.append(f"A rough prediction of its peak is {needed}, which may be too high or too low.")
    else:
        sentences.append("The prediction below leaves something out.")
    return " ".join(sentences)


def _rounded_down(size: int) -> float:
    """Return a lower bound that stays one when it is written."""
    step = GIB / 10 if size >= 2 * GIB else MIB
    return size // step * step


def _remedies(diagnosis: Diagnosis) -> Section:
    section: Section = []
    changes = [remedy for remedy in diagnosis.remedies if "memory" not in remedy.settings]
    if changes:
        is_sure = all(remedy.evidence == "predicted" and not remedy.is_uncertain for remedy in changes)
        section.append(Paragraph(f"Any one of these {'would' if is_sure else 'may'} fit:"))
        section.append(Lines([f"{settings_text(each.settings)}  ({_figures(each)})" for each in changes]))
    for remedy in diagnosis.remedies:
        if "memory" in remedy.settings:
            typed = settings_text(remedy.settings)
            section.append(Paragraph(f"With more memory, try {typed}. Only a search can say if that is enough."))
    return section


def _breakdown(run: Run, diagnosis: Diagnosis) -> Table:
    parts = diagnosis.breakdown.parts()
    gaps = diagnosis.needed_bytes - sum(parts.values())
    if run.cards and gaps > _LEAST_GAPS * diagnosis.needed_bytes:
        parts["masks and gaps"] = gaps
    return Table(rows=[(part, format_bytes(size)) for part, size in parts.items() if size], least_widths=(16, 8))


def _most_help(diagnosis: Diagnosis) -> str:
    """Name the change that helps most. Among the remedies, a knob or a method comes first, then a shorter row."""
    closest = Candidate.from_knobs(diagnosis.knobs)
    if saver := diagnosis.helps_most:
        change = f"The change that helps most is {_in_words(saver, closest)}"
        return f"{change}, but it is not enough by itself ({_figures(saver)})."
    enough = next((remedy for remedy in diagnosis.remedies if "memory" not in remedy.settings), None)
    if enough is None:
        return ""
    if enough.evidence == "measured":  # By a short trial, which neither evaluates nor saves.
        verdict = "fitted in a short trial"
    elif enough.evidence == "predicted" and not enough.is_uncertain:
        verdict = "fits"
    else:
        verdict = "may fit"
    return f"The change that helps most is {_in_words(enough, closest)}: that {verdict} ({_figures(enough)})."


def _in_words(remedy: Remedy, closest: Candidate) -> str:
    typed = settings_text(remedy.settings)
    knobs = {name: value for name, value in remedy.settings.items() if name in KNOBS}
    if not knobs:
        return f"{typed} (shorter rows)"
    changed = closest.with_knobs(**knobs)
    labels = ", ".join(filter(None, (KNOBS[name].label(changed) for name in knobs)))
    return f"{typed} ({labels})" if labels else typed


def _figures(remedy: Remedy) -> str:
    return f"{format_bytes(remedy.peak_bytes)}, {_EVIDENCE[remedy.evidence]}"
