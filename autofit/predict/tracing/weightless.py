"""Tensors with a shape and no data, and the mode that runs torch on them and logs each block's birth and death.

They pass for CPU tensors, so autograd, autocast and the model's own code all run as usual. Small tensors that follow
from the batch alone, such as masks and positions, keep their values, so code that branches on those takes the real
branch. torch's fake tensors do neither that nor run fast enough to trace dozens of candidates.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from autofit.predict.trace import Category, Unit, Untraceable, Work
from autofit.predict.tracing.shapes import Inferred, Output, Spec, infer, spec_of

aten = torch.ops.aten


class Kernels(NamedTuple):
    """How a device differs from the shapes alone."""

    functions: dict[Any, Callable[..., Any]]
    """For a torch function, the one that is called in its place, with the original as its first argument."""
    scratch: dict[str, Callable[[list[Spec], list[Spec]], Sequence[int]]]
    """For an operation's name, a function from its inputs and outputs to the blocks that it holds while it runs."""


class Block:
    """Stands for a storage. Python frees it with the last tensor that uses it."""

    __slots__ = ("is_overwritten", "number", "recorder")

    def __init__(self, recorder: "Recorder | None" = None, size: int = 0) -> None:
        self.recorder = recorder
        self.is_overwritten = False
        """Whether something of unknown value was written to it, so that its tensors' values no longer hold."""
        self.number = recorder.allocate(size) if recorder else -1

    def __del__(self) -> None:
        if self.recorder:
            self.recorder.free(self.number)


class Weightless(torch.Tensor):
    spec: Spec
    block: Block
    value: torch.Tensor | None
    """The real tensor, if it is known."""
    functions: dict[Any, Callable[..., Any]] = {}
    """`Kernels.functions`, while a trace runs."""

    @staticmethod
    def make(spec: Spec, block: Block, value: torch.Tensor | None = None) -> "Weightless":
        shape, strides, offset, dtype = spec
        tensor = torch.Tensor._make_wrapper_subclass(Weightless, shape, strides, offset, dtype=dtype, device="cpu")
        tensor.spec = spec
        tensor.block = block
        tensor.value = value
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if rule := cls.functions.get(function):
                return rule(function, *args, **kwargs or {})
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with Recorder(Kernels({}, {}), largest_value=0):  # Outside a trace, nothing is logged.
            return operation(*args, **kwargs or {})

    def __repr__(self, **_: Any) -> str:
        return f"Weightless({self.spec})"

    def tolist(self) -> Any:
        return _value_of(self, "tolist").tolist()


def weightless_like(tensor: torch.Tensor, keeps_value: bool = False) -> Weightless:
    """Return a stand-in that is not logged, for what exists before the trace: weights, buffers and the batch."""
    return Weightless.make(spec_of(tensor), Block(), tensor if keeps_value else None)


class Recorder(TorchDispatchMode):
    """While it is entered, torch's operations make weightless tensors, and it logs their blocks and their work."""

    current: "Recorder"
    _inferreds: dict[Any, Inferred] = {}
    """A cache by operation and arguments. Shapes are most of a trace's cost, and traces repeat each other."""

    def __init__(self, kernels: Kernels, largest_value: int, vocabulary: int = 0) -> None:
        """Values are kept for tensors of up to `largest_value` elements. `vocabulary` tells logits by their width."""
        super().__init__()
        self._kernels = kernels
        self._largest_value = largest_value
        self._vocabulary = vocabulary
        self._events = 0
        self.place = 0
        self.locate: Callable[[], None] | None = None
        """It is called before each operation, to move `place` on."""
        self.is_in_layer = False
        self.sizes: list[int] = []
        self.holds: list[int] = []
        self.born: list[tuple[int, int]] = []
        self.died: dict[int, tuple[int, int]] = {}
        self.work: list[tuple[int, Work]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, and the guard against it costs more than most operations.

    def now(self) -> tuple[int, int]:
        """Count one more event, and return its place and its number."""
        self._events += 1
        return self.place, self._events

    def allocate(self, size: int) -> int:
        """Log a new block, and return its number."""
        self.sizes.append(size)
        self.holds.append(Category.ACTIVATIONS)
        self.born.append(self.now())
        return len(self.sizes) - 1

    def free(self, number: int) -> None:
        self.died[number] = self.now()

    def run_kernel(self, work: Work, scratch: Iterable[int] = ()) -> None:
        self.work.append((self.place, work))
        held_together = [self.allocate(size) for size in scratch]
        for number in held_together:
            self.free(number)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.locate:
            self.locate()
        kwargs = kwargs or {}
        inputs: list[Weightless] = []
        positional = _signature(args, inputs)
        by_keyword = _signature(kwargs.values(), inputs) if kwargs else ()
        key = operation, positional, tuple(kwargs), by_keyword
        inferred = self._inferreds.get(key)
        if inferred is None:
            try:
                with torch._C.DisableTorchFunction():
                    inferred = infer(operation, args, kwargs)
            except (RuntimeError, NotImplementedError):
                if not _depends_on_values(operation):
                    raise
                return self._from_values(operation, args, kwargs)
            self._inferreds[key] = inferred

        if not inferred.outputs:
            return inferred.answer
        is_known = all(map(_is_known, inputs))
        values = _compute(operation, args, kwargs, inferred, self._largest_value) if is_known else ()
        if inferred.mutates and not values:
            inputs[0].block.is_overwritten = True
        outputs = [
            self._output(output, inputs, values[index] if values else None)
            for index, output in enumerate(inferred.outputs)
        ]
        scratch: Sequence[int] = ()
        if inferred.work.unit != Unit.VIEW and (rule := self._kernels.scratch.get(operation.overloadpacket.__name__)):
            scratch = rule(inferred.input_specs, inferred.output_specs)
        self.run_kernel(inferred.work, scratch)
        return outputs[0] if inferred.container is None else inferred.container(outputs)

    def _output(self, output: Output, inputs: list[Any], value: Any) -> Any:
        """Return the tensor for one output: on a new block, a view of an input, or an input itself."""
        spec, source, is_source = output
        if spec is None:
            return None
        if source is None:
            block = Block(self, spec.storage_bytes)
            if spec.shape[-1:] == (self._vocabulary,) and not self.is_in_layer:
                self.holds[block.number] = Category.LOGITS
            return Weightless.make(spec, block, value)
        origin = inputs[source]
        if not is_source:
            return Weightless.make(spec, origin.block, value)
        if spec != origin.spec:  # As `squeeze_` does.
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                origin.as_strided_(spec.shape, spec.strides, spec.offset)
            origin.spec = spec
        return origin

    def _from_values(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Run an operation whose output's shape depends on values, such as `nonzero`, on the real tensors."""
        args, kwargs = tree_map_only(torch.Tensor, lambda each: _value_of(each, operation.__name__), (args, kwargs))

        def logged(result: torch.Tensor) -> Weightless:
            return Weightless.make(spec_of(result), Block(self, result.nbytes), result)

        return tree_map_only(torch.Tensor, logged, operation(*args, **kwargs))


def _signature(arguments: Iterable[Any], inputs: list[Weightless]) -> tuple[Any, ...]:
    """Return a hashable description of the arguments, and append the tensors among them to `inputs`."""
    signature: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind is Weightless:
            inputs.append(argument)
            signature.append(argument.spec)
        elif kind is list or kind is tuple:
            signature.append(_signature(argument, inputs))
        elif isinstance(argument, torch.Tensor):  # A constant that the model's code made.
            inputs.append(weightless_like(argument, keeps_value=not argument.is_meta))
            signature.append(inputs[-1].spec)
        elif kind is int:
            signature.append(argument)
        else:  # 1, 1.0 and True are equal, but promote differently.
            signature.append((kind, argument))
    return tuple(signature)


def _depends_on_values(operation: Any) -> bool:
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


def _is_known(tensor: Weightless) -> bool:
    return tensor.value is not None and not tensor.block.is_overwritten


def _value_of(tensor: torch.Tensor, asked_by: str) -> torch.Tensor:
    if not isinstance(tensor, Weightless):
        return tensor
    if tensor.value is None or tensor.block.is_overwritten:
        raise Untraceable(f"it branches on values that only real weights give (at `{asked_by}`)")
    return tensor.value


def _compute(operation: Any, args: Any, kwargs: Any, inferred: Inferred, largest: int) -> Sequence[Any]:
    """Return the outputs' values, or none if that is not cheap. A mask that repeats one row counts as that row."""
    is_large = inferred.largest > largest and inferred.allocates
    if is_large and (inferred.mutates or not _is_pointwise(operation)):
        return ()
    taken: list[torch.Tensor] = []

    def known(tensor: torch.Tensor) -> torch.Tensor:
        value = _value_of(tensor, operation.__name__)
        if is_large:
            value = _without_repeats(value)
        taken.append(value)
        return value

    args, kwargs = tree_map_only(torch.Tensor, known, (args, kwargs))
    if is_large and torch.broadcast_shapes(*(value.shape for value in taken)).numel() > largest:
        return ()
    try:
        result = operation(*args, **kwargs)
    except RuntimeError:  # Such a row cannot be viewed or written to in every way that the whole mask could.
        return ()
    if operation is aten.rand.default:  # Layer drop compares a draw with its rate. The worst case drops nothing.
        result.fill_(1)
    if inferred.container is not None:
        return () if is_large else result
    if is_large:
        result = result.expand(inferred.output_specs[0].shape)
    return [result]


def _without_repeats(value: torch.Tensor) -> torch.Tensor:
    """Cut each broadcast dimension down to one entry."""
    return value[tuple(slice(None) if stride else slice(1) for stride in value.stride())]


def _is_pointwise(operation: Any) -> bool:
    return torch.Tag.pointwise in operation.tags or operation.overloadpacket in (aten._to_copy, aten.masked_fill)
