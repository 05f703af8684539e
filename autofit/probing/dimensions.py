"""A model's sizes, as the estimates need them. The model may be quantized, have adapters, or have no config."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from autofit.hf.checkpointing import supports_checkpointing
from autofit.models.backbones import find_backbones, has_users_code_inside
from autofit.models.experts import fused_experts
from autofit.models.layers import LINEAR_TYPES, find_layers, find_tower_layers, find_towers, shape_of
from autofit.models.weight_shapes import trained_weights
from autofit.probing.optimizers import learn_optimizers
from autofit.spec.facts import LayerFacts, ModelFacts
from autofit.spec.optimizers import SEARCHED
from autofit.spec.workload import Workload
from autofit.techniques.chunked_loss import can_chunk
from autofit.techniques.tiled_mlp import tileable_mlps

Weights = Collection[nn.Parameter]


def measure_model(
    model: nn.Module, workload: Workload, quantized: Weights, optimizers: Iterable[str] = SEARCHED
) -> ModelFacts:
    """Measure a model, leaving out its adapters. `quantized` are the weights that QLoRA would quantize, or has."""
    config = _text_config(model)
    # A dict drops tied ones, and keeps the order.
    embeddings = list(dict.fromkeys(module.weight for module in model.modules() if isinstance(module, nn.Embedding)))
    vocabulary, width = embeddings[0].shape if embeddings else (0, 1)
    hidden = _size(config, "hidden_size", default=width)
    heads = _size(config, "num_attention_heads", default=1)
    key_heads = _size(config, "num_key_value_heads", default=heads)
    head_size = _size(config, "head_dim", default=hidden // heads)
    experts_per_token = _size(config, "num_experts_per_tok", default=1)

    has_logits = workload.trainer_kind.has_logits and not workload.task_type.predicts_class
    layers = find_layers(model)
    tower_layers = find_tower_layers(model)
    backbones = find_backbones(model)
    experts = set(fused_experts(model).values())
    in_decoder = {module for name, module in model.named_modules() if ".decoder." in f".{name}."}
    layer_facts = tuple(
        _measure_layer(
            layer,
            hidden=hidden,
            experts=experts,
            experts_per_token=experts_per_token,
            reads_target=workload.task_type.has_target and layer in in_decoder,
        )
        for layer in layers
    )
    return ModelFacts(
        architecture=type(model).__name__,
        parameters=_count(_own_weights(model)),
        embedding_parameters=_count(weight for weight in embeddings if weight.requires_grad),
        layers=layer_facts,
        hidden=hidden,
        heads=heads,
        logits_width=_size(config, "vocab_size", default=vocabulary) if has_logits else 0,
        repeated_key_width=max(heads - key_heads, 0) * head_size,
        cached_width=_cached_width(config, heads=heads, key_heads=key_heads, head_size=head_size),
        attention_window=_size(config, "attention_window", default=0) or None,
        can_checkpoint=supports_checkpointing(model),
        can_checkpoint_single_layers=any(isinstance(layer, GradientCheckpointingLayer) for layer in layers),
        can_chunk_loss=workload.task_type.is_causal and can_chunk(model),
        can_tile_mlp=bool(tileable_mlps(model)),
        has_backbone=bool(backbones),
        has_code_in_backbone=any(map(has_users_code_inside, backbones)),
        has_towers=bool(find_towers(model)),
        tower_layers=tuple(_measure_layer(layer, hidden=hidden) for layer in tower_layers),
        tower_trains=any(weight.requires_grad for layer in tower_layers for weight in layer.parameters()),
        frozen_parameters=_count(weight for weight in _own_weights(model) if not weight.requires_grad),
        quantizable_parameters=_count(quantized),
        fused_expert_parameters=_count(experts),
        has_quantizable_experts=not experts.isdisjoint(quantized),
        trained_in_full=trained_weights(model),
        optimizers=learn_optimizers(optimizers),
    )


def _cached_width(config: Any, *, heads: int, key_heads: int, head_size: int) -> int:
    if value_size := _size(config, "v_head_dim", default=0):  # Latent attention, whose cache may hold every head's.
        key_size = _size(config, "qk_nope_head_dim", default=0) + _size(config, "qk_rope_head_dim", default=head_size)
        return heads * (key_size + value_size)
    return 2 * key_heads * head_size


def _text_config(model: nn.Module) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


def _size(config: Any, name: str, default: int) -> int:
    """Return a size that the configuration states: the largest, where it differs from layer to layer."""
    configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    sizes = tree_leaves([getattr(each, name, None) for each in configs])
    return max((size for size in sizes if isinstance(size, int)), default=0) or default


def with_adapters(facts: ModelFacts, model: nn.Module, marker: str) -> ModelFacts:
    """Add the sizes of the model's adapters, which are the trainable parameters that have `marker` in their name."""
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
    return sum(weight.numel() for name, weight in module.named_parameters() if weight.requires_grad and marker in name)


def _own_weights(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that are not LoRA's."""
    return [parameter for name, parameter in module.named_parameters() if "lora_" not in name]


def _count(weights: Iterable[nn.Parameter]) -> int:
    return sum(shape_of(weight).numel() for weight in weights)


def _outputs_and_inputs(linear: nn.Module) -> tuple[int, ...]:
    if isinstance(linear, nn.Linear):
        return tuple(shape_of(linear.weight))
    return tuple(reversed(linear.weight.shape))  # GPT-2's Conv1D stores its weight the other way round.


def _measure_layer(
    layer: nn.Module, *, hidden: int, experts: Weights = (), experts_per_token: int = 1, reads_target: bool = False
) -> LayerFacts:
    # The shapes of the matrices that one token passes through.
    maps = [
        _outputs_and_inputs(module)
        for name, module in layer.named_modules()
        if isinstance(module, LINEAR_TYPES) and "lora_" not in name
    ]
    own_experts = [weight for weight in layer.parameters() if weight in experts]
    for weight in own_experts:
        one_expert = tuple(shape_of(weight))[1:]
        maps += [one_expert] * experts_per_token
    return LayerFacts(
        parameters=_count(_own_weights(layer)),
        active_parameters=sum(outputs * inputs for outputs, inputs in maps),
        adapter_parameters=0,
        input_width=sum(inputs for _, inputs in maps),
        output_width=sum(outputs for outputs, _ in maps),
        widest=max((inputs for _, inputs in maps), default=hidden),
        reads_target=reads_target,
        frozen_parameters=_count(weight for weight in _own_weights(layer) if not weight.requires_grad),
        expert_parameters=_count(own_experts),
    )
