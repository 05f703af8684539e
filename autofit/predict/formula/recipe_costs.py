"""The arithmetic behind the formula: one process's bytes and operations for a recipe, layer by layer."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

from autofit.predict.formula.optimizer import OptimizerTotals
from autofit.predict.formula.tower import tower_costs
from autofit.spec.facts import LayerFacts, SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.attention import sdpa_keeps_scores
from autofit.spec.knobs.loss import chunk_tokens
from autofit.spec.knobs.precision import BYTES

_LOGIT_BYTES = 12
"""Per token and vocabulary entry at the loss's peak: three fp32 tensors."""
_SCORE_COPIES = 2.7
"""The math kernel's backward holds three more tensors like the scores. A layer's own working share counts the rest."""
_ATTENTION_FLOPS = 3
"""For each token, key and channel, in a fused kernel."""


class Memory(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    activations: float
    """Kept from forward for backward."""
    logits: float
    working: float
    """Short-lived: one layer's recomputation and backward, or the optimizer's temporaries."""
    overhead: float

    @property
    def total(self) -> float:
        return sum(self)


class Seconds(NamedTuple):
    """The parts of one optimizer step."""

    launch: float
    compute: float
    recompute: float
    optimizer: float

    @property
    def total(self) -> float:
        return sum(self)


def _window_of_every_layer(config: dict[str, Any]) -> float:
    config = config.get("text_config") or config
    has_full_layers = "full_attention" in (config.get("layer_types") or ()) or "sliding_window_pattern" in config
    is_on = config.get("use_sliding_window", True) and not has_full_layers
    return (is_on and config.get("sliding_window")) or math.inf


class RecipeCosts:
    """What does not depend on the sizes, worked out once for a recipe."""

    def __init__(self, recipe: Candidate, context: SearchContext, optimizer: OptimizerTotals) -> None:
        self._recipe, self._context = recipe, context
        self._optimizer = optimizer
        model, workload = context.model, context.workload
        self.device = context.device.type.costs
        self._cost = recipe.cost()
        self._stream_bytes = 4 if recipe.upcast else BYTES[recipe.dtype]
        self._compute_bytes = 2 if recipe.autocast != "none" else self._stream_bytes
        self._active_share = (recipe.lisa_layers or len(model.layers)) / max(len(model.layers), 1)
        self.uses_math_kernel = recipe.attention == "sdpa" and sdpa_keeps_scores(recipe, context)
        self._count_static_bytes()
        self._tower = tower_costs(model, recipe, self._compute_bytes)
        once = 1 / workload.passes_over_data if recipe.precompute_ref_log_probs else 1
        self.reference_passes = once * workload.trainer_kind.has_reference
        self.other_models: float = 0
        if (held := workload.owner.other_models_bytes) is not None:
            self.other_models = held
        elif recipe.has_second_model(workload):
            self.other_models = self.weights
        config = workload.config.get("text_config") or workload.config
        vocabulary = config.get("vocab_size", model.logits_width) * workload.whole_logits
        self._whole_logit_bytes = vocabulary * workload.trainer_kind.whole_logit_bytes
        if workload.trainer_kind.keeps_language_head and not config.get("tie_word_embeddings"):
            self.other_models += vocabulary * model.hidden * self._stream_bytes

        costs = {layer: (self._kept_bytes(layer), self._forward_flops(layer)) for layer in set(model.layers)}
        kept = [costs[layer][0] for layer in model.layers]
        # Entry k holds the total over the first k layers.
        self._kept = list(accumulate(kept, initial=0.0))
        self._flops = list(accumulate((costs[layer][1] for layer in model.layers), initial=0.0))
        recomputed = {layer: self._checkpointed_costs(layer) for layer in costs}
        self._checkpoints = list(accumulate((recomputed[layer][0] for layer in model.layers), initial=0.0))
        self._recomputed = list(accumulate((recomputed[layer][1] for layer in model.layers), initial=0.0))
        self._expert_bytes = self._compute_bytes * max((layer.expert_parameters for layer in costs), default=0)
        self._largest_layer = max(kept, default=0.0)
        self._largest_scores = max(map(self._math_score_bytes, costs), default=0.0)
        self._logit_tokens = workload.target_seq or workload.seq

    def _count_static_bytes(self) -> None:
        recipe, model = self._recipe, self._context.model
        quantized = model.quantizable_parameters if recipe.method == "qlora" else 0
        # NF4 is half a byte, and a scale for each block of 64.
        entry = 1 if self._context.workload.load_in_8bit else 0.5 + (1 if recipe.double_quant else 4) / 64
        self.weights = quantized * entry
        self.weights += (model.parameters - quantized) * self._stream_bytes
        if recipe.has_adapters:
            per_layer = [layer.adapter_parameters for layer in model.layers]
            always = model.adapter_parameters_outside_layers + model.saved_module_parameters
            self.weights += (sum(per_layer) + always) * BYTES[recipe.trainable_dtype]
        else:
            per_layer = [layer.parameters - layer.frozen_parameters for layer in model.layers]
            always = model.parameters - model.frozen_parameters - sum(per_layer)
        self._trainable = always + sum(sorted(per_layer, reverse=True)[: recipe.lisa_layers])
        self.gradients = self._trainable * BYTES[recipe.trainable_dtype]
        self.paged = self._optimizer.paged_bytes
        self.optimizer = self._optimizer.unpaged_bytes
        if not self._context.allow_spill:
            self.optimizer += self.paged
        largest = max(model.embedding_parameters, *(layer.parameters for layer in model.layers), 0)
        self.largest_fsdp_unit = largest * self._compute_bytes

    def _tokens(self, layer: LayerFacts) -> int:
        workload = self._context.workload
        return (workload.target_seq or workload.seq) if layer.reads_target else workload.seq

    def _span(self, layer: LayerFacts) -> int:
        seq, window = self._context.workload.seq, self._context.model.attention_window
        return seq + self._tokens(layer) if layer.reads_target else min(seq, window or seq)

    def _math_score_bytes(self, layer: LayerFacts) -> float:
        """One row's scores in sdpa's math kernel, which works in fp32."""
        if not self.uses_math_kernel:
            return 0
        # A row that fills a sliding window gets a mask, and so another kernel. The costliest row is just shorter.
        window = _window_of_every_layer(self._context.workload.config)
        return 4 * self._context.model.heads * min(self._tokens(layer), window) * min(self._span(layer), window)

    def _kept_bytes(self, layer: LayerFacts) -> float:
        """What one row leaves behind in a layer that is not checkpointed."""
        recipe, model, size = self._recipe, self._context.model, self._compute_bytes
        norms_and_outputs = 8 * model.hidden + size * (layer.output_width + layer.widest - model.hidden)
        # A trained linear map keeps its input: shared where the dtypes agree, and a copy each where they do not.
        if recipe.lora_forward == "lean":
            inputs = 2 * self._stream_bytes * model.hidden + size * layer.widest
        elif recipe.autocast != "none" and 4 in (self._stream_bytes, BYTES[recipe.trainable_dtype]):
            inputs = 2 * layer.input_width
        elif BYTES[recipe.trainable_dtype] != size:
            inputs = BYTES[recipe.trainable_dtype] * layer.input_width
        else:
            inputs = size * (2 * model.hidden + layer.widest)
        if not recipe.has_adapters:
            inputs += 2 * size * model.hidden
        per_token = self._cost.activations * norms_and_outputs + inputs * self._active_share
        return self._tokens(layer) * per_token + self._attention_bytes(layer)

    def _attention_bytes(self, layer: LayerFacts) -> float:
        """What one row's attention keeps, beside its queries, keys, values and output."""
        recipe, model, size = self._recipe, self._context.model, self._compute_bytes
        scores = model.heads * self._span(layer) * (4 if size == 4 else 6) if recipe.attention == "eager" else 0
        repeated = 2 * size * (model.repeated_key_width or 0) if recipe.attention == "sdpa-repeat" else 0
        return self._tokens(layer) * (scores + repeated) + self._math_score_bytes(layer)

    def _checkpointed_costs(self, layer: LayerFacts) -> tuple[float, float]:
        """What one row leaves behind in a checkpointed layer, and the operations that are run again."""
        recipe, hidden, size = self._recipe, self._context.model.hidden, self._compute_bytes
        inputs = 0 if recipe.offload else self._context.workload.seq * hidden * self._stream_bytes
        tokens, flops = self._tokens(layer), self._forward_flops(layer)
        if recipe.recompute == "except-attention":
            return inputs + tokens * hidden * size, flops - tokens * _ATTENTION_FLOPS * self._span(layer) * hidden
        if recipe.recompute != "pointwise":
            return inputs, flops
        # Autocast's copies of the inputs are made inside a linear map, where they are not seen.
        is_cast = recipe.autocast != "none" and (self._stream_bytes == 4 or recipe.adapter_dtype == "fp32")
        copies = 2 * layer.input_width * self._active_share * (is_cast and recipe.lora_forward != "lean")
        kept = 2 * inputs + tokens * (size * (layer.output_width - hidden) + copies) + self._attention_bytes(layer)
        return kept, tokens * self.device.elementwise_flops * (layer.input_width + layer.output_width)

    def _forward_flops(self, layer: LayerFacts) -> float:
        recipe, model = self._recipe, self._context.model
        attention = (8 if recipe.attention == "eager" else _ATTENTION_FLOPS) * self._span(layer) * model.hidden
        if self.uses_math_kernel:  # The whole square of scores, at the speed of fp32.
            device = self._context.device
            slowness = device.half_flops / device.fp32_flops if self._compute_bytes == 2 else 1
            attention = round(8 * slowness * self._span(layer) * model.hidden)
        passes = 1 if not recipe.has_adapters else 3 if recipe.trainable_dtype == "fp32" else 2
        elementwise = self.device.elementwise_flops * passes * (layer.input_width + layer.output_width)
        return self._tokens(layer) * (2 * layer.active_parameters + attention + elementwise)

    def memory(self, candidate: Candidate) -> Memory:
        model, workload = self._context.model, self._context.workload
        rows = candidate.micro_batch * workload.trainer_kind.sequences
        layers = len(model.layers)
        count = candidate.checkpointed(layers)
        kept = self._kept[-1] - self._kept[count] + self._checkpoints[count]
        activations = rows * (kept + 12 * workload.seq * model.hidden)
        whole = 0 if candidate.recompute == "pointwise" else count
        if candidate.autocast != "none" and candidate.dtype == "fp32" and candidate.method != "qlora":
            activations += 2 * model.parameters * (1 - whole / max(layers, 1))  # Half-precision copies of weights.
        # Experts that are unpacked, or added to their adapters, are a new tensor that backward needs.
        is_unpacked = candidate.method == "qlora" and model.has_quantizable_experts
        if is_unpacked or (candidate.has_adapters and model.has_adapted_experts):
            activations += self._expert_bytes * min(layers - whole + 1, layers)

        tokens = rows * self._logit_tokens
        if workload.trainer_kind.chunks_loss or self._cost.chunks_loss:
            tokens = min(tokens, chunk_tokens(tokens, max(model.logits_width, 1)))
        logits = float(_LOGIT_BYTES * tokens * model.logits_width)
        logits += rows * workload.seq * self._whole_logit_bytes
        # The loss and a layer's backward come one after the other, so only the larger counts.
        share = 0.3 + (count == layers) * (0.3 if whole < count or candidate.mlp == "tiled" else 1)
        backward = self._largest_layer * share + _SCORE_COPIES * self._largest_scores
        working = max(rows * backward - logits, 0)
        activations += rows * self._tower.kept_bytes
        working = max(working, rows * self._tower.passing_bytes - activations - logits)

        # Without accumulation, gradients appear as activations go. The optimizer runs when those are all gone.
        passing = activations + logits + working
        gradients = self.gradients if candidate.accumulation > 1 else 0
        if gradients + passing < self.gradients + self._optimizer.temporary_bytes:
            gradients, activations, logits, working = self.gradients, 0, 0, self._optimizer.temporary_bytes
        overhead = self._context.device.context_bytes + self._context.device.type.margin_bytes
        overhead += 24 * workload.tokens_per_step // workload.processes  # Trainer fetches a whole step at once.
        overhead += 2 * workload.process_batch * model.pixel_bytes
        return Memory(
            self.weights + self.other_models, gradients, self.optimizer, activations, logits, working, overhead
        )

    def seconds(self, candidate: Candidate) -> Seconds:
        model, device = self._context.model, self._context.device
        layers = len(model.layers)
        count = candidate.checkpointed(layers)
        rate = device.half_flops if self._compute_bytes == 2 else device.fp32_flops
        workload = self._context.workload
        sequences = workload.process_batch * workload.trainer_kind.sequences
        full_rows = sequences * workload.typical_share(candidate.micro_batch)
        rows_per_flop = full_rows / (rate * self._cost.speed)

        # Backward costs one forward for the inputs' gradients, and one more for each weight that trains.
        weight_pass = 0 if candidate.has_adapters else self._active_share
        head = 2 * self._logit_tokens * model.hidden * model.logits_width * (2 if candidate.has_adapters else 3)
        compute = (self._flops[-1] * (2.1 + weight_pass) + head) * rows_per_flop
        compute += self.reference_passes * (self._flops[-1] + head / 2) * rows_per_flop
        compute += self._tower.flops * sequences / rate
        recompute = self._recomputed[count] * rows_per_flop * (1.2 if candidate.offload else 1)

        bytes_per_second = device.bytes_per_second
        per_layer_pass = (8e-4 if candidate.has_adapters else 4e-4) * (1.5 if candidate.method == "qlora" else 1)
        # Each micro-batch launches every kernel, and moves the weights and gradients, whatever its size.
        again = count * (0.3 if candidate.recompute == "pointwise" else 1)
        passes = 2 + (self.reference_passes == 1)
        launch = (passes * layers + again) * per_layer_pass + (self.weights + 2 * self.gradients) / bytes_per_second
        if candidate.method == "qlora":
            launch += (2 + again / max(layers, 1)) * 3 * model.parameters / bytes_per_second
        slowness = 1 if candidate.optimizer.is_fused else 2.5
        slowness = self.device.bitsandbytes_slowness if candidate.optimizer.is_bitsandbytes else slowness
        optimizer = slowness * (8 * self.gradients / bytes_per_second + layers * 2e-4)
        optimizer += self._optimizer.flops / device.half_flops
        return Seconds(launch * candidate.accumulation, compute, recompute, optimizer)
