"""How far down the backward pass goes."""

from collections.abc import Iterator

from autofit.spec.knobs.knob import Cost, Knob, Option, Rule, SearchContext, WorkloadSettings


class Backward(Knob):
    """trimmed ends the backward pass at the lowest weight that trains"""

    name = "backward"
    is_optional = True
    is_extra = True
    is_tuned = True
    needs_trainer = True
    may_save_memory = True
    speed_spread = 0.01
    is_for = "a trainer whose first layer or tower is frozen, without LISA. Pass one to autofit.tune_trainer"
    options = (
        Option("whole"),
        Option(
            "trimmed",
            label="trimmed backward",
            meaning="the frozen layers below the lowest weight that trains get no backward pass",
            beyond_arguments="a backward pass that ends at the lowest weight that trains",
            needs_trainer=True,
            is_traced=False,
            cost=Cost(speed=1.1),
        ),
    )
    # Trimmed does the same with less, so every candidate starts with it. The other is the way out if it fails.
    searched = ("trimmed", "whole")

    def exists(self, settings: WorkloadSettings) -> bool:
        return False

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if users_code := context.workload.owner.users_code:
            reason = f"backward=trimmed gives frozen layers' outputs no gradient, and {users_code} may want one"
            yield Rule(reason, lambda c: c.backward == "trimmed", unless_named=(self.name,), binds_tuning=True)
