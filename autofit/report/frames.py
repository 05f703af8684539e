"""A run as pandas tables. pandas is imported on use, because `autofit show` has no time for it."""

from typing import TYPE_CHECKING

from autofit.records.trial import Breakdown
from autofit.report.knob_effects import knob_effects
from autofit.report.trial_rows import Row, knob_names

if TYPE_CHECKING:
    from pandas import DataFrame

_FIGURES = ("tokens_per_second", "needed_bytes", "peak_bytes", "peak_allocated_bytes", "peak_reserved_bytes")
_FACTS = ("evidence", "kind", "confirmed", "phase", "reason", "seconds")


def trials_frame(rows: list[Row]) -> "DataFrame":
    import pandas

    columns = {}
    for knob in knob_names(rows):
        settings = [row.trial.knobs.get(knob) for row in rows]
        # As objects, a count of layers stays a whole number beside a trial that has none.
        columns[knob] = pandas.array(settings, dtype=object) if None in settings else settings
    columns["outcome"] = [str(row.trial.outcome) for row in rows]
    if any(row.card for row in rows):
        columns["card"] = [row.card for row in rows]
        columns["uncertain"] = [row.is_uncertain for row in rows]
    for name in _FIGURES:
        columns[name] = pandas.array([getattr(row.trial, name) for row in rows], dtype="float64")
    for name, values in _optional_figures(rows).items():
        if any(value is not None for value in values):
            columns[name] = pandas.array(values, dtype="float64")
    columns["winner"] = [row.is_winner for row in rows]
    columns["on_frontier"] = [row.on_frontier for row in rows]
    columns["on_method_frontier"] = [row.on_method_frontier for row in rows]
    for name in _FACTS:
        columns[name] = [getattr(row.trial, name) for row in rows]
    for name in Breakdown.model_fields:
        columns[name] = pandas.array([getattr(row.trial.breakdown, name, None) for row in rows], dtype="float64")
    return pandas.DataFrame(columns, index=pandas.Index([row.number for row in rows], name="trial"))


def _optional_figures(rows: list[Row]) -> dict[str, list[float | None]]:
    """Return the columns that only some runs have."""
    ranges = [row.trial.speed_range or (None, None) for row in rows]
    return {
        "speed_low": [low for low, _ in ranges],
        "speed_high": [high for _, high in ranges],
        "run_seconds": [row.trial.run_seconds for row in rows],
        "run_cost": [row.trial.run_cost for row in rows],
    }


def effects_frame(rows: list[Row]) -> "DataFrame":
    import pandas

    effects = knob_effects(rows)
    return pandas.DataFrame(
        {
            "knob": [effect.knob for effect in effects],
            "before": [effect.values[0] for effect in effects],
            "after": [effect.values[1] for effect in effects],
            "along_with": [effect.brought_along for effect in effects],
            "speed_ratio": [effect.speed_ratio for effect in effects],
            "memory_change_bytes": [effect.memory_change_bytes for effect in effects],
            "trial_before": [effect.before.number for effect in effects],
            "trial_after": [effect.after.number for effect in effects],
            "evidence": [effect.after.trial.evidence for effect in effects],
        }
    )
