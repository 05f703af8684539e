"""What a candidate needs of the machine around its device, to be loaded and to be saved."""

import functools
from collections.abc import Callable, Iterator

from autofit.space.candidate import Candidate
from autofit.workload.facts import Situation
from autofit.workload.values import format_bytes

_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}


def host_problems(situation: Situation) -> Iterator[tuple[str, Callable[[Candidate], object]]]:
    """Each reason, with the test of whether it rules a candidate out."""
    device, script = situation.device, situation.workload.script
    needs: list[tuple[Callable[[Situation, Candidate], int], int | None, str]] = []
    if script is None or script.saves:
        needs.append((_saved_bytes, device.disk_bytes, "disk to save, and {} is free; name another disk with out="))
    if device.kind == "cuda":  # On a CPU, all of this is within the budget.
        needs += [(_staged_bytes, device.host_bytes, "host memory to save, and {} is free")] * len(needs)
        needs.append((_loaded_bytes, device.host_bytes, "host memory, as every rank loads the model, and {} is free"))
    for label, kind in _kinds(situation.workload.processes):
        for need, free, what in needs:
            if free is not None and (size := need(situation, kind)) > free:
                reason = f"{label} needs {format_bytes(size)} of {what.format(format_bytes(free))}"
                yield reason, functools.partial(_is_of_kind, kind)


def _kinds(processes: int) -> Iterator[tuple[str, Candidate]]:
    """The needs depend on these three things alone."""
    for parallel in (None, "fsdp") if processes > 1 else (None,):
        for dtype in _BYTES:
            for method, name in (("full", "a whole model (full, LISA)"), ("lora", "a model with adapters")):
                label = f"{name} in {dtype}" + " under FSDP" * bool(parallel)
                yield label, Candidate(method=method, dtype=dtype, parallel=parallel)


def _is_of_kind(kind: Candidate, candidate: Candidate) -> bool:
    is_sharded = candidate.parallel == "fsdp"
    return (candidate.has_adapters, candidate.dtype, is_sharded) == (kind.has_adapters, kind.dtype, bool(kind.parallel))


def _trained_bytes(situation: Situation, candidate: Candidate) -> int:
    model = situation.model
    if not candidate.has_adapters:
        return model.parameters * _BYTES[candidate.dtype]
    in_layers = sum(layer.adapter_parameters for layer in model.layers)
    return 4 * (in_layers + model.adapter_parameters_outside_layers + model.saved_module_parameters)


def _saved_bytes(situation: Situation, candidate: Candidate) -> int:
    """FSDP writes the weights a second time, in a file of its own. A trial discards the optimizer's file."""
    return _trained_bytes(situation, candidate) * (2 if candidate.parallel else 1)


def _staged_bytes(situation: Situation, candidate: Candidate) -> int:
    """A save copies the weights to the host. FSDP gathers the frozen ones too, and then Adam's two moments."""
    trained = _trained_bytes(situation, candidate)
    return max(situation.model.parameters * _BYTES[candidate.dtype], 2 * trained) if candidate.parallel else trained


def _loaded_bytes(situation: Situation, candidate: Candidate) -> int:
    ranks = situation.workload.processes if candidate.parallel else 0
    return ranks * situation.model.parameters * _BYTES[candidate.dtype]
