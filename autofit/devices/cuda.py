"""A CUDA card, in a worker. A worker sees only the cards that it measures, so Trainer never uses DataParallel."""

import gc
import sys

import torch

from autofit.devices import host, nvml
from autofit.devices.own_process import cuda_settings
from autofit.devices.protocol import Peak, matmul_flops
from autofit.devices.ranks import rank_count
from autofit.devices.types import CUDA, DeviceFacts
from autofit.errors import AutofitError, BadInput
from autofit.values import GIB, format_bytes

_LARGEST_CONTEXT_GROWTH = GIB
_CUDNN_ATTENTION_MAJORS = (9, 10)
"""The compute capabilities on which sdpa prefers cuDNN, by `check_prefer_cudnn_attention` in torch's sdp_utils.cpp."""


class Cuda:
    kind = CUDA.kind
    type = CUDA

    def __init__(self, card: int = 0) -> None:
        if torch.version.hip:
            raise BadInput(
                "This torch is built for ROCm, and autofit measures NVIDIA cards only. Use device=cpu, or `plan`."
            )
        # CUDA reports the card's use as one figure. What was there before our context belongs to others.
        before = nvml.read_cards()
        try:
            torch.cuda.set_device(card)
            torch.zeros(1, device="cuda")
        except RuntimeError as error:
            holders = ", ".join(each.processes for each in before.values() if each.processes)
            if holders and "out of memory" in str(error):
                raise AutofitError(f"The card is full: other processes hold it ({holders}).") from None
            raise
        self._card = torch.cuda.get_device_properties(card)
        self._uuid = f"GPU-{self._card.uuid}"
        # Unknown on MIG. Then all that is in use counts as context, which errs on the safe side.
        found = before.get(self._uuid)
        self._others_bytes = found.used_bytes if found else 0
        self._other_processes = found.processes if found else ""
        self._context_bytes = 0

    def describe(self) -> DeviceFacts:
        supports_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        size = 4096 if _free_bytes() > GIB else 512
        fp32_flops = matmul_flops(self, torch.float32, size)
        half_flops = matmul_flops(self, torch.bfloat16 if supports_bf16 else torch.float16, size)
        self.start_counting()
        return DeviceFacts(
            kind=self.kind,
            name=self._card.name,
            available_bytes=_free_bytes() + torch.cuda.memory_reserved() + self._context_bytes,
            context_bytes=self._context_bytes,
            host_bytes=host.available_bytes(),
            others_bytes=self._others_bytes,
            other_processes=self._other_processes,
            supports_bf16=supports_bf16,
            has_cudnn_attention=self._card.major in _CUDNN_ATTENTION_MAJORS,
            fp32_flops=fp32_flops,
            half_flops=half_flops,
        )

    def settings(self) -> dict[str, str]:
        return cuda_settings()

    def start_counting(self) -> None:
        self.release()
        self._context_bytes = self._context_now()

    def set_aside(self, context_bytes: int) -> None:
        """A CUDA worker has a context of its own, which is counted already."""

    def cap(self, budget_bytes: int, paged_bytes: int = 0) -> None:
        free, total = torch.cuda.mem_get_info()
        # The fraction caps reserved memory alone, and is a share of the whole card. Staying within what is
        # really free keeps WSL2 from spilling to the host, and keeps paged state from ever having to page.
        allowed = min(budget_bytes - self._context_now(), free + torch.cuda.memory_reserved())
        allowed -= paged_bytes + CUDA.margin_bytes
        if allowed <= torch.cuda.memory_reserved():
            raise torch.OutOfMemoryError("CUDA out of memory. The context and the paged state leave no room.")
        torch.cuda.set_per_process_memory_fraction(min(allowed / total, 1.0))

    def lift_cap(self) -> None:
        torch.cuda.set_per_process_memory_fraction(1.0)

    def intruder(self, budget_bytes: int) -> str | None:
        ours = torch.cuda.memory_reserved() + _paged_bytes() + self._context_now()
        missing = budget_bytes - _free_bytes() - ours
        if missing <= CUDA.margin_bytes:
            return None
        found = nvml.read_cards().get(self._uuid)
        holders = found.processes if found and found.processes else "unknown"
        return f"another process has taken {format_bytes(missing)} of the budget. On the card: {holders}"

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()

    def peak(self) -> Peak:
        stats = torch.cuda.memory_stats()
        return Peak(
            allocated=stats["allocated_bytes.all.peak"],
            reserved=stats["reserved_bytes.all.peak"],
            context=self._context_now(),
            paged=_paged_bytes(),
            retries=stats["num_alloc_retries"],
        )

    def peak_allocated(self) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"])

    def release(self) -> int:
        gc.collect()
        torch.cuda.synchronize()
        # cuBLAS keeps a workspace for each thread, and it would pin whichever segment it was cut from.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        # That leaves the host memory that offloaded checkpoints pinned. torch 2.11 has no public name for this.
        torch._C._host_emptyCache()
        return int(torch.cuda.memory_allocated())

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def _context_now(self) -> int:
        """Return the context's bytes. It grows as kernels load, and never shrinks, even if another process leaves."""
        free, total = torch.cuda.mem_get_info()
        outside = total - free - self._others_bytes - torch.cuda.memory_reserved() - _paged_bytes()
        # So large a jump means that someone has joined us, except in a group, where it can be NCCL's buffers.
        has_jumped = self._context_bytes != 0 and outside > self._context_bytes + _LARGEST_CONTEXT_GROWTH
        if has_jumped and rank_count() == 1:
            self._others_bytes += outside - self._context_bytes
            return self._context_bytes
        return max(outside, self._context_bytes)


def _free_bytes() -> int:
    free, _ = torch.cuda.mem_get_info()
    return free


def _paged_bytes() -> int:
    """Return the managed memory that bitsandbytes holds, which torch's allocator neither sees nor caps."""
    functional = sys.modules.get("bitsandbytes.functional")
    if functional is None:
        return 0
    return sum(tensor.nbytes for tensor in functional.GlobalPageManager.get_instance().paged_tensors)
