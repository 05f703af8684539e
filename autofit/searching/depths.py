"""The numbers of checkpointed layers that a search tries on its model, and the modes of checkpointing to match."""

from autofit.errors import BadInput
from autofit.spec.facts import ModelFacts
from autofit.spec.knobs import ANY, Choices, Value
from autofit.values import format_setting


def checkpointing_choices(choices: Choices, named: Choices, model: ModelFacts) -> Choices:
    """Return the values of `checkpoint_layers` and `checkpointing`. `named` holds the knobs that the user gave."""
    given = choices["checkpoint_layers"]
    depths = _depths(given, model, was_named="checkpoint_layers" in named)
    modes = choices["checkpointing"]
    if not depths:
        modes = tuple(mode for mode in modes if mode == "none")
    if _asks_for_checkpointing(given, named):
        modes = tuple(mode for mode in modes if mode != "none")
    if not modes:
        given_modes = format_setting("checkpointing", choices["checkpointing"])
        given_depths = format_setting("checkpoint_layers", given)
        raise BadInput(f"{given_modes} and {given_depths} contradict each other. Change one.")
    return {"checkpoint_layers": depths, "checkpointing": modes}


def _depths(given: tuple[Value, ...], model: ModelFacts, *, was_named: bool) -> tuple[Value, ...]:
    """Turn `any`, `all` and counts into this model's depths, the most layers first. 0 is left to the mode `none`."""
    layers = len(model.layers)
    partial = range(1, layers) if model.can_checkpoint_single_layers else range(0)
    if "all" in given:
        given = (*given, layers)
    counts = {int(value) for value in given if value not in (ANY, "all")}
    if was_named and (wrong := counts - {0, layers, *partial}):
        limit = f"has {layers} layers" if max(wrong) > layers else "checkpoints all its layers or none"
        raise BadInput(f"checkpoint_layers={max(wrong)}, but the model {limit}. Use checkpoint_layers=all.")
    depths = tuple(count for count in reversed(partial) if ANY in given or count in counts)
    if ANY in given or "all" in given or max(counts) >= max(layers, 1):
        return ("all", *depths)
    return depths


def _asks_for_checkpointing(depths: tuple[Value, ...], named: Choices) -> bool:
    """Return whether the user named a number of layers, or a way to keep them, without allowing `none` too."""
    if "none" in named.get("checkpointing", ()):
        return False
    names_layers = "checkpoint_layers" in named and ANY not in depths and 0 not in depths
    names_offload = named.get("offload") == (True,)
    names_recompute = "recompute" in named and "layer" not in named["recompute"]
    return names_layers or names_offload or names_recompute
