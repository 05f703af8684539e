"""An invented GPU, for replays. It shares no code and no constant with autofit's formula or its search."""

import math
import random

from autofit.models.weight_shapes import sides_of
from autofit.predict import Expectation
from autofit.probing.optimizers import learn_optimizers
from autofit.spec.facts import LayerFacts, ModelFacts, SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.optimizer_facts import TrainedWeights, WeightKind, WeightShape
from autofit.spec.optimizers import SEARCHED
from autofit.values import MIB


def decoder_facts(config: dict, lora_rank: int = 16) -> ModelFacts:
    """A Llama-shaped model's facts, by arithmetic, so that a replay needs no torch."""
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_size = config.get("head_dim", hidden // heads)
    queries, keys = heads * head_size, config.get("num_key_value_heads", heads) * head_size
    maps = [
        (queries, hidden),
        (keys, hidden),
        (keys, hidden),
        (hidden, queries),
        *[(inner, hidden)] * 2,
        (hidden, inner),
    ]
    weights = sum(rows * columns for rows, columns in maps)
    layer = LayerFacts(
        parameters=weights + 2 * hidden,
        active_parameters=weights,
        adapter_parameters=lora_rank * sum(rows + columns for rows, columns in maps),
        input_width=sum(columns for _, columns in maps),
        output_width=sum(rows for rows, _ in maps),
        widest=inner,
    )
    embeddings = config["vocab_size"] * hidden
    ends = embeddings * (1 if config.get("tie_word_embeddings") else 2) + hidden
    norm = WeightShape(WeightKind.VECTOR, (1, 1, hidden))
    table = sides_of((config["vocab_size"], hidden))
    outside = [WeightShape(WeightKind.EMBEDDING, table), norm]
    if not config.get("tie_word_embeddings"):
        outside.append(WeightShape(WeightKind.OTHER_MATRIX, table))
    matrices = [WeightShape(WeightKind.LAYER_MATRIX, sides_of(shape)) for shape in maps]
    adapters = [WeightShape(WeightKind.LAYER_MATRIX, sides_of((lora_rank, side))) for shape in maps for side in shape]
    return ModelFacts(
        architecture=config["model_type"],
        parameters=layer.parameters * config["num_hidden_layers"] + ends,
        embedding_parameters=embeddings,
        layers=(layer,) * config["num_hidden_layers"],
        hidden=hidden,
        heads=heads,
        logits_width=config["vocab_size"],
        can_chunk_loss=True,
        quantizable_parameters=weights * config["num_hidden_layers"],
        trained_in_full=TrainedWeights(tuple(outside), ((*matrices, norm, norm),) * config["num_hidden_layers"]),
        trained_with_adapters=TrainedWeights((), (tuple(adapters),) * config["num_hidden_layers"]),
        optimizers=learn_optimizers(SEARCHED),
    )


class InventedCard:
    """Each seed draws other constants, around those of the H100 in measured/sweep-h100.json.

    A micro-batch takes the longer of its launches and its arithmetic. On that card a layer's launches took 4 ms in
    full training, 8 with LoRA and 11 with QLoRA, and checkpointing it added half as much (reentrant) to 85%.
    Its host was a slow one, so the draws run from there to four times as quick.
    """

    def __init__(self, context: SearchContext, seed: int) -> None:
        self._context, self._seed = context, seed
        self._factors: dict[tuple[object, ...], float] = {}
        self._host = 0.25 ** random.Random(f"{seed} host").random()

    def _factor(self, spread: float, *name: object) -> float:
        if name not in self._factors:
            self._factors[name] = math.exp(random.Random(f"{self._seed}{name}").gauss(0, spread))
        return self._factors[name]

    def __call__(self, candidate: Candidate) -> tuple[float, float]:
        return self._peak(candidate), self._speed(candidate)

    def _trainable(self, c: Candidate) -> float:
        model = self._context.model
        layers, layer = len(model.layers), model.layers[0]
        if c.has_adapters:
            return layer.adapter_parameters * (c.lisa_layers or layers)
        return model.parameters - layer.parameters * (layers - (c.lisa_layers or layers))

    def _peak(self, c: Candidate) -> float:
        model, seq = self._context.model, self._context.workload.seq
        layers, tokens = len(model.layers), c.micro_batch * seq
        count, size = c.checkpointed(layers), 4 if c.dtype == "fp32" or c.upcast else 2
        quantized = layers * model.layers[0].parameters if c.method == "qlora" else 0
        gradients = self._trainable(c) * (4 if c.trainable_dtype == "fp32" else 2)
        state = {"8bit": 2.1, "32bit": 8}.get(c.optim.rpartition("_")[2], 0) * self._trainable(c) or 2 * gradients
        held = 0.56 * quantized + size * (model.parameters - quantized) + state + gradients * c.has_adapters

        per_token = (12 * model.hidden + 3 * model.layers[0].widest) * (3.4 if c.autocast != "none" else 1.6 * size)
        is_cast = (c.adapter_dtype, size, c.autocast) == ("fp32", 2, "none")
        per_token *= 0.95 if c.lora_forward == "lean" else 1.55 if is_cast else 1
        per_token += 6 * model.heads * seq * (c.attention == "eager")
        per_token *= self._factor(0.25, "layer") * self._factor(0.06, "layer", c.dtype, c.adapter_dtype, c.autocast)
        per_token *= 0.85 if c.kernels == "liger" or c.compile else 1
        # Either mode may keep far more than the other, as in a report of Mixtral after an upgrade.
        mode = 1 + 6 * max(self._factor(0.4, "mode", c.checkpointing) - 1.2, 0)
        kept = tokens * (per_token * (layers - count) + mode * count * model.hidden * size * (not c.offload))
        spared = {"pointwise": 0.45 * per_token, "except-attention": model.hidden * size}.get(c.recompute, 0)
        kept += tokens * count * spared * self._factor(0.12, "layer", c.recompute)
        chunks = 8 if c.loss == "chunked" or c.kernels == "liger" else 1
        logits = 12 * self._factor(0.15, "logits") * tokens * model.logits_width / chunks
        passing = kept + max(logits, tokens * per_token * 1.2 * self._factor(0.2, "backward"))
        in_optimizer = gradients * (2 if c.optim == "adamw_torch" else 1)
        return 1.02 * (held + max(passing + gradients * (c.accumulation > 1), in_optimizer)) + 800 * MIB

    def _speed(self, c: Candidate) -> float:
        model, workload = self._context.model, self._context.workload
        layers, tokens = len(model.layers), c.micro_batch * workload.seq
        share = c.checkpointed(layers) / layers
        is_fp32 = (c.dtype == "fp32" or c.upcast) and c.autocast == "none"
        device = self._context.device  # On that H100, a step ran at these multiples of its timed matrix product.
        rate = 40 / 47 * device.fp32_flops if is_fp32 else 330 / 260 * device.half_flops
        rate *= self._factor(0.3, "rate") * self._factor(0.025, "bump", c.micro_batch)
        passes = 2.2 + (0 if c.has_adapters else (c.lisa_layers or layers) / layers)
        again = {"pointwise": 0.15, "except-attention": 1 / (1 + workload.seq / 4e4)}.get(c.recompute, 1)
        passes += self._factor(0.15, "recompute") * share * again * (1.3 if c.offload else 1)
        arithmetic = passes * tokens * 2 * model.parameters / rate
        arithmetic *= 1 + workload.seq / (4e3 if c.attention == "eager" else 4e4)
        arithmetic *= (1.15 if c.adapter_dtype == "fp32" else 1) * (1.2 if c.dtype == "fp32" and not is_fp32 else 1)
        for knob, spread in (("checkpointing", 0.012), ("loss", 0.03), ("autocast", 0.04), ("adapter_dtype", 0.05)):
            arithmetic *= self._factor(spread, knob, getattr(c, knob))
        arithmetic *= 0.94 * self._factor(0.03, "lean") if c.lora_forward == "lean" else 1
        for is_on, knob in ((c.kernels == "liger", "kernels"), (c.compile, "compile")):
            arithmetic *= 0.87 * self._factor(0.08, knob) if is_on else 1

        launches = layers * self._host * (11e-3 if c.method == "qlora" else 8e-3 if c.has_adapters else 4e-3)
        launches *= 1 + share * (0.5 if c.checkpointing == "reentrant" or c.recompute == "pointwise" else 0.85)
        launches *= 0.85 if c.lora_forward == "lean" else 1
        launches *= (1.1 if c.autocast != "none" else 1) * (0.85 if c.adapter_dtype == "bf16" else 1)
        seconds = (arithmetic**6 + launches**6) ** (1 / 6)
        optimizer = self._trainable(c) * 1e-11 * self._factor(0.5, c.optim) * (1 if c.optim.endswith("fused") else 4)
        return workload.tokens_per_step / (c.accumulation * seconds + optimizer + 0.005)


class InventedTrace(InventedCard):
    """Stands for a trace of that card: memory within about 2% in each part, and speed as far off as on the H100.

    `memory` scales the whole prediction, and `activations` what the rows add.
    """

    def __init__(self, context: SearchContext, seed: int, memory: float = 1, activations: float = 1) -> None:
        super().__init__(context, seed)
        self._memory, self._activations, self._host = memory, activations, 0.4

    def _factor(self, spread: float, *name: object) -> float:
        if name[0] not in ("layer", "logits", "backward"):  # A trace does not see speed's quirks, or the mode's.
            return 1.0
        wrong = self._activations if name in (("layer",), ("logits",)) else 1
        return wrong * super()._factor(spread, *name) * super()._factor(0.02, "error", *name)

    def expect(self, candidate: Candidate) -> Expectation:
        seconds = self._context.workload.tokens_per_step / self._speed(candidate)
        return Expectation(self._peak(candidate) * self._memory, seconds, is_traced=True)
