"""The optimizer, and what its state weighs."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from autofit.spec.knobs.knob import Candidate, Effect, Knob, Option, Rule, SearchContext, Workload

SMALLEST_8BIT, SMALLEST_PAGED = 4096, 100_000
"""In elements. bitsandbytes keeps the state of smaller tensors in 32 bits, and in torch's allocator."""
_STATES = {"sgd": 0, "adafactor": 0, "lomo": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}


class Optimizer(NamedTuple):
    states: int
    """Tensors as large as the weight that it keeps for each weight. Adam has two."""
    bits: int | None
    """Of each entry. None where they have the weight's own dtype."""
    is_bitsandbytes: bool
    is_paged: bool
    is_fused: bool

    def entry_bytes(self, weight_bytes: float, is_embedding: bool = False) -> float:
        """Trainer has bitsandbytes keep the embeddings' state in 32 bits."""
        return 4 if is_embedding and self.is_bitsandbytes else self.bits / 8 if self.bits else weight_bytes


@functools.cache
def optimizer_named(name: str) -> Optimizer:
    """Any of Trainer's, since a user's own script is not limited to those that are searched."""
    words = set(name.split("_"))
    is_bitsandbytes = bool(words & {"paged", "bnb", "lion", "ademamix"}) or name == "adamw_8bit"
    bits = 8 if "8bit" in words else 4 if "4bit" in words else 32 if is_bitsandbytes else None
    states = next((count for family, count in _STATES.items() if family in words), 2)
    return Optimizer(states, bits, is_bitsandbytes, is_paged="paged" in words, is_fused="fused" in words)


class Optim(Knob):
    """the optimizer, by Trainer's name for it"""

    name, is_tuned, speed_spread, shapes_gradient = "optim", True, 0.01, False
    spellings = {"paged_adamw": "paged_adamw_32bit", "adamw_8bit": "adamw_bnb_8bit"}
    options = (
        Option("adamw_torch_fused", "fused AdamW"),
        Option("adamw_torch", "AdamW"),
        Option("adamw_bnb_8bit", "8-bit AdamW", meaning="its state takes a quarter of fp32's memory"),
        Option("paged_adamw_8bit", "paged 8-bit AdamW", meaning="its state can move to host memory"),
        Option("paged_adamw_32bit", "paged AdamW", meaning="its state can move to host memory"),
    )

    def label(self, candidate: Candidate) -> str:
        return super().label(candidate) or candidate.optim

    def effect(self, candidate: Candidate) -> Effect | None:
        return Effect(f"{bits}-bit optimizer state") if (bits := candidate.optimizer.bits) in (4, 8) else None

    def arguments(self, candidate: Candidate, workload: Workload, layers: int) -> Mapping[str, Any]:
        return {"optim": candidate.optim}

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if not context.device.type.supports("paging"):
            yield Rule("paged optimizers do not page on a CPU", lambda c: c.optimizer.is_paged, (self.name,))
        elif not context.allow_spill:
            reason = "paged_adamw_32bit saves nothing without allow_spill=true"
            yield Rule(reason, lambda c: c.optim == "paged_adamw_32bit", (self.name,))
