"""The two constants of time on a user's machine, from a search that ran there: the host's pace and the card's."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autofit.devices.gpus import USUAL_HOST, Gpu
from autofit.predict.planning.predictor import Runs, predict_speed
from autofit.predict.tracing.tracer import Tracer
from autofit.records.trial import Trial
from autofit.spec.workload import Workload

MOST_TRIALS = 6
_HOSTS = USUAL_HOST * 1.04 ** np.arange(-36, 25)
_RATES = 1.03 ** np.arange(-30, 16)
_PRIOR_WEIGHT = 0.02
"""A constant that no trial depends on stays as it was."""
_SHOWS = 1.1
"""A trial shows the host if one that is a quarter slower would slow it by this."""


class Calibration(NamedTuple):
    host: float | None
    """None if no trial waited for it."""
    rate: float
    """The card's pace over the catalogue's."""
    trials: int
    error: float
    """The median that is left on those trials."""

    def applied_to(self, gpu: Gpu, is_its_card: bool) -> Gpu:
        """A host that the user describes stands."""
        gpu = _paced(gpu, self.rate) if is_its_card else gpu
        return replace(gpu, host_slowness=self.host, knows_host=True) if self.host and not gpu.knows_host else gpu


def usable(trials: Sequence[Trial]) -> list[Trial]:
    """Spread over the micro-batches, since small ones show the host and large ones the card."""
    timed = {trial.candidate: trial for trial in trials if trial.fits and trial.tokens_per_second}
    plain = [c for c in timed if c.batching == "fixed" and not c.parallel and all(o.is_traced for o in c.options())]
    plain = sorted((c for c in plain if not c.precompute_ref_log_probs), key=lambda candidate: candidate.micro_batch)
    places = np.linspace(0, len(plain) - 1, min(len(plain), MOST_TRIALS)).round().astype(int)
    return [timed[plain[place]] for place in places]


def calibrate(workload: Workload, trials: Sequence[Trial], gpu: Gpu) -> Calibration:
    tracer, runs = Tracer(workload.at_its_longest().of_one_process(), pads=False), Runs()
    measured = np.array([trial.tokens_per_second for trial in trials])

    def speeds(host: float, rate: float) -> np.ndarray:
        card = replace(_paced(gpu, rate), host_slowness=host)
        return np.array([predict_speed(tracer, trial.candidate, card, runs, workload.data) for trial in trials])

    def misfit(constants: tuple[float, float]) -> float:
        moved = np.abs(np.log(np.array(constants) / (USUAL_HOST, 1))).sum()
        return float(np.abs(np.log(speeds(*constants) / measured)).mean() + _PRIOR_WEIGHT * moved)

    host, rate = map(float, min(itertools.product(_HOSTS, _RATES), key=misfit))
    shows_host = (speeds(host, rate) / speeds(1.25 * host, rate)).max() > _SHOWS
    error = float(np.median(np.abs(speeds(host, rate) / measured - 1)))
    return Calibration(host if shows_host else None, rate, len(trials), error)


def _paced(gpu: Gpu, rate: float) -> Gpu:
    rates = ("bytes_per_second", "half_flops", "fp32_flops")
    return replace(gpu, **{name: rate * getattr(gpu, name) for name in rates})
