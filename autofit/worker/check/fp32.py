"""Making a loaded model compute in fp32 for one step, with no second load and no fp32 copy of the whole model.

In half precision, rounding alone moves a deep model's gradient by more than most mistakes do.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import Trainer

from autofit.hf.accelerator import using_fsdp_precision
from autofit.hf.attention import eager_in_place_of_flash, sdpa_on_repeated_keys
from autofit.hf.bitsandbytes import quantized_products_in_fp32
from autofit.worker.check.widened import Widened

_HALF = (torch.bfloat16, torch.float16)
_LEAST_SIDE = 32
"""Narrower tensors, such as norms, biases and most adapters, are simply copied. Fused kernels read their memory."""


@contextlib.contextmanager
def computing_in_fp32(model: nn.Module) -> Iterator[None]:
    """Inside, the model's weights are fp32 to all who ask, and nothing rounds its arithmetic to half precision."""
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if _is_half(tensor)]
    matrices = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) and _is_matrix(tensor)]
    stand_ins = {matrix: nn.Parameter(Widened(matrix.data), matrix.requires_grad) for matrix in matrices}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_copied_to_fp32(tensor for tensor in tensors if tensor not in stand_ins))
        stack.enter_context(mock.patch.object(torch, "set_autocast_enabled", lambda *_: None))
        stack.enter_context(_without_tf32())
        stack.enter_context(quantized_products_in_fp32(model))
        stack.enter_context(eager_in_place_of_flash(model))  # Flash kernels take only half precision.
        # Grouped keys would fall to CUDA's math kernel, on which `recompute=except-attention` does not act.
        stack.enter_context(sdpa_on_repeated_keys())
        for module in model.modules():
            for name, weight in list(module._parameters.items()):
                if weight in stand_ins:
                    stack.callback(module._parameters.__setitem__, name, weight)
                    module._parameters[name] = stand_ins[weight]
        yield


@contextlib.contextmanager
def training_in_fp32(trainer: Trainer) -> Iterator[None]:
    """Give the trainable weights real fp32 values and gradients, for DDP, FSDP or a user's own step to work on.

    It must be entered before the trainer starts. The weights take as much room as they do with AdamW's state in bf16.
    """
    if trainer.is_fsdp_enabled:  # It casts each layer as it gathers it.
        policy = MixedPrecisionPolicy(param_dtype=torch.float32, reduce_dtype=torch.float32)
        with using_fsdp_precision(trainer, policy):
            yield
        return
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    dtypes = {weight: weight.dtype for weight in trained if _is_half(weight)}
    try:
        for weight in dtypes:
            weight.data = weight.data.float()
        yield
    finally:
        for weight in dtypes:
            weight.grad = None
        for weight, dtype in dtypes.items():
            weight.data = weight.data.to(dtype)


def batch_in_fp32(batch: Any) -> Any:
    """Return the batch with no half precision in it. A collator may cast pixels or sound to the model's dtype."""
    if not isinstance(batch, MutableMapping):
        return batch
    widened = copy.copy(batch)
    for name, values in batch.items():
        if _is_half(values):
            widened[name] = values.float()
    return widened


def _is_half(tensor: Any) -> bool:
    """Whether it is a plain tensor in half precision. A quantized or sharded one may only be stored in that dtype."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in _HALF


def _is_matrix(tensor: Tensor) -> bool:
    long_sides = [side for side in tensor.shape if side >= _LEAST_SIDE]
    return len(long_sides) >= 2


@contextlib.contextmanager
def _copied_to_fp32(tensors: Iterable[Tensor]) -> Iterator[None]:
    originals = {tensor: tensor.data for tensor in tensors}
    try:
        for tensor, original in originals.items():
            tensor.data = original.float()
        yield
    finally:
        for tensor, original in originals.items():
            tensor.grad = None
            tensor.data = original


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Turn TF32 off by torch's older switch, which sets the newer one too. torch raises if the two disagree."""
    matmul = torch.backends.cuda.matmul
    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        if matmul.fp32_precision == "tf32":
            stack.callback(setattr, matmul, "allow_tf32", True)
            matmul.allow_tf32 = False
        if cudnn.conv.fp32_precision == "tf32":
            stack.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
            # Otherwise these two would follow the switch for all backends.
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield
