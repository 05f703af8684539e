"""A saved run may be someone else's. The code that it names runs only if this machine has run that code before.

The record is transformers' module cache, where it copies each file just before running it.
"""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from autofit.errors import BadInput
from autofit.knobs import KNOBS, Candidate
from autofit.workload.source import BITSANDBYTES, DEQUANTIZED, model_file
from autofit.workload.tasks import TASKS
from autofit.workload.workload import Workload

_KERNEL_KEY = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_BUILT_IN = re.compile(r"eager|sdpa|flex_attention|flash_attention_\d|(grouped|batched)_mm")
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.(\S+)\s+import|import\s+\.(\S+)\s*$)", re.MULTILINE)
_GENERATION_CODE = "custom_generate/generate.py"


class Untrusted(Workload):
    """Read from a saved run, for a caller who did not pass trust_remote_code. The mark is a type: no file sets it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workload) and dict(self) == dict(other)


def as_opened(workload: Workload, trust_remote_code: bool) -> Workload:
    return workload if trust_remote_code else Untrusted(**dict(workload))


def refuse_new_model_code(workload: Workload, candidate: Candidate, weights: str) -> None:
    """Before the model is built."""
    if not isinstance(workload, Untrusted):
        return
    try:
        KNOBS["attention"].read("attention", candidate.attention)
    except BadInput:
        _refuse(f"names the kernel attention={candidate.attention}")
    _refuse_kernels(workload.config)
    if weights != "real" and not workload.trust_remote_code:
        return
    config = _model_config(workload)
    _refuse_kernels(config)
    if not workload.trust_remote_code:
        return
    location, revision = workload.location, workload.revision
    if model_file(location, "adapter_config.json", revision):
        _refuse(f"names an adapter, {location}, whose base model may bring code")
    heads = [workload.auto_class, *(task.auto_class for task in TASKS.values() if workload.task not in TASKS)]
    classes = config.get("auto_map", {})
    for name in classes.keys() & heads:
        _refuse_new_class(classes[name], location, None)  # `from_config` takes no revision.
        if weights == "real":
            _refuse_new_class(classes[name], location, revision)
    if weights == "real" and model_file(location, _GENERATION_CODE, revision):
        _refuse_new_module(location, _GENERATION_CODE, revision)


def refuse_new_tokenizer_code(workload: Workload) -> None:
    if not isinstance(workload, Untrusted) or not workload.trust_remote_code:
        return
    for config in (_model_config(workload), _settings_in(workload, "tokenizer_config.json")):
        classes = config.get("auto_map", {})
        named = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
        # Of a slow and a fast class, transformers takes the fast one.
        if reference := named if isinstance(named, str) else named and (named[1] or named[0]):
            _refuse_new_class(reference, workload.location, workload.revision)


def _model_config(workload: Workload) -> dict[str, Any]:
    """The one that transformers will read, whatever result.json says that it holds."""
    config = _settings_in(workload, "config.json")
    if "configuration_files" in config:
        _refuse(f"names a model, {workload.location}, whose config.json points to other files")
    if workload.trust_remote_code:
        if not config:
            _refuse(f"may run code from {workload.location}, whose config.json cannot be read")
        if reference := config.get("auto_map", {}).get("AutoConfig"):
            _refuse_new_class(reference, workload.location, workload.revision)
    return config


def _settings_in(workload: Workload, name: str) -> dict[str, Any]:
    file = model_file(workload.location, name, workload.revision)
    try:
        return dict(json.loads(file.read_bytes())) if file else {}
    except (ValueError, TypeError):
        raise BadInput(f"{file} must hold one JSON object.") from None


def _refuse_kernels(config: object) -> None:
    for key, value in _entries(config):
        method = value.get("quant_method") if isinstance(value, dict) else None
        if key == "quantization_config" and value and method not in (BITSANDBYTES, *DEQUANTIZED):
            _refuse("names a quantized model, which may bring kernels")
        if _KERNEL_KEY.fullmatch(key):
            for kernel in value.values() if isinstance(value, dict) else [value]:
                if kernel is not None and not _BUILT_IN.fullmatch(str(kernel)):
                    _refuse(f"names the kernel {key}={kernel}")


def _entries(config: object) -> Iterator[tuple[str, object]]:
    """At any depth: each part of a model can have its own configuration."""
    if isinstance(config, dict):
        yield from config.items()
    for part in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _entries(part)


def _refuse_new_class(reference: str, location: str, revision: str | None) -> None:
    """`module.Class`, or `org/repo--module.Class`."""
    home, _, name = reference.rpartition("--")
    is_own = home in ("", location)
    _refuse_new_module(home or location, f"{name.partition('.')[0]}.py", revision if is_own else None)


def _refuse_new_module(location: str, module: str, revision: str | None) -> None:
    from huggingface_hub.constants import HF_HOME

    cache = Path(os.environ.get("HF_MODULES_CACHE", Path(HF_HOME, "modules")), "transformers_modules")
    has_run = {file.read_bytes() for file in cache.rglob("*.py") if file.is_file()}
    names = [module]
    for name in names:  # It grows by what each file imports.
        file = model_file(location, name, revision)
        if file is None or file.read_bytes() not in has_run:
            _refuse(f"names code that has not run on this machine: {name} in {location}")
        imported = map("".join, _RELATIVE_IMPORT.findall(file.read_text("utf-8", "replace")))
        names += {posixpath.join(posixpath.dirname(module), f"{each}.py") for each in imported} - set(names)


def _refuse(reason: str) -> NoReturn:
    raise BadInput(
        f"This saved run {reason}. If you trust it, add trust_remote_code=true to `autofit check`, "
        "or use autofit.load(RUN, trust_remote_code=True)."
    ) from None
