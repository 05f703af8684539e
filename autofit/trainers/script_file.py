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

from autofit.errors import BadInput
from autofit.hf.accelerator import unprepared
from autofit.hf.models import reduce_for_pickle
from autofit.models.patching import unpatched
from autofit.techniques import knobs_of
from autofit.techniques.attention import implementation
from autofit.trainers.script import Script
from autofit.trainers.script_outputs import outputs_of_original, refuse_unlike_copy


def write_script(script: Script, file: Path, batch: dict[str, Any] | None) -> list[torch.Tensor]:
    """Returns every tensor that went into the file. The copy's outputs for `batch` will be held to the model's."""
    args = copy.copy(script.args)
    args.hub_token = None
    try:
        with contextlib.ExitStack() as stack:
            for model in (script.model, *script.other_models):
                stack.enter_context(unprepared(model))
                stack.enter_context(unpatched(model))  # By an earlier result. Trials begin from stock.
            outputs = outputs_of_original(script.model, batch) if batch else None
            script = dataclasses.replace(script, args=args, outputs=outputs)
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
    }
    file.with_suffix(".json").write_text(json.dumps(needs))
    return [*tensors, *more_tensors]


@functools.cache
def datasets_of(file: Path) -> dict[str, Any]:
    """Before memory is counted, as the script's modules are imported: the user's process holds both already."""
    needs = json.loads(file.with_suffix(".json").read_text())
    sys.path += [entry for entry in needs["path"] if entry not in sys.path]  # Some live beside the user's script.
    # Hooks are kept by number, so one that a trial adds would otherwise replace one of the user's.
    RemovableHandle.next_id = max(RemovableHandle.next_id, needs["hooks"])
    for module in needs["modules"]:
        with contextlib.suppress(ImportError):  # Then its objects travel whole.
            importlib.import_module(module)
    return dict(torch.load(file.with_suffix(".data"), weights_only=False))


def read_script(file: Path, device: str, compares: bool = False) -> Script:
    datasets = datasets_of(file)
    script: Script = torch.load(file, weights_only=False)
    script.datasets = datasets
    implementation(knobs_of(script.model)["attention"])
    if compares and script.outputs:
        refuse_unlike_copy(script.model, script.outputs)
    script.arrive(device)
    return script


def _save(value: object, file: Path | io.BytesIO, trainer: object) -> tuple[list[torch.Tensor], set[str]]:
    tensors, modules = [], set()

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: object) -> Any:
            if trainer is not None and item is trainer:
                return object.__new__, (type(item),)
            if isinstance(item, type | types.FunctionType | types.ModuleType):
                modules.add(item.__name__ if isinstance(item, types.ModuleType) else str(item.__module__))
            if reduced := reduce_for_pickle(item):
                return reduced
            if isinstance(item, torch.Tensor):
                tensors.append(item)
                if isinstance(item, nn.Parameter) and type(item) is not nn.Parameter:
                    # torch would rebuild bitsandbytes' weights as plain parameters.
                    rebuild = torch.Tensor._make_subclass
                    return rebuild, (type(item), item.data, item.requires_grad), vars(item), None, None, _set_attributes
            return super().reducer_override(item)

    # torch.save streams each tensor to the file, where a plain pickle would hold a second copy of the model.
    pickling = types.ModuleType("cloudpickle")
    vars(pickling).update(Pickler=Pickler)
    torch.save(value, file, pickle_module=pickling, pickle_protocol=cloudpickle.DEFAULT_PROTOCOL)
    return tensors, modules & sys.modules.keys() - {"__main__", "__mp_main__"}


def _set_attributes(item: object, attributes: dict[str, Any]) -> None:
    vars(item).update(attributes)


def _why_not(script: Script, file: Path, error: Exception) -> str:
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
