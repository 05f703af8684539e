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
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload

MOST_TRIALS = 6
_HOSTS = USUAL_HOST * 1.04 ** np.arange(-36, 25)
_RATES = 1.03 ** np.arange(-30, 16)
_PRIOR_WEIGHT = 0.02
"""The penalty for moving a constant from its usual value, so that one that no trial depends on stays there."""
_SLOWER_HOST = 1.25
_NOTICEABLE_SLOWDOWN = 1.1
"""The trials tell the host's pace only if a `_SLOWER_HOST` would slow one of them by this."""


class Calibration(NamedTuple):
    host: float | None
    """The host's slowness. None if no trial waited for the host."""
    rate: float
    """The card's pace over the catalogue's."""
    trials: int
    error: float
    """The median error of speed that is left on those trials."""

    def applied_to(self, gpu: Gpu, is_its_card: bool) -> Gpu:
        """Return the card as it would run in the user's machine. A host that the user has described stands."""
        if is_its_card:
            gpu = _paced(gpu, self.rate)
        if self.host and not gpu.knows_host:
            gpu = replace(gpu, host_slowness=self.host, knows_host=True)
        return gpu


def usable(trials: Sequence[Trial]) -> list[Trial]:
    """Pick a few trials, spread over the micro-batches, since small ones show the host and large ones the card."""
    timed = {trial.candidate: trial for trial in trials if trial.fits and trial.tokens_per_second}
    candidates = sorted(filter(_is_wholly_traced, timed), key=lambda candidate: candidate.micro_batch)
    count = min(len(candidates), MOST_TRIALS)
    indices = np.linspace(0, len(candidates) - 1, count).round().astype(int)
    return [timed[candidates[index]] for index in indices]


def calibrate(workload: Workload, trials: Sequence[Trial], gpu: Gpu) -> Calibration:
    """Search a grid for the two constants under which the predicted speeds come closest to the measured ones."""
    tracer = Tracer(workload.at_its_longest().of_one_process(), pads=False)
    runs = Runs()
    measured = np.array([trial.tokens_per_second for trial in trials])

    def speeds(host: float, rate: float) -> np.ndarray:
        card = replace(_paced(gpu, rate), host_slowness=host)
        return np.array([predict_speed(tracer, trial.candidate, card, runs, workload.data) for trial in trials])

    def misfit(constants: tuple[float, float]) -> float:
        error = np.abs(np.log(speeds(*constants) / measured)).mean()
        distance_from_usual = np.abs(np.log(np.array(constants) / (USUAL_HOST, 1))).sum()
        return float(error + _PRIOR_WEIGHT * distance_from_usual)

    host, rate = map(float, min(itertools.product(_HOSTS, _RATES), key=misfit))
    fitted = speeds(host, rate)
    shows_host = (fitted / speeds(_SLOWER_HOST * host, rate)).max() > _NOTICEABLE_SLOWDOWN
    return Calibration(
        host=host if shows_host else None,
        rate=rate,
        trials=len(trials),
        error=float(np.median(np.abs(fitted / measured - 1))),
    )


def _is_wholly_traced(candidate: Candidate) -> bool:
    if candidate.batching != "fixed" or candidate.parallel or candidate.precompute_ref_log_probs:
        return False
    return all(option.is_traced for option in candidate.options())


def _paced(gpu: Gpu, rate: float) -> Gpu:
    return replace(
        gpu,
        bytes_per_second=rate * gpu.bytes_per_second,
        half_flops=rate * gpu.half_flops,
        fp32_flops=rate * gpu.fp32_flops,
    )
