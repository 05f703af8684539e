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
