"""A model's sizes, as the estimates need them. The model may be quantized, have adapters, or have no config."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from autofit.models.experts import fused_experts
from autofit.models.layers import LINEAR_TYPES, find_layers, find_mlps, find_tower_layers, find_towers, shape_of
from autofit.models.patching import is_patchable
from autofit.models.weight_shapes import trained_weights
from autofit.probing.optimizers import learn_optimizers
from autofit.spec.facts import LayerFacts, ModelFacts
from autofit.spec.optimizers import SEARCHED
from autofit.spec.workload import Workload
from autofit.techniques.chunked_loss import can_chunk

Weights = Collection[nn.Parameter]


def measure_model(
    model: nn.Module, workload: Workload, quantized: Weights, optimizers: Iterable[str] = SEARCHED
) -> ModelFacts:
    """Without its adapters. `quantized` are the weights that QLoRA would quantize, or has."""
    config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    layers, experts = find_layers(model), set(fused_experts(model).values())
    in_decoder = {module for name, module in model.named_modules() if ".decoder." in f".{name}."}
    embeddings = list({module.weight: None for module in model.modules() if isinstance(module, nn.Embedding)})
    vocabulary, width = embeddings[0].shape if embeddings else (0, 1)
    hidden, heads = _size(config, "hidden_size", width), _size(config, "num_attention_heads", 1)
    head_size, chosen = _size(config, "head_dim", hidden // heads), _size(config, "num_experts_per_tok", 1)
    return ModelFacts(
        architecture=type(model).__name__,
        parameters=_count(_own(model)),
        embedding_parameters=_count(weight for weight in embeddings if weight.requires_grad),
        layers=tuple(
            _measure_layer(layer, hidden, experts, chosen, workload.task_type.has_target and layer in in_decoder)
            for layer in layers
        ),
        hidden=hidden,
        heads=heads,
        logits_width=0 if workload.task_type.predicts_class else _size(config, "vocab_size", vocabulary),
        repeated_key_width=max(heads - _size(config, "num_key_value_heads", heads), 0) * head_size,
        attention_window=_size(config, "attention_window", 0) or None,
        can_checkpoint=getattr(model, "supports_gradient_checkpointing", False),
        can_checkpoint_single_layers=any(isinstance(layer, GradientCheckpointingLayer) for layer in layers),
        can_chunk_loss=workload.task_type.is_causal and can_chunk(model),
        can_tile_mlp=any(map(is_patchable, find_mlps(model))),
        has_towers=bool(find_towers(model)),
        tower_layers=tuple(_measure_layer(layer, hidden, (), 1, False) for layer in find_tower_layers(model)),
        tower_trains=any(p.requires_grad for layer in find_tower_layers(model) for p in layer.parameters()),
        frozen_parameters=_count(weight for weight in _own(model) if not weight.requires_grad),
        quantizable_parameters=_count(quantized),
        fused_expert_parameters=_count(experts),
        has_quantizable_experts=not experts.isdisjoint(quantized),
        trained_in_full=trained_weights(model),
        optimizers=learn_optimizers(optimizers),
    )


def _size(config: Any, name: str, default: int) -> int:
    """The largest, where it differs from layer to layer."""
    configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    sizes = tree_leaves([getattr(each, name, None) for each in configs])
    return max((size for size in sizes if isinstance(size, int)), default=0) or default


def with_adapters(facts: ModelFacts, model: nn.Module, marker: str) -> ModelFacts:
    """Adapters are the trainable parameters that have `marker` in their name."""
    counts = [_count_trainable(layer, marker) for layer in find_layers(model)]
    layers = (replace(layer, adapter_parameters=count) for layer, count in zip(facts.layers, counts, strict=True))
    return replace(
        facts,
        layers=tuple(layers),
        adapter_parameters_outside_layers=_count_trainable(model, marker) - sum(counts),
        saved_module_parameters=_count_trainable(model, "modules_to_save") if marker else 0,
        has_adapted_experts=any(".base_layer." in name for name in fused_experts(model)),
        trained_with_adapters=trained_weights(model),
    )


def _count_trainable(module: nn.Module, marker: str) -> int:
    return sum(p.numel() for name, p in module.named_parameters() if p.requires_grad and marker in name)


def _own(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in module.named_parameters() if "lora_" not in name]


def _count(weights: Iterable[nn.Parameter]) -> int:
    return sum(shape_of(weight).numel() for weight in weights)


def _measure_layer(layer: nn.Module, hidden: int, experts: Weights, chosen: int, reads: bool) -> LayerFacts:
    linears = [m for name, m in layer.named_modules() if isinstance(m, LINEAR_TYPES) and "lora_" not in name]
    # As (outputs, inputs). GPT-2's Conv1D stores its weight the other way round.
    maps = [tuple(shape_of(m.weight)) if isinstance(m, nn.Linear) else tuple(m.weight.shape)[::-1] for m in linears]
    own_experts = [weight for weight in layer.parameters() if weight in experts]
    maps += [tuple(shape_of(weight))[1:] for weight in own_experts for _ in range(chosen)]
    return LayerFacts(
        parameters=_count(_own(layer)),
        active_parameters=sum(outputs * inputs for outputs, inputs in maps),
        adapter_parameters=0,
        input_width=sum(inputs for _, inputs in maps),
        output_width=sum(outputs for outputs, _ in maps),
        widest=max((inputs for _, inputs in maps), default=hidden),
        reads_target=reads,
        frozen_parameters=_count(weight for weight in _own(layer) if not weight.requires_grad),
        expert_parameters=_count(own_experts),
    )
