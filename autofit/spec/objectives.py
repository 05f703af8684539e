"""What a row's loss is taken from, and the trainers of TRL that go with it."""

from typing import NamedTuple

from autofit import values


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
MEANS_OVER_PAIRS = (
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "udpo"),
)
"""Of TRL's losses. `aot` ranks a micro-batch's pairs, and `sft` is a mean over its tokens."""
GENERATES = (
    "generates as it trains, and autofit does not measure that. To size its training half, search the same model with "
    "seq= at the longest prompt and completion together, and memory= less what generation takes."
)


def read_objective(key: str, value: object) -> str:
    word = str(value).strip().lower()
    if word == "kto":
        values.refuse(key, value, "is measured in your own KTOTrainer. Build it, and call autofit.tune_trainer.")
    if word in ("grpo", "rloo", "ppo"):
        values.refuse(key, value, GENERATES)
    return str(values.one_of("sft", "dpo", "reward", spellings={"rm": "reward"})(key, value))


def loss_over_the_batch(args: object) -> str | None:
    """The setting of a DPOConfig that makes its loss depend on which pairs share a micro-batch."""
    losses = getattr(args, "loss_type", ()) if objective_of(type(args)) == "dpo" else ()
    others = [loss for loss in ([losses] if isinstance(losses, str) else losses) if loss not in MEANS_OVER_PAIRS]
    return values.format_setting("loss_type", others) if others else None


def objective_of(kind: type) -> str | None:
    """Of a class of trainers or of arguments. None if it is not one of these, or derived from one."""
    names = {base.__name__ for base in kind.__mro__ if base.__module__.startswith("trl.")}
    own = (name for name, each in OBJECTIVES.items() if names & {f"{each.trl_name}Trainer", f"{each.trl_name}Config"})
    return next(own, None)
