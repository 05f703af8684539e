"""Why nothing fits, and what to change, for a search and a plan alike."""

from autofit.records.run import Diagnosis, Remedy, Run
from autofit.report.document import Inset, Lines, Paragraph, Section, Table
from autofit.report.wording.settings import describe, settings_text
from autofit.spec.knobs import KNOBS, Candidate
from autofit.values import format_bytes

_LEAST_GAPS = 0.01
"""The share of the need that masks and gaps must take to have a row of their own."""


def advice_section(diagnosis: Diagnosis) -> Section:
    """Return the blocks that follow the sentence that says that nothing fits."""
    sentences = (diagnosis.other_processes, _most_help(diagnosis))
    return [Paragraph(sentence) for sentence in sentences if sentence]


def closest_section(run: Run, diagnosis: Diagnosis) -> Section:
    """Describe the candidate that came closest, what holds its memory, and each change that would fit."""
    closest = Candidate.from_knobs(diagnosis.knobs)
    section: Section = [
        Paragraph(_shortfall(run, diagnosis, closest)),
        Inset(describe(closest, run.layers)),
        Paragraph(f"What holds the memory ({diagnosis.evidence}):"),
        _breakdown(run, diagnosis),
    ]
    if diagnosis.remedies:
        is_uncertain = any(remedy.is_uncertain for remedy in diagnosis.remedies)
        section.append(Paragraph(f"Any one of these {'may' if is_uncertain else 'would'} fit:"))
        section.append(Lines([f"{settings_text(each.settings)}  ({_figures(each)})" for each in diagnosis.remedies]))
    return section


def _shortfall(run: Run, diagnosis: Diagnosis, closest: Candidate) -> str:
    was_tried = any(trial.candidate == closest and not trial.prediction for trial in run.trials)
    happened = "ran out" if was_tried else "would run out"
    if diagnosis.phase:
        happened += f" in the {diagnosis.phase} phase"
    needed = format_bytes(diagnosis.needed_bytes)
    if diagnosis.evidence == "estimated":  # A trial that runs out shows only that the budget is too small.
        return f"The closest candidate {happened}. It needs more than the budget, and by a rough estimate {needed}:"
    if diagnosis.evidence != "measured":
        needed = f"about {needed}"
    shortfall = f"a shortfall of {format_bytes(diagnosis.shortfall_bytes)} ({diagnosis.evidence})"
    return f"The closest candidate {happened}. It needs {needed}, {shortfall}:"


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
    verdict = "may fit" if enough.is_uncertain else "fits"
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
    return f"{format_bytes(remedy.peak_bytes)}, {remedy.evidence}"
