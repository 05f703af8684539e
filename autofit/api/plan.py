"""A plan, from its settings to its saved result, and the prediction that a search starts from."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple, Unpack

from autofit.api.keywords import SEARCH_KEYS, takes
from autofit.api.requests import asks_for_flash, keys_beside_config, on_this_machine, request_from
from autofit.api.scanning import check_data, with_data
from autofit.data.sample import Sample
from autofit.devices.gpus import Gpu, gpu_catalogue
from autofit.errors import AutofitError, BadInput, NothingFits, explaining_a_full_disk
from autofit.knobs import KNOBS, Candidate
from autofit.knobs.request import Request
from autofit.predict import Predictor
from autofit.predict.cards import device_like, family_of, gpu_like
from autofit.predict.cost_table import shortlist
from autofit.predict.trace import Untraceable
from autofit.predict.traced import TracedPredictor
from autofit.quiet import quiet_libraries
from autofit.records.file import check_plan_folder, save_plan
from autofit.records.prediction import PlannedCard
from autofit.records.queries import best_of_plan
from autofit.records.ranking import card_of, is_sure_fit
from autofit.records.run import Environment, Run
from autofit.records.trial import Trial
from autofit.report.commands import search_command
from autofit.report.plan_text import need_of
from autofit.report.progress import Progress
from autofit.result import Result
from autofit.searching.budgets import Budgets
from autofit.searching.planning import wanted_batchings
from autofit.searching.rules import rules_for
from autofit.searching.space import Space
from autofit.values import format_bytes, format_setting
from autofit.workload.facts import ModelFacts, SearchContext
from autofit.workload.settings import Settings, resolve_workload
from autofit.workload.workload import Workload

if TYPE_CHECKING:
    from autofit.api.keyword_types import SearchKeywords
    from autofit.runner.pool import Runner

SMALLEST_WORTH_A_TRACE = 50_000_000
"""Parameters. A smaller model's trials take less time than tracing it does."""
FRONTIER_POINTS = 3
"""For each method, below its best fit, in a plan for one card."""


class _Predictions(NamedTuple):
    trials: list[Trial]
    space: Space
    left_out: list[str]
    notes: list[str]


@explaining_a_full_disk()
@takes(SEARCH_KEYS)
def plan(model: str | os.PathLike[str] | None = None, **settings: Unpack[SearchKeywords]) -> Result:
    """Predict what fits on a card, and how fast. It needs no GPU and no weights, and measures nothing.

    The keywords are those of `search`, and `gpu`: a card, a list of cards, or none for the whole catalogue.
    The result hands out no arguments. Raises `NothingFits`, which carries the result, or another `AutofitError`.
    """
    return run_plan(request_from({"model": model, **settings}))


def run_plan(request: Request) -> Result:
    if request.settings.device == "cpu":
        if request.origin and "device" not in (keys_beside_config(request) or ()):
            raise BadInput("plan predicts for GPUs, and the file has use_cpu on. Add device=cuda, or use `search`.")
        raise BadInput("plan predicts for GPUs. Leave device out and name a card, as in gpu=rtx-4090, or use `search`.")
    if request.settings.workers > 1 or request.settings.cluster:
        raise BadInput("workers and cluster are for trials, and plan runs none. Leave them out.")
    result = _saved_plan(request)
    if result.best is None:
        raise NothingFits(str(result), result)
    return result


def plan_in_place_of_search(request: Request, why: str) -> Result:
    """For a search that has no GPU to measure on. `why` says so."""
    Progress().console.print(f"{why}\n\nWhat follows is a prediction for common cards.\n", soft_wrap=True)
    return _saved_plan(request)


@quiet_libraries()
def predictor_for(runner: Runner, request: Request, space: Space) -> Predictor:
    """The formula, where a trace cannot be taken or would not pay for itself."""
    model, workload = space.context.model, space.context.workload
    is_small = model.parameters < SMALLEST_WORTH_A_TRACE or sum(len(space.sizes(r)) for r in space.recipes[:3]) < 3
    if request.settings.sampler != "guided" or is_small or workload.in_trl or workload.script is not None:
        return space.formula
    graphs, rows = shortlist(space, space.recipes), tuple(map(int, space.choices["micro_batch"]))
    arguments = workload.of_one_process(), model, graphs, family_of(gpu_like(space.context.device)), rows
    try:
        table = runner.call("autofit.predict.tracer:cost_table_in_worker", *arguments)
    except AutofitError:
        return space.formula
    is_whole = {graph.method for graph in table.traces} == {graph.method for graph in graphs}
    return TracedPredictor(table, space) if is_whole else space.formula


@quiet_libraries()
def _saved_plan(request: Request) -> Result:
    settings, progress = request.settings, Progress()
    check_plan_folder(settings.out)
    if request.origin is None:  # A file's knobs are settled for each card.
        _without_untraced_knobs(request)
    gpus = sorted(settings.gpu or gpu_catalogue().values(), key=lambda gpu: gpu.memory_bytes)
    cards = {gpu: _planned_card(gpu, settings) for gpu in gpus}
    workload = resolve_workload(settings)
    check_data(workload, settings)
    with progress.working("tracing the model"):
        from autofit.predict.tracer import isolated
        from autofit.training.probe import probe_model

        with isolated():
            workload, model, notes = probe_model(workload)
    with isolated():
        workload, inputs = with_data(workload, settings)
    with progress.working("tracing the model"):
        try:
            predictions = _predict_cards(request, workload, model, cards)
        except Untraceable as error:
            advice = "`autofit search` measures it on a GPU all the same."
            raise BadInput(f"model={settings.model} cannot be predicted: {error}. {advice}") from None
    notes += [*predictions.notes, *_limits_of_the_trace(workload)]
    notes += _on_planned_steps(request, workload, inputs.sample, predictions) if inputs.sample else []
    if "effective_batch" not in settings.model_fields_set:
        notes.append(f"The effective batch is assumed to be {workload.effective_batch}. Set it with batch=.")
    run = _as_run(request, workload, list(cards.values()), predictions._replace(notes=notes))
    return Result(run, save_plan(run, settings.out))


def _without_untraced_knobs(request: Request) -> Request:
    choices = dict(request.choices)
    for name, given in request.choices.items():
        untraced = [option.value for option in KNOBS[name].options if not option.is_traced]
        choices[name] = tuple(value for value in given if value not in untraced)
        if untraced and not choices[name]:
            advice = f"Use {format_setting(name, KNOBS[name].stock)}, or measure it with `search`."
            raise BadInput(f"{name} replaces the kernels that plan traces. {advice}")
    return dataclasses.replace(request, choices=choices)


def _planned_card(gpu: Gpu, settings: Settings) -> PlannedCard:
    memory = min(gpu.memory_bytes, settings.memory or gpu.memory_bytes)
    return PlannedCard(
        name=gpu.name, memory_bytes=memory, budget_bytes=settings.budget_within(memory), source=gpu.source
    )


def _predict_cards(
    request: Request, workload: Workload, model: ModelFacts, cards: dict[Gpu, PlannedCard]
) -> _Predictions:
    from autofit.predict.planner import Planner
    from autofit.predict.tracer import Tracer

    full_rows = workload.at_its_longest().model_copy(update={"data": None})
    tracer, points = Tracer(full_rows.of_one_process()), FRONTIER_POINTS if len(cards) == 1 else 0
    trials: dict[Gpu, list[Trial]] = {}
    own_trials: dict[Gpu, Trial] = {}
    notes: dict[str, list[str]] = {}
    space, refusal, left_out = None, None, []
    for family in dict.fromkeys(map(family_of, cards)):
        alike = [gpu for gpu in cards if family_of(gpu) == family]
        try:
            settled, its_space = _space_on(alike[-1], request, full_rows, model)
        except BadInput as error:
            refusal = error
            left_out.append(f"{', '.join(gpu.name for gpu in alike)}: {error}")
            continue
        space, own = its_space, settled.own
        planner = Planner(tracer, space, alike[-1], request.settings.prefer)
        left_out += [*planner.left_out, *_methods_ruled_out(space)]
        for gpu in alike:
            trials[gpu] = list(planner.trials(gpu, cards[gpu].budget_bytes, points))
            if own is not None and all(option.is_traced for option in own.options()):
                own_trials[gpu] = _with_uncertainty(planner.predict(own, gpu, cards[gpu].budget_bytes), workload)
            for note in settled.origin.notes if settled.origin else ():
                notes.setdefault(note, []).append(gpu.name)
    if space is None:
        assert refusal is not None
        raise refusal
    remarks = [note if len(names) == len(trials) else f"{', '.join(names)}: {note}" for note, names in notes.items()]
    remarks += _on_own_settings([own_trials[gpu] for gpu in cards if gpu in own_trials])
    in_order = [_with_uncertainty(trial, workload) for gpu in cards for trial in trials.get(gpu, ())]
    return _Predictions(in_order, space, list(dict.fromkeys(left_out)), remarks)


def _space_on(gpu: Gpu, request: Request, workload: Workload, model: ModelFacts) -> tuple[Request, Space]:
    # The flash-attn package may not be on the machine that trains, so it counts only when it is asked for.
    device = device_like(gpu, frozenset({"flash-attn"} if asks_for_flash(request) else ()))
    settled = _without_untraced_knobs(on_this_machine(request, model, device))
    context = SearchContext(
        workload=workload, model=model, device=device, budget_bytes=2**62, allow_spill=request.settings.allow_spill
    )
    return settled, Space(settled, context)


def _with_uncertainty(trial: Trial, workload: Workload) -> Trial:
    """A trace is of one plain Trainer on one card. A verdict that rests on more than that is not sure."""
    may_need_more = trial.candidate.parallel == "fsdp" or workload.load_in_8bit or _evaluates_longer_rows(workload)
    may_need_more = may_need_more or bool(workload.images or workload.image_size)
    if trial.prediction is None or not (workload.in_trl or (may_need_more and trial.fits)):
        return trial
    return trial.model_copy(update={"prediction": trial.prediction.model_copy(update={"is_uncertain": True})})


def _evaluates_longer_rows(workload: Workload) -> bool:
    if workload.eval_data is None:
        return False
    trained, evaluated = workload.at_its_longest(), workload.model_copy(update={"data": workload.eval_data})
    evaluated = evaluated.at_its_longest()
    return evaluated.seq > trained.seq or (evaluated.target_seq or 0) > (trained.target_seq or 0)


def _limits_of_the_trace(workload: Workload) -> list[str]:
    notes = []
    if workload.processes > 1:
        notes.append(
            f"Memory is for each of {workload.processes} cards, and speed for all of them. Communication and "
            "sharding are a rough estimate, outside the error bands, so no fit with FSDP is called sure."
        )
    if workload.data:
        longest = workload.at_its_longest().seq
        notes.append(f"Memory and speed are for rows as long as the data's longest, {longest:,} tokens.")
    if _evaluates_longer_rows(workload):
        notes.append("eval_data has longer rows than data, and evaluation is not traced, so no fit is sure.")
    if workload.load_in_8bit:
        notes.append("8-bit products were traced as 4-bit ones, which are faster and hold less, so no fit is sure.")
    if workload.in_trl:
        own = f"{workload.objective_type.trl_name}Trainer's"
        notes.append(f"The plain Trainer was traced. {own} loss and batches differ, so no verdict is sure.")
    if workload.objective_type.has_reference:
        notes.append(
            "The reference's memory and time are estimated. It is the model with its adapters off, or else a second "
            f"model. Precomputing it is spread over {workload.passes_over_data:.2g} epochs."
        )
    return notes


def _on_planned_steps(request: Request, workload: Workload, sample: Sample, predictions: _Predictions) -> list[str]:
    best = best_of_plan(predictions.trials, request.settings.prefer)
    if not (best and best.prediction):
        return []
    gpu = next(gpu for gpu in request.settings.gpu or gpu_catalogue().values() if gpu.name == best.prediction.card)
    settled, space = _space_on(gpu, request, workload.at_its_longest(), predictions.space.context.model)
    budgets = Budgets(space, best, sample, best.prediction.budget_bytes)
    plan = budgets.ladder(budgets.first_guess())
    gains = {each: budgets.predicted_gain(plan, each) for each in wanted_batchings(settled, space, sample)}
    each = " and ".join(f"{gain:.1f} times as fast with batching={batching}" for batching, gain in gains.items())
    note = f"On this data, planned steps are predicted to be {each} as the best's fixed split. A search measures them."
    return [note] * bool(gains)


def _methods_ruled_out(space: Space) -> list[str]:
    """Why a method that was asked for has no column."""
    missing = set(space.choices["method"]) - {recipe.method for recipe in space.workable}
    plain = [Candidate(method=str(method)) for method in missing]
    return [rule.reason for rule in rules_for(space.context, space.named) if any(map(rule.breaks, plain))]


def _on_own_settings(trials: list[Trial]) -> list[str]:
    """The smallest card for a config as it stands. There is a trial for each card, the smallest first."""
    if not trials:
        return []
    trial = best_of_plan(trials, "speed") or trials[-1]
    verdict = "are predicted to fit" if is_sure_fit(trial) else "may fit" if trial.fits else "are predicted not to fit"
    need = format_bytes(need_of(trial))
    return [f"The file's own settings need ~{need} before any evaluation, and {verdict} on {card_of(trial)}."]


def _as_run(request: Request, workload: Workload, cards: Sequence[PlannedCard], predictions: _Predictions) -> Run:
    settings, typed = request.settings, keys_beside_config(request)
    trials, space, left_out, notes = predictions

    def with_command(card: PlannedCard) -> PlannedCard:
        best = best_of_plan([trial for trial in trials if card_of(trial) == card.name], settings.prefer)
        return card.model_copy(update={"command": best and search_command(request, best.candidate, typed)})

    best = best_of_plan(trials, settings.prefer)
    home = next((card for card in cards if best and card.name == card_of(best)), cards[-1])
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "peft", "bitsandbytes")}
    return Run(
        evidence="predicted",
        complete=True,
        budget_bytes=home.budget_bytes,
        memory_bytes=home.memory_bytes,
        workload=workload,
        environment=Environment(device="cuda", device_name=home.name, versions=versions),
        best=best,
        trials=tuple(trials),
        allow_spill=settings.allow_spill,
        prefer=settings.prefer,
        choices=space.choices,
        cards=tuple(map(with_command, cards)),
        layers=space.layers,
        left_out=tuple(left_out),
        notes=tuple(notes),
    )
