"""The workloads of recovery.py, and the seeded runs that are drawn from them."""

import dataclasses
import random
from dataclasses import dataclass, field
from typing import Literal

STEPS, BATCH = 4, 8
"""A run's steps, and each process's rows in a step."""
Surprise = Literal["memory taken", "longer rows", "layers thaw", "large evaluation", "one rank squeezed"]
_ON_ONE_PROCESS: tuple[Surprise, ...] = ("memory taken", "longer rows", "layers thaw", "large evaluation")
_FIXED = {"batching": "fixed"}
_FLAT = {"batching": "flat", "share_prefixes": False}


@dataclass(frozen=True, kw_only=True)
class Workload:
    trainer: Literal["stock", "sft", "dpo", "reward", "own-loss", "own-step", "classifier"]
    method: Literal["full", "lora", "qlora", "lisa"]
    micro_batch: int = BATCH
    """The script's own."""
    knobs: dict[str, object] = field(default_factory=_FIXED.copy)
    """What its tuning pins, so that the winner is of a known kind."""
    processes: int = 1

    @property
    def surprises(self) -> tuple[Surprise, ...]:
        if self.processes > 1:
            return ("one rank squeezed",)
        if self.method == "lisa":  # Its own draws decide which layers train.
            return tuple(each for each in _ON_ONE_PROCESS if each != "layers thaw")
        return _ON_ONE_PROCESS


WORKLOADS = {
    "stock": Workload(trainer="stock", method="full", micro_batch=4, knobs=_FIXED | {"micro_batch": 4}),
    "own-loss": Workload(trainer="own-loss", method="full"),
    "stock-flat": Workload(trainer="stock", method="lora", micro_batch=4, knobs=_FLAT | {"lora_forward": "lean"}),
    "stock-lisa": Workload(trainer="stock", method="lisa", knobs=_FIXED | {"micro_batch": 8, "loss": "chunked"}),
    "stock-qlora": Workload(trainer="stock", method="qlora", knobs=_FIXED | {"micro_batch": 4}),
    "sft-sorted": Workload(trainer="sft", method="lora", knobs={"batching": "sorted"}),
    "sft-shared": Workload(trainer="sft", method="full", knobs=_FLAT | {"share_prefixes": True}),
    "dpo": Workload(trainer="dpo", method="lora", knobs=_FIXED | {"micro_batch": 8, "precompute_ref_log_probs": False}),
    "reward": Workload(trainer="reward", method="full", micro_batch=4, knobs=_FIXED | {"micro_batch": 4}),
    "own-step": Workload(trainer="own-step", method="lora", micro_batch=4),
    "classifier": Workload(trainer="classifier", method="full", knobs=_FIXED | {"micro_batch": 8}),
    "two-ranks": Workload(
        trainer="stock", method="full", micro_batch=4, knobs=_FIXED | {"micro_batch": 4}, processes=2
    ),
    "two-ranks-flat": Workload(trainer="stock", method="lora", knobs=_FLAT, processes=2),
}


@dataclass(frozen=True, kw_only=True)
class Run:
    workload: str
    surprise: Surprise
    number: int = 0
    seed: int = 0
    """For the weights and the rows."""
    step: int = 3
    """Where the surprise comes, counted from 1."""
    lasts: int = 1
    """For how many steps memory is taken."""
    rank: int = 0
    """The one that has the cap."""
    room: float = 1
    """Where the cap lies, from what the safest setting needs (0) to what the winner needs (1)."""
    steps: int = STEPS

    @property
    def pair(self) -> tuple[str, Surprise]:
        return self.workload, self.surprise

    @property
    def takes_memory(self) -> bool:
        """Whether the cap is itself the surprise. Any other run has its cap from first to last."""
        return self.surprise in ("memory taken", "one rank squeezed")


def workloads_on(device: str) -> list[str]:
    """The benchmark has one card, so only a CPU runs two ranks."""
    return [name for name, workload in WORKLOADS.items() if device == "cpu" or workload.processes == 1]


def draw_runs(count: int, seed: int, workloads: list[str]) -> list[Run]:
    """Go round every pair of a workload and a surprise. A run depends only on the seed, its number and its pair."""
    pairs = []
    for name in workloads:
        workload = WORKLOADS[name]
        turns = 3 if workload.processes > 1 else 1  # Two ranks have only one surprise.
        pairs += [Run(workload=name, surprise=surprise) for surprise in workload.surprises * turns]
    runs = []
    for number in range(count):
        draw = random.Random(f"{seed}:{number}")
        pair = pairs[number % len(pairs)]
        drawn = {"seed": draw.randrange(2**31), "step": draw.randint(2, STEPS - 1), "lasts": draw.randint(1, 2)}
        drawn |= {"room": draw.uniform(0.05, 0.95), "rank": draw.randrange(WORKLOADS[pair.workload].processes)}
        runs.append(dataclasses.replace(pair, number=number, **drawn))
    return runs
