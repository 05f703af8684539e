"""Between a catalogue card and the facts that a search has about its device."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from autofit.devices.gpus import Gpu, gpu_catalogue
from autofit.devices.types import CPU, CUDA, DeviceFacts, DeviceType


class Family(NamedTuple):
    """Devices that agree on this run the same kernels, so they share their traces."""

    is_gpu: bool
    has_flash: bool


def family_of(gpu: Gpu | None) -> Family:
    return Family(gpu is not None, gpu is not None and gpu.supports_bf16)


def device_type_of(gpu: Gpu | None) -> DeviceType:
    return CPU if gpu is None else CUDA


def device_like(gpu: Gpu, packages: frozenset[str] = frozenset()) -> DeviceFacts:
    return DeviceFacts(
        kind="cuda",
        name=gpu.name,
        available_bytes=gpu.memory_bytes,
        context_bytes=gpu.context_bytes,
        supports_bf16=gpu.supports_bf16,
        fp32_flops=gpu.fp32_flops,
        half_flops=gpu.sustained * gpu.half_flops,
        packages=packages,
    )


def catalogued_as(device_name: str) -> Gpu | None:
    """By the name that CUDA gives it."""
    words = set(re.split(r"[\s-]+", device_name.lower()))
    known = [gpu for name, gpu in gpu_catalogue().items() if set(name.split("-")) <= words]
    is_variant = words & {"mig", "laptop", "ti", "nvl", "max", "server", "d"}
    return None if is_variant else max(known, key=lambda gpu: len(gpu.name), default=None)


def gpu_like(device: DeviceFacts) -> Gpu | None:
    """This machine's card: the catalogue's speeds if it is there, or else its own timed ones. None for a CPU."""
    if not device.type.is_gpu:
        return None
    own: dict[str, Any] = {"memory_bytes": device.available_bytes, "context_bytes": device.context_bytes}
    if known := catalogued_as(device.name):
        return replace(known, **own)
    return Gpu(
        name=device.name,
        bytes_per_second=device.half_flops / 150,  # The catalogue's cards do 60 to 300 flops for each byte.
        half_flops=device.half_flops,
        fp32_flops=device.fp32_flops,
        capability=8.0 if device.supports_bf16 else 7.0,
        sustained=0.9,
        source="timed on this machine",
        **own,
    )
