"""Takes the traces that a survey is made of."""

import itertools
import os

from autofit.knobs import Candidate
from autofit.predict.survey import Survey, mixed_states
from autofit.predict.timeline import distinct
from autofit.predict.trace import LayerState, Trace, Untraceable
from autofit.predict.tracer import Tracer
from autofit.workload.facts import ModelFacts
from autofit.workload.workload import Workload

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)


def take_survey(
    tracer: Tracer, model: ModelFacts, graphs: dict[Candidate, bool], micro_batches: tuple[int, ...], family: str
) -> Survey:
    """A graph that cannot be traced is tried with eager attention, which every model has."""
    survey, pending = Survey(tracer.workload, micro_batches), dict(graphs)
    while pending:
        graph = next(iter(pending))
        has_lisa = pending.pop(graph)
        try:
            survey.layers[graph.attention] = tracer.layers(graph.attention)
            survey.traces[graph] = _traces(tracer, model, graph, has_lisa, family)
        except Untraceable as error:
            survey.problems[graph] = str(error)
            if (eager := graph.with_knobs(attention="eager")) not in (*survey.traces, *survey.problems):
                pending[eager] = has_lisa
    return survey


def survey_in_worker(
    workload: Workload, model: ModelFacts, graphs: dict[Candidate, bool], micro_batches: tuple[int, ...], family: str
) -> Survey:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # This worker ends after the call, and bitsandbytes would start CUDA.
    return take_survey(Tracer(workload), model, graphs, micro_batches, family)


def _traces(tracer: Tracer, model: ModelFacts, graph: Candidate, has_lisa: bool, family: str) -> list[Trace]:
    layers = tracer.layers(graph.attention)
    ends = [layer for layer in mixed_states(layers, 0, None) if layer.is_first or layer.is_last]
    middles = {layer for layer in layers if not (layer.is_first or layer.is_last)}
    ways = list(itertools.product((True, False), (True, False) if has_lisa else (True,)))
    mixed = [*ends, *(layer._replace(is_checkpointed=a, trains=b) for layer in middles for a, b in ways)]
    probe = graph.with_knobs(micro_batch=_unused_prime(tracer.workload, model))

    def trace(checkpointing: str, states: list[LayerState]) -> Trace:
        return tracer.trace(probe.with_knobs(checkpointing=checkpointing), distinct(states), family, scales=True)

    if model.can_checkpoint and model.can_checkpoint_single_layers and middles:
        return [trace("non-reentrant", mixed)]
    modes = {"none": False} | ({"non-reentrant": True} if model.can_checkpoint else {})
    return [trace(mode, [state._replace(is_checkpointed=on) for state in mixed]) for mode, on in modes.items()]


def _unused_prime(workload: Workload, model: ModelFacts) -> int:
    """One that divides none of the model's own dimensions."""

    def numbers(config: dict) -> list[int]:
        nested = (numbers(value) for value in config.values() if isinstance(value, dict))
        return [value for value in config.values() if isinstance(value, int)] + list(itertools.chain(*nested))

    sizes = [workload.seq, workload.seq + 1, workload.target_seq or 1, workload.lora_r, workload.num_labels or 1]
    sizes += [model.hidden, model.logits_width, *(layer.widest for layer in model.layers), *numbers(workload.config)]
    return min(_PRIMES, key=lambda prime: sum(size > 0 and size % prime == 0 for size in sizes))
