"""Finding a model's backbones: the innermost transformers models that hold its layers, below any head or loss."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import PreTrainedModel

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


def _can_run_rows_apart(model: PreTrainedModel) -> bool:
    # A checkpoint's own code is in the package transformers_modules.
    has_library_forward = type(model).forward.__module__.startswith(("transformers.", "transformers_modules."))
    has_head = model.get_output_embeddings() is not None
    mixes_rows = any(isinstance(module, _BatchNorm) for module in model.modules())
    return has_library_forward and is_patchable(model) and not has_head and not mixes_rows
