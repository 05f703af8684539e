"""Tables of memory and speed for every candidate of a space, and a search replayed against one."""

import functools
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autofit.devices.types import DeviceFacts
from autofit.knobs import Candidate
from autofit.knobs.request import Request, read_request
from autofit.records.trial import Kind, Trial
from autofit.searching.history import History
from autofit.searching.loop import Ending, Search
from autofit.searching.space import Space
from autofit.searching.surrogate import Prior
from autofit.values import GIB, MIB
from autofit.workload.facts import LayerFacts, ModelFacts, SearchContext
from autofit.workload.source import catalogue
from autofit.workload.workload import Workload

A100 = DeviceFacts(
    kind="cuda", name="A100", available_bytes=80 * GIB, context_bytes=500 * MIB, fp32_flops=19e12, half_flops=250e12
)


class Row(NamedTuple):
    peak_bytes: float
    tokens_per_second: float


@dataclass(frozen=True)
class Table:
    request: Request
    context: SearchContext
    look_up: Callable[[Candidate], Row]

    def space(self) -> Space:
        return Space(self.request, self.context)

    @functools.cached_property
    def solved(self) -> tuple[Space, float | None, int]:
        """The space, its best speed and its number of candidates."""
        space = self.space()
        return space, self.best_speed(space), sum(1 for _ in space.candidates())

    def best_speed(self, space: Space) -> float | None:
        """By brute force."""
        rows = map(self.look_up, space.candidates())
        return max((r.tokens_per_second for r in rows if r.peak_bytes <= self.context.budget_bytes), default=None)


class Replay(NamedTuple):
    ending: Ending
    history: list[Trial]

    @property
    def screens(self) -> int:
        return sum(trial.kind == "screen" for trial in self.measurements)


def measurer(table: Table, noise: float, seed: int) -> Callable[[Candidate, Kind, float | None], Trial]:
    """An OOM reveals no figure, and each timing is off by a fresh factor."""
    generator = random.Random(seed)

    def measure(candidate: Candidate, kind: Kind, deadline: float | None) -> Trial:
        row = table.look_up(candidate)
        if row.peak_bytes > table.context.budget_bytes:
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="oom", phase="forward")
        return Trial(
            knobs=candidate.knobs(),
            kind=kind,
            outcome="fits",
            confirmed=kind == "confirmation",
            peak_bytes=int(row.peak_bytes),
            tokens_per_second=row.tokens_per_second * math.exp(generator.gauss(0, noise)),
        )

    return measure


def replay(table: Table, space: Space, noise: float, seed: int, prior: Prior | None = None) -> Replay:
    history, measure = History(space), measurer(table, noise, seed)
    ending = Search(space, table.request.settings, history, measure, clock=lambda: 0.0, prior=prior).run(0.0)
    return Replay(ending, history.measurements)


SECONDS = {"fresh worker": 8.0, "load": 1.5, "oom": 1.0, "save": 5.0}
"""What a replayed trial takes beside its micro-batches. About what trials of 1B to 7B models took on an H100."""


class _InventedDevices:
    """Keeps the time that a search would take: a round lasts as long as its slowest trial."""

    def __init__(self, table: Table, noise: float, seed: int, speeds: Sequence[float]) -> None:
        self._table, self._measure, self._speeds = table, measurer(table, noise, seed), speeds
        self._loaded: dict[int, object] = {}
        self.width, self.seconds = len(speeds), 0.0

    def measure(self, candidate: Candidate, kind: Kind, deadline: float | None) -> Trial:
        trial = self._on(0, candidate, kind)
        self.seconds += trial.seconds
        return trial

    def screen_all(
        self, context: SearchContext, candidates: Sequence[Candidate], deadline: float | None
    ) -> list[Trial]:
        trials = [self._on(device, candidate, "screen") for device, candidate in enumerate(candidates)]
        self.seconds += max(trial.seconds for trial in trials)
        return [trial.model_copy(update={"side_by_side": True}) for trial in trials]

    def _on(self, device: int, candidate: Candidate, kind: Kind) -> Trial:
        trial = self._measure(candidate, kind, None)
        is_alone = kind == "confirmation" or candidate.is_paged
        loaded = None if is_alone else self._loaded.get(device)
        self._loaded[device] = None if is_alone else candidate.loading
        seconds = SECONDS["fresh worker"] * (loaded is None) + SECONDS["load"] * (loaded != candidate.loading)
        if not trial.fits:
            return trial.model_copy(update={"seconds": seconds + SECONDS["oom"]})
        speed = trial.tokens_per_second * self._speeds[device]
        training = max(3 * candidate.micro_batch * self._table.context.workload.seq / speed, 1)
        seconds += 3 * training + SECONDS["save"] if kind == "confirmation" else training
        return trial.model_copy(update={"seconds": seconds, "tokens_per_second": speed})


def replay_side_by_side(
    table: Table, space: Space, noise: float, seed: int, workers: int, device_speeds: Sequence[float] = ()
) -> tuple[Replay, float]:
    """With no time limit. Also returns the seconds that it would take."""
    history, devices = History(space), _InventedDevices(table, noise, seed, device_speeds or [1] * workers)
    search = Search(space, table.request.settings, history, devices.measure, clock=lambda: 0.0, side_by_side=devices)
    started = time.process_time()
    ending = search.run(0.0)
    return Replay(ending, history.measurements), devices.seconds + time.process_time() - started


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
        quantizable_parameters=weights,
        adapter_parameters=lora_rank * sum(rows + columns for rows, columns in maps),
        input_width=sum(columns for _, columns in maps),
        output_width=sum(rows for rows, _ in maps),
        widest=inner,
    )
    embeddings = config["vocab_size"] * hidden
    ends = embeddings * (1 if config.get("tie_word_embeddings") else 2) + hidden
    return ModelFacts(
        architecture=config["model_type"],
        parameters=layer.parameters * config["num_hidden_layers"] + ends,
        embedding_parameters=embeddings,
        layers=(layer,) * config["num_hidden_layers"],
        hidden=hidden,
        heads=heads,
        logits_width=config["vocab_size"],
        can_chunk_loss=True,
    )


def situation_for(request: Request, device: DeviceFacts = A100, config: dict | None = None) -> SearchContext:
    settings = request.settings
    config = config or catalogue()[settings.model]["config"]
    batch = settings.effective_batch or 32
    workload = Workload(model=settings.model, seq=settings.seq, effective_batch=batch, task="causal-lm", config=config)
    budget = settings.budget_within(settings.memory or device.available_bytes)
    return SearchContext(workload=workload, model=decoder_facts(config), device=device, budget_bytes=budget)


def synthetic_table(seed: int, **settings: object) -> Table:
    request = read_request(settings)
    context = situation_for(request)
    return Table(request, context, SyntheticCard(context, seed))


class SyntheticCard:
    """An invented card. It shares no code with autofit's estimates, and each seed draws other constants for it.

    Activations are off by about 25%, either checkpointing mode may need far more memory than the other, each knob
    value has its own effect on speed, and speed is bumpy in the micro-batch.
    """

    def __init__(self, context: SearchContext, seed: int) -> None:
        self._context, self._seed = context, seed
        self._factors: dict[tuple[object, ...], float] = {}

    def _factor(self, spread: float, *name: object) -> float:
        if name not in self._factors:
            self._factors[name] = math.exp(random.Random(f"{self._seed}{name}").gauss(0, spread))
        return self._factors[name]

    def __call__(self, candidate: Candidate) -> Row:
        return Row(self._peak(candidate), self._speed(candidate))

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
        state = (
            2.1 * self._trainable(c) if c.has_8bit_state else 8 * self._trainable(c) if c.is_paged else 2 * gradients
        )
        held = 0.56 * quantized + size * (model.parameters - quantized) + state + gradients * c.has_adapters

        per_token = (12 * model.hidden + 3 * model.layers[0].widest) * (3.4 if c.autocast != "none" else 1.6 * size)
        per_token *= 1.55 if (c.adapter_dtype, size, c.autocast) == ("fp32", 2, "none") else 1
        per_token += 6 * model.heads * seq * (c.attention == "eager")
        per_token *= self._factor(0.25, "layer") * self._factor(0.06, "layer", c.dtype, c.adapter_dtype, c.autocast)
        mode = 1 + 6 * max(self._factor(0.4, "mode", c.checkpointing) - 1.2, 0)
        kept = tokens * (per_token * (layers - count) + mode * count * model.hidden * size)
        logits = 12 * self._factor(0.15, "logits") * tokens * model.logits_width / (8 if c.loss == "chunked" else 1)
        passing = kept + max(logits, tokens * per_token * 1.2 * self._factor(0.2, "backward"))
        in_optimizer = gradients * (2 if c.optim == "adamw_torch" else 1)
        return 1.02 * (held + max(passing + gradients * (c.accumulation > 1), in_optimizer)) + 600 * MIB

    def _speed(self, c: Candidate) -> float:
        model, workload = self._context.model, self._context.workload
        layers, tokens = len(model.layers), c.micro_batch * workload.seq
        rate = (19e12 if (c.dtype == "fp32" or c.upcast) and c.autocast == "none" else 170e12) * self._factor(
            0.3, "rate"
        )
        rate *= tokens / (tokens + 300 * self._factor(0.7, "saturation")) * self._factor(0.025, "bump", c.micro_batch)
        passes = 2.2 + (0 if c.has_adapters else (c.lisa_layers or layers) / layers)
        passes += self._factor(0.15, "recompute") * c.checkpointed(layers) / layers
        seconds = passes * tokens * 2 * model.parameters / rate
        seconds *= 1 + workload.seq / (4e3 if c.attention == "eager" else 4e4)
        seconds *= 1.15 if c.adapter_dtype == "fp32" else 1
        seconds *= 1.08 if c.dtype == "fp32" else 1
        for knob, spread in (("checkpointing", 0.012), ("loss", 0.03), ("autocast", 0.04), ("adapter_dtype", 0.05)):
            seconds *= self._factor(spread, knob, getattr(c, knob))
        seconds = math.hypot(seconds, passes * layers * 8e-4 * self._factor(0.6, "launch"))
        optimizer = self._trainable(c) * 2e-11 * self._factor(0.5, c.optim) * (1 if c.optim.endswith("fused") else 2)
        return workload.tokens_per_step / (c.accumulation * seconds + optimizer + 0.005)


class SyntheticPrediction(SyntheticCard):
    """Stands for a trace of an invented card, with errors like those that the predictor shows on real ones.

    Memory is off by about 1% overall, and by about 2% in each of its parts. Speed is off by about 10% overall, by as
    much in the cost of recomputation, by 20% in that of small batches, and by 2% for each knob's value. It knows
    nothing of the bumps. `memory` and `speed` scale the whole prediction, and `activations` what the rows add.
    """

    _ERRORS = {"layer": 0.02, "logits": 0.02, "backward": 0.02, "mode": 0.02, "rate": 0.1, "recompute": 0.1}
    _ERRORS |= {"saturation": 0.2, "launch": 0.2}

    def __init__(self, table: Table, seed: int, memory: float = 1, speed: float = 1, activations: float = 1) -> None:
        super().__init__(table.context, seed)
        self._memory, self._speed_scale, self._activations = memory, speed, activations

    def _factor(self, spread: float, *name: object) -> float:
        if name[0] == "bump":
            return 1.0
        wrong = self._activations if name in (("layer",), ("logits",)) else 1
        return wrong * super()._factor(spread, *name) * super()._factor(self._ERRORS.get(name[0], 0.02), "error", *name)

    def __call__(self, candidate: Candidate) -> tuple[float, float, bool]:
        needed = self._peak(candidate) * self._memory * super()._factor(0.01, "memory error")
        return needed, self._context.workload.tokens_per_step / (self._speed(candidate) * self._speed_scale), True
