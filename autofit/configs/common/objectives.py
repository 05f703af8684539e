"""Objectives in a config: what the formats have in common for DPO and reward models, and what stays refused."""

import os
from collections.abc import Collection, Mapping
from typing import NoReturn

from autofit import values
from autofit.configs.format import Context, NamedData, ObjectiveKeys
from autofit.configs.text.keys import Keys
from autofit.errors import BadInput
from autofit.spec.trainer_kinds import GENERATES, MEANS_OVER_PAIRS

PRECOMPUTE = "precompute_ref_log_probs"
PRECOMPUTE_BATCH = "precompute_ref_batch_size"
NOT_PRECOMPUTED = "On several processes the trials run the reference at every step, which needs more than this file."
WHOLE_LOGITS = "{} makes all the logits, which TRL's own trainer does not. The trials make them too."

_GENERATING = ("gdpo", "ppo", "ebft", "gkd")
_GRPO_ELSEWHERE = "To size TRL's GRPOTrainer on this model, use objective=grpo, seq= and target_seq= with no config."


def settled_objective(keys: Keys, context: Context, key: str, asked: str, known: Mapping[str, ObjectiveKeys]) -> str:
    """Return the objective that the user named, or else the one that the file's `key` has `asked` for."""
    if asked not in known and "objective" not in keys.overridden:
        refuse_objective(f"{keys.where(key)}: {key} asks for", asked)
    objective = context.objective or asked
    if objective not in known:
        raise BadInput(f"objective={objective} is read only from TRL's configs. {_GRPO_ELSEWHERE}")
    if objective != asked:
        switches = known[objective].switches
        keys.unreadable.add("objective")
        keys.replaced |= {name: value for name, value in switches.items() if value or keys.has(name)}
        keys.notes.append(f"The file is not for objective={objective}. An export switches it, but not its data.")
    return objective


def refuse_objective(opening: str, asked: str) -> NoReturn:
    if asked in _GENERATING:
        instead = f"It {GENERATES}"
    elif asked == "grpo":
        instead = f"This framework trains it in a trainer of its own. {_GRPO_ELSEWHERE}"
    elif asked in ("kto", "rloo"):
        instead = f"Build TRL's {asked.upper()}Trainer, and call autofit.tune_trainer on it."
    else:
        instead = "To measure another objective on the same model, add objective=dpo, reward or sft."
    name = asked[:20].upper() if asked.isalnum() else ascii(asked[:20])
    raise BadInput(f"{opening} {name} training, which autofit does not read from such a config. {instead}")


def split_reason(keys: Keys, key: str, separable: Collection[str] = MEANS_OVER_PAIRS) -> str | None:
    """Return why the losses under `key` keep the split, if any of them is not known to be a mean over pairs."""
    others = [loss for loss in keys.get(key, values.names, ()) if loss.lower() not in separable]
    return f"The loss {others[0][:40]!a} depends on the whole micro-batch" if others else None


def local_data(source: str, count: int) -> NamedData:
    """Describe data that is read only for its speed, which takes one set on this machine. `count` is of the sets."""
    if count > 1:
        return NamedData(source, obstacle="it is one of several sets")
    return NamedData(source, obstacle=None if os.path.exists(source) else "it is not on this machine")


def judged_at_full_length(title: str) -> str:
    return f"{title} formats the pairs in its own way, so fit is judged on full-length ones, and speed on the data."
