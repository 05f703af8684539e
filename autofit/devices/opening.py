"""Opening a device, in a worker."""

import torch

from autofit.devices.cpu import Cpu
from autofit.devices.cuda import Cuda
from autofit.devices.protocol import Device
from autofit.devices.types import CPU, CUDA
from autofit.errors import BadInput


def find_kind(setting: str) -> str:
    """Return the kind of device that `device=` comes to on this machine. Refuse a card that is not there."""
    if setting == CPU.setting:
        return CPU.kind
    if torch.cuda.is_available():
        return CUDA.kind
    if setting.startswith(CUDA.kind):
        cause = "no such GPU is visible" if torch.backends.cuda.is_built() else "this torch is built without CUDA"
        raise BadInput(f"device={setting}, but {cause}. Check `nvidia-smi`, or use device=cpu.")
    return CPU.kind


def open_device(kind: str, card: int = 0, *, is_for_timing: bool = False) -> Device:
    """`is_for_timing` gives up a repeatable peak for a true speed, on a device that cannot have both."""
    if kind == CUDA.kind:
        return Cuda(card)
    return Cpu(is_for_timing=is_for_timing)
