"""Every size of every recipe at once, from one trace for each precision. It chooses what is then predicted exactly.

It is plain data and needs no torch, so a worker can trace it for a search's own process.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from autofit.devices.gpus import Gpu
from autofit.predict.cards import device_type_of
from autofit.predict.optimizer import OptimizerCosts, optimizer_costs
from autofit.predict.replay.memory import workspaces
from autofit.predict.replay.timeline import Pass, extrapolate
from autofit.predict.replay.timing import chunking_seconds, place_seconds, step_seconds
from autofit.predict.replay.weights import trained_among, weight_sizes
from autofit.predict.trace import Array, Category, LayerState, Trace
from autofit.spec.facts import ModelFacts
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.loss import LOSS_CHUNKS, chunk_tokens
from autofit.spec.workload import Workload

if TYPE_CHECKING:
    from autofit.searching.space import Space

GRAPH_KNOBS = ("dtype", "adapter_dtype", "autocast", "upcast", "attention", "lora_forward", "recompute")
SLOWEST_WORTH_A_TRACE = 3
"""Times the method's quickest, by the rough estimate. It leaves out fp32 arithmetic where there are tensor cores."""


class Grid(NamedTuple):
    """A row for each micro-batch, and a column for each number of checkpointed layers from 0."""

    needed_bytes: Array
    step_seconds: Array | None
    """None on a CPU."""


class _Point(NamedTuple):
    """The whole model at one number of checkpointed layers. Between two points, memory and time are nearly linear."""

    checkpointed: int
    trace: Trace
    whole: Pass
    peaks: dict[str, Array]
    """By loss, for each micro-batch: the most that a micro-batch and the earlier gradients hold."""


def graph_of(recipe: Candidate) -> Candidate:
    """What is traced for a recipe. The other knobs are worked out from that trace."""
    method = {"lisa": "full", "lisa-lora": "lora"}.get(recipe.method, recipe.method)
    knobs = {knob: getattr(recipe, knob) for knob in GRAPH_KNOBS}
    return Candidate(method=method, **knobs | {"recompute": recipe.recompute or "layer"})


def shortlist(space: "Space", recipes: list[Candidate]) -> dict[Candidate, bool]:
    """The graphs to trace, each with whether LISA needs frozen layers in it. A named knob keeps all its values."""
    graphs = list(dict.fromkeys(map(graph_of, recipes)))
    with_lisa = {graph_of(recipe).method for recipe in recipes if recipe.lisa_layers}
    kept: list[Candidate] = []
    for method in dict.fromkeys(graph.method for graph in graphs):
        own = [graph for graph in graphs if graph.method == method]
        # Where SDPA has its flash kernel, eager attention is never the better one. On older cards it can be.
        if "attention" not in space.named and space.context.device.supports_bf16:
            own = [graph for graph in own if graph.attention != "eager"] or own
        if "attention" not in space.named:  # sdpa-repeat is a candidate only where sdpa would keep its scores.
            beaten = {graph.with_knobs(attention="sdpa") for graph in own if graph.attention == "sdpa-repeat"}
            own = [graph for graph in own if graph not in beaten]
        if not {"dtype", "autocast", "adapter_dtype", "upcast"} & {k for k, v in space.named.items() if len(v) > 1}:
            own = [graph for graph in own if not _only_costs_more(graph, space)] or own
            seconds = {graph: space.formula.seconds(graph).compute for graph in own}
            own = [graph for graph in own if seconds[graph] <= SLOWEST_WORTH_A_TRACE * min(seconds.values())]
        kept += own
    return {graph: graph.method in with_lisa for graph in kept}


def _only_costs_more(graph: Candidate, space: "Space") -> bool:
    """Frozen fp32 weights, and autocast where all is in half precision already, rank no higher and gain nothing."""
    if graph.has_adapters and (graph.dtype == "fp32" or graph.upcast):
        return space.context.device.type.is_gpu
    return graph.autocast == graph.dtype == graph.trainable_dtype


def mixed_states(layers: Sequence[LayerState], middles: int, lisa_layers: int | None) -> list[LayerState]:
    """Each stack's ends are checkpointed and train, so that one trace serves any number of the layers between."""
    between = [index for index, layer in enumerate(layers) if not (layer.is_first or layer.is_last)]
    checkpointed, plain = between[:middles], between[middles:]
    drawn = len(between) if lisa_layers is None else max(lisa_layers - len(layers) + len(between), 0)
    frozen, kept = set((plain + checkpointed)[drawn:]), set(plain)
    return [
        layer._replace(is_checkpointed=index not in kept, trains=index not in frozen)
        for index, layer in enumerate(layers)
    ]


@dataclass
class CostTable:
    workload: Workload
    model: ModelFacts
    micro_batches: tuple[int, ...]
    layers: dict[str, list[LayerState]] = field(default_factory=dict)
    """By attention."""
    traces: dict[Candidate, list[Trace]] = field(default_factory=dict)
    """By graph: one of mixed layers, or else one with none checkpointed and perhaps one with all."""
    problems: dict[Candidate, str] = field(default_factory=dict)
    _known: dict[object, Any] = field(default_factory=dict)

    def grid(self, recipe: Candidate, gpu: Gpu | None, allow_spill: bool) -> Grid:
        graph = graph_of(recipe)
        shape = graph, recipe.lisa_layers
        points: list[_Point] = self._once(shape, self._points, *shape)
        matrix: Array = self._once((graph, "matrix"), _interpolation, points, len(self.layers[graph.attention]))
        trace, whole = points[0].trace, points[0].whole
        weights = self._once((shape, recipe.loading, "weights"), lambda: sum(weight_sizes(whole.weights, recipe)))
        gradients: Array = self._once((shape, "gradients"), lambda: whole.gradient_sizes)
        optimizer = self._once((shape, recipe.optim), self._optimizer_costs, whole, recipe, gpu)
        state, passing = self._once(
            (shape, recipe.optim, "sums"), lambda: (sum(optimizer.state), gradients.sum() + sum(optimizer.temporaries))
        )

        held = weights + state + trace.row_bytes * self.workload.effective_batch + sum(workspaces(gpu))
        held += (gpu.context_bytes if gpu else 0) + (0 if allow_spill else optimizer.paged_bytes)
        peaks = self._once((shape, recipe.loss), lambda: np.array([p.peaks[recipe.loss] for p in points]).T @ matrix)
        needed = held + np.maximum(peaks, passing)
        if gpu is None:
            return Grid(needed, None)
        places = self._once((shape, gpu.name, recipe.loss), self._place_seconds, points, gpu, recipe.loss) @ matrix
        accumulation = self.workload.effective_batch // np.array(self.micro_batches)[:, None]
        return Grid(needed, step_seconds(places, gradients, optimizer, gpu, accumulation))

    def _optimizer_costs(self, whole: Pass, recipe: Candidate, gpu: Gpu | None) -> OptimizerCosts:
        facts = self.model.facts_of(recipe.optimizer)
        return optimizer_costs(trained_among(whole.weights), recipe.optimizer, facts, device_type_of(gpu))

    def _once(self, key: object, work_out: Any, *arguments: Any) -> Any:
        if key not in self._known:
            self._known[key] = work_out(*arguments)
        return self._known[key]

    def _points(self, graph: Candidate, lisa_layers: int | None) -> list[_Point]:
        layers, traces = self.layers[graph.attention], self.traces[graph]
        if len({state.is_checkpointed for state in traces[0].layers}) == 2:
            stacks = [layer.stack for layer in layers if not (layer.is_first or layer.is_last)]
            bends = {0, len(stacks) - 1, len(stacks), *map(stacks.index, set(stacks))}
            models = [(traces[0], mixed_states(layers, middles, lisa_layers)) for middles in sorted(bends)]
        else:
            states = mixed_states(layers, 0, lisa_layers)
            models = [(t, [s._replace(is_checkpointed=t.layers[0].is_checkpointed) for s in states]) for t in traces]
        wholes = [
            (sum(s.is_checkpointed for s in states), trace, extrapolate(trace, states)) for trace, states in models
        ]
        return [_Point(count, trace, whole, self._peaks(trace, whole)) for count, trace, whole in wholes]

    def _peaks(self, trace: Trace, whole: Pass) -> dict[str, Array]:
        is_logits, (fixed, each_row) = whole.holds == Category.LOGITS, whole.sizes.T.astype(float)
        parts = np.stack([fixed, each_row * ~is_logits, each_row * is_logits])
        levels = {}
        for accumulates in {rows < self.workload.effective_batch for rows in self.micro_batches}:
            blocks, signs, _ = whole.events(accumulates)
            levels[accumulates] = np.cumsum(parts[:, blocks] * signs, axis=1)
            levels[accumulates][0] += accumulates * whole.gradient_sizes.sum()
        peaks: dict[str, list[float]] = {"standard": [], "chunked": []}
        for rows in self.micro_batches:
            fixed, growing, logits = levels[rows < self.workload.effective_batch]
            others, chunks = fixed + rows * growing, self._chunks(trace, rows)
            peaks["standard"].append((others + rows * logits).max())
            # The head's gradient is summed over the chunks, in fp32 when there are many.
            head = _head_gradient_bytes(trace) * (3 if chunks > LOSS_CHUNKS else 2)
            # A chunk's logits and their log-softmax, both in fp32.
            chunk = 8 * trace.vocabulary * self._tokens(rows) / chunks
            peaks["chunked"].append((others + (chunk + head) * (logits > 0)).max())
        return {loss: np.array(each) for loss, each in peaks.items()}

    def _tokens(self, rows: int) -> int:
        return rows * self.workload.seq * self.workload.trainer_kind.sequences

    def _chunks(self, trace: Trace, rows: int) -> float:
        tokens = self._tokens(rows)
        return max(tokens / chunk_tokens(tokens, trace.vocabulary), 1)

    def _place_seconds(self, points: list[_Point], gpu: Gpu, loss: str) -> Array:
        def of(point: _Point, rows: int) -> float:
            trace = point.trace
            places = self._once((id(trace), gpu.name, rows), place_seconds, trace, gpu, rows)
            chunks = self._chunks(trace, rows) if loss == "chunked" else 0
            return float(places @ point.whole.repeats) + chunking_seconds(chunks, _head_gradient_bytes(trace), gpu)

        return np.array([[of(point, rows) for point in points] for rows in self.micro_batches])


def _head_gradient_bytes(trace: Trace) -> int:
    return max((weight.sizes[0] for weight in trace.outer_weights if weight.is_trainable), default=0)


def _interpolation(points: list[_Point], layers: int) -> Array:
    """The matrix that takes values at the points to every count of layers. Below the first point, its slope goes on."""
    at, counts = [point.checkpointed for point in points], np.arange(layers + 1)
    matrix = np.array([np.interp(counts, at, unit) for unit in np.eye(len(at))])
    if len(at) > 1:
        below = np.maximum(at[0] - counts, 0) / (at[1] - at[0])
        matrix[0] += below
        matrix[1] -= below
    return matrix
