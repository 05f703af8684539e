"""Learning what an optimizer keeps and does, by stepping it on a few small weights on the CPU.

Each side of those weights is a prime of its own times a power of two. So the primes that divide the size of a
tensor tell which sides it grows with, and one step gives its size for any other shape.
"""

import collections
import contextlib
import functools
import math
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autofit.errors import BadInput
from autofit.models.weight_shapes import shapes_of, sides_of
from autofit.spec.optimizer_facts import Amount, OptimizerFacts, Sides, Update, WeightKind
from autofit.spec.optimizers import Optimizer, optimizer_named
from autofit.techniques.optimizer import plain_tensors, standalone_optimizer

_PRIMES = (3, 5, 7)
_SMALL_SHAPES = ((7,), (5, 7), (3, 5, 7))
_LARGE_SHAPES = ((7 * 1024,), (5 * 16, 7 * 16), (3, 5 * 16, 7 * 16))
"""Each has a whole number of blocks of 256, and is above the size from which libraries quantize."""
_THRESHOLDS = (1024, 2048, 4096)
_DTYPES = (torch.float32, torch.bfloat16)
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")

_Key = tuple[WeightKind, int]


def learn_optimizers(names: Iterable[str]) -> dict[str, OptimizerFacts]:
    return {name: learn_optimizer(name) for name in names}


@functools.cache
def learn_optimizer(name: str) -> OptimizerFacts:
    try:
        with torch.device("cpu"), torch.inference_mode(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as that a CPU does not page.
            return _learn(optimizer_named(name))
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise BadInput(f"optim={name} could not take a step ({type(error).__name__}: {cause}). Use another.") from error


def _learn(declared: Optimizer) -> OptimizerFacts:
    # Only a pair of like weights shows whether one's temporaries last into the other's update.
    copies = 1 if declared.updates_in_one_kernel else 2
    small = _Weights(_SMALL_SHAPES, copies=1)
    large = _Weights(_LARGE_SHAPES, copies=copies)
    thresholds = nn.ParameterList(torch.ones(size) for size in _THRESHOLDS)
    model = nn.Module()
    model.layers = nn.ModuleList([small.in_layer, large.in_layer])
    model.others = nn.ModuleDict({"small": small.outside, "large": large.outside, "thresholds": thresholds})
    shapes = shapes_of(model)

    def by_key(weights: _Weights) -> dict[_Key, list[nn.Parameter]]:
        groups = collections.defaultdict(list)
        for weight in weights.all():
            groups[shapes[weight].kind, weight.element_size()].append(weight)
        return groups

    updates: dict[_Key, Update] = {}
    foreach_updates: dict[_Key, Update] = {}
    with standalone_optimizer(declared, model) as optimizer, _only_on_the_cpu():
        # Some foreach kernels fail on Trainer's group for biases and norms, which is empty here.
        optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        _step(optimizer, model.parameters())
        if not declared.updates_in_one_kernel:
            updates = {key: _update_of(optimizer, pair) for key, pair in by_key(large).items()}
            foreach_updates = updates
            if _prefer_foreach(optimizer):
                foreach_updates = {key: _update_of(optimizer, pair) for key, pair in by_key(large).items()}

    large_vector = by_key(large)[WeightKind.VECTOR, 4][0]
    return OptimizerFacts(
        state={key: _state_of(optimizer, weights[0]) for key, weights in by_key(large).items()},
        small_state={key: _state_of(optimizer, weights[0]) for key, weights in by_key(small).items()},
        smallest_large=_smallest_like(optimizer, large_vector, thresholds),
        updates=updates,
        foreach_updates=foreach_updates,
    )


class _Weights:
    """Weights of every kind, in each dtype."""

    def __init__(self, shapes: tuple[tuple[int, ...], ...], copies: int) -> None:
        matrix = shapes[1]
        self.in_layer = nn.ParameterList()
        self.outside = nn.ParameterList()
        for dtype in _DTYPES * copies:
            self.in_layer.extend(torch.ones(shape, dtype=dtype) for shape in shapes)
            self.outside.append(torch.ones(matrix, dtype=dtype))
            self.outside.append(nn.Embedding.from_pretrained(torch.ones(matrix, dtype=dtype), freeze=False))

    def all(self) -> list[nn.Parameter]:
        return [*self.in_layer.parameters(), *self.outside.parameters()]


@contextlib.contextmanager
def _only_on_the_cpu() -> Iterator[None]:
    """Keep a step from compiling, and from starting CUDA to ask whether a graph is being captured."""
    with torch.compiler.set_stance("force_eager"), mock.patch.object(torch.cuda, "is_available", lambda: False):
        yield


def _step(optimizer: Any, weights: Iterable[nn.Parameter], around: Any = None) -> None:
    """Update these weights alone."""
    optimizer.zero_grad()
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    if hasattr(optimizer, "train"):  # As Trainer does, for a schedule-free optimizer.
        optimizer.train()
    with around or contextlib.nullcontext():
        optimizer.step()


def _prefer_foreach(optimizer: torch.optim.Optimizer) -> bool:
    """Make the choice that the optimizer would make on a card, and return whether it had one."""
    undecided = [group for group in optimizer.param_groups if group.get("foreach", False) is None]
    for group in undecided:
        group["foreach"] = not group.get("fused")
    return bool(undecided)


def _amounts(counts: Iterable[int], sides: Sides) -> tuple[Amount, ...]:
    """Say how each count grows with the sides of the weight that it was seen for. Leave out those that do not."""
    amounts = []
    for count in counts:
        stack, short, long = (_multiplicity(prime, count) for prime in _PRIMES)
        if stack or short or long:
            powers = (stack, short, long)
            amounts.append(Amount(count / math.prod(map(pow, sides, powers)), powers))
    return tuple(amounts)


def _multiplicity(prime: int, count: int) -> int:
    times = 0
    while count and count % prime ** (times + 1) == 0:
        times += 1
    return times


def _summed(amounts: Iterable[Amount]) -> tuple[Amount, ...]:
    factors: dict[Sides, float] = collections.defaultdict(float)
    for amount in amounts:
        factors[amount.powers] += amount.factor
    return tuple(Amount(factor, powers) for powers, factor in factors.items())


def _state_of(optimizer: torch.optim.Optimizer, weight: nn.Parameter) -> tuple[Amount, ...]:
    sizes = [tensor.nbytes for tensor in plain_tensors(optimizer.state[weight].values())]
    return _amounts(sizes, sides_of(weight.shape))


def _smallest_like(optimizer: torch.optim.Optimizer, large: nn.Parameter, smaller: Iterable[nn.Parameter]) -> int:
    """Return the size of the smallest weight whose state has the same dtypes as the large one's."""

    def dtypes(weight: nn.Parameter) -> set[torch.dtype]:
        return {tensor.dtype for tensor in plain_tensors(optimizer.state[weight].values())}

    return min(weight.numel() for weight in (large, *smaller) if dtypes(weight) == dtypes(large))


def _update_of(optimizer: torch.optim.Optimizer, pair: list[nn.Parameter]) -> Update:
    sides = sides_of(pair[0].shape)
    alone = _Recorder()
    _step(optimizer, pair[:1], around=alone)
    both = _Recorder()
    _step(optimizer, pair, around=both)
    lingering = collections.Counter(both.peak) - collections.Counter(alone.peak)
    return Update(
        temporaries=_amounts(alone.peak, sides),
        lingering=_amounts(lingering.elements(), sides),
        is_at_once=any(group.get("foreach") for group in optimizer.param_groups),
        moved_bytes=_summed(_amounts(alone.moved_bytes, sides)),
        flops=_summed(_amounts(alone.flops, sides)),
        launches=max(both.launches - alone.launches, 1),
    )


class _Recorder(TorchDispatchMode):
    """Notes what the operations inside it allocate, move and multiply."""

    def __init__(self) -> None:
        super().__init__()
        self.peak: list[int] = []
        """The bytes of each new tensor that was alive when their sum was highest."""
        self.moved_bytes: list[int] = []
        self.flops: list[int] = []
        self.launches = 0
        self._alive: dict[int, int] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        name = operation.overloadpacket.__name__
        read = _tensors_in(args)
        written = _tensors_in(result)
        if not written and name.endswith("_"):  # One that changes a list of tensors in place returns nothing.
            written = _tensors_in(args[0])
        if operation.is_view or not written:
            return result

        self.launches += 1
        self.moved_bytes += [tensor.nbytes for tensor in (*read, *written)]
        if name in _PRODUCTS:
            left, right = args[-2:]
            self.flops.append(2 * left.numel() * right.shape[-1])
        self._note_allocations(read, written)
        return result

    def _note_allocations(self, read: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        existing = {tensor.untyped_storage().data_ptr() for tensor in read}
        for tensor in written:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in existing:
                self._alive[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, storage.data_ptr(), None)
        if sum(self._alive.values()) > sum(self.peak):
            self.peak = list(self._alive.values())


def _tensors_in(values: Any) -> list[torch.Tensor]:
    return list(dict.fromkeys(value for value in tree_leaves(values) if isinstance(value, torch.Tensor)))
