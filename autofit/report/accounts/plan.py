"""A plan as plain text: the answer, the cards side by side, and the search that would confirm it."""

import shlex

from autofit.records.queries import best_by_card, best_of_plan
from autofit.records.ranking import card_of, is_sure_fit, speed
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.accounts import plan_tables
from autofit.report.accounts.nothing_fits import diagnosis_lines
from autofit.report.accounts.plan_tables import need_of
from autofit.report.terminal.text import WIDTH, explained_lines, note_lines, paragraph
from autofit.report.wording.settings import explained, method_name
from autofit.report.wording.time_and_cost import cost_text, limit_text, rounded, run_lines, size_text, time_text
from autofit.report.wording.trials import caveats
from autofit.values import format_bytes


def plan_text(run: Run) -> str:
    lines = _answer(run, run.best) if run.best else _nothing_fits(run)
    if tables := plan_tables.tables(run):
        lines += ["", *tables]
    lines += [*plan_tables.host_lines(run), *_surprises(run)]
    if run.best:
        lines += _best_lines(run, run.best)
    if band := next((trial.prediction for trial in run.trials if trial.prediction), None):
        errors = f"Allow {band.memory_band:.0%} either way on memory, and {band.speed_band:.0%} on speed."
        lines += ["", paragraph(f"Nothing was measured: the figures come from a simulated training step. {errors}")]
    notes = [*(caveats(run.best) if run.best else ()), *run.left_out, *run.notes]
    return "\n".join([*lines, *note_lines(notes)])


def _question(run: Run) -> str:
    workload = run.workload
    target = f" + {workload.target_seq:,} target" if workload.target_seq else ""
    group = f" over {workload.processes} cards" * (workload.processes > 1)
    return f"{workload.model}, at {workload.seq:,}{target} tokens and a batch of {workload.effective_batch}{group},"


def _answer(run: Run, best: Trial) -> list[str]:
    longest = ""
    if run.finds_longest:
        at_limit = next((each for each in run.lengths if each.seq == run.workload.seq and not each.too_long), None)
        limit = f", {limit_text(at_limit)}" if at_limit else ""
        longest = f"the longest context is {run.workload.seq:,} tokens{limit}. "
    if len(run.cards) == 1:
        verdict = f"{'fits' if is_sure_fit(best) else 'may fit'} on {card_of(best)}, with {_at_speed(best)}"
        return [paragraph(f"PREDICTED: {longest}{_question(run)} {verdict}."), *run_lines(run, best)]
    on_each = best_by_card(run.trials, run.prefer)
    sure = [trial for trial in on_each.values() if is_sure_fit(trial)]
    count, cards = len(sure or on_each), len(run.cards)
    which = f"{count} of {cards}" if count < cards else "both" if cards == 2 else f"all {cards}"
    verdict = f"{'fits' if sure else 'may fit'} on {which} cards"
    verdict += f", and may fit on {len(on_each) - len(sure)} more" * (0 < len(sure) < len(on_each))
    lines = [paragraph(f"PREDICTED: {longest}{_question(run)} {verdict}.")]
    picks = _picks(run, best) | {"fastest": max(sure or on_each.values(), key=speed)}
    for card in dict.fromkeys(map(card_of, picks.values())):
        titles = [title for title, trial in picks.items() if card_of(trial) == card]
        trial = picks[titles[0]]
        took = f": {time_text(trial.run_seconds)}" if trial.run_seconds else ""
        took += f", {cost_text(trial.run_cost)}" if trial.run_cost else ""
        lines.append(paragraph(f"The {' and '.join(titles)} is {card}, with {_at_speed(trial)}{took}.", "  ", "    "))
    lines += [paragraph(f"Times are for {size_text(run).removesuffix(',')}.")] * bool(best.run_seconds)
    unpriced = [card.name for card in run.cards if card.name in on_each and not card.price]
    return lines + [paragraph(f"No price was given for {', '.join(unpriced)}.")] * bool(best.run_cost and unpriced)


def _picks(run: Run, best: Trial) -> dict[str, Trial]:
    """The first is why the best is the best."""
    is_one_of_several = best.run_cost and sum(bool(card.price) for card in run.cards) > 1
    title = "cheapest" if is_one_of_several else "priced one" if best.run_cost else "smallest"
    return {title: best} | {"smallest": best_of_plan(run.trials, run.prefer) or best}


def _at_speed(trial: Trial) -> str:
    return f"{method_name(trial.candidate.method)} at about {rounded(trial.tokens_per_second)} tokens/s"


def _surprises(run: Run) -> list[str]:
    """A card that fails where one with less memory does not."""
    least = {}
    for trial in sorted(run.trials, key=lambda trial: (trial.fits, -need_of(trial))):
        least[card_of(trial), trial.candidate.method] = trial
    lines, budgets = [], {card.name: card for card in run.cards}
    for large in run.cards:
        failed = (trial for (card, _), trial in least.items() if card == large.name and not trial.fits)
        pairs = (
            (trial, fit)
            for trial in failed
            for small in run.cards
            if small.budget_bytes < large.budget_bytes
            if (fit := least.get((small.name, trial.candidate.method))) and fit.fits
        )
        if (pair := next(pairs, None)) and pair[0].breakdown and pair[1].breakdown:
            ours, theirs = pair[0].breakdown.parts(), pair[1].breakdown.parts()
            part, small = max(ours, key=lambda part: ours[part] - theirs[part]), budgets[card_of(pair[1]) or ""]
            why = " It has no bf16 and no flash attention." * (small.has_flash and not large.has_flash)
            lines.append(
                f"{method_name(pair[0].candidate.method)} fits on {small.name} and not on {large.name}, which "
                f"has more memory.{why} Its {part} take ~{format_bytes(ours[part])}, "
                f"against ~{format_bytes(theirs[part])}."
            )
    return [""] * bool(lines) + list(map(paragraph, lines))


def _best_lines(run: Run, best: Trial) -> list[str]:
    name, method = card_of(best) or "", method_name(best.candidate.method)
    why = f", the {next(iter(_picks(run, best)))}" * (len(run.cards) > 1)
    lines = [
        "",
        f"The settings for {method} on {name}{why}:",
        *explained_lines(explained(best.candidate, run.layers)),
    ]
    lines.append(paragraph(f"{best.candidate.describe_change()} {_over_a_faster_one(run, best)}"))
    if best.breakdown:
        parts = (f"{part} {format_bytes(size)}" for part, size in best.breakdown.parts().items() if size)
        need = f"It needs ~{format_bytes(best.needed_bytes or 0)} of the {format_bytes(run.budget_bytes)} budget"
        held = (
            f"With the blocks that torch keeps for reuse, nvidia-smi would show ~{format_bytes(best.peak_bytes or 0)}."
        )
        lines.append(paragraph(f"{need}: {', '.join(parts)}. {held}"))
    if best.speed_range:
        slow, fast = map(rounded, best.speed_range)
        lines.append(
            paragraph(
                f"The card would wait for the machine's CPU, so the speed may be from {slow} to {fast} tokens/s. "
                "After any search there, calibration=RUN narrows that."
            )
        )
    if command := next((card.command for card in run.cards if card.name == name), None):
        count = run.workload.processes
        machine = f"a machine with {count} such cards" if count > 1 else "that card"
        lines += ["", f"To confirm it, run this on {machine}:", _continued(command)]
    return lines


def _over_a_faster_one(run: Run, best: Trial) -> str:
    fastest = max((trial for trial in run.trials if trial.fits and card_of(trial) == card_of(best)), key=speed)
    if (gain := speed(fastest) / speed(best) - 1) < 0.005 or fastest.candidate.method == best.candidate.method:
        return ""
    why = "changes learning more" if is_sure_fit(fastest) or not is_sure_fit(best) else "may not fit"
    return f"{method_name(fastest.candidate.method)} would be {gain:.0%} faster, but {why}."


def _nothing_fits(run: Run) -> list[str]:
    where = f"{'any card, even ' * (len(run.cards) > 1)}{run.environment.device_name}"
    answer = f"PREDICTED: {_question(run)} does not fit on {where}, whose budget is {format_bytes(run.budget_bytes)}."
    return [paragraph(answer), *(diagnosis_lines(run, run.diagnosis) if run.diagnosis else ())]


def _continued(command: str) -> str:
    """Broken between its words, never inside one, so that it still runs when pasted."""
    try:
        parts = list(map(shlex.quote, shlex.split(command)))
    except ValueError:
        parts = [shlex.quote(command)]
    lines = [" "]
    for part in parts:
        if len(lines[-1]) + len(part) + 3 > WIDTH and lines[-1].strip():
            lines.append("   ")
        lines[-1] += f" {part}"
    return " \\\n".join(lines)
