"""A search over lengths: each of a list, or the longest that fits."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autofit.api.context import search_context, with_optimizers, with_the_host
from autofit.api.requests import on_this_machine
from autofit.errors import BadInput, NoWinner
from autofit.files import refuse_link
from autofit.records.file import read_run, save_run
from autofit.records.folder import set_aside
from autofit.records.run import Length
from autofit.records.trial import Kind, Trial
from autofit.report.terminal.progress import Progress
from autofit.result import Result
from autofit.runner.failures import HOST_RAN_OUT
from autofit.runner.pool import Runner
from autofit.searching.longest import LengthSearch, Longest, check_lengths, lengths_from
from autofit.searching.machine import check_worth_measuring, memory_for
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import Request
from autofit.spec.settings import resolve_workload

SearchAt = Callable[[Request], Result]
"""Runs an ordinary search, at the request's one length."""
_MOST_STEPS_DOWN = 3
"""How many shorter lengths are searched, if nothing fits at the one that was found."""
_TOO_LONG = "too-long"
"""A search in which nothing fitted is moved to the subfolder too-long-SEQ-..., to make way for a shorter length."""


def search_lengths(request: Request, search_at: SearchAt) -> Result:
    """Search each length in a folder of its own, and return the result of the longest that has a winner."""
    results = []
    failures = []
    for each in (request.at_length(request.settings.seq), *request.longer):
        try:
            results.append(search_at(_in_its_own_folder(each)))
        except NoWinner as failure:
            if not failure.result.diagnosis:  # A table would show it as a lack of memory.
                raise
            results.append(failure.result)
            failures.append(failure)
    lengths = tuple(Length(seq=each.workload.seq, best=each.best, folder=str(each.folder)) for each in results)
    longest = next((each for each in reversed(results) if each.best), results[0])
    result = _saved_with(longest, lengths=lengths)
    if result.best is None:
        raise type(failures[0])(str(result), result)
    return result


def search_longest(runner: Runner, request: Request, search_at: SearchAt) -> Result:
    """Find the longest context that fits, and then search for the fastest setting at that length."""
    longest = _found_earlier(request) or _measure_longest(runner, request)
    known_fit = longest.fit.candidate if longest.fit else None
    shorter = lengths_from(request.settings.seq, longest.seq)[:-1][-_MOST_STEPS_DOWN:]
    while True:
        try:
            result = search_at(replace(request.at_length(longest.seq), first=known_fit))
        except NoWinner as failure:
            if not (failure.result.diagnosis and shorter):
                result = _saved_with(failure.result, lengths=(longest.as_record(),), finds_longest=True)
                raise type(failure)(str(result), result) from None
            # The length was at the very edge of the budget, and a peak does not repeat to the byte.
            if request.settings.out:
                set_aside(failure.result.folder, f"{_TOO_LONG}-{longest.seq}")
            longest = Longest(seq=shorter.pop(), fit=None, too_long=longest.seq)
        else:
            found = longest._replace(fit=longest.fit or result.best)
            return _saved_with(result, lengths=(found.as_record(),), finds_longest=True)


def _in_its_own_folder(request: Request) -> Request:
    settings = request.settings
    if not settings.out:
        return request
    out = Path(settings.out, str(settings.seq))
    refuse_link(out.expanduser())
    return replace(request, settings=settings.changed(out=str(out)))


def _found_earlier(request: Request) -> Longest | None:
    """Return the length in the named folder. If that holds another search, claiming the folder refuses it."""
    if not request.settings.out:
        return None
    out = Path(request.settings.out).expanduser()
    try:
        run = read_run(out)
    except BadInput:
        return None
    if run.cards:  # A plan measured nothing.
        return None
    if run.finds_longest:
        return Longest(seq=run.workload.seq, fit=run.lengths[0].best, too_long=run.lengths[0].too_long)
    matches = (re.match(rf"{_TOO_LONG}-(\d+)-", entry.name) for entry in out.glob("*"))
    if too_long := [int(match[1]) for match in matches if match]:  # It had stepped down, and was interrupted.
        return Longest(seq=run.workload.seq, fit=None, too_long=min(too_long))
    return None


def _measure_longest(runner: Runner, request: Request) -> Longest:
    settings = request.settings
    progress = Progress()
    with progress.working("starting a worker"):
        probed = with_the_host(runner, runner.probe(resolve_workload(settings), settings.device), None)
    check_lengths(probed.workload, settings)
    request = on_this_machine(request, probed.model, probed.device)
    probed = with_optimizers(runner, probed, request.optimizers)
    budget = settings.budget_within(memory_for(settings, probed.device))
    context = search_context(probed, budget, settings.allow_spill)
    if not Space(request, context).recipes:
        return Longest(seq=settings.seq, fit=None, too_long=settings.seq)

    def measure(space: Space, candidate: Candidate, kind: Kind) -> Trial:
        seq = space.context.workload.seq
        check_worth_measuring(settings.changed(seq=seq), space)
        runner.fetch_weights(context.workload)
        with progress.measuring(candidate, kind):
            trial = runner.measure(space.context, candidate, kind)
        progress.show_length(seq, trial)
        host_ran_out = (trial.reason or "").startswith(HOST_RAN_OUT)
        if not (trial.fits or trial.ran_out or host_ran_out):
            raise BadInput(f"seq=max stopped at {seq:,} tokens, and not for lack of memory: {trial.reason}")
        return trial

    search = LengthSearch(request, context)
    lengths = lengths_from(settings.seq, probed.model.max_seq)
    screened = search.find(lengths, context.budget_bytes, functools.partial(measure, kind="screen"))
    # A confirmation also evaluates and saves, and may not fit where a screen did.
    return search.confirm(lengths, screened, functools.partial(measure, kind="confirmation"))


def _saved_with(result: Result, **fields: object) -> Result:
    run = result._run.model_copy(update=fields)
    save_run(run, result.folder)
    return Result(run, result.folder, result._finder)
