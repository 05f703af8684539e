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

    # Objects, so that a count of layers stays a whole number beside a trial that has none.
    knobs = {knob: [row.trial.knobs.get(knob) for row in rows] for knob in knob_names(rows)}
    columns = {knob: pandas.array(values, dtype=object) if None in values else values for knob, values in knobs.items()}
    columns["outcome"] = [str(row.trial.outcome) for row in rows]
    if any(row.card for row in rows):
        columns["card"] = [row.card for row in rows]
        columns["uncertain"] = [bool(row.trial.prediction and row.trial.prediction.is_uncertain) for row in rows]
    for name in _FIGURES:
        columns[name] = pandas.array([getattr(row.trial, name) for row in rows], dtype="float64")
    for name, values in _answers(rows).items():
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


def _answers(rows: list[Row]) -> dict[str, list[float | None]]:
    """The figures that only some runs have."""
    ranges = [row.trial.speed_range or (None, None) for row in rows]
    return {
        "speed_low": [low for low, _ in ranges],
        "speed_high": [high for _, high in ranges],
        "run_seconds": [row.trial.run_seconds for row in rows],
        "run_cost": [row.trial.run_cost for row in rows],
    }


def effects_frame(rows: list[Row]) -> "DataFrame":
    import pandas

    columns = ["knob", "before", "after", "along_with", "speed_ratio", "memory_change_bytes"]
    records = [
        (
            *(effect.knob, *effect.values, effect.brought_along, effect.speed_ratio, effect.memory_change_bytes),
            *(effect.before.number, effect.after.number, effect.after.trial.evidence),
        )
        for effect in knob_effects(rows)
    ]
    return pandas.DataFrame(records, columns=[*columns, "trial_before", "trial_after", "evidence"])
