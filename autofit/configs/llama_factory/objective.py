"""LLaMA-Factory's stages dpo and rm. Each has a loss of its own, on all of a language model's logits."""

from autofit.configs.common import pairs
from autofit.configs.format import Context, Parsed
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys

_OBJECTIVES = {"pt": "sft", "rm": "reward"}
_WITHOUT_REFERENCE = ("orpo", "simpo")


def stage_of(objective: str) -> str:
    return "rm" if objective == "reward" else objective


def read(keys: Keys, context: Context) -> str:
    stage = keys.word("stage", "sft")
    switches: dict[str, Changes] = {each: {"stage": stage_of(each)} for each in ("sft", "dpo", "reward")}
    return pairs.objective_of(keys, context, "stage", _OBJECTIVES.get(stage, stage), switches)


def add_pair_keys(parsed: Parsed, keys: Keys) -> None:
    objective = parsed.settings["objective"]
    if objective == "sft":
        return
    parsed.settings |= {"whole_logits": True, "keeps_dropout": objective == "reward"}
    parsed.notes += (pairs.WHOLE_LOGITS.format("LLaMA-Factory"),)
    if objective == "reward":
        return
    parsed.keeps_split = pairs.split_reason(keys, "pref_loss", ("sigmoid", "hinge", "ipo", *_WITHOUT_REFERENCE))
    if keys.is_on("pref_bco_weight"):
        parsed.keeps_split = "pref_bco_weight takes its baseline from the whole micro-batch"
    # It never precomputes. A step on a precomputed reference is one with no reference.
    has_no_reference = (loss := keys.word("pref_loss")) in _WITHOUT_REFERENCE
    parsed.own = parsed.own.with_knobs(precompute_ref_log_probs=has_no_reference)
    parsed.limits[pairs.PRECOMPUTE] = (has_no_reference,)
    if has_no_reference:
        parsed.notes += (
            f"{loss} has no reference, so DPO with a precomputed one stands in. Its steps hold as much, and its "
            "speed counts one more pass over the data.",
        )
    elif keys.has("ref_model"):
        keys.refuse_unless("ref_model", "a reference other than the model that trains", "objective=dpo")
    elif not parsed.own.has_adapters and parsed.own.dtype == "fp32":
        parsed.notes += ("LLaMA-Factory holds the reference as it was saved, and the trials in fp32.",)
