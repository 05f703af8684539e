"""Looking at the model on the meta device: its task, its sizes, and what it supports. No weights are loaded."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn

from autofit.errors import BadInput, nearest
from autofit.hf.attention import can_run_sdpa_under_another_name, supported_attention
from autofit.hf.models import has_model_class, model_class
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
from autofit.techniques.lean_lora import plain_lora_layers
from autofit.techniques.method import freeze
from autofit.techniques.quantization import quantizable_weights

_UNFUSED_EXPERT_NAMES = ("w1", "w2", "w3", "gate_proj", "up_proj", "down_proj")
"""The names that experts had before they were fused, which peft still maps."""


def probe_model(workload: Workload, optimizers: Iterable[str] = SEARCHED) -> tuple[Workload, ModelFacts, list[str]]:
    """Return the workload with its task filled in, the facts, and what the user should know about this model."""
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
    notes = []
    if max_seq and workload.seq > max_seq:
        notes.append(f"seq={workload.seq} is beyond the {max_seq} positions that this model was trained for.")
    notes += _caveats(model, workload)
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


def _choose_task(workload: Workload, config: Any, is_multimodal: bool) -> str:
    """Return the task that was asked for, or else the likeliest. Refuse one that the model has no head for."""
    possible = [
        name
        for name, task in TASKS.items()
        if has_model_class(task.auto_class, config)
        or task.auto_class in _remote_heads(workload)
        or (task.is_causal and is_multimodal)
    ]
    if not possible:
        raise BadInput(f"model={workload.model} is a {config.model_type} model. autofit measures language models.")
    implied = workload.trainer_kind.task
    task = workload.task or implied or _likeliest_task(config, possible)
    if task not in possible and implied:
        raise BadInput(f"objective={workload.objective} needs a {task} head, and {config.model_type} models have none.")
    if task not in possible:
        raise BadInput(f"{config.model_type} models have no head for task={task}. Use task={' or '.join(possible)}.")
    for key, its_task in (("target_seq", "seq2seq"), ("num_labels", "classification")):
        is_a_completion = key == "target_seq" and workload.trainer_kind.generates
        if getattr(workload, key) is not None and task != its_task and not is_a_completion:
            raise BadInput(f"{key} is for task={its_task}, and this is task={task}. Leave it out, or change the task.")
    return task


def _settle_task(workload: Workload, config: Any) -> Workload:
    """Return the workload with its task, and the settings that follow from that."""
    is_multimodal = _is_multimodal(workload, config)
    task = _choose_task(workload, config, is_multimodal)
    settled: dict[str, object] = {"task": task, "loads_as_multimodal": is_multimodal and TASKS[task].is_causal}
    if TASKS[task].has_target and workload.target_seq is None:
        settled["target_seq"] = min(workload.seq, getattr(config, "max_decoder_position_embeddings", workload.seq))
    if TASKS[task].predicts_class:
        settled["num_labels"] = workload.trainer_kind.num_labels or workload.num_labels or config.num_labels
    if getattr(config, "is_encoder_decoder", False):
        settled["config"] = workload.config | {"is_encoder_decoder": True}
    return workload.model_copy(update=settled)


def _is_multimodal(workload: Workload, config: Any) -> bool:
    """Return whether to load the whole multimodal model, and not its language model alone.

    An adapter trained on the language model by itself has other names, and would not load on the checkpoint.
    """
    if not has_model_class(MULTIMODAL_CLASS, config):
        return False
    if config.is_encoder_decoder or "AutoModelForCausalLM" in _remote_heads(workload):
        return False
    saved_as = _saved_as(config)
    return saved_as == model_class(MULTIMODAL_CLASS, config).__name__ or not saved_as.endswith("ForCausalLM")


def _saved_as(config: Any) -> str:
    """Name the class that saved the checkpoint, or return "" if the configuration does not say."""
    architectures = getattr(config, "architectures", None)
    return architectures[0] if architectures else ""


def _remote_heads(workload: Workload) -> dict[str, str]:
    """Return the auto classes that the model's own code serves, if it may run."""
    return workload.config.get("auto_map", {}) if workload.trust_remote_code else {}


def _likeliest_task(config: Any, possible: list[str]) -> str:
    saved_as = _saved_as(config)
    if saved_as.endswith("ForSequenceClassification"):
        return "classification"
    if getattr(config, "is_encoder_decoder", False) and "seq2seq" in possible:
        return "seq2seq"
    is_decoder = saved_as.endswith(("ForCausalLM", "LMHeadModel")) or getattr(config, "is_decoder", False)
    return "masked-lm" if "masked-lm" in possible and not is_decoder else possible[0]


def _check_lengths(model: nn.Module, workload: Workload) -> int | None:
    """Return the longest `seq`. A table of learned positions is a hard limit, and a trained length is not."""
    limits = []
    trained_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if isinstance(trained_length, int) and trained_length > 1:
        limits.append(trained_length)
    for name, limit in _learned_positions(model).items():
        key = "target_seq" if workload.task_type.has_target and "decoder." in name else "seq"
        length = getattr(workload, key)
        if length > limit:
            raise BadInput(f"{key}={length}, but {workload.model} has {limit} positions. Use {key}={limit} or less.")
        if key == "seq":
            limits.append(limit)
    return min(limits, default=None)


def _learned_positions(model: nn.Module) -> dict[str, int]:
    """Return how many positions each of the text's tables of them has, by the table's name."""
    towers = tuple(f"{name}." for name in find_towers(model))
    positions = {}
    for name, table in model.named_modules():
        if not isinstance(table, nn.Embedding) or name.startswith(towers):
            continue
        own_name = name.rpartition(".")[2]
        if "position" in own_name or "wpe" in own_name:
            rows_for_padding = 0 if table.padding_idx is None else table.padding_idx + 1
            positions[name] = table.num_embeddings - getattr(table, "offset", rows_for_padding)
    return positions


def _check_unfrozen_parameters(model: nn.Module, workload: Workload) -> None:
    trained = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    for pattern in workload.unfrozen_parameters:
        if any(re.search(pattern, name) for name in trained):
            continue
        problem = f"unfrozen_parameters={pattern} matches no parameter that text trains in {workload.model}."
        in_layers = [name for name, _ in model.named_parameters() if ".layers." in name or ".h." in name]
        if in_layers:
            problem += f" Their names are like {in_layers[-1]}."
        raise BadInput(problem)


def _caveats(model: nn.Module, workload: Workload) -> list[str]:
    """Say how this model will train otherwise than the user may expect."""
    config = model.config.get_text_config()
    notes = []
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
    if getattr(config, "attn_logit_softcapping", None) and "sdpa" in supported_attention(model):
        notes.append("attention=sdpa leaves out this model's attention soft-capping. Pin attention=eager to keep it.")
    return notes


def _describe(model: nn.Module, workload: Workload, optimizers: Iterable[str]) -> ModelFacts:
    attention = supported_attention(model)
    if can_run_sdpa_under_another_name(model):
        attention.append("sdpa-repeat")
    quantizable = set(quantizable_weights(model, workload).values())
    facts = replace(measure_model(model, workload, quantizable, optimizers), attention=tuple(attention))
    _check_adapter_names(model, workload)
    # Wrapping changes the model, so it comes after everything that reads the plain one.
    problem = _try_adapters(model, workload)
    if problem:
        return replace(facts, adapter_problem=problem)
    return replace(with_adapters(facts, model, "lora_"), has_plain_lora=bool(plain_lora_layers(model)))


def _check_adapter_names(model: nn.Module, workload: Workload) -> None:
    """Refuse a misspelt name, which peft would pass over."""
    full_names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    known = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")}
    always_right = {ALL_LINEAR}
    if fused_experts(model):
        always_right.update(_UNFUSED_EXPERT_NAMES)
    for key in ("lora_targets", "modules_to_save"):
        for wanted in getattr(workload, key):
            if wanted in always_right or any(f".{name}".endswith(f".{wanted}") for name in full_names):
                continue
            close = nearest(wanted, known)
            advice = f"Did you mean {close}?" if close else f"It has {', '.join(sorted(known))}."
            raise BadInput(f"{key}={wanted} names no module of {workload.model}. {advice}")


def _try_adapters(model: nn.Module, workload: Workload) -> str | None:
    """Add the adapters, or return the reason why peft will not."""
    has_experts = bool(fused_experts(model))
    try:
        with torch.device("meta"):
            wrap_in_lora(model, workload)
    except (ValueError, TypeError, NotImplementedError) as error:
        nothing_is_left = "exclude_modules" in str(error) or "No `target_modules`" in str(error)
        if not nothing_is_left:
            return f"peft cannot add these adapters: {_first_line(error)}"
        named = "towers or weights that kernels read"
        if has_experts and (cause := why_experts_get_no_adapters(workload)):
            named = f"fused experts, which take none with {cause}"
        return f"lora_targets={','.join(workload.lora_targets)} names only {named}. Try lora_targets=all-linear"
    return None
