"""A search over lengths: each of a list, or the longest that fits."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autofit.api.context import search_context, with_the_host
from autofit.api.requests import on_this_machine
from autofit.errors import BadInput, NoWinner
from autofit.files import refuse_link
from autofit.records.file import read_run, save_run
from autofit.records.run import Length
from autofit.records.trial import Kind, Outcome, Trial
from autofit.report.terminal.progress import Progress
from autofit.result import Result
from autofit.runner.failures import HOST_RAN_OUT
from autofit.runner.pool import Runner
from autofit.searching.longest import Longest, at_length, check_lengths, leanest_of, lengths_from, longest_fit, narrowed
from autofit.searching.machine import check_worth_measuring, memory_for
from autofit.searching.space import Space
from autofit.spec.knobs.request import Request
from autofit.spec.settings import resolve_workload

SearchAt = Callable[[Request], Result]


def search_lengths(request: Request, search_at: SearchAt) -> Result:
    """Each has a folder of its own. The result is that of the longest with a winner."""
    results, failures = [], []
    for each in (request.at_length(request.settings.seq), *request.longer):
        out = each.settings.out and str(Path(each.settings.out, str(each.settings.seq)))
        if out:
            refuse_link(Path(out).expanduser())
        try:
            results.append(search_at(replace(each, settings=each.settings.changed(out=out))))
        except NoWinner as failure:
            if not failure.result.diagnosis:  # A table would show it as a lack of memory.
                raise
            results.append(failure.result)
            failures.append(failure)
    lengths = tuple(Length(seq=each.workload.seq, best=each.best, folder=str(each.folder)) for each in results)
    result = _saved_with(next((each for each in reversed(results) if each.best), results[0]), lengths=lengths)
    if result.best is None:
        raise type(failures[0])(str(result), result)
    return result


def search_longest(runner: Runner, request: Request, search_at: SearchAt) -> Result:
    longest = _found_earlier(request) or _measure_longest(runner, request)
    there = replace(request.at_length(longest.seq), first=longest.fit.candidate if longest.fit else None)
    found = {"lengths": (Length(seq=longest.seq, best=longest.fit, too_long=longest.too_long),), "finds_longest": True}
    try:
        return _saved_with(search_at(there), **found)
    except NoWinner as failure:
        result = _saved_with(failure.result, **found)
        raise type(failure)(str(result), result) from None


def _found_earlier(request: Request) -> Longest | None:
    """Whether it is the same search is for its folder to say."""
    with contextlib.suppress(BadInput):
        if request.settings.out and (run := read_run(request.settings.out)).finds_longest and not run.cards:
            return Longest(run.workload.seq, run.lengths[0].best, run.lengths[0].too_long)
    return None


def _measure_longest(runner: Runner, request: Request) -> Longest:
    """On full rows of random tokens, with the candidate that needs the least memory."""
    settings, progress = request.settings, Progress()
    with progress.working("starting a worker"):
        probed = with_the_host(runner, runner.probe(resolve_workload(settings), settings.device), None)
    check_lengths(probed.workload, settings)
    request = on_this_machine(request, probed.model, probed.device)
    budget = settings.budget_within(memory_for(settings, probed.device))
    context, lengths = (
        search_context(probed, budget, settings.allow_spill),
        lengths_from(settings.seq, probed.model.max_seq),
    )

    if not Space(request, context).recipes:
        return Longest(settings.seq, None, settings.seq)
    request, lean = narrowed(request, context)

    def attempt(kind: Kind, seq: int) -> Trial:
        try:
            space = Space(request, at_length(context, seq))
        except BadInput as error:  # Shorter rows had candidates. With offload=true, these outgrow the host's memory.
            return Trial(knobs=lean.knobs(), evidence="predicted", outcome=Outcome.UNSUPPORTED, reason=str(error))
        check_worth_measuring(settings.changed(seq=seq), space)
        runner.fetch_weights(context.workload)
        with progress.measuring(candidate := leanest_of(space), kind):
            trial = runner.measure(space.context, candidate, kind)
        progress.show_length(seq, trial)
        host_ran_out = (trial.reason or "").startswith(HOST_RAN_OUT)
        if not (trial.fits or trial.ran_out or host_ran_out):
            raise BadInput(f"seq=max stopped at {seq:,} tokens, and not for lack of memory: {trial.reason}")
        return trial

    longest = longest_fit(lengths, context, lean, functools.partial(attempt, "screen"))
    # A confirmation also evaluates and saves, and may not fit where a screen did.
    place, stride, too_long = lengths.index(longest.seq), 1, longest.too_long
    while longest.fit and place >= 0:
        if (confirmed := attempt("confirmation", lengths[place])).fits:
            return Longest(lengths[place], confirmed, too_long)
        place, stride, too_long = place - stride, 2 * stride, lengths[place]
    return Longest(settings.seq, None, settings.seq)


def _saved_with(result: Result, **fields: object) -> Result:
    run = result._run.model_copy(update=fields)
    save_run(run, result.folder)
    return Result(run, result.folder, result._finder)
