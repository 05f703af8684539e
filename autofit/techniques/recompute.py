"""Checkpointing that computes only part of a layer again. Each function stands in for torch's `checkpoint`.

torch's selective checkpointing sends every operation through Python's dispatcher, twice, which costs all that it saves.
These watch torch's functions instead, and `pointwise` never runs the layer again.
"""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from autofit.hf.checkpointing import Checkpoint

NON_REENTRANT = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)

COUNTS: collections.Counter[str | None] = collections.Counter()
"""How often each mode has done its work in backward, for a trial's audit."""

_CASTS = {Tensor.to, Tensor.float, Tensor.type_as}
_POINTWISE = _CASTS | {
    *(Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul, torch.square, Tensor.square),
    *(functional.silu, functional.gelu, functional.layer_norm, functional.rms_norm),
}
"""The functions that are recomputed. None holds more in its inputs than in its output, as a sum would."""


def offloading_checkpoint(layer: Callable[..., Any], *args: Any) -> Any:
    """Checkpoint a layer with its input kept on the host, as transformers does under `offload`."""
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return NON_REENTRANT(layer, *args)


def checkpoint_for(recompute: str | None, whole_layer: Checkpoint) -> Checkpoint:
    """Return the function for a value of the knob `recompute`, given the one that runs a whole layer again."""
    if recompute == "except-attention":
        return functools.partial(whole_layer, context_fn=_keeping_attention)
    if recompute == "pointwise":
        return _recomputing_pointwise
    return whole_layer


def _keeping_attention() -> tuple[TorchFunctionMode, TorchFunctionMode]:
    """Return the contexts for a layer's first pass and for its recomputation."""
    kept: collections.deque[Any] = collections.deque()
    keeping = KeptAttention(kept, is_replay=False)
    replaying = KeptAttention(kept, is_replay=True)
    return _DuringAttention(keeping), _DuringAttention(replaying)


class KeptAttention(TorchDispatchMode):
    """Keeps the outputs of attention kernels, or replays them in order.

    It works below autograd, which so builds the same graph in both passes.
    """

    def __init__(self, kept: collections.deque[Any], is_replay: bool) -> None:
        super().__init__()
        self._kept = kept
        self._is_replay = is_replay

    def once(self, kernel: Callable[[], Any]) -> Any:
        """Return the kernel's outputs, and run it only in the first pass."""
        if self._is_replay:
            COUNTS["except-attention"] += 1
            return self._kept.popleft()
        outputs = kernel()
        self._kept.append(tree_map_only(Tensor, Tensor.detach, outputs))
        return outputs

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = functools.partial(operation, *args, **kwargs or {})
        is_attention = "scaled_dot_product" in operation.__name__ or "varlen_attn" in operation.__name__
        return self.once(kernel) if is_attention else kernel()


class _DuringAttention(TorchFunctionMode):
    """Turns a dispatch mode on for calls of sdpa alone, since it slows every operation that it sees."""

    def __init__(self, mode: KeptAttention) -> None:
        self._mode = mode

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        # A kernel that draws its dropout must run again, or every later draw in the layer would differ.
        is_sdpa_without_dropout = name == "scaled_dot_product_attention" and not _dropout_of(*args, **kwargs)
        if not (is_sdpa_without_dropout or name.startswith("_varlen_attn")):
            return function(*args, **kwargs)
        with self._mode:
            return function(*args, **kwargs)


def _dropout_of(*args: Any, dropout_p: float = 0, **_: Any) -> float:
    """Return the dropout in the arguments of sdpa, where it comes after the query, key, value and mask."""
    return args[4] if len(args) > 4 else dropout_p


def _recomputing_pointwise(layer: Callable[..., Any], *args: Any) -> Any:
    """Run a layer so that, where autograd would save the output of a pointwise call, it saves that call instead."""
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack), _PointwiseRecorder():
        return layer(*args)


class _PointwiseRecorder(TorchFunctionMode):
    """Marks the output of each pointwise call with that call, for `_pack` to find."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in _POINTWISE and _is_worth_recomputing(function, args, result):
            result.pointwise_call = _Call(function, args, kwargs)
        return result


def _is_worth_recomputing(function: Any, args: Any, result: Any) -> bool:
    if not (isinstance(result, Tensor) and result.requires_grad and args):
        return False
    if result is args[0] or result._base is not None:  # It has no memory of its own.
        return False
    if function in _CASTS and result.itemsize < args[0].itemsize:
        return _call_behind(args[0]) is not None  # Otherwise the wider input would be held in its place.
    return True


class _Call:
    """A pointwise call. Its output is computed once, and freed with the last node of the graph that needs it."""

    def __init__(self, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> None:
        self._function = function
        self._args = [_pack(each) for each in args]
        self._kwargs = {name: _pack(each) for name, each in kwargs.items()}
        device = next(each.device.type for each in args if isinstance(each, Tensor))
        self._autocast = (device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None

    @functools.cached_property
    def output(self) -> Tensor:
        COUNTS["pointwise"] += 1
        args = [_unpack(each) for each in self._args]
        kwargs = {name: _unpack(each) for name, each in self._kwargs.items()}
        del self._args, self._kwargs
        with torch.autocast(*self._autocast) if self._autocast else contextlib.nullcontext():
            return self._function(*args, **kwargs)


def _call_behind(tensor: Tensor) -> _Call | None:
    """Return the call that made the tensor, or what it is a view of, unless that has been written to since."""
    base = tensor if tensor._base is None else tensor._base
    if base._version != 0 or base.dtype != tensor.dtype:
        return None
    return getattr(base, "pointwise_call", None)


class _ViewOfOutput(NamedTuple):
    call: _Call
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _KeptTensor(NamedTuple):
    tensor: Tensor
    version: int
    """Autograd does not check for later writes to what a hook has packed."""


def _pack(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if call := _call_behind(value):
        return _ViewOfOutput(call, value.shape, value.stride(), value.storage_offset())
    return _KeptTensor(value.detach(), value._version)


def _unpack(packed: Any) -> Any:
    if isinstance(packed, _ViewOfOutput):
        return packed.call.output.as_strided(packed.shape, packed.stride, packed.offset)
    if isinstance(packed, _KeptTensor):
        if packed.tensor._version != packed.version:
            raise RuntimeError("recompute=pointwise needs a tensor that the model has written to since")
        return packed.tensor
    return packed
