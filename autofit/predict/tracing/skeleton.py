"""The user's model on the meta device, cut down to a few layers of each build."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any

from torch import nn

from autofit.hf.attention import force_attention
from autofit.models.layers import find_layers
from autofit.models.weights import build_skeleton
from autofit.predict.trace import LayerState
from autofit.spec.workload import Workload
from autofit.techniques.attention import implementation
from autofit.techniques.method import freeze
from autofit.techniques.quantization import quantizable_weights

COPIES = 6
"""Of each build of layer: the first, the last, and one for each way to checkpoint and to train the others."""
QUANTIZABLE = "quantizable_weights"
"""Marks a module with the names of those, because a rule that counts layers would not hold for the copies."""


class Skeleton:
    """Its lists of layers hold only spare copies, which a trace picks from."""

    def __init__(self, workload: Workload, attention: str) -> None:
        built_with = "eager" if attention == "eager" else None  # The flash-attn package need not be installed.
        options = {"attn_implementation": built_with, "dtype": "float32", "torch_dtype": "float32"}
        self.model = freeze(build_skeleton(workload.model_copy(update={"config": workload.config | options})), workload)
        self.model.float()  # A part may have a dtype of its own.
        for name in quantizable_weights(self.model, workload):
            path, _, own_name = name.rpartition(".")
            attributes = vars(self.model.get_submodule(path))
            attributes[QUANTIZABLE] = (*attributes.get(QUANTIZABLE, ()), own_name)
        configs = {id(config): config for module in self.model.modules() if (config := getattr(module, "config", None))}
        for config in configs.values():
            force_attention(config, implementation(attention))
            config.use_cache = False
        self.layers: list[LayerState] = []
        self.lists: dict[int, str] = {}
        """The name of each stack's list. A layer that is in none is a stack by itself, and is always traced."""
        self.spares: list[tuple[int, int]] = []
        """The stack and the build of each layer that is left."""
        self.settings: dict[tuple[int, int], dict[str, Any]] = {}
        """By stack and build: its entry in each of the configuration's lists that has one for every layer."""
        self._cut(configs)

    def _cut(self, configs: dict[int, Any]) -> None:
        layers = find_layers(self.model)
        homes = {
            layer: name
            for name, module in self.model.named_modules()
            if isinstance(module, nn.ModuleList) and set(module) <= set(layers)
            for layer in module
        }
        fields = vars(self.model.config.get_text_config()).items()
        by_layer = {key: value for key, value in fields if _is_by_layer(key, value, len(layers))}
        settings = {layer: {key: value[at] for key, value in by_layer.items()} for at, layer in enumerate(layers)}
        # Backward stops at the first layer that trains, if the embeddings do not.
        training = itertools.accumulate((any(p.requires_grad for p in each.parameters()) for each in layers), max)
        keys = {
            layer: (repr(settings[layer]), has, *_build_of(layer)) for layer, has in zip(layers, training, strict=True)
        }
        for stack, (home, members) in enumerate(itertools.groupby(layers, lambda layer: homes.get(layer, layer))):
            own = list(members)
            builds: dict[object, list[nn.Module]] = {}
            for layer in own:
                builds.setdefault(keys[layer], []).append(layer)
                self.layers.append(
                    LayerState(stack, list(builds).index(keys[layer]), layer is own[0], layer is own[-1])
                )
            kept = []
            for build, alike in enumerate(builds.values()):
                spares = alike[:COPIES]
                if set(alike) - {own[0], own[-1]}:
                    spares += [copy.deepcopy(alike[0], dict(configs)) for _ in range(COPIES - len(spares))]
                kept += spares
                self.spares += [(stack, build)] * len(spares)
                self.settings[stack, build] = settings[alike[0]]
            if isinstance(home, str):
                self.lists[stack] = home
                fill(self.model.get_submodule(home), kept)


def _is_by_layer(key: str, value: object, layers: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == layers and not key.endswith(("token_id", "architectures"))


def _build_of(layer: nn.Module) -> Iterable[object]:
    """Its weights, and the switches that its code may branch on, such as whether it shares its keys."""
    yield from ((name, weight.shape, weight.requires_grad) for name, weight in layer.named_parameters())
    for module in layer.modules():
        yield from (pair for pair in vars(module).items() if isinstance(pair[1], bool) or pair[0] == QUANTIZABLE)


def fill(home: nn.Module, layers: Iterable[nn.Module]) -> None:
    home._modules = {str(index): layer for index, layer in enumerate(layers)}
