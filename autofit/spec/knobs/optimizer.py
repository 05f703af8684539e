"""The knob that chooses the optimizer. spec/optimizers.py declares its values."""

from collections.abc import Iterator, Mapping
from typing import Any

from autofit import values
from autofit.errors import nearest
from autofit.spec.knobs.knob import Candidate, Effect, Knob, Option, Rule, SearchContext, Value, Workload
from autofit.spec.optimizers import OPTIMIZERS, SPELLINGS, STOCK, Optimizer, names_in_trainer, optimizer_named
from autofit.spec.owners import Owner


def _option(optimizer: Optimizer) -> Option:
    return Option(
        optimizer.name,
        label=optimizer.label,
        meaning=optimizer.meaning,
        is_searched=optimizer.is_searched,
        beyond_arguments=optimizer.label if optimizer.factory else "",
        needs_trainer=bool(optimizer.factory),
    )


class Optim(Knob):
    """the optimizer; it also takes adafactor, sgd and Trainer's other names"""

    name = "optim"
    options = tuple(_option(optimizer) for optimizer in OPTIMIZERS.values() if not optimizer.refusal)
    spellings = SPELLINGS
    is_tuned = True
    speed_spread = 0.01
    shapes_gradient = False

    def read(self, key: str, given: object) -> str:
        name = str(given).strip().lower().removeprefix("torch.").replace("-", "_")
        name = SPELLINGS.get(name, name)
        if name not in OPTIMIZERS and name not in names_in_trainer():
            advice = f"Choose from {', '.join(str(option.value) for option in self.options)}."
            if close := nearest(name, [*OPTIMIZERS, *SPELLINGS]):
                advice = f"Did you mean {key}={SPELLINGS.get(close, close)}?"
            values.refuse(key, given, f"is not known. {advice}")
        return name

    def obstacle(self, value: Value) -> str | None:
        return optimizer_named(str(value)).obstacle()

    def label(self, candidate: Candidate) -> str:
        return candidate.optimizer.label

    def effect(self, candidate: Candidate) -> Effect | None:
        return _change(optimizer_named(STOCK), candidate.optimizer)

    def effect_for(self, candidate: Candidate, owner: Owner) -> Effect | None:
        if self.name in owner.fixed_knobs:
            return None
        return _change(optimizer_named(owner.optim), candidate.optimizer)

    def arguments(self, candidate: Candidate, workload: Workload, layers: int) -> Mapping[str, Any]:
        # TrainingArguments refuses a name that it does not know.
        return {"optim": STOCK if candidate.optimizer.factory else candidate.optim}

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        yield Rule(
            "LISA drops the state of the layers that rest, which this optimizer does not allow. Use another optim",
            lambda c: c.lisa_layers and not c.optimizer.can_drop_state,
        )
        if not context.device.type.supports("paging"):
            yield Rule(
                "paged optimizers do not page on a CPU",
                lambda c: c.optimizer.is_paged,
                unless_named=(self.name,),
            )
        elif context.allow_spill:
            yield Rule(
                "this optimizer's paged state can only be measured whole, on the card. Leave allow_spill out",
                lambda c: not c.optimizer.can_spill,
                binds_tuning=True,
            )
        else:
            yield Rule(
                "paged_adamw_32bit saves nothing without allow_spill=true",
                lambda c: c.optim == "paged_adamw_32bit",
                unless_named=(self.name,),
            )


def _change(before: Optimizer, after: Optimizer) -> Effect | None:
    if after.algorithm != before.algorithm:
        swap = f"{after.label} in place of {before.algorithm}"
        return Effect(f"{swap}, which changes learning and may need another learning rate", kind="optimizer")
    if after.bits == before.bits:
        return None
    return Effect(f"{after.bits}-bit optimizer state" if after.bits else "optimizer state that is not quantized")
