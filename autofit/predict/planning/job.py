"""A whole job's predicted trial: the trace of one process, and what is estimated beside it."""

from typing import TYPE_CHECKING

from autofit.devices.gpus import Gpu
from autofit.predict.planning.predictor import Runs, at_other_speed, predict
from autofit.predict.planning.rollouts import with_rollouts
from autofit.predict.planning.untraced import Untraced, with_more_bytes
from autofit.predict.tracing.tracer import Tracer
from autofit.records.prediction import MEMORY_BAND
from autofit.records.trial import Trial
from autofit.spec.knobs import Candidate
from autofit.spec.lengths import DataFacts

if TYPE_CHECKING:
    from autofit.searching.space import Space

_SHARDED = ("weights_bytes", "optimizer_bytes", "gradients_bytes")


class Job:
    """Predicts for all the cards of one family. The space is of full rows, and speeds are for the rows of `data`."""

    def __init__(self, tracer: Tracer, space: "Space", data: DataFacts | None = None) -> None:
        self.tracer = tracer
        self.space = space
        self.untraced = Untraced(space.context)
        self._data = data
        self._runs: Runs = {}

    def predict(self, candidate: Candidate, gpu: Gpu, budget_bytes: int) -> Trial:
        parallel_bytes = int(self.space.formula.parallel_bytes(candidate))
        untraced = self.untraced.cost(candidate)
        traced = predict(
            self.tracer,
            self.untraced.as_traced(candidate).with_knobs(parallel=None),
            gpu,
            budget_bytes=budget_bytes - parallel_bytes - untraced.bytes,
            allow_spill=self.space.context.allow_spill,
            earlier=self._runs,
            data=self._data,
        )
        trial = untraced.added_to(traced).model_copy(update={"knobs": candidate.knobs()})
        if candidate.parallel is not None:
            trial = self._with_room_to_gather(self._data_parallel(trial, parallel_bytes), budget_bytes)
        context = self.space.context
        if not context.workload.trainer_kind.generates:
            return trial
        on_data = context.workload.model_copy(update={"data": self._data})
        return with_rollouts(trial, context, gpu, step_tokens=on_data.tokens_per_step)

    def _data_parallel(self, alone: Trial, added: int) -> Trial:
        """Return the group's trial, from that of one process on its share of the batch, in the budget less `added`."""
        assert alone.prediction
        workload = self.space.context.workload.model_copy(update={"data": self._data})
        tokens = workload.tokens_per_step
        exchange_seconds = self.space.formula.exchange_seconds(alone.candidate, alone.prediction.card)

        def speed_of_group(speed_alone: float) -> float:
            return tokens / (tokens / workload.processes / speed_alone + exchange_seconds)

        return with_more_bytes(at_other_speed(alone, speed_of_group), added, self._parts_of_rank(alone, added))

    def _with_room_to_gather(self, trial: Trial, budget_bytes: int) -> Trial:
        """Call a fit near its budget unless FSDP could gather twice what is estimated, which nothing has checked."""
        assert trial.prediction
        again = self.space.formula.gathered_bytes(trial.candidate)
        if not (again and trial.fits) or (trial.needed_bytes or 0) + again <= budget_bytes / (1 + MEMORY_BAND):
            return trial
        doubted = trial.prediction.model_copy(update={"is_uncertain": True, "is_near_budget": True})
        return trial.model_copy(update={"prediction": doubted})

    def _parts_of_rank(self, alone: Trial, added: int) -> dict[str, int]:
        """Return one rank's breakdown, which comes to `added` more than that of a process alone."""
        assert alone.breakdown
        context = self.space.context
        parts = alone.breakdown.model_dump()
        total = sum(parts.values()) + added
        parts["context_bytes"] += context.device.type.costs.communication_bytes
        if alone.candidate.parallel == "fsdp":
            for name in _SHARDED:
                parts[name] //= context.workload.processes
            remainder = "weights_bytes"  # The layers that are gathered.
        else:
            remainder = "gradients_bytes"  # DDP's buckets.
        unexplained = total - sum(parts.values())
        parts[remainder] = max(parts[remainder] + unexplained, 0)
        return parts
