"""From a prediction for one Trainer on one card, to the jobs that a trace only approaches."""

from autofit.knobs import Candidate
from autofit.predict.parallel import NCCL_BYTES
from autofit.records.trial import Trial
from autofit.workload.workload import Workload

_SHARDED = ("weights_bytes", "optimizer_bytes", "gradients_bytes")


def in_a_group(alone: Trial, candidate: Candidate, workload: Workload, added: int, exchange_seconds: float) -> Trial:
    """`alone` is for one process's share of the batch, in the budget less the `added` bytes."""
    assert alone.prediction and alone.breakdown and alone.tokens_per_second
    seconds = workload.tokens_per_step / workload.processes / alone.tokens_per_second + exchange_seconds
    peaks = ("peak_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "padded_peak_bytes")
    parts = alone.breakdown.model_dump()
    total = sum(parts.values()) + added
    parts["context_bytes"] += NCCL_BYTES
    if candidate.parallel == "fsdp":
        parts |= {name: parts[name] // workload.processes for name in _SHARDED}
    rest = "gradients_bytes" if candidate.parallel == "ddp" else "weights_bytes"  # Buckets, or gathered layers.
    parts[rest] = max(parts[rest] + total - sum(parts.values()), 0)
    prediction = {"budget_bytes": alone.prediction.budget_bytes + added, "phases": {}}
    return alone.model_copy(
        update={
            "knobs": candidate.knobs(),
            "tokens_per_second": workload.tokens_per_step / seconds,
            **{name: size + added for name in peaks if (size := getattr(alone, name)) is not None},
            "breakdown": alone.breakdown.model_copy(update=parts),
            "prediction": alone.prediction.model_copy(update=prediction),
        }
    )


def doubting_what_was_not_traced(trial: Trial, workload: Workload) -> Trial:
    may_need_more = trial.candidate.parallel == "fsdp" or _evaluates_longer_rows(workload)
    if trial.prediction is None or not (workload.is_sft or (may_need_more and trial.fits)):
        return trial
    return trial.model_copy(update={"prediction": trial.prediction.model_copy(update={"is_uncertain": True})})


def _evaluates_longer_rows(workload: Workload) -> bool:
    if workload.eval_data is None:
        return False
    trained, evaluated = workload.at_its_longest(), workload.model_copy(update={"data": workload.eval_data})
    evaluated = evaluated.at_its_longest()
    return evaluated.seq > trained.seq or (evaluated.target_seq or 0) > (trained.target_seq or 0)


def limits_of_the_trace(workload: Workload) -> list[str]:
    notes = []
    if workload.processes > 1:
        notes.append(
            f"Memory is for each of {workload.processes} cards, and speed for all of them. Communication and "
            "sharding are a rough estimate, outside the error bands, so no fit with FSDP is called sure."
        )
    if workload.data:
        longest = workload.at_its_longest().seq
        notes.append(f"Memory and speed are for rows as long as the data's longest, {longest:,} tokens.")
    if _evaluates_longer_rows(workload):
        notes.append("eval_data has longer rows than data, and evaluation is not traced, so no fit is sure.")
    if workload.is_sft:
        notes.append("The plain Trainer was traced. SFTTrainer's loss and batches differ, so no verdict is sure.")
    return notes
