"""An operation's outputs and its work, from the shapes of its inputs alone."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from autofit.predict.trace import Unit, Work

_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "gemm_4bit": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
"""The matrix products, each with the index of the input that is its left factor."""
_GATHERS = ("embedding", "index", "index_select", "gather")
_ONLY_ALLOCATE = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_READ_LITTLE = ("nll_loss_forward", "nll_loss_backward", "zeros_like", "ones_like", "new_zeros", "new_ones")


class Spec(NamedTuple):
    """All that is known of a tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def storage_bytes(self) -> int:
        if not self.elements:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize

    @property
    def distinct_bytes(self) -> int:
        """The bytes that a kernel reads. A broadcast dimension is read once."""
        sizes = [size for size, stride in zip(self.shape, self.strides, strict=True) if stride]
        return math.prod(sizes) * self.dtype.itemsize

    @property
    def layout(self) -> tuple[torch.dtype, tuple[int, ...]]:
        """Tensors that agree on this can be walked through together, with wide loads."""
        return self.dtype, tuple(stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)


class Output(NamedTuple):
    spec: Spec | None
    """None where the operation returns None in place of a tensor."""
    source: int | None = None
    """The index of the input whose storage it shares."""
    is_source: bool = False
    """Whether it is that very input, and not a view of it."""


class Inferred(NamedTuple):
    outputs: tuple[Output, ...]
    container: type | None
    """The type that holds the outputs. None for a single tensor."""
    input_specs: list[Spec]
    output_specs: list[Spec]
    largest: int
    """The most elements in any output."""
    allocates: bool
    mutates: bool
    work: Work
    answer: object
    """The result of an operation that makes no tensor, such as `promote_types`."""


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)


def infer(operation: Any, args: Any, kwargs: dict[str, Any]) -> Inferred:
    """Run the operation on the meta device, and describe what it made."""
    inputs: list[torch.Tensor] = []

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        spec = spec_of(tensor)
        storage = torch.empty(spec.storage_bytes // spec.dtype.itemsize, dtype=spec.dtype, device="meta")
        inputs.append(storage.as_strided(spec.shape, spec.strides, spec.offset))
        return inputs[-1]

    args, kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in operation._schema.arguments):
        kwargs["device"] = torch.device("meta")
    input_specs = [spec_of(tensor) for tensor in inputs]  # Now, since the operation may reshape one in place.
    name = operation.overloadpacket.__name__
    result = _grouped_product(*inputs[:3]) if name == "_grouped_mm" else operation(*args, **kwargs)

    outputs = tuple(_describe(tensor, inputs) for tensor in _tensors_in(result))
    output_specs = [output.spec for output in outputs if output.spec]
    mutates = operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
    is_view = not mutates and all(output.source is not None for output in outputs)
    runs_nothing = is_view or name in _ONLY_ALLOCATE
    return Inferred(
        outputs=outputs,
        container=None if isinstance(result, torch.Tensor) else type(result),
        input_specs=input_specs,
        output_specs=output_specs,
        largest=max((spec.elements for spec in output_specs), default=0),
        allocates=not is_view,
        mutates=mutates,
        work=Work(Unit.VIEW) if runs_nothing else _work(name, input_specs, output_specs),
        answer=None if outputs else result,
    )


def _tensors_in(result: object) -> Sequence[torch.Tensor | None]:
    if isinstance(result, torch.Tensor):
        return [result]
    if isinstance(result, tuple | list):
        return result
    return []


def _describe(output: torch.Tensor | None, inputs: list[torch.Tensor]) -> Output:
    if output is None:
        return Output(None)
    storage = output.untyped_storage()._cdata
    for index, tensor in enumerate(inputs):
        if tensor.untyped_storage()._cdata == storage:
            return Output(spec_of(output), source=index, is_source=output is tensor)
    return Output(spec_of(output))


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
    """Return an output for `_grouped_mm`. torch's own shape rule takes only bf16, though the kernels take more."""
    matrix = (left.shape[-2], right.shape[-1])
    if offsets is None:
        return left.new_empty((left.shape[0], *matrix))
    if left.dim() == right.dim() == 2:  # A gradient for each expert.
        return left.new_empty((len(offsets), *matrix))
    return left.new_empty(matrix)


def _work(name: str, inputs: list[Spec], outputs: list[Spec]) -> Work:
    read = tuple(spec.distinct_bytes for spec in inputs)
    written = tuple(spec.distinct_bytes for spec in outputs)
    if name in _PRODUCTS:
        return _product_work(name, inputs[_PRODUCTS[name]], outputs[0], read + written)
    if name in _GATHERS:  # It reads only as much as it writes.
        return Work(Unit.MEMORY, written + written)
    if name in _READ_LITTLE:
        return Work(Unit.MEMORY, written)

    layouts = {spec.layout for spec in (*inputs, *outputs) if spec.elements > 1}
    is_reduction = bool(outputs and inputs) and outputs[0].elements < inputs[0].elements
    has_own_kernel = "norm" in name or "dropout" in name or "dequantize" in name
    if len(layouts) <= 1 or is_reduction or has_own_kernel:
        return Work(Unit.MEMORY, read + written)
    return Work(Unit.SCATTERED_MEMORY, read + written)


def _product_work(name: str, left: Spec, product: Spec, moved: tuple[int, ...]) -> Work:
    depth = left.shape[-1]
    entries = product.elements
    if name == "_grouped_mm":  # Each token meets one expert's weights, so all their gradients cost one product.
        entries = math.prod(product.shape[-2:])
    if name == "gemm_4bit":  # The weight is unpacked, written out and read again.
        moved += (2 * depth * product.shape[-1] * left.dtype.itemsize,)
    unit = Unit.FP32_MATMUL if left.dtype == torch.float32 else Unit.HALF_MATMUL
    return Work(unit, tensor_bytes=moved, flops=2 * entries * depth, depth=depth)
