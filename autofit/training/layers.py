"""Finding a model's repeated blocks, whatever the architecture calls them."""

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

LINEAR_TYPES = (nn.Linear, Conv1D)


def find_layers(model: nn.Module) -> list[nn.Module]:
    """In the order that `every_n_layers` counts them: an encoder's, then a decoder's."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if layers:
        return layers
    # Older and custom code has no marker class. Its blocks are the list that holds the most parameters.
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return list(max(lists, key=count_parameters, default=[]))


def find_mlps(model: nn.Module) -> list[nn.Module]:
    """The layers' own dense ones, which transformers names alike."""
    parts = (part for layer in find_layers(model) for part in layer.children())
    return [part for part in parts if type(part).__name__.endswith("MLP") and not hasattr(part, "experts")]


def weights_of(module: nn.Module) -> list[nn.Parameter]:
    """Its own, and a LoRA layer's adapters, which a lean forward uses without calling them."""
    return list(module.parameters(recurse=hasattr(module, "lora_A")))


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def base_model(model: nn.Module) -> nn.Module:
    """The transformers model inside a PeftModel, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
