"""Whether a worker's copy of the user's model computes what the original does. A patch to a class does not travel."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import set_seed

from autofit.devices.own_process import keeping_random_state
from autofit.devices.ranks import without_collectives
from autofit.errors import BadInput
from autofit.trainers.isolation import isolated
from autofit.values import GIB

_LARGEST_BYTES = GIB
_KEPT_ELEMENTS = 4096


class Outputs(NamedTuple):
    batch: dict[str, Any]
    tensors: list[torch.Tensor]


def outputs_of_original(model: nn.Module, batch: dict[str, Any]) -> Outputs | None:
    """Run a copy of the model. Return None if that is not cheap, or if it takes the trainer or other ranks."""
    is_compiled = any(module._compiled_call_impl or hasattr(module, "_orig_mod") for module in model.modules())
    if is_compiled or sum(weight.nbytes for weight in model.parameters()) > _LARGEST_BYTES:
        return None
    try:
        # A forward may write to weights, buffers and hooks. This copy, unlike a worker's, has the process's patches.
        with without_collectives():
            return Outputs(batch, _run(_copy_with_own_hooks(model), batch))
    except Exception:
        return None


def _copy_with_own_hooks(model: nn.Module) -> nn.Module:
    """A deep copy would share the hooks that are plain functions, and whatever they count or collect."""
    tables = [table for module in model.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
    functions = [hook for table in tables for hook in table.values() if inspect.isfunction(hook)]
    return copy.deepcopy(model, memo={id(hook): isolated(hook) for hook in functions})


def refuse_unlike_copy(model: nn.Module, original: Outputs) -> None:
    tensors = _run(model, original.batch)
    tolerance = 0.01 if all(weight.dtype == torch.float32 for weight in model.parameters()) else 0.05
    if _differ(tensors, original.tensors, tolerance):
        raise BadInput(
            "Trials run in another process, and the model's copy there gives other outputs than yours. Has your script "
            "patched a library's class or function? Patch the model's own modules, or subclass them, and tune again."
        )


def _differ(copied: list[torch.Tensor], original: list[torch.Tensor], tolerance: float) -> bool:
    if list(map(len, copied)) != list(map(len, original)):
        return True
    pairs = zip(copied, original, strict=True)
    return any((ours - theirs).norm() > tolerance * theirs.norm() for ours, theirs in pairs)


def _run(model: nn.Module, batch: dict[str, Any]) -> list[torch.Tensor]:
    """Return the last elements of each of the model's floating-point outputs, with zeros where they are not finite."""
    device = next(model.parameters()).device
    with keeping_random_state(device), torch.no_grad():
        set_seed(0)
        outputs = model(**tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), batch))
    floats = (leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.is_floating_point())
    return [leaf.flatten()[-_KEPT_ELEMENTS:].float().cpu().nan_to_num(nan=0, posinf=0, neginf=0) for leaf in floats]
