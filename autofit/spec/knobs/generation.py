"""How many completions a trainer generates at once."""

from typing import Any

from autofit import values
from autofit.errors import BadInput
from autofit.spec.keys import MAX_BATCH
from autofit.spec.knobs.knob import Effect, Knob, Option, Value, WorkloadSettings

AUTO = "auto"


class GenerationBatch(Knob):
    """GRPO: completions that are generated at once; auto takes them all if that fits, and else the most that do"""

    name = "generation_batch"
    is_optional = True
    is_tuned = True
    needs_trainer = True
    shapes_gradient = False
    speed_spread = 0
    # Generation's peak depends on no other knob of a step, so a confirmation finds the number by itself.
    options = (Option(AUTO),)
    is_for = "GRPO or RLOO, generating with the model that trains. Use objective=grpo or autofit.tune_trainer"

    def exists(self, settings: WorkloadSettings) -> bool:
        return settings.trainer_kind.generates

    def read(self, key: str, given: object) -> Any:
        return AUTO if str(given).strip().lower() == AUTO else values.whole_number(1, MAX_BATCH, 16)(key, given)

    def read_all(self, key: str, given: object) -> tuple[Value, ...]:
        listed = super().read_all(key, given)
        if len(listed) > 1:
            raise BadInput(f"{key} takes one number. Leave it out to have the largest that fits.")
        return listed

    def option_for(self, value: Value) -> Option:
        if value == AUTO:
            return self.options[0]
        effect = Effect("generating in pieces draws other samples from the same distribution", counts=False)
        return Option(value, label=f"generating {value} at a time", effect=effect, needs_trainer=True)
