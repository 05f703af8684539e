"""From what a worker found to the context that trials run in."""

from dataclasses import replace
from pathlib import Path

from autofit.report.terminal.progress import Progress
from autofit.runner.messages import ProbeResult
from autofit.runner.pool import Runner
from autofit.spec.facts import SearchContext


def with_the_host(runner: Runner, probed: ProbeResult, folder: Path | None) -> ProbeResult:
    """Adds the room on the disk where a confirmation saves and, on a CPU, the memory that the data will take."""
    device = replace(
        probed.device, disk_bytes=runner.call("autofit.devices.host:free_disk_bytes", folder and folder.absolute())
    )
    if not device.type.has_own_memory and probed.workload.trains_on_its_data:
        with Progress().working("weighing the tokenizer and the data"):
            alone = probed.workload.model_copy(update={"processes": 1})
            held = runner.call("autofit.worker.data_memory:data_bytes", alone)
        device = replace(device, context_bytes=held)
    return replace(probed, device=device)


def search_context(found: ProbeResult, budget_bytes: int, allow_spill: bool) -> SearchContext:
    return SearchContext(
        workload=found.workload.at_its_longest(),
        model=found.model,
        device=found.device,
        budget_bytes=budget_bytes,
        allow_spill=allow_spill,
    )
