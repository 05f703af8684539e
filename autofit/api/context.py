"""From what a worker found to the context that trials run in."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from autofit.report.terminal.progress import Progress
from autofit.runner.messages import ProbeResult
from autofit.runner.pool import Runner
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Value


def with_the_host(runner: Runner, probed: ProbeResult, folder: Path | None) -> ProbeResult:
    """Add the room on the disk where a confirmation saves and, on a CPU, the memory that the data will take."""
    disk_bytes = runner.call("autofit.devices.host:free_disk_bytes", folder.absolute() if folder else None)
    device = replace(probed.device, disk_bytes=disk_bytes)
    if not device.type.has_own_memory and probed.workload.trains_on_its_data:
        with Progress().working("weighing the tokenizer and the data"):
            alone = probed.workload.model_copy(update={"processes": 1})
            held = runner.call("autofit.worker.data_memory:data_bytes", alone)
        device = replace(device, context_bytes=held)
    return replace(probed, device=device)


def with_optimizers(runner: Runner, probed: ProbeResult, names: Iterable[Value]) -> ProbeResult:
    """Add what a worker learns of these optimizers. A probe learns only those that are searched by default."""
    missing = probed.model.optimizers_to_learn(names)
    if not missing:
        return probed
    learned = runner.call("autofit.probing.optimizers:learn_optimizers", missing)
    return replace(probed, model=probed.model.with_optimizers(learned))


def search_context(found: ProbeResult, budget_bytes: int, allow_spill: bool) -> SearchContext:
    return SearchContext(
        workload=found.workload.at_its_longest(),
        model=found.model,
        device=found.device,
        budget_bytes=budget_bytes,
        allow_spill=allow_spill,
    )
