"""Where LoRA's adapters go. The names have no layer numbers, so they hold for a model of any depth."""

import re
from typing import Any

import peft
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import nn

from autofit.models.experts import fused_experts, seeming_unquantized
from autofit.models.layers import LINEAR_TYPES, find_towers
from autofit.models.mixers import uncalled_linears
from autofit.spec.workload import Workload

ALL_LINEAR = "all-linear"
_ANY_LORA = peft.LoraConfig()


def wrap_in_lora(model: nn.Module, workload: Workload) -> nn.Module:
    options = lora_options(model, workload)
    # peft refuses dropout beside adapters on fused experts. axolotl leaves it out on those alone.
    dropout = options.pop("lora_dropout") if workload.targets_leaves and fused_experts(model) else 0
    with seeming_unquantized(model):
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**options), autocast_adapter_dtype=False)
    for layer in wrapped.modules() if dropout else ():
        if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
            layer.lora_dropout.update({name: nn.Dropout(dropout) for name in layer.lora_dropout})
    return wrapped


def lora_options(model: nn.Module, workload: Workload) -> dict[str, Any]:
    """The keywords of peft's LoraConfig, for a model that has no adapters yet."""
    experts = fused_experts(model)
    # A bare down_proj is left to peft, which maps the names that experts had before they were fused.
    parameters = [each for each in workload.lora_targets if "." in each and any(_ends_in(n, each) for n in experts)]
    modules = [each for each in workload.lora_targets if each not in parameters]
    linears = ((name, part) for name, part in model.named_modules() if isinstance(part, nn.Linear))
    unadaptable = [*uncalled_linears(model), *(name for name, part in linears if _peft_fails_on(model, name, part))]
    excluded = [rf"{re.escape(name)}(\..*)?" for name in find_towers(model)]
    excluded += dict.fromkeys(rf".*\.{re.escape(_within_layer(name))}" for name in unadaptable)
    targets: str | list[str] = ALL_LINEAR if modules == [ALL_LINEAR] else modules
    if why_experts_get_no_adapters(workload):
        parameters = []
    spares_experts = why_experts_get_no_adapters(workload) or (ALL_LINEAR in modules and not workload.adapts_experts)
    if (experts and spares_experts) or (ALL_LINEAR in modules and len(modules) > 1):
        targets = _modules_alone(model, modules, workload)
        if workload.targets_leaves and not workload.use_dora:
            leaves = {name.rpartition(".")[2] for name in _modules_alone(model, [ALL_LINEAR], workload)}
            targets = sorted({*leaves, *modules} - {ALL_LINEAR})
    return {
        "r": workload.lora_r,
        "lora_alpha": int(workload.lora_alpha) if float(workload.lora_alpha).is_integer() else workload.lora_alpha,
        "lora_dropout": workload.lora_dropout,
        "use_dora": workload.use_dora,
        "use_rslora": workload.use_rslora,
        "target_modules": targets,
        "target_parameters": parameters or None,
        "exclude_modules": "|".join(excluded) or None,
        "modules_to_save": list(workload.modules_to_save) or None,
        "task_type": workload.task_type.peft_task,
    }


def why_experts_get_no_adapters(workload: Workload) -> str | None:
    if workload.use_dora:
        return "use_dora=true"
    return f"lora_dropout={workload.lora_dropout:g}" if workload.lora_dropout and not workload.targets_leaves else None


def _peft_fails_on(model: nn.Module, name: str, linear: nn.Linear) -> bool:
    """It refuses some of Mamba's, and wraps a subclass that is no plain map, such as a router with two outputs."""
    try:
        peft.LoraModel._check_target_module_compatiblity(None, _ANY_LORA, model, name.rpartition(".")[2])
        is_stock = type(linear).__module__.startswith(("torch.", "bitsandbytes."))
        return not is_stock and linear(linear.weight.new_zeros(2, linear.in_features)).shape != (2, linear.out_features)
    except (ValueError, TypeError, AttributeError, RuntimeError):
        return True


def _modules_alone(model: nn.Module, targets: list[str], workload: Workload) -> list[str]:
    """With their parents' names, so that peft does not take them for the experts' too."""
    heads = [each for each in model.children() if workload.task_type.predicts_class and each is not model.base_model]
    ends = {part for head in (*heads, model.get_output_embeddings()) if head is not None for part in head.modules()}
    ends |= {part for tower in find_towers(model).values() for part in tower.modules()}
    found = set()
    for name, module in model.named_modules():
        if ALL_LINEAR in targets and isinstance(module, LINEAR_TYPES) and module not in ends:
            found.add(_within_layer(name))
        if isinstance(module, (*LINEAR_TYPES, nn.Embedding, nn.Conv1d)):
            named = (target for target in targets if _ends_in(name, target))
            found.update(target if _ends_in(target, _within_layer(name)) else _within_layer(name) for target in named)
    return sorted(found)


def _within_layer(name: str) -> str:
    return re.sub(r"^.*?\.\d+\.", "", name)


def _ends_in(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
