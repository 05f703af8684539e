"""The lines that a search opens with: what it measures, and on what."""

from autofit.records.run import Run
from autofit.spec.facts import SearchContext
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload
from autofit.values import format_bytes


def model_line(workload: Workload, context: SearchContext) -> str:
    count = context.model.parameters
    size = f"{count / 1e9:.2f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"
    line = f"{workload.model}: {context.model.architecture}, {size} parameters, {workload.weights} weights"
    if workload.weights == "random":
        line += " in place of the real ones"
    return line


def work_line(workload: Workload, settings: Settings) -> str:
    lengths = f"rows of up to {workload.seq} tokens" if workload.data else f"rows of {workload.seq} tokens"
    if workload.trainer_kind.generates:
        lengths += f", the last {workload.target_seq} generated"
    elif workload.target_seq:
        lengths += f", {workload.target_seq} target tokens"
        if settings.target_seq is None:
            lengths += " (assumed)"
    batch = f"effective batch of {workload.effective_batch} {workload.trainer_kind.row_noun}s a step"
    if "effective_batch" not in settings.model_fields_set:
        batch += " (assumed)"
    parts = [workload.task, lengths, batch]
    if workload.owner.trainer_class or workload.trainer_kind.libraries:  # The stock Trainer goes without saying.
        parts.append(workload.trainer_class)
    return ", ".join(filter(None, parts))


def device_line(context: SearchContext) -> str:
    device = context.device
    line = device.name
    if device.name.lower() != device.kind:
        line += f" ({device.kind})"
    if device.context_bytes:
        line += f", {format_bytes(device.context_bytes)} for {device.type.context_purpose}"
    if device.others_bytes:
        line += f", {format_bytes(device.others_bytes)} held by other processes"
    return line


def budget_line(run: Run, settings: Settings) -> str:
    memory = format_bytes(run.memory_bytes or 0)
    if settings.memory is None:
        memory += " free"
    line = f"{format_bytes(run.budget_bytes)}: {memory}, less headroom for safety"
    if run.workload.processes > 1:
        line += f", for each of {run.workload.processes} processes"
    return line


def skipped_lines(run: Run, missed: list[str]) -> list[str]:
    """Return what the search leaves out. `missed` are the lines of `run.left_out` that are worth showing in full."""
    if run.workload.owner.fixed_knobs:
        return []  # The user chose what is left out.
    if len(missed) < len(run.left_out):
        return [*missed, "settings that cannot work or gain here; the report of `autofit show` says why"]
    return missed
