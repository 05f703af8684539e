"""The cards that a plan predicts for: the catalogue, and cards that the user describes."""

import functools
import re
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import yaml

from autofit import values
from autofit.errors import nearest
from autofit.values import GIB, MIB

MAX_CARDS = 32
USUAL_HOST = 2.2
"""The `host_slowness` of the one server where Trainer's fixed cost was timed."""
HOST_RANGE = (3.0, 1.0)
"""The `host_slowness` that is assumed of a slow host, and of a fast one."""
_EXAMPLE = "my-card:memory=24GiB:bandwidth=900:tflops=120"
_RATES = {"bandwidth": ("bytes_per_second", 1e9), "tflops": ("half_flops", 1e12), "fp32_tflops": ("fp32_flops", 1e12)}
"""For each rate that a user can give: the field of `Gpu`, and the unit that it is given in."""
_FIGURES = ("memory", *_RATES, "bf16", "host")
_SPELLINGS = {
    "a100": "a100-80gb",
    "h100-sxm": "h100",
    "h100-80gb": "h100",
    "v100-16gb": "v100",
    "b200-sxm": "b200",
    "hgx-b200": "b200",
}
# "PRO" or "Blackwell" is what tells it from the older cards that are numbered 6000.
_RTX_PRO_6000 = r"(rtx-?)?(pro-?6000|6000-?pro|6000(?=-blackwell))(-blackwell)?(-workstation(-edition)?)?"
# Names so close to a catalogue card's that "did you mean" would lead to the wrong card.
_LOOKALIKES = {
    "a10g": "The A10G is a different card from the a10.",
    "l40": "The L40 is a different card from the l4 and the l40s.",
    "gb200": "The GB200's GPU is a different card from the b200.",
    "rtx-?a?6000(-ada.*)?": "Several cards are numbered 6000. The 96 GB Blackwell one is rtx-pro-6000.",
    ".*6000.*(max-?q|server).*": "rtx-pro-6000 is the 600 W Workstation Edition, which has the same memory.",
}


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str
    memory_bytes: int
    """What CUDA reports as the total, which is less than the figure on the box."""
    bytes_per_second: float
    half_flops: float
    """The dense rate with sums in fp32, as training uses it."""
    fp32_flops: float
    capability: float = 8.0
    sustained: float = 0.75
    """The share of `half_flops` that large matrix products keep up."""
    context_bytes: int = 500 * MIB
    host_slowness: float = USUAL_HOST
    """How many times longer than a fast desktop the machine around the card takes to launch a kernel."""
    knows_host: bool = False
    """Whether `host_slowness` was given or measured, and so needs no range."""
    source: str = "described by the user"

    @property
    def supports_bf16(self) -> bool:
        return self.capability >= 8


@functools.cache
def gpu_catalogue() -> dict[str, Gpu]:
    """Return the known cards by name, from the least memory to the most."""
    entries = yaml.safe_load(resources.files(__package__).joinpath("gpus.yaml").read_text("utf-8"))
    return {
        name: Gpu(
            name=name,
            memory_bytes=int(entry["memory_gib"] * GIB),
            bytes_per_second=entry["bandwidth"] * 1e9,
            half_flops=entry["tflops"] * 1e12,
            fp32_flops=entry["fp32_tflops"] * 1e12,
            capability=entry["capability"],
            sustained=entry["sustained"],
            context_bytes=entry["context_mib"] * MIB,
            source=entry["source"],
        )
        for name, entry in entries.items()
    }


def read_gpus(key: str, value: object) -> tuple[Gpu, ...]:
    given = values.items(key, value)
    if len(given) > MAX_CARDS:
        values.refuse(key, f"{given[0]},...", f"names {len(given)} cards. Give up to {MAX_CARDS}.")
    read = [each if isinstance(each, Gpu) else _read_gpu(key, each) for each in given]
    gpus = tuple(dict.fromkeys(read))
    if len({gpu.name for gpu in gpus}) < len(gpus):
        values.refuse(key, value, "gives one name to two different cards. Rename one.")
    return gpus


def card_name(typed: str) -> str:
    """Return the name as the catalogue spells it, so that "GeForce RTX 4090" and "4090" are both rtx-4090."""
    name = re.sub(r"[\s_]+", "-", typed.strip().lower())
    name = re.sub(r"^(nvidia-|geforce-|tesla-)+", "", name)
    name = re.sub(r"^(rtx-?)?(?=\d{4}$)", "rtx-", name)
    if re.fullmatch(_RTX_PRO_6000, name):
        return "rtx-pro-6000"
    return _SPELLINGS.get(name, name)


def _read_gpu(key: str, value: object) -> Gpu:
    """Read a catalogue card's name, or a name with figures, as in `_EXAMPLE`."""
    typed, *pairs = values.text(key, value).split(":")
    name = card_name(typed)
    known = gpu_catalogue().get(name)
    if not pairs:
        if known is None:
            advice = f"It has {', '.join(gpu_catalogue())}. Describe another as in {key}={_EXAMPLE}."
            values.refuse(key, value, f"is not in the catalogue. {_hint(key, name)}{advice}")
        return known
    if not re.fullmatch(r"[a-z0-9][a-z0-9.+-]{0,23}", name):
        values.refuse(key, value, f"needs a name of up to 24 letters, digits and dashes first, as in {key}={_EXAMPLE}.")
    figures = _read_figures(key, value, pairs)
    if known:
        return replace(known, source=f"changed by the user from: {known.source}", **figures)
    if not {"memory_bytes", "bytes_per_second", "half_flops"} <= figures.keys():
        values.refuse(key, value, f"needs memory, bandwidth in GB/s and dense 16-bit tflops, as in {key}={_EXAMPLE}.")
    figures.setdefault("fp32_flops", figures["half_flops"] / 8)
    return Gpu(name=name, **figures)


def _hint(key: str, name: str) -> str:
    """Return a sentence about the card that an unknown name resembles, or nothing."""
    for pattern, why in _LOOKALIKES.items():
        if re.fullmatch(pattern, name):
            return f"{why} "
    if close := nearest(name, gpu_catalogue()):
        return f"Did you mean {key}={close}? "
    return ""


def _read_figures(key: str, value: object, pairs: list[str]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for pair in pairs:
        figure, _, amount = (part.strip() for part in pair.lower().partition("="))
        if figure == "memory":
            figures["memory_bytes"] = values.size(figure, amount)
        elif figure == "bf16":
            figures["capability"] = 8.0 if values.boolean(figure, amount) else 7.0
        elif figure == "host":
            figures["host_slowness"] = values.number_below(100, 2)(figure, amount)
            figures["knows_host"] = True
        elif figure in _RATES:
            field, unit = _RATES[figure]
            figures[field] = unit * values.number_below(10**6, 900)(figure, amount.removesuffix("gb/s"))
            if figures[field] < unit / 100:
                values.refuse(figure, amount, f"is too small for a GPU. Try {key}={_EXAMPLE}.")
        else:
            values.refuse(key, value, f"has no figure `{figure[:40]}`. It takes {', '.join(_FIGURES)}.")
    return figures
