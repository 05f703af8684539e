"""Which comparisons a search asks for, and what it makes of their answers. The worker here is a stand-in."""

from dataclasses import replace

import pytest
from tables import H100, context_for

from autofit.records.gradient import GradientCheck
from autofit.records.trial import Trial
from autofit.searching.exactness import Exactness, inexact_trial
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import read_request

EXACT = GradientCheck(is_exact=True, difference=0.0)
WRONG = GradientCheck(is_exact=False, difference=0.3)
BLUNT = GradientCheck(difference=0.1, rounding=0.2, problem="rounding could hide a mistake")
WINNER = Candidate(method="lora", dtype="bf16", adapter_dtype="fp32", micro_batch=2, accumulation=4, mlp="tiled")


@pytest.fixture(scope="module")
def request_and_context():
    request = read_request({"model": "llama-3.2-1b", "seq": 512, "batch": 8, "strategy": "lora"})
    return request, context_for(request, H100)


class Worker:
    """`answer` gives a step's check, or the phase in which it crashes."""

    def __init__(self, answer):
        self._answer, self.asked = answer, []

    def __call__(self, context, candidate):
        self.asked.append((context, candidate))
        found = self._answer(context, candidate)
        ending = {"outcome": "fits", "gradient": found}
        if isinstance(found, str):
            ending = {"outcome": "crashed", "phase": found, "reason": "wrong dtype"}
        return Trial(knobs=candidate.knobs(), kind="comparison", **ending)


def narrowed(worker, request, context, **options):
    exactness = Exactness(worker, None, **options)
    return exactness, *exactness.narrow(request, Space(request, context))


def ruled_out(context):
    return {(knob, value) for knob, value, _ in context.inexact}


def test_changes_are_tried_together_but_the_chunked_loss_never_hides_a_split(request_and_context):
    exactness, _, context = narrowed(worker := Worker(lambda *_: EXACT), *request_and_context)
    tried = {change for probe in exactness.probes for change in probe.changes.items()}
    modes = {("checkpointing", "reentrant"), ("checkpointing", "non-reentrant")}
    assert tried == {("micro_batch", 1), ("loss", "chunked"), *modes}
    assert len(worker.asked) == 2 and not context.inexact
    assert all(candidate.loss == "standard" or candidate.accumulation == 1 for _, candidate in worker.asked)


@pytest.mark.parametrize(
    "fault", [("loss", "chunked"), ("checkpointing", "reentrant"), ("checkpointing", "non-reentrant")]
)
def test_of_changes_that_differ_together_only_the_one_at_fault_is_ruled_out(fault, request_and_context):
    worker = Worker(lambda _, candidate: WRONG if fault in candidate.knobs().items() else EXACT)
    _, request, context = narrowed(worker, *request_and_context)
    assert ruled_out(context) == {fault} and len(request.choices["micro_batch"]) > 1


def test_a_resumed_search_repeats_no_check(request_and_context):
    def answer(_, candidate):
        return WRONG if candidate.loss == "chunked" else EXACT

    saves = []
    first, _, context = narrowed(worker := Worker(answer), *request_and_context, on_check=lambda: saves.append(1))
    check = first.of_winner(context, WINNER)
    assert len(saves) == len(worker.asked) == len(first.checks)

    saved = [GradientCheck.model_validate_json(each.model_dump_json()) for each in first.checks]
    second, _, same_context = narrowed(worker := Worker(answer), *request_and_context, earlier=saved)
    assert second.of_winner(context, WINNER) == check and (same_context, second.notes) == (context, first.notes)
    assert not worker.asked
    second.of_winner(context, WINNER.with_knobs(mlp="whole"))
    assert len(worker.asked) == 1


def test_a_step_that_fails_in_fp32_is_compared_in_its_own_precision(request_and_context):
    worker = Worker(lambda context, _: EXACT if context.own_precision else "plain step")
    exactness, _, _ = narrowed(worker, *request_and_context)
    assert [context.own_precision for context, _ in worker.asked] == [False, True, True]
    assert all(probe.is_exact for probe in exactness.probes)


@pytest.mark.parametrize("runs_own_code", [False, True])
def test_what_depends_on_the_users_code_is_not_changed_unchecked(runs_own_code, request_and_context):
    request, context = request_and_context
    context = replace(context, workload=context.workload.model_copy(update={"trust_remote_code": runs_own_code}))
    exactness, request, context = narrowed(Worker(lambda *_: BLUNT), request, context)
    check = exactness.of_winner(context, WINNER)
    assert check.is_exact is None and check.is_refused == runs_own_code
    if runs_own_code:
        assert request.choices["micro_batch"] == (8,) and "could not be checked" in exactness.notes[0]
        assert ruled_out(context) == {("loss", "chunked"), ("checkpointing", "reentrant")}
        assert inexact_trial(WINNER, check, exactness.probes).inexact == {"mlp": "tiled"}
    else:
        assert len(request.choices["micro_batch"]) > 1 and not context.inexact
