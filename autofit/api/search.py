"""A search, from its settings to its saved result."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from autofit.api.alternatives import Alternatives
from autofit.api.context import search_context, with_optimizers, with_the_host
from autofit.api.in_folder import SearchInFolder
from autofit.api.keywords import SEARCH_KEYS, takes
from autofit.api.lengths import search_lengths, search_longest
from autofit.api.requests import check_run_size, keys_beside_config, on_this_machine, request_from
from autofit.api.scanning import check_data, with_data
from autofit.api.splits import OtherRows, with_safe_splits
from autofit.devices.prices import only_price
from autofit.errors import BadInput, NothingFits, NoWinner, explaining_a_full_disk
from autofit.records.folder import claim_folder
from autofit.records.run import Run
from autofit.report.terminal.progress import Progress
from autofit.result import Result
from autofit.runner.messages import ProbeResult, TrialInputs
from autofit.runner.opening import open_runners
from autofit.runner.pool import Runner
from autofit.searching.machine import check_worth_measuring, memory_for
from autofit.searching.pacing import seconds_to_announce
from autofit.searching.refining.backend import with_backends_to_compare
from autofit.searching.refining.dynamic_batching import wanted_batchings
from autofit.searching.space import Space
from autofit.searching.timekeeper import Timekeeper
from autofit.spec.knobs.request import Request
from autofit.spec.settings import resolve_workload
from autofit.spec.workload import Workload

if TYPE_CHECKING:
    from autofit.api.keyword_types import SearchKeywords


@explaining_a_full_disk()
@takes(SEARCH_KEYS)
def search(model: str | os.PathLike[str] | None = None, **settings: "Unpack[SearchKeywords]") -> Result:
    """Run real trials, and return the fastest configuration that fits at an exact effective batch.

    The keywords are the command line's keys, such as `seq=8192`, `effective_batch=32` and `strategy="lora"`.
    A knob given one value is pinned, and given a list is searched among those.
    Raises `NothingFits`, which carries the result, or another `AutofitError`.
    """
    return run_search(request_from({"model": model, **settings}))


def run_search(request: Request) -> Result:
    started, settings = time.monotonic(), request.settings
    if settings.gpu:
        raise BadInput("gpu names cards to predict for. Use `plan` with it; a search measures this machine's device.")
    if settings.images or settings.image_size:
        raise BadInput("images and image_size are for `plan`. To measure real images, use autofit.tune_trainer.")
    if settings.calibration:
        raise BadInput("calibration is for `plan`. A search measures this machine by itself, so leave it out.")
    only_price(settings.price)
    check_run_size(settings, keys_beside_config(request))
    workload = resolve_workload(settings)
    check_data(workload, settings)
    with open_runners(settings) as runner:
        return search_in(runner, request, workload, started)


def search_in(runner: Runner, request: Request, workload: Workload, started: float) -> Result:
    """Several searches can share a runner, and so pay for its imports once."""
    settings, progress = request.settings, Progress()
    if request.finds_longest or request.longer:

        def search_at(one: Request) -> Result:
            return search_in(runner, one, resolve_workload(one.settings), time.monotonic())

        return search_lengths(request, search_at) if request.longer else search_longest(runner, request, search_at)
    with progress.working("starting a worker"):
        probed = runner.probe(workload, settings.device)
    request = on_this_machine(request, probed.model, probed.device)
    workload, inputs = with_data(probed.workload, settings)
    return search_with(runner, request, replace(probed, workload=workload), inputs, started)


def search_with(
    runner: Runner,
    request: Request,
    probed: ProbeResult,
    inputs: TrialInputs,
    started: float,
    other_rows: OtherRows | None = None,
) -> Result:
    settings, progress, workload = request.settings, Progress(), probed.workload
    probed = with_the_host(runner, probed, None if settings.cluster else Path(settings.out or ".").expanduser())
    probed = with_optimizers(runner, probed, request.optimizers)
    memory = memory_for(settings, probed.device)
    context = search_context(probed, settings.budget_within(memory), settings.allow_spill)
    request, split_notes = with_safe_splits(request, workload, other_rows)
    request = with_backends_to_compare(request, context)
    space = Space(request, context)
    check_worth_measuring(settings, space)
    batchings = wanted_batchings(request, space, inputs.sample)
    fresh = Run(
        budget_bytes=space.context.budget_bytes,
        memory_bytes=memory,
        workload=probed.workload,
        environment=probed.environment,
        allow_spill=settings.allow_spill,
        prefer=settings.prefer,
        choices=space.choices,
        price=only_price(settings.price),
        layers=space.layers,
        left_out=tuple(space.left_out),
        notes=(*probed.notes, *(request.origin.notes if request.origin else ()), *split_notes),
        origin=request.origin,
    )
    timekeeper = Timekeeper(started, settings.time)
    with claim_folder(settings.out, fresh, memory_was_given=settings.memory is not None) as (folder, earlier):
        if earlier is not None:
            kept = ("seconds", "before", "baseline", "plan_trials", "gradient_checks")
            fresh = fresh.model_copy(update={name: getattr(earlier, name) for name in kept})
            timekeeper.resume(was_complete=earlier.complete)
        if settings.time is None and not timekeeper.was_complete:
            timekeeper.announced = seconds_to_announce(
                space, timekeeper.elapsed(), with_dynamic_batching=bool(batchings)
            )
        progress.introduce(fresh, space.context, settings, folder, space.missed)
        progress.show_time(timekeeper.announced)
        if space.recipes and workload.owner.can_be_rebuilt:  # Otherwise the weights are in memory already.
            with timekeeper.paused():
                runner.fetch_weights(workload)
        with runner.working_in(folder), runner.with_inputs(inputs):
            in_folder = SearchInFolder(
                request, space, fresh, folder, runner=runner, progress=progress, timekeeper=timekeeper
            )
            run = in_folder.run(batchings, inputs.sample, other_rows)
    result = Result(run, folder, Alternatives(run, folder, inputs if workload.owner.can_be_rebuilt else None))
    if run.best is None:
        raise (NothingFits if run.diagnosis or run.complete else NoWinner)(str(result), result)
    return result
