"""A model's sizes, as the estimates need them. The model may be quantized, have adapters, or have no config."""

from dataclasses import replace
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from autofit.training.chunked_loss import can_chunk
from autofit.training.layers import LINEAR_TYPES, find_layers, find_mlps
from autofit.training.patching import is_patchable
from autofit.training.weights import fused_expert_parameters
from autofit.workload.facts import LayerFacts, ModelFacts
from autofit.workload.workload import Workload


def measure_model(model: nn.Module, workload: Workload) -> ModelFacts:
    """Without its adapters."""
    config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    layers, experts = find_layers(model), fused_expert_parameters(model)
    in_decoder = {module for name, module in model.named_modules() if ".decoder." in f".{name}."}
    embeddings = list({module.weight: None for module in model.modules() if isinstance(module, nn.Embedding)})
    vocabulary, width = embeddings[0].shape if embeddings else (0, 1)
    hidden, heads = getattr(config, "hidden_size", width), getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or hidden // heads
    window, chosen = getattr(config, "attention_window", None), getattr(config, "num_experts_per_tok", 1)
    return ModelFacts(
        architecture=type(model).__name__,
        parameters=_count(model),
        embedding_parameters=sum(weight.numel() for weight in embeddings),
        layers=tuple(
            _measure_layer(layer, hidden, experts, chosen, workload.task_type.has_target and layer in in_decoder)
            for layer in layers
        ),
        hidden=hidden,
        heads=heads,
        logits_width=0 if workload.task_type.predicts_class else getattr(config, "vocab_size", vocabulary),
        repeated_key_width=(heads - (getattr(config, "num_key_value_heads", None) or heads)) * head_size,
        attention_window=max(window) if isinstance(window, list) else window,
        can_checkpoint=getattr(model, "supports_gradient_checkpointing", False),
        can_checkpoint_single_layers=any(isinstance(layer, GradientCheckpointingLayer) for layer in layers),
        can_chunk_loss=workload.task_type.is_causal and can_chunk(model),
        can_tile_mlp=any(map(is_patchable, find_mlps(model))),
        fused_expert_parameters=sum(parameter.numel() for parameter in experts),
    )


def with_adapters(facts: ModelFacts, model: nn.Module, marker: str) -> ModelFacts:
    """Adapters are the trainable parameters that have `marker` in their name."""
    counts = [_count_trainable(layer, marker) for layer in find_layers(model)]
    layers = (replace(layer, adapter_parameters=count) for layer, count in zip(facts.layers, counts, strict=True))
    return replace(
        facts,
        layers=tuple(layers),
        adapter_parameters_outside_layers=_count_trainable(model, marker) - sum(counts),
        saved_module_parameters=_count_trainable(model, "modules_to_save") if marker else 0,
    )


def _count_trainable(module: nn.Module, marker: str) -> int:
    return sum(p.numel() for name, p in module.named_parameters() if p.requires_grad and marker in name)


def _shape(parameter: nn.Parameter) -> Any:
    """A 4-bit weight is stored as a column of bytes."""
    return getattr(getattr(parameter, "quant_state", None), "shape", parameter.shape)


def _count(module: nn.Module) -> int:
    return sum(_shape(parameter).numel() for name, parameter in module.named_parameters() if "lora_" not in name)


def _measure_layer(layer: nn.Module, hidden: int, experts: list[nn.Parameter], chosen: int, reads: bool) -> LayerFacts:
    linears = [m for name, m in layer.named_modules() if isinstance(m, LINEAR_TYPES) and "lora_" not in name]
    # As (outputs, inputs). GPT-2's Conv1D stores its weight the other way round.
    maps = [tuple(_shape(m.weight)) if isinstance(m, nn.Linear) else tuple(m.weight.shape)[::-1] for m in linears]
    quantizable = sum(outputs * inputs for outputs, inputs in maps)
    maps += [(p.shape[1], p.shape[2]) for p in set(layer.parameters()).intersection(experts) for _ in range(chosen)]
    return LayerFacts(
        parameters=_count(layer),
        active_parameters=sum(outputs * inputs for outputs, inputs in maps),
        quantizable_parameters=quantizable,
        adapter_parameters=0,
        input_width=sum(inputs for _, inputs in maps),
        output_width=sum(outputs for outputs, _ in maps),
        widest=max((inputs for _, inputs in maps), default=hidden),
        reads_target=reads,
    )
