"""DPO's pass of the reference over the whole data set, at the size of a trial."""

import time
from typing import Any, NamedTuple

import torch

from autofit.data.sample import Batch, Sample
from autofit.devices.out_of_memory import unless_out_of_memory
from autofit.devices.protocol import Device
from autofit.runner.messages import Job

_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")
_SHARE_OF_BUDGET = 0.9
"""The pass may not take all of the budget, because TRL runs it with a copy of the adapters in place."""
_LEAST_GAIN = 1.03
"""The batch is doubled only if that is this many times as fast."""


class Precomputing(NamedTuple):
    batch: int
    step_seconds: float
    """Its share of each step of the whole run."""


def as_if_precomputed(trainer: Any) -> None:
    """Give the trainer zeros for the reference's log-probabilities. Their values change neither memory nor time."""
    collate = trainer.data_collator
    trainer.precompute_ref_logps = True
    trainer.data_collator = lambda rows: collate(rows) | {name: torch.zeros(len(rows)) for name in _COLUMNS}


def with_reference(trainer: Any, batch: Any) -> Any:
    """Return the batch with the reference's real log-probabilities."""
    trainer.model.eval()
    inputs = {name: values.to(trainer.args.device) for name, values in batch.items()}
    log_probs = trainer.compute_ref_log_probs(trainer.ref_model or trainer.model, inputs)
    return batch | {name: values.cpu() for name, values in zip(_COLUMNS, log_probs, strict=True)}


def measure_precomputing(job: Job, trainer: Any, sample: Sample, device: Device) -> Precomputing:
    """Time the reference's pass at the micro-batch. A confirmation doubles the batch while that fits and is faster."""
    workload = job.context.workload

    def seconds_of(batch: Batch) -> float:
        collated = trainer.data_collator([kept.row for kept in batch])
        began = time.perf_counter()
        with_reference(trainer, collated)  # It ends by waiting for the device.
        return time.perf_counter() - began

    def seconds_per_row(rows: int) -> float:
        """Run the worst batches, for their peak, and then time a typical one."""
        for each in (sample, *job.inputs.evaluation_samples):
            for worst in each.worst_batches(rows):
                seconds_of(worst)
        typical = sample.typical_batch(rows)
        return seconds_of(typical) / rows / sample.relative_size(typical)

    def seconds_per_row_if_it_fits(rows: int) -> float | None:
        seconds = unless_out_of_memory(lambda: seconds_per_row(rows), device.type)
        if seconds is None or device.peak().total > _SHARE_OF_BUDGET * job.context.budget_bytes:
            return None
        return seconds

    rows = job.candidate.micro_batch
    row_seconds = seconds_per_row(rows)
    if job.kind == "confirmation":
        while workload.process_batch % (2 * rows) == 0:
            when_doubled = seconds_per_row_if_it_fits(2 * rows)
            if when_doubled is None or when_doubled * _LEAST_GAIN >= row_seconds:
                break
            rows *= 2
            row_seconds = when_doubled
        device.release()
        device.reset_peak()
        seconds_per_row(rows)  # Leaves the peak at that of the chosen batch.
    return Precomputing(batch=rows, step_seconds=row_seconds * workload.process_batch / workload.passes_over_data)
