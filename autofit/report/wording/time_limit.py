"""What a search says of its own time: at its start, and when a limit has cut it short."""

import math
from collections.abc import Sequence

from autofit.records.run import Unmeasured
from autofit.report.wording.time_and_cost import time_text

# A limit that is advised leaves room to start again, and for an estimate that is too low.
_STARTING_SECONDS = 30
_MARGIN = 1.5


def announcement(seconds: float) -> str:
    return f"up to {time_text(seconds)} (predicted). time= sets a limit of your own"


def unmeasured_note(unmeasured: Sequence[Unmeasured], *, needs_new_limit: bool) -> str:
    """Say what was not measured, and which time limit would be enough."""
    needed = sum(each.seconds for each in unmeasured)
    missing = f"Time ran out. Not measured: {'; '.join(each.what for each in unmeasured)}."
    limit = _MARGIN * needed + _STARTING_SECONDS
    setting = f"{math.ceil(limit / 60)}m"
    if needs_new_limit:  # With the same one, tuning would reuse its winner.
        advice = f'With time="{setting}", tuning goes on from here and should finish.'
    else:
        advice = f"The same command goes on from here, and with time={setting} it should finish."
    return f"{missing} That needs about {time_text(needed)} more (predicted). {advice}"
