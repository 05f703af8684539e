"""Fusing the stock kernels."""

from collections.abc import Iterator
from typing import Any

from autofit.knobs.knob import Cost, Knob, Option, Rule, SearchContext

_FUSED: dict[str, Any] = {"needs_own_worker": True, "is_traced": False}


class Kernels(Knob):
    """Liger's fused Triton kernels"""

    name, is_extra, speed_spread, may_save_memory = "kernels", True, 0.08, True
    options = (
        Option("stock"),
        Option(
            "liger",
            "liger",
            arguments={"use_liger_kernel": True},
            cost=Cost(speed=1.1, activations=0.7, chunks_loss=True),
            package="liger-kernel",
            needs_gpu=True,
            **_FUSED,
        ),
    )

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if context.workload.is_sft:
            yield Rule("SFTTrainer has deprecated Liger", lambda c: c.kernels == "liger")
        yield Rule("Liger brings its own chunked loss", lambda c: c.kernels == "liger" and c.loss == "chunked")


class Compile(Knob):
    """torch.compile"""

    name, is_extra, speed_spread = "compile", True, 0.08
    options = (
        Option(False),
        # Compiling would otherwise turn TF32 on.
        Option(True, "compile", {"torch_compile": True, "tf32": False}, cost=Cost(1.1, 0.7, warm_up=3), **_FUSED),
    )

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if not context.device.type.is_gpu:
            yield Rule("torch.compile takes minutes on a CPU", lambda c: c.compile, (self.name,))
        yield Rule("each LISA draw would compile the model again", lambda c: c.compile and c.lisa_layers)
