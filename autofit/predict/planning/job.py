"""A whole job's predicted trial: the trace of one process, and what is estimated beside it."""

from typing import TYPE_CHECKING

from autofit.devices.gpus import Gpu
from autofit.devices.types import CUDA
from autofit.predict.planning.predictor import Runs, at_other_speed, predict
from autofit.predict.planning.untraced import PEAKS, Untraced
from autofit.predict.tracing.tracer import Tracer
from autofit.records.trial import Trial
from autofit.spec.knobs import Candidate
from autofit.spec.lengths import DataFacts

if TYPE_CHECKING:
    from autofit.searching.space import Space

_SHARDED = ("weights_bytes", "optimizer_bytes", "gradients_bytes")


class Job:
    """Serves all the cards of one family. The space is of full rows, and speeds are for `data`'s."""

    def __init__(self, tracer: Tracer, space: "Space", data: DataFacts | None = None) -> None:
        self.tracer, self.space, self.untraced = tracer, space, Untraced(space.context)
        self._data = data
        self._runs: Runs = {}

    def predict(self, candidate: Candidate, gpu: Gpu, budget_bytes: int) -> Trial:
        added, beside = int(self.space.formula.parallel_bytes(candidate)), self.untraced.cost(candidate)
        room, alone = budget_bytes - added - beside.bytes, self.untraced.as_traced(candidate).with_knobs(parallel=None)
        traced = predict(self.tracer, alone, gpu, room, self.space.context.allow_spill, self._runs, self._data)
        trial = beside.added_to(traced).model_copy(update={"knobs": candidate.knobs()})
        return trial if candidate.parallel is None else self._data_parallel(trial, added)

    def _data_parallel(self, alone: Trial, added: int) -> Trial:
        """`alone` is for one process's share of the batch, in the budget less the `added` bytes."""
        assert alone.prediction and alone.breakdown
        candidate, workload = alone.candidate, self.space.context.workload.model_copy(update={"data": self._data})
        tokens, exchange = (
            workload.tokens_per_step,
            self.space.formula.exchange_seconds(candidate, alone.prediction.card),
        )
        parts = alone.breakdown.model_dump()
        total = sum(parts.values()) + added
        parts["context_bytes"] += CUDA.costs.communication_bytes
        if candidate.parallel == "fsdp":
            parts |= {name: parts[name] // workload.processes for name in _SHARDED}
        rest = "gradients_bytes" if candidate.parallel == "ddp" else "weights_bytes"  # Buckets, or gathered layers.
        parts[rest] = max(parts[rest] + total - sum(parts.values()), 0)
        prediction = {"budget_bytes": alone.prediction.budget_bytes + added, "phases": {}}
        return at_other_speed(
            alone, lambda speed: tokens / (tokens / workload.processes / speed + exchange)
        ).model_copy(
            update={
                **{name: size + added for name in PEAKS if (size := getattr(alone, name)) is not None},
                "breakdown": alone.breakdown.model_copy(update=parts),
                "prediction": alone.prediction.model_copy(update=prediction),
            }
        )
