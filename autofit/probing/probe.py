"""Looking at the model on the meta device: its task, its sizes, and what it supports. No weights are loaded."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn

from autofit.errors import BadInput, nearest
from autofit.models.adapters import ALL_LINEAR, why_experts_get_no_adapters, wrap_in_lora
from autofit.models.experts import fused_experts
from autofit.models.layers import find_towers
from autofit.models.mixers import notes_on_kernels, uncalled_linears
from autofit.models.weights import build_config, build_skeleton
from autofit.probing.dimensions import measure_model, with_adapters
from autofit.probing.images import with_images
from autofit.spec.facts import ModelFacts
from autofit.spec.optimizers import SEARCHED
from autofit.spec.source import DEQUANTIZED, stored_quantization
from autofit.spec.tasks import MULTIMODAL_CLASS, TASKS
from autofit.spec.workload import Workload
from autofit.techniques.attention import can_repeat_keys
from autofit.techniques.lean_lora import plain_lora_layers
from autofit.techniques.method import freeze
from autofit.techniques.quantization import quantizable_weights


def probe_model(workload: Workload, optimizers: Iterable[str] = SEARCHED) -> tuple[Workload, ModelFacts, list[str]]:
    """Returns the workload with its task filled in, the facts, and what the user should know about this model."""
    _check_model_type(workload)
    try:
        workload = _settle_task(workload, build_config(workload))
        model = build_skeleton(workload)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"transformers cannot build model={workload.model}: {_first_line(error)}") from None
    workload.trainer_kind.check_task(workload)
    parts = {"has_towers": bool(find_towers(model)), "has_fused_experts": bool(fused_experts(model))}
    workload = workload.model_copy(update=parts)
    _check_unfrozen_parameters(freeze(model, workload), workload)
    max_seq = _check_lengths(model, workload)
    notes = [f"seq={workload.seq} is beyond the {max_seq} positions that this model was trained for."]
    notes = notes * (workload.seq > (max_seq or workload.seq)) + _caveats(model, workload)
    facts = replace(_describe(model, workload, optimizers), max_seq=max_seq)
    if workload.images or workload.image_size:
        facts, assumed = with_images(facts, model, workload)
        notes.append(assumed)
    return workload, facts, notes


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _check_model_type(workload: Workload) -> None:
    model_type = workload.config.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING and not workload.trust_remote_code:
        if "auto_map" in workload.config:
            raise BadInput(f"model={workload.model} runs its own code. If you trust it, add trust_remote_code=true.")
        raise BadInput(f"transformers {transformers.__version__} does not know model_type {model_type}. Upgrade it.")


def _settle_task(workload: Workload, config: Any) -> Workload:
    is_multimodal = _is_multimodal(workload, config)
    possible = [
        name
        for name, task in TASKS.items()
        if type(config) in getattr(transformers, task.auto_class)._model_mapping
        or task.auto_class in _remote_heads(workload)
        or (task.is_causal and is_multimodal)
    ]
    if not possible:
        raise BadInput(f"model={workload.model} is a {config.model_type} model. autofit measures language models.")
    task = workload.task or workload.trainer_kind.task or _likeliest_task(config, possible)
    if task not in possible and workload.trainer_kind.task:
        raise BadInput(f"objective={workload.objective} needs a {task} head, and {config.model_type} models have none.")
    if task not in possible:
        raise BadInput(f"{config.model_type} models have no head for task={task}. Use task={' or '.join(possible)}.")
    for key, its_task in (("target_seq", "seq2seq"), ("num_labels", "classification")):
        if getattr(workload, key) is not None and task != its_task:
            raise BadInput(f"{key} is for task={its_task}, and this is task={task}. Leave it out, or change the task.")
    settled: dict[str, object] = {"task": task, "loads_as_multimodal": is_multimodal and TASKS[task].is_causal}
    if TASKS[task].has_target and workload.target_seq is None:
        settled["target_seq"] = min(workload.seq, getattr(config, "max_decoder_position_embeddings", workload.seq))
    if TASKS[task].predicts_class:
        settled["num_labels"] = workload.trainer_kind.num_labels or workload.num_labels or config.num_labels
    if getattr(config, "is_encoder_decoder", False):
        settled["config"] = workload.config | {"is_encoder_decoder": True}
    return workload.model_copy(update=settled)


def _is_multimodal(workload: Workload, config: Any) -> bool:
    """An adapter trained on the language model by itself has other names, and would not load on the checkpoint."""
    classes = getattr(transformers, MULTIMODAL_CLASS)._model_mapping
    if type(config) not in classes or config.is_encoder_decoder or "AutoModelForCausalLM" in _remote_heads(workload):
        return False
    saved_as = (getattr(config, "architectures", None) or [""])[0]
    return saved_as == classes[type(config)].__name__ or not saved_as.endswith("ForCausalLM")


def _remote_heads(workload: Workload) -> dict[str, str]:
    return workload.config.get("auto_map", {}) if workload.trust_remote_code else {}


def _likeliest_task(config: Any, possible: list[str]) -> str:
    saved_as = (getattr(config, "architectures", None) or [""])[0]
    if saved_as.endswith("ForSequenceClassification"):
        return "classification"
    if getattr(config, "is_encoder_decoder", False) and "seq2seq" in possible:
        return "seq2seq"
    is_decoder = saved_as.endswith(("ForCausalLM", "LMHeadModel")) or getattr(config, "is_decoder", False)
    return "masked-lm" if "masked-lm" in possible and not is_decoder else possible[0]


def _check_lengths(model: nn.Module, workload: Workload) -> int | None:
    """Returns the longest `seq`. A table of learned positions is a hard limit, and a trained length is not."""
    config = model.config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None)
    limits = [stated] if isinstance(stated, int) and stated > 1 else []
    towers = tuple(f"{name}." for name in find_towers(model))
    for name, table in model.named_modules():
        is_of_text = isinstance(table, nn.Embedding) and not name.startswith(towers)
        if is_of_text and any(word in name.rpartition(".")[2] for word in ("position", "wpe")):
            key = "target_seq" if workload.task_type.has_target and "decoder." in name else "seq"
            unused = getattr(table, "offset", 0 if table.padding_idx is None else table.padding_idx + 1)
            if getattr(workload, key) > (limit := table.num_embeddings - unused):
                length = getattr(workload, key)
                raise BadInput(
                    f"{key}={length}, but {workload.model} has {limit} positions. Use {key}={limit} or less."
                )
            limits += [limit] * (key == "seq")
    return min(limits, default=None)


def _check_unfrozen_parameters(model: nn.Module, workload: Workload) -> None:
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    for pattern in workload.unfrozen_parameters:
        if not any(re.search(pattern, name) for name in names):
            last = [name for name, _ in model.named_parameters() if ".layers." in name or ".h." in name][-1:]
            raise BadInput(
                f"unfrozen_parameters={pattern} matches no parameter that text trains in {workload.model}."
                + "".join(f" Their names are like {name}." for name in last)
            )


def _caveats(model: nn.Module, workload: Workload) -> list[str]:
    config, notes = model.config.get_text_config(), []
    if towers := find_towers(model):
        parts = ", ".join(name.rpartition(".")[2] for name in towers)
        notes.append(f"Only the language model trains. The rest is loaded and frozen: {parts}.")
    if stored := DEQUANTIZED.get(stored_quantization(workload.config).get("quant_method", "")):
        notes.append(
            f"transformers cannot train on {stored} weights, so they are unpacked as they load, and take the memory "
            "of unquantized ones. QLoRA quantizes each again, as it loads."
        )
    notes += notes_on_kernels(model)
    if uncalled := sorted({name.rpartition(".")[2] for name in uncalled_linears(model)}):
        notes.append(
            f"Kernels read the mixers' {', '.join(uncalled)} directly, so LoRA and QLoRA leave these as they are."
        )
    may_reach_experts = not all(re.fullmatch(r"[qkvo]_proj", target) for target in workload.lora_targets)
    if fused_experts(model) and may_reach_experts and (cause := why_experts_get_no_adapters(workload)):
        notes.append(f"peft cannot adapt fused experts with {cause}, so the experts and their routers get no adapters.")
    if fused_experts(model) and workload.weights == "random":
        notes.append("Random weights route tokens to experts differently from real ones. weights=real measures those.")
    if getattr(config, "output_router_logits", False):
        notes.append("The router loss is taken for each micro-batch, so micro_batch changes its weight and value.")
    if getattr(config, "attn_logit_softcapping", None) and model._supports_sdpa:
        notes.append("attention=sdpa leaves out this model's attention soft-capping. Pin attention=eager to keep it.")
    return notes


def _describe(model: nn.Module, workload: Workload, optimizers: Iterable[str]) -> ModelFacts:
    implementations = {"sdpa": model._supports_sdpa, "flash_attention_2": model._supports_flash_attn, "eager": True}
    implementations["sdpa-repeat"] = can_repeat_keys(model)
    facts = replace(
        measure_model(model, workload, set(quantizable_weights(model, workload).values()), optimizers),
        attention=tuple(name for name, is_supported in implementations.items() if is_supported),
    )
    # Wrapping changes the model, so it comes after everything that reads the plain one.
    problem = _try_adapters(model, workload)
    if problem:
        return replace(facts, adapter_problem=problem)
    return replace(with_adapters(facts, model, "lora_"), has_plain_lora=bool(plain_lora_layers(model)))


def _try_adapters(model: nn.Module, workload: Workload) -> str | None:
    """Adds the adapters, or says why peft will not. A misspelt name is an error: peft would pass over it."""
    full_names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    known = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")}
    has_experts = bool(fused_experts(model))
    for key in ("lora_targets", "modules_to_save"):
        for wanted in set(getattr(workload, key)) - {ALL_LINEAR}:
            # peft maps the names that experts had before they were fused.
            is_expert = has_experts and wanted in ("w1", "w2", "w3", "gate_proj", "up_proj", "down_proj")
            if not is_expert and not any(f".{name}".endswith(f".{wanted}") for name in full_names):
                close = nearest(wanted, known)
                advice = f"Did you mean {close}?" if close else f"It has {', '.join(sorted(known))}."
                raise BadInput(f"{key}={wanted} names no module of {workload.model}. {advice}")
    try:
        with torch.device("meta"):
            wrap_in_lora(model, workload)
    except (ValueError, TypeError, NotImplementedError) as error:
        if "exclude_modules" in str(error) or "No `target_modules`" in str(error):
            cause = has_experts and why_experts_get_no_adapters(workload)
            why = f"fused experts, which take none with {cause}" if cause else "towers or weights that kernels read"
            return f"lora_targets={','.join(workload.lora_targets)} names only {why}. Try lora_targets=all-linear"
        return f"peft cannot add these adapters: {_first_line(error)}"
    return None
