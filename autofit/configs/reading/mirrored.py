"""Where a framework holds more than the stock trainers. A winner goes there only if the trials did the same."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autofit.configs.common import adapters
from autofit.configs.format import Context
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload


class Mirrored(NamedTuple):
    what: str
    matters: Callable[[Workload, Candidate, Context], object] = lambda *_: True


def _may_adapt_more_experts(workload: Workload, candidate: Candidate, context: Context) -> bool:
    """Without dropout, peft's own all-linear and named modules reach every expert that last names do."""
    targets, is_linear = workload.lora_targets, adapters.has_all_linear(workload)
    is_spared = workload.lora_dropout or (is_linear and (len(targets) > 1 or not workload.adapts_experts))
    may_reach = is_linear or any(map(adapters.names_experts, targets))
    return bool(context.has_experts and candidate.has_adapters and may_reach and is_spared)


MIRRORED = {
    "whole_logits": Mirrored("holds more logits"),
    "keeps_dropout": Mirrored("leaves dropout on"),
    "targets_leaves": Mirrored("may put adapters on the fused experts", _may_adapt_more_experts),
    "upcasts_trained": Mirrored(
        "trains modules_to_save in fp32",
        lambda workload, c, _: workload.modules_to_save and c.has_adapters and c.autocast == c.dtype == "bf16",
    ),
}
"""By the workload's field."""


def changes(said: Mapping[str, Any], workload: Workload, candidate: Candidate, context: Context) -> dict[str, bool]:
    """Return the settings that the trials lacked. `said` are those of the file that an export would write."""
    lacking = {
        name: True
        for name, (_, matters) in MIRRORED.items()
        if said.get(name) and not getattr(workload, name) and matters(workload, candidate, context)
    }
    if "targets_leaves" in lacking:
        lacking["adapts_experts"] = said["adapts_experts"]
    if "whole_logits" in lacking and workload.has_pairs:
        lacking["pads_rows"] = True  # Such a framework formats its own pairs, so fit is judged on full-length ones.
    if workload.objective == "dpo" and workload.whole_logits and not said.get("whole_logits"):
        lacking["whole_logits"] = False
    return lacking


def problem(
    title: str, said: Mapping[str, Any], workload: Workload, candidate: Candidate, context: Context
) -> str | None:
    """Return why the candidate may not fit in the framework, or None if the trials held as much as it does."""
    lacking = changes(said, workload, candidate, context)
    if not lacking:
        return None
    name = next(iter(lacking))
    what = "has a fused head, which on a small vocabulary can need more than whole logits"
    if lacking[name]:
        what = MIRRORED[name].what
    return (
        f"{title} {what}. This winner was measured without that, so it may not fit there. Use to=script, "
        f"or search again from a file for {title}, as in `autofit search from_config=FILE`."
    )
