"""The account of a plan: the answer for each method, the cards side by side, and the search that would confirm it."""

from autofit.records.options import picks
from autofit.records.prediction import PlannedCard
from autofit.records.queries import has_room, need_of
from autofit.records.ranking import card_of, speed
from autofit.records.run import Run
from autofit.records.trial import Breakdown, Trial
from autofit.report.accounts.nothing_fits import advice_section, closest_section
from autofit.report.accounts.plan_generation import generation_section
from autofit.report.accounts.plan_methods import grouped_options, methods_table, remarks_on_methods, where
from autofit.report.accounts.plan_tables import comparison_sections, host_memory_section, longest_section
from autofit.report.document import Bullets, Command, Document, Item, Notes, Paragraph, Section
from autofit.report.wording.quantities import rounded
from autofit.report.wording.settings import describe_without_method, explained, method_name, method_with_meaning
from autofit.report.wording.trials import caveats
from autofit.report.wording.workload import row_length_text, where_text
from autofit.values import format_bytes

_LEAST_GAIN = 0.005
"""A smaller gain would be shown as 0%."""


def plan_account(run: Run) -> Document:
    best = run.best
    if best is None:
        return [*_nothing_fits(run, is_brief=False), [*_margins_of_error(run), Notes(plan_notes(run))]]
    document = _longest(run) if run.finds_longest else []
    document += _by_method(run, is_brief=False)
    if len(run.cards) > 1 or run.card_counts:
        document += comparison_sections(run)
    return [
        *document,
        host_memory_section(run),
        _surprises(run),
        _settings_by_method(run),
        _best_settings(run, best),
        generation_section(run, best),
        _confirming_search(run, best),
        [*_margins_of_error(run), Notes(plan_notes(run))],
    ]


def plan_in_brief(run: Run) -> Document:
    """Return a plan's answer alone. If it has one method, add the search that confirms it."""
    if run.best is None:
        return _nothing_fits(run, is_brief=True)
    if run.finds_longest:
        leanest = (
            "Nothing was measured. These lengths are for the settings that need the least memory, which are slow. "
            "For time and cost, plan at the length that you need."
        )
        return [*_longest(run), [Paragraph(leanest)]]
    document = _by_method(run, is_brief=True)
    if not _has_several_methods(run):
        document.append(_confirming_search(run, run.best))
    return document


def plan_notes(run: Run) -> list[str]:
    of_the_best = caveats(run.best) if run.best else []
    return [*of_the_best, *run.notes, *run.left_out]


def _question(run: Run) -> str:
    """Return the model, with the length and the batch if every row has the same."""
    workload = run.workload
    conditions = []
    if run.finds_longest or not run.lengths:
        conditions.append(row_length_text(workload))
    if len({row.effective_batch for row in run.card_counts}) < 2:
        conditions.append(f"a batch of {workload.effective_batch}")
    return f"{workload.model}, at {' and '.join(conditions)}"


def _by_method(run: Run, *, is_brief: bool) -> Document:
    table = methods_table(run, is_brief=is_brief)
    return [[Paragraph(f"PREDICTED for {_question(run)}:"), table], remarks_on_methods(run, is_brief=is_brief)]


def _longest(run: Run) -> Document:
    headline = f"PREDICTED: the longest context of {run.workload.model}, in tokens"
    if run.workload.processes > 1:
        headline += f", on {run.workload.processes} of each card"
    return [[Paragraph(f"{headline}:"), *longest_section(run)]]


def _nothing_fits(run: Run, *, is_brief: bool) -> Document:
    cards = run.environment.device_name
    if run.workload.processes > 1:
        cards = f"{run.workload.processes} x {cards}"
    if len(run.cards) > 1:
        cards = f"any card, even {cards}"
    budget = format_bytes(run.budget_bytes)
    answer: Section = [Paragraph(f"PREDICTED: {_question(run)}, does not fit on {cards}, whose budget is {budget}.")]
    document = [answer]
    if run.elsewhere or not is_brief:
        document += [[methods_table(run, is_brief=is_brief)], remarks_on_methods(run, is_brief=is_brief)]
    if run.diagnosis:
        answer += advice_section(run.diagnosis)
        if not (is_brief and run.elsewhere):  # One screen has room for the other cards, or for the shortfall.
            document.append(closest_section(run, run.diagnosis))
    return document


def _settings_by_method(run: Run) -> Section:
    """Say what each method is, and give its settings on the card that is its likeliest choice."""
    items = []
    for group in grouped_options(run, is_brief=False):
        if group[0].seq != run.workload.seq:
            continue
        detail = ""
        if chosen := picks(group):
            option = chosen[0]
            settings = describe_without_method(option.trial.candidate, run.layers)
            figures = f"~{rounded(speed(option.trial))} tokens/s in ~{format_bytes(need_of(option.trial))}"
            detail = f"On {where(option, run)}, {figures}: {settings}"
        items.append(Item(method_with_meaning(group[0].method), detail))
    return [Bullets(items)]


def _surprises(run: Run) -> Section:
    """Explain each card on which a method fails, though it fits on a card with less memory."""
    # For each card and method: the leanest fit or, if there is none, the leanest misfit.
    leanest: dict[str | None, dict[str, Trial]] = {card.name: {} for card in run.cards}
    for trial in sorted(run.trials, key=lambda trial: (trial.fits, -need_of(trial))):
        leanest.setdefault(card_of(trial), {})[trial.candidate.method] = trial
    sentences = [_surprise_on(card, run, leanest) for card in run.cards]
    return [Paragraph(sentence) for sentence in sentences if sentence]


def _surprise_on(large: PlannedCard, run: Run, leanest: dict[str | None, dict[str, Trial]]) -> str | None:
    smaller_cards = [card for card in run.cards if card.budget_bytes < large.budget_bytes]
    for method, misfit in leanest[large.name].items():
        if misfit.fits or not misfit.breakdown:
            continue
        for small in smaller_cards:
            fit = leanest[small.name].get(method)
            if fit and fit.fits and fit.breakdown:
                text = f"{method_name(method)} fits on {small.name} and not on {large.name}, which has more memory."
                if small.has_flash and not large.has_flash:
                    text += " It has no bf16 and no flash attention."
                return f"{text} {_largest_excess(misfit.breakdown, fit.breakdown)}"
    return None


def _largest_excess(misfit: Breakdown, fit: Breakdown) -> str:
    more, less = misfit.parts(), fit.parts()
    part = max(more, key=lambda name: more[name] - less[name])
    return f"Its {part} take ~{format_bytes(more[part])}, against ~{format_bytes(less[part])}."


def _best_settings(run: Run, best: Trial) -> Section:
    title = f"In Python, result.best is {method_name(best.candidate.method)} on {where_text(run, card_of(best) or '')}"
    section: Section = [
        Paragraph(f"{title}:"),
        Bullets([Item(setting.text) for setting in explained(best.candidate, run.layers)]),
        Paragraph(f"{best.candidate.describe_change()} {_faster_method(run, best)}".strip()),
    ]
    if best.breakdown:
        section.append(Paragraph(_memory_text(run, best, best.breakdown)))
    if best.speed_range:
        slow, fast = map(rounded, best.speed_range)
        waiting = f"The card would wait for the machine's CPU, so the speed may be from {slow} to {fast} tokens/s."
        section.append(Paragraph(f"{waiting} After any search there, calibration=RUN narrows that."))
    return section


def _memory_text(run: Run, best: Trial, breakdown: Breakdown) -> str:
    parts = ", ".join(f"{part} {format_bytes(size)}" for part, size in breakdown.parts().items() if size)
    return (
        f"It needs ~{format_bytes(best.needed_bytes or 0)} of the {format_bytes(run.budget_bytes)} budget: {parts}. "
        f"With the blocks that torch keeps for reuse, nvidia-smi would show ~{format_bytes(best.peak_bytes or 0)}."
    )


def _faster_method(run: Run, best: Trial) -> str:
    """Say why a faster method on the same card was not chosen. Empty if there is none."""
    fastest = max((trial for trial in run.trials if trial.fits and card_of(trial) == card_of(best)), key=speed)
    gain = speed(fastest) / speed(best) - 1
    if gain < _LEAST_GAIN or fastest.candidate.method == best.candidate.method:
        return ""
    why = "may not fit" if has_room(best) and not has_room(fastest) else "changes learning more"
    return f"{method_name(fastest.candidate.method)} would be {gain:.0%} faster, but {why}."


def _confirming_search(run: Run, best: Trial) -> Section:
    command = next((card.command for card in run.cards if card.name == card_of(best)), None)
    if not command:
        return []
    cards = card_of(best)
    if run.workload.processes > 1:
        cards = f"{run.workload.processes} x {cards}"
    what = method_name(best.candidate.method) if _has_several_methods(run) else "it"
    return [Command(title=f"To confirm {what}, run this on {cards}", line=command)]


def _has_several_methods(run: Run) -> bool:
    return len({trial.candidate.method for trial in run.trials}) > 1


def _margins_of_error(run: Run) -> Section:
    prediction = next((trial.prediction for trial in run.trials if trial.prediction), None)
    if prediction is None:
        return []
    margins = f"Allow {prediction.memory_band:.0%} either way on memory, and {prediction.speed_band:.0%} on speed."
    if prediction.generation:
        margins += " That is for training. Generation's error is not known."
    return [Paragraph(f"The figures come from a simulated training step. {margins}")]
