"""Which builder a workload needs."""

from typing import Any

from torch import nn

from autofit.spec.knobs import KNOBS
from autofit.spec.workload import Workload
from autofit.techniques import APPLIERS
from autofit.trainers.builder import Builder
from autofit.trainers.preference import PairBuilder
from autofit.trainers.sft import SftBuilder

_LEFT_ALONE = [knob for knob in KNOBS.values() if knob.needs_trainer or not knob.is_tuned]
_NOT_TUNED = {key for knob in _LEFT_ALONE for each in knob.options for key in each.arguments}


class TuningBuilder(Builder):
    """For a run that began from the user's own arguments. What it did not search, it leaves as they have it."""

    def measured_fields(self) -> dict[str, Any]:
        left_alone = {"use_cpu", *_NOT_TUNED, *["per_device_eval_batch_size"] * (not self.evaluation)}
        return {name: value for name, value in super().measured_fields().items() if name not in left_alone}

    def set_up(self, model: nn.Module) -> None:
        """Bare arguments cannot change a model."""
        for applier in APPLIERS if self.workload.script and self.workload.script.is_built else ():
            if applier.sets_up_tuning:
                applier.set_up(self, model)


def builder_for(*, workload: Workload, **rest: Any) -> Builder:
    of_a_search = PairBuilder if workload.has_pairs else SftBuilder if workload.is_sft else Builder
    return (TuningBuilder if workload.script else of_a_search)(workload=workload, **rest)
