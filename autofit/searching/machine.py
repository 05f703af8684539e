"""Matching the request to the machine: the memory to search within, and whether to measure here at all."""

import platform

from autofit.devices.types import DeviceFacts
from autofit.errors import BadInput, TooSlowToMeasure
from autofit.predict.formula.pinned import ALL_LENGTHS_FACTOR, pinned_bytes
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.batching import rows_differ
from autofit.spec.settings import Settings
from autofit.values import MIB, format_bytes

MAX_CPU_SECONDS_PER_ROW = 30


def memory_for(settings: Settings, device: DeviceFacts) -> int:
    """Return the memory to search within, headroom included. Refuse more than is free."""
    _check_spilling(settings, device)
    if settings.memory is None:
        return device.available_bytes
    # A card sold as 24 GB offers a little under 24 GiB. Headroom is there to cover such a difference.
    if settings.budget_within(settings.memory) > device.available_bytes:
        free = f"only {format_bytes(device.available_bytes)} is free on {device.name}"
        if device.others_bytes > 256 * MIB:
            free += f", and other processes hold {format_bytes(device.others_bytes)} of it"
            if device.other_processes:
                free += f": {device.other_processes}"
        raise BadInput(f"memory is {format_bytes(settings.memory)}, but {free}. Leave memory out, or give less.")
    return min(settings.memory, device.available_bytes)


def _check_spilling(settings: Settings, device: DeviceFacts) -> None:
    is_wsl = not settings.cluster and "microsoft" in platform.release().lower()
    if settings.allow_spill and device.type.supports("paging") and is_wsl:
        raise BadInput(
            "allow_spill=true cannot work on WSL2, where CUDA does not page optimizer state out to the host. "
            "Leave allow_spill out."
        )


def check_worth_measuring(settings: Settings, space: Space) -> None:
    """Refuse a large model on a CPU that nobody asked for: more likely a mistake than a wish to wait for hours."""
    context = space.context
    if settings.device != "auto" or not context.device.type.is_fallback:
        return
    quickest = min(space.formula.seconds(space.leanest(recipe)).total for recipe in space.workable)
    seconds = quickest / context.workload.effective_batch
    if seconds > MAX_CPU_SECONDS_PER_ROW:
        raise TooSlowToMeasure(
            f"There is no GPU here, and one sequence of model={settings.model} seq={settings.seq} would take about "
            f"{seconds:,.0f} s on this CPU (estimated). Nothing was measured. Run it on a machine with a GPU, "
            "insist with device=cpu, or predict it with `plan`."
        )


def notes_on(winner: Candidate | None, context: SearchContext) -> list[str]:
    """Say what the winner's figures do and do not hold for."""
    if winner is None:
        return []
    notes = []
    experts = context.model.fused_expert_parameters
    if winner.method == "qlora" and experts and not context.model.has_quantizable_experts:
        share = experts / context.model.parameters
        notes.append(f"The fused experts, {share:.0%} of the weights, are not quantized.")
    if pinned := pinned_bytes(winner, context, winner.micro_tokens):
        notes.append(
            f"Offload also pins about {format_bytes(pinned)} of host memory for each card, and up to "
            f"{format_bytes(ALL_LENGTHS_FACTOR * pinned)} if batches differ in length (estimated)."
        )
    if winner.precompute_ref_log_probs:
        epochs = f"{context.workload.passes_over_data:.2g}"
        notes.append(f"The speed includes the reference's one pass over the data, spread over {epochs} epochs.")
    rope_switch = context.workload.rope_switch
    if rope_switch and rows_differ(context.workload) and not context.workload.owner.keeps_loader:
        notes.append(
            f"A row of over {rope_switch:,} tokens changes this model's rope for its whole micro-batch. So the "
            "micro-batch changes the gradient of such steps, which the gradient check's short rows cannot show."
        )
    if variable := context.device.type.peak_variable:
        notes.append(f"On a CPU, this peak holds only with {variable} set, which slows training.")
        if context.workload.weights == "random":
            notes.append("The weights were random. Loading real ones may briefly need their file's size more.")
    return notes
