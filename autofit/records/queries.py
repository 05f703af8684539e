"""Asking a finished run another question, with no new trial."""

from collections.abc import Mapping, Sequence
from typing import Any

from autofit.errors import BadInput
from autofit.records.ranking import (
    TIE,
    Ranking,
    best_of_each_method,
    card_of,
    choose,
    is_sure_fit,
    screens_standing,
    speed,
    standing,
)
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.spec.fallbacks import fallbacks_among, has_safer_setting
from autofit.spec.knobs import ANY, KNOBS, METHODS, Candidate, Value
from autofit.spec.knobs.request import read_keys
from autofit.spec.settings import Settings
from autofit.values import format_bytes, one_of

_QUESTIONS = ("memory", "headroom", "prefer")


def best_within(run: Run, given: Mapping[str, object]) -> Trial | None:
    """Return the best saved trial under the given memory, preference and pinned knobs."""
    if run.cards:
        return _best_in_plan(run, given)
    asked = read_keys(given)
    if unknown := [key for key in asked if key not in KNOBS and key not in _QUESTIONS]:
        raise BadInput(
            f"{unknown[0]} needs a new search. A saved run can be asked about knobs, {', '.join(_QUESTIONS)}."
        )
    budget = _budget(run, asked)
    # A confirmation is the better measure of memory, and the screens compare better with each other in speed.
    confirmed = confirmations(run)
    fitting = [
        screen
        for screen in screens_standing(run.trials)
        if confirmed.get(screen.candidate, screen).worst_peak_bytes <= budget and _matches(screen, asked, run)
    ]
    best = choose(fitting, asked.get("prefer", run.prefer))
    return confirmed.get(best.candidate, best) if best else None


def _best_in_plan(run: Run, given: Mapping[str, object]) -> Trial | None:
    names = [card.name for card in run.cards]
    card = one_of(*names)("gpu", given["gpu"]) if given.get("gpu") else None
    asked = read_keys({key: value for key, value in given.items() if key != "gpu"})
    if unknown := [key for key in asked if key not in KNOBS and key != "prefer"]:
        raise BadInput(f"{unknown[0]} needs a new plan. A saved one can be asked about gpu, knobs and prefer.")
    matching = [trial for trial in run.trials if card in (None, card_of(trial)) and _matches(trial, asked, run)]
    prefer = asked.get("prefer", run.prefer)
    return cheapest_of_plan(matching, prefer) or best_of_plan(matching, prefer)


def has_room(trial: Trial) -> bool:
    """Return whether a trial fits with the margin for error to spare, even if part of its memory is an estimate."""
    if trial.prediction and trial.prediction.is_near_budget is not None:
        return trial.fits and not trial.prediction.is_near_budget
    return is_sure_fit(trial)


def best_of_plan(trials: Sequence[Trial], prefer: str) -> Trial | None:
    """Return the best on the smallest card that fits, which is listed first."""
    return ranking_of_plan(trials, prefer).winner


def ranking_of_plan(trials: Sequence[Trial], prefer: str) -> Ranking:
    """Return the ranking that `best_of_plan` takes its answer from.

    A fit with room beats one near its budget. One that is partly estimated competes as any other, and loses a tie.
    """
    fitting = list(filter(has_room, trials)) or [trial for trial in trials if trial.fits]
    on_card = [trial for trial in fitting if card_of(trial) == card_of(fitting[0])]
    of_all = Ranking(on_card, prefer)
    of_sure = Ranking(list(filter(is_sure_fit, on_card)), prefer)
    best, sure = of_all.winner, of_sure.winner
    if best and sure and best is not sure:
        changes_no_more = sure.candidate.change_rank() <= best.candidate.change_rank()
        if changes_no_more and speed(sure) >= (1 - TIE) * speed(best):
            return of_sure
    return of_all


def need_of(trial: Trial) -> int:
    """Return the bytes that a prediction needs.

    Where a mask or the allocator's gaps are what does not fit, its tensors would not show why, so the peak is given.
    """
    needed = trial.needed_bytes or 0
    if not trial.fits and trial.prediction and needed <= trial.prediction.budget_bytes:
        return max(trial.peak_bytes or 0, trial.padded_peak_bytes or 0)
    return needed


def each_method_on(card: str, run: Run) -> tuple[Trial, ...]:
    """Return each method's best fit on one of a plan's cards, or else its smallest candidate."""
    found = []
    for method in METHODS:
        trials = [trial for trial in run.trials if card_of(trial) == card and trial.candidate.method == method]
        if trials:
            found.append(best_of_plan(trials, run.prefer) or min(trials, key=need_of))
    return tuple(found)


def best_by_card(trials: Sequence[Trial], prefer: str) -> dict[str, Trial]:
    """Return each card's best prediction, from the smallest card. A card on which nothing fits is left out."""
    best_on = {}
    for card in dict.fromkeys(card_of(trial) for trial in trials if trial.fits):
        on_card = [trial for trial in trials if card_of(trial) == card]
        if card and (best := best_of_plan(on_card, prefer)):
            best_on[card] = best
    return best_on


def cheapest_of_plan(trials: Sequence[Trial], prefer: str) -> Trial | None:
    priced = [trial for trial in best_by_card(trials, prefer).values() if trial.run_cost]
    return min(priced, key=lambda trial: (not has_room(trial), trial.run_cost), default=None)


def best_by_method(run: Run) -> dict[str, Trial]:
    if run.cards:
        predicted = {}
        for method in METHODS:
            of_method = [trial for trial in run.trials if trial.candidate.method == method]
            if best := best_of_plan(of_method, run.prefer):
                predicted[method] = best
        return predicted
    confirmed = confirmations(run)
    screens = best_of_each_method(run.trials, run.prefer)
    return {method: confirmed.get(screen.candidate, screen) for method, screen in screens.items()}


def confirmations(run: Run) -> dict[Candidate, Trial]:
    return {trial.candidate: trial for trial in standing(run.trials) if trial.confirmed}


def _budget(run: Run, asked: dict[str, object]) -> int:
    """Return the budget within the memory asked for. The run's share of headroom applies, unless one is given."""
    if "memory" not in asked and "headroom" not in asked:
        return run.budget_bytes
    then = run.memory_bytes or int(run.budget_bytes / 0.95)
    memory = int(str(asked.get("memory", then)))
    if memory > then * 1.001:
        raise BadInput(f"This run was measured under {format_bytes(then)}. More memory needs a new search.")
    if "headroom" in asked:
        return Settings(headroom=asked["headroom"]).budget_within(memory)  # type: ignore[arg-type]
    return memory * run.budget_bytes // then


def _matches(trial: Trial, asked: Mapping[str, Any], run: Run) -> bool:
    """Return whether the trial has one of the values asked for, for each knob that was asked about."""
    pins = {knob: values for knob, values in asked.items() if knob in KNOBS and ANY not in values}
    return all(_spellings(trial, knob, run.layers).intersection(values) for knob, values in pins.items())


def _spellings(trial: Trial, knob: str, layers: int) -> set[Value]:
    """Return the ways to type the trial's value of a knob."""
    if knob != "checkpoint_layers":
        return {trial.knobs.get(knob, False)}
    count = trial.candidate.checkpointed(layers)
    spellings: set[Value] = {count, trial.knobs.get(knob, 0)}
    if count and count == layers:
        spellings.add("all")
    return spellings


def fallbacks_of(run: Run, trial: Trial) -> tuple[str, ...]:
    """Return the savings that a trial's run may turn to after an OOM: its own check's, or else the search's probes'."""
    if trial.fallbacks is not None:
        return trial.fallbacks
    exact = [check for check in run.gradient_checks if check.is_exact]
    cleared = {knob: value for check in exact for knob, value in check.changes.items()}
    if run.workload.owner.users_code:
        cleared.pop("micro_batch", None)
    return fallbacks_among(cleared)


def can_recover(run: Run, trial: Trial) -> bool:
    """Return whether a trainer that autofit holds could run a step of this trial again, in less memory."""
    return has_safer_setting(trial.candidate, fallbacks_of(run, trial), run.layers)
