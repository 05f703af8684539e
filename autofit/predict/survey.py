"""Every size of every recipe at once, from one trace for each precision. It chooses what is then predicted exactly.

It is plain data and needs no torch, so a worker can trace it for a search's own process.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from autofit.devices.gpus import Gpu
from autofit.knobs import Candidate
from autofit.knobs.loss import LOSS_CHUNKS, chunk_tokens
from autofit.predict.memory import workspaces
from autofit.predict.optimizer import optimizer_costs, weight_sizes
from autofit.predict.timeline import Pass, stretch
from autofit.predict.timing import chunking_seconds, gradient_sizes, place_seconds, step_seconds
from autofit.predict.trace import Array, Holds, LayerState, Trace
from autofit.workload.workload import Workload


class Sheet(NamedTuple):
    """A row for each micro-batch, and a column for each number of checkpointed layers from 0."""

    needed_bytes: Array
    step_seconds: Array | None
    """None on a CPU."""


class _Knot(NamedTuple):
    """The whole model at one number of checkpointed layers. Between two knots, memory and time are nearly linear."""

    checkpointed: int
    trace: Trace
    whole: Pass
    peaks: dict[str, Array]
    """By loss, for each micro-batch: the most that a micro-batch and the earlier gradients hold."""


def graph_of(recipe: Candidate) -> Candidate:
    """What is traced for a recipe. The other knobs are worked out from that trace."""
    method = {"lisa": "full", "lisa-lora": "lora"}.get(recipe.method, recipe.method)
    knobs = ("dtype", "adapter_dtype", "autocast", "upcast", "attention")
    return Candidate(method=method, **{knob: getattr(recipe, knob) for knob in knobs})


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
class Survey:
    workload: Workload
    micro_batches: tuple[int, ...]
    layers: dict[str, list[LayerState]] = field(default_factory=dict)
    """By attention."""
    traces: dict[Candidate, list[Trace]] = field(default_factory=dict)
    """By graph: one of mixed layers, or else one with none checkpointed and perhaps one with all."""
    problems: dict[Candidate, str] = field(default_factory=dict)
    _known: dict[object, Any] = field(default_factory=dict)

    def sheet(self, recipe: Candidate, gpu: Gpu | None, allow_spill: bool) -> Sheet:
        graph = graph_of(recipe)
        shape = graph, recipe.lisa_layers
        knots: list[_Knot] = self._once(shape, self._knots, *shape)
        spread: Array = self._once((graph, "spread"), _spread, knots, len(self.layers[graph.attention]))
        trace, whole = knots[0].trace, knots[0].whole
        weights = self._once((shape, recipe.double_quant, "weights"), lambda: sum(weight_sizes(whole.weights, recipe)))
        gradients: Array = self._once((shape, "gradients"), gradient_sizes, whole.sizes, whole.holds)
        optimizer = self._once((shape, recipe.optim), optimizer_costs, whole.weights, recipe, gpu is not None)
        state, passing = self._once(
            (shape, recipe.optim, "sums"), lambda: (sum(optimizer.state), gradients.sum() + sum(optimizer.temporaries))
        )

        held = weights + state + trace.row_bytes * self.workload.effective_batch + sum(workspaces(gpu))
        held += (gpu.context_bytes if gpu else 0) + (0 if allow_spill else optimizer.paged_bytes)
        peaks = self._once((shape, recipe.loss), lambda: np.stack([k.peaks[recipe.loss] for k in knots], 1) @ spread)
        needed = held + np.maximum(peaks, passing)
        if gpu is None:
            return Sheet(needed, None)
        places = self._once((shape, gpu.name, recipe.loss), self._place_seconds, knots, gpu, recipe.loss) @ spread
        accumulation = self.workload.effective_batch // np.array(self.micro_batches)[:, None]
        return Sheet(needed, step_seconds(places, gradients, optimizer, gpu, accumulation))

    def _once(self, key: object, work_out: Any, *arguments: Any) -> Any:
        if key not in self._known:
            self._known[key] = work_out(*arguments)
        return self._known[key]

    def _knots(self, graph: Candidate, lisa_layers: int | None) -> list[_Knot]:
        layers, traces = self.layers[graph.attention], self.traces[graph]
        if len({state.is_checkpointed for state in traces[0].layers}) == 2:
            stacks = [layer.stack for layer in layers if not (layer.is_first or layer.is_last)]
            bends = {0, len(stacks) - 1, len(stacks), *map(stacks.index, set(stacks))}
            models = [(traces[0], mixed_states(layers, middles, lisa_layers)) for middles in sorted(bends)]
        else:
            states = mixed_states(layers, 0, lisa_layers)
            models = [(t, [s._replace(is_checkpointed=t.layers[0].is_checkpointed) for s in states]) for t in traces]
        wholes = [(sum(s.is_checkpointed for s in states), trace, stretch(trace, states)) for trace, states in models]
        return [_Knot(count, trace, whole, self._peaks(trace, whole)) for count, trace, whole in wholes]

    def _peaks(self, trace: Trace, whole: Pass) -> dict[str, Array]:
        is_logits = whole.holds == Holds.LOGITS
        parts = np.stack([whole.sizes[:, 0], whole.sizes[:, 1] * ~is_logits, whole.sizes[:, 1] * is_logits]).astype(
            float
        )
        levels = {}
        for accumulates in {rows < self.workload.effective_batch for rows in self.micro_batches}:
            blocks, signs, _ = whole.events(accumulates)
            levels[accumulates] = np.cumsum(parts[:, blocks] * signs, axis=1)
            levels[accumulates][0] += accumulates * gradient_sizes(whole.sizes, whole.holds).sum()
        peaks: dict[str, list[float]] = {"standard": [], "chunked": []}
        for rows in self.micro_batches:
            fixed, growing, logits = levels[rows < self.workload.effective_batch]
            others, chunks = fixed + rows * growing, self._chunks(trace, rows)
            peaks["standard"].append((others + rows * logits).max())
            # The head's gradient is summed over the chunks, in fp32 when there are many.
            head = _head_gradient_bytes(trace) * (3 if chunks > LOSS_CHUNKS else 2)
            peaks["chunked"].append((others + rows * logits / chunks + head * (logits > 0)).max())
        return {loss: np.array(each) for loss, each in peaks.items()}

    def _chunks(self, trace: Trace, rows: int) -> float:
        tokens = rows * self.workload.seq
        return max(tokens / chunk_tokens(tokens, trace.vocabulary), 1)

    def _place_seconds(self, knots: list[_Knot], gpu: Gpu, loss: str) -> Array:
        def of(knot: _Knot, rows: int) -> float:
            trace = knot.trace
            places = self._once((id(trace), gpu.name, rows), place_seconds, trace, gpu, rows)
            chunks = self._chunks(trace, rows) if loss == "chunked" else 0
            return float(places @ knot.whole.repeats) + chunking_seconds(chunks, _head_gradient_bytes(trace), gpu)

        return np.array([[of(knot, rows) for knot in knots] for rows in self.micro_batches])


def _head_gradient_bytes(trace: Trace) -> int:
    return max((weight.sizes[0] for weight in trace.outer_weights if weight.is_trainable), default=0)


def _spread(knots: list[_Knot], layers: int) -> Array:
    """The matrix that takes values at the knots to every count of layers. Below the first knot, its slope goes on."""
    at, counts = [knot.checkpointed for knot in knots], np.arange(layers + 1)
    spread = np.array([np.interp(counts, at, unit) for unit in np.eye(len(at))])
    if len(at) > 1:
        below = np.maximum(at[0] - counts, 0) / (at[1] - at[0])
        spread[0] += below
        spread[1] -= below
    return spread
