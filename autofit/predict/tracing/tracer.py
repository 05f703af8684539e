"""Traces a workload's candidates, sharing between them whatever was built or traced before."""

import contextlib
import copy
import gc
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from autofit.devices.own_process import making_tensors_on_host
from autofit.errors import AutofitError
from autofit.predict.cards import Family
from autofit.predict.replay.cost_table import CostTable
from autofit.predict.replay.timeline import distinct
from autofit.predict.trace import LayerState, Trace, Untraceable
from autofit.predict.tracing.reduced_model import ReducedModel
from autofit.predict.tracing.skeleton import Skeleton
from autofit.predict.tracing.step import STEP_KNOBS, Step
from autofit.quiet import quiet_libraries
from autofit.spec.facts import ModelFacts
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload

_ONE_AT_A_TIME = threading.RLock()
_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)


class Tracer:
    def __init__(self, workload: Workload, *, keeps_outputs: bool = False, pads: bool = True) -> None:
        """The options describe other loops than a trial's: one that keeps the logits, or has only full rows."""
        self.workload = workload
        self.pads = pads
        self._keeps_outputs = keeps_outputs
        self._skeletons: dict[str, Skeleton] = {}
        self._models: dict[object, ReducedModel] = {}
        self._traces: dict[object, Trace] = {}

    def at_length(self, seq: int) -> "Tracer":
        """Return a tracer for another length, which shares the models that this one has built."""
        other = copy.copy(self)
        other.workload = self.workload.model_copy(update={"seq": seq})
        other._traces = {}
        return other

    def at_batch(self, effective_batch: int) -> "Tracer":
        """Return a tracer for another batch. A trace is of one micro-batch, so the two share all their traces."""
        other = copy.copy(self)
        other.workload = self.workload.model_copy(update={"effective_batch": effective_batch})
        return other

    def layers(self, attention: str) -> list[LayerState]:
        """Return every layer of the whole model."""
        if attention not in self._skeletons:
            with isolated():
                self._skeletons[attention] = Skeleton(self.workload, attention)
        return self._skeletons[attention].layers

    def trace(
        self,
        candidate: Candidate,
        states: Sequence[LayerState],
        family: Family,
        padded: bool = False,
        scales: bool = False,
    ) -> Trace:
        """Trace one layer for each distinct state.

        With `scales`, the micro-batch must be a prime that divides no other size, so that it shows what grows with it.
        """
        if untraced := [option.label for option in candidate.options() if not option.is_traced]:
            raise Untraceable(f"{untraced[0]} replaces the kernels that the trace follows")
        reduced = self.reduced_model(candidate)
        states = distinct(states)
        knobs = tuple(getattr(candidate, knob) for knob in STEP_KNOBS)
        key = reduced, knobs, tuple(states), family, padded, scales
        if key not in self._traces:
            with isolated():
                step = Step(reduced, self.workload, candidate, states, family)
                step.run(padded, self._keeps_outputs)
                self._traces[key] = step.trace(candidate.micro_batch if scales else None)
        return self._traces[key]

    def reduced_model(self, candidate: Candidate) -> ReducedModel:
        loading: tuple[object, ...] = (candidate.dtype, candidate.attention)
        if candidate.has_adapters:
            is_quantized = candidate.method == "qlora"
            loading += (is_quantized, candidate.adapter_dtype, candidate.upcast, candidate.autocast == "fp16")
        if loading not in self._models:
            self.layers(candidate.attention)  # It builds the skeleton.
            with isolated():
                self._models[loading] = ReducedModel(self._skeletons[candidate.attention], self.workload, candidate)
        return self._models[loading]

    def cost_table(
        self, model: ModelFacts, graphs: dict[Candidate, bool], family: Family, rows: Sequence[int]
    ) -> CostTable:
        table = CostTable(self.workload, model, tuple(rows))
        self.add_to(table, model, graphs, family)
        return table

    def add_to(self, table: CostTable, model: ModelFacts, graphs: dict[Candidate, bool], family: Family) -> None:
        """Trace the graphs into the table. One that fails is tried with eager attention, which every model has."""
        pending = dict(graphs)
        while pending:
            graph = next(iter(pending))
            has_lisa = pending.pop(graph)
            try:
                table.layers[graph.attention] = self.layers(graph.attention)
                table.traces[graph] = self._scaling_traces(model, graph, has_lisa, family)
            except Untraceable as error:
                table.problems[graph] = str(error)
                eager = graph.with_knobs(attention="eager")
                if eager not in table.traces and eager not in table.problems:
                    pending[eager] = has_lisa

    def _scaling_traces(self, model: ModelFacts, graph: Candidate, has_lisa: bool, family: Family) -> list[Trace]:
        """Return traces that between them serve every micro-batch and every number of checkpointed layers."""
        layers = self.layers(graph.attention)
        states = [layer._replace(is_checkpointed=True) for layer in layers if layer.is_an_end]
        middles = {layer for layer in layers if not layer.is_an_end}
        training = (True, False) if has_lisa else (True,)
        for layer, is_checkpointed, trains in itertools.product(middles, (True, False), training):
            states.append(layer._replace(is_checkpointed=is_checkpointed, trains=trains))
        probe = graph.with_knobs(micro_batch=_unused_prime(self.workload, model))

        def trace(checkpointing: str, states: list[LayerState]) -> Trace:
            return self.trace(probe.with_knobs(checkpointing=checkpointing), states, family, scales=True)

        if model.can_checkpoint and model.can_checkpoint_single_layers and middles:
            return [trace("non-reentrant", states)]
        traces = [trace("none", [state._replace(is_checkpointed=False) for state in states])]
        if model.can_checkpoint:
            traces.append(trace("non-reentrant", [state._replace(is_checkpointed=True) for state in states]))
        return traces


def cost_table_in_worker(workload: Workload, *arguments: Any) -> CostTable:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # This worker ends after the call, and bitsandbytes would start CUDA.
    return Tracer(workload).cost_table(*arguments)


def _unused_prime(workload: Workload, model: ModelFacts) -> int:
    """Return a prime that divides none of the model's own dimensions, or else as few as any."""
    settings = tree_leaves(workload.config, is_leaf=lambda value: not isinstance(value, dict))
    sizes = [workload.seq, workload.seq + 1, workload.target_seq or 1, workload.lora_r, workload.num_labels or 1]
    sizes += [model.hidden, model.logits_width, *(layer.widest for layer in model.layers)]
    sizes += [value for value in settings if isinstance(value, int)]
    return min(_PRIMES, key=lambda prime: sum(size > 0 and size % prime == 0 for size in sizes))


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Leave the caller's random state and logs alone, and turn whatever the model raises into one error."""
    was_collecting = gc.isenabled()
    gc.disable()  # A collection would free blocks at a moment of its own choosing.
    try:
        with (
            _ONE_AT_A_TIME,
            torch.random.fork_rng(devices=[]),
            quiet_libraries(),
            making_tensors_on_host(),
            torch.inference_mode(False),  # Leaving inference mode turns gradients on too.
        ):
            yield
    except AutofitError:
        raise
    except Exception as error:
        message = " ".join(str(error).split())[:200]
        raise Untraceable(f"{type(error).__name__}: {message}") from error
    finally:
        if was_collecting:
            gc.enable()
