"""Counting and choosing cards, in the user's process. CUDA is never started here: its context would stay on a card.

A card's number is CUDA's, among the visible cards. NVML orders them otherwise and sees them all, so UUIDs join the two.
"""

import os
import subprocess
import sys
from collections.abc import Sequence

from autofit.devices import nvml
from autofit.values import format_bytes

_PRINT_UUIDS = """
import torch
for number in range(torch.cuda.device_count()):
    print(f"GPU-{torch.cuda.get_device_properties(number).uuid}")
"""


def count_devices(device: str) -> tuple[int, str]:
    """How many there are from `device` on, and what they are."""
    if device.startswith("cuda") or (device == "auto" and nvml.has_cards()):
        cards = len(_visible_uuids())
        if cards or device != "auto":
            return max(cards - _numbers(device)[0], 0), "GPUs"
    return len(os.sched_getaffinity(0)), "CPU cores"


def choose_cards(device: str, processes: int, workers: int) -> tuple[str, tuple[str, ...]]:
    """A LocalRunner's device, and notes. Beyond what a user can type, it may list cards in order, as in cuda:2,0."""
    if device != "auto":
        note = f"The trials run on {device}. {_how_to_train(device, processes)}"
        return device, (note,) if _numbers(device)[0] else ()
    cards = nvml.read_cards()
    uuids = _visible_uuids() if len(cards) > 1 else []
    if len(uuids) <= processes or not set(uuids) <= set(cards):
        return device, ()
    seen = [cards[uuid] for uuid in uuids]
    by_room = sorted(range(len(seen)), key=lambda number: -seen[number].free_bytes)
    best = seen[by_room[0]]
    # Its like come next: an unlike card would stay idle as a worker, and set the pace as a rank.
    taken = sorted(by_room, key=lambda number: seen[number].name != best.name)[: processes * workers]
    chosen = f"cuda:{','.join(map(str, taken))}"
    more = f", and then cuda:{', cuda:'.join(map(str, taken[1:]))}" if taken[1:] else ""
    note = (
        f"Of {len(seen)} GPUs, device=auto took cuda:{taken[0]} ({best.name}), which has the most free memory "
        f"({format_bytes(best.free_bytes)}){more}. {_how_to_train(chosen, processes)}"
    )
    return chosen, (note,)


def visible_devices(device: str, cards: range) -> str:
    """The CUDA_VISIBLE_DEVICES that shows only `cards`, which count among those that `device` names or starts."""
    if device == "cpu":
        return ""
    numbers: Sequence[int] = _numbers(device)
    if len(numbers) == 1:
        numbers = range(numbers[0], numbers[0] + cards.stop)
    numbers = numbers[cards.start : cards.stop]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return ",".join(map(str, numbers))
    names = visible.split(",")
    return ",".join(names[number].strip() for number in numbers if number < len(names))


def _how_to_train(device: str, processes: int) -> str:
    variable = f"CUDA_VISIBLE_DEVICES={visible_devices(device, range(processes))}"
    return f"Training takes whichever cards are visible, so start it with {variable}"


def _numbers(device: str) -> list[int]:
    return [int(number or 0) for number in device.partition(":")[2].split(",")]


def _visible_uuids() -> list[str]:
    """In CUDA's order, which only CUDA knows. torch is asked in a process of its own."""
    asked = subprocess.run([sys.executable, "-P", "-c", _PRINT_UUIDS], capture_output=True, text=True, check=False)
    return [line for line in asked.stdout.splitlines() if line.startswith("GPU-")]
