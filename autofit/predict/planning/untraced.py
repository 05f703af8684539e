"""What a plan adds to a trace, by the formula: a reference model, and a tower's work on images."""

from dataclasses import replace
from typing import NamedTuple

from autofit.predict.formula import Formula
from autofit.predict.planning.predictor import at_other_speed
from autofit.records.trial import Trial
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate

_PEAKS = ("peak_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "padded_peak_bytes")


class Addition(NamedTuple):
    bytes: int
    slowdown: float
    weights_bytes: int
    """The part of `bytes` that is weights."""

    def added_to(self, trial: Trial) -> Trial:
        """Add this to a trial that was predicted in the budget less `bytes`."""
        assert trial.breakdown and trial.tokens_per_second
        if self == _NOTHING:
            return trial
        parts = {
            "weights_bytes": trial.breakdown.weights_bytes + self.weights_bytes,
            "activations_bytes": trial.breakdown.activations_bytes + self.bytes - self.weights_bytes,
        }
        slowed = at_other_speed(trial, lambda speed: speed / self.slowdown)
        return with_more_bytes(slowed, self.bytes, parts)


_NOTHING = Addition(bytes=0, slowdown=1, weights_bytes=0)


def with_more_bytes(trial: Trial, added: int, parts: dict[str, int]) -> Trial:
    """Raise a predicted trial's peaks and budget by `added`, and replace these `parts` of its breakdown."""
    assert trial.prediction and trial.breakdown
    update: dict[str, object] = {}
    for name in _PEAKS:
        if (peak := getattr(trial, name)) is not None:
            update[name] = peak + added
    update["breakdown"] = trial.breakdown.model_copy(update=parts)
    # The phases were of the trace alone, and no longer add up to the peak.
    prediction = {"budget_bytes": trial.prediction.budget_bytes + added, "phases": {}}
    update["prediction"] = trial.prediction.model_copy(update=prediction)
    return trial.model_copy(update=update)


class Untraced:
    """Finds what the trace lacks as the difference between two formulas: of the whole job, and of its traced part."""

    def __init__(self, context: SearchContext) -> None:
        workload = context.workload
        kind = workload.trainer_kind
        alone = workload.model_copy(update=kind.traced_settings)
        has_untraced_logits = workload.whole_logits and not alone.whole_logits
        self.has_any = workload.has_reference or has_untraced_logits or bool(context.model.pixel_bytes)
        self._traced_knobs = kind.traced_knobs
        self._whole = Formula(context)
        without_tower = replace(context.model, tower_layers=(), pixel_bytes=0)
        self._traced = Formula(replace(context, workload=alone, model=without_tower))

    def as_traced(self, candidate: Candidate) -> Candidate:
        return candidate.with_knobs(**self._traced_knobs, precompute_ref_log_probs=None, generation_batch=None)

    def cost(self, candidate: Candidate) -> Addition:
        if not self.has_any:
            return _NOTHING
        whole = self._whole.memory(candidate)
        traced = self._traced.memory(candidate)
        return Addition(
            bytes=int(whole.total - traced.total),
            slowdown=self._whole.seconds(candidate).total / self._traced.seconds(candidate).total,
            weights_bytes=int(whole.weights - traced.weights),
        )
