"""Where a framework holds more than the stock trainers. A winner goes there only if the trials did the same.

The trials run TRL's trainers with their default losses, and make all the logits wherever the framework does. That
bounds LLaMA-Factory's DPO, ORPO and reward losses closely, and the TRL 1.14 that axolotl runs with room to spare.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autofit.configs.common import adapters
from autofit.configs.format import ConfigFormat, Context
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload


class Mirrored(NamedTuple):
    what: str
    matters: Callable[[Workload, Candidate, Context], object] = lambda *_: True


def _may_adapt_more_experts(workload: Workload, candidate: Candidate, context: Context) -> bool:
    """Say whether last names may reach experts that the trials' adapters did not.

    Without dropout, peft's own all-linear and named modules reach every expert that last names do.
    """
    targets = workload.lora_targets
    is_linear = adapters.has_all_linear(workload)
    is_spared = workload.lora_dropout or (is_linear and (len(targets) > 1 or not workload.adapts_experts))
    may_reach = is_linear or any(map(adapters.names_experts, targets))
    return bool(context.has_experts and candidate.has_adapters and may_reach and is_spared)


def _saves_modules_in_bf16(workload: Workload, candidate: Candidate, context: Context) -> bool:
    is_pure_bf16 = candidate.autocast == "bf16" and candidate.dtype == "bf16"
    return bool(workload.modules_to_save) and candidate.has_adapters and is_pure_bf16


MIRRORED = {
    "whole_logits": Mirrored("holds more logits"),
    "keeps_dropout": Mirrored("leaves dropout on"),
    "targets_leaves": Mirrored("may put adapters on the fused experts", _may_adapt_more_experts),
    "upcasts_trained": Mirrored("trains modules_to_save in fp32", _saves_modules_in_bf16),
}
"""What a framework may hold, by the field of the workload that has the trials hold it too."""


def changes(
    format: ConfigFormat, said: Mapping[str, Any], workload: Workload, candidate: Candidate, context: Context
) -> dict[str, bool]:
    """Return the settings that the trials lacked. `said` are those of the file that an export would write."""
    lacking = {
        name: True
        for name, (_, matters) in MIRRORED.items()
        if said.get(name) and not getattr(workload, name) and matters(workload, candidate, context)
    }
    if "targets_leaves" in lacking:
        lacking["adapts_experts"] = said["adapts_experts"]
    if "whole_logits" in lacking and format.objective_keys(workload).is_judged_at_full_length:
        lacking["pads_rows"] = True
    if workload.trainer_kind.has_fused_head and workload.whole_logits and not said.get("whole_logits"):
        lacking["whole_logits"] = False
    return lacking


def problem(
    format: ConfigFormat, said: Mapping[str, Any], workload: Workload, candidate: Candidate, context: Context
) -> str | None:
    """Return why the candidate may not fit in the framework, or None if the trials held as much as it does."""
    lacking = changes(format, said, workload, candidate, context)
    if not lacking:
        return None
    name = next(iter(lacking))
    title = format.title
    if lacking[name]:
        what = MIRRORED[name].what
    else:
        what = "has a fused head, which on a small vocabulary can need more than whole logits"
    return (
        f"{title} {what}. This winner was measured without that, so it may not fit there. Use to=script, "
        f"or search again from a file for {title}, as in `autofit search from_config=FILE`."
    )
