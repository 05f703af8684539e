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
        in_allocator = self.allocated if self.reserved is None else self.reserved
        return in_allocator + self.context + self.paged

    def at_least(self, other: "Peak") -> "Peak":
        """Return this peak, with its allocated and reserved bytes raised to the other's."""
        reserved = self.reserved
        if reserved:
            reserved = max(reserved, other.reserved or 0)
        return self._replace(allocated=max(self.allocated, other.allocated), reserved=reserved)


class Device(Protocol):
    kind: str
    type: DeviceType

    def describe(self) -> DeviceFacts: ...

    def settings(self) -> dict[str, str]:
        """Return what the figures depend on, beside the hardware and the libraries."""

    def start_counting(self) -> None:
        """Take what the process holds now as its idle state."""

    def set_aside(self, context_bytes: int) -> None:
        """Charge the budget for a context that the user's run will hold, and that this worker does not."""

    def cap(self, budget_bytes: int, paged_bytes: int = 0) -> None:
        """Make allocations past the budget fail. `paged_bytes` of it will be held outside the allocator."""

    def lift_cap(self) -> None: ...

    def intruder(self, budget_bytes: int) -> str | None:
        """Return why an OOM was not the candidate's fault, if another process has taken part of the budget."""

    def reset_peak(self) -> None: ...

    def peak(self) -> Peak: ...

    def peak_allocated(self) -> int:
        """Return `peak().allocated`, cheaply enough for use inside a timed step."""

    def release(self) -> int:
        """Give back what is no longer in use, pinned host memory included. Return the bytes still on the device."""

    def synchronize(self) -> None: ...


def matmul_flops(device: Device, dtype: torch.dtype, size: int) -> float:
    """Time one linear map's forward and backward, and return its operations a second."""
    inputs = torch.ones(size, size, dtype=dtype, device=device.kind, requires_grad=True)
    weights = torch.ones(size, size, dtype=dtype, device=device.kind, requires_grad=True)
    seconds = []
    for _ in range(3):
        device.synchronize()
        start = time.perf_counter()
        outputs = torch.nn.functional.linear(inputs, weights)
        outputs.backward(outputs.detach())
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    flops = 3 * 2 * size**3  # One product in forward, and two in backward.
    return flops / min(seconds)
