"""Offloaded checkpoints pin host memory. It is counted, and a lack of it is not the card's fault."""

import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from tables import H100, context_for

import autofit
from autofit.devices.gpus import gpu_catalogue
from autofit.errors import BadInput
from autofit.predict.formula.pinned import pinned_block_bytes, pinned_bytes
from autofit.predict.planning.predictor import predict
from autofit.predict.tracing.tracer import Tracer
from autofit.probing.probe import probe_model
from autofit.records.trial import Trial
from autofit.runner.failures import read_death, read_error
from autofit.searching.machine import notes_on
from autofit.searching.refining.budgets import Budgets
from autofit.searching.space import Space
from autofit.spec.dynamic_batching import Way
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload

GIB = 2**30
OFFLOADED = {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "offload": True}
HALF_LORA = {"method": "lora", "dtype": "bf16", "adapter_dtype": "fp32"}
# One row of mistral-7b at 8,192 tokens: 32 layers x 8,192 x 4,096 x 2 bytes = 2 GiB, and up to 4 at mixed lengths.
HEADLINE = {"model": "mistral-7b", "seq": 8192, "strategy": "lora", "dtype": "bf16"}
FEW_RECIPES = tiny.PLAIN | {"dtype": "bf16", "checkpointing": "non-reentrant", "compile": False, "mlp": "whole"}


def space(host_gib, **given):
    request = read_request(HEADLINE | FEW_RECIPES | given)
    context = context_for(request, replace(H100, host_bytes=host_gib * GIB))
    workload = context.workload.model_copy(update={"processes": request.settings.processes})
    return Space(request, replace(context, workload=workload))


def offloaded_micro_batches(found):
    """Return those that are searched with every layer checkpointed and offloaded."""
    return {each.micro_batch for each in found.candidates() if each.offload and each.checkpoint_layers == "all"}


def test_a_block_is_the_next_power_of_two():
    assert list(map(pinned_block_bytes, (0, 1, 3, 4096, 4097))) == [0, 1, 4, 4096, 8192]


@pytest.mark.parametrize(
    ("seq", "micro_batch", "knobs", "gib"),
    [
        (8192, 1, {}, 2),
        (8192, 3, {}, 8),
        (8200, 1, {}, 4),
        (8192, 1, {"checkpoint_layers": 8}, 0.5),
        (8192, 1, {"method": "qlora", "upcast": True}, 4),
        (8192, 1, {"offload": False}, 0),
    ],
)
def test_the_headline_pins_two_gib_a_row_and_rounds_up(seq, micro_batch, knobs, gib):
    context = context_for(read_request(HEADLINE | {"seq": seq}), H100)
    assert pinned_bytes(Candidate(**HALF_LORA | OFFLOADED | knobs, micro_batch=micro_batch), context) == gib * GIB


def saved_by_checkpoints(model_type, auto, rows, seq, target_seq):
    """Return the size of each tensor that a real forward hands to the hooks that offload would use."""
    model, sizes = tiny.model(model_type, auto).train(), []

    def note(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    def checkpoint(*arguments, **options):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return torch.utils.checkpoint.checkpoint(*arguments, use_reentrant=False, **options)

    model._set_gradient_checkpointing(True, checkpoint)
    labels = torch.full((rows, target_seq or seq), 7)
    model(input_ids=torch.full((rows, seq), 7), labels=labels, use_cache=False)
    return sizes


@pytest.mark.parametrize(
    ("model_type", "auto", "target_seq"),
    [
        ("llama", "AutoModelForCausalLM", None),
        pytest.param("bart", "AutoModelForSeq2SeqLM", 10, marks=pytest.mark.slow),
    ],
)
def test_the_estimate_and_the_trace_count_what_a_real_model_saves(model_type, auto, target_seq, tmp_path):
    given = {"model": tiny.folder(tmp_path, model_type), "seq": 24, "target_seq": target_seq, "batch": 3}
    workload, model, _ = probe_model(resolve_workload(read_request(given).settings))
    expected = sum(map(pinned_block_bytes, saved_by_checkpoints(model_type, auto, 3, 24, target_seq)))
    candidate = Candidate(**OFFLOADED, micro_batch=3)
    context = SearchContext(workload=workload, model=model, device=H100, budget_bytes=GIB)
    assert pinned_bytes(candidate, context) == expected > 0
    assert predict(Tracer(workload), candidate, gpu_catalogue()["h100"], 80 * GIB).prediction.pinned_bytes == expected


@pytest.mark.parametrize(
    ("host_gib", "given", "micro_batches"),
    [
        (200, {}, {1, 2, 4, 8, 16, 32}),
        (17, {}, {1, 2, 4}),
        (17, {"workers": 2}, {1, 2}),
        (17, {"processes": 4, "parallel": "ddp"}, {1}),
        (17, {"strategy": "full"}, set()),  # Its save takes 13.5 GiB of the 17.
        (3, {}, set()),
    ],
)
def test_offload_is_searched_only_at_sizes_that_the_host_can_pin(host_gib, given, micro_batches):
    found = space(host_gib, **given)
    assert offloaded_micro_batches(found) == micro_batches
    assert any("offload=true pins up to" in line for line in found.missed) == (not micro_batches)


def test_asking_for_offload_that_the_host_cannot_hold_is_an_error_with_the_figures():
    with pytest.raises(BadInput, match=r"pins up to 16\.0 GiB of host memory at micro_batch=4.* 12\.0 GiB is free"):
        space(12, offload=True, micro_batch=4)
    assert offloaded_micro_batches(space(12, offload=True)) == {1, 2}


def test_dynamic_batching_makes_no_group_that_the_host_cannot_pin():
    full_rows = SimpleNamespace(lengths_under=lambda plan: [8192])

    def largest_group(host_gib):
        found = space(host_gib, offload=True, checkpoint_layers="all")
        winner = Trial(knobs=found.sizes(found.recipes[0])[0].knobs(), outcome="fits")
        budgets = Budgets(found, winner, full_rows, 79 * GIB, way=Way("sorted"), floor=10**6)
        return budgets.ladder(10**6).budgets[-1][1]

    assert largest_group(9) == 2 * 8192
    assert largest_group(1000) > 8 * 8192


def test_a_winner_that_offloads_says_what_it_pins():
    notes = notes_on(Candidate(**HALF_LORA | OFFLOADED, micro_batch=2), space(100).context)
    assert any("about 4.0 GiB of host memory" in note and "up to 8.0 GiB" in note for note in notes)


@pytest.mark.slow
def test_a_plan_says_how_much_host_memory_its_offload_needs(tmp_path):
    pins = tiny.ONE_CANDIDATE | OFFLOADED | {"seq": 1500, "batch": 1, "gpu": "t4,h100"}
    result = autofit.plan(tiny.folder(tmp_path, **tiny.WIDE), out=tmp_path / "plan", **pins)
    # 1,500 x 256 x 4 bytes round up to 2 MiB, in each of 8 layers.
    assert autofit.load(result.folder).best.prediction.pinned_bytes == 16 * tiny.MIB
    table = str(result).partition("These fit by offloading")[2].partition("\n\n")[0]
    assert [line.split()[-4:] for line in table.splitlines()[-2:]] == [["~16", "MiB", "~32", "MiB"]] * 2


def cuda_error():
    error = torch.AcceleratorError("CUDA error: out of memory")
    error.error_code = 2  # cudaErrorMemoryAllocation, from cudaMalloc and from cudaHostAlloc alike.
    return error


def error_of(work):
    with pytest.raises(RuntimeError) as caught:
        work()
    return caught.value


def offloading_that_raises(error, monkeypatch):
    """Return the error as it leaves torch's real offload, whose pinned allocation is the only double."""

    def empty(*_, **__):
        raise error

    weight = torch.ones(2, requires_grad=True)
    with monkeypatch.context() as patch, torch.autograd.graph.save_on_cpu(pin_memory=True):
        patch.setattr(torch, "empty", empty)
        return error_of(lambda: weight * weight)


def test_a_failed_pinned_allocation_is_the_hosts_and_not_the_cards(monkeypatch):
    verdict = read_error(offloading_that_raises(cuda_error(), monkeypatch), "cuda")
    assert verdict.outcome == "crashed" and verdict.reason.startswith("the host, not the card")
    in_loader = RuntimeError("Caught AcceleratorError in pin memory thread for device 0.\nCUDA error: out of memory")
    assert read_error(in_loader, "cuda").reason.startswith("the host, not the card")


def test_the_card_is_still_blamed_for_its_own(monkeypatch):
    # Offload's copy of a strided tensor goes through a block on the card.
    copying = offloading_that_raises(torch.OutOfMemoryError("CUDA out of memory."), monkeypatch)
    assert read_error(copying, "cuda").outcome == "oom"

    def launch():
        raise cuda_error()

    assert read_error(error_of(launch), "cuda").outcome == "oom"


NCCL = (
    "NCCL error in: ProcessGroupNCCL.cpp:3690, unhandled cuda error (run with NCCL_DEBUG=INFO for details)\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)


@pytest.mark.parametrize(
    ("last_error", "outcome"),
    [
        ("Cuda failure 2 'out of memory'", "oom"),
        ("Cuda failure 'out of memory'", "oom"),
        ("Failed to CUDA calloc 536870912 bytes", "oom"),
        ("Failed to CUDA calloc async 608 bytes", "oom"),
        ("Cuda failure 2 'out of memory'\nFailed to CUDA host alloc 9641984 bytes", "crashed"),
        ("Cuda failure 700 'an illegal memory access was encountered'\nFailed to CUDA calloc 608 bytes", "crashed"),
        ("Cuda failure 1 'invalid argument'", "crashed"),
    ],
)
def test_nccl_ran_out_of_the_cards_memory_only_if_it_says_so(last_error, outcome):
    verdict = read_error(torch.distributed.DistBackendError(NCCL + last_error), "cuda")
    assert (verdict.outcome, verdict.spoils_worker) == (outcome, True)
    stack = "".join(f"\nframe #{number}: <unknown function>" for number in range(8))
    log = f"terminate called after throwing an instance of 'c10::DistBackendError'\n{NCCL}{last_error}{stack}"
    assert read_death(-signal.SIGABRT, "cuda", log).outcome == outcome
