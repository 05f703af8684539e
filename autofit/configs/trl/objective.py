"""TRL's commands `sft`, `dpo`, `reward` and `grpo`: the keys of each, and which of them a file is for."""

import re
from pathlib import Path

from autofit import values
from autofit.configs.common import objectives
from autofit.configs.format import Context, Groups, ObjectiveKeys, Parsed
from autofit.configs.text.document import Document
from autofit.configs.text.keys import Keys
from autofit.configs.trl import grpo
from autofit.errors import BadInput
from autofit.spec.knobs import Candidate
from autofit.spec.trainer_kinds import MEANS_OVER_PAIRS
from autofit.spec.workload import Workload

_NAMES_OF_COMMANDS = ("kto", "orpo", "cpo", "grpo", "rloo", "ppo", "gkd", "dpo", "reward", "sft")
_OF_OTHER_COMMANDS = {
    "num_ppo_epochs|kl_coef": "ppo",
    "normalize_advantages|reward_clip_range": "rloo",
    "teacher_model.*|lmbda": "gkd",
    "(un)?desirable_weight": "kto",
    "cpo_alpha|simpo_gamma": "cpo",
}
_OF_DPO = "label_smoothing|loss_weights|ld_alpha|f_divergence_type|use_weighting|rpo_alpha"
_OF_SEVERAL = "beta|max_(prompt|completion)_length|precompute_ref_.*|sync_ref_model|ref_model_.*|loss_type"
_SFT_LOSSES = {"nll", "chunked_nll", "dft"}
_DPO_LOSSES = {*MEANS_OVER_PAIRS, "aot", "aot_unpaired", "sft"}
_TASK = "lora_task_type"


class Command(ObjectiveKeys):
    """The defaults describe `trl sft`."""

    def foreign_key(self, keys: Keys) -> str | None:
        """Return a key of the file that belongs to another command, and so is an error in this one."""
        return _key_of_preferences(keys) or _key_like("center_rewards_coefficient", keys) or _key_of_a_classifier(keys)

    def read_in_context(self, parsed: Parsed, keys: Keys, context: Context) -> None:
        """Add what this command's keys say, where that depends on the model or on the number of processes."""


class _Pairs(Command):
    def finish_reading(self, parsed: Parsed, keys: Keys) -> None:
        # DPOTrainer has padding_free, and turns it off.
        parsed.settings |= {"packing": False, "padding_free": False, "assistant_only": False}
        parsed.settings["keeps_dropout"] = not keys.flag("disable_dropout", True)

    def write(self, candidate: Candidate) -> Groups:
        return {"packing": {}, "padding_free": {}}


class _Dpo(_Pairs):
    def foreign_key(self, keys: Keys) -> str | None:
        if _losses(keys) - _DPO_LOSSES:
            return "loss_type"
        return _key_like("packing|center_rewards_coefficient", keys) or _key_of_a_classifier(keys)

    def finish_reading(self, parsed: Parsed, keys: Keys) -> None:
        super().finish_reading(parsed, keys)
        parsed.keeps_split = objectives.split_reason(keys, "loss_type")
        if keys.is_on("router_aux_loss_coef"):
            parsed.keeps_split = "The router's loss is taken over the whole micro-batch"

        precomputes = keys.flag(objectives.PRECOMPUTE)
        parsed.own = parsed.own.with_knobs(precompute_ref_log_probs=precomputes)
        if keys.any_flag("sync_ref_model", "dataset_streaming", "streaming"):
            parsed.limits[objectives.PRECOMPUTE] = (False,)
        if precomputes and keys.count(objectives.PRECOMPUTE_BATCH, 1) > parsed.own.micro_batch:
            keys.unreadable.add(objectives.PRECOMPUTE)  # The first trial would precompute at its micro-batch.
            parsed.notes.append(
                f"The file's {objectives.PRECOMPUTE_BATCH} is not measured. An export has one that was."
            )
        if parsed.own.offload or parsed.own.checkpoint_layers not in (None, "all"):
            keys.unreadable.add("checkpointing")  # The reference's pass fails on the one, and forgets the other.

    def write(self, candidate: Candidate) -> Groups:
        groups = super().write(candidate)
        groups["objective"] = {"loss_type": ["sigmoid"]}  # It tells which command a new file is for.
        groups[objectives.PRECOMPUTE] = {objectives.PRECOMPUTE: bool(candidate.precompute_ref_log_probs)}
        return groups


class _Reward(_Pairs):
    def foreign_key(self, keys: Keys) -> str | None:
        return _key_of_preferences(keys) or _key_like("packing", keys)

    def finish_reading(self, parsed: Parsed, keys: Keys) -> None:
        super().finish_reading(parsed, keys)
        if parsed.own.has_adapters and not _key_of_a_classifier(keys):
            parsed.unclear.append(_TASK)
            parsed.notes.append(f"A reward model's head trains only with `{_TASK}: SEQ_CLS`, which an export adds.")

    def write(self, candidate: Candidate) -> Groups:
        return super().write(candidate) | {_TASK: {_TASK: "SEQ_CLS"}}


class _Grpo(Command):
    def foreign_key(self, keys: Keys) -> str | None:
        if _losses(keys) - grpo.LOSSES:
            return "loss_type"
        foreign = f"{_OF_DPO}|packing|padding_free|max_length|center_rewards_coefficient|precompute_ref_.*"
        return _key_like(foreign, keys) or _key_of_a_classifier(keys)

    def read_in_context(self, parsed: Parsed, keys: Keys, context: Context) -> None:
        grpo.read_rollouts(parsed, keys, context)

    def write(self, candidate: Candidate) -> Groups:
        return {"packing": {}, "padding_free": {}}

    def write_workload(self, workload: Workload) -> Groups:
        return grpo.rollout_keys(workload)


COMMANDS = {"sft": Command(), "dpo": _Dpo(), "reward": _Reward(), "grpo": _Grpo()}
"""Each command, under its name, which is also that of its objective."""


def command_in_name(document: Document) -> str | None:
    """Return the command that a file's name has as a word. Of several, as in sft_before_dpo, sft counts."""
    words = re.split(r"[^a-z]+", Path(document.name).stem.lower())
    if "sft" in words:
        return "sft"
    return next((command for command in _NAMES_OF_COMMANDS if command in words), None)


def may_be_for_plain_trainer(document: Document, objective: str | None) -> bool:
    """Say whether a file that looks like TRL's may be transformers', whose Trainer is only supervised."""
    is_supervised = objective in (None, "sft") and command_in_name(document) in (None, "sft")
    return document.is_json and is_supervised


def read_objective(keys: Keys, context: Context) -> str:
    """Return the objective that the user named, or else the one that the file's keys or its name point to."""
    for pattern, other in _OF_OTHER_COMMANDS.items():
        if key := _key_like(pattern, keys):
            objectives.refuse_objective(f"{keys.where(key)}: {key} asks for", other)
    if keys.word(_TASK, "causal_lm") not in ("causal_lm", "seq_cls"):
        keys.refuse(_TASK, "a task other than CAUSAL_LM and SEQ_CLS")
    objective = context.objective or _guessed_objective(keys)
    key = COMMANDS[objective].foreign_key(keys)
    if objective != "grpo":
        key = _key_like(grpo.OWN_KEYS, keys) or key
    if key:
        raise BadInput(f"{keys.where(key)}: this {key} is not for `trl {objective}`. Take it out, or set objective=.")
    return objective


def _guessed_objective(keys: Keys) -> str:
    named = command_in_name(keys.document)
    if named and named not in COMMANDS and "trainer" not in keys.overridden:
        objectives.refuse_objective(f"{keys.document.name} is named for", named)
    if named == "grpo" or _losses(keys) & grpo.LOSSES or _key_like(grpo.OWN_KEYS, keys):
        return "grpo"
    if _losses(keys) & _DPO_LOSSES or _key_like(_OF_DPO, keys):
        return "dpo"
    if _key_of_a_classifier(keys) or keys.has("center_rewards_coefficient"):
        return "reward"
    if named in ("dpo", "reward"):
        return named
    if unclear := _key_of_several_commands(keys):
        raise BadInput(
            f"{keys.where(unclear)}: several of TRL's trainers have {unclear}. If the file is for `trl dpo`, add "
            "objective=dpo, and for `trl grpo`, objective=grpo. For KTO, objective=kto says what to do."
        )
    return "sft"


def _key_like(pattern: str, keys: Keys) -> str | None:
    """Return the first key of the file that matches and is on."""
    return next((key for key in keys.document.values if re.fullmatch(pattern, key) and keys.is_on(key)), None)


def _losses(keys: Keys) -> set[str]:
    return {loss.lower() for loss in keys.get("loss_type", values.names, ())}


def _key_of_several_commands(keys: Keys) -> str | None:
    """Return a key that DPO shares with KTO or GRPO, unless the file's loss shows that it is for SFT."""
    losses = _losses(keys)
    if losses and losses <= _SFT_LOSSES:
        return None
    return _key_like(_OF_SEVERAL, keys)


def _key_of_preferences(keys: Keys) -> str | None:
    return _key_like(_OF_DPO, keys) or _key_of_several_commands(keys)


def _key_of_a_classifier(keys: Keys) -> str | None:
    return _TASK if keys.word(_TASK) == "seq_cls" else None
