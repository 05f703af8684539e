"""Fusing the stock kernels."""

from collections.abc import Iterator
from typing import Any

from autofit.errors import BadInput
from autofit.spec.knobs.knob import Cost, Knob, Option, Rule, SearchContext


class Kernels(Knob):
    """Liger's fused Triton kernels"""

    name = "kernels"
    is_extra = True
    speed_spread = 0.08
    may_save_memory = True
    options = (
        Option("stock"),
        Option(
            "liger",
            label="Liger kernels",
            meaning="fused Triton kernels for the norms, the MLP and the loss",
            arguments={"use_liger_kernel": True},
            cost=Cost(speed=1.1, activations=0.7, chunks_loss=True),
            package="liger-kernel",
            feature="triton",
            needs_own_worker=True,
            is_traced=False,
        ),
    )

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        yield Rule("Liger brings its own chunked loss", lambda c: c.kernels == "liger" and c.loss == "chunked")
        yield Rule(
            "Liger replaces the MLP's forward", lambda c: c.kernels == "liger" and c.mlp == "tiled", is_obvious=True
        )


class Compile(Knob):
    """torch.compile: regional compiles one layer for all that are alike, and true the whole model"""

    name = "compile"
    is_extra = True
    is_tuned = True
    needs_trainer = True
    speed_spread = 0.08
    options = (
        Option(False),
        Option(
            "regional",
            label="compiled layers",
            meaning="torch.compile, on each layer by itself",
            beyond_arguments="compiled layers",
            cost=Cost(speed=1.1, activations=0.7, warm_up=25),
            needs_own_worker=True,
            is_traced=False,
        ),
        Option(
            True,
            label="torch.compile",
            arguments={"torch_compile": True, "tf32": False},  # Compiling would otherwise turn TF32 on.
            cost=Cost(speed=1.1, activations=0.7, warm_up=1, layer_warm_up=3),
            is_searched=False,
            needs_own_worker=True,
            is_traced=False,
        ),
    )

    def read(self, key: str, given: object) -> Any:
        if str(given).strip().lower() == "regional":
            return "regional"
        try:
            return super().read(key, given)
        except BadInput:
            raise BadInput(f"{key}={str(given)[:80]} is not one of false, regional and true.") from None

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if not context.device.type.supports("quick-compile"):
            yield Rule(
                "torch.compile takes minutes on a CPU",
                lambda c: c.compile,
                unless_named=(self.name,),
                binds_tuning=True,
            )
        reason = "tuning compiles by layer; for the whole model, set torch_compile=True in your arguments"
        yield Rule(reason, lambda c: c.compile is True, binds_tuning=True, binds_search=False)
        reason = "each LISA draw would compile the model again"
        yield Rule(reason, lambda c: c.compile and c.lisa_layers, binds_tuning=True)
