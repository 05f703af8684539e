"""A plan, from its settings to its saved result, and the prediction that a search starts from."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple, Unpack

from autofit.api.keywords import SEARCH_KEYS, takes
from autofit.api.requests import asks_for_flash, keys_beside_config, on_this_machine, request_from
from autofit.api.scanning import with_data
from autofit.devices.gpus import Gpu, gpu_catalogue, read_gpus
from autofit.devices.types import DeviceFacts
from autofit.errors import AutofitError, BadInput, NothingFits, explaining_a_full_disk
from autofit.knobs import Candidate
from autofit.knobs.request import Request
from autofit.predict import Predictor
from autofit.predict.group import doubting_what_was_not_traced, limits_of_the_trace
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
from autofit.searching.rules import rules_for
from autofit.searching.space import Space
from autofit.values import format_bytes, format_setting
from autofit.workload.facts import ModelFacts, SearchContext
from autofit.workload.settings import Settings, resolve_workload
from autofit.workload.workload import Workload

if TYPE_CHECKING:
    from autofit.api.keyword_types import SearchKeywords
    from autofit.runner.pool import Runner

SMALLEST_WORTH_A_PRIOR = 50_000_000
"""Parameters. A smaller model's trials take less time than tracing it does."""
FRONTIER_POINTS = 3
"""For each method, below its best fit, in a plan for one card."""
_UNTRACED = {"kernels": "stock", "compile": False}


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
    run = _predict_run(request)
    result = Result(run, save_plan(run, request.settings.out))
    if run.best is None:
        raise NothingFits(str(result), result)
    return result


def plan_in_place_of_search(request: Request, why: str) -> Result:
    """For a search that has no GPU to measure on. `why` says so."""
    Progress().console.print(f"{why}\n\nWhat follows is a prediction for common cards.\n", soft_wrap=True)
    run = _predict_run(request)
    return Result(run, save_plan(run, request.settings.out))


def predict_trial(
    workload: Workload,
    candidate: Candidate,
    card: str | Gpu | DeviceFacts,
    budget_bytes: int | None = None,
    allow_spill: bool = False,
) -> Trial:
    """What a screen of this candidate would report. The workload is a probed one, such as a Result's."""
    from autofit.predict.cards import gpu_like
    from autofit.predict.predictor import predict
    from autofit.predict.tracer import Tracer

    if isinstance(card, DeviceFacts):
        gpu, memory = gpu_like(card), card.available_bytes
    else:
        gpu = read_gpus("gpu", card)[0]
        memory = gpu.memory_bytes
    return predict(Tracer(workload), candidate, gpu, budget_bytes or memory, allow_spill)


@quiet_libraries()
def predictor_for(runner: Runner, request: Request, space: Space) -> Predictor:
    """The formula, where a trace cannot be taken or would not pay for itself."""
    context = space.context
    is_small = context.model.parameters < SMALLEST_WORTH_A_PRIOR
    if request.settings.sampler != "guided" or is_small or not _is_traceable(context.workload):
        return space.formula
    if sum(len(space.sizes(recipe)) for recipe in space.recipes[:3]) < 3:
        return space.formula
    from autofit.predict.cards import family_of, gpu_like
    from autofit.predict.prior import SurveyPrior
    from autofit.predict.shortlist import shortlist

    graphs, rows = shortlist(space, space.recipes), tuple(map(int, space.choices["micro_batch"]))
    arguments = (
        context.workload.of_one_process(),
        context.model,
        graphs,
        rows,
        family_of(gpu_like(context.device)),
    )
    try:
        survey = runner.call("autofit.predict.surveyor:survey_in_worker", *arguments)
    except AutofitError:
        return space.formula
    is_whole = {graph.method for graph in survey.traces} == {graph.method for graph in graphs}
    return SurveyPrior(survey, space) if is_whole else space.formula


def _is_traceable(workload: Workload) -> bool:
    return not workload.is_sft and workload.script is None


@quiet_libraries()
def _predict_run(request: Request) -> Run:
    settings, progress = request.settings, Progress()
    check_plan_folder(settings.out)
    if request.origin is None:  # A file's knobs are settled for each card.
        _without_untraced_knobs(request)
    gpus = sorted(settings.gpu or gpu_catalogue().values(), key=lambda gpu: gpu.memory_bytes)
    cards = {gpu: _planned_card(gpu, settings) for gpu in gpus}
    workload = resolve_workload(settings)
    with progress.working("tracing the model"):
        from autofit.predict.trace import Untraceable
        from autofit.predict.tracer import undisturbing
        from autofit.training.probe import probe_model

        with undisturbing():
            workload, model, notes = probe_model(workload)
    with undisturbing():
        workload, _ = with_data(workload, settings)
    with progress.working("tracing the model"):
        try:
            predictions = _predict_cards(request, workload, model, cards)
        except Untraceable as error:
            advice = "`autofit search` measures it on a GPU all the same."
            raise BadInput(f"model={settings.model} cannot be predicted: {error}. {advice}") from None
    notes += [*predictions.notes, *limits_of_the_trace(workload)]
    if "effective_batch" not in settings.model_fields_set:
        notes.append(f"The effective batch is assumed to be {workload.effective_batch}. Set it with batch=.")
    return _as_run(request, workload, list(cards.values()), predictions._replace(notes=notes))


def _without_untraced_knobs(request: Request) -> Request:
    for knob, plain in _UNTRACED.items():
        if plain not in request.choices[knob]:
            raise BadInput(
                f"{knob} replaces the kernels that plan traces. "
                f"Use {format_setting(knob, plain)}, or measure it with `search`."
            )
    choices = request.choices | {knob: (plain,) for knob, plain in _UNTRACED.items()}
    return dataclasses.replace(request, choices=choices)  # type: ignore[arg-type]


def _planned_card(gpu: Gpu, settings: Settings) -> PlannedCard:
    memory = min(gpu.memory_bytes, settings.memory or gpu.memory_bytes)
    return PlannedCard(
        name=gpu.name, memory_bytes=memory, budget_bytes=settings.budget_within(memory), source=gpu.source
    )


def _predict_cards(
    request: Request, workload: Workload, model: ModelFacts, cards: dict[Gpu, PlannedCard]
) -> _Predictions:
    from autofit.predict.cards import family_of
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
            if own is not None and own == own.with_knobs(**_UNTRACED):
                own_trials[gpu] = planner.predict(own, gpu, cards[gpu].budget_bytes)
            for note in settled.origin.notes if settled.origin else ():
                notes.setdefault(note, []).append(gpu.name)
    if space is None:
        assert refusal is not None
        raise refusal
    remarks = [note if len(names) == len(trials) else f"{', '.join(names)}: {note}" for note, names in notes.items()]
    remarks += _on_own_settings(
        [doubting_what_was_not_traced(own_trials[gpu], workload) for gpu in cards if gpu in own_trials]
    )
    in_order = [doubting_what_was_not_traced(trial, workload) for gpu in cards for trial in trials.get(gpu, ())]
    return _Predictions(in_order, space, list(dict.fromkeys(left_out)), remarks)


def _space_on(gpu: Gpu, request: Request, workload: Workload, model: ModelFacts) -> tuple[Request, Space]:
    from autofit.predict.cards import device_like

    # The flash-attn package may not be on the machine that trains, so it counts only when it is asked for.
    device = device_like(gpu, has_flash_attention=asks_for_flash(request))
    settled = _without_untraced_knobs(on_this_machine(request, model, device))
    context = SearchContext(
        workload=workload, model=model, device=device, budget_bytes=2**62, allow_spill=request.settings.allow_spill
    )
    return settled, Space(settled, context)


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
