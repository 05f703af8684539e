"""axolotl's objectives. DPO and reward models run in the trainers of TRL 1.14."""

from typing import Any, ClassVar

from autofit.configs.common import objectives
from autofit.configs.format import Context, Groups, NamedData, ObjectiveKeys, Parsed
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.spec.knobs import Candidate

_WITHOUT_OBJECTIVE: Changes = dict.fromkeys(("rl", "reward_model", "model_type", "type_of_model", "num_labels"))
_WITHOUT_DPO: Changes = dict.fromkeys(("dpo_loss_type", "dpo_loss_weights"))


class AxolotlObjective(ObjectiveKeys):
    """The defaults describe supervised training."""

    switches = _WITHOUT_OBJECTIVE | _WITHOUT_DPO
    head_endings: ClassVar[tuple[str, ...]] = ("causallm", "lmheadmodel", "conditionalgeneration")
    """How the name of the model's class may end, in lower case."""
    other_head = "a model other than a causal language model"
    task_setting = "task=causal-lm"
    sets_checkpointing_mode = True
    """Whether axolotl fills in use_reentrant for a file that has other options of checkpointing."""
    obeys_pad_to_sequence_len = True

    def check_head(self, keys: Keys) -> None:
        key = keys.first("model_type", "type_of_model")
        if keys.has(key) and key not in keys.replaced and not keys.word(key).endswith(self.head_endings):
            keys.refuse_unless(key, self.other_head, self.task_setting)

    def read_packing(self, keys: Keys) -> bool:
        return keys.flag("sample_packing")

    def named_data(self, entry: Any, entry_count: int) -> NamedData:
        """Describe the file's data, of which `entry` is the first set."""
        return NamedData(str(_path_of(entry)), obstacle="axolotl formats and pads the rows in its own way")

    def write(self, candidate: Candidate) -> Groups:
        return {
            "objective": {key: value for key, value in self.switches.items() if value},
            objectives.PRECOMPUTE: {objectives.PRECOMPUTE: bool(candidate.precompute_ref_log_probs)},
        }


class _Pairs(AxolotlObjective):
    is_judged_at_full_length = True

    def read_packing(self, keys: Keys) -> bool:
        if keys.flag("sample_packing") and "sample_packing" not in keys.replaced:
            keys.refuse_unless("sample_packing", "packed pairs", "packing=false")
        return False

    def named_data(self, entry: Any, entry_count: int) -> NamedData:
        files = entry.get("data_files") if isinstance(entry, dict) else None
        if not isinstance(files, list):
            files = [files or _path_of(entry)]
        return objectives.local_data(str(files[0]), count=len(files) * entry_count)


class _Dpo(_Pairs):
    switches = _WITHOUT_OBJECTIVE | {"rl": "dpo", "sample_packing": False}
    sets_checkpointing_mode = False
    obeys_pad_to_sequence_len = False

    def finish_reading(self, parsed: Parsed, keys: Keys) -> None:
        has_adapters = parsed.own.has_adapters
        parsed.settings["whole_logits"] = True
        parsed.keeps_split = objectives.split_reason(keys, "dpo_loss_type")
        whole_logits = objectives.WHOLE_LOGITS.format("axolotl")
        parsed.notes.append(f"{whole_logits} They hold them as LLaMA-Factory does, which needs more.")
        if keys.flag("dpo_use_liger_kernel"):
            parsed.notes.append("dpo_use_liger_kernel holds fewer logits than the trials do, which need more.")
        if keys.flag("rl_adapter_ref_model") and (has_adapters or "method" in keys.overridden):
            keys.refuse_unless("rl_adapter_ref_model", "a second model beside adapters", "method=lora")
        precomputes = keys.flag(objectives.PRECOMPUTE)
        if precomputes and not has_adapters:
            parsed.notes.append(
                "axolotl keeps the second model even once it has precomputed it. The trials run it at every step, "
                "which needs more."
            )
        parsed.own = parsed.own.with_knobs(precompute_ref_log_probs=precomputes and has_adapters)


class _Reward(_Pairs):
    switches = _WITHOUT_OBJECTIVE | _WITHOUT_DPO | {"reward_model": True, "sample_packing": False}
    head_endings = ("sequenceclassification",)
    other_head = "a reward model with another head than a classifier's"
    task_setting = "task=classification"


OBJECTIVES = {"sft": AxolotlObjective(), "dpo": _Dpo(), "reward": _Reward()}


def read_objective(keys: Keys, context: Context) -> str:
    if keys.is_on("rl"):
        asked = keys.word("rl")
    elif keys.flag("reward_model"):
        asked = "reward"
    else:
        asked = "sft"
    if asked == "ipo":  # It is one of DPO's losses.
        asked = "dpo"
    return objectives.settled_objective(keys, context, key="rl", asked=asked, known=OBJECTIVES)


def _path_of(entry: Any) -> Any:
    return entry.get("path") if isinstance(entry, dict) else entry
