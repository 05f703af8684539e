"""A search, from its settings to its saved result."""

import hashlib
import os
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from autofit.api.alternatives import Alternatives
from autofit.api.context import search_context, with_optimizers, with_the_host
from autofit.api.in_folder import SearchInFolder, save_again
from autofit.api.keywords import SEARCH_KEYS, takes
from autofit.api.lengths import search_lengths, search_longest
from autofit.api.requests import check_run_size, keys_beside_config, on_this_machine, request_from
from autofit.api.scanning import check_data, with_data
from autofit.api.splits import OtherRows, with_safe_splits
from autofit.devices.prices import only_price
from autofit.errors import BadInput, NothingFits, NoWinner, explaining_a_full_disk
from autofit.records.folder import claim_folder, finished_answer
from autofit.records.run import Run, TuningKey
from autofit.records.tunings import tuning_folders
from autofit.report.terminal.progress import Progress
from autofit.result import Result
from autofit.runner.messages import ProbeResult, TrialInputs
from autofit.runner.opening import open_runners
from autofit.runner.pool import Runner
from autofit.searching.machine import check_worth_measuring, memory_for
from autofit.searching.pacing import seconds_to_announce
from autofit.searching.refining.backend import with_backends_to_compare
from autofit.searching.refining.ways import wanted_ways
from autofit.searching.space import Space
from autofit.searching.timekeeper import Timekeeper
from autofit.spec.knobs.request import Request
from autofit.spec.settings import Settings, resolve_workload
from autofit.spec.workload import Workload

if TYPE_CHECKING:
    from autofit.api.keyword_types import SearchKeywords

_KEPT_ON_RESUMING = ("seconds", "before", "baseline", "stock_trials", "plan_trials", "gradient_checks")
_MADE_UP_COMPLETIONS = (
    "Trials train on made-up completions of target_seq tokens, with no group tied. Generation's memory is measured, "
    "and its time is in no speed."
)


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
    started = time.monotonic()
    settings = request.settings
    _refuse_keys_of_plans(request)
    only_price(settings.price)  # Refuses a list of prices.
    check_run_size(settings, keys_beside_config(request))
    workload = resolve_workload(settings)
    check_data(workload, settings)
    with open_runners(settings) as runner:
        return search_in(runner, request, workload, started)


def _refuse_keys_of_plans(request: Request) -> None:
    settings = request.settings
    if request.on_more_cards:
        counts = [str(each.settings.processes) for each in (request, *request.on_more_cards)]
        raise BadInput(
            f"A search measures one number of devices. Give one, as in processes={counts[-1]}, "
            f"or compare them with `autofit plan ... processes={','.join(counts)}`."
        )
    if settings.gpu:
        raise BadInput("gpu names cards to predict for. Use `plan` with it; a search measures this machine's device.")
    if settings.images or settings.image_size:
        raise BadInput("images and image_size are for `plan`. To measure real images, use autofit.tune_trainer.")
    if settings.calibration:
        raise BadInput("calibration is for `plan`. A search measures this machine by itself, so leave it out.")


def search_in(runner: Runner, request: Request, workload: Workload, started: float) -> Result:
    """Search with a runner that is open. Several searches can share one, and so pay for its imports once."""

    def search_at(one_length: Request) -> Result:
        return search_in(runner, one_length, resolve_workload(one_length.settings), time.monotonic())

    if request.longer:
        return search_lengths(request, search_at)
    if request.finds_longest:
        return search_longest(runner, request, search_at)

    settings = request.settings
    with Progress().working("starting a worker"):
        probed = runner.probe(workload, settings.device)
    request = on_this_machine(request, probed.model, probed.device)
    workload, inputs = with_data(probed.workload, settings)
    return search_with(runner, request, replace(probed, workload=workload), inputs=inputs, started=started)


def search_with(
    runner: Runner,
    request: Request,
    probed: ProbeResult,
    *,
    inputs: TrialInputs,
    started: float,
    other_rows: OtherRows | None = None,
    key: TuningKey | None = None,
) -> Result:
    """Search at one length, once the model has been probed and the data scanned. Only tuning has a `key`."""
    settings = request.settings
    workload = probed.workload
    progress = Progress()
    saves_in = None if settings.cluster else Path(settings.out or ".").expanduser()
    probed = with_the_host(runner, probed, saves_in)
    probed = with_optimizers(runner, probed, request.optimizers)
    memory = memory_for(settings, probed.device)
    context = search_context(probed, settings.budget_within(memory), settings.allow_spill)

    request, split_notes = with_safe_splits(request, workload, other_rows)
    request = with_backends_to_compare(request, context)
    space = Space(request, context)
    check_worth_measuring(settings, space)
    ways = wanted_ways(request, space, inputs.sample)

    run = _new_run(request, probed, space, memory_bytes=memory, split_notes=split_notes).model_copy(update={"key": key})
    timekeeper = Timekeeper(started, settings.time)
    with _claim_folder(settings, run) as (folder, earlier):
        progress.introduce(run, space.context, settings, folder, space.missed)
        if earlier is not None:
            if answer := finished_answer(earlier, run):
                progress.say("This search has already ended. To measure afresh, name another folder with out=.")
                save_again(answer, folder)
                return _result_of(answer, folder, inputs)
            run = run.model_copy(update={name: getattr(earlier, name) for name in _KEPT_ON_RESUMING})
            if not earlier.complete:
                timekeeper.resume()
        if settings.time is None:
            timekeeper.announced = seconds_to_announce(space, timekeeper.elapsed(), with_dynamic_batching=bool(ways))
        progress.show_time(timekeeper.announced)
        if space.recipes and workload.owner.can_be_rebuilt:  # Otherwise the weights are in memory already.
            with timekeeper.paused():
                runner.fetch_weights(workload)
        with runner.working_in(folder), runner.with_inputs(inputs):
            in_folder = SearchInFolder(
                request, space, run, folder, runner=runner, progress=progress, timekeeper=timekeeper
            )
            run = in_folder.run(ways, inputs.sample, other_rows)
    return _result_of(run, folder, inputs)


def _claim_folder(settings: Settings, run: Run) -> AbstractContextManager[tuple[Path, Run | None]]:
    if run.key:  # It holds the `memory` that was given. What is left of that moves a little between starts.
        return claim_folder(None, run, memory_was_given=False, unnamed=tuning_folders(settings.out, run))
    return claim_folder(settings.out, run, memory_was_given=settings.memory is not None)


def _new_run(
    request: Request, probed: ProbeResult, space: Space, *, memory_bytes: int, split_notes: tuple[str, ...]
) -> Run:
    """Return the record of a search that has no trials yet."""
    settings = request.settings
    config_notes = request.origin.notes if request.origin else ()
    notes = [*probed.notes, *config_notes, *split_notes]
    if probed.workload.trainer_kind.generates and probed.workload.owner.can_be_rebuilt:
        notes.append(_MADE_UP_COMPLETIONS)
    return Run(
        budget_bytes=space.context.budget_bytes,
        memory_bytes=memory_bytes,
        workload=probed.workload,
        environment=probed.environment,
        allow_spill=settings.allow_spill,
        prefer=settings.prefer,
        choices=space.choices,
        price=only_price(settings.price),
        layers=space.layers,
        left_out=tuple(space.left_out),
        notes=tuple(notes),
        origin=request.origin,
        steering=_steering(request, space),
    )


def _steering(request: Request, space: Space) -> str:
    """Digest what chooses the trials. Naming a knob does, even at its default, and free room decides the recipes."""
    parts = (request.settings.steering(), sorted(request.named.items()), sorted(request.choices.items()), space.recipes)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _result_of(run: Run, folder: Path, inputs: TrialInputs) -> Result:
    """Return the result, or raise an error that carries it if the run has no winner."""
    kept_inputs = inputs if run.workload.owner.can_be_rebuilt else None
    result = Result(run, folder, Alternatives(run, folder, kept_inputs))
    if run.best is not None:
        return result
    if run.diagnosis or (run.complete and not run.gave_up):
        raise NothingFits(str(result), result)
    raise NoWinner(str(result), result)
