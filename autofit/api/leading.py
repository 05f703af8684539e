"""Tuning, in the process that decides: reuse a saved winner, or else search. In a job, that is the first rank."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

from autofit.api.alternatives import Alternatives
from autofit.api.following import AskForDevice
from autofit.api.requests import check_run_size
from autofit.api.script_data import ScriptData
from autofit.api.script_trials import ScriptTrials
from autofit.devices.prices import only_price
from autofit.devices.ranks import backend_for_trials, is_in_a_group
from autofit.records.run import Run, TuningKey
from autofit.records.tunings import SavedTuning, keep_as_latest, saved_tunings
from autofit.report.terminal.answer import answer_text
from autofit.report.terminal.progress import Progress
from autofit.report.terminal.text import paragraph
from autofit.report.wording.restarts import STALE, changed_text, reused_text
from autofit.result import Result
from autofit.runner.across_ranks import LeadingRunner
from autofit.runner.local import LocalRunner
from autofit.runner.ranks import Ranks
from autofit.trainers.script import Script
from autofit.tuning.caller import Caller
from autofit.tuning.key import code_parts, tuning_key
from autofit.tuning.refusals import refuse_unmeasurable
from autofit.tuning.request import read_tuning_keys
from autofit.tuning.workload import workload_of


def lead(
    ranks: Ranks,
    script: Script,
    caller: Caller,
    *,
    datasets: dict[str, Any],
    callbacks: Sequence[Any],
    given: Mapping[str, Any],
) -> Result:
    started = time.monotonic()
    args = script.args
    refuse_unmeasurable(script)
    settings, named = read_tuning_keys(given, args.device.type)
    only_price(settings.price)  # Refuses a list of prices.
    if datasets["train_dataset"] is None and args.max_steps <= 0:
        check_run_size(settings)
    workload = workload_of(script, settings)
    devices = [caller.device_now(settings.memory), *ranks.ask_all(AskForDevice())]
    earlier = saved_tunings(settings.out, workload.model)

    with contextlib.ExitStack() as held:
        runner = held.enter_context(_runner_for(ranks, caller))  # First, so that it imports while the data is read.
        parts = code_parts(script, callbacks)
        data = ScriptData(script, datasets, workload, settings)
        key = tuning_key(parts | data.key_parts(), script, settings, named, devices)
        trials = ScriptTrials(
            script, caller, data, runner=runner, ranks=ranks, held=held, callbacks=callbacks, asked=(settings, named)
        )
        result, text = _answer(key, earlier, trials, started)
    keep_as_latest(settings.out, result._run)
    Progress().console.print(text, soft_wrap=True)
    return result


def _runner_for(ranks: Ranks, caller: Caller) -> LocalRunner:
    if is_in_a_group():
        return LeadingRunner(caller.device_setting, ranks, backend_for_trials())
    return LocalRunner(caller.device_setting)


def _answer(key: TuningKey, earlier: list[SavedTuning], trials: ScriptTrials, started: float) -> tuple[Result, str]:
    """Return the result, and what to print of it."""
    progress = Progress()
    alike = [saved for saved in earlier if not saved.changes_to(key)]
    finished = next((saved for saved in alike if saved.answers(key)), None)
    if finished:
        run = finished.run
        if _is_still_exact(run, trials):
            text = paragraph(reused_text(run, finished.folder))
            return Result(run, finished.folder, Alternatives(run, finished.folder)), text
        progress.say(STALE)
        result = trials.search(key, started)
    else:
        nearest = min(earlier, key=lambda saved: len(saved.changes_to(key)), default=None)
        if nearest and not alike:
            progress.say(changed_text(nearest.changes_to(key), nearest.folder))
        result = trials.search(key, started, like=nearest.run.best if nearest else None)

    # A search that was resumed holds an earlier start's gradient checks.
    while result.folder in [saved.folder for saved in alike] and not _is_still_exact(result._run, trials):
        progress.say(STALE)
        result = trials.search(key, time.monotonic())
    return result, answer_text(result._run, result.folder)


def _is_still_exact(run: Run, trials: ScriptTrials) -> bool:
    """A key cannot hold all that the user's code depends on, so its gradient is checked at every start."""
    return run.workload.owner.users_code is None or trials.check_again(run)
