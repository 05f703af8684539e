"""How QLoRA holds its frozen weights."""

from collections.abc import Iterator

from autofit.spec.knobs.knob import Candidate, Cost, Effect, Knob, Option, Rule, SearchContext, Workload
from autofit.values import format_setting


class Upcast(Knob):
    """QLoRA: peft's preparation, which makes whatever is not quantized fp32"""

    name = "upcast"
    is_optional = True
    needs_reload = True
    options = (
        Option(False),
        Option(
            True,
            label="fp32 upcast",
            meaning="whatever is not quantized is held in fp32",
            beyond_arguments="prepare_model_for_kbit_training",
        ),
    )

    def applies(self, candidate: Candidate) -> bool:
        return candidate.method == "qlora"

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        yield Rule(
            "upcast changes nothing with dtype=fp32",
            lambda c: c.upcast and c.dtype == "fp32",
            unless_named=(self.name,),
        )


class DoubleQuant(Knob):
    """QLoRA: quantize the scales too, which saves 0.4 bits a weight"""

    name = "double_quant"
    is_optional = True
    needs_reload = True
    is_fixed_by_checkpoint = True
    speed_spread = 0.01
    options = (
        Option(False),
        Option(
            True,
            label="double quantization",
            meaning="the 4-bit weights' scales are quantized too",
            effect=Effect("nested quantization"),
            cost=Cost(speed=0.99),
        ),
    )
    applies = Upcast.applies

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        workload = context.workload
        if workload.load_in_8bit:
            yield Rule("double_quant is for 4-bit weights", lambda c: c.double_quant, is_obvious=True)
        elif workload.stored_bits:
            stored = bool(workload.stored_bits.get("bnb_4bit_use_double_quant"))
            reason = f"this checkpoint was saved with {format_setting(self.name, stored)}"
            yield Rule(reason, lambda c: c.double_quant is (not stored), is_obvious=True)

    def beyond_arguments(self, candidate: Candidate, workload: Workload, layers: int) -> str:
        if workload.load_in_8bit:
            return "8-bit weights"
        kind = str(workload.stored_bits.get("bnb_4bit_quant_type", "nf4")).upper()
        words = f"{kind} weights ({format_setting(self.name, candidate.double_quant)})"
        if workload.has_4bit_experts and workload.has_fused_experts:
            words += " and NF4 experts, which stock transformers leaves unquantized"
        return words
