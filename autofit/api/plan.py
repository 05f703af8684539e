"""A plan, from its settings to its saved result."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Unpack

from autofit.api.keywords import SEARCH_KEYS, takes
from autofit.api.plan_cache import cached_plan
from autofit.api.plan_cards import ON_SEVERAL_CARDS, with_cards
from autofit.api.requests import check_run_size, keys_beside_config, request_from, without_untraced_knobs
from autofit.devices.types import expected_type
from autofit.errors import BadInput, NothingFits, explaining_a_full_disk
from autofit.predict.trace import Untraceable
from autofit.quiet import quiet_libraries
from autofit.records.card_counts import card_counts_of, count_to_report
from autofit.records.cost import with_time_and_cost
from autofit.records.file import check_plan_folder, save_plan
from autofit.records.prediction import PlannedCard
from autofit.records.queries import best_by_card, best_of_plan, cheapest_of_plan
from autofit.records.ranking import card_of
from autofit.records.run import Run
from autofit.report.accounts.plan_command import search_command
from autofit.report.terminal.plan_answer import plan_answer_text
from autofit.report.terminal.progress import Progress
from autofit.result import Result
from autofit.spec.knobs.request import Request
from autofit.spec.settings import Settings, resolve_workload
from autofit.values import format_setting

if TYPE_CHECKING:
    from autofit.api.keyword_types import SearchKeywords
    from autofit.api.predicting import Predictor


@explaining_a_full_disk()
@takes(SEARCH_KEYS)
def plan(model: str | os.PathLike[str] | None = None, **settings: Unpack[SearchKeywords]) -> Result:
    """Predict what fits on a card, and how fast. It needs no GPU and no weights, and measures nothing.

    The keywords are those of `search`, and `gpu`: a card, a list of cards, or none for the whole catalogue.
    A list of `processes` compares those numbers of cards, in the result's `card_counts`.
    The result hands out no arguments. Raises `NothingFits`, which carries the result, or another `AutofitError`.
    """
    return run_plan(request_from({"model": model, **settings}))


def run_plan(request: Request) -> Result:
    if expected_type(request.settings.device).is_fallback:
        if request.origin and "device" not in (keys_beside_config(request) or ()):
            raise BadInput("plan predicts for GPUs, and the file has use_cpu on. Add device=cuda, or use `search`.")
        raise BadInput("plan predicts for GPUs. Leave device out and name a card, as in gpu=rtx-4090, or use `search`.")
    if request.settings.workers > 1 or request.settings.cluster:
        raise BadInput("workers and cluster are for trials, and plan runs none. Leave them out.")
    if request.finds_longest and (request.settings.images or request.settings.image_size):
        raise BadInput("seq=max is for rows of text. With images, list lengths to compare, as in seq=4k,8k.")
    check_run_size(request.settings, keys_beside_config(request))
    result = _saved_plan(request)
    if result.best is None:
        raise NothingFits(plan_answer_text(result._run, result.folder), result)
    return result


def plan_in_place_of_search(request: Request, why: str) -> Result:
    """Predict for a search that has no GPU to measure on, after printing `why`."""
    Progress().console.print(f"{why}\n\nWhat follows is a prediction for common cards.\n", soft_wrap=True)
    settings = request.settings.changed(price=())  # That was the price of a card that is not here.
    return _saved_plan(dataclasses.replace(request, settings=settings))


@quiet_libraries()
def _saved_plan(request: Request) -> Result:
    check_plan_folder(request.settings.out)
    if request.origin is None:  # A file's knobs are settled for each card.
        without_untraced_knobs(request)  # Only for its refusal, which should come before the slow imports.
    requests = [
        dataclasses.replace(each, settings=with_cards(each.settings), on_more_cards=())
        for each in (request, *request.on_more_cards)
    ]
    predictor = functools.cache(lambda: _predictor(requests[0].settings))
    runs: list[Run] = []
    for each in requests:
        try:
            # What would help a misfit is told only of the most cards, and takes long to find.
            runs.append(_answered(each, predictor, diagnoses=each is requests[-1]))
        except BadInput as error:
            if not runs:
                raise
            planned = format_setting("processes", [run.workload.processes for run in runs])
            raise BadInput(
                f"With processes={each.settings.processes}: {error} Change that, or use {planned}."
            ) from None
    run = _compared(runs) if request.on_more_cards else runs[0]
    return Result(run, save_plan(run, request.settings.out))


def _predictor(settings: Settings) -> Predictor:
    from autofit.api.scanning import check_data

    check_data(resolve_workload(settings), settings)  # Before torch is imported.
    from autofit.api.predicting import Predictor

    return Predictor(settings)


def _answered(request: Request, predictor: Callable[[], Predictor], *, diagnoses: bool) -> Run:
    """Return the plan for one number of cards. The predictor is asked for only if that plan is not cached."""

    def predict() -> Run:
        try:
            return predictor().run(request, diagnoses=diagnoses)
        except Untraceable as error:
            advice = "`autofit search` measures it on a GPU all the same."
            raise BadInput(f"model={request.settings.model} cannot be predicted: {error}. {advice}") from None

    predicted = cached_plan(request, resolve_workload(request.settings), predict, diagnoses=diagnoses)
    return _with_answer(request, predicted)


def _compared(runs: Sequence[Run]) -> Run:
    """Return the plan for the number of cards to choose, with each card's best at every number."""
    rows = card_counts_of(runs)
    processes = count_to_report(rows)
    chosen = next(run for run in runs if run.workload.processes == processes)
    notes = dict.fromkeys([*chosen.notes, ON_SEVERAL_CARDS])
    left_out = dict.fromkeys(reason for run in runs for reason in run.left_out)
    fitting = {trial.candidate.method for run in runs for trial in run.trials if trial.fits}
    elsewhere = tuple(row for row in runs[-1].elsewhere or () if row.best and row.best.candidate.method not in fitting)
    return chosen.model_copy(
        update={"card_counts": rows, "elsewhere": elsewhere, "notes": tuple(notes), "left_out": tuple(left_out)}
    )


def _with_answer(request: Request, run: Run) -> Run:
    """Add what needs no trace: time, cost, the card to choose, and the searches that would confirm them."""
    run = run.model_copy(update={"cards": _cards_with_prices_and_commands(request, run)})
    run = with_time_and_cost(run)
    best = cheapest_of_plan(run.trials, run.prefer) or best_of_plan(run.trials, run.prefer)
    largest_card = run.cards[-1]
    card = next((each for each in run.cards if best and each.name == card_of(best)), largest_card)
    notes = list(run.notes)
    if "effective_batch" not in request.settings.model_fields_set:
        notes.append(f"The effective batch is assumed to be {run.workload.effective_batch}. Set it with batch=.")
    return run.model_copy(
        update={
            "best": best,
            "budget_bytes": card.budget_bytes,
            "memory_bytes": card.memory_bytes,
            "environment": run.environment.model_copy(update={"device_name": card.name}),
            "notes": tuple(notes),
        }
    )


def _cards_with_prices_and_commands(request: Request, run: Run) -> tuple[PlannedCard, ...]:
    prices = dict(request.settings.price)
    best_on = best_by_card(run.trials, run.prefer)
    typed = keys_beside_config(request)
    cards = []
    for card in run.cards:
        price = prices.get(card.name)
        command = None
        if best := best_on.get(card.name):
            settings = request.settings.changed(seq=run.workload.seq, price=price)
            command = search_command(dataclasses.replace(request, settings=settings), best.candidate, typed)
        cards.append(card.model_copy(update={"price": price, "command": command}))
    return tuple(cards)
