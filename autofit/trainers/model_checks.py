"""How a user's model differs from the one that was measured, and how to load that one."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import torch
import transformers
from torch import nn

from autofit.errors import BadInput
from autofit.hf.attention import can_switch_attention
from autofit.models.adapters import lora_options, wrap_in_lora
from autofit.models.experts import fused_experts
from autofit.models.layers import base_model
from autofit.models.weights import DTYPES, build_skeleton
from autofit.python_text import Expression, call
from autofit.records.trial import Trial
from autofit.spec.source import stored_quantization
from autofit.techniques import knobs_of
from autofit.techniques.method import freeze
from autofit.techniques.quantization import quantization_options, skipped_modules
from autofit.trainers.held_models import models_of

if TYPE_CHECKING:
    from autofit.trainers.builder import Builder

MORE_WEIGHTS = 1.02
"""Room for a few added tokens."""
_LOADED_AS = {"lisa": "full", "lisa-lora": "lora"}
"""LISA is a callback, which a model does not show."""


def refusal(problems: list[str], advice: str) -> BadInput:
    return BadInput(f"This model is not the one that was measured: it has {'; '.join(problems)}. {advice}")


def loading_differences(
    builder: Builder, trial: Trial, trainer: transformers.Trainer, ignored: Collection[str] = ()
) -> list[str]:
    """List the knobs that the trainer's model was loaded otherwise in, or else say that it has more weights."""
    candidate = builder.candidate
    found = knobs_of(trainer.model)
    wanted = {knob: getattr(candidate, knob) for knob in found if knob != "upcast" and knob not in ignored}
    wanted["method"] = _LOADED_AS.get(candidate.method, candidate.method)
    wanted["dtype"] = "fp32" if candidate.upcast else candidate.dtype
    problems = [f"{knob}={found[knob]}, not {value}" for knob, value in wanted.items() if found[knob] != value]
    if problems:
        return problems

    has_reference = builder.workload.has_reference
    share = _share_of_measured_weights(trial, models_of(trainer) if has_reference else trainer.model)
    if share <= MORE_WEIGHTS:
        return []
    if has_reference:
        return [f"{share:.2f} times the weights, with its reference"]
    return [f"{share:.2f} times the weights"]


def warn_of_more_weights(trial: Trial, model: nn.Module) -> None:
    """Another release, of autofit or of a library, may build another model from the same run."""
    share = _share_of_measured_weights(trial, model)
    if share > MORE_WEIGHTS:
        advice = "so it may not fit. `autofit check` measures it again."
        warnings.warn(f"This model has {share:.2f} times the weights that were measured, {advice}", stacklevel=3)


def _share_of_measured_weights(trial: Trial, model: nn.Module) -> float:
    """Return 1 where there is nothing to compare with. Under FSDP, a trial saw only one rank's shard."""
    if not (trial.breakdown and trial.breakdown.weights_bytes) or trial.candidate.parallel == "fsdp":
        return 1
    return sum(weight.nbytes for weight in model.parameters()) / trial.breakdown.weights_bytes


def hidden_differences(builder: Builder, model: nn.Module) -> Iterator[str]:
    """Yield the differences that change memory, and that the knobs of a loaded model do not show."""
    workload = builder.workload
    candidate = builder.candidate
    base = base_model(model)
    attention = knobs_of(model)["attention"]
    if attention != candidate.attention and not can_switch_attention(base):
        yield f"attention={attention}, which it cannot change to {candidate.attention} once it is loaded"
    if candidate.method == "qlora":
        for key, value in quantization_options(builder).items():
            own = str(getattr(base.config.quantization_config, key)).removeprefix("torch.")
            if own != str(value):
                yield f"{key}={own}, not {value}"
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA" or config.use_dora != workload.use_dora:
            yield f"adapters other than {'DoRA' if workload.use_dora else 'plain LoRA'}"
        elif config.lora_dropout and not workload.lora_dropout:  # It keeps a copy of every adapter's input.
            yield f"lora_dropout={config.lora_dropout}, not 0"
    if candidate.has_adapters or workload.unfrozen_parameters:
        extra = _trained_beyond_the_measured(builder, model)
        if extra:
            what = "adapters" if candidate.has_adapters else "trainable weights"
            yield f"more or larger {what}, such as {extra[0]}"


def _trained_beyond_the_measured(builder: Builder, model: nn.Module) -> list[str]:
    """Name the weights that train in this model, and that were frozen, smaller or absent in the measured one."""
    prepare = wrap_in_lora if builder.candidate.has_adapters else freeze
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        measured = _trained_sizes(prepare(build_skeleton(builder.workload), builder.workload))
    return [name for name, size in _trained_sizes(model).items() if size > MORE_WEIGHTS * measured.get(name, 0)]


def _trained_sizes(model: nn.Module) -> dict[str, int]:
    return {name: weight.numel() for name, weight in model.named_parameters() if weight.requires_grad}


def loading_code(builder: Builder) -> str:
    """Return the end of a sentence, with code that loads the model in stock transformers and peft, if any can."""
    workload = builder.workload
    candidate = builder.candidate
    skeleton = build_skeleton(workload)
    quantizes_experts = candidate.method == "qlora" and workload.has_4bit_experts and fused_experts(skeleton)
    is_dequantized = stored_quantization(workload.config) and not workload.stored_bits
    if quantizes_experts or is_dequantized or workload.unfrozen_parameters:
        return "."

    options: dict[str, object] = {"dtype": str(DTYPES[candidate.dtype]).removeprefix("torch.")}
    if candidate.method == "qlora" and not workload.stored_bits:
        fields = quantization_options(builder) | {"llm_int8_skip_modules": skipped_modules(skeleton, workload)}
        options["quantization_config"] = _config_call("transformers.BitsAndBytesConfig", fields)
    loading = call(f"transformers.{workload.auto_class}.from_pretrained", workload.location, **options)
    lines = [f"model = {loading}"]
    if candidate.upcast:
        lines.append("model = peft.prepare_model_for_kbit_training(model, False)")
    if candidate.has_adapters:
        lora_config = _config_call("peft.LoraConfig", lora_options(skeleton, workload))
        lines.append(f"model = peft.get_peft_model(model, {lora_config})")
    if candidate.adapter_dtype not in (None, "fp32"):
        lines.append("for p in filter(lambda p: p.requires_grad, model.parameters()):")
        lines.append(f"    p.data = p.data.to({DTYPES[candidate.trainable_dtype]})")
    return ", or:" + "".join(f"\n  {line}" for line in lines)


def _config_call(class_name: str, fields: dict[str, object]) -> Expression:
    """Return the call that builds a config. Fields that are off or empty are left to their defaults."""
    return call(class_name, **{name: value for name, value in fields.items() if value})
