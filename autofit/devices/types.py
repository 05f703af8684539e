"""What each type of device can do, and what a worker finds out about the one that it has. It imports no torch.

Code outside this package reads these values. It never asks which device it has.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from autofit.values import MIB

Feature = Literal[
    "flash-attention",
    "triton",  # Liger's kernels, and the low-memory losses of other frameworks.
    "fp16-autocast",
    "expandable-segments",
    "offload",  # Checkpoints can wait in the host's memory.
    "paging",  # bitsandbytes' paged optimizers really page.
    "foreach",  # An unfused torch optimizer updates all tensors at once, with temporaries for all.
    "quick-compile",  # torch.compile takes less time than a trial.
    "fsdp",  # A stock Trainer shards when it is asked to.
]
"""Something that training can use on some devices only."""


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Rough figures for the formula that orders the trials."""

    bytes_per_second: float | None
    """The memory's bandwidth. None means that it grows with the rate of arithmetic, by `elementwise_flops`."""
    elementwise_flops: int
    """Elementwise work is bound by bandwidth. An entry is counted as the operations that would take as long."""
    is_faster_in_half: bool
    """Whether half precision computes faster than fp32."""
    bitsandbytes_slowness: int
    """How many times longer its optimizers take than torch's fused one."""
    bitsandbytes_copies: int
    """The fp32 copies that its optimizers make to update an fp32 tensor with 32-bit state. Others take more."""
    link_bytes_per_second: float
    """The rate at which ranks exchange gradients, without NVLink."""
    communication_bytes: int
    """What a rank holds in buffers for that. NCCL's is assumed: it grows with the peers and the kind of link."""


@dataclass(frozen=True, kw_only=True)
class DeviceType:
    # Selecting it.
    kind: str
    """torch's name for it."""
    setting: str
    """The `device=` that repeats a search on this type of device."""
    trainer_arguments: Mapping[str, Any] = field(hash=False)
    """The TrainingArguments fields that make Trainer use it."""
    ray_resource: str
    is_fallback: bool
    """`device=auto` takes it only for want of another, and it suits only small models."""

    features: frozenset[Feature]

    # Its memory.
    has_own_memory: bool
    """Each rank has memory apart from the host's, so the data and the other ranks take none of its budget."""
    margin_bytes: int
    """By how much a peak moves of itself. CUDA's context grows as kernels load, so the cap keeps this back for it."""
    fragmentation: float
    """The share of a budget that is usually lost to gaps between tensors."""
    context_part: str
    """The field of a breakdown that counts the context: what a job holds beside its tensors."""
    context_purpose: str
    """What the context is held for, in words."""
    context_grows: bool
    """The context grows by the kernels of each precision that has run."""
    peak_variable: str
    """The environment variable, as NAME=VALUE, that a user's run needs to keep to a measured peak. It may be empty."""

    # Its speed.
    times_under_cap: bool
    """A trial that measures memory gives a true speed too. Otherwise the speed takes a retiming, in another worker."""
    speed_repeats: bool
    """A speed measured on another day is comparable with today's."""
    overlap: int
    """The norm that joins launching and computing. A GPU computes while its host launches, so the longer one counts."""
    worker_start_seconds: float
    """About how long a fresh worker takes to get ready, before it loads a model."""
    costs: Costs

    def supports(self, feature: Feature | None) -> bool:
        """Return whether training can use the feature here. Every device supports None."""
        return feature is None or feature in self.features

    def torch_device(self, card: int) -> str:
        """Return torch's name for the device of the rank that was given this card."""
        return f"{self.kind}:{card}" if self.has_own_memory else self.kind

    @property
    def trials_per_candidate(self) -> int:
        """How many trials it takes to learn both a candidate's peak and its speed."""
        return 1 if self.times_under_cap else 2


CPU = DeviceType(
    kind="cpu",
    setting="cpu",
    trainer_arguments={"use_cpu": True},
    ray_resource="CPU",
    is_fallback=True,
    features=frozenset(),
    has_own_memory=False,
    margin_bytes=8 * MIB,
    fragmentation=0.0,
    context_part="data_bytes",
    context_purpose="the tokenizer and the data",
    context_grows=False,
    peak_variable="MALLOC_MMAP_THRESHOLD_=131072",
    times_under_cap=False,
    speed_repeats=False,
    overlap=1,
    worker_start_seconds=1.0,
    costs=Costs(
        bytes_per_second=5e9,
        elementwise_flops=40,
        is_faster_in_half=False,
        bitsandbytes_slowness=20,
        bitsandbytes_copies=3,
        link_bytes_per_second=1e9,
        communication_bytes=0,
    ),
)
CUDA = DeviceType(
    kind="cuda",
    setting="auto",
    trainer_arguments={},
    ray_resource="GPU",
    is_fallback=False,
    features=frozenset(get_args(Feature)),
    has_own_memory=True,
    margin_bytes=64 * MIB,
    fragmentation=0.02,
    context_part="context_bytes",
    context_purpose="CUDA itself",
    context_grows=True,
    peak_variable="",
    times_under_cap=True,
    speed_repeats=True,
    overlap=4,
    worker_start_seconds=8.0,
    costs=Costs(
        bytes_per_second=None,
        elementwise_flops=250,
        is_faster_in_half=True,
        bitsandbytes_slowness=2,
        bitsandbytes_copies=0,
        link_bytes_per_second=12e9,
        communication_bytes=512 * MIB,
    ),
)
DEVICE_TYPES = {each.kind: each for each in (CPU, CUDA)}


def type_of(kind: str) -> DeviceType:
    """Return the type of the device that torch calls `kind`. Any other, such as meta, can do no more than a CPU."""
    return DEVICE_TYPES.get(kind, CPU)


def expected_type(setting: str, *, has_cards: bool = True) -> DeviceType:
    """Return the type that `device=` asks for, before any worker has looked. `auto` takes a card if there is one."""
    if setting == "auto":
        return CUDA if has_cards else CPU
    return CPU if setting == CPU.kind else CUDA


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
    """What is free of the host's memory, beside a card."""
    ranks_on_host: int | None = None
    """How many of a job's ranks share one host. None means all."""
    disk_bytes: int | None = None
    """What is free on the disk where a confirmation saves."""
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
    """The packages that knobs need and that are installed."""

    @property
    def type(self) -> DeviceType:
        return DEVICE_TYPES[self.kind]

    @property
    def has_flash(self) -> bool:
        """Whether it runs flash kernels, which came with Ampere, as bf16 did."""
        return self.type.supports("flash-attention") and self.supports_bf16

    @property
    def bytes_per_second(self) -> float:
        """A rough figure for the memory's bandwidth."""
        costs = self.type.costs
        return costs.bytes_per_second or self.half_flops / costs.elementwise_flops

    def fuses_grouped_attention(self, *, in_fp32: bool) -> bool:
        """Return whether sdpa has a fused kernel for grouped keys, and so need not keep the attention scores.

        A CPU's one kernel takes everything. On CUDA only the flash kernel does, and that needs half precision.
        """
        return self.type is CPU or (self.has_flash and not in_fp32)
