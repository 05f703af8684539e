"""A skeleton as one candidate loads it, with weightless parameters."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights

from autofit.models.experts import is_packed
from autofit.models.layers import LINEAR_TYPES, base_model, find_layers
from autofit.models.quantizer import EXPERT_COPIES
from autofit.models.weight_shapes import shapes_of
from autofit.models.weights import DTYPES
from autofit.predict.trace import LayerState, Weight
from autofit.predict.tracing.skeleton import QUANTIZABLE, Skeleton, fill
from autofit.predict.tracing.weightless import weightless_like
from autofit.spec.knobs import Candidate
from autofit.spec.optimizer_facts import WeightShape
from autofit.spec.workload import Workload
from autofit.trainers.builder import Builder

_QUANTIZATION_BLOCK = 64


class ReducedModel:
    """`arrange` readies it for a trace."""

    def __init__(self, skeleton: Skeleton, workload: Workload, candidate: Candidate) -> None:
        self._skeleton = skeleton
        plain = copy.deepcopy(skeleton.model)
        self._lists = {stack: plain.get_submodule(name) for stack, name in skeleton.lists.items()}
        _cast(plain, DTYPES[candidate.dtype])
        builder = Builder(workload=workload, candidate=candidate, device="cpu", layers=0)
        with torch.device("meta"), no_init_weights():
            if candidate.method == "qlora":
                _quantize(plain, DTYPES[candidate.dtype])
            loaded = {tensor: tensor.nbytes for tensor in _tensors(plain)}
            self.model = builder.after_loading(plain) if candidate.has_adapters else plain
        self._weights = _make_weightless(self.model, loaded, workload.load_in_8bit)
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
        places: list[LayerState] = []
        for stack, home in self._lists.items():
            own = [(state, layer) for state, layer in zip(states, layers, strict=True) if state.stack == stack]
            # The model's code may have room for only as many layers as it really has.
            groups = [[pair] for pair in own]
            if len(own) > sum(layer.stack == stack for layer in self._skeleton.layers):
                groups = [list(alike) for _, alike in itertools.groupby(own, lambda pair: pair[0][:4])]
            fill(home, (_InTurn([layer for _, layer in group]) if group[1:] else group[0][1] for group in groups))
            places += [group[0][0] for group in groups]
        settings = [self._skeleton.settings[state.stack, state.build] for state in places]
        config = base_model(self.model).config.get_text_config()
        vars(config).update({key: [each[key] for each in settings] for key in (settings or [{}])[0]})
        for layer, state in zip(layers, states, strict=True):
            for parameter in layer.parameters():
                parameter.requires_grad_(state.trains and self._weights[parameter].is_trainable)
        return layers

    def trainable_elements(self) -> dict[tuple[int, int], int]:
        weights = {key: self.weights_of(layers[0]) for key, layers in self._spares.items()}
        return {key: sum(weight.elements for weight in own if weight.is_trainable) for key, own in weights.items()}

    def weights_of(self, layer: nn.Module) -> tuple[Weight, ...]:
        return tuple(self._weights[tensor] for tensor in _tensors(layer))


class _InTurn(nn.Module):
    """Layers of one build, in one place of the model's list."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def __getattr__(self, name: str) -> Any:
        layers = super().__getattr__("layers")
        return layers if name == "layers" else getattr(layers[0], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for layer in self.layers:
            outputs = layer(*args, **kwargs)
            hidden = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
            args, kwargs = ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})
        return outputs


def _tensors(module: nn.Module) -> Iterable[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _cast(model: Any, dtype: torch.dtype) -> None:
    """As `from_pretrained` does: buffers stay as they are, and so do the modules that the model names."""
    in_fp32 = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    in_fp32 += (getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else ()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(f".{kept}." in f".{name}." for kept in in_fp32):
            parameter.data = parameter.data.to(dtype)


def _quantize(model: Any, dtype: torch.dtype) -> None:
    """8-bit products branch on their values, so 4-bit ones stand in for them."""
    from bitsandbytes.functional import QuantState
    from bitsandbytes.nn import Params4bit
    from transformers.integrations.bitsandbytes import replace_with_bnb_linear

    marks = {path: vars(module).get(QUANTIZABLE, ()) for path, module in model.named_modules()}
    skipped = [path for path, module in model.named_modules() if isinstance(module, LINEAR_TYPES) and not marks[path]]
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    replace_with_bnb_linear(model, skipped, config)
    model.is_loaded_in_4bit = True
    for path, names in marks.items():
        module = model.get_submodule(path)
        for name in names:
            shape = module._parameters[name].shape
            scales = torch.empty(-(-shape.numel() // _QUANTIZATION_BLOCK))
            state = QuantState(scales, shape, blocksize=_QUANTIZATION_BLOCK, quant_type="nf4", dtype=dtype)
            entries = torch.empty(((shape.numel() + 1) // 2, 1), dtype=torch.uint8)
            module._parameters[name] = Params4bit(entries, quant_state=state, quant_type="nf4", bnb_quantized=True)
        if names and module._parameters.get("bias") is not None:
            module.bias.data = module.bias.data.to(dtype)


def _make_weightless(model: nn.Module, loaded: dict[torch.Tensor, int], is_8bit: bool) -> dict[torch.Tensor, Weight]:
    """Swaps every parameter and buffer. Returns what each new one stands for."""
    swapped: dict[torch.Tensor, torch.Tensor] = {}
    weights: dict[torch.Tensor, Weight] = {}
    shapes = shapes_of(model)
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is None:
                    continue
                if tensor not in swapped:
                    new, weight = _packed(tensor, is_8bit) if is_packed(tensor) else _plain(tensor, shapes.get(tensor))
                    weights[new] = weight._replace(loaded_bytes=weight.loaded_bytes or loaded.get(tensor, 0))
                    swapped[tensor] = new
                table[name] = swapped[tensor]
    return weights


def _plain(tensor: torch.Tensor, shape: WeightShape | None) -> tuple[torch.Tensor, Weight]:
    new = weightless_like(tensor, keeps_value=not tensor.is_meta).requires_grad_(tensor.requires_grad)
    new._is_param = isinstance(tensor, nn.Parameter)
    return new, Weight(tensor.numel(), (tensor.nbytes,), tensor.requires_grad, shape)


def _packed(entries: Any, is_8bit: bool) -> tuple[torch.Tensor, Weight]:
    """NF4 has half a byte for each entry and an fp32 scale for each block. 8 bits have a scale for each row."""
    new, state = weightless_like(entries), entries.quant_state
    sizes = (state.shape.numel(), 4 * state.shape[0]) if is_8bit else (entries.nbytes, state.absmax.nbytes)
    new._is_param, new.quant_state, state.absmax = True, state, weightless_like(state.absmax)
    unpacked = state.shape.numel() * state.dtype.itemsize * (EXPERT_COPIES if len(state.shape) == 3 else 1)
    return new, Weight(state.shape.numel(), sizes, is_quantized=True, loaded_bytes=unpacked)
