"""The attention kernel."""

from collections.abc import Iterator

from autofit.knobs.knob import Candidate, Knob, Option, Rule, SearchContext


def sdpa_keeps_scores(candidate: Candidate, context: SearchContext) -> bool:
    """Whether plain sdpa falls to CUDA's math kernel: grouped keys need flash, and so Ampere and half precision."""
    has_flash = context.device.has_flash and not candidate.computes_in_fp32
    return context.device.type.is_gpu and bool(context.model.repeated_key_width) and not has_flash


class Attention(Knob):
    """the kernel; sdpa-repeat repeats grouped keys, for cards with no flash kernel"""

    name, spellings, needs_reload = "attention", {"flash": "flash_attention_2"}, True
    options = (
        Option("sdpa"),
        Option(
            "sdpa-repeat",
            "repeated keys",
            meaning="lets attention use its low-memory kernel where there is no flash kernel",
            beyond_arguments="the sdpa-repeat attention function, which autofit adds to transformers",
            checked_against="sdpa",
        ),
        Option("flash_attention_2", "flash attention", package="flash-attn", needs_gpu=True, checked_against="eager"),
        Option("eager", "eager attention", meaning="plain matrix products, with no fused kernel"),
    )

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        reason = "sdpa-repeat gains only with grouped keys, on a GPU in fp32 or one older than Ampere"
        yield Rule(reason, lambda c: c.attention == "sdpa-repeat" and not sdpa_keeps_scores(c, context), (self.name,))
        if missing := [str(value) for value in self.searched if value not in (*context.model.attention, "eager")]:
            reason = f"{context.model.architecture} has no attention={' or '.join(missing)}"
            yield Rule(reason, lambda c: c.attention in missing)
        is_old = not context.device.supports_bf16
        reason = "flash attention needs half precision, and an Ampere card or newer"
        yield Rule(reason, lambda c: c.attention == "flash_attention_2" and (is_old or c.computes_in_fp32))
