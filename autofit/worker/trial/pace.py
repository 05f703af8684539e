"""A fixed piece of work, timed between a trial's micro-batches, that tells how fast a shared CPU is just then.

Such a CPU's pace drifts by 15% within seconds. Against this layer, a step's time repeats within about 5%.
"""

import time

import torch
from torch import nn

_SHARE = 0.15
"""The reference runs for this share of the time that the trial's own work takes."""


class ReferenceLayer:
    def __init__(self) -> None:
        # A neighbour slows a bare matrix product only half as much as it slows a model.
        self._layer = nn.TransformerEncoderLayer(
            d_model=128, nhead=4, dim_feedforward=512, dropout=0.0, batch_first=True
        )
        self._inputs = torch.randn(1, 256, 128)
        self._pass()
        self.seconds = 0.0
        self.passes = 0

    def run_after(self, work_seconds: float) -> None:
        started = now = time.perf_counter()
        while now - started <= _SHARE * work_seconds:
            self._pass()
            self.passes += 1
            now = time.perf_counter()
        self.seconds += now - started

    def _pass(self) -> None:
        self._layer(self._inputs).sum().backward()
