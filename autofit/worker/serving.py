"""A worker: it answers one question, or runs jobs until it is told to stop or can no longer vouch for its memory."""

import os
import pkgutil
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from autofit.devices.opening import find_kind, open_device
from autofit.devices.protocol import Device
from autofit.devices.types import DeviceFacts
from autofit.errors import AutofitError
from autofit.probing.probe import probe_model
from autofit.records.run import Environment
from autofit.runner.messages import Call, Heartbeat, Job, ProbeResult
from autofit.spec.facts import ModelFacts
from autofit.spec.knobs import Candidate
from autofit.spec.libraries import installed_versions
from autofit.spec.workload import Workload
from autofit.techniques import APPLIERS
from autofit.values import GIB
from autofit.worker.group import run_group, run_member
from autofit.worker.trial.job import builder_of
from autofit.worker.trial.runner import TrialRunner

_WARM_UP_CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def serve(connection: Connection, log_file: Path) -> None:
    request = connection.recv()
    if isinstance(request, Call):
        connection.send(_call(request))
        return
    if request.membership or request.context.workload.processes > 1:
        run = run_member if request.membership else run_group
        run(request, connection, lambda card: _trial_runner_for(request, connection, log_file, card).run(request))
        return
    trial_runner = _trial_runner_for(request, connection, log_file)
    while True:
        connection.send(trial_runner.run(request))
        request = connection.recv()


def _trial_runner_for(job: Job, connection: Connection, log_file: Path, card: int = 0) -> TrialRunner:
    log = log_file.open(errors="replace")
    log.seek(0, os.SEEK_END)
    device = open_device(job.context.device.kind, card, is_for_timing=job.ignores_memory)
    if job.ignores_memory:
        device.start_counting()
    else:
        _warm_up(device, job)
    return TrialRunner(device, announce=lambda phase: connection.send(Heartbeat(phase)), read_log=log.read)


def probe(workload: Workload, wanted: str, card: int) -> ProbeResult:
    """Describe the device, and the model without loading it."""
    kind = find_kind(wanted)
    workload, model, notes = probe_model(workload)
    try:
        device = open_device(kind, card)
        return probe_result(device, device.describe(), workload, model, notes)
    except (RuntimeError, OSError, AssertionError) as error:
        traceback.print_exc()
        raise AutofitError(f"The device could not be opened: {type(error).__name__}: {error}") from None


def describe_device(kind: str) -> DeviceFacts:
    return open_device(kind).describe()


def probe_result(
    device: Device, facts: DeviceFacts, workload: Workload, model: ModelFacts, notes: list[str]
) -> ProbeResult:
    versions = installed_versions(workload.trainer_kind.libraries)
    environment = Environment(device=facts.kind, device_name=facts.name, versions=versions, settings=device.settings())
    packages = frozenset(package for applier in APPLIERS for package in applier.usable_packages())
    facts = replace(facts, packages=packages)
    return ProbeResult(workload=workload, model=model, device=facts, environment=environment, notes=tuple(notes))


def _call(call: Call) -> object:
    """Return the function's result, or its error for the caller to raise."""
    try:
        return pkgutil.resolve_name(call.function)(*call.arguments)
    except AutofitError as error:
        return error


def _warm_up(device: Device, job: Job) -> None:
    """Run a toy trial, and count what it leaves as the idle process's.

    Libraries import modules, start threads and load kernels on first use, and no candidate is to blame for that.
    """
    builder_of(job).import_ahead(job.inputs.script)
    toy_job = _toy_job(job, device)
    device.start_counting()
    TrialRunner(device, announce=lambda _: None, read_log=lambda: "").run(toy_job)
    device.start_counting()


def _toy_job(job: Job, device: Device) -> Job:
    """Return a confirmation of a toy model, with the job's kind of trainer and its processes."""
    workload = job.context.workload
    settings = {
        "model": "warm-up",
        "seq": 64,
        "config": _WARM_UP_CONFIG,
        "effective_batch": 2 * workload.processes,
        "processes": workload.processes,
        **workload.trainer_kind.warm_up_settings(),
    }
    toy, model, _ = probe_model(Workload.model_validate(settings), optimizers=())
    model = model.with_optimizers(job.context.model.optimizers)
    context = replace(job.context, workload=toy, model=model, budget_bytes=4 * GIB, allow_spill=False)

    real = job.candidate
    candidate = Candidate(method="lora", adapter_dtype="fp32", micro_batch=2, checkpointing="non-reentrant")
    candidate = candidate.with_knobs(parallel=real.parallel)
    if device.type.context_grows:  # It grows by the kernels that run, so these must be the job's.
        candidate = candidate.with_knobs(dtype=real.dtype, autocast=real.autocast, attention=real.attention)
    return Job(context=context, candidate=candidate, kind="confirmation", scratch=job.scratch / "warm-up")
