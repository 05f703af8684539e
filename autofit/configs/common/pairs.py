"""Objectives in a config: what the formats have in common for DPO and reward models, and what stays refused."""

import os
from collections.abc import Collection
from typing import NoReturn

from autofit import values
from autofit.configs.format import Context, NamedData
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.errors import BadInput
from autofit.spec.objectives import GENERATES, MEANS_OVER_PAIRS

PRECOMPUTE, PRECOMPUTE_BATCH = "precompute_ref_log_probs", "precompute_ref_batch_size"
NOT_PRECOMPUTED = "On several processes the trials run the reference at every step, which needs more than this file."
WHOLE_LOGITS = "{} makes all the logits, which TRL's own trainer does not. The trials make them too."

_MEASURED = ("sft", "dpo", "reward")
_GENERATING = ("grpo", "gdpo", "rloo", "ppo", "ebft", "gkd")


def objective_of(keys: Keys, context: Context, key: str, kind: str, switches: dict[str, Changes]) -> str:
    """`kind` is what `key` asks for. `switches` are the keys for each objective, should the user name another."""
    if kind not in _MEASURED and "objective" not in keys.overridden:
        refuse_kind(f"{keys.where(key)}: {key} asks for", kind)
    objective = context.objective or kind
    if objective != kind:
        keys.unreadable.add("objective")
        keys.replaced |= {name: value for name, value in switches[objective].items() if value or keys.has(name)}
        keys.notes.append(f"The file is not for objective={objective}. An export switches it, but not its data.")
    return objective


def refuse_kind(opening: str, kind: str) -> NoReturn:
    if kind in _GENERATING:
        instead = f"It {GENERATES}"
    elif kind == "kto":
        instead = "Build TRL's KTOTrainer, and call autofit.tune_trainer on it."
    else:
        instead = "To measure another objective on the same model, add objective=dpo, reward or sft."
    name = kind[:20].upper() if kind.isalnum() else ascii(kind[:20])
    raise BadInput(f"{opening} {name} training, which autofit does not read from a config. {instead}")


def split_reason(keys: Keys, key: str, separable: Collection[str] = MEANS_OVER_PAIRS) -> str | None:
    """A loss that is not known to be a mean over pairs is taken to depend on the whole micro-batch."""
    others = [loss for loss in keys.get(key, values.names, ()) if loss.lower() not in separable]
    return f"The loss {others[0][:40]!a} depends on the whole micro-batch" if others else None


def local_data(source: str, count: int) -> NamedData:
    """For a framework with templates of its own, whose pairs are read only for their speed."""
    if count > 1:
        return NamedData(source, obstacle="it is one of several sets")
    return NamedData(source, obstacle=None if os.path.exists(source) else "it is not on this machine")


def judged_at_full_length(title: str) -> str:
    return f"{title} formats the pairs in its own way, so fit is judged on full-length ones, and speed on the data."
