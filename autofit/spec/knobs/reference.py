"""When DPO's reference model runs."""

from autofit.spec.knobs.knob import Knob, Option, WorkloadSettings


class PrecomputeRefLogProbs(Knob):
    """DPO: run the reference once over the data, before training, at a batch of its own"""

    name = "precompute_ref_log_probs"
    is_optional = True
    is_tuned = True
    needs_trainer = True
    speed_spread = 0.05
    options = (
        Option(False),
        Option(
            True,
            label="reference precomputed",
            arguments={"precompute_ref_log_probs": True},
            meaning="the reference runs once, before training",
        ),
    )
    is_for = "DPO in one process, on a table of text whose reference is fixed and has not run yet. Use that"

    def exists(self, settings: WorkloadSettings) -> bool:
        return settings.trainer_kind.can_precompute_reference and settings.processes == 1
