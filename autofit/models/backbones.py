"""Finding a model's backbones: the innermost transformers models that hold its layers, below any head or loss."""

import inspect

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import PreTrainedModel

from autofit.hf.origin import is_library_code
from autofit.models.hooks import has_users_hooks_inside
from autofit.models.layers import find_layers
from autofit.models.patching import is_patchable


def find_backbones(model: nn.Module) -> list[PreTrainedModel]:
    """Return the backbones whose rows can run apart. An encoder-decoder has two, and a user's module any number."""
    layers = set(find_layers(model))
    holder_of = {}
    for module in model.modules():  # An inner model comes after the one around it, and replaces it here.
        if isinstance(module, PreTrainedModel):
            holder_of.update(dict.fromkeys(filter(layers.__contains__, module.modules()), module))
    return [holder for holder in dict.fromkeys(holder_of.values()) if _can_run_rows_apart(holder)]


def find_whole_backbones(model: nn.Module) -> list[tuple[PreTrainedModel, nn.Module | None]]:
    """Return the outermost models that have no head, each with the language model's head above it, if there is one.

    Such a model takes the batch's own ids and mask, also where an inner one holds the layers.
    """
    if isinstance(model, PreTrainedModel) and model.config.is_encoder_decoder:
        return []
    if isinstance(model, PreTrainedModel) and model.base_model is model and _can_run_rows_apart(model):
        return [(model, None)]
    found = [each for child in model.children() for each in find_whole_backbones(child)]
    if isinstance(model, PreTrainedModel):
        return [(backbone, head or model.get_output_embeddings()) for backbone, head in found]
    return found


def argument_names(backbone: nn.Module) -> list[str]:
    """Name the arguments that a backbone takes by position."""
    _, *parameters = inspect.signature(type(backbone).forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def has_users_code_inside(backbone: nn.Module) -> bool:
    """Whether a part of the backbone has a hook or a forward of the user's, which must see the whole batch."""
    forwards = (part.forward for part in backbone.modules() if part is not backbone)
    has_own_forward = not all(is_library_code(forward) or _is_from_a_checkpoint(forward) for forward in forwards)
    return has_own_forward or has_users_hooks_inside(backbone)


def _is_from_a_checkpoint(forward: object) -> bool:
    return str(getattr(forward, "__module__", "")).startswith("transformers_modules.")


def _can_run_rows_apart(model: PreTrainedModel) -> bool:
    forward = type(model).forward
    has_library_forward = forward.__module__.startswith("transformers.") or _is_from_a_checkpoint(forward)
    has_head = model.get_output_embeddings() is not None
    mixes_rows = any(isinstance(module, _BatchNorm) for module in model.modules())
    return has_library_forward and is_patchable(model) and not has_head and not mixes_rows
