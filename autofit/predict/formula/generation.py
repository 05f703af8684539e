"""Rough memory and time of the work that GRPO does without a graph: generating completions, and scoring them.

It describes transformers' `generate` with its usual cache. Every layer is counted as caching every token, which is too
much for a sliding window or a recurrent layer.
"""

from typing import NamedTuple

from autofit.devices.gpus import Gpu
from autofit.predict.formula.layer_costs import LayerFormula
from autofit.predict.replay.timing import BANDWIDTH_SHARE, FP32_SHARE, HOST_SECONDS
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.precision import BYTES

_KERNELS_IN_A_LAYER = 40
_KERNELS_OF_ADAPTERS = 40
_KERNELS_TO_SAMPLE = 60
_PRODUCTS_IN_A_LAYER = 7
_CACHE_MOVES = 3
"""To append one token, the cache is read and written whole. Attention then reads it."""
_LOGIT_COPIES = 5
"""Sampling holds the last token's logits in fp32, and what each of its steps makes of them."""


class TokenSeconds(NamedTuple):
    """What one more token of every completion costs. The slower of the two sets the pace."""

    card: float
    host: float


class GenerationFormula:
    """Figures for prompts that, with the longest completion, fill the workload's `seq`."""

    def __init__(self, candidate: Candidate, context: SearchContext) -> None:
        self._candidate = candidate
        self._model = context.model
        self._seq = context.workload.seq
        self._new_tokens = context.workload.target_seq or 1
        self._prompt_tokens = self._seq - self._new_tokens
        layer = LayerFormula(candidate, context)
        self._stream_bytes = layer.stream_bytes
        self._compute_bytes = layer.compute_bytes
        self._keeps_scores = candidate.attention == "eager"
        self._layers = len(context.model.layers)
        self._widest = max((each.widest for each in context.model.layers), default=0)

    def cache_bytes(self, rows: int, tokens: float) -> int:
        """Under autocast the cache is as wide as the weights, since rotating the keys widens them again."""
        return int(rows * tokens * self._layers * self._model.cached_width * self._stream_bytes)

    def generation_bytes(self, rows: int) -> int:
        """Return what is held beside the weights at the worse of two moments: the prompts' pass, or the last token."""
        prefill = self.cache_bytes(rows, self._prompt_tokens) + self._layer_bytes(rows, self._prompt_tokens)
        cache = self.cache_bytes(rows, self._seq)
        one_layers_copy = cache // max(self._layers, 1)
        last_token = cache + one_layers_copy + rows * self._seq * self._repeated_bytes()
        logits = _LOGIT_COPIES * 4 * rows * self._model.logits_width
        return max(prefill, last_token) + logits + self._cast_weights_bytes()

    def scoring_bytes(self, rows: int) -> int:
        """Return what a pass over whole rows holds beside the weights. It keeps no cache."""
        return self._layer_bytes(rows, self._seq) + self._cast_weights_bytes()

    def seconds(self, rows: int, gpu: Gpu) -> float:
        """Return the time of one call. It runs until its longest completion ends, taken to be at the limit."""
        layers = self._model.layers
        prompt_flops = 2 * rows * self._prompt_tokens * sum(layer.active_parameters for layer in layers)
        prompt_flops += 2 * rows * self._prompt_tokens**2 * self._model.hidden * len(layers)
        return prompt_flops / self._flops_per_second(gpu) + self._new_tokens * max(self.token_seconds(rows, gpu))

    def token_seconds(self, rows: int, gpu: Gpu) -> TokenSeconds:
        """Each token reads all the weights and the whole cache, and launches every layer's kernels."""
        model = self._model
        mean_tokens = self._prompt_tokens + self._new_tokens / 2
        moved = model.parameters * self._compute_bytes + _CACHE_MOVES * self.cache_bytes(rows, mean_tokens)
        moved += int(2 * rows * mean_tokens * self._layers * self._repeated_bytes())  # Written, and then read.
        kernels = _KERNELS_IN_A_LAYER
        if self._candidate.has_adapters:
            kernels += _KERNELS_OF_ADAPTERS
        launching = (self._layers * kernels + _KERNELS_TO_SAMPLE) * HOST_SECONDS["kernel"]
        if self._candidate.method == "qlora":  # For several rows, each weight is unpacked before its product.
            moved += model.quantizable_parameters * self._compute_bytes
            launching += self._layers * _PRODUCTS_IN_A_LAYER * HOST_SECONDS["4-bit"]
        moving = moved / (BANDWIDTH_SHARE * gpu.bytes_per_second)
        computing = 2 * rows * sum(layer.active_parameters for layer in model.layers) / self._flops_per_second(gpu)
        return TokenSeconds(card=max(moving, computing), host=gpu.host_slowness * launching)

    def _flops_per_second(self, gpu: Gpu) -> float:
        if self._compute_bytes == 2:
            return gpu.sustained * gpu.half_flops
        return FP32_SHARE * gpu.fp32_flops

    def _repeated_bytes(self) -> int:
        """Return one token's keys and values for every head, which one layer makes of grouped ones under a mask."""
        if not self._model.repeated_key_width or self._candidate.attention.startswith("flash"):
            return 0
        return (self._model.cached_width + 2 * self._model.repeated_key_width) * self._stream_bytes

    def _layer_bytes(self, rows: int, tokens: int) -> int:
        """Return the peak of one layer's forward on these rows, which is in its attention or in its MLP."""
        model = self._model
        hidden_states = 4 * model.hidden * self._stream_bytes
        in_mlp = 3 * self._widest * self._compute_bytes
        if self._candidate.has_adapters:  # An adapter's output, and its sum with the weight's.
            in_mlp += 2 * self._widest * BYTES[self._candidate.trainable_dtype]
        in_attention = 3 * model.hidden * self._stream_bytes + self._repeated_bytes()
        if self._keeps_scores:  # The scores, and their softmax in fp32.
            in_attention += model.heads * tokens * (2 * self._compute_bytes + 4)
        mask = tokens * (1 + self._compute_bytes)  # Prompts are padded, so there is always one.
        return rows * tokens * (hidden_states + mask + max(in_mlp, in_attention))

    def _cast_weights_bytes(self) -> int:
        """Autocast keeps a copy in half precision of each fp32 weight that trains."""
        if self._stream_bytes == self._compute_bytes or self._candidate.has_adapters:
            return 0
        return self._model.parameters * self._compute_bytes
