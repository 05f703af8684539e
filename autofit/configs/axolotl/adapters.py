"""axolotl's keys for adapters and quantized weights, and what they come to on a mixture of experts."""

from collections.abc import Collection
from typing import Any

from autofit.configs.common import adapters
from autofit.configs.format import ALL_LINEAR, Context, Groups
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.errors import BadInput
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload

_ATTENTION_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj")


def read_method(keys: Keys) -> tuple[bool, int | None]:
    """Return whether the file has adapters, and the bits of its quantized weights, if it has those."""
    adapter = keys.word("adapter") if keys.is_on("adapter") else None
    if adapter not in (None, "lora", "qlora"):
        keys.refuse_unless("adapter", f"{adapter!r:.40}, a kind other than lora and qlora", "method=lora", off="lora")
        adapter = "lora"
    is_4bit = keys.flag("load_in_4bit")
    is_8bit = keys.flag("load_in_8bit")
    if is_4bit != (adapter == "qlora") or (is_8bit and adapter != "lora"):
        if "method" not in keys.overridden:
            where = keys.where(keys.first("load_in_4bit", "load_in_8bit", "adapter"))
            raise BadInput(
                f"{where}: `load_in_4bit: true` goes with `adapter: qlora`, and `load_in_8bit: true` with "
                "`adapter: lora`. Write one pair, or add method=qlora."
            )
        keys.unreadable.add("method")
        keys.replaced |= keys.present({"load_in_8bit": False}) | {"load_in_4bit": adapter == "qlora"}
        is_8bit = False
    if adapter == "qlora":
        return True, 4
    return adapter is not None, 8 if is_8bit else None


def leaves_all_linear_to_peft(keys: Keys) -> bool:
    """Say whether peft itself expands all-linear.

    Under lora_target_linear, axolotl lists last names, which reach fused experts only beside a dense MLP.
    """
    return keys.peek("lora_target_modules") == ALL_LINEAR[0] and not keys.is_on("lora_target_linear")


def read_adapter_settings(keys: Keys, context: Context) -> dict[str, Any]:
    named = adapters.read_target_modules(keys) or ()
    is_linear = keys.flag("lora_target_linear")
    if is_linear and any("embed" in module or "lm_head" in module for module in named):
        keys.cannot_measure("lora_target_modules", "lora_targets", "it adds to lora_target_linear", "all-linear")
        is_linear = False
    if is_linear:  # It adds to the names, of which only those of fused experts are not among the linear maps.
        of_experts = [name for name in named if context.has_experts and adapters.names_experts(name)]
        named = (*ALL_LINEAR, *of_experts)
    targets = (*named, *adapters.read_target_parameters(keys))
    if keys.has("peft"):
        _read_loftq(keys)
    settings = adapters.read_adapters(keys, rank=None, alpha=None, dropout=0.0) | {"lora_targets": targets or None}
    for name, example in (("lora_r", 16), ("lora_alpha", 32), ("lora_targets", "all-linear")):
        if settings[name] is None and name not in keys.overridden:
            raise BadInput(f"{keys.where('adapter')}: the adapter has no {name}. Add one, as in {name}={example}.")
    return settings


def _read_loftq(keys: Keys) -> None:
    if not isinstance(keys.peek("peft"), dict) or [*keys.get("peft")] != ["loftq_config"]:
        keys.refuse_unless("peft", "adapters other than LoRA and DoRA", "method=lora")
        return
    keys.notes.append(
        "LoftQ only sets the first values of the weights and adapters, so plain LoRA is measured. Its start, an fp32 "
        "SVD of one matrix at a time, is not."
    )


def write_adapters(workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
    is_quantized = candidate.method == "qlora"
    method = _method_keys(workload, candidate, keys)
    groups: Groups = {"method": method, "load_in_8bit": method}
    if is_quantized and not workload.load_in_8bit:
        groups["double_quant"] = {"bnb_config_kwargs.bnb_4bit_use_double_quant": candidate.double_quant}
    if is_quantized and context.has_experts:
        groups["quantize_experts"] = {"quantize_moe_experts": workload.quantize_experts}
    if candidate.has_adapters:
        modules, _ = adapters.modules_and_parameters(workload.lora_targets)
        targets: Changes = {
            "lora_target_linear": adapters.has_all_linear(workload),
            "lora_target_modules": [name for name in modules if name not in ALL_LINEAR] or None,
            **adapters.write_target_parameters(workload, keys),
        }
        groups |= adapters.write_adapters(workload, targets, dora_key="peft_use_dora")
    return groups


def _method_keys(workload: Workload, candidate: Candidate, keys: Keys) -> Changes:
    is_quantized = candidate.method == "qlora"
    changes: Changes
    if is_quantized and workload.load_in_8bit:
        changes = {"adapter": "lora", "load_in_4bit": False, "load_in_8bit": True}
    else:
        changes = {"adapter": candidate.method if candidate.has_adapters else None, "load_in_4bit": is_quantized}
        changes |= keys.present({"load_in_8bit": False})
    changes |= keys.present({"lisa_n_layers": None, "lisa_step_interval": None})
    if not is_quantized:
        changes |= keys.present({"quantize_moe_experts": False})
    if candidate.has_adapters:
        changes |= keys.present({"unfrozen_parameters": None})
    return changes


def nearest_adapter_settings(workload: Workload, methods: Collection[object], context: Context) -> dict[str, Any]:
    """Replace what axolotl refuses: all-linear beside quantized experts, and dropout beside adapters on parameters."""
    nearest: dict[str, Any] = {}
    _, parameters = adapters.modules_and_parameters(workload.lora_targets)
    quantizes_experts = "qlora" in methods and workload.quantize_experts and context.has_experts
    if quantizes_experts and adapters.has_all_linear(workload):
        nearest["lora_targets"] = (*_ATTENTION_MODULES, *parameters)
    if parameters and workload.lora_dropout and {"lora", "qlora"} & set(methods):
        nearest["lora_dropout"] = 0
    return nearest
