"""A saved run may be someone else's, so the code that it names runs only if its reader says so.

`read_run` marks the workload of every run that it opens, unless its caller passed `trust_remote_code`. The two modules
that hand a name to transformers, models/weights.py and data/tokenizing/tokenizer.py, ask here what they may pass.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from autofit.errors import BadInput
from autofit.records.prediction import PlannedCard
from autofit.records.run import Run
from autofit.shell_text import without_setting
from autofit.spec.source import BITSANDBYTES, DEQUANTIZED, catalogued, model_file
from autofit.spec.workload import Workload

_KERNEL_KEY = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_BUILT_IN = re.compile(r"eager|sdpa(-repeat)?|flex_attention|flash_attention_\d|(grouped|batched)_mm")


class Untrusted(Workload):
    """A workload whose `trust_remote_code` says only how it was measured. The mark is a type, so no file sets it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workload) and dict(self) == dict(other)


def as_opened(workload: Workload, trust_remote_code: bool) -> Workload:
    """Return a saved workload, marked unless the caller trusts it."""
    kind = Workload if trust_remote_code else Untrusted
    return kind(**dict(workload))


def run_as_opened(run: Run, trust_remote_code: bool) -> Run:
    """Return a saved run with its workload marked, and with no trust in the commands that it offers for pasting."""
    cards = run.cards if trust_remote_code else tuple(map(_without_trust, run.cards))
    return run.model_copy(update={"workload": as_opened(run.workload, trust_remote_code), "cards": cards})


def _without_trust(card: PlannedCard) -> PlannedCard:
    if not card.command:
        return card
    return card.model_copy(update={"command": without_setting(card.command, "trust_remote_code")})


def is_trusted(workload: Workload) -> bool:
    """Return whether this process's own caller allowed the model's code. Only then is that written or printed."""
    return workload.trust_remote_code and not isinstance(workload, Untrusted)


def needs_trust(workload: Workload) -> bool:
    """Return whether the model was measured with code of its own, which the caller has not allowed."""
    return workload.trust_remote_code and not is_trusted(workload) and "auto_map" in workload.config


def may_run_model_code(workload: Workload) -> bool:
    """Return the `trust_remote_code` for transformers. Refuse a model that would not be the measured one without it."""
    if needs_trust(workload):
        _refuse(f"was measured with the code in {workload.location}")
    if isinstance(workload, Untrusted):
        refuse_kernels(workload, workload.config)
    return is_trusted(workload)


def may_run_tokenizer_code(workload: Workload) -> bool:
    """Return the `trust_remote_code` for the tokenizer at `workload.location`, or refuse as for a model."""
    if workload.trust_remote_code and not is_trusted(workload):
        settings = model_file(workload.location, "tokenizer_config.json", workload.revision)
        if settings and _names_code(settings):
            _refuse(f"was measured with the tokenizer's code in {workload.location}")
    return is_trusted(workload)


def refuse_kernels(workload: Workload, config: object) -> None:
    """Refuse a configuration that has transformers download a kernel, which it does without `trust_remote_code`."""
    if not isinstance(workload, Untrusted):
        return
    for key, value in _entries(config):
        if key == "quantization_config" and value and not _is_stock_quantization(value):
            _refuse("names a quantized model, which may bring kernels")
        if _KERNEL_KEY.fullmatch(str(key)):
            kernels = value.values() if isinstance(value, dict) else [value]
            for kernel in kernels:
                if kernel is not None and not _BUILT_IN.fullmatch(str(kernel)):
                    _refuse(f"names the kernel {key}={kernel}")


def refuse_adapter(workload: Workload) -> None:
    """Refuse weights that come with an adapter: its configuration can name another model, and modules to import."""
    if isinstance(workload, Untrusted) and model_file(workload.location, "adapter_config.json", workload.revision):
        _refuse(f"names an adapter, {workload.location}, which may bring code")


def may_keep_trust(workload: Workload) -> bool:
    """Return whether a copy of a config may keep its own `trust_remote_code: true`.

    The run says which file is copied, so that line stays only if the caller gave it or the model has no code to run.
    """
    if not isinstance(workload, Untrusted):
        return True
    if not os.path.isdir(workload.location):
        return catalogued(workload.location) is not None and workload.revision is None
    folder = Path(workload.location)
    has_code = os.path.exists(folder / "custom_generate") or os.path.exists(folder / "adapter_config.json")
    return not has_code and not any(map(_names_code, folder.glob("*config.json")))


def _names_code(file: Path) -> bool:
    try:
        return not file.is_file() or "auto_map" in json.loads(file.read_bytes())
    except (OSError, ValueError, TypeError, RecursionError):
        return True  # What cannot be read cannot be cleared.


def _is_stock_quantization(settings: object) -> bool:
    if not isinstance(settings, dict):
        return False
    is_early_bitsandbytes = "quant_method" not in settings and (
        "load_in_4bit" in settings or "load_in_8bit" in settings
    )
    return is_early_bitsandbytes or settings.get("quant_method") in (BITSANDBYTES, *DEQUANTIZED)


def _entries(config: object) -> Iterator[tuple[object, object]]:
    """Yield the keys and values at any depth: each part of a model can have its own configuration."""
    if isinstance(config, dict):
        yield from config.items()
        config = list(config.values())
    if isinstance(config, list | tuple):
        for part in config:
            yield from _entries(part)


def _refuse(reason: str) -> NoReturn:
    raise BadInput(
        f"This saved run {reason}. If you trust it, add trust_remote_code=true to the command, "
        "or use autofit.load(RUN, trust_remote_code=True)."
    ) from None
