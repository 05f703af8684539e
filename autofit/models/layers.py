"""Finding a model's parts by its structure, whatever the architecture calls them."""

from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

LINEAR_TYPES = (nn.Linear, Conv1D)


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks that text passes through: an encoder's, then a decoder's."""
    in_towers = {module for tower in find_towers(model).values() for module in tower.modules()}
    modules = [module for module in model.modules() if module not in in_towers]
    if layers := [module for module in modules if isinstance(module, GradientCheckpointingLayer)]:
        return layers
    # Older and custom code has no marker class. Its blocks are the list that holds the most parameters.
    lists = (module for module in modules if isinstance(module, nn.ModuleList))
    return list(max(lists, key=count_parameters, default=[]))


def layers_as_counted(model: nn.Module, count: int) -> list[nn.Module]:
    """A run that version 0.2.0 saved numbers a tower's layers too."""
    marked = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return marked if marked and len(marked) == count else find_layers(model)


def find_tower_layers(model: nn.Module) -> list[nn.Module]:
    modules = (module for tower in find_towers(model).values() for module in tower.modules())
    return list(dict.fromkeys(module for module in modules if isinstance(module, GradientCheckpointingLayer)))


def find_towers(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the parts of a multimodal model that only images or audio pass through, with their projectors."""
    whole = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if whole is None or whole.config.is_encoder_decoder or not whole.config.sub_configs:
        return {}
    text = type(whole.config.get_text_config())
    inner = [module for module in whole.modules() if isinstance(module, PreTrainedModel)]
    if text is type(whole.config):
        towers = [
            module for module in inner if "text" not in module.input_modalities and type(module.config) is not text
        ]
    elif language := next((module for module in inner if type(module.config) is text), None):
        towers = list(_beside(whole.base_model, {language, whole.get_output_embeddings()}))
    else:
        return {}
    return {name: module for name, module in model.named_modules() if module in towers and count_parameters(module)}


def _beside(module: nn.Module, kept: set[nn.Module]) -> Iterator[nn.Module]:
    for child in () if module in kept else module.children():
        yield from [child] if kept.isdisjoint(child.modules()) else _beside(child, kept)


def find_mlps(model: nn.Module) -> list[nn.Module]:
    """The layers' own dense ones, which transformers names alike."""
    parts = (part for layer in find_layers(model) for part in layer.children())
    return [part for part in parts if type(part).__name__.endswith("MLP") and not hasattr(part, "experts")]


def weights_of(module: nn.Module) -> list[nn.Parameter]:
    """Its own, and a LoRA layer's adapters, which a lean forward uses without calling them."""
    return list(module.parameters(recurse=hasattr(module, "lora_A")))


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def shape_of(parameter: nn.Parameter) -> torch.Size:
    """A 4-bit weight is stored as a column of bytes."""
    return getattr(getattr(parameter, "quant_state", None), "shape", parameter.shape)


def base_model(model: nn.Module) -> nn.Module:
    """The transformers model inside a PeftModel, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
