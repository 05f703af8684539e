"""The CPU as a real device: RLIMIT_DATA makes allocations fail, and the kernel's high-water mark is the peak."""

import ctypes
import gc
import resource
from pathlib import Path

import torch

from autofit.devices import host
from autofit.devices.heap import MMAP_THRESHOLD, make_peaks_repeat
from autofit.devices.protocol import Peak, matmul_flops
from autofit.devices.types import CPU, DeviceFacts

_RESET_HIGH_WATER_MARK = "5"


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo`."""

    _fields_ = (("others", ctypes.c_uint * 8), ("free_bytes", ctypes.c_uint), ("trimmable", ctypes.c_uint))


class Cpu:
    kind = CPU.kind
    type = CPU

    def __init__(self, is_for_timing: bool = False) -> None:
        """The allocator that makes peaks repeat also slows large tensors. For timing, it stays as a user has it."""
        self._libc = ctypes.CDLL(None)
        self._libc.mallinfo.restype = _HeapStatistics
        if not is_for_timing:
            make_peaks_repeat()
        torch.backends.mkldnn.enabled = False  # After one failed allocation, oneDNN keeps failing.
        # MKL keeps its scratch buffers, which would count against whichever trial comes next.
        torch_library = ctypes.CDLL(torch._C.__file__)
        self._free_math_buffers = getattr(torch_library, "mkl_serv_free_buffers", lambda: None)
        self._soft_limit, self._hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        self._idle_data = 0
        self._idle_resident = 0
        self._set_aside = 0

    def describe(self) -> DeviceFacts:
        return DeviceFacts(
            kind=self.kind,
            name=host.processor_name(),
            available_bytes=host.available_bytes(),
            fp32_flops=matmul_flops(self, torch.float32, 512),
            half_flops=matmul_flops(self, torch.bfloat16, 256),
        )

    def settings(self) -> dict[str, str]:
        return {"MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD), "threads": str(torch.get_num_threads())}

    def start_counting(self) -> None:
        self.release()
        self._idle_data = self._data_in_use()
        self._idle_resident = _status("VmRSS")

    def set_aside(self, context_bytes: int) -> None:
        self._set_aside = context_bytes

    def cap(self, budget_bytes: int, paged_bytes: int = 0) -> None:
        # Holes that earlier trials left in the heap hold no pages, so they are not charged to this one.
        limit = self._idle_data + self._libc.mallinfo().free_bytes + budget_bytes - self._set_aside
        if self._hard_limit != resource.RLIM_INFINITY:
            limit = min(limit, self._hard_limit)
        # The soft limit only, so that it can be lifted.
        resource.setrlimit(resource.RLIMIT_DATA, (limit, self._hard_limit))

    def lift_cap(self) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (self._soft_limit, self._hard_limit))

    def intruder(self, budget_bytes: int) -> str | None:
        """The cap is the process's own, so no other process can make an allocation fail under it."""
        return None

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text(_RESET_HIGH_WATER_MARK)

    def peak(self) -> Peak:
        return Peak(self.peak_allocated(), context=self._set_aside)

    def peak_allocated(self) -> int:
        return max(_status("VmHWM") - self._idle_resident, 0)

    def release(self) -> int:
        gc.collect()
        self._free_math_buffers()
        self._libc.malloc_trim(0)
        return self._data_in_use() - self._idle_data

    def synchronize(self) -> None:
        """CPU operations have finished when they return."""

    def address_space(self) -> int:
        """Return the bytes that were taken since `start_counting`, touched or not."""
        return _status("VmData") - self._idle_data

    def _data_in_use(self) -> int:
        return _status("VmData") - int(self._libc.mallinfo().free_bytes)


def _status(field: str) -> int:
    """Return the bytes in a line of /proc/self/status, such as `VmRSS:  1234 kB`."""
    _, _, rest = Path("/proc/self/status").read_text().partition(f"{field}:")
    kibibytes = rest.split(maxsplit=1)[0]
    return int(kibibytes) * 1024
