"""Checkpointing that computes only part of a layer again. Each function stands in for torch's `checkpoint`.

torch's selective checkpointing sends every operation through Python's dispatcher, twice, which costs all that it saves.
These watch torch's functions instead, and `pointwise` never runs the layer again.
"""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

Checkpoint = Callable[..., Any]

NON_REENTRANT = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)

COUNTS: collections.Counter[str | None] = collections.Counter()
"""How often each mode has done its work in backward, for a trial's audit."""

_CASTS = {Tensor.to, Tensor.float, Tensor.type_as}
_POINTWISE = _CASTS | {
    *(Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul, torch.square, Tensor.square),
    *(functional.silu, functional.gelu, functional.layer_norm, functional.rms_norm),
}
"""Each holds no more in its inputs than in its output. A sum would hold both of its terms."""


def checkpoint_for(recompute: str | None, whole_layer: Checkpoint) -> Checkpoint:
    if recompute == "except-attention":
        return functools.partial(whole_layer, context_fn=_keeping_attention)
    return _recomputing_pointwise if recompute == "pointwise" else whole_layer


def _keeping_attention() -> tuple[TorchFunctionMode, TorchFunctionMode]:
    kept: collections.deque[Any] = collections.deque()
    return _DuringAttention(KeptAttention(kept, False)), _DuringAttention(KeptAttention(kept, True))


class KeptAttention(TorchDispatchMode):
    """Below autograd, which so builds the same graph in both passes."""

    def __init__(self, kept: collections.deque[Any], is_replay: bool) -> None:
        super().__init__()
        self._kept, self._is_replay = kept, is_replay

    def once(self, kernel: Callable[[], Any]) -> Any:
        if self._is_replay:
            COUNTS["except-attention"] += 1
            return self._kept.popleft()
        outputs = kernel()
        self._kept.append(tree_map_only(Tensor, Tensor.detach, outputs))
        return outputs

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = functools.partial(operation, *args, **kwargs or {})
        return self.once(kernel) if "scaled_dot_product" in operation.__name__ else kernel()


class _DuringAttention(TorchFunctionMode):
    def __init__(self, mode: KeptAttention) -> None:
        self._mode = mode

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_attention = getattr(function, "__name__", "") == "scaled_dot_product_attention"
        # A kernel that draws its dropout must run again, or every later draw in the layer would differ.
        if not is_attention or any(args[4:5]) or kwargs.get("dropout_p"):
            return function(*args, **kwargs)
        with self._mode:
            return function(*args, **kwargs)


def _recomputing_pointwise(layer: Callable[..., Any], *args: Any) -> Any:
    """Where autograd would save the output of a pointwise call, it gets that call."""
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack), _PointwiseRecorder():
        return layer(*args)


class _PointwiseRecorder(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_new = function in _POINTWISE and isinstance(result, Tensor) and args and result is not args[0]
        if is_new and result.requires_grad and result._base is None:
            narrows = function in _CASTS and result.itemsize < args[0].itemsize
            if not narrows or _call_behind(args[0]):
                result.pointwise_call = _Call(function, args, kwargs or {})
        return result


class _Call:
    """Its output is computed once, and freed with the last node of the graph that needs it."""

    def __init__(self, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> None:
        self._function, self._args = function, [_pack(each) for each in args]
        self._kwargs = {name: _pack(each) for name, each in kwargs.items()}
        device = next(each.device.type for each in args if isinstance(each, Tensor))
        self._autocast = (device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None

    @functools.cached_property
    def output(self) -> Tensor:
        COUNTS["pointwise"] += 1
        args, kwargs = list(map(_unpack, self._args)), {name: _unpack(each) for name, each in self._kwargs.items()}
        del self._args, self._kwargs
        with torch.autocast(*self._autocast) if self._autocast else contextlib.nullcontext():
            return self._function(*args, **kwargs)


def _call_behind(tensor: Tensor) -> _Call | None:
    """Of the tensor or what it is a view of, unless that has been written to since."""
    base = tensor if tensor._base is None else tensor._base
    return getattr(base, "pointwise_call", None) if base._version == 0 and base.dtype == tensor.dtype else None


class _Packed(tuple[Any, ...]):
    """A call and the view of its output, or a tensor and its version."""


def _pack(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if call := _call_behind(value):
        return _Packed((call, value.shape, value.stride(), value.storage_offset()))
    return _Packed((value.detach(), value._version))


def _unpack(packed: Any) -> Any:
    if not isinstance(packed, _Packed):
        return packed
    source, *rest = packed
    if isinstance(source, _Call):
        return source.output.as_strided(*rest)
    if source._version != rest[0]:
        raise RuntimeError("recompute=pointwise needs a tensor that the model has written to since")
    return source
