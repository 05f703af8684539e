"""axolotl's DPO and reward models. Both run in the trainers of TRL 1.14."""

from autofit.configs.common import pairs
from autofit.configs.format import Context, Groups, Parsed
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload

_CAUSAL = ("causallm", "lmheadmodel", "conditionalgeneration")
_UNSET = dict.fromkeys(("rl", "reward_model", "model_type", "type_of_model", "num_labels"))
_SWITCHES: dict[str, Changes] = {
    "sft": _UNSET | dict.fromkeys(("dpo_loss_type", "dpo_loss_weights")),
    "dpo": _UNSET | {"rl": "dpo", "sample_packing": False},
}
_SWITCHES["reward"] = _SWITCHES["sft"] | {"reward_model": True, "sample_packing": False}


def read(keys: Keys, context: Context) -> str:
    kind = keys.word("rl") if keys.is_on("rl") else "reward" if keys.flag("reward_model") else "sft"
    objective = pairs.objective_of(keys, context, "rl", "dpo" if kind == "ipo" else kind, _SWITCHES)
    head = keys.first("model_type", "type_of_model")
    if keys.has(head) and head not in keys.replaced:
        if objective == "reward" and not keys.word(head).endswith("sequenceclassification"):
            keys.refuse_unless(head, "a reward model with another head than a classifier's", "task=classification")
        elif objective != "reward" and not keys.word(head).endswith(_CAUSAL):
            keys.refuse_unless(head, "a model other than a causal language model", "task=causal-lm")
    return objective


def add_pair_keys(parsed: Parsed, keys: Keys) -> None:
    if parsed.settings["objective"] != "dpo":
        return
    parsed.settings["whole_logits"] = True
    parsed.keeps_split = pairs.split_reason(keys, "dpo_loss_type")
    parsed.notes += (pairs.WHOLE_LOGITS.format("axolotl") + " They hold them as LLaMA-Factory does, which needs more.",)
    if keys.flag("dpo_use_liger_kernel"):
        parsed.notes += ("dpo_use_liger_kernel holds fewer logits than the trials do, which need more.",)
    if keys.flag("rl_adapter_ref_model") and (parsed.own.has_adapters or "method" in keys.overridden):
        keys.refuse_unless("rl_adapter_ref_model", "a second model beside adapters", "method=lora")
    precomputes = keys.flag(pairs.PRECOMPUTE)
    if precomputes and not parsed.own.has_adapters:
        parsed.notes += (
            "axolotl keeps the second model even once it has precomputed it. The trials run it at every step, which "
            "needs more.",
        )
    parsed.own = parsed.own.with_knobs(precompute_ref_log_probs=precomputes and parsed.own.has_adapters)


def write(workload: Workload, candidate: Candidate) -> Groups:
    """The keys under `objective` go only into a new file."""
    switches = {key: value for key, value in _SWITCHES[workload.objective].items() if value}
    return {"objective": switches, pairs.PRECOMPUTE: {pairs.PRECOMPUTE: bool(candidate.precompute_ref_log_probs)}}
