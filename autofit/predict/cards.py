"""Between a catalogue card and the facts that a search has about its device."""

import re
from dataclasses import replace
from typing import NamedTuple

from autofit.devices.gpus import Gpu, gpu_catalogue
from autofit.devices.types import CPU, CUDA, DeviceFacts, DeviceType

_VARIANTS = {"mig", "laptop", "ti", "nvl", "max", "server", "d"}
"""Words that make a card another than the catalogue's of that name."""


class Family(NamedTuple):
    """Devices that agree on this run the same kernels, so they share their traces."""

    is_imitated: bool
    """A trace runs on the CPU, so rules stand in for a card's kernels."""
    has_flash: bool


def family_of(gpu: Gpu | None) -> Family:
    if gpu is None:
        return Family(is_imitated=False, has_flash=False)
    return Family(is_imitated=True, has_flash=gpu.supports_bf16)


def device_type_of(gpu: Gpu | None) -> DeviceType:
    return CPU if gpu is None else CUDA


def device_like(gpu: Gpu, packages: frozenset[str] = frozenset()) -> DeviceFacts:
    return DeviceFacts(
        kind=CUDA.kind,
        name=gpu.name,
        available_bytes=gpu.memory_bytes,
        context_bytes=gpu.context_bytes,
        supports_bf16=gpu.supports_bf16,
        fp32_flops=gpu.fp32_flops,
        half_flops=gpu.sustained * gpu.half_flops,
        packages=packages,
    )


def catalogued_as(device_name: str) -> Gpu | None:
    """Return the catalogue's card, given the name that CUDA has for it."""
    words = set(re.split(r"[\s-]+", device_name.lower()))
    if words & _VARIANTS:
        return None
    known = [gpu for name, gpu in gpu_catalogue().items() if set(name.split("-")) <= words]
    return max(known, key=lambda gpu: len(gpu.name), default=None)


def gpu_like(device: DeviceFacts) -> Gpu | None:
    """Describe this machine's card, with the catalogue's speeds or else its own timed ones. A CPU gives None."""
    if not device.type.has_own_memory:
        return None
    if known := catalogued_as(device.name):
        return replace(known, memory_bytes=device.available_bytes, context_bytes=device.context_bytes)
    return Gpu(
        name=device.name,
        bytes_per_second=device.half_flops / 150,  # The catalogue's cards do 60 to 300 flops for each byte.
        half_flops=device.half_flops,
        fp32_flops=device.fp32_flops,
        capability=8.0 if device.supports_bf16 else 7.0,
        sustained=0.9,
        source="timed on this machine",
        memory_bytes=device.available_bytes,
        context_bytes=device.context_bytes,
    )
