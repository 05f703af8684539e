"""What running on several processes changes for one of them. Rough arithmetic, for estimates and predictions."""

from typing import NamedTuple

from autofit.devices.types import DeviceFacts
from autofit.knobs import Candidate
from autofit.values import MIB

NCCL_BYTES = 512 * MIB
"""Assumed: its buffers grow with the number of peers and the kind of link."""
_LINK_BYTES_PER_SECOND = {"cpu": 1e9, "pcie": 12e9, "nvlink": 150e9}
_USUALLY_ON_NVLINK = ("v100", "a100", "h100", "h200", "b200")


class Held(NamedTuple):
    """In bytes, on one device that trains alone."""

    weights: float
    gradients: float
    optimizer: float
    largest_unit: float
    """The weights of a layer, or of the embeddings: what FSDP gathers at once."""


def added_bytes(candidate: Candidate, held: Held, processes: int, device: DeviceFacts) -> float:
    """Negative where sharding saves memory."""
    if candidate.parallel is None:
        return 0
    nccl = NCCL_BYTES if device.kind == "cuda" else 0
    if candidate.parallel == "ddp":
        return nccl + held.gradients  # Its buckets are a second copy.
    # Gradients are sure to be part of the peak only when earlier ones are being added to.
    sharded = held.weights + held.optimizer + held.gradients * (candidate.accumulation > 1)
    # One unit in use and the next on its way; for those that train, also a gradient and the buffer that reduces it.
    gathered = held.largest_unit * (2 if candidate.has_adapters else 4)
    return nccl + gathered - sharded * (1 - 1 / processes)


def exchange_seconds(candidate: Candidate, held: Held, processes: int, device: DeviceFacts) -> float:
    """In one optimizer step, as if none of it overlapped with the arithmetic."""
    if candidate.parallel is None:
        return 0
    if candidate.parallel == "ddp":
        moved = 2 * held.gradients
    else:  # Each micro-batch gathers the weights for forward and for backward, and scatters the gradients.
        moved = candidate.accumulation * (2 * held.weights + held.gradients)
        moved /= 2 if candidate.autocast != "none" and candidate.dtype == "fp32" else 1
    return moved * (1 - 1 / processes) / _LINK_BYTES_PER_SECOND[_link(device.kind, device.name.lower())]


def _link(kind: str, name: str) -> str:
    if kind == "cpu":
        return "cpu"
    return "nvlink" if any(card in name for card in _USUALLY_ON_NVLINK) and "pcie" not in name else "pcie"
