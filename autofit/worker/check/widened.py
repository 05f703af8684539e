"""A weight that is stored in half precision and computes in fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Widened(Tensor):
    """An fp32 tensor to the model and to autograd. Each operation gets a copy that is freed when it returns.

    Autograd saves this tensor and not the copy, so a whole step holds one weight in fp32 at a time. It is read-only.
    """

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, stored: Tensor) -> Any:
        return Tensor._make_wrapper_subclass(
            cls,
            stored.shape,
            strides=stored.stride(),
            storage_offset=stored.storage_offset(),
            dtype=torch.float32,
            device=stored.device,
        )

    def __init__(self, stored: Tensor) -> None:
        self.stored = stored

    def __repr__(self) -> str:
        return f"Widened({self.stored!r})"

    def data_ptr(self) -> int:
        """Refuse, since a Triton kernel would be handed a null pointer, and take the device down."""
        raise RuntimeError("a kernel reads a weight's memory, so it cannot compute in fp32")

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(args[0], cls):
            if operation.is_view:
                return tree_map_only(Tensor, cls, operation(args[0].stored, *args[1:], **kwargs))
            if operation is torch.ops.aten.embedding.default:  # Only the rows that are looked up need a copy.
                return operation(args[0].stored, *args[1:], **kwargs).float()
            if operation._schema.is_mutable:
                raise RuntimeError("the step writes to a weight, so it cannot compute in fp32")
        args, kwargs = tree_map_only(cls, lambda weight: weight.stored.float(), (args, kwargs))
        return operation(*args, **kwargs)

    # With these two, torch.compile traces through it.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["stored"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> "Widened":
        return Widened(inner["stored"])
