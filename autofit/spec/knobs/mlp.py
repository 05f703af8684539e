"""Whether an MLP holds the activations of a whole row at once."""

from collections.abc import Iterator

from autofit.spec.knobs.knob import Cost, Knob, Option, Rule, SearchContext

TILES = 8
_LONG_TOKENS = 2048


class Mlp(Knob):
    """tiled runs each MLP on an eighth of the sequence at a time, and again in backward"""

    name = "mlp"
    is_extra = True
    is_tuned = True
    needs_trainer = True
    may_save_memory = True
    speed_spread = 0.01
    options = (
        Option("whole"),
        Option(
            "tiled",
            label="tiled MLP",
            meaning="each MLP runs on an eighth of the row at a time",
            beyond_arguments="a tiled MLP",
            cost=Cost(speed=0.85),
        ),
    )

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if not context.model.can_tile_mlp:
            reason = "mlp=tiled finds no dense MLP in this model that is free of your hooks"
            yield Rule(reason, lambda c: c.mlp == "tiled", binds_tuning=True, is_obvious=True)
        is_short = context.workload.seq < _LONG_TOKENS
        yield Rule(
            "mlp=tiled is for long rows, beside whole checkpointed layers",
            lambda c: c.mlp == "tiled" and (is_short or c.recompute != "layer"),
            unless_named=(self.name,),
            binds_tuning=True,
            is_obvious=True,
        )
