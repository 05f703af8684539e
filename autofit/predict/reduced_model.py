"""The user's model, cut down to a few layers of each build, with weightless parameters."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights

from autofit.knobs import Candidate
from autofit.predict.trace import LayerState, Weight
from autofit.predict.weightless import weightless_like
from autofit.training.builder import Builder
from autofit.training.knobs.attention import implementation
from autofit.training.knobs.quantization import quantization_options
from autofit.training.layers import base_model, find_layers
from autofit.training.weights import DTYPES, build_skeleton
from autofit.workload.workload import Workload

COPIES = 6
"""Of each build of layer: the first, the last, and one for each way to checkpoint and to train the others."""
_QUANTIZATION_BLOCK = 64


class Skeleton:
    """The model on the meta device. Its lists of layers hold only spare copies, which a trace picks from."""

    def __init__(self, workload: Workload, attention: str) -> None:
        built_with = "eager" if attention == "eager" else None  # The flash-attn package need not be installed.
        options = {"attn_implementation": built_with, "dtype": "float32", "torch_dtype": "float32"}
        self.model = build_skeleton(workload.model_copy(update={"config": workload.config | options}))
        configs = {id(config): config for module in self.model.modules() if (config := getattr(module, "config", None))}
        for config in configs.values():
            config._attn_implementation_internal, config.use_cache = implementation(attention), False
        self.layers: list[LayerState] = []
        self.lists: dict[int, str] = {}
        """The name of each stack's list. A layer that is in none is a stack by itself, and is always traced."""
        self.spares: list[tuple[int, int]] = []
        """The stack and the build of each layer that is left."""
        self.layer_types: dict[tuple[int, int], str] = {}
        self._cut(configs)

    def _cut(self, configs: dict[int, Any]) -> None:
        layers = find_layers(self.model)
        homes = {
            layer: name
            for name, module in self.model.named_modules()
            if isinstance(module, nn.ModuleList) and set(module) <= set(layers)
            for layer in module
        }
        kinds = getattr(self.model.config.get_text_config(), "layer_types", None) or ()
        kind_of = dict(zip(layers, kinds, strict=True)) if len(kinds) == len(layers) else {}
        for stack, (home, members) in enumerate(itertools.groupby(layers, lambda layer: homes.get(layer, layer))):
            own = list(members)
            builds: dict[object, list[nn.Module]] = {}
            for layer in own:
                key = kind_of.get(layer), tuple((name, weight.shape) for name, weight in layer.named_parameters())
                builds.setdefault(key, []).append(layer)
                self.layers.append(LayerState(stack, list(builds).index(key), layer is own[0], layer is own[-1]))
            kept = []
            for build, alike in enumerate(builds.values()):
                spares = alike[:COPIES]
                if set(alike) - {own[0], own[-1]}:
                    spares += [copy.deepcopy(alike[0], dict(configs)) for _ in range(COPIES - len(spares))]
                kept += spares
                self.spares += [(stack, build)] * len(spares)
                self.layer_types |= {(stack, build): kind_of[alike[0]]} if kind_of else {}
            if isinstance(home, str):
                self.lists[stack] = home
                _fill(self.model.get_submodule(home), kept)
        config = self.model.config.get_text_config()
        if vars(config).get("num_hidden_layers"):  # Some models run only this many of their list.
            config.num_hidden_layers = max(config.num_hidden_layers, len(self.spares))


class ReducedModel:
    """One way of loading the model. `arrange` readies it for a trace."""

    def __init__(self, skeleton: Skeleton, workload: Workload, candidate: Candidate) -> None:
        self._skeleton = skeleton
        plain = copy.deepcopy(skeleton.model)
        self._lists = {stack: plain.get_submodule(name) for stack, name in skeleton.lists.items()}
        _cast(plain, DTYPES[candidate.dtype])
        builder = Builder(workload=workload, candidate=candidate, device="cpu", layers=0)
        with torch.device("meta"), no_init_weights():
            if candidate.method == "qlora":
                _quantize(plain, builder)
            loaded = {tensor: tensor.nbytes for tensor in _tensors(plain)}
            self.model = builder.after_loading(plain) if candidate.has_adapters else plain
        self._weights = _make_weightless(self.model, loaded)
        layers = find_layers(self.model)
        self._spares: dict[tuple[int, int], list[nn.Module]] = defaultdict(list)
        for spare, layer in zip(skeleton.spares, layers, strict=True):
            self._spares[spare].append(layer)
        inside = {tensor for layer in layers for tensor in _tensors(layer)}
        self.outer_weights = tuple(self._weights[tensor] for tensor in _tensors(self.model) if tensor not in inside)

    def arrange(self, states: Sequence[LayerState]) -> list[nn.Module]:
        """Leaves the model with one layer for each state, and returns those."""
        spares = {key: iter(layers) for key, layers in self._spares.items()}
        layers = [next(spares[state.stack, state.build]) for state in states]
        for stack, home in self._lists.items():
            _fill(home, (layer for layer, state in zip(layers, states, strict=True) if state.stack == stack))
        if kinds := self._skeleton.layer_types:
            config = base_model(self.model).config.get_text_config()
            config.layer_types = [kinds[state.stack, state.build] for state in states]
        for layer, state in zip(layers, states, strict=True):
            for parameter in layer.parameters():
                parameter.requires_grad_(state.trains and self._weights[parameter].is_trainable)
        return layers

    def trainable_elements(self) -> dict[tuple[int, int], int]:
        weights = {key: self.weights_of(layers[0]) for key, layers in self._spares.items()}
        return {key: sum(weight.elements for weight in own if weight.is_trainable) for key, own in weights.items()}

    def weights_of(self, layer: nn.Module) -> tuple[Weight, ...]:
        return tuple(self._weights[tensor] for tensor in _tensors(layer))


def _tensors(module: nn.Module) -> Iterable[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _fill(home: nn.Module, layers: Iterable[nn.Module]) -> None:
    home._modules = {str(index): layer for index, layer in enumerate(layers)}


def _cast(model: Any, dtype: torch.dtype) -> None:
    """As `from_pretrained` does: buffers stay as they are, and so do the modules that the model names."""
    in_fp32 = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    in_fp32 += (getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else ()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(f".{kept}." in f".{name}." for kept in in_fp32):
            parameter.data = parameter.data.to(dtype)


def _quantize(model: Any, builder: Builder) -> None:
    from transformers.integrations.bitsandbytes import replace_with_bnb_linear
    from transformers.quantizers.base import get_keys_to_not_convert

    config = transformers.BitsAndBytesConfig(**quantization_options(builder))
    skipped = config.llm_int8_skip_modules or get_keys_to_not_convert(model)
    replace_with_bnb_linear(model, [*skipped, *(getattr(model, "_keep_in_fp32_modules", None) or ())], config)
    model.is_loaded_in_4bit = True
    for module in filter(_is_quantized, model.modules()):
        if module.bias is not None:
            module.bias.data = module.bias.data.to(config.bnb_4bit_compute_dtype)


def _is_quantized(module: nn.Module) -> bool:
    return type(getattr(module, "weight", None)).__name__ == "Params4bit" and "weight" in module._parameters


def _make_weightless(model: nn.Module, loaded: dict[torch.Tensor, int]) -> dict[torch.Tensor, Weight]:
    """Swaps every parameter and buffer. Returns what each new one stands for."""
    swapped: dict[torch.Tensor, torch.Tensor] = {}
    weights: dict[torch.Tensor, Weight] = {}
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for module in model.modules():
        packed = module.weight if _is_quantized(module) else None
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is None:
                    continue
                if tensor not in swapped:
                    new, weight = _packed(module) if tensor is packed else _plain(tensor, tensor in embeddings)
                    weights[new] = weight._replace(loaded_bytes=weight.loaded_bytes or loaded.get(tensor, 0))
                    swapped[tensor] = new
                table[name] = swapped[tensor]
    return weights


def _plain(tensor: torch.Tensor, is_embedding: bool) -> tuple[torch.Tensor, Weight]:
    new = weightless_like(tensor, keeps_value=not tensor.is_meta).requires_grad_(tensor.requires_grad)
    new._is_param = isinstance(tensor, nn.Parameter)
    return new, Weight(tensor.numel(), (tensor.nbytes,), tensor.requires_grad, is_embedding)


def _packed(module: Any) -> tuple[torch.Tensor, Weight]:
    """NF4: half a byte for each entry, and an fp32 scale for each block."""
    from bitsandbytes.functional import QuantState

    shape = torch.Size((module.out_features, module.in_features))
    entries = torch.empty(((shape.numel() + 1) // 2, 1), dtype=torch.uint8, device="meta")
    scales = torch.empty(-(-shape.numel() // _QUANTIZATION_BLOCK), device="meta")
    new = weightless_like(entries)
    new._is_param = True
    new.quant_state = QuantState(
        weightless_like(scales), shape, blocksize=_QUANTIZATION_BLOCK, quant_type="nf4", dtype=module.compute_dtype
    )
    unpacked = shape.numel() * module.compute_dtype.itemsize
    return new, Weight(shape.numel(), (entries.nbytes, scales.nbytes), is_quantized=True, loaded_bytes=unpacked)
