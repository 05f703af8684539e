"""Which of TRL's commands a file is for, which it does not say, and the keys of `trl dpo` and `trl reward`."""

import re
from pathlib import Path

from autofit import values
from autofit.configs.common import pairs
from autofit.configs.format import Context, Groups, Parsed
from autofit.configs.text.document import Document
from autofit.configs.text.keys import Keys
from autofit.errors import BadInput
from autofit.spec.knobs import Candidate
from autofit.spec.objectives import MEANS_OVER_PAIRS
from autofit.spec.workload import Workload

_COMMANDS = ("kto", "orpo", "cpo", "grpo", "rloo", "ppo", "gkd", "dpo", "reward", "sft")
_OF_OTHER_COMMANDS = {
    "num_ppo_epochs|kl_coef": "ppo",
    "num_generations|reward_(funcs|weights|model.*)|use_vllm|vllm_.*": "grpo",
    "teacher_model.*|lmbda": "gkd",
    "(un)?desirable_weight": "kto",
    "cpo_alpha|simpo_gamma": "cpo",
}
_OF_DPO = "label_smoothing|loss_weights|ld_alpha|f_divergence_type|use_weighting|rpo_alpha"
_OF_SEVERAL = "beta|max_(prompt|completion)_length|precompute_ref_.*|sync_ref_model|ref_model_.*|loss_type"
_SFT_LOSSES = ("nll", "chunked_nll", "dft")
_DPO_LOSSES = (*MEANS_OVER_PAIRS, "aot", "aot_unpaired", "sft")
_TASK = "lora_task_type"


def command_in_name(document: Document) -> str | None:
    """A name with `sft` and another word, as in sft_before_dpo, is taken for sft only if no key says otherwise."""
    words = re.split(r"[^a-z]+", Path(document.name).stem.lower())
    return "sft" if "sft" in words else next((command for command in _COMMANDS if command in words), None)


def read(keys: Keys, context: Context) -> str:
    def key_like(pattern: str) -> str | None:
        return next((key for key in keys.document.values if re.fullmatch(pattern, key) and keys.is_on(key)), None)

    for pattern, kind in _OF_OTHER_COMMANDS.items():
        if key := key_like(pattern):
            pairs.refuse_kind(f"{keys.where(key)}: {key} asks for", kind)
    losses = {loss.lower() for loss in keys.get("loss_type", values.names, ())}
    named, task = command_in_name(keys.document), keys.word(_TASK, "causal_lm")
    if task not in ("causal_lm", "seq_cls"):
        keys.refuse(_TASK, "a task other than CAUSAL_LM and SEQ_CLS")
    unclear = None if losses and losses <= set(_SFT_LOSSES) else key_like(_OF_SEVERAL)
    if context.objective:
        objective = context.objective
    elif named not in (None, "sft", "dpo", "reward") and "trainer" not in keys.overridden:
        pairs.refuse_kind(f"{keys.document.name} is named for", str(named))
    elif losses & set(_DPO_LOSSES) or key_like(_OF_DPO):
        objective = "dpo"
    elif task == "seq_cls" or keys.has("center_rewards_coefficient"):
        objective = "reward"
    elif named in ("dpo", "reward"):
        objective = named
    elif unclear:
        raise BadInput(
            f"{keys.where(unclear)}: several of TRL's trainers have {unclear}. If the file is for `trl dpo`, add "
            "objective=dpo. For KTO or GRPO, objective=kto or objective=grpo says what to do."
        )
    else:
        objective = "sft"
    # The keys of one command are an error in another.
    of_dpo = key_like(_OF_DPO) or unclear
    foreign = {"sft": of_dpo or key_like("center_rewards_coefficient"), "reward": of_dpo or key_like("packing")}
    foreign["dpo"] = "loss_type" if losses - set(_DPO_LOSSES) else key_like("packing|center_rewards_coefficient")
    if key := foreign[objective] or (_TASK if task == "seq_cls" and objective != "reward" else None):
        raise BadInput(f"{keys.where(key)}: this {key} is not for `trl {objective}`. Take it out, or set objective=.")
    return objective


def add_pair_keys(parsed: Parsed, keys: Keys) -> None:
    objective = parsed.settings["objective"]
    if objective == "sft":
        return
    parsed.settings["keeps_dropout"] = not keys.flag("disable_dropout", True)
    if objective == "reward":
        if parsed.own.has_adapters and keys.word(_TASK) != "seq_cls":
            parsed.unclear += (_TASK,)
            parsed.notes += (f"A reward model's head trains only with `{_TASK}: SEQ_CLS`, which an export adds.",)
        return
    parsed.keeps_split = pairs.split_reason(keys, "loss_type")
    if keys.is_on("router_aux_loss_coef"):
        parsed.keeps_split = "The router's loss is taken over the whole micro-batch"
    parsed.own = parsed.own.with_knobs(precompute_ref_log_probs=keys.flag(pairs.PRECOMPUTE))
    if keys.flag("sync_ref_model") | keys.flag("dataset_streaming") | keys.flag("streaming"):
        parsed.limits[pairs.PRECOMPUTE] = (False,)
    if keys.flag(pairs.PRECOMPUTE) and keys.count(pairs.PRECOMPUTE_BATCH, 1) > parsed.own.micro_batch:
        keys.unreadable.add(pairs.PRECOMPUTE)  # The first trial would precompute at its micro-batch.
        parsed.notes += (f"The file's {pairs.PRECOMPUTE_BATCH} is not measured. An export has one that was.",)
    if parsed.own.offload or parsed.own.checkpoint_layers not in (None, "all"):
        keys.unreadable.add("checkpointing")  # The reference's pass fails on the one, and forgets the other.


def write(workload: Workload, candidate: Candidate) -> Groups:
    """The keys under `objective` go only into a new file, and tell its command."""
    if not workload.has_pairs:
        return {}
    groups: Groups = {"packing": {}, "padding_free": {}}
    if workload.objective == "reward":
        return groups | {_TASK: {_TASK: "SEQ_CLS"}}
    precomputing = {pairs.PRECOMPUTE: bool(candidate.precompute_ref_log_probs)}
    return groups | {"objective": {"loss_type": ["sigmoid"]}, pairs.PRECOMPUTE: precomputing}
