"""The formula for one process: a recipe's bytes and seconds, summed over its layers."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from autofit.predict.formula.layer_costs import LayerFormula
from autofit.predict.formula.optimizer import OptimizerTotals
from autofit.predict.formula.tower import tower_costs
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.gradient_caching import rows_at_once
from autofit.spec.knobs.loss import chunk_tokens
from autofit.spec.knobs.precision import BYTES

_LOGIT_BYTES = 12
"""The bytes for each token and vocabulary entry at the loss's peak: three fp32 tensors."""
_OUTSIDE_LAYERS_BYTES = 12
"""The bytes for each token and channel that are kept before the first layer and after the last."""
_BATCH_BYTES = 24
"""The bytes for each token of a batch: its id, its mask and its label."""
_SCORE_COPIES = 2.7
"""The math kernel's backward holds three more tensors like the scores. A layer's own working share counts the rest."""
_BACKWARD_SHARE = 0.3
"""What a layer's backward holds for a moment, as a share of what the layer kept."""
_PARTIAL_SHARE = 0.3
"""A recomputation that is pointwise or in tiles, as a share of a whole one."""
_OFFLOAD_SLOWDOWN = 1.2
_UNFUSED_SLOWNESS = 2.5


class Memory(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    activations: float
    """What forward keeps for backward."""
    logits: float
    working: float
    """What is held for a moment: a layer or a group of rows in backward, or the optimizer's temporaries."""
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


class RecipeCosts:
    """Works out once what does not depend on the micro-batch or on the number of checkpointed layers."""

    def __init__(self, recipe: Candidate, context: SearchContext, optimizer: OptimizerTotals) -> None:
        self._recipe = recipe
        self._model = context.model
        self._workload = context.workload
        self._device = context.device
        self._optimizer = optimizer
        self._cost = recipe.cost()
        self._layer = LayerFormula(recipe, context)
        self.uses_math_kernel = self._layer.uses_math_kernel
        self._tower = tower_costs(self._model, recipe, self._layer.compute_bytes)
        self._outside_layers_bytes = _OUTSIDE_LAYERS_BYTES * self._workload.seq * self._model.hidden
        self._logit_tokens = self._workload.target_seq or self._workload.seq

        self.weights = self._weight_bytes()
        self.gradients = self._trainable_parameters() * BYTES[recipe.trainable_dtype]
        self.paged = optimizer.paged_bytes
        self.optimizer = optimizer.unpaged_bytes
        if not context.allow_spill:
            self.optimizer += self.paged
        self.other_models = self._other_models_bytes()
        self._whole_logit_bytes = self._whole_vocabulary() * self._workload.trainer_kind.whole_logit_bytes
        self._reference_passes = self._count_reference_passes()

        distinct = {layer: self._layer.costs(layer) for layer in set(self._model.layers)}
        layers = [distinct[layer] for layer in self._model.layers]
        self._kept = _running_totals(layer.kept_bytes for layer in layers)
        self._checkpoints = _running_totals(layer.checkpoint_bytes for layer in layers)
        self._recomputed_flops = _running_totals(layer.recomputed_flops for layer in layers)
        self._forward_flops = _running_totals(layer.forward_flops for layer in layers)[-1]
        self._largest_kept = max((layer.kept_bytes for layer in distinct.values()), default=0.0)
        self._largest_scores = max((layer.score_bytes for layer in distinct.values()), default=0.0)
        most_experts = max((layer.expert_parameters for layer in distinct), default=0)
        self._expert_bytes = most_experts * self._layer.compute_bytes
        largest_unit = max([self._model.embedding_parameters, *(layer.parameters for layer in distinct)])
        self.largest_fsdp_unit = largest_unit * self._layer.compute_bytes

    def memory(self, candidate: Candidate) -> Memory:
        rows = candidate.micro_batch * self._workload.trainer_kind.sequences
        group = rows_at_once(candidate, rows)
        activations = rows * (self._outside_layers_bytes + self._tower.kept_bytes)
        in_backward = group * self._backward_bytes(candidate)
        if group < rows:  # Gradient caching keeps nothing of the layers, and computes one group again at a time.
            in_backward += self._layer_bytes(candidate, group) + self._summed_gradient_bytes()
        else:
            activations += self._layer_bytes(candidate, rows)
        logits = self._logit_bytes(rows)
        # The loss, a layer's backward and the tower's pass come one after the other, so only the largest counts.
        in_layer = in_backward - logits
        in_tower = rows * self._tower.passing_bytes - activations - logits
        working = max(in_layer, 0, in_tower)

        # Without accumulation, gradients appear as activations go. The optimizer runs when those are all gone.
        gradients = self.gradients if candidate.accumulation > 1 else 0
        in_pass = gradients + (activations + logits + working)
        if in_pass < self.gradients + self._optimizer.temporary_bytes:
            gradients = self.gradients
            activations = 0
            logits = 0
            working = self._optimizer.temporary_bytes
        return Memory(
            weights=self.weights + self.other_models,
            gradients=gradients,
            optimizer=self.optimizer,
            activations=activations,
            logits=logits,
            working=working,
            overhead=self._overhead_bytes(),
        )

    def seconds(self, candidate: Candidate) -> Seconds:
        model = self._model
        rate = self._device.half_flops if self._layer.compute_bytes == 2 else self._device.fp32_flops
        sequences = self._workload.process_batch * self._workload.trainer_kind.sequences
        full_rows = sequences * self._workload.typical_share(candidate.micro_batch)
        seconds_per_flop = full_rows / (rate * self._cost.speed)  # In the whole step, for one operation of each row.

        # Backward costs about one forward for the inputs' gradients, and one more for the weights that train.
        if candidate.has_adapters:
            layer_passes = 2.1
            head_passes = 2
        else:
            layer_passes = 2.1 + self._layer.training_share
            head_passes = 3
        head_flops = 2 * self._logit_tokens * model.hidden * model.logits_width * head_passes
        compute = (self._forward_flops * layer_passes + head_flops) * seconds_per_flop
        compute += self._reference_passes * (self._forward_flops + head_flops / 2) * seconds_per_flop
        compute += self._tower.flops * sequences / rate

        recompute = self._recomputed_flops[candidate.checkpointed(len(model.layers))] * seconds_per_flop
        if candidate.offload:
            recompute *= _OFFLOAD_SLOWDOWN
        if self._groups(candidate) > 1:
            recompute += self._forward_flops * seconds_per_flop
        return Seconds(
            launch=self._fixed_seconds(candidate) * candidate.accumulation,
            compute=compute,
            recompute=recompute,
            optimizer=self._optimizer_seconds(candidate),
        )

    def _weight_bytes(self) -> float:
        recipe = self._recipe
        model = self._model
        quantized = model.quantizable_parameters if recipe.method == "qlora" else 0
        if self._workload.load_in_8bit:
            quantized_entry_bytes: float = 1
        else:  # NF4 is half a byte, and a scale for each block of 64.
            scale_bytes = 1 if recipe.double_quant else 4
            quantized_entry_bytes = 0.5 + scale_bytes / 64
        total = quantized * quantized_entry_bytes + (model.parameters - quantized) * self._layer.stream_bytes
        if recipe.has_adapters:
            added = sum(layer.adapter_parameters for layer in model.layers)
            added += model.adapter_parameters_outside_layers + model.saved_module_parameters
            total += added * BYTES[recipe.trainable_dtype]
        return total

    def _trainable_parameters(self) -> int:
        """Count the parameters that train in one step. For LISA, that is a step that draws the largest layers."""
        model = self._model
        if self._recipe.has_adapters:
            by_layer = [layer.adapter_parameters for layer in model.layers]
            outside_layers = model.adapter_parameters_outside_layers + model.saved_module_parameters
        else:
            by_layer = [layer.parameters - layer.frozen_parameters for layer in model.layers]
            outside_layers = model.parameters - model.frozen_parameters - sum(by_layer)
        return outside_layers + sum(sorted(by_layer, reverse=True)[: self._recipe.lisa_layers])

    def _other_models_bytes(self) -> float:
        """Return the weights that are held beside the model's: a reference model, or a head that goes unused."""
        workload = self._workload
        total: float = 0
        if workload.owner.other_models_bytes is not None:
            total = workload.owner.other_models_bytes
        elif self._recipe.has_second_model(workload):
            total = self.weights
        config = workload.config.get("text_config") or workload.config
        if workload.trainer_kind.keeps_language_head and not config.get("tie_word_embeddings"):
            total += self._whole_vocabulary() * self._model.hidden * self._layer.stream_bytes
        return total

    def _whole_vocabulary(self) -> int:
        """Return the width of the logits that the trainer holds whole, or 0 if it holds none."""
        if not self._workload.whole_logits:
            return 0
        config = self._workload.config.get("text_config") or self._workload.config
        return int(config.get("vocab_size", self._model.logits_width))

    def _count_reference_passes(self) -> float:
        """Return how often the reference model sees a row, for each time that the model trains on it."""
        if not self._workload.has_reference:
            return 0
        if self._recipe.precompute_ref_log_probs:
            return 1 / self._workload.passes_over_data
        return 1

    def _groups(self, candidate: Candidate) -> int:
        """Count the groups in which the layers run a micro-batch. Without gradient caching, there is one."""
        rows = candidate.micro_batch * self._workload.trainer_kind.sequences
        return math.ceil(rows / rows_at_once(candidate, rows))

    def _summed_gradient_bytes(self) -> float:
        """Return what autograd holds, beside any gradients of earlier micro-batches, until the last group is done."""
        if self._recipe.has_adapters:
            return self.gradients
        # Each group's gradient of the embeddings, the largest weight, exists beside the sum for a moment.
        return self.gradients + self._model.embedding_parameters * BYTES[self._recipe.trainable_dtype]

    def _layer_bytes(self, candidate: Candidate, rows: int) -> float:
        """Return what the layers keep for the backward of so many rows."""
        model = self._model
        layers = len(model.layers)
        checkpointed = candidate.checkpointed(layers)
        in_layers = self._kept[-1] - self._kept[checkpointed] + self._checkpoints[checkpointed]
        total = rows * in_layers

        # What a layer makes of its weights is kept too, unless the whole layer is recomputed.
        recomputed = 0 if candidate.recompute == "pointwise" else checkpointed
        if candidate.autocast != "none" and candidate.dtype == "fp32" and candidate.method != "qlora":
            total += 2 * model.parameters * (1 - recomputed / max(layers, 1))  # Copies in half precision.
        unpacks_experts = candidate.method == "qlora" and model.has_quantizable_experts
        adds_adapters_to_experts = candidate.has_adapters and model.has_adapted_experts
        if unpacks_experts or adds_adapters_to_experts:
            total += self._expert_bytes * min(layers - recomputed + 1, layers)
        return total

    def _logit_bytes(self, rows: int) -> float:
        width = self._model.logits_width
        tokens = rows * self._logit_tokens
        if self._workload.trainer_kind.chunks_loss or self._cost.chunks_loss:
            tokens = min(tokens, chunk_tokens(tokens, max(width, 1)))
        return float(_LOGIT_BYTES * tokens * width) + rows * self._workload.seq * self._whole_logit_bytes

    def _backward_bytes(self, candidate: Candidate) -> float:
        """Return what the largest layer's backward holds for a moment, for one row."""
        layers = len(self._model.layers)
        share = _BACKWARD_SHARE
        if candidate.checkpointed(layers) == layers:  # Otherwise the plain layers have freed room for recomputing.
            is_partial = candidate.recompute == "pointwise" or candidate.mlp == "tiled"
            share += _PARTIAL_SHARE if is_partial else 1
        return self._largest_kept * share + _SCORE_COPIES * self._largest_scores

    def _overhead_bytes(self) -> int:
        workload = self._workload
        context = self._device.context_bytes + self._device.type.margin_bytes
        # Trainer fetches a whole step's batches at once.
        tokens = _BATCH_BYTES * workload.tokens_per_step // workload.processes
        pixels = 2 * workload.process_batch * self._model.pixel_bytes
        return context + tokens + pixels

    def _fixed_seconds(self, candidate: Candidate) -> float:
        """Return what a micro-batch takes whatever its size: it launches every kernel, and moves the weights."""
        layers = len(self._model.layers)
        bytes_per_second = self._device.bytes_per_second
        recomputed: float = candidate.checkpointed(layers)
        if candidate.recompute == "pointwise":
            recomputed *= _PARTIAL_SHARE
        passes = 3 if self._reference_passes == 1 else 2
        groups = self._groups(candidate)
        if groups > 1:
            recomputed += layers
        launch_seconds = 8e-4 if candidate.has_adapters else 4e-4  # For one pass of one layer.
        if candidate.method == "qlora":
            launch_seconds *= 1.5

        launching = (passes * layers + recomputed) * launch_seconds
        moving = (self.weights + 2 * self.gradients) / bytes_per_second
        unpacking = 0.0
        if candidate.method == "qlora":
            unpacking = (2 + recomputed / max(layers, 1)) * 3 * self._model.parameters / bytes_per_second
        return groups * (launching + moving + unpacking)

    def _optimizer_seconds(self, candidate: Candidate) -> float:
        device = self._device
        slowness: float = 1
        if candidate.optimizer.is_bitsandbytes:
            slowness = device.type.costs.bitsandbytes_slowness
        elif not candidate.optimizer.is_fused:
            slowness = _UNFUSED_SLOWNESS
        fused_seconds = 8 * self.gradients / device.bytes_per_second + len(self._model.layers) * 2e-4
        return slowness * fused_seconds + self._optimizer.flops / device.half_flops


def _running_totals(amounts: Iterable[float]) -> list[float]:
    """Return a list whose entry k is the total over the first k layers."""
    return list(accumulate(amounts, initial=0.0))
