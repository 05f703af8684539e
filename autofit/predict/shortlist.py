"""Which recipes are worth a trace."""

from typing import TYPE_CHECKING

from autofit.knobs import Candidate
from autofit.predict.survey import graph_of

if TYPE_CHECKING:
    from autofit.searching.space import Space

SLOWEST_WORTH_A_TRACE = 3
"""Times the method's quickest, by the rough estimate. It leaves out fp32 arithmetic where there are tensor cores."""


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
        return space.context.device.kind == "cuda"
    return graph.autocast == graph.dtype == graph.trainable_dtype
