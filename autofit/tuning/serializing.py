"""Carrying a user's live objects to the workers."""

import contextlib
import copy
import dataclasses
import importlib
import io
import json
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from autofit.errors import BadInput
from autofit.tuning.script import Script

_ADDED_BY_ACCELERATE = ("_original_forward", "_is_accelerate_prepared")


def write_script(script: Script, file: Path) -> list[torch.Tensor]:
    """Returns every tensor that went into the file."""
    args = copy.copy(script.args)
    args.hub_token = None
    script = dataclasses.replace(script, args=args)
    try:
        with _unprepared(script.model):
            tensors, modules = _save(script, file, script.built)
    except Exception as error:
        raise BadInput(_why_not(script, file, error)) from None
    file.with_suffix(".json").write_text(json.dumps({"path": list(map(str, sys.path)), "modules": sorted(modules)}))
    return tensors


def import_modules_of(file: Path) -> None:
    """Before memory is counted: the user's process has imported them too. Some live beside the user's script."""
    needs = json.loads(file.with_suffix(".json").read_text())
    sys.path += [entry for entry in needs["path"] if entry not in sys.path]
    for module in needs["modules"]:
        with contextlib.suppress(ImportError):  # Then its objects travel whole.
            importlib.import_module(module)


def read_script(file: Path, device: str) -> Script:
    import_modules_of(file)
    script: Script = torch.load(file, weights_only=False)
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
            _save(None if isinstance(part, nn.Module) else part, io.BytesIO(), script.built)
        except Exception:
            culprit = name
            break
    return (
        f"Trials run in another process, and {culprit} cannot be copied there ({type(error).__name__}: {error}). "
        "Create what it holds, such as an open file or a lock, after tuning."
    )


@contextlib.contextmanager
def _unprepared(model: nn.Module) -> Iterator[None]:
    """A model that has been in a Trainer keeps accelerate's autocast wrapper, which refuses to be pickled."""
    attributes = vars(model)
    before = dict(attributes)
    if "_original_forward" in attributes:
        attributes["forward"] = attributes["_original_forward"]
    for name in _ADDED_BY_ACCELERATE:
        attributes.pop(name, None)
    try:
        yield
    finally:
        attributes.update(before)
