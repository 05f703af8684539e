"""Where a trial's speed comes from. Only the speed of whole steps of the user's rows is called measured."""

from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.values import counted


def is_from_real_steps(run: Run, trial: Trial) -> bool:
    """Return whether the speed was timed on whole steps of the data, and not scaled up from a micro-batch or two."""
    if trial.provisional or not trial.timings:
        return False
    if trial.plan:
        return True
    # A fixed split is timed so when its attention backends are compared.
    comparisons = [each for each in run.plan_trials if each.kind == "backends"]
    return any(trial.timings in (each.timings, each.other_backend_timings) for each in comparisons)


def speed_source(run: Run, trial: Trial) -> str:
    """Say how the speed of a trial that ran was found, with the range of its timings if it has several."""
    if trial.provisional:
        return "a rough timing, and only a guide"
    if is_from_real_steps(run, trial):
        source = f"measured on {counted(len(trial.timings), 'step')} of your data"
    else:
        source = f"scaled up from micro-batches, {counted(trial.times_timed, 'timing')}"
    if timings := timings_range(trial):
        source += f" ({timings})"
    return source


def timings_range(trial: Trial) -> str:
    """Return its slowest timing and its fastest. One odd timing would make a ± figure larger than the speed itself."""
    if len(trial.timings) < 2:
        return ""
    return f"{min(trial.timings):,.0f} to {max(trial.timings):,.0f}"
