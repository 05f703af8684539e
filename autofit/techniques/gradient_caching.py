"""Running a backbone on a few rows at a time, and again in backward, while everything above it sees the whole batch.

Each group is one non-reentrant checkpoint, so the step keeps a single autograd graph: a weight's hooks and DDP see the
whole gradient once. Autograd finishes the latest group before it begins another, and so holds the activations of one.

It costs one more forward pass. Dropout differs from that of one whole pass, and the gradient is that of the loss that
was computed. The inner hidden states that the backbone returns are copies, and in training it returns no cache.
"""

import collections
import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from autofit.devices.heap import small_tensors_mapped
from autofit.models.backbones import argument_names, find_backbones, has_users_code_inside
from autofit.models.patching import patch
from autofit.models.row_groups import MustRunWhole, count_rows, join_outputs, split_inputs, without_caches
from autofit.models.snapshot import Snapshot
from autofit.techniques.applier import Applier, Builder, expect
from autofit.techniques.rope import positions_reaching, switching_ropes

Forward = Callable[..., Any]

IS_IN_GRADIENT_CHECK = False
"""That check has few rows, which must still make two groups. It also gives every row, and so each group, one noise."""

_CALLS: collections.Counter[str | None] = collections.Counter()
"""The backbones' calls in training, for a trial's audit: by why they ran whole, or under None if they ran as asked."""
_REPLAYING: list[nn.Module] = []
"""The backbones that backward is running again at this moment."""


class GradientCaching(Applier):
    checks_tuning = True
    sets_up_tuning = True

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        size = builder.candidate.gradient_caching
        for backbone in find_backbones(model):
            patch(backbone, _grouped_forward(type(backbone).forward, size) if size else None)

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        before = _CALLS.copy()
        yield
        if builder.candidate.gradient_caching:
            calls = _CALLS - before
            expect(calls, "gradient caching had no effect: no backbone was called in training")
            for reason in calls:
                expect(reason is None, f"gradient caching had no effect: the backbone ran whole, as {reason}")


def is_replaying_group() -> bool:
    """Return whether backward is running a group again. All its layers then run, checkpointed or not."""
    return bool(_REPLAYING)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextlib.contextmanager
def replaying(backbone: nn.Module) -> Iterator[None]:
    """Mark a block in which backward runs a group again."""
    _REPLAYING.append(backbone)
    try:
        yield
    finally:
        _REPLAYING.pop()


def note_call(why_whole: str | None) -> None:
    """Count a backbone's call for a trial's audit. None says that it ran as asked."""
    _CALLS[why_whole] += 1


def _grouped_forward(stock_forward: Forward, size: int) -> Forward:
    """Return a backbone's forward that, in training, runs `size` rows at a time."""

    @functools.wraps(stock_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and torch.is_grad_enabled()):
            return type(self).forward(self, *args, **kwargs)
        return run_in_groups(self, args, kwargs, size)

    return forward


def run_in_groups(backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any], size: int) -> Any:
    """Call a backbone on `size` rows at a time, or on all of them if its inputs or outputs cannot be told apart."""
    own_forward = type(backbone).forward  # During a pass, it may be one that runs on distinct tokens.
    try:
        output = GroupedCall(backbone, own_forward).run(named_inputs(backbone, args, kwargs), size)
    except MustRunWhole as reason:
        note_call(str(reason))
    else:
        note_call(None)
        return output
    return own_forward(backbone, *args, **kwargs)


def named_inputs(backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, so that backward can make the same call again."""
    names = argument_names(backbone)
    if len(args) > len(names):
        raise MustRunWhole("its arguments have no names")
    inputs = dict(zip(names, args, strict=False)) | kwargs
    # A loss over several layers turns this on in the config, and off again before backward.
    if backbone.config.output_hidden_states and inputs.get("output_hidden_states") is None:
        inputs["output_hidden_states"] = backbone.config.output_hidden_states
    return inputs


class GroupedCall:
    """One call of a backbone. Autograd keeps it until backward has run each of its groups again."""

    def __init__(self, backbone: Any, own_forward: Forward) -> None:
        self._backbone = backbone
        self._own_forward = own_forward
        self._snapshot: Snapshot | None = None
        """How the backbone was set in the first pass. There is none until that has ended."""

    def run(self, inputs: dict[str, Any], size: int) -> Any:
        rows = count_rows(inputs, self._backbone.main_input_name)
        if IS_IN_GRADIENT_CHECK:
            size = min(size, max(rows // 2, 1))
        if rows <= size:
            return self._own_forward(self._backbone, **inputs)
        if has_users_code_inside(self._backbone):  # It may have been added since the search.
            raise MustRunWhole("your own code runs inside it")
        sizes = [min(size, rows - start) for start in range(0, rows, size)]
        return join_outputs(self.outputs_of(split_inputs(inputs, sizes), inputs.get("position_ids")), sizes)

    def outputs_of(self, groups: list[dict[str, Any]], positions: Tensor | None) -> list[Any]:
        """Run each group as one checkpoint. `positions` are the whole batch's, if the caller has given any."""
        outputs = []
        with self._rope_of_whole_batch(positions), small_tensors_mapped():
            for group in groups:
                next_draws_alike = IS_IN_GRADIENT_CHECK and group is not groups[-1]
                with torch.random.fork_rng(devices=[], enabled=next_draws_alike):
                    outputs.append(self._checkpointed(group))
            self._snapshot = Snapshot(self._backbone)  # Inside the block, so that it has the hooks on the rope.
        return outputs

    def _rope_of_whole_batch(self, positions: Tensor | None) -> contextlib.AbstractContextManager[None]:
        """Keep the batch's rope. Groups keep its width, so only positions that the caller gives can differ."""
        if positions is None or not switching_ropes(self._backbone):
            return contextlib.nullcontext()
        return positions_reaching(self._backbone, int(positions.max()) + 1)

    def _checkpointed(self, group: dict[str, Any]) -> Any:
        values, structure = tree_flatten(group)
        host_random_state = _host_random_state()

        def run_group(*values: Any) -> Any:
            with self._as_in_first_pass(host_random_state):
                return without_caches(self._own_forward(self._backbone, **tree_unflatten(values, structure)))

        # Groups that shared autocast's copy of a weight would sum their gradients in half precision.
        torch.clear_autocast_cache()
        return checkpoint(run_group, *map(_safe_from_writes, values), use_reentrant=False)

    @contextlib.contextmanager
    def _as_in_first_pass(self, host_random_state: tuple[Any, Any]) -> Iterator[None]:
        """In backward, restore what torch's checkpoint does not. That covers autocast and torch's random state."""
        with contextlib.ExitStack() as undo:
            if self._snapshot is not None:
                undo.enter_context(self._snapshot.restored())
                undo.callback(_set_host_random_state, _host_random_state())
                _set_host_random_state(host_random_state)
                undo.enter_context(replaying(self._backbone))
            yield


def _safe_from_writes(value: Any) -> Any:
    """Copy ids and masks, which are small, and which a loss may overwrite to make its second view of the batch."""
    if isinstance(value, Tensor) and value.ndim <= 2 and not value.requires_grad:
        return value.clone()
    return value


def _host_random_state() -> tuple[Any, Any]:
    """Return the state of Python's and NumPy's generators, from which SpecAugment and some LayerDrops draw."""
    return random.getstate(), np.random.get_state()


def _set_host_random_state(state: tuple[Any, Any]) -> None:
    of_python, of_numpy = state
    random.setstate(of_python)
    np.random.set_state(of_numpy)
