"""The user's model on the meta device, cut down to a few layers of each build."""

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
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
"""How many layers of each build are kept: the first, the last, and one for each way to checkpoint and train others."""
QUANTIZABLE = "quantizable_weights"
"""The attribute that lists a module's quantizable weights. A rule that counts layers would not hold for the copies."""


class Skeleton:
    """A model whose lists of layers hold only spare copies, which a trace picks from.

    A stack is one list of layers, such as an encoder's. Layers of one build have the same shapes and settings.
    """

    def __init__(self, workload: Workload, attention: str) -> None:
        self.model = _build_in_fp32(workload, attention)
        _mark_quantizable(self.model, workload)
        self._configs: dict[int, Any] = {}
        """The configurations of the model's parts, by id. Copies of a layer share them."""
        for module in self.model.modules():
            if config := getattr(module, "config", None):
                self._configs[id(config)] = config
        for config in self._configs.values():
            force_attention(config, implementation(attention))
            config.use_cache = False

        self.layers: list[LayerState] = []
        """Every layer of the whole model."""
        self.lists: dict[int, str] = {}
        """The name of each stack's list. A layer that is in none is a stack by itself, and is always traced."""
        self.spares: list[tuple[int, int]] = []
        """The stack and the build of each layer that is left."""
        self.settings: dict[tuple[int, int], dict[str, Any]] = {}
        """For each stack and build, its entry in those lists of the configuration that have one for every layer."""
        self._cut()

    def _cut(self) -> None:
        layers = find_layers(self.model)
        list_names = _list_names(self.model, layers)
        settings = _settings_by_layer(self.model, layers)
        signatures = {}
        is_reached_by_backward = False  # It stops at the first layer that trains, if the embeddings do not.
        for layer in layers:
            is_reached_by_backward |= any(parameter.requires_grad for parameter in layer.parameters())
            signatures[layer] = (repr(settings[layer]), is_reached_by_backward, *_build_of(layer))

        stacks = itertools.groupby(layers, lambda layer: list_names.get(layer, layer))
        for stack, (list_name, members) in enumerate(stacks):
            kept = self._cut_stack(stack, list(members), signatures, settings)
            if isinstance(list_name, str):
                self.lists[stack] = list_name
                fill(self.model.get_submodule(list_name), kept)

    def _cut_stack(
        self,
        stack: int,
        layers: list[nn.Module],
        signatures: Mapping[nn.Module, object],
        settings: Mapping[nn.Module, dict[str, Any]],
    ) -> list[nn.Module]:
        """Record a stack's layers, and return the spares of each build."""
        first, last = layers[0], layers[-1]
        builds: dict[object, list[nn.Module]] = {}
        for layer in layers:
            builds.setdefault(signatures[layer], []).append(layer)
            build = list(builds).index(signatures[layer])
            self.layers.append(LayerState(stack=stack, build=build, is_first=layer is first, is_last=layer is last))

        kept = []
        for build, alike in enumerate(builds.values()):
            spares = alike[:COPIES]
            if set(alike) - {first, last}:  # A trace has each end once, so those need no copies.
                while len(spares) < COPIES:
                    spares.append(copy.deepcopy(alike[0], memo=dict(self._configs)))
            kept += spares
            self.spares += [(stack, build)] * len(spares)
            self.settings[stack, build] = settings[alike[0]]
        return kept


def fill(module_list: nn.Module, layers: Iterable[nn.Module]) -> None:
    """Replace all that a list of modules holds."""
    module_list._modules = {str(index): layer for index, layer in enumerate(layers)}


def _build_in_fp32(workload: Workload, attention: str) -> Any:
    built_with = "eager" if attention == "eager" else None  # The flash-attn package need not be installed.
    config = workload.config | {"attn_implementation": built_with, "dtype": "float32", "torch_dtype": "float32"}
    model = freeze(build_skeleton(workload.model_copy(update={"config": config})), workload)
    model.float()  # A part may have a dtype of its own.
    return model


def _mark_quantizable(model: Any, workload: Workload) -> None:
    for name in quantizable_weights(model, workload):
        path, _, own_name = name.rpartition(".")
        attributes = vars(model.get_submodule(path))
        attributes[QUANTIZABLE] = (*attributes.get(QUANTIZABLE, ()), own_name)


def _list_names(model: nn.Module, layers: Sequence[nn.Module]) -> dict[nn.Module, str]:
    """Return, for each layer that is in a list of nothing but layers, the name of that list."""
    names = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and set(module) <= set(layers):
            names.update(dict.fromkeys(module, name))
    return names


def _settings_by_layer(model: Any, layers: Sequence[nn.Module]) -> dict[nn.Module, dict[str, Any]]:
    """Return each layer's entries in the lists of the configuration, such as `layer_types`."""
    lists = {}
    for key, value in vars(model.config.get_text_config()).items():
        has_one_for_each = isinstance(value, list | tuple) and len(value) == len(layers)
        if has_one_for_each and not key.endswith(("token_id", "architectures")):
            lists[key] = value
    return {layer: {key: value[index] for key, value in lists.items()} for index, layer in enumerate(layers)}


def _build_of(layer: nn.Module) -> Iterable[object]:
    """Yield a layer's weights, and the switches that its code may branch on, such as whether it shares its keys."""
    for name, weight in layer.named_parameters():
        yield name, weight.shape, weight.requires_grad
    for module in layer.modules():
        for name, value in vars(module).items():
            if isinstance(value, bool) or name == QUANTIZABLE:
                yield name, value
