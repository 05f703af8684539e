"""DPO's pass of the reference over the whole data set, at the size of a trial."""

import math
import time
from typing import Any, NamedTuple

import torch

from autofit.data.sample import Batch, Sample
from autofit.devices.out_of_memory import unless_out_of_memory
from autofit.devices.protocol import Device
from autofit.runner.messages import Job

_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")
_OF_THE_BUDGET = 0.9
"""TRL runs it with a copy of the adapters in place."""
_WORTH_DOUBLING = 1.03


class Precomputing(NamedTuple):
    batch: int
    step_seconds: float
    """Its share of each step of the whole run."""


def as_if_precomputed(trainer: Any) -> None:
    """The values change neither memory nor time."""
    collate = trainer.data_collator
    trainer.precompute_ref_logps = True
    trainer.data_collator = lambda rows: collate(rows) | {name: torch.zeros(len(rows)) for name in _COLUMNS}


def with_reference(trainer: Any, batch: Any) -> Any:
    """With the real values."""
    trainer.model.eval()
    inputs = {name: values.to(trainer.args.device) for name, values in batch.items()}
    log_probs = trainer.compute_ref_log_probs(trainer.ref_model or trainer.model, inputs)
    return batch | {name: values.cpu() for name, values in zip(_COLUMNS, log_probs, strict=True)}


def measure_precomputing(job: Job, trainer: Any, sample: Sample, device: Device) -> Precomputing:
    """A confirmation doubles the batch while that fits and is faster. Other trials keep to the micro-batch."""
    workload, samples = job.context.workload, (sample, *job.inputs.evaluation_samples)

    def seconds(batch: Batch) -> float:
        collated, began = trainer.data_collator([kept.row for kept in batch]), time.perf_counter()
        with_reference(trainer, collated)  # It ends by waiting for the device.
        return time.perf_counter() - began

    def row_seconds(rows: int) -> float:
        for worst in (batch for each in samples for batch in each.worst_batches(rows)):
            seconds(worst)
        typical = sample.typical_batch(rows)
        return seconds(typical) / rows / sample.relative_size(typical)

    def if_it_fits(rows: int) -> float:
        found = unless_out_of_memory(lambda: row_seconds(rows), device.type)
        if found is None or device.peak().total > _OF_THE_BUDGET * job.context.budget_bytes:
            return math.inf
        return found

    rows = job.candidate.micro_batch
    least = row_seconds(rows)
    if job.kind == "confirmation":
        while workload.process_batch % (2 * rows) == 0 and (doubled := if_it_fits(2 * rows)) * _WORTH_DOUBLING < least:
            rows, least = 2 * rows, doubled
        device.release()
        device.reset_peak()
        row_seconds(rows)  # For the peak.
    return Precomputing(rows, least * workload.process_batch / workload.passes_over_data)
