"""Finding a model's parts by its structure, whatever the architecture calls them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

LINEAR_TYPES = (nn.Linear, Conv1D)


def find_layers(model: nn.Module) -> list[nn.Module]:
    """Return the repeated blocks that text passes through: an encoder's, then a decoder's."""
    in_towers = {module for tower in find_towers(model).values() for module in tower.modules()}
    modules = [module for module in model.modules() if module not in in_towers]
    if layers := [module for module in modules if isinstance(module, GradientCheckpointingLayer)]:
        return layers
    # Older and custom code has no marker class. Its blocks are the list that holds the most parameters.
    lists = (module for module in modules if isinstance(module, nn.ModuleList))
    return list(max(lists, key=count_parameters, default=[]))


def find_tower_layers(model: nn.Module) -> list[nn.Module]:
    modules = (module for tower in find_towers(model).values() for module in tower.modules())
    return list(dict.fromkeys(module for module in modules if isinstance(module, GradientCheckpointingLayer)))


def find_towers(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by name, the parts of a model that only images or audio pass through, with their projectors."""
    whole = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if whole is None or whole.config.is_encoder_decoder or not whole.config.sub_configs:
        return {}
    towers = _towers_of(whole)
    return {name: module for name, module in model.named_modules() if module in towers and count_parameters(module)}


def _towers_of(whole: PreTrainedModel) -> list[nn.Module]:
    text_config_class = type(whole.config.get_text_config())
    submodels = [module for module in whole.modules() if isinstance(module, PreTrainedModel)]
    if text_config_class is type(whole.config):  # The language model is the whole one, and has the towers inside it.
        return [
            submodel
            for submodel in submodels
            if "text" not in submodel.input_modalities and type(submodel.config) is not text_config_class
        ]
    for submodel in submodels:
        if type(submodel.config) is text_config_class:
            return list(_beside(whole.base_model, {submodel, whole.get_output_embeddings()}))
    return []


def _beside(module: nn.Module, kept: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the largest parts of a module that neither hold nor lie in any of `kept`."""
    if module in kept:
        return
    for child in module.children():
        if kept.isdisjoint(child.modules()):
            yield child
        else:
            yield from _beside(child, kept)


def find_mlps(model: nn.Module) -> list[nn.Module]:
    """Return the layers' dense MLPs, whose classes transformers names alike."""
    parts = (part for layer in find_layers(model) for part in layer.children())
    return [part for part in parts if type(part).__name__.endswith("MLP") and not hasattr(part, "experts")]


def has_frozen_bottom(model: nn.Module) -> bool:
    """Return whether the first layer of a tower is frozen, or that of the text together with the embeddings."""
    for tower in find_towers(model).values():
        first = next((module for module in tower.modules() if isinstance(module, GradientCheckpointingLayer)), None)
        if first is not None and not trains(first):
            return True
    layers = find_layers(model)
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return bool(layers) and not any(map(trains, (layers[0], *embeddings)))


def trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def list_modules(model: nn.Module) -> list[nn.Module]:
    """Return what `model.modules()` yields, in another order, and quickly enough for every pass."""
    modules = [model]
    seen = {id(model), id(None)}  # A child that was removed leaves None.
    for module in modules:
        children: Iterable[Any] = module._modules.values()
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def classifier_heads(model: PreTrainedModel) -> list[nn.Module]:
    """Return the modules that a model which predicts a class has beside its backbone."""
    return [child for child in model.children() if child is not model.base_model]


def weights_of(module: nn.Module) -> list[nn.Parameter]:
    """Return a module's own weights. A LoRA layer's include its adapters, which a lean forward never calls."""
    return list(module.parameters(recurse=hasattr(module, "lora_A")))


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def shape_of(parameter: nn.Parameter) -> torch.Size:
    """Return the shape that a weight has when it is unpacked. One in 4 bits is stored as a column of bytes."""
    quantization = getattr(parameter, "quant_state", None)
    return getattr(quantization, "shape", parameter.shape)


def base_model(model: nn.Module) -> nn.Module:
    """Return the transformers model inside a PeftModel, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
