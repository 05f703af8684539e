"""The dtypes of the weights, of the adapters and of the arithmetic."""

from collections.abc import Iterator

from autofit.spec.knobs.knob import Candidate, Cost, Effect, Knob, Option, Rule, SearchContext, Workload

BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
_SPELLINGS = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_PRECISION_KNOBS = ("dtype", "adapter_dtype", "autocast")


def _dtypes_used(candidate: Candidate) -> set[str | None]:
    return {candidate.dtype, candidate.adapter_dtype, candidate.autocast}


class Dtype(Knob):
    """the weights, as they are loaded"""

    name = "dtype"
    spellings = _SPELLINGS
    needs_reload = True
    options = (Option("fp32"), Option("bf16"), Option("fp16"))
    speed_spread = 0.08

    def label(self, candidate: Candidate) -> str:
        if candidate.method == "qlora":
            return f"{candidate.dtype} for what is not quantized"
        return f"{candidate.dtype} weights"

    def effect(self, candidate: Candidate) -> Effect | None:
        if candidate.dtype == "fp32":
            return None
        if candidate.has_adapters:
            return Effect(f"frozen weights compute in {candidate.dtype}", counts=False)
        return Effect(f"weights train in {candidate.dtype}, with no fp32 copy")

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if not context.device.type.supports("fp16-autocast"):
            yield Rule("autocast=fp16 needs CUDA", lambda c: c.autocast == "fp16")
        if context.device.supports_bf16:
            yield Rule(
                "fp16 gains nothing where bf16 works",
                lambda c: "fp16" in _dtypes_used(c),
                unless_named=_PRECISION_KNOBS,
            )
        else:
            yield Rule(f"{context.device.name} has no bf16; use fp16", lambda c: "bf16" in _dtypes_used(c))
        yield Rule("bf16 and fp16 cannot be mixed", lambda c: {"bf16", "fp16"} <= _dtypes_used(c))
        reason = "weights cannot train in fp16; keep them in fp32, with autocast=fp16"
        yield Rule(reason, lambda c: c.trainable_dtype == "fp16")
        reason = "fp16 weights without autocast=fp16 get no loss scaling"
        yield Rule(reason, lambda c: c.dtype == "fp16" and c.autocast != "fp16", unless_named=("dtype", "autocast"))


class AdapterDtype(Knob):
    """LoRA's adapters; in fp32 they keep more activations"""

    name = "adapter_dtype"
    spellings = _SPELLINGS
    is_optional = True
    needs_reload = True
    options = (Option("fp32"), Option("bf16"), Option("fp16", is_searched=False))
    speed_spread = 0.08

    def applies(self, candidate: Candidate) -> bool:
        return candidate.has_adapters

    def label(self, candidate: Candidate) -> str:
        if candidate.adapter_dtype == candidate.dtype:
            return ""
        return f"{candidate.adapter_dtype} adapters"

    def effect(self, candidate: Candidate) -> Effect | None:
        return None if candidate.adapter_dtype == "fp32" else Effect("adapters train in half precision")

    def beyond_arguments(self, candidate: Candidate, workload: Workload, layers: int) -> str:
        return f"LoRA adapters in {candidate.adapter_dtype}"

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        reason = "bf16 adapters gain nothing on fp32 weights"
        yield Rule(
            reason, lambda c: c.adapter_dtype == "bf16" and (c.dtype == "fp32" or c.upcast), unless_named=(self.name,)
        )
        kind = context.workload.trainer_kind
        if kind.casts_adapters and not context.workload.whole_logits:
            reason = f"{kind.trainer_class} casts QLoRA's adapters to bf16 under bf16 autocast"
            yield Rule(reason, lambda c: c.method == "qlora" and c.autocast == "bf16" and c.adapter_dtype != "bf16")


class Autocast(Knob):
    """mixed precision; also bf16=true and fp16=true"""

    name = "autocast"
    is_tuned = True
    speed_spread = 0.06
    spellings = _SPELLINGS | dict.fromkeys(("off", "false", "no"), "none")
    options = (
        Option("none", arguments={"bf16": False, "fp16": False}),
        Option("bf16", arguments={"bf16": True, "fp16": False}, effect=Effect("bf16 autocast", counts=False)),
        Option("fp16", arguments={"bf16": False, "fp16": True}, effect=Effect("fp16 autocast")),
    )

    def label(self, candidate: Candidate) -> str:
        if candidate.autocast == "none":
            return ""
        return f"{candidate.autocast} autocast"

    def meaning(self, candidate: Candidate) -> str:
        return f"matmuls run in {candidate.autocast}"

    def cost(self, candidate: Candidate) -> Cost:
        """Return the cost of the casts. What half precision gains depends on the device, so the formula says that."""
        if candidate.autocast == "none":
            return Cost()
        speed = 1.0
        if candidate.dtype == "fp32" or candidate.upcast:  # Every linear map casts its input.
            speed *= 0.92
        if candidate.trainable_dtype != "fp32":  # The weights are in half precision already.
            speed *= 0.98
        return Cost(speed=speed)

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        unsafe = {"fp16"} if context.device.supports_bf16 else {"fp16", "bf16"}
        yield Rule(
            "this precision may not work here",
            lambda c: c.autocast in unsafe,
            unless_named=(self.name,),
            binds_tuning=True,
            binds_search=False,
        )
