"""The formula's part for one layer: what one row keeps there for backward, and the operations that it takes."""

import math
from typing import Any, NamedTuple

from autofit.spec.facts import LayerFacts, SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.attention import sdpa_keeps_scores
from autofit.spec.knobs.precision import BYTES

_FUSED_ATTENTION_FLOPS = 3
_PLAIN_ATTENTION_FLOPS = 8
"""Attention's operations for each token, key and channel. Plain products work out the whole square of scores."""


class LayerCosts(NamedTuple):
    kept_bytes: float
    """What is kept for backward if the layer is not checkpointed."""
    forward_flops: float
    checkpoint_bytes: float
    """What is kept if it is."""
    recomputed_flops: float
    score_bytes: float
    """The scores of sdpa's math kernel, if that runs. They are part of `kept_bytes`."""


class LayerFormula:
    def __init__(self, recipe: Candidate, context: SearchContext) -> None:
        self._recipe = recipe
        self._model = context.model
        self._workload = context.workload
        self._device = context.device
        self._activations_factor = recipe.cost().activations
        self.stream_bytes = 4 if recipe.upcast else BYTES[recipe.dtype]
        """The bytes of an entry of the hidden states that pass between layers."""
        self.compute_bytes = self.stream_bytes if recipe.autocast == "none" else 2
        """The bytes of an entry in a matrix product."""
        layers = len(context.model.layers)
        self.training_share = (recipe.lisa_layers or layers) / max(layers, 1)
        """The share of the layers that train in any one step."""
        self.uses_math_kernel = recipe.attention == "sdpa" and sdpa_keeps_scores(recipe, context)

    def costs(self, layer: LayerFacts) -> LayerCosts:
        return LayerCosts(
            kept_bytes=self._kept_bytes(layer),
            forward_flops=self._forward_flops(layer),
            checkpoint_bytes=self._checkpoint_bytes(layer),
            recomputed_flops=self._recomputed_flops(layer),
            score_bytes=self._math_score_bytes(layer),
        )

    def _tokens(self, layer: LayerFacts) -> int:
        if layer.reads_target:
            return self._workload.target_seq or self._workload.seq
        return self._workload.seq

    def _keys(self, layer: LayerFacts) -> int:
        """Return how many keys a token attends to. A decoder's layer sees the input and the target."""
        seq = self._workload.seq
        if layer.reads_target:
            return seq + self._tokens(layer)
        return min(seq, self._model.attention_window or seq)

    def _kept_bytes(self, layer: LayerFacts) -> float:
        hidden = self._model.hidden
        norms_and_outputs = 8 * hidden + self.compute_bytes * (layer.output_width + layer.widest - hidden)
        per_token = self._activations_factor * norms_and_outputs + self._input_bytes(layer) * self.training_share
        return self._tokens(layer) * per_token + self._attention_bytes(layer)

    def _input_bytes(self, layer: LayerFacts) -> int:
        """Return what the linear maps that train keep of one token's inputs.

        Maps share an input where the dtypes agree, and each has a copy where they do not.
        """
        recipe = self._recipe
        hidden = self._model.hidden
        trainable_bytes = BYTES[recipe.trainable_dtype]
        if recipe.lora_forward == "lean":
            kept = 2 * self.stream_bytes * hidden + self.compute_bytes * layer.widest
        elif recipe.autocast != "none" and 4 in (self.stream_bytes, trainable_bytes):
            kept = 2 * layer.input_width
        elif trainable_bytes != self.compute_bytes:
            kept = trainable_bytes * layer.input_width
        else:
            kept = self.compute_bytes * (2 * hidden + layer.widest)
        if not recipe.has_adapters:  # The two norms train too.
            kept += 2 * self.compute_bytes * hidden
        return kept

    def _attention_bytes(self, layer: LayerFacts) -> float:
        """Return what one row's attention keeps, beside its queries, keys, values and output."""
        per_token = 0
        if self._recipe.attention == "eager":
            score_bytes = 4 if self.compute_bytes == 4 else 4 + 2  # The softmax is in fp32, and is then cast back.
            per_token = self._model.heads * self._keys(layer) * score_bytes
        elif self._recipe.attention == "sdpa-repeat":
            per_token = 2 * self.compute_bytes * (self._model.repeated_key_width or 0)
        return self._tokens(layer) * per_token + self._math_score_bytes(layer)

    def _math_score_bytes(self, layer: LayerFacts) -> float:
        """Return one row's scores in sdpa's math kernel, which works in fp32."""
        if not self.uses_math_kernel:
            return 0
        # A row that fills a sliding window gets a mask, and so another kernel. The costliest row is just shorter.
        window = _window_of_every_layer(self._workload.config)
        return 4 * self._model.heads * min(self._tokens(layer), window) * min(self._keys(layer), window)

    def _checkpoint_bytes(self, layer: LayerFacts) -> float:
        recipe = self._recipe
        hidden = self._model.hidden
        inputs = 0 if recipe.offload else self._workload.seq * hidden * self.stream_bytes
        if recipe.recompute == "except-attention":  # Attention's output is kept too.
            return inputs + self._tokens(layer) * hidden * self.compute_bytes
        if recipe.recompute != "pointwise":
            return inputs

        per_token: float = self.compute_bytes * (layer.output_width - hidden)  # The products' outputs are kept.
        # Autocast's copies of the inputs are made inside a linear map, where they are not seen, and so are kept too.
        is_cast = recipe.autocast != "none" and (self.stream_bytes == 4 or recipe.adapter_dtype == "fp32")
        if is_cast and recipe.lora_forward != "lean":
            per_token += 2 * layer.input_width * self.training_share
        return 2 * inputs + self._tokens(layer) * per_token + self._attention_bytes(layer)

    def _forward_flops(self, layer: LayerFacts) -> float:
        recipe = self._recipe
        if not recipe.has_adapters:
            elementwise_passes = 1
        elif recipe.trainable_dtype == "fp32":  # An adapter's sum, and its casts.
            elementwise_passes = 3
        else:
            elementwise_passes = 2
        products = 2 * layer.active_parameters
        per_token = products + self._attention_flops(layer) + elementwise_passes * self._elementwise_flops(layer)
        return self._tokens(layer) * per_token

    def _attention_flops(self, layer: LayerFacts) -> int:
        """Return attention's operations for one token."""
        keys = self._keys(layer)
        hidden = self._model.hidden
        if self.uses_math_kernel:  # It runs at the speed of fp32.
            slowness = self._device.half_flops / self._device.fp32_flops if self.compute_bytes == 2 else 1
            return round(_PLAIN_ATTENTION_FLOPS * slowness * keys * hidden)
        if self._recipe.attention == "eager":
            return _PLAIN_ATTENTION_FLOPS * keys * hidden
        return _FUSED_ATTENTION_FLOPS * keys * hidden

    def _elementwise_flops(self, layer: LayerFacts) -> int:
        """Return what one pass over a token's inputs and outputs counts as."""
        return self._device.type.costs.elementwise_flops * (layer.input_width + layer.output_width)

    def _recomputed_flops(self, layer: LayerFacts) -> float:
        if self._recipe.recompute == "pointwise":
            return self._tokens(layer) * self._elementwise_flops(layer)
        flops = self._forward_flops(layer)
        if self._recipe.recompute == "except-attention":
            flops -= self._tokens(layer) * _FUSED_ATTENTION_FLOPS * self._keys(layer) * self._model.hidden
        return flops


def _window_of_every_layer(config: dict[str, Any]) -> float:
    """Return the sliding window if all layers have it, and infinity otherwise."""
    config = config.get("text_config") or config
    has_full_layers = "full_attention" in (config.get("layer_types") or ()) or "sliding_window_pattern" in config
    if has_full_layers or not config.get("use_sliding_window", True):
        return math.inf
    return config.get("sliding_window") or math.inf
