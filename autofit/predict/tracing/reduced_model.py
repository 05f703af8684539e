"""A skeleton as one candidate loads it, with weightless parameters."""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights

from autofit.hf.models import modules_always_in_fp32, modules_never_in_fp16
from autofit.hf.quantizers import EXPERT_COPIES
from autofit.models.experts import is_packed
from autofit.models.layers import LINEAR_TYPES, base_model, find_layers
from autofit.models.weight_shapes import shapes_of
from autofit.models.weights import DTYPES
from autofit.predict.trace import LayerState, Weight
from autofit.predict.tracing.skeleton import QUANTIZABLE, Skeleton, fill
from autofit.predict.tracing.weightless import weightless_like
from autofit.spec.knobs import Candidate
from autofit.spec.optimizer_facts import WeightShape
from autofit.spec.workload import Workload
from autofit.trainers.supervised import SupervisedBuilder

_QUANTIZATION_BLOCK = 64


class ReducedModel:
    """Holds a few spare layers of each build. `arrange` picks from them, for one trace at a time."""

    def __init__(self, skeleton: Skeleton, workload: Workload, candidate: Candidate) -> None:
        self._skeleton = skeleton
        plain = copy.deepcopy(skeleton.model)
        self._lists = {stack: plain.get_submodule(name) for stack, name in skeleton.lists.items()}
        _cast(plain, DTYPES[candidate.dtype])
        builder = SupervisedBuilder(workload=workload, candidate=candidate, device="cpu", layers=0)
        with torch.device("meta"), no_init_weights():
            if candidate.method == "qlora":
                _quantize(plain, DTYPES[candidate.dtype])
            loaded_bytes = {tensor: tensor.nbytes for tensor in _tensors(plain)}
            self.model = builder.after_loading(plain) if candidate.has_adapters else plain
        self._weights = _make_weightless(self.model, loaded_bytes, workload.load_in_8bit)
        layers = find_layers(self.model)
        self._spares: dict[tuple[int, int], list[nn.Module]] = defaultdict(list)
        """The layers to pick from, by stack and build."""
        for spare, layer in zip(skeleton.spares, layers, strict=True):
            self._spares[spare].append(layer)
        inside = {tensor for layer in layers for tensor in _tensors(layer)}
        self.outer_weights = tuple(self._weights[tensor] for tensor in _tensors(self.model) if tensor not in inside)

    def arrange(self, states: Sequence[LayerState]) -> list[nn.Module]:
        """Leave the model with one layer for each state, and return those layers."""
        spares = {key: iter(layers) for key, layers in self._spares.items()}
        layers = [next(spares[state.stack, state.build]) for state in states]
        listed: list[LayerState] = []
        for stack in self._lists:
            in_stack = [(state, layer) for state, layer in zip(states, layers, strict=True) if state.stack == stack]
            listed += self._fill_list(stack, in_stack)

        # The model's code reads lists such as `layer_types` by a layer's position.
        settings = [self._skeleton.settings[state.stack, state.build] for state in listed]
        if settings:
            config = base_model(self.model).config.get_text_config()
            vars(config).update({key: [each[key] for each in settings] for key in settings[0]})

        for layer, state in zip(layers, states, strict=True):
            for parameter in layer.parameters():
                parameter.requires_grad_(state.trains and self._weights[parameter].is_trainable)
        return layers

    def _fill_list(self, stack: int, layers: list[tuple[LayerState, nn.Module]]) -> list[LayerState]:
        """Put the layers in the stack's list, and return a state for each entry that it then has."""
        real_count = sum(layer.stack == stack for layer in self._skeleton.layers)
        if len(layers) <= real_count:
            fill(self._lists[stack], [layer for _, layer in layers])
            return [state for state, _ in layers]

        # The model's code may have room for only as many layers as it really has, so alike ones share an entry.
        def likeness(pair: tuple[LayerState, nn.Module]) -> tuple[int, bool, bool]:
            state, _ = pair
            return state.build, state.is_first, state.is_last

        entries = []
        states = []
        for _, pairs in itertools.groupby(layers, likeness):
            alike_states, alike = zip(*pairs, strict=True)
            entries.append(alike[0] if len(alike) == 1 else _InTurn(alike))
            states.append(alike_states[0])
        fill(self._lists[stack], entries)
        return states

    def trainable_elements(self) -> dict[tuple[int, int], int]:
        """Return how many parameters train in one layer, by stack and build."""
        counts = {}
        for key, layers in self._spares.items():
            counts[key] = sum(weight.elements for weight in self.weights_of(layers[0]) if weight.is_trainable)
        return counts

    def weights_of(self, layer: nn.Module) -> tuple[Weight, ...]:
        return tuple(self._weights[tensor] for tensor in _tensors(layer))


class _InTurn(nn.Module):
    """Runs several layers of one build in turn, as one entry of the model's list."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def __getattr__(self, name: str) -> Any:
        layers = super().__getattr__("layers")
        return layers if name == "layers" else getattr(layers[0], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for layer in self.layers:
            outputs = layer(*args, **kwargs)
            hidden = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
            if args:
                args = (hidden, *args[1:])
            else:
                kwargs = kwargs | {"hidden_states": hidden}
        return outputs


def _tensors(module: nn.Module) -> Iterable[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Cast the weights as `from_pretrained` does. Buffers stay as they are, as do modules kept in fp32."""
    in_fp32 = modules_always_in_fp32(model)
    if dtype == torch.float16:
        in_fp32 += modules_never_in_fp16(model)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(f".{kept}." in f".{name}." for kept in in_fp32):
            parameter.data = parameter.data.to(dtype)


def _quantize(model: Any, dtype: torch.dtype) -> None:
    """Make the marked weights 4-bit. They stand in for 8-bit ones too, whose products branch on values."""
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
            scales = torch.empty(math.ceil(shape.numel() / _QUANTIZATION_BLOCK))
            state = QuantState(scales, shape, blocksize=_QUANTIZATION_BLOCK, quant_type="nf4", dtype=dtype)
            entries = torch.empty(((shape.numel() + 1) // 2, 1), dtype=torch.uint8)
            module._parameters[name] = Params4bit(entries, quant_state=state, quant_type="nf4", bnb_quantized=True)
        if names and module._parameters.get("bias") is not None:
            module.bias.data = module.bias.data.to(dtype)


def _make_weightless(model: nn.Module, loaded: dict[torch.Tensor, int], is_8bit: bool) -> dict[torch.Tensor, Weight]:
    """Swap every parameter and buffer for a weightless one, and return what each new one stands for."""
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
    return new, Weight(elements=tensor.numel(), sizes=(tensor.nbytes,), is_trainable=tensor.requires_grad, shape=shape)


def _packed(entries: Any, is_8bit: bool) -> tuple[torch.Tensor, Weight]:
    state = entries.quant_state
    elements = state.shape.numel()
    sizes = (entries.nbytes, state.absmax.nbytes)  # Half a byte for each entry, and an fp32 scale for each block.
    if is_8bit:
        sizes = (elements, 4 * state.shape[0])  # A byte for each entry, and an fp32 scale for each row.
    loaded_bytes = elements * state.dtype.itemsize
    if len(state.shape) == 3:  # A layer's experts.
        loaded_bytes *= EXPERT_COPIES

    new = weightless_like(entries)
    new._is_param = True
    new.quant_state = state
    state.absmax = weightless_like(state.absmax)
    return new, Weight(elements=elements, sizes=sizes, is_quantized=True, loaded_bytes=loaded_bytes)
