"""Where LoRA's adapters go. The names have no layer numbers, so they hold for a model of any depth."""

import re
from typing import Any

import peft
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import nn

from autofit.hf.peft import refuses_adapter
from autofit.models.experts import fused_experts, seeming_unquantized
from autofit.models.layers import LINEAR_TYPES, classifier_heads, find_towers
from autofit.models.mixers import uncalled_linears
from autofit.spec.workload import Workload

ALL_LINEAR = "all-linear"


def wrap_in_lora(model: nn.Module, workload: Workload) -> nn.Module:
    options = lora_options(model, workload)
    # peft refuses dropout beside adapters on fused experts. axolotl leaves it out on those alone.
    later_dropout = 0
    if workload.targets_leaves and fused_experts(model):
        later_dropout = options.pop("lora_dropout")
    with seeming_unquantized(model):
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**options), autocast_adapter_dtype=False)
    if later_dropout:
        for layer in wrapped.modules():
            if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
                layer.lora_dropout.update({name: nn.Dropout(later_dropout) for name in layer.lora_dropout})
    return wrapped


def lora_options(model: nn.Module, workload: Workload) -> dict[str, Any]:
    """Return the keywords of peft's LoraConfig, for a model that has no adapters yet."""
    experts = fused_experts(model)
    # A bare down_proj is left to peft, which maps the names that experts had before they were fused.
    parameters = [
        target for target in workload.lora_targets if "." in target and any(_ends_in(name, target) for name in experts)
    ]
    modules = [target for target in workload.lora_targets if target not in parameters]
    if why_experts_get_no_adapters(workload):
        parameters = []
    return {
        "r": workload.lora_r,
        "lora_alpha": int(workload.lora_alpha) if float(workload.lora_alpha).is_integer() else workload.lora_alpha,
        "lora_dropout": workload.lora_dropout,
        "use_dora": workload.use_dora,
        "use_rslora": workload.use_rslora,
        "target_modules": _target_modules(model, modules, workload, has_experts=bool(experts)),
        "target_parameters": parameters or None,
        "exclude_modules": _excluded_modules(model),
        "modules_to_save": list(workload.modules_to_save) or None,
        "task_type": workload.task_type.peft_task,
    }


def why_experts_get_no_adapters(workload: Workload) -> str | None:
    """Name the setting with which peft cannot adapt fused experts, or return None."""
    if workload.use_dora:
        return "use_dora=true"
    if workload.lora_dropout and not workload.targets_leaves:
        return f"lora_dropout={workload.lora_dropout:g}"
    return None


def _target_modules(model: nn.Module, targets: list[str], workload: Workload, has_experts: bool) -> str | list[str]:
    """Return the targets as they were given where peft reads them rightly, and else spell them out."""
    has_all_linear = ALL_LINEAR in targets
    spares_experts = why_experts_get_no_adapters(workload) or (has_all_linear and not workload.adapts_experts)
    has_more_than_all_linear = has_all_linear and len(targets) > 1  # peft takes that word only by itself.
    if not (has_experts and spares_experts) and not has_more_than_all_linear:
        return ALL_LINEAR if has_all_linear else targets
    if workload.targets_leaves and not workload.use_dora:
        leaves = {name.rpartition(".")[2] for name in _spelled_out(model, [ALL_LINEAR], workload)}
        return sorted({*leaves, *targets} - {ALL_LINEAR})
    return _spelled_out(model, targets, workload)


def _spelled_out(model: nn.Module, targets: list[str], workload: Workload) -> list[str]:
    """Name the targeted modules with their parents, so that peft does not take them for the experts' too."""
    outside_all_linear = [model.get_output_embeddings(), *find_towers(model).values()]
    if workload.task_type.predicts_class:
        outside_all_linear += classifier_heads(model)
    left_out = {module for part in outside_all_linear if part is not None for module in part.modules()}

    found = set()
    for name, module in model.named_modules():
        if not isinstance(module, (*LINEAR_TYPES, nn.Embedding, nn.Conv1d)):
            continue
        within_layer = _within_layer(name)
        if ALL_LINEAR in targets and isinstance(module, LINEAR_TYPES) and module not in left_out:
            found.add(within_layer)
        for target in targets:
            if _ends_in(name, target):  # The longer name is kept, as a target may name a single layer.
                found.add(target if _ends_in(target, within_layer) else within_layer)
    return sorted(found)


def _excluded_modules(model: nn.Module) -> str | None:
    """Return a pattern for the towers, and for the linear modules that cannot take an adapter."""
    unadaptable = uncalled_linears(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and _peft_fails_on(model, name, module):
            unadaptable.append(name)
    patterns = [rf"{re.escape(name)}(\..*)?" for name in find_towers(model)]
    patterns += [rf".*\.{re.escape(name)}" for name in dict.fromkeys(map(_within_layer, unadaptable))]
    return "|".join(patterns) or None


def _peft_fails_on(model: nn.Module, name: str, linear: nn.Linear) -> bool:
    """peft refuses some modules. It also wraps a subclass that is no plain map, such as a router with two outputs."""
    if refuses_adapter(model, name.rpartition(".")[2]):
        return True
    if type(linear).__module__.startswith(("torch.", "bitsandbytes.")):
        return False
    try:
        output = linear(linear.weight.new_zeros(2, linear.in_features))
        return output.shape != (2, linear.out_features)
    except (ValueError, TypeError, AttributeError, RuntimeError):
        return True


def _within_layer(name: str) -> str:
    """Turn "model.layers.3.mlp.up_proj" into "mlp.up_proj"."""
    return re.sub(r"^.*?\.\d+\.", "", name)


def _ends_in(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
