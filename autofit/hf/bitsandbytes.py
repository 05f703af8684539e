"""Changing how bitsandbytes computes and allocates. Importing this module does not import it, which is slow."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from autofit.devices.own_process import wait_for


def forbid_repacking(model: nn.Module) -> None:
    """On some CPUs, one evaluation repacks 4-bit weights for inference, and every later gradient is wrong."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


@contextlib.contextmanager
def quantized_products_in_fp32(model: nn.Module) -> Iterator[None]:
    """Inside this block, the model's 4-bit and 8-bit linear maps do not round their inputs."""
    with contextlib.ExitStack() as stack:
        functions = sys.modules.get("bitsandbytes.autograd._functions")
        if functions is not None:
            # LLM.int8 rounds its inputs to 8 bits. The product that bitsandbytes trains with on a CPU does not.
            stack.enter_context(mock.patch.object(functions, "MatMul8bitLt", functions.MatMul8bitFp))
        for module in model.modules():
            if hasattr(module, "compute_type_is_set"):  # A 4-bit linear map.
                stack.enter_context(mock.patch.multiple(module, compute_dtype=torch.float32, compute_type_is_set=True))
        yield


@contextlib.contextmanager
def separate_optimizer_overrides() -> Iterator[None]:
    """Keep the 32-bit overrides of optimizers inside this block apart from those of the rest of the process.

    bitsandbytes keeps them in one global table, by a weight's position, and would apply them to any later optimizer.
    """
    from bitsandbytes.optim import GlobalOptimManager

    manager = GlobalOptimManager.get_instance()
    with mock.patch.dict(vars(manager)):
        manager.initialize()
        yield


class SparePagedBuffers:
    """bitsandbytes never frees a paged optimizer's state, so new state reuses that of parameters that have retired."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[torch.Size, torch.dtype], list[torch.Tensor]] = defaultdict(list)

    def keep(self, optimizer: Any, state: dict[str, Any]) -> None:
        """Keep the buffers of one parameter's state, if the optimizer is paged."""
        if not getattr(optimizer, "is_paged", False):
            return
        for key in ("state1", "state2"):
            if key in state:
                buffer = state[key]
                self._buffers[buffer.shape, buffer.dtype].append(buffer)

    def serve(self, optimizer: Any) -> None:
        """Have a paged optimizer take a spare buffer, zeroed, before it allocates one."""
        if not getattr(optimizer, "is_paged", False):
            return
        allocate = optimizer.get_state_buffer

        def get_state_buffer(parameter: nn.Parameter, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            spare = self._buffers[parameter.shape, dtype]
            if not spare:
                return allocate(parameter, dtype=dtype)
            wait_for(parameter.device)  # torch takes paged memory for host memory, so it would not wait by itself.
            return spare.pop().zero_()

        optimizer.get_state_buffer = get_state_buffer
