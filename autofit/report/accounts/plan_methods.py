"""A plan's answer: each method with its cards, its time and its cost, and what those figures hold for."""

from collections.abc import Iterable, Sequence

from autofit.predict.formula.pinned import ALL_LENGTHS_FACTOR
from autofit.records.options import Option, cheapest, main_methods, offers_of, options_of, picks
from autofit.records.prediction import SPEED_BAND
from autofit.records.queries import has_room, need_of
from autofit.records.ranking import card_of, is_sure_fit
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.document import Paragraph, Section, Table
from autofit.report.wording.quantities import SPEED
from autofit.report.wording.settings import method_name
from autofit.report.wording.time_and_cost import cost_range_text, run_size_text, time_range_text
from autofit.report.wording.workload import cards_text
from autofit.spec.knobs import KNOBS, METHODS
from autofit.values import format_bytes

MOST_ROWS = 13
"""A longer table would leave a screen no room for what it holds for, so each method then shows its picks alone."""
_HEADING = ("method", "tokens", "card", "", "fits", "host RAM", "tokens/s", "an hour", "time", "cost")
_USUAL_ORDER = ("lora", "qlora", "full", "lisa")


def in_usual_order(methods: Iterable[str]) -> list[str]:
    present = list(methods)
    return [method for method in dict.fromkeys([*_USUAL_ORDER, *METHODS, *present]) if method in present]


def short_name(method: str) -> str:
    return method_name(method).removesuffix(" training")


def where(option: Option, run: Run) -> str:
    """Return the option's card, with their number unless that is plainly one."""
    return cards_text(option.processes, option.card) if option.processes > 1 or run.card_counts else option.card


def grouped_options(run: Run, *, is_brief: bool) -> list[list[Option]]:
    """Return the options that compete with each other: a list for each method, at each length."""
    options = options_of(run)
    methods = in_usual_order(option.method for option in options)
    if is_brief:
        main = main_methods(methods)
        if run.best is None or any(option.trial.fits for option in options if option.method in main):
            methods = main
    groups = []
    for method in methods:
        of_method = [option for option in options if option.method == method]
        for seq in sorted({option.seq for option in of_method}):
            groups.append([option for option in of_method if option.seq == seq])
    return groups


def methods_table(run: Run, *, is_brief: bool) -> Table:
    shown = _shown(run, grouped_options(run, is_brief=is_brief))
    has_lengths = len({option.seq for option in shown}) > 1
    shows_price = any(option.processes > 1 for option in shown)  # That of one card is as the user typed it.
    rows = []
    for index, option in enumerate(shown):
        is_first = index == 0 or shown[index - 1].method != option.method
        method = short_name(option.method) if is_first else ""
        rows.append([method, f"{option.seq:,}" if has_lengths else "", *_cells(option, run, shows_price)])
    return Table(heading=_HEADING, rows=rows, text_columns=5, legend=_doubts([option.trial for option in shown]))


def remarks_on_methods(run: Run, *, is_brief: bool) -> Section:
    """Say what the table's figures mean, what they leave out, and what they cannot decide."""
    groups = grouped_options(run, is_brief=is_brief)
    shown = _shown(run, groups)
    fits = [option.trial for option in shown if option.trial.fits]
    sentences = [
        " ".join(filter(None, [_which_are_shown(groups, shown), _cheapest_text(run, groups), _unpriced_text(groups)])),
        _misfits_text(run, groups),
        _times_text(run, fits),
        _learning_text(run, fits),
        _batches_text(run),
    ]
    return [Paragraph(sentence) for sentence in sentences if sentence]


def host_memory_text(trial: Trial) -> str:
    """Return the most host memory that each card's offloaded checkpoints take. Empty if it offloads none."""
    if trial.fits and trial.prediction and trial.prediction.pinned_bytes:
        return f"~{format_bytes(ALL_LENGTHS_FACTOR * trial.prediction.pinned_bytes)}"
    return ""


def _shown(run: Run, groups: Sequence[Sequence[Option]]) -> list[Option]:
    """Return every option if they are few. Otherwise return each group's picks, or the largest card that fails."""
    offers = offers_of(run)
    has_room_for_all = sum(map(len, groups)) <= MOST_ROWS
    shown = []
    for group in groups:
        chosen = picks(group)[: max(MOST_ROWS // len(groups), 1)] or group[-1:]
        shown += [option for option in group if has_room_for_all or option in chosen]
        shown += [offer for offer in offers if (offer.method, offer.seq) == (group[0].method, group[0].seq)]
    return shown


def _cells(option: Option, run: Run, shows_price: bool) -> list[str]:
    trial = option.trial
    if not trial.fits:
        return [where(option, run), "", "no", "", "", "", "", ""]
    return [
        where(option, run),
        KNOBS["parallel"].label(trial.candidate) if trial.candidate.parallel else "",
        "yes" if is_sure_fit(trial) else "maybe",
        host_memory_text(trial),
        "" if trial.run_seconds else SPEED.text(trial),  # The time says as much.
        f"${option.price:,.2f}" if shows_price and option.price and trial.run_cost else "",
        time_range_text(trial),
        cost_range_text(trial),
    ]


def _doubts(trials: Sequence[Trial]) -> str:
    unsure = [trial for trial in trials if trial.fits and not is_sure_fit(trial)]
    reasons = []
    if not all(map(has_room, unsure)):
        reasons.append("near the card's limit")
    if any(map(has_room, unsure)):
        reasons.append("its memory is partly a rough estimate")
    return f"maybe: {', or '.join(reasons)}" if reasons else ""


def _which_are_shown(groups: Sequence[Sequence[Option]], shown: Sequence[Option]) -> str:
    if all(option in shown for group in groups for option in group):
        return ""
    if any(option.trial.run_cost for option in shown):
        return "Only the rows of lowest cost are shown."
    if MOST_ROWS // len(groups) < 2:
        return "Each row is the smallest card that fits."
    return "Each method shows the smallest card that fits, and the fastest."


def _cheapest_text(run: Run, groups: Sequence[Sequence[Option]]) -> str:
    """Name each method's cheapest card, where no other's range of cost overlaps its own."""
    if len({group[0].seq for group in groups}) > 1:
        return ""
    methods_by_card: dict[str, list[str]] = {}
    undecided = []
    for group in groups:
        priced = [option for option in group if option.trial.run_cost]
        if len(priced) < 2:
            continue
        leaders = cheapest([option.trial for option in priced])
        if len(leaders) > 1:
            undecided.append(short_name(group[0].method))
        else:
            leader = next(option for option in priced if option.trial is leaders[0])
            methods_by_card.setdefault(where(leader, run), []).append(short_name(leader.method))
    sentences = [f"For {_joined(methods)}, the cheapest is {card}." for card, methods in methods_by_card.items()]
    if undecided and sentences:
        sentences.append(f"For {_joined(undecided)}, the lowest ranges of cost overlap.")
    elif undecided:
        sentences.append("No choice of card is clearly the cheapest: the ranges of cost overlap.")
    return " ".join(sentences)


def _unpriced_text(groups: Sequence[Sequence[Option]]) -> str:
    fits = [option for group in groups for option in group if option.trial.fits]
    unpriced = dict.fromkeys(option.card for option in fits if not option.price)
    if unpriced and any(option.price for option in fits):
        return f"No price was given for {', '.join(unpriced)}."
    return ""


def _misfits_text(run: Run, groups: Sequence[Sequence[Option]]) -> str:
    """Say what each method needs that fits on none of the cards, and whether the table has others for it."""
    misfits = [group[-1] for group in groups if not any(option.trial.fits for option in group)]
    if not misfits or len({group[0].seq for group in groups}) > 1:
        return ""
    needs = [f"{short_name(each.method)} needs ~{format_bytes(need_of(each.trial))}" for each in misfits]
    text = f"At its smallest, {_joined(needs)}"
    text += " on each card." if any(each.processes > 1 for each in misfits) else "."
    offered = {offer.method for offer in offers_of(run)}
    if offered:
        text += " The table adds the cards that would do."
    nowhere = [short_name(each.method) for each in misfits if each.method not in offered]
    if nowhere and run.elsewhere is not None and not run.finds_longest:
        text += f" No other card was found for {_joined(nowhere)}."
    return text


def _times_text(run: Run, fits: Sequence[Trial]) -> str:
    prediction = next((trial.prediction for trial in fits if trial.prediction), None)
    if prediction is None:
        return ""
    error = f"{prediction.speed_band:.0%} either way"
    if prediction.speed_band == SPEED_BAND:  # An older plan has its own.
        error += ", the worst error seen on an H100"
    if any(trial.speed_range for trial in fits):
        error += ", or more where the machine's CPU sets the pace"
    elif any(card_of(trial) != "h100" for trial in fits):
        error += "; other cards may be further off"
    if run.workload.trainer_kind.generates:
        error += ". Generation is included, and its error is not known"
    elif any(trial.candidate.parallel for trial in fits):
        error += ". On several cards the error is not known"
    if not any(trial.run_seconds for trial in fits):
        return f"Nothing was measured. On speed, allow {error}. For time and cost, add rows=50k and price=CARD:2.5."
    left_out = "loading, evaluating and saving"
    if run.workload.trainer_kind.generates:
        left_out = f"reward functions, {left_out}"
    size = run_size_text(run, ends_sentence=False)
    return f"Nothing was measured. Times are for {size} and leave out {left_out}. Ranges allow {error}."


def _learning_text(run: Run, fits: Sequence[Trial]) -> str:
    sentences = []
    if len({trial.candidate.method for trial in fits}) > 1:
        sentences.append("The methods learn differently: choose one with method=lora or the like.")
    if run.prefer != "quality" and any(trial.candidate.change_rank().numerics for trial in fits):
        sentences.append("Some rows train at low precision, which prefer=quality avoids where it can.")
    return " ".join(sentences)


def _batches_text(run: Run) -> str:
    batches = {row.processes: row.effective_batch for row in run.card_counts}
    if len(set(batches.values())) < 2:
        return ""
    sizes = _joined([str(batch) for batch in batches.values()])
    growth = f"The file gives one card's batch, so these rows have batches of {sizes}, and learn differently."
    return f"{growth} To keep it the same, add batch={max(batches.values())} or the like."


def _joined(words: Sequence[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
