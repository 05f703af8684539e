"""Opening a saved run, and measuring its winner again."""

import errno
import os
from dataclasses import replace

from autofit.api.alternatives import Alternatives
from autofit.api.context import search_context, with_optimizers, with_the_host
from autofit.api.scanning import with_data_again
from autofit.errors import BadInput
from autofit.records.file import read_run, result_file
from autofit.records.real_steps import with_dynamic_batching
from autofit.records.regression import Check, compare
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.records.trust import may_run_model_code
from autofit.report.terminal.progress import Progress
from autofit.result import Result
from autofit.runner.opening import open_runners
from autofit.runner.pool import Runner
from autofit.spec.facts import SearchContext
from autofit.spec.settings import Settings
from autofit.values import boolean, format_bytes

CHECK_ATTEMPTS = 3


def load(run: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Result:
    """Open a saved run, by its folder or its result.json. It needs neither torch nor a GPU.

    A run may be someone else's, so a model that brings its own code is built only with `trust_remote_code`.
    """
    opened = read_run(run, boolean("trust_remote_code", trust_remote_code))
    folder = result_file(run).parent
    return Result(opened, folder, Alternatives(opened, folder))


def check(where: str, device: str | None, trust_remote_code: bool = False) -> Check:
    """Measure a saved winner again. The saved run is left as it is."""
    run = read_run(where, trust_remote_code)
    if run.best is None or not run.best.confirmed:
        raise BadInput(f"{where} has no confirmed winner to check. Run its search to the end first.")
    run.workload.owner.require_rebuilding(where, "Run that script's tuning again.")
    settings = Settings(
        device=device or run.environment.type.setting,
        processes=run.workload.processes,
        trust_remote_code=may_run_model_code(run.workload),  # A refusal comes before any worker is started.
    )
    with open_runners(settings) as runner:
        return check_in(runner, run, run.best)


def check_in(runner: Runner, run: Run, winner: Trial) -> Check:
    """Measure a run's winner in this runner, and compare it with what was saved."""
    progress = Progress()
    workload = run.workload
    with progress.working("starting a worker"):
        found = runner.probe(workload)
    if found.device.kind != run.environment.device:
        raise BadInput(f"This run was measured on {run.environment.device}. Check it on the same kind of device.")
    runner.fetch_weights(workload)
    workload, inputs = with_data_again(found.workload)
    found = with_the_host(runner, replace(found, workload=workload), folder=None)
    found = with_optimizers(runner, found, [winner.candidate.optim])
    budget = min(run.budget_bytes, found.device.available_bytes)
    context = search_context(found, budget, run.allow_spill)
    for _ in range(CHECK_ATTEMPTS):
        with progress.measuring(winner.candidate, "confirmation"), runner.with_inputs(inputs):
            now = _measure_again(runner, context, winner)
        if now.ran_out and budget < run.budget_bytes:
            free = f"only {format_bytes(budget)} of the run's {format_bytes(run.budget_bytes)} is free here"
            raise BadInput(f"The winner ran out of memory, but {free}. Check it where its budget is free.")
        if os.strerror(errno.ENOSPC) in (now.reason or ""):
            raise BadInput("The disk has no room for the winner's checkpoint. Set TMPDIR to one that has.")
        outcome = compare(winner, now, run.environment, found.environment)
        # A slow minute, or a lost worker, is not a regression unless it repeats.
        may_be_chance = now.fits or now.worker_lost
        if not (outcome.regressions and may_be_chance):
            break
    return outcome


def _measure_again(runner: Runner, context: SearchContext, winner: Trial) -> Trial:
    """Confirm and time the winner's fixed split, and then its dynamic batching if it has that."""
    fixed = runner.measure(context, winner.fixed_split, "confirmation")
    if not fixed.fits:
        return fixed
    timed = runner.measure(context, fixed.candidate, "retiming")
    if timed.fits:
        fixed = fixed.model_copy(update={"tokens_per_second": timed.tokens_per_second, "provisional": False})
    if not winner.plan:
        return fixed

    context = replace(context, dynamic_batching=winner.plan)
    confirmed = runner.measure(context, winner.candidate, "confirmation")
    if not confirmed.fits:
        return confirmed
    timed = runner.measure(context, winner.candidate, "retiming")
    return with_dynamic_batching(fixed, confirmed, timed) if timed.fits else timed
