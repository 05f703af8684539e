"""Carrying a user's live objects to the workers."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import io
import json
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from autofit.devices.ranks import is_in_a_group
from autofit.errors import BadInput
from autofit.hf.accelerator import fsdp_settings, unprepared
from autofit.hf.models import reduce_for_pickle
from autofit.models.hooks import has_users_gradient_hooks
from autofit.models.patching import unpatched
from autofit.spec.keys import MAX_DEVICES
from autofit.techniques import knobs_of
from autofit.techniques.attention import implementation
from autofit.trainers.script import Script
from autofit.trainers.script_outputs import outputs_of_original, refuse_unlike_copy

_FIRST_CARD = {f"cuda:{card}": "cuda:0" for card in range(MAX_DEVICES)}


def write_script(script: Script, file: Path, batch: dict[str, Any] | None) -> list[torch.Tensor]:
    """Save the script, and return every tensor that went into its files.

    The model's outputs for `batch` are saved too, so that a worker can check its copy against them.
    """
    args = copy.copy(script.args)
    args.hub_token = None
    args.fsdp_plugin_args = fsdp_settings(args) if script.parallel == "fsdp" else None  # A worker has no launcher.
    try:
        with contextlib.ExitStack() as stack:
            for model in (script.model, *script.other_models):
                stack.enter_context(unprepared(model))
                stack.enter_context(unpatched(model))  # By an earlier result. Trials begin from stock.
            outputs = outputs_of_original(script.model, batch) if batch else None
            has_gradient_hooks = has_users_gradient_hooks(script.model.parameters())
            script = dataclasses.replace(script, args=args, outputs=outputs, has_gradient_hooks=has_gradient_hooks)
            tensors, modules = _save(script, file, script.trainer)
    except Exception as error:
        raise BadInput(_why_not(script, file, error)) from None
    try:
        more_tensors, more_modules = _save(script.datasets_in_reach(), file.with_suffix(".data"), None)
    except Exception:  # Few trainers read them, and a stream often cannot be copied.
        more_tensors, more_modules = _save({}, file.with_suffix(".data"), None)
    needs = {
        "path": list(map(str, sys.path)),
        "modules": sorted(modules | more_modules),
        "hooks": RemovableHandle.next_id,
        "tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
    }
    file.with_suffix(".json").write_text(json.dumps(needs))
    return [*tensors, *more_tensors]


@functools.cache
def datasets_of(file: Path) -> dict[str, Any]:
    """Import the script's modules, take over its process's settings, and return its data sets.

    Call it before memory is counted, since the user's process holds both already.
    """
    needs = json.loads(file.with_suffix(".json").read_text())
    sys.path += [entry for entry in needs["path"] if entry not in sys.path]  # Some live beside the user's script.
    # Hooks are kept by number, so one that a trial adds would otherwise replace one of the user's.
    RemovableHandle.next_id = max(RemovableHandle.next_id, needs["hooks"])
    torch.backends.cuda.matmul.allow_tf32 = needs["tf32"]  # `tf32=True` acts only where the arguments are built.
    for module in needs["modules"]:
        with contextlib.suppress(ImportError):  # Then its objects travel whole.
            importlib.import_module(module)
    return dict(_load(file.with_suffix(".data")))


def read_script(file: Path, device: str, compares: bool = False) -> Script:
    """Load the script in a worker. If it `compares`, refuse a model whose outputs are not the original's."""
    datasets = datasets_of(file)
    script: Script = _load(file)
    script.datasets = datasets
    implementation(knobs_of(script.model)["attention"])
    if compares and script.outputs:
        refuse_unlike_copy(script.model, script.outputs)
    script.arrive(device)
    return script


def _load(file: Path) -> Any:
    """A worker sees one card, which its rank may know by another number."""
    return torch.load(file, map_location=_FIRST_CARD, weights_only=False)


def _save(value: object, file: Path | io.BytesIO, trainer: object) -> tuple[list[torch.Tensor], set[str]]:
    """Pickle a value, with `trainer` as an empty shell. Return the tensors in it, and the modules that it needs."""
    tensors = []
    modules = set()

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: object) -> Any:
            if trainer is not None and item is trainer:
                return object.__new__, (type(item),)
            if is_in_a_group() and item is torch.distributed.group.WORLD:
                return _own_group, ()
            if isinstance(item, types.ModuleType):
                modules.add(item.__name__)
            elif isinstance(item, type | types.FunctionType):
                modules.add(str(item.__module__))
            if reduced := reduce_for_pickle(item):
                return reduced
            if isinstance(item, torch.Tensor):
                tensors.append(item)
                if isinstance(item, nn.Parameter) and type(item) is not nn.Parameter:
                    return _reduce_keeping_class(item)
            return super().reducer_override(item)

    # torch.save streams each tensor to the file, where a plain pickle would hold a second copy of the model.
    pickling = types.ModuleType("cloudpickle")
    vars(pickling).update(Pickler=Pickler)
    torch.save(value, file, pickle_module=pickling, pickle_protocol=cloudpickle.DEFAULT_PROTOCOL)
    importable = sys.modules.keys() - {"__main__", "__mp_main__"}
    return tensors, modules & importable


def _own_group() -> object:
    return torch.distributed.group.WORLD


def _reduce_keeping_class(weight: nn.Parameter) -> tuple[Any, ...]:
    """Tell pickle how to rebuild a weight of bitsandbytes', which torch would turn into a plain parameter."""
    arguments = (type(weight), weight.data, weight.requires_grad)
    # In pickle's order: a function, its arguments, the state, no list items, no dict items, and what sets the state.
    return torch.Tensor._make_subclass, arguments, vars(weight), None, None, _set_attributes


def _set_attributes(item: object, attributes: dict[str, Any]) -> None:
    vars(item).update(attributes)


def _why_not(script: Script, file: Path, error: Exception) -> str:
    """Explain why the script could not be saved. Its parts are tried one by one, to name the one at fault."""
    if isinstance(error, OSError) or "PytorchStreamWriter" in str(error) or "enforce fail" in str(error):
        return f"The model could not be written to {file.parent} for the trials. Set TMPDIR to a disk with room."
    culprit = "the model"
    for name, part in {"args": script.args, **script.parts}.items():
        try:
            _save(None if isinstance(part, nn.Module) else part, io.BytesIO(), script.trainer)
        except Exception:
            culprit = name
            break
    return (
        f"Trials run in another process, and {culprit} cannot be copied there ({type(error).__name__}: {error}). "
        "Create what it holds, such as an open file or a lock, after tuning."
    )
