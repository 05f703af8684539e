"""An operation's outputs and its work, from the shapes of its inputs alone."""

import math
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from autofit.predict.trace import Unit, Work

_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "gemm_4bit": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
"""Which input is the left factor."""
_GATHERS = ("embedding", "index", "index_select", "gather")
_ONLY_ALLOCATE = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_READ_LITTLE = ("nll_loss_forward", "nll_loss_backward", "zeros_like", "ones_like", "new_zeros", "new_ones")


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def storage_bytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize if self.elements else 0

    @property
    def distinct_bytes(self) -> int:
        """A broadcast dimension is read once."""
        return (
            math.prod(size for size, step in zip(self.shape, self.strides, strict=True) if step) * self.dtype.itemsize
        )


class Inferred(NamedTuple):
    outputs: tuple[tuple[Spec | None, int | None, bool], ...]
    """Each output's spec, the input whose storage it shares, and whether it is that very input."""
    container: type | None
    specs: tuple[list[Spec], list[Spec]]
    """Of the inputs and the outputs."""
    largest: int
    """The most elements in any output."""
    allocates: bool
    mutates: bool
    work: Work
    answer: object
    """What an operation returns that makes no tensor, such as `promote_types`."""


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)


def infer(operation: Any, args: Any, kwargs: dict[str, Any]) -> Inferred:
    """Runs the operation on the meta device."""
    inputs: list[torch.Tensor] = []

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        spec = spec_of(tensor)
        storage = torch.empty(spec.storage_bytes // spec.dtype.itemsize, dtype=spec.dtype, device="meta")
        inputs.append(storage.as_strided(spec.shape, spec.strides, spec.offset))
        return inputs[-1]

    args, kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in operation._schema.arguments):
        kwargs["device"] = torch.device("meta")
    before, name = list(map(spec_of, inputs)), operation.overloadpacket.__name__
    result = _grouped_product(*args[:2], *inputs[2:3]) if name == "_grouped_mm" else operation(*args, **kwargs)
    is_single = isinstance(result, torch.Tensor)
    results = [result] if is_single else list(result) if isinstance(result, tuple | list) else []
    storages = [tensor.untyped_storage()._cdata for tensor in inputs]

    def describe(output: torch.Tensor | None) -> tuple[Spec | None, int | None, bool]:
        if output is None:
            return None, None, False
        storage = output.untyped_storage()._cdata
        source = storages.index(storage) if storage in storages else None
        return spec_of(output), source, source is not None and output is inputs[source]

    outputs = tuple(map(describe, results))
    after = [spec for spec, _, _ in outputs if spec]
    mutates = operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
    is_view = not mutates and all(source is not None for _, source, _ in outputs)
    work = Work(Unit.VIEW) if is_view or name in _ONLY_ALLOCATE else _work(name, before, after)
    largest = max((spec.elements for spec in after), default=0)
    container = None if is_single else type(result)
    return Inferred(
        outputs, container, (before, after), largest, not is_view, mutates, work, None if outputs else result
    )


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
    """torch's own shape rule takes only bf16, though the kernels take more."""
    groups = (len(offsets),) if offsets is not None and left.dim() == right.dim() == 2 else ()
    return left.new_empty((*(left.shape[:1] if offsets is None else groups), left.shape[-2], right.shape[-1]))


def _work(name: str, inputs: list[Spec], outputs: list[Spec]) -> Work:
    moved = tuple(spec.distinct_bytes for spec in (*inputs, *outputs))
    if name in _PRODUCTS:
        left, product = inputs[_PRODUCTS[name]], outputs[0]
        depth = left.shape[-1]
        # Each token meets one expert's weights, so the experts' gradients together cost one product.
        entries = math.prod(product.shape[-2:]) if name == "_grouped_mm" else product.elements
        if name == "gemm_4bit":  # The weight is unpacked, written out and read again.
            moved += (2 * depth * product.shape[-1] * left.dtype.itemsize,)
        unit = Unit.FP32_MATMUL if left.dtype == torch.float32 else Unit.HALF_MATMUL
        return Work(unit, moved, 2 * entries * depth, depth)
    written = moved[len(inputs) :]
    if name in _GATHERS or name in _READ_LITTLE:
        return Work(Unit.MEMORY, written * (2 if name in _GATHERS else 1))
    alike = [spec for spec in (*inputs, *outputs) if spec.elements > 1]
    is_reduction = bool(outputs and inputs) and outputs[0].elements < inputs[0].elements
    layouts = {(spec.dtype, tuple(s for n, s in zip(spec.shape, spec.strides, strict=True) if n > 1)) for spec in alike}
    is_plain = len(layouts) <= 1 or is_reduction or "norm" in name or "dropout" in name or "dequantize" in name
    return Work(Unit.MEMORY if is_plain else Unit.SCATTERED_MEMORY, moved)
