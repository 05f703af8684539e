"""Counting and choosing cards, in the user's process. CUDA is never started here: its context would stay on a card.

A card's number is CUDA's, among the visible cards. NVML orders them otherwise and sees them all, so UUIDs join the two.
"""

import os
import subprocess
import sys
from collections.abc import Sequence

from autofit.devices import nvml
from autofit.devices.types import CUDA, expected_type
from autofit.values import format_bytes

_PRINT_UUIDS = """
import torch
for number in range(torch.cuda.device_count()):
    print(f"GPU-{torch.cuda.get_device_properties(number).uuid}")
"""


def may_use_cards(device: str) -> bool:
    return expected_type(device) is CUDA


def count_devices(device: str) -> tuple[int, str]:
    """Return how many devices there are, from the one that `device` names onward, and what they are called."""
    if device.startswith("cuda") or (device == "auto" and nvml.has_cards()):
        cards = len(_visible_uuids())
        if cards or device != "auto":
            first = _numbers(device)[0]
            return max(cards - first, 0), "GPUs"
    return len(os.sched_getaffinity(0)), "CPU cores"


def choose_cards(device: str, processes: int, workers: int) -> tuple[str, tuple[str, ...]]:
    """Return the `device` for a LocalRunner, and notes on the choice. `auto` takes the cards with the most room.

    Unlike what a user can type, the result may list several cards in order, as in cuda:2,0.
    """
    if device != "auto":
        if _numbers(device)[0] == 0:
            return device, ()
        return device, (f"The trials run on {device}. {_how_to_train(device, processes)}",)

    by_uuid = nvml.read_cards()
    uuids = _visible_uuids() if len(by_uuid) > 1 else []
    if len(uuids) <= processes or not set(uuids) <= set(by_uuid):
        return device, ()
    cards = [by_uuid[uuid] for uuid in uuids]
    by_room = sorted(range(len(cards)), key=lambda number: -cards[number].free_bytes)
    best = cards[by_room[0]]
    # Cards of its model come next: another would stay idle as a worker, and set the pace as a rank.
    by_likeness = sorted(by_room, key=lambda number: cards[number].name != best.name)
    taken = by_likeness[: processes * workers]

    chosen = f"cuda:{','.join(map(str, taken))}"
    first, *others = (f"cuda:{number}" for number in taken)
    note = (
        f"Of {len(cards)} GPUs, device=auto took {first} ({best.name}), which has the most free memory "
        f"({format_bytes(best.free_bytes)})"
    )
    if others:
        note += f", and then {', '.join(others)}"
    return chosen, (f"{note}. {_how_to_train(chosen, processes)}",)


def visible_devices(device: str, cards: range) -> str:
    """Return the CUDA_VISIBLE_DEVICES that shows only `cards`.

    They are positions in the list that `device` gives. A single number, as in cuda:1, stands for 1, 2, 3 and so on.
    """
    if not may_use_cards(device):
        return ""
    numbers: Sequence[int] = _numbers(device)
    if len(numbers) == 1:
        numbers = range(numbers[0], numbers[0] + cards.stop)
    numbers = numbers[cards.start : cards.stop]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return ",".join(map(str, numbers))
    names = visible.split(",")
    return ",".join(names[number].strip() for number in numbers if number < len(names))


def _how_to_train(device: str, processes: int) -> str:
    variable = f"CUDA_VISIBLE_DEVICES={visible_devices(device, range(processes))}"
    return f"Training takes whichever cards are visible, so start it with {variable}"


def _numbers(device: str) -> list[int]:
    """Return the cards' numbers in a name such as cuda:2,0. With none, it means card 0."""
    _, _, listed = device.partition(":")
    return [int(number or 0) for number in listed.split(",")]


def _visible_uuids() -> list[str]:
    """Return the visible cards in CUDA's order. Only CUDA knows it, so torch is asked in a process of its own."""
    asked = subprocess.run([sys.executable, "-P", "-c", _PRINT_UUIDS], capture_output=True, text=True, check=False)
    return [line for line in asked.stdout.splitlines() if line.startswith("GPU-")]
