"""What a plan adds to a trace, by the formula: a reference model, and a tower's work on images."""

from dataclasses import replace
from typing import NamedTuple

from autofit.predict.formula import Formula
from autofit.predict.planning.predictor import at_other_speed
from autofit.records.trial import Trial
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate

PEAKS = ("peak_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "padded_peak_bytes")


class Addition(NamedTuple):
    bytes: int
    slowdown: float
    weights_bytes: int
    """Among `bytes`."""

    def added_to(self, trial: Trial) -> Trial:
        """That was predicted in the budget less `bytes`."""
        assert trial.prediction and trial.breakdown and trial.tokens_per_second
        if self == (0, 1, 0):
            return trial
        parts = {"weights_bytes": trial.breakdown.weights_bytes + self.weights_bytes}
        parts["activations_bytes"] = trial.breakdown.activations_bytes + self.bytes - self.weights_bytes
        prediction = {"budget_bytes": trial.prediction.budget_bytes + self.bytes, "phases": {}}
        return at_other_speed(trial, lambda speed: speed / self.slowdown).model_copy(
            update={
                **{name: size + self.bytes for name in PEAKS if (size := getattr(trial, name)) is not None},
                "breakdown": trial.breakdown.model_copy(update=parts),
                "prediction": trial.prediction.model_copy(update=prediction),
            }
        )


class Untraced:
    def __init__(self, context: SearchContext) -> None:
        workload = context.workload
        kind = workload.trainer_kind
        alone = workload.model_copy(update=kind.traced_settings)
        has_untraced_logits = workload.whole_logits and not alone.whole_logits
        self.has_any = kind.has_reference or has_untraced_logits or bool(context.model.pixel_bytes)
        self._traced_knobs = kind.traced_knobs
        self._whole = Formula(context)
        self._traced = Formula(
            replace(context, workload=alone, model=replace(context.model, tower_layers=(), pixel_bytes=0))
        )

    def as_traced(self, candidate: Candidate) -> Candidate:
        return candidate.with_knobs(**self._traced_knobs, precompute_ref_log_probs=None)

    def cost(self, candidate: Candidate) -> Addition:
        if not self.has_any:
            return Addition(0, 1, 0)
        whole, traced = (formula.memory(candidate) for formula in (self._whole, self._traced))
        slowdown = self._whole.seconds(candidate).total / self._traced.seconds(candidate).total
        return Addition(int(whole.total - traced.total), slowdown, int(whole.weights - traced.weights))
