"""Every size of every recipe at once, from one trace for each precision. It chooses what is then predicted exactly.

It is plain data and needs no torch, so a worker can trace it for a search's own process.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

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
"""A graph is left out if the formula makes it this many times slower than its method's quickest, as fp32 often is."""
_PRECISION_KNOBS = ("dtype", "autocast", "adapter_dtype", "upcast")

_T = TypeVar("_T")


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
    """The most that a pass and the earlier gradients hold: for each kind of loss, at each micro-batch."""


def graph_of(recipe: Candidate) -> Candidate:
    """Return the graph of a recipe: the candidate that is traced for it. Its other knobs follow from that trace."""
    method = {"lisa": "full", "lisa-lora": "lora"}.get(recipe.method, recipe.method)
    knobs = {knob: getattr(recipe, knob) for knob in GRAPH_KNOBS}
    knobs["recompute"] = recipe.recompute or "layer"
    return Candidate(method=method, **knobs)


def shortlist(space: "Space", recipes: list[Candidate]) -> dict[Candidate, bool]:
    """Return the graphs to trace, each with whether LISA needs frozen layers in it. Named values are all kept."""
    graphs = list(dict.fromkeys(map(graph_of, recipes)))
    with_lisa = {graph_of(recipe).method for recipe in recipes if recipe.lisa_layers}
    compares_precisions = any(len(space.named.get(knob, ())) > 1 for knob in _PRECISION_KNOBS)
    kept: list[Candidate] = []
    for method in dict.fromkeys(graph.method for graph in graphs):
        own = [graph for graph in graphs if graph.method == method]
        if "attention" not in space.named:
            own = _with_best_attention(own, space)
        if not compares_precisions:
            own = _with_best_precisions(own, space)
        kept += own
    return {graph: graph.method in with_lisa for graph in kept}


def _with_best_attention(graphs: list[Candidate], space: "Space") -> list[Candidate]:
    # Where sdpa has its flash kernel, eager attention is never the better one. On older cards it can be.
    if space.context.device.supports_bf16:
        graphs = [graph for graph in graphs if graph.attention != "eager"] or graphs
    # sdpa-repeat is a candidate only where sdpa would keep its scores.
    beaten = {graph.with_knobs(attention="sdpa") for graph in graphs if graph.attention == "sdpa-repeat"}
    return [graph for graph in graphs if graph not in beaten]


def _with_best_precisions(graphs: list[Candidate], space: "Space") -> list[Candidate]:
    graphs = [graph for graph in graphs if not _only_costs_more(graph, space)] or graphs
    seconds = {graph: space.formula.seconds(graph).compute for graph in graphs}
    limit = SLOWEST_WORTH_A_TRACE * min(seconds.values())
    return [graph for graph in graphs if seconds[graph] <= limit]


def _only_costs_more(graph: Candidate, space: "Space") -> bool:
    """Frozen fp32 weights, and autocast where all is in half precision already, rank no higher and gain nothing."""
    if graph.has_adapters and (graph.dtype == "fp32" or graph.upcast):
        return space.context.device.type.costs.is_faster_in_half
    return graph.autocast == graph.dtype == graph.trainable_dtype


def mixed_states(layers: Sequence[LayerState], middles: int, lisa_layers: int | None) -> list[LayerState]:
    """Return the whole model's states, with `middles` of the layers between the stacks' ends checkpointed.

    The ends are always checkpointed and always train, so that one trace serves any number of the layers between.
    """
    between = [index for index, layer in enumerate(layers) if not layer.is_an_end]
    checkpointed = between[:middles]
    plain = between[middles:]
    frozen: set[int] = set()
    if lisa_layers is not None:  # The costliest draw takes the plain layers first.
        ends = len(layers) - len(between)
        drawn = max(lisa_layers - ends, 0)
        frozen = set((plain + checkpointed)[drawn:])
    kept = set(plain)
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
    """The whole model's layers, for each kind of attention."""
    traces: dict[Candidate, list[Trace]] = field(default_factory=dict)
    """Each graph's traces: one of mixed layers, or else one with none checkpointed and perhaps one with all."""
    problems: dict[Candidate, str] = field(default_factory=dict)
    """Why a graph could not be traced."""
    _known: dict[object, Any] = field(default_factory=dict)

    def grid(self, recipe: Candidate, gpu: Gpu | None, allow_spill: bool) -> Grid:
        """Return every size of a recipe. Hundreds of recipes share most parts, so each part is worked out once."""
        graph = graph_of(recipe)
        shape = graph, recipe.lisa_layers
        points = self._once(shape, lambda: self._points(graph, recipe.lisa_layers))
        to_all_counts = self._once((graph, "matrix"), lambda: _interpolation(points, len(self.layers[graph.attention])))
        whole = points[0].whole
        weights = self._once((shape, recipe.loading, "weights"), lambda: sum(weight_sizes(whole.weights, recipe)))
        gradients = self._once((shape, "gradients"), lambda: whole.gradient_sizes)
        optimizer = self._once((shape, recipe.optim), lambda: self._optimizer_costs(whole, recipe, gpu))
        state = self._once((shape, recipe.optim, "state"), lambda: sum(optimizer.state))

        batches = points[0].trace.row_bytes * self.workload.effective_batch
        held = weights + state + batches + sum(workspaces(gpu))
        if gpu:
            held += gpu.context_bytes
        if not allow_spill:
            held += optimizer.paged_bytes
        in_pass = self._once((shape, recipe.loss), lambda: _peaks_at(points, recipe.loss) @ to_all_counts)
        in_update = self._once((shape, recipe.optim, "update"), lambda: gradients.sum() + sum(optimizer.temporaries))
        needed = held + np.maximum(in_pass, in_update)
        if gpu is None:
            return Grid(needed, step_seconds=None)

        at_points = self._once((shape, gpu.name, recipe.loss), lambda: self._pass_seconds(points, gpu, recipe.loss))
        accumulation = self.workload.effective_batch // np.array(self.micro_batches)[:, None]
        return Grid(needed, step_seconds(at_points @ to_all_counts, gradients, optimizer, gpu, accumulation))

    def _optimizer_costs(self, whole: Pass, recipe: Candidate, gpu: Gpu | None) -> OptimizerCosts:
        facts = self.model.facts_of(recipe.optimizer)
        return optimizer_costs(trained_among(whole.weights), recipe.optimizer, facts, device_type_of(gpu))

    def _once(self, key: object, work_out: Callable[[], _T]) -> _T:
        if key not in self._known:
            self._known[key] = work_out()
        known: _T = self._known[key]
        return known

    def _points(self, graph: Candidate, lisa_layers: int | None) -> list[_Point]:
        layers = self.layers[graph.attention]
        traces = self.traces[graph]
        is_mixed = len({state.is_checkpointed for state in traces[0].layers}) == 2
        if is_mixed:
            # The line bends where each stack begins, and at the last layer that is not checkpointed.
            stacks = [layer.stack for layer in layers if not layer.is_an_end]
            bends = {0, len(stacks) - 1, len(stacks), *map(stacks.index, set(stacks))}
            return [self._point(traces[0], mixed_states(layers, middles, lisa_layers)) for middles in sorted(bends)]

        states = mixed_states(layers, 0, lisa_layers)
        points = []
        for trace in traces:
            is_checkpointed = trace.layers[0].is_checkpointed
            points.append(self._point(trace, [state._replace(is_checkpointed=is_checkpointed) for state in states]))
        return points

    def _point(self, trace: Trace, states: list[LayerState]) -> _Point:
        whole = extrapolate(trace, states)
        checkpointed = sum(state.is_checkpointed for state in states)
        return _Point(checkpointed=checkpointed, trace=trace, whole=whole, peaks=self._peaks(trace, whole))

    def _peaks(self, trace: Trace, whole: Pass) -> dict[str, Array]:
        batch = self.workload.effective_batch
        ways = {rows < batch for rows in self.micro_batches}
        levels = {accumulates: _levels(whole, accumulates) for accumulates in ways}
        head_gradient = _head_gradient_bytes(trace)
        standard = []
        chunked = []
        for rows in self.micro_batches:
            fixed, growing, logits = levels[rows < batch]
            without_logits = fixed + rows * growing
            standard.append((without_logits + rows * logits).max())

            chunks = self._chunks(trace, rows)
            # The head's gradient is summed over the chunks, in fp32 when there are many.
            head = head_gradient * (3 if chunks > LOSS_CHUNKS else 2)
            # A chunk's logits and their log-softmax, both in fp32.
            chunk = 8 * trace.vocabulary * self._tokens(rows) / chunks
            chunked.append((without_logits + np.where(logits > 0, chunk + head, 0)).max())
        return {"standard": np.array(standard), "chunked": np.array(chunked)}

    def _tokens(self, rows: int) -> int:
        return rows * self.workload.seq * self.workload.trainer_kind.sequences

    def _chunks(self, trace: Trace, rows: int) -> float:
        tokens = self._tokens(rows)
        return max(tokens / chunk_tokens(tokens, trace.vocabulary), 1)

    def _pass_seconds(self, points: list[_Point], gpu: Gpu, loss: str) -> Array:
        """Return the seconds of one pass, with a row for each micro-batch and a column for each point."""

        def seconds(point: _Point, rows: int) -> float:
            trace = point.trace
            places = self._once((id(trace), gpu.name, rows), lambda: place_seconds(trace, gpu, rows))
            chunks = self._chunks(trace, rows) if loss == "chunked" else 0
            return float(places @ point.whole.repeats) + chunking_seconds(chunks, _head_gradient_bytes(trace), gpu)

        return np.array([[seconds(point, rows) for point in points] for rows in self.micro_batches])


def _levels(whole: Pass, accumulates: bool) -> Array:
    """Return the bytes held after each event, in three rows: fixed, for each row of the batch, and a row's logits."""
    is_logits = whole.holds == Category.LOGITS
    fixed, each_row = whole.sizes.T.astype(float)
    parts = np.stack([fixed, np.where(is_logits, 0, each_row), np.where(is_logits, each_row, 0)])
    blocks, signs, _ = whole.events(accumulates)
    levels: Array = np.cumsum(parts[:, blocks] * signs, axis=1)
    if accumulates:
        levels[0] += whole.gradient_sizes.sum()
    return levels


def _peaks_at(points: list[_Point], loss: str) -> Array:
    """Return the peaks with a row for each micro-batch and a column for each point."""
    return np.array([point.peaks[loss] for point in points]).T


def _head_gradient_bytes(trace: Trace) -> int:
    """Return the size of the largest weight that trains outside the layers."""
    return max((weight.sizes[0] for weight in trace.outer_weights if weight.is_trainable), default=0)


def _interpolation(points: list[_Point], layers: int) -> Array:
    """Return the matrix that takes values at the points to values at every count of checkpointed layers."""
    known = [point.checkpointed for point in points]
    counts = np.arange(layers + 1)
    matrix = np.array([np.interp(counts, known, unit) for unit in np.eye(len(known))])
    if len(known) > 1:  # Below the first point, the slope from the second goes on.
        below = np.maximum(known[0] - counts, 0) / (known[1] - known[0])
        matrix[0] += below
        matrix[1] -= below
    return matrix
