"""How a LoRA layer computes."""

from collections.abc import Iterator

from autofit.spec.knobs.knob import Candidate, Cost, Knob, Option, Rule, SearchContext


class LoraForward(Knob):
    """lean keeps one copy of an adapter's input, and recomputes less"""

    name, is_optional, is_implied, is_tuned, needs_trainer = "lora_forward", True, True, True, True
    options = (
        Option("stock"),
        Option(
            "lean",
            "lean adapters",
            meaning="autofit's own LoRA code, with peft's result in less memory",
            beyond_arguments="the lean LoRA forward",
            cost=Cost(speed=1.1),
        ),
    )
    # It does the same with less, so every candidate starts with it. The other is the way out if it fails.
    is_extra, searched, speed_spread, may_save_memory = True, ("lean", "stock"), 0.01, True

    def applies(self, candidate: Candidate) -> bool:
        return candidate.has_adapters

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if not context.model.has_plain_lora:
            reason = "lora_forward=lean is for plain LoRA on linear maps"
            yield Rule(reason, lambda c: c.lora_forward == "lean", binds_tuning=True)
        yield Rule(
            "lora_forward=lean is not measured under FSDP", lambda c: c.lora_forward == "lean" and c.parallel == "fsdp"
        )
