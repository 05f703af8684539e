"""A candidate's outcome and figures."""

import functools
import statistics
from enum import StrEnum
from typing import Literal

from autofit.records.gradient import GradientCheck
from autofit.records.prediction import Prediction
from autofit.records.record import Record
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import Candidate, Value


class Outcome(StrEnum):
    FITS = "fits"
    OOM = "oom"
    OVER_BUDGET = "over_budget"
    UNSUPPORTED = "unsupported"
    TIMEOUT = "timeout"
    CRASHED = "crashed"


Kind = Literal["screen", "fill", "retiming", "backends", "confirmation", "comparison"]
"""A fill is a screen spent on the frontier. A retiming repeats a screen, against close rivals.
`backends` times real steps with cuDNN's attention and without.
A comparison runs the gradient check, and is saved only as what it found."""


class Breakdown(Record):
    """What holds the memory. Logits are sized from their shape, and activations are what remains of the peak."""

    weights_bytes: int = 0
    gradients_bytes: int = 0
    optimizer_bytes: int = 0
    activations_bytes: int = 0
    logits_bytes: int = 0
    context_bytes: int = 0
    data_bytes: int = 0

    def parts(self) -> dict[str, int]:
        return {
            "weights": self.weights_bytes,
            "gradients": self.gradients_bytes,
            "optimizer state": self.optimizer_bytes,
            "activations": self.activations_bytes,
            "logits": self.logits_bytes,
            "CUDA context": self.context_bytes,
            "tokenizer and data": self.data_bytes,
        }


class Evaluation(Record):
    """The settings at which a confirmation's evaluation fitted."""

    batch: int
    accumulation_steps: int | None = None
    predictions_bytes: int = 0
    """What the whole evaluation set leaves for `compute_metrics`, scaled up from its worst batch."""

    def fields(self) -> dict[str, int]:
        """Return these settings as fields of TrainingArguments."""
        fields = {"per_device_eval_batch_size": self.batch}
        if self.accumulation_steps:
            fields["eval_accumulation_steps"] = self.accumulation_steps
        return fields


class RolloutSizes(Record):
    """The most completions that a confirmation could generate, score and reward at once."""

    completions: int
    """Those that one process makes together."""
    tokens: int
    """The longest prompt and completion, on which the sizes were measured."""
    generation_batch: int | None = None
    """None if they all fit."""
    scoring_batch: int
    reward_batch: int | None = None
    """None without a reward model."""

    def scaled(self, rows: int, tokens: int) -> int:
        """Return how many rows of so many tokens take as much as `rows` of the longest."""
        return max(rows * self.tokens // tokens, 1)

    def notes_on_learning(self) -> list[str]:
        if self.generation_batch is None:
            return []
        return [
            f"The {self.completions} completions are generated {self.generation_batch} at a time where prompts are "
            "longest. The distribution is the same, and the samples differ from your script's."
        ]


class Trial(Record):
    knobs: dict[str, Value]
    evidence: Literal["measured", "predicted"] = "measured"
    confirmed: bool = False
    outcome: Outcome
    phase: str | None = None
    """Where it failed: load, forward, backward, optimizer, evaluation, save, reload or comparison."""
    reason: str | None = None
    peak_bytes: int | None = None
    """The highest of any step. On CUDA: reserved memory, the context and paged optimizer state."""
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    """Both are torch's figures before the padded step, which not every trial runs."""
    tokens_per_second: float | None = None

    prediction: Prediction | None = None
    """Set when the evidence is predicted."""
    kind: Kind = "screen"
    worker_lost: bool = False
    """The worker died, hung or lost its memory to another process, which may say nothing about the candidate."""
    context_bytes: int = 0
    paged_bytes: int = 0
    """Paged optimizer state that is counted in the peak."""
    spilled_bytes: int = 0
    """Paged optimizer state left out of it by `allow_spill`. The cost of paging it is not in the speed."""
    allocator_retries: int = 0
    breakdown: Breakdown | None = None
    timings: tuple[float, ...] = ()
    """Each measured speed, if it was timed again. `tokens_per_second` is the mean of their middle half."""
    other_backend_timings: tuple[float, ...] = ()
    """A `backends` trial's speeds on the same steps, with cuDNN's attention turned the other way."""
    reference_seconds: float | None = None
    """What a fixed piece of work took during a CPU's retiming. `timings` are corrected by it."""
    provisional: bool = False
    """Its speed is only a guide, until it is timed again: a CPU measures memory with an allocator that is slow."""
    side_by_side: bool = False
    """Timed while other trials ran, on whichever device was free. A finalist is timed again, alone."""
    padding_fits: bool | None = None
    """Whether a padded batch, which needs a full attention mask, fitted as well. None if it was not tried."""
    padded_peak_bytes: int | None = None
    evaluation: Evaluation | None = None
    precompute_batch: int | None = None
    """The pairs that DPO's reference takes at once, when it runs before training."""
    rollout: RolloutSizes | None = None
    plan: DynamicBatching | None = None
    """How it regroups each step, when `batching` is not fixed."""
    gradient: GradientCheck | None = None
    """The gradient check that a confirmation began with."""
    fallbacks: tuple[str, ...] | None = None
    """The savings that passed that check too, and that its run may turn to after an OOM. None if none was checked."""
    inexact: dict[str, Value] = {}
    """If its gradient was wrong, the values that are to blame. No candidate that has them all can win."""
    corrects_accumulation: bool = False
    """Whether the stock Trainer would scale this model's gradients wrongly when it accumulates."""
    seconds: float = 0.0
    """The whole trial. The next three are parts of it."""
    load_seconds: float = 0.0
    training_seconds: float = 0.0
    compile_seconds: float = 0.0
    run_tokens: int | None = None
    """The tokens of the whole training run, over which compiling must repay its time. Set only if it compiles."""
    run_seconds: float | None = None
    """The whole training run at this speed, if its size is known. Loading, evaluating and saving are not in it."""
    run_cost: float | None = None
    """In the currency of `price`."""
    speed_range: tuple[float, float] | None = None
    """A prediction's tokens a second on a slow host and on a fast one, where the host matters."""

    @property
    def fixed_split(self) -> Candidate:
        """The candidate that was confirmed before dynamic batching was added to it, or its own if it has none."""
        return self.candidate.with_fixed_split.with_knobs(**self.plan.fixed_knobs if self.plan else {})

    @property
    def candidate(self) -> Candidate:
        return _candidate_of(tuple(self.knobs.items()))

    def batch_fields(self) -> dict[str, int]:
        """Return the batches that it chose for evaluating and precomputing, as fields of TrainingArguments."""
        fields = self.evaluation.fields() if self.evaluation else {}
        if self.precompute_batch:
            fields["precompute_ref_batch_size"] = self.precompute_batch
        return fields

    def at_speed_of(self, other: "Trial") -> "Trial":
        """Return a copy with the other trial's speed and timings."""
        speed = {name: getattr(other, name) for name in ("tokens_per_second", "timings", "provisional")}
        return self.model_copy(update=speed)

    @property
    def times_timed(self) -> int:
        return max(len(self.timings), 1)

    @property
    def speed_spread(self) -> float | None:
        """The standard deviation of its timings, as a share of their mean."""
        return statistics.stdev(self.timings) / statistics.fmean(self.timings) if len(self.timings) > 1 else None

    @property
    def fits(self) -> bool:
        return self.outcome is Outcome.FITS

    @property
    def ran_out(self) -> bool:
        return self.outcome in (Outcome.OOM, Outcome.OVER_BUDGET)

    @property
    def worst_peak_bytes(self) -> int:
        """The peak with the padded step, which a prediction leaves out of `peak_bytes`."""
        padded = self.padded_peak_bytes if self.candidate.micro_batch > 1 else None
        return max(self.peak_bytes or 0, padded or 0)

    @property
    def needed_bytes(self) -> int | None:
        """The peak with allocated memory in place of reserved, which an allocator with room to spare inflates."""
        if self.peak_allocated_bytes is None:
            return self.peak_bytes
        return self.peak_allocated_bytes + self.context_bytes + self.paged_bytes


@functools.lru_cache(maxsize=2**16)  # Every table, chart and ranking asks for each trial's.
def _candidate_of(knobs: tuple[tuple[str, Value], ...]) -> Candidate:
    return Candidate.from_knobs(dict(knobs))
