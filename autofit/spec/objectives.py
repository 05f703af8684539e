"""What a row's loss is taken from, and the trainers of TRL that go with it."""

from typing import NamedTuple

from autofit.hf.origin import trl_class_names
from autofit.spec.trainer_kinds import GENERATES as GENERATES
from autofit.spec.trainer_kinds import MEANS_OVER_PAIRS as MEANS_OVER_PAIRS
from autofit.spec.trainer_kinds import loss_over_the_batch as loss_over_the_batch


class Objective(NamedTuple):
    trl_name: str
    """As TRL's trainer and config begin."""
    sequences: int = 1
    """In a row. A pair's two answers pass through the model together."""
    has_reference: bool = False
    task: str | None = None


OBJECTIVES = {
    "sft": Objective("SFT"),
    "dpo": Objective("DPO", 2, has_reference=True, task="causal-lm"),
    "reward": Objective("Reward", 2, task="classification"),
    "kto": Objective("KTO", has_reference=True, task="causal-lm"),
}


def objective_of(kind: type) -> str | None:
    """Of a class of trainers or of arguments. None if it is not one of these, or derived from one."""
    names = set(trl_class_names(kind))
    own = (name for name, each in OBJECTIVES.items() if names & {f"{each.trl_name}Trainer", f"{each.trl_name}Config"})
    return next(own, None)
