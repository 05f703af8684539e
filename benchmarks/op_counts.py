"""Counts of what a step does, which do not depend on a machine's noise.

- Matrix work is that of every mm, addmm, bmm and baddbmm, in place or not. Attention's own products are inside its
  fused kernel, and are not counted. Attention that fell back to plain products would count against its step.
- A kernel call is a dispatched operation other than a view. Compiled code is counted as it would run uncompiled.
- An attention call is a forward one, so a recomputed layer makes it twice.
- A read is an operation for which the host must wait: it gives a number, a list, or a shape that depends on values.
  On a CPU, the host's own tensors cannot be told from the device's, so reading those counts too.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1, "addbmm": 1, "addbmm_": 1}
_ATTENTION = re.compile(r"_scaled_dot_product_.*attention|_(flash|efficient|cudnn)_attention_forward|.*varlen_attn")
_READS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_READS |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}


class OpCounter(TorchDispatchMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self.counts = Counter(matrix_work=0, kernel_calls=0, attention_calls=0, reads=0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Add what happens in this block to the counts."""
        to_list = torch.Tensor.tolist

        def counted_list(tensor: torch.Tensor) -> Any:
            if self._device == "cpu":  # There it dispatches nothing. On a card, its copy to the host is counted.
                self.counts["reads"] += 1
            return to_list(tensor)

        with torch.compiler.set_stance("force_eager"), mock.patch.object(torch.Tensor, "tolist", counted_list), self:
            yield

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        output = operation(*args, **kwargs)
        name = operation.overloadpacket.__name__
        if not operation.is_view and name != "_unsafe_view":
            self.counts["kernel_calls"] += 1
        if name in _FIRST_FACTOR:
            left, right = args[_FIRST_FACTOR[name] :][:2]
            self.counts["matrix_work"] += 2 * left.numel() * right.shape[-1]
        elif _ATTENTION.match(name) and "backward" not in name:
            self.counts["attention_calls"] += 1
        elif self._is_read(name, args, kwargs, output):
            self.counts["reads"] += 1
        return output

    def _is_read(self, name: str, args: tuple, kwargs: dict, output: Any) -> bool:
        if not (args and torch.is_tensor(args[0]) and args[0].device.type == self._device):
            return False
        if name == "index":
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        if name == "repeat_interleave":
            return kwargs.get("output_size") is None
        if name == "_to_copy":
            return output.device.type != self._device
        return name in _READS
