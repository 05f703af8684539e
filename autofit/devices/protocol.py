"""What a trial needs from a device. cpu.py and cuda.py implement it, and one set of tests holds both to it."""

import time
from typing import NamedTuple, Protocol

import torch

from autofit.devices.types import DeviceFacts, DeviceType


class Peak(NamedTuple):
    """The most held since the last reset."""

    allocated: int
    reserved: int | None = None
    context: int = 0
    paged: int = 0
    retries: int = 0

    @property
    def total(self) -> int:
        return (self.allocated if self.reserved is None else self.reserved) + self.context + self.paged

    def at_least(self, other: "Peak") -> "Peak":
        reserved = self.reserved and max(self.reserved, other.reserved or 0)
        return self._replace(allocated=max(self.allocated, other.allocated), reserved=reserved)


class Device(Protocol):
    kind: str
    type: DeviceType

    def describe(self) -> DeviceFacts: ...

    def settings(self) -> dict[str, str]:
        """What the figures depend on, beside the hardware and the libraries."""

    def start_counting(self) -> None:
        """Take what the process holds now as its idle state."""

    def set_aside(self, context_bytes: int) -> None:
        """Charge the budget for a context that the user's run will hold, and that this worker does not."""

    def cap(self, budget_bytes: int, paged_bytes: int = 0) -> None:
        """Make allocations past the budget fail. `paged_bytes` of it will be held outside the allocator."""

    def lift_cap(self) -> None: ...

    def intruder(self, budget_bytes: int) -> str | None:
        """After an OOM: says so if another process has taken part of the budget, so the candidate is not to blame."""

    def reset_peak(self) -> None: ...

    def peak(self) -> Peak: ...

    def peak_allocated(self) -> int:
        """The first figure of `peak`, cheap enough to ask for inside a timed step."""

    def release(self) -> int:
        """Give back what is no longer in use, pinned host memory included. Returns the bytes still on the device."""

    def synchronize(self) -> None: ...


def matmul_flops(device: Device, dtype: torch.dtype, size: int) -> float:
    """The rate of one linear map's forward and backward."""
    inputs, weights = (torch.ones(size, size, dtype=dtype, device=device.kind, requires_grad=True) for _ in range(2))
    seconds = []
    for _ in range(3):
        device.synchronize()
        start = time.perf_counter()
        outputs = torch.nn.functional.linear(inputs, weights)
        outputs.backward(outputs.detach())
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    return 6 * size**3 / min(seconds)
