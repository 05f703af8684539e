"""What differs between a CPU and a CUDA card, and what a worker finds out about one. It imports no torch."""

from dataclasses import dataclass

from autofit.values import MIB


@dataclass(frozen=True, kw_only=True)
class DeviceType:
    is_gpu: bool
    """It has memory of its own, apart from the host's, and can page state out of it."""
    margin_bytes: int
    """By how much a peak moves of itself. CUDA's context grows as kernels load, so the cap keeps this back for it."""
    fragmentation: float
    """The share of a budget that is usually lost to gaps between tensors."""
    context_part: str
    """Where a breakdown counts what a job holds beside its tensors."""
    overlap: int
    """The norm that joins launching and computing. A GPU computes while its host launches, so the longer one counts."""
    worker_start_seconds: float
    """About how long a fresh worker takes to get ready, before it loads a model."""


CPU = DeviceType(
    is_gpu=False,
    margin_bytes=8 * MIB,
    fragmentation=0.0,
    context_part="data_bytes",
    overlap=1,
    worker_start_seconds=1.0,
)
CUDA = DeviceType(
    is_gpu=True,
    margin_bytes=64 * MIB,
    fragmentation=0.02,
    context_part="context_bytes",
    overlap=4,
    worker_start_seconds=8.0,
)
DEVICE_TYPES = {"cpu": CPU, "cuda": CUDA}
"""By torch's name for each."""


@dataclass(frozen=True, kw_only=True)
class DeviceFacts:
    kind: str
    """cpu or cuda."""
    name: str
    available_bytes: int
    """The most that a job started now can hold, its CUDA context included."""
    context_bytes: int = 0
    """What a job holds beside its tensors: CUDA's context or, on a CPU, the tokenizer and the data."""
    host_bytes: int | None = None
    disk_bytes: int | None = None
    """What is free of the host's memory beside a card, and of the disk where a confirmation saves."""
    others_bytes: int = 0
    """What other processes hold on the card."""
    other_processes: str = ""
    supports_bf16: bool = True
    has_cudnn_attention: bool = False
    """Whether sdpa may choose cuDNN's kernel by itself, as it does from Hopper on."""
    fp32_flops: float
    half_flops: float
    """Both rates come from one timed matrix product. They order the trials and are never reported."""
    packages: frozenset[str] = frozenset()
    """Those that are installed, of the ones that knobs need."""

    @property
    def type(self) -> DeviceType:
        return DEVICE_TYPES[self.kind]

    @property
    def has_flash(self) -> bool:
        """Flash kernels came with Ampere, as bf16 did."""
        return self.type.is_gpu and self.supports_bf16
