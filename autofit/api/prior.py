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
"""Parameters. A smaller model's trials take less time than tracing it does."""


@quiet_libraries()
def predictor_for(runner: Runner, request: Request, space: Space) -> Predictor:
    """The formula, where a trace cannot be taken or would not pay for itself."""
    model, workload = space.context.model, space.context.workload
    is_small = model.parameters < SMALLEST_WORTH_A_TRACE or sum(len(space.sizes(r)) for r in space.recipes[:3]) < 3
    if request.settings.sampler != "guided" or is_small or not workload.can_be_traced:
        return space.formula
    graphs, rows = shortlist(space, space.recipes), tuple(map(int, space.choices["micro_batch"]))
    arguments = workload.of_one_process(), model, graphs, family_of(gpu_like(space.context.device)), rows
    try:
        table = runner.call("autofit.predict.tracing.tracer:cost_table_in_worker", *arguments)
    except AutofitError:
        return space.formula
    is_whole = {graph.method for graph in table.traces} == {graph.method for graph in graphs}
    return TracedPredictor(table, space) if is_whole else space.formula
