"""LLaMA-Factory's objectives, which it calls stages. dpo and rm each have a loss of their own, on all the logits."""

from autofit.configs.common import objectives
from autofit.configs.format import Context, NamedData, ObjectiveKeys, Parsed
from autofit.configs.text.keys import Keys

_OBJECTIVES_OF_STAGES = {"pt": "sft", "rm": "reward"}
"""The stages that autofit has another name for."""
_WITHOUT_REFERENCE = ("orpo", "simpo")
_MEANS_OVER_PAIRS = ("sigmoid", "hinge", "ipo", *_WITHOUT_REFERENCE)


class Stage(ObjectiveKeys):
    """The defaults describe supervised training."""

    switches = {"stage": "sft"}

    def named_data(self, source: str, count: int) -> NamedData:
        """Describe the file's data, of whose `count` sets `source` is the first."""
        return NamedData(source, obstacle="LLaMA-Factory formats the rows with its own template")


class _Pairs(Stage):
    is_judged_at_full_length = True
    keeps_dropout = False

    def named_data(self, source: str, count: int) -> NamedData:
        return objectives.local_data(source, count)

    def finish_reading(self, parsed: Parsed, keys: Keys) -> None:
        parsed.settings |= {"whole_logits": True, "keeps_dropout": self.keeps_dropout}
        parsed.notes.append(objectives.WHOLE_LOGITS.format("LLaMA-Factory"))


class _Reward(_Pairs):
    switches = {"stage": "rm"}
    keeps_dropout = True


class _Dpo(_Pairs):
    switches = {"stage": "dpo"}

    def finish_reading(self, parsed: Parsed, keys: Keys) -> None:
        super().finish_reading(parsed, keys)
        parsed.keeps_split = objectives.split_reason(keys, "pref_loss", separable=_MEANS_OVER_PAIRS)
        if keys.is_on("pref_bco_weight"):
            parsed.keeps_split = "pref_bco_weight takes its baseline from the whole micro-batch"

        # LLaMA-Factory never precomputes. A step on a precomputed reference is one with no reference.
        loss = keys.word("pref_loss")
        has_no_reference = loss in _WITHOUT_REFERENCE
        parsed.own = parsed.own.with_knobs(precompute_ref_log_probs=has_no_reference)
        parsed.limits[objectives.PRECOMPUTE] = (has_no_reference,)
        if has_no_reference:
            parsed.notes.append(
                f"{loss} has no reference, so DPO with a precomputed one stands in. Its steps hold as much, and its "
                "speed counts one more pass over the data."
            )
        elif keys.has("ref_model"):
            keys.refuse_unless("ref_model", "a reference other than the model that trains", "objective=dpo")
        elif not parsed.own.has_adapters and parsed.own.dtype == "fp32":
            parsed.notes.append("LLaMA-Factory holds the reference as it was saved, and the trials in fp32.")


STAGES = {"sft": Stage(), "dpo": _Dpo(), "reward": _Reward()}
"""Each stage, under autofit's name for its objective."""


def read_objective(keys: Keys, context: Context) -> str:
    stage = keys.word("stage", "sft")
    asked = _OBJECTIVES_OF_STAGES.get(stage, stage)
    return objectives.settled_objective(keys, context, key="stage", asked=asked, known=STAGES)
