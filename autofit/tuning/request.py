"""What tuning may search: only what a user's own arguments can change, and by default only what is exact."""

import math
from collections.abc import Mapping

from autofit.errors import BadInput
from autofit.spec.knobs import ANY, KNOBS, Candidate, Choices, Value
from autofit.spec.knobs.checkpointing import CheckpointTowerLayers
from autofit.spec.knobs.request import Request, read_keys, refuse_unmeasurable_values, request_for
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload
from autofit.values import format_setting

_TOWER = CheckpointTowerLayers.name
TUNED_KNOBS = [name for name, knob in KNOBS.items() if knob.is_tuned]
TUNED_SETTINGS = {
    *("seq", "target_seq", "effective_batch", "task", "data", "eval_data", "subset", "split", "columns"),
    *("rows", "epochs", "price"),
    *("device", "memory", "headroom", "allow_spill"),
    *("prefer", "sampler", "time", "trials", "frontier_trials", "out", "seed"),
}


def read_tuning_keys(given: Mapping[str, object], device: str) -> tuple[Settings, Choices]:
    """Split the caller's keywords into settings, and the values that they list for knobs."""
    read = read_keys(given)
    for key in read:
        if key not in TUNED_SETTINGS and key not in TUNED_KNOBS:
            raise BadInput(
                f"Tuning keeps your model and trainer as they are, so it takes no {key}. autofit.search does."
            )
    if read.get("device", "auto") not in ("auto", device, f"{device}:0"):
        raise BadInput(f"device={read['device']}, but your arguments train on {device}. Leave device out.")
    read["device"] = device
    settings = Settings(**{key: value for key, value in read.items() if key in TUNED_SETTINGS})
    listed = {key: value for key, value in read.items() if key in KNOBS}
    refuse_unmeasurable_values(listed)
    return settings, listed


def refuse_values_needing_trainer(given: Mapping[str, object]) -> None:
    """Refuse what `tune` could not hand back, since it returns only arguments."""
    for name, listed in read_keys(given).items():
        if name in KNOBS and (needing := KNOBS[name].values_needing_trainer(listed)):
            raise BadInput(f"Arguments cannot say {format_setting(name, needing[0])}. Use autofit.tune_trainer.")


def tuning_request(
    settings: Settings,
    listed: Choices,
    own: Candidate,
    workload: Workload,
    *,
    layers: int,
    any_layers: bool,
    checkpoints_anyway: bool,
    tower_layers: int = 0,
    can_precompute: bool = False,
    has_frozen_bottom: bool = False,
    generates: bool = False,
) -> Request:
    """Return the request that tunes the user's `own` candidate, within the values that they have `listed`.

    `any_layers` is whether a callback can go with the arguments, which alone checkpoint only every n-th layer.
    `tower_layers` counts the layers of a tower that trains.
    """
    fixed = workload.owner.fixed_knobs
    at_stock = _knobs_that_stay_at_stock(workload)
    _refuse_unchangeable(listed, fixed, at_stock)
    named: Choices = {"optim": (own.optim,), "autocast": (own.autocast,)} | listed
    # Any of LISA's draws may hold the lowest layer, so its trials must fit a whole backward pass.
    can_trim = has_frozen_bottom and workload.owner.can_carry(KNOBS["backward"]) and not own.lisa_layers
    exists = {"precompute_ref_log_probs": can_precompute, _TOWER: bool(tower_layers), "backward": can_trim}
    exists["generation_batch"] = generates
    choices = request_for(settings, named, exists).choices

    if tower_layers:
        choices[_TOWER] = CheckpointTowerLayers.depths(choices[_TOWER], tower_layers)
        own = own.with_knobs(checkpoint_tower_layers=0 if own.checkpointing == "none" else tower_layers)
    own = own.with_knobs(precompute_ref_log_probs=False if can_precompute else None)
    own = own.with_knobs(backward="whole" if can_trim else None)
    own = own.with_knobs(generation_batch=KNOBS["generation_batch"].stock if generates else None)
    choices.update(at_stock)
    choices.update({knob: (value,) for knob, value in fixed.items() if value is not None})
    names_split = "micro_batch" in listed or "accumulation" in listed
    if workload.data and not names_split:
        rows = max(workload.data.rows, 1)
        sizes = choices["micro_batch"]
        choices["micro_batch"] = tuple(size for size in sizes if int(size) <= rows or size == own.micro_batch)
    if workload.trainer_kind.keeps_batches_whole:
        choices |= {"micro_batch": (own.micro_batch,), "share_prefixes": (False,)}
    if checkpoints_anyway:
        if listed.get("checkpointing") == ("none",):
            raise BadInput("Checkpointing is on in the model itself. Call model.gradient_checkpointing_disable().")
        choices["checkpointing"] = tuple(mode for mode in choices["checkpointing"] if mode != "none")
    if not any_layers:
        choices["checkpoint_layers"] = _within_arguments(choices["checkpoint_layers"], layers, workload)

    is_same_batch = own.micro_batch * own.accumulation == workload.process_batch
    return Request(settings=settings, named=named, choices=choices, own=own if is_same_batch else None)


def _knobs_that_stay_at_stock(workload: Workload) -> Choices:
    """Return the stock value of each knob that needs a trainer, where the user has given only arguments."""
    return {
        name: (knob.stock,)
        for name, knob in KNOBS.items()
        if knob.needs_trainer and not (knob.is_for or workload.owner.can_carry(knob))
    }


def _refuse_unchangeable(listed: Choices, fixed: Mapping[str, object], at_stock: Choices) -> None:
    for knob, values in listed.items():
        if knob in fixed and values != (fixed[knob],):
            raise BadInput(
                f"{format_setting(knob, values)} cannot change a trainer that is already built with "
                "another. Call autofit.tune before you build it."
            )
    for knob, values in listed.items():
        if knob not in fixed and knob in at_stock and values != at_stock[knob]:
            raise BadInput(f"Arguments cannot say {format_setting(knob, values)}. Use autofit.tune_trainer.")


def _within_arguments(wanted: tuple[Value, ...], layers: int, workload: Workload) -> tuple[Value, ...]:
    """Return the wanted counts of checkpointed layers. Refuse one that every n-th layer does not come to."""
    possible: list[Value] = ["all"]
    if workload.has_uniform_layers:
        possible += dict.fromkeys(math.ceil(layers / stride) for stride in range(2, layers + 1))
    if ANY in wanted:
        return tuple(possible)
    for count in wanted:
        if count not in (*possible, 0, layers):
            raise BadInput(
                f"Arguments cannot checkpoint {count} of {layers} layers. "
                f"Use {format_setting('checkpoint_layers', possible)}, or autofit.tune_trainer."
            )
    return wanted
