"""Where a device's kernels allocate differently from what the shapes say.

A rule's local variables are part of what it says: a tensor is freed, in the trace too, when its last name goes.
The optimizers' temporaries and the allocator's rules are in replay/.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _get_current_dispatch_mode

from autofit.predict.cards import Family
from autofit.predict.trace import Unit, Work
from autofit.predict.tracing.shapes import Spec
from autofit.predict.tracing.weightless import Kernels, Recorder
from autofit.techniques.recompute import KeptAttention

_LARGEST_FLASH_HEAD = 256
_HEAD_ALIGNMENT_BYTES = 16
_MASK_ALIGNMENT = 8
_POINTWISE_IN_FP32 = ("pow", "__pow__", "rsqrt", "exp", "log", "log1p", "softplus")


def _scaled_dot_product(
    has_flash: bool,
    _function: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Choose a kernel as CUDA's sdpa does: flash, or else the efficient one, or else plain fp32 matrix products."""
    query, key, value, attn_mask = map(_autocast, (query, key, value, attn_mask))
    with torch.autocast("cpu", enabled=False):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.empty(attn_mask.shape, dtype=query.dtype).masked_fill_(attn_mask, 0)
        is_half = query.dtype != torch.float32
        head_width = query.shape[-1]
        share = 0.5 if is_causal else 1.0
        suits_flash = is_half and attn_mask is None and head_width == value.shape[-1] <= _LARGEST_FLASH_HEAD
        if has_flash and suits_flash:
            return _Fused.apply(query, key, value, None, Unit.FLASH_ATTENTION, share)
        has_grouped_keys = key.shape[1] != query.shape[1]
        is_aligned = head_width * query.dtype.itemsize % _HEAD_ALIGNMENT_BYTES == 0
        if is_aligned and not has_grouped_keys:
            if attn_mask is not None and (extra := -attn_mask.shape[-1] % _MASK_ALIGNMENT):
                attn_mask = functional.pad(attn_mask, (0, extra))[..., :-extra]
            unit = Unit.HALF_ATTENTION if is_half else Unit.FP32_ATTENTION
            return _Fused.apply(query, key, value, attn_mask, unit, share)
        return torch.ops.aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]


def flash_attention_2(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
    """Stand in for the flash-attn package, in transformers' table of attention functions."""
    query, key, value = map(_autocast, (query, key, value))
    length = key.shape[2]
    share = 1.0
    if getattr(module, "is_causal", True):  # The band below the diagonal.
        window = min(options.get("sliding_window") or length, length) / length
        share = window * (1 - window / 2)
    return _Fused.apply(query, key, value, None, Unit.FLASH_ATTENTION, share).transpose(1, 2), None


def _autocast(tensor: Any) -> Any:
    if tensor is None or not tensor.is_floating_point() or not torch.is_autocast_enabled("cpu"):
        return tensor
    return tensor.to(torch.get_autocast_dtype("cpu"))


def _by_token(like: Tensor, width: int | None = None) -> Tensor:
    """Return an output as the kernels make it: laid out token by token, and viewed with the heads first."""
    rows, heads, tokens, own_width = like.shape
    return like.new_empty((rows, tokens, heads, width or own_width)).transpose(1, 2)


class _Fused(torch.autograd.Function):
    """A fused attention kernel, which keeps no scores.

    `share` is how much of the score matrix is computed: half of it when attention is causal.
    """

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, unit: Unit, share: float
    ) -> Tensor:
        context.unit = unit
        context.flops = 4 * math.prod(query.shape) * math.ceil(share * key.shape[2])

        def kernel() -> tuple[Tensor, Tensor]:
            output = _by_token(query, value.shape[-1])
            moved = query.nbytes, key.nbytes, value.nbytes, output.nbytes
            Recorder.current.run_kernel(Work(unit, moved, context.flops))
            return output, query.new_empty(query.shape[:3], dtype=torch.float32)

        mode = _get_current_dispatch_mode()
        output, log_sums = mode.once(kernel) if isinstance(mode, KeptAttention) else kernel()
        context.save_for_backward(query, key, value, mask, output, log_sums)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, _, output, log_sums = context.saved_tensors
        gradient = gradient.transpose(1, 2).contiguous()
        gradients = list(map(_by_token, (query, key, value)))
        scratch = [log_sums.nbytes, 4 * query.numel()]  # The queries' gradient is summed in fp32.
        if key.shape[1] != query.shape[1]:  # Grouped keys and values get a gradient for each head, summed later.
            scratch += [tensor.nbytes * (query.shape[1] // key.shape[1]) for tensor in (key, value)]
        mask_gradient = None
        if context.needs_input_grad[3]:
            mask_gradient = query.new_empty((*query.shape[:3], key.shape[2]))
        moved = tuple(2 * size for size in (query.nbytes, key.nbytes, value.nbytes, output.nbytes, *scratch))
        Recorder.current.run_kernel(Work(context.unit, moved, context.flops * 5 // 2), scratch)
        return *gradients, mask_gradient, None, None


def _is_autocast_half(tensor: Any) -> bool:
    return torch.is_autocast_enabled("cpu") and isinstance(tensor, Tensor) and tensor.dtype.itemsize == 2


def _in_fp32(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*(each.float() if _is_autocast_half(each) else each for each in args), **kwargs)


def _summed_in_fp32(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if _is_autocast_half(tensor) and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    return function(tensor, *args, **kwargs)


def _softmax(function: Any, tensor: Tensor, dim: int | None = None, dtype: Any = None, **_: Any) -> Tensor:
    """Softmax runs in fp32 under autocast. Its kernel reads fp16 directly, and bf16 through an fp32 copy."""
    if dtype is None:
        dtype = torch.float32 if _is_autocast_half(tensor) else tensor.dtype
    if dim is None:
        dim = -1
    is_fused = (tensor.dtype, dtype) == (torch.float16, torch.float32)
    kernel = torch._log_softmax if "log" in function.__name__ else torch._softmax
    return kernel(tensor if is_fused else tensor.to(dtype), dim, is_fused)


def _cross_entropy(function: Any, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Under autocast, cross entropy casts to fp32 after its softmax, not before."""
    if not _is_autocast_half(logits) or target.is_floating_point():
        return function(logits, target, **options)
    kept = {name: options[name] for name in ("weight", "ignore_index", "reduction")}
    return functional.nll_loss(torch._log_softmax(logits, 1, False).float(), target, **kept)


def _dropout(function: Any, tensor: Tensor, p: float = 0.5, training: bool = True, **others: Any) -> Tensor:
    """Dropout is one kernel, and its mask takes a byte for each entry."""
    if not training or not 0 < p < 1 or others.get("inplace"):
        return function(tensor, p, training, **others)
    return torch.native_dropout(tensor, p, True)[0]


def _unpacked_weight(inputs: list[Spec], outputs: list[Spec]) -> list[int]:
    """A 4-bit product unpacks the whole weight first."""
    return [inputs[0].shape[-1] * outputs[0].shape[-1] * inputs[0].dtype.itemsize]


def _common_dtype_copies(inputs: list[Spec], outputs: list[Spec]) -> list[int]:
    """On a CPU, arithmetic on mixed dtypes first copies its operands to the wider one."""
    tensors = [spec for spec in (*inputs, *outputs) if spec.shape]
    widest = max((spec.dtype.itemsize for spec in tensors if spec.dtype.is_floating_point), default=0)
    return [spec.elements * widest for spec in tensors if widest and spec.dtype.itemsize != widest]


def _softmax_product(inputs: list[Spec], outputs: list[Spec]) -> list[int]:
    """Softmax's backward first multiplies the gradient by the output."""
    return [inputs[1].elements * inputs[1].dtype.itemsize]


@functools.cache
def kernels_of(family: Family) -> Kernels:
    if not family.is_imitated:
        arithmetic = dict.fromkeys(("add", "add_", "mul", "mul_", "sub", "div"), _common_dtype_copies)
        return Kernels(functions={}, scratch={"gemm_4bit": _unpacked_weight, **arithmetic})
    rules: dict[Callable[..., Any], tuple[str, ...]] = {
        functools.partial(_scaled_dot_product, family.has_flash): ("scaled_dot_product_attention",),
        # CUDA's autocast runs these in fp32, and the CPU's does not.
        _in_fp32: ("layer_norm", "rms_norm", "group_norm", *_POINTWISE_IN_FP32),
        _summed_in_fp32: ("sum", "cumsum"),
        _softmax: ("softmax", "log_softmax"),
        _cross_entropy: ("cross_entropy",),
        _dropout: ("dropout",),
    }
    owners = (torch, Tensor, functional)
    functions = {}
    for rule, names in rules.items():
        for name, owner in itertools.product(names, owners):
            if hasattr(owner, name):
                functions[getattr(owner, name)] = rule
    return Kernels(
        functions=functions, scratch={"gemm_4bit": _unpacked_weight, "_softmax_backward_data": _softmax_product}
    )
