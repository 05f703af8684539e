"""The prediction that a search starts from."""

from autofit.errors import AutofitError
from autofit.predict import Predictor
from autofit.predict.cards import family_of, gpu_like
from autofit.predict.replay.cost_table import shortlist
from autofit.predict.replay.traced import TracedPredictor
from autofit.quiet import quiet_libraries
from autofit.runner.pool import Runner
from autofit.searching.space import Space
from autofit.spec.knobs.request import Request

SMALLEST_WORTH_A_TRACE = 50_000_000
"""With fewer parameters than this, a model's trials take less time than tracing it does."""


@quiet_libraries()
def predictor_for(runner: Runner, request: Request, space: Space) -> Predictor:
    """Return a predictor that replays a trace, or the formula where a trace cannot be taken or would not pay."""
    context = space.context
    candidates = sum(len(space.sizes(recipe)) for recipe in space.recipes[:3])
    is_small = context.model.parameters < SMALLEST_WORTH_A_TRACE or candidates < 3
    if request.settings.sampler != "guided" or is_small or not context.workload.can_be_traced:
        return space.formula
    graphs = shortlist(space, space.recipes)
    micro_batches = tuple(map(int, space.choices["micro_batch"]))
    family = family_of(gpu_like(context.device))
    arguments = (context.workload.of_one_process(), context.model, graphs, family, micro_batches)
    try:
        table = runner.call("autofit.predict.tracing.tracer:cost_table_in_worker", *arguments)
    except AutofitError:
        return space.formula
    has_every_method = {graph.method for graph in table.traces} == {graph.method for graph in graphs}
    return TracedPredictor(table, space) if has_every_method else space.formula
