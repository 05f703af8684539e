"""What plans for different numbers of cards have in common, so that it is done once."""

from typing import NamedTuple

from autofit.api.scanning import with_data
from autofit.predict.tracing.tracer import Tracer, isolated
from autofit.probing.probe import probe_model
from autofit.report.terminal.progress import Progress
from autofit.runner.messages import TrialInputs
from autofit.spec.facts import ModelFacts
from autofit.spec.settings import Settings, resolve_workload
from autofit.spec.workload import Workload


class Probed(NamedTuple):
    workload: Workload
    """With its task settled, and the facts of its data."""
    model: ModelFacts
    notes: list[str]
    inputs: TrialInputs


class Groundwork:
    """Probes the model, scans the data and keeps the traces, for settings that all name the same data."""

    def __init__(self) -> None:
        self._probed: dict[str, Probed] = {}
        self._tracers: dict[str, Tracer] = {}

    def probed(self, settings: Settings) -> Probed:
        workload = resolve_workload(settings)
        key = workload.model_dump_json(exclude={"processes"})
        if key not in self._probed:
            with Progress().working("tracing the model"), isolated():
                workload, model, notes = probe_model(workload)
            with isolated():
                workload, inputs = with_data(workload, settings)
            self._probed[key] = Probed(workload, model, notes, inputs)
        probed = self._probed[key]
        return probed._replace(workload=probed.workload.model_copy(update={"processes": settings.processes}))

    def tracer(self, workload: Workload) -> Tracer:
        """Return a tracer for one process's part of the workload."""
        alone = workload.of_one_process()
        key = alone.model_dump_json(exclude={"effective_batch", "eval_data"})
        return self._tracers.setdefault(key, Tracer(alone)).at_batch(alone.effective_batch)
