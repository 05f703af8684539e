"""How a step's rows are split."""

from collections.abc import Mapping
from typing import Any

from autofit.spec.keys import MAX_BATCH
from autofit.spec.knobs.knob import Candidate, Size, Workload


class MicroBatch(Size):
    """rows in one forward pass: a divisor of the batch"""

    name = "micro_batch"
    count = (1, MAX_BATCH, 4)

    def arguments(self, candidate: Candidate, workload: Workload, layers: int) -> Mapping[str, Any]:
        return {
            "per_device_train_batch_size": candidate.micro_batch,
            "gradient_accumulation_steps": candidate.accumulation,
            "per_device_eval_batch_size": candidate.micro_batch,
        }


class Accumulation(Size):
    """micro-batches in a step; giving it fixes micro_batch"""

    name = "accumulation"
    count = (1, MAX_BATCH, 4)
    speed_spread = 0  # It follows from the micro-batch.


def own_accumulation_note(micro_batch: int, accumulation: int) -> str:
    """Tell a user whose loss is a mean over each micro-batch that their accumulation is not the whole batch's."""
    return (
        f"Trainer does not weigh your {accumulation} micro-batches by their labels, so your steps do not have the "
        "whole batch's gradient. They stay as they are. To correct that, set "
        f"per_device_train_batch_size={micro_batch * accumulation} and gradient_accumulation_steps=1 before tuning."
    )
