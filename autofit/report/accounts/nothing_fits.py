"""Why nothing fits, and what to change, for a search and a plan alike."""

from autofit.records.run import Diagnosis, Remedy, Run
from autofit.report.terminal.text import breakdown_lines, paragraph
from autofit.report.wording.settings import describe, settings_text
from autofit.spec.knobs import KNOBS, Candidate
from autofit.values import format_bytes


def diagnosis_lines(run: Run, diagnosis: Diagnosis) -> list[str]:
    """They follow the sentence that says that nothing fits."""
    about, candidate = "about " * (diagnosis.evidence != "measured"), Candidate.from_knobs(diagnosis.knobs)
    happened = "ran out" if any(t.candidate == candidate and not t.prediction for t in run.trials) else "would run out"
    lines = [paragraph(diagnosis.other_processes)] if diagnosis.other_processes else []
    lines += [paragraph(advice)] if (advice := _most_help(diagnosis, candidate)) else []
    lines += [
        "",
        paragraph(
            f"The closest candidate {happened}{f' in the {diagnosis.phase} phase' * bool(diagnosis.phase)}. It needs "
            f"{about}{format_bytes(diagnosis.needed_bytes)}, a shortfall of {format_bytes(diagnosis.shortfall_bytes)} "
            f"({diagnosis.evidence}):"
        ),
        paragraph(describe(candidate, run.layers), "  "),
        f"What holds the memory ({diagnosis.evidence}):",
    ]
    is_uncertain = any(remedy.is_uncertain for remedy in diagnosis.remedies)
    gaps = diagnosis.needed_bytes - sum(diagnosis.breakdown.parts().values()) if run.cards else 0
    lines += breakdown_lines(diagnosis.breakdown, {"masks and gaps": gaps * (gaps > 0.01 * diagnosis.needed_bytes)})
    lines += [f"Any one of these {'may' if is_uncertain else 'would'} fit:"] * bool(diagnosis.remedies)
    return lines + [f"  {settings_text(each.settings)}  ({_figures(each)})" for each in diagnosis.remedies]


def _most_help(diagnosis: Diagnosis, closest: Candidate) -> str:
    """A knob or a method comes first among the remedies, then a shorter row."""
    enough = next((remedy for remedy in diagnosis.remedies if "memory" not in remedy.settings), None)
    if saver := diagnosis.helps_most:
        change = f"The change that helps most is {_in_words(saver, closest)}"
        return f"{change}, but it is not enough by itself ({_figures(saver)})."
    if enough is None:
        return ""
    verdict = "may fit" if enough.is_uncertain else "fits"
    return f"The change that helps most is {_in_words(enough, closest)}: that {verdict} ({_figures(enough)})."


def _in_words(remedy: Remedy, closest: Candidate) -> str:
    knobs = {name: value for name, value in remedy.settings.items() if name in KNOBS}
    changed = closest.with_knobs(**knobs)
    labels = ", ".join(filter(None, (KNOBS[name].label(changed) for name in knobs))) if knobs else "shorter rows"
    return settings_text(remedy.settings) + f" ({labels})" * bool(labels)


def _figures(remedy: Remedy) -> str:
    return f"{format_bytes(remedy.peak_bytes)}, {remedy.evidence}"
