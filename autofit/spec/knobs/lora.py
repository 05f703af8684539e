"""How a LoRA layer computes."""

from collections.abc import Iterator

from autofit.spec.knobs.knob import Candidate, Cost, Knob, Option, Rule, SearchContext


class LoraForward(Knob):
    """lean keeps one copy of an adapter's input, and recomputes less"""

    name = "lora_forward"
    is_optional = True
    is_implied = True
    is_tuned = True
    needs_trainer = True
    options = (
        Option("stock"),
        Option(
            "lean",
            label="low-memory LoRA",
            meaning="autofit's own LoRA code, with peft's result in less memory",
            beyond_arguments="the low-memory LoRA forward",
            cost=Cost(speed=1.1),
        ),
    )
    # Lean does the same with less, so every candidate starts with it. The other is the way out if it fails.
    searched = ("lean", "stock")
    is_extra = True
    speed_spread = 0.01
    may_save_memory = True

    def applies(self, candidate: Candidate) -> bool:
        return candidate.has_adapters

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if not context.model.has_plain_lora:
            reason = "lora_forward=lean is for plain LoRA on linear maps, with no hooks of yours inside"
            yield Rule(reason, lambda c: c.lora_forward == "lean", binds_tuning=True)
        reason = "lora_forward=lean is not measured under FSDP"
        yield Rule(reason, lambda c: c.lora_forward == "lean" and c.parallel == "fsdp", binds_tuning=True)
