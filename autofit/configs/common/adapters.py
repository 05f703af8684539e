"""The keys of LoRA and of quantized weights, which the formats have in common."""

import re
from collections.abc import Collection
from typing import Any

from autofit.configs.format import ALL_LINEAR, Context, Groups
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.spec.workload import Workload

_EXPERT_PARAMETER = re.compile(r"(.*\.)?experts\.\w+")
_LAST_NAMES = re.compile(r"(?:[^|()]|\([^()]*\))*\.\(([\w|]+)\)(\w*)\$?")
"""A pattern that ends as `.(q|k|v)_proj` does."""


def read_adapters(keys: Keys, rank: int | None, alpha: int | None, dropout: float) -> dict[str, Any]:
    """Read LoRA's settings, given the framework's defaults. axolotl and TRL name these keys alike."""
    defaults = {"lora_r": rank, "lora_alpha": alpha, "lora_dropout": dropout}
    settings = {name: keys.setting(name, name, default) for name, default in defaults.items()}
    settings["use_dora"] = keys.flag(keys.first("use_dora", "peft_use_dora"))
    return settings | {"modules_to_save": keys.modules("lora_modules_to_save", "modules_to_save", ())}


def _pattern_of_modules(keys: Keys) -> re.Match[str] | None:
    pattern = keys.peek("lora_target_modules")
    return _LAST_NAMES.fullmatch(pattern) if isinstance(pattern, str) and len(pattern) < 300 else None


def has_pattern_of_modules(keys: Keys) -> bool:
    """Whether names stand in for the file's pattern. They may match more modules than it does."""
    return _pattern_of_modules(keys) is not None


def read_target_modules(keys: Keys) -> tuple[str, ...] | None:
    key = "lora_target_modules"
    if found := _pattern_of_modules(keys):
        stems, ending = found.groups()
        names = tuple(stem + ending for stem in stems.split("|"))
        keys.used.add(key)
        if "lora_targets" not in keys.overridden:
            keys.notes.append(f"{','.join(names)} stand in for the pattern in {key}, and match all that it does.")
        return names
    modules: tuple[str, ...] | None = keys.modules(key, "lora_targets", None)
    return modules


def read_target_parameters(keys: Keys) -> tuple[str, ...]:
    key = "lora_target_parameters"
    given = keys.modules(key, "lora_targets", ()) or ()
    # A bare name would be taken for a module's.
    names = tuple(name if "." in name else f"experts.{name}" for name in given)
    if not all(map(_EXPERT_PARAMETER.fullmatch, names)):
        keys.refuse_unless(key, "adapters on parameters other than fused experts", "lora_targets=all-linear")
        return ()
    return names


def modules_and_parameters(targets: Collection[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    parameters = tuple(filter(_EXPERT_PARAMETER.fullmatch, targets))
    return tuple(name for name in targets if name not in parameters), parameters


def write_adapters(
    workload: Workload, targets: Changes, rank_key: str = "lora_r", dora_key: str = "use_dora"
) -> Groups:
    alpha = int(workload.lora_alpha) if float(workload.lora_alpha).is_integer() else workload.lora_alpha
    return {
        "lora_r": {rank_key: workload.lora_r},
        "lora_alpha": {"lora_alpha": alpha},
        "lora_dropout": {"lora_dropout": workload.lora_dropout},
        "lora_targets": targets,
        "modules_to_save": {"lora_modules_to_save": list(workload.modules_to_save) or None},
        "use_dora": {dora_key: workload.use_dora},
    }


def write_target_parameters(workload: Workload, keys: Keys) -> Changes:
    key = "lora_target_parameters"
    _, parameters = modules_and_parameters(workload.lora_targets)
    return {key: list(parameters)} if parameters else keys.present({key: None})


def names_experts(target: str) -> bool:
    """Say whether peft takes this name for fused experts or their router. It is one that experts' modules had."""
    return target.rpartition(".")[2] in ("w1", "w2", "w3", "gate_proj", "up_proj", "down_proj", "gate")


def has_all_linear(workload: Workload) -> bool:
    return ALL_LINEAR[0] in workload.lora_targets


def quantization(
    has_adapters: bool, bits: int | None, is_nested: bool, context: Context
) -> tuple[dict[str, Any], bool]:
    """Return the method's knobs, and whether the weights have 8 bits. A quantized checkpoint overrules the file."""
    saved = context.config.get("quantization_config") or {}
    if saved.get("quant_method") == "bitsandbytes":
        bits = 8 if saved.get("load_in_8bit") or saved.get("_load_in_8bit") else 4
        is_nested = bool(saved.get("bnb_4bit_use_double_quant"))
    if not has_adapters:
        return {"method": "full"}, False
    if not bits:
        return {"method": "lora"}, False
    return {"method": "qlora", "double_quant": is_nested and bits == 4}, bits == 8
