"""The account of a plan: the answer, the cards side by side, and the search that would confirm it."""

from autofit.records.prediction import PlannedCard
from autofit.records.queries import best_by_card, best_of_plan
from autofit.records.ranking import card_of, is_sure_fit, speed
from autofit.records.run import Run
from autofit.records.trial import Breakdown, Trial
from autofit.report.accounts.card_counts import card_counts_sections
from autofit.report.accounts.lengths import limit_text
from autofit.report.accounts.nothing_fits import advice_section, closest_section
from autofit.report.accounts.plan_generation import generation_section
from autofit.report.accounts.plan_tables import comparison_sections, host_memory_section, need_of
from autofit.report.document import Bullets, Command, Document, Item, Notes, Paragraph, Section
from autofit.report.wording.quantities import rounded
from autofit.report.wording.settings import explained, method_name
from autofit.report.wording.time_and_cost import cost_text, run_size_text, time_text, whole_run_text
from autofit.report.wording.trials import caveats
from autofit.report.wording.workload import row_length_text, where_text
from autofit.values import format_bytes

_LEAST_GAIN = 0.005
"""A smaller gain would be shown as 0%."""


def plan_account(run: Run) -> Document:
    best = run.best
    document = _on_several_counts(run) if run.card_counts else _on_one_count(run)
    notes = [*run.left_out, *run.notes]
    if best:
        document += [_best_settings(run, best), generation_section(run, best), _confirming_search(run, best)]
        notes = caveats(best) + notes
    document.append([*_margins_of_error(run), Notes(notes)])
    return document


def _on_one_count(run: Run) -> Document:
    if run.best is None:
        document = _nothing_fits(run)
    elif len(run.cards) == 1:
        document = [_answer_for_one_card(run, run.best)]
    else:
        document = [_answer_for_several_cards(run, run.best)]
    return [*document, *comparison_sections(run), host_memory_section(run), _surprises(run)]


def _on_several_counts(run: Run) -> Document:
    document = [*card_counts_sections(run), host_memory_section(run)]
    if run.best is None:
        return document + _nothing_fits(run)
    if not is_sure_fit(run.best):
        why = "the fewest cards that may fit"
    elif any(row.best and not is_sure_fit(row.best) for row in run.card_counts):
        why = "the fewest cards that surely fit"
    else:
        why = "the fewest cards that fit"
    if run.best.run_cost:
        why += " and are among the cheapest of those"
    rest = f"The rest is for processes={run.workload.processes}: {why}. For another row, plan with its number alone."
    return [*document, [Paragraph(rest)]]


def _question(run: Run) -> str:
    """Return the subject of the sentence that gives the answer."""
    workload = run.workload
    batch = f"a batch of {workload.effective_batch}"
    if workload.processes > 1:
        batch += f" over {workload.processes} cards"
    return f"{workload.model}, at {row_length_text(workload)} and {batch},"


def _nothing_fits(run: Run) -> Document:
    where = run.environment.device_name
    if len(run.cards) > 1:
        where = f"any card, even {where}"
    budget = format_bytes(run.budget_bytes)
    answer = Paragraph(f"PREDICTED: {_question(run)} does not fit on {where}, whose budget is {budget}.")
    if run.diagnosis is None:
        return [[answer]]
    return [[answer, *advice_section(run.diagnosis)], closest_section(run, run.diagnosis)]


def _headline(run: Run, verdict: str) -> Paragraph:
    answer = f"{_question(run)} {verdict}."
    if not run.finds_longest:
        return Paragraph(f"PREDICTED: {answer}")
    longest = f"the longest context is {run.workload.seq:,} tokens"
    at_limit = next((each for each in run.lengths if each.seq == run.workload.seq and not each.too_long), None)
    if at_limit:
        longest += f", {limit_text(at_limit)}"
    return Paragraph(f"PREDICTED: {longest}. {answer}")


def _answer_for_one_card(run: Run, best: Trial) -> Section:
    fits = "fits" if is_sure_fit(best) else "may fit"
    section: Section = [_headline(run, f"{fits} on {card_of(best)}, with {_method_at_speed(best)}")]
    if whole_run := whole_run_text(run, best):
        section.append(Paragraph(whole_run))
    return section


def _answer_for_several_cards(run: Run, best: Trial) -> Section:
    bests = best_by_card(run.trials, run.prefer)
    sure = [trial for trial in bests.values() if is_sure_fit(trial)]
    verdict = _how_many_fit(sure=len(sure), unsure=len(bests) - len(sure), cards=len(run.cards))
    picks = {_why_best(run, best): best}
    picks["smallest"] = best_of_plan(run.trials, run.prefer) or best
    picks["fastest"] = max(sure or bests.values(), key=speed)
    section: Section = [_headline(run, verdict), _picked_cards(picks)]
    if best.run_seconds:
        section.append(Paragraph(f"Times are for {run_size_text(run, ends_sentence=True)}."))
    unpriced = [card.name for card in run.cards if card.name in bests and not card.price]
    if best.run_cost and unpriced:
        section.append(Paragraph(f"No price was given for {', '.join(unpriced)}."))
    return section


def _how_many_fit(*, sure: int, unsure: int, cards: int) -> str:
    count = sure or unsure
    if count < cards:
        which = f"{count} of {cards} cards"
    elif cards == 2:
        which = "both cards"
    else:
        which = f"all {cards} cards"
    if not sure:
        return f"may fit on {which}"
    if unsure:
        return f"fits on {which}, and may fit on {unsure} more"
    return f"fits on {which}"


def _why_best(run: Run, best: Trial) -> str:
    """Return what sets the best card apart, as the word that follows "the"."""
    if not best.run_cost:
        return "smallest"
    priced = [card for card in run.cards if card.price]
    return "cheapest" if len(priced) > 1 else "priced one"


def _picked_cards(picks: dict[str, Trial]) -> Bullets:
    """Return an item for each card that has a title, such as "fastest". One card may have several."""
    titles_by_card: dict[str | None, list[str]] = {}
    for title, trial in picks.items():
        titles_by_card.setdefault(card_of(trial), []).append(title)
    items = []
    for card, titles in titles_by_card.items():
        trial = picks[titles[0]]
        text = f"The {' and '.join(titles)} is {card}, with {_method_at_speed(trial)}"
        if trial.run_seconds:
            text += f": {time_text(trial.run_seconds)}"
        if trial.run_cost:
            text += f", {cost_text(trial.run_cost)}"
        items.append(Item(f"{text}."))
    return Bullets(items)


def _method_at_speed(trial: Trial) -> str:
    return f"{method_name(trial.candidate.method)} at about {rounded(trial.tokens_per_second)} tokens/s"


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
    title = f"The settings for {method_name(best.candidate.method)} on {where_text(run, card_of(best) or '')}"
    if len(run.cards) > 1 and not run.card_counts:
        title += f", the {_why_best(run, best)}"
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
    why = "may not fit" if is_sure_fit(best) and not is_sure_fit(fastest) else "changes learning more"
    return f"{method_name(fastest.candidate.method)} would be {gain:.0%} faster, but {why}."


def _confirming_search(run: Run, best: Trial) -> Section:
    command = next((card.command for card in run.cards if card.name == card_of(best)), None)
    if not command:
        return []
    count = run.workload.processes
    machine = f"a machine with {count} such cards" if count > 1 else "that card"
    return [Command(title=f"To confirm it, run this on {machine}", line=command)]


def _margins_of_error(run: Run) -> Section:
    prediction = next((trial.prediction for trial in run.trials if trial.prediction), None)
    if prediction is None:
        return []
    margins = f"Allow {prediction.memory_band:.0%} either way on memory, and {prediction.speed_band:.0%} on speed."
    if prediction.generation:
        margins += " That is for training. Generation's error is not known."
    return [Paragraph(f"Nothing was measured: the figures come from a simulated training step. {margins}")]
