"""How QLoRA holds its frozen weights."""

from collections.abc import Iterator

from autofit.knobs.knob import Candidate, Cost, Effect, Knob, Option, Rule, SearchContext


class Upcast(Knob):
    """QLoRA: peft's preparation, which makes whatever is not quantized fp32"""

    name, is_optional, needs_reload = "upcast", True, True
    options = (Option(False), Option(True, "upcast", beyond_arguments="prepare_model_for_kbit_training"))

    def applies(self, candidate: Candidate) -> bool:
        return candidate.method == "qlora"

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        yield Rule("upcast changes nothing with dtype=fp32", lambda c: c.upcast and c.dtype == "fp32", (self.name,))


class DoubleQuant(Knob):
    """QLoRA: quantize the scales too, which saves 0.4 bits a weight"""

    name, is_optional, needs_reload = "double_quant", True, True
    speed_spread = 0.01
    options = (
        Option(False, beyond_arguments="NF4 weights (double_quant=false)"),
        Option(True, "nested", {}, "NF4 weights (double_quant=true)", Effect("nested quantization"), Cost(speed=0.99)),
    )
    applies = Upcast.applies
