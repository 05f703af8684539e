"""The attention kernel."""

from collections.abc import Iterator

from autofit.spec.knobs.batching import rows_differ
from autofit.spec.knobs.knob import Candidate, Knob, Option, Rule, SearchContext


def sdpa_keeps_scores(candidate: Candidate, context: SearchContext) -> bool:
    """Whether plain sdpa falls to CUDA's math kernel: grouped keys need flash, and so Ampere and half precision."""
    has_grouped_keys = bool(context.model.repeated_key_width)
    return has_grouped_keys and not context.device.fuses_grouped_attention(in_fp32=candidate.computes_in_fp32)


class Attention(Knob):
    """the kernel; sdpa-repeat repeats grouped keys, for cards with no flash kernel"""

    name = "attention"
    spellings = {"flash": "flash_attention_2"}
    needs_reload = True
    options = (
        Option("sdpa"),
        Option(
            "sdpa-repeat",
            label="sdpa with repeated KV heads",
            meaning="lets attention use its low-memory kernel where there is no flash kernel",
            beyond_arguments="the sdpa-repeat attention function, which autofit adds to transformers",
            checked_against="sdpa",
        ),
        Option(
            "flash_attention_2",
            label="flash attention",
            package="flash-attn",
            feature="flash-attention",
            checked_against="eager",
        ),
        Option("eager", label="eager attention", meaning="plain matmuls, with no fused kernel"),
    )

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        yield Rule(
            "sdpa-repeat gains only with grouped keys, on a GPU in fp32 or one older than Ampere",
            lambda c: c.attention == "sdpa-repeat" and not sdpa_keeps_scores(c, context),
            unless_named=(self.name,),
        )
        supported = (*context.model.attention, "eager")
        if missing := [str(value) for value in self.searched if value not in supported]:
            reason = f"{context.model.architecture} has no attention={' or '.join(missing)}"
            yield Rule(reason, lambda c: c.attention in missing)
        text_config = context.workload.config.get("text_config") or context.workload.config
        if text_config.get("attn_logit_softcapping"):
            yield Rule(
                "sdpa leaves out this model's attention soft-capping",
                lambda c: c.attention.startswith("sdpa"),
                unless_named=(self.name,),
            )
        is_before_ampere = not context.device.supports_bf16
        yield Rule(
            "flash attention needs half precision, and an Ampere card or newer",
            lambda c: c.attention == "flash_attention_2" and (is_before_ampere or c.computes_in_fp32),
        )


class CudnnAttention(Knob):
    """whether sdpa may use cuDNN's kernel; from the H100 on, both are timed if rows differ in length"""

    name = "cudnn_attention"
    is_optional = True
    shapes_gradient = False
    options = (
        Option(True, is_searched=False),
        Option(
            False,
            label="no cuDNN attention",
            meaning="that kernel pauses to prepare each new shape of batch",
            beyond_arguments="torch.backends.cuda.enable_cudnn_sdp(False)",
            is_searched=False,
        ),
    )

    def applies(self, candidate: Candidate) -> bool:
        return candidate.attention == "sdpa" and not candidate.computes_in_fp32

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if context.device.has_cudnn_attention and rows_differ(context.workload):
            yield Rule(
                "a short trial would hide what cuDNN's attention costs, so the winner is timed with it on your data",
                lambda c: c.cudnn_attention,
                unless_named=(self.name,),
                binds_tuning=True,
                is_obvious=True,
            )
