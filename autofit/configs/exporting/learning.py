"""A run's learning rate, schedule and loss, as the keys of an export."""

from typing import Any

from autofit.configs.format import ConfigFormat
from autofit.configs.reading.meaning import listed, meaning_of_run, measured_data
from autofit.configs.text.editing import Changes
from autofit.errors import BadInput
from autofit.records.run import Run

SETTINGS_ONLY = "Add settings_only=true for the measured settings alone."


def keys_for_copy(format: ConfigFormat, run: Run) -> Changes:
    """Return what a copy of the run's own file lacks: the epochs that were given beside it."""
    assert run.origin is not None
    key = _key_for(format, "num_train_epochs", run.workload.epochs)
    return {key: _tidy(run.workload.epochs)} if key and "epochs" in run.origin.typed else {}


def keys_for_new_file(format: ConfigFormat, run: Run) -> Changes:
    """Return the keys that make a new file learn as the run would. Raise if its config has one that cannot be said."""
    if run.origin is None:
        return _keys_for(format, run.workload.epoch_fields)
    meaning = meaning_of_run(run, SETTINGS_ONLY)
    known = format.learning_keys
    defaults = known.defaults_for(run.workload)
    fields = {name: value for name, value in meaning.fields.items() if value != defaults.get(name)}

    lost = [*meaning.uncarried, *(name for name, value in fields.items() if not _key_for(format, name, value))]
    if format.data_keys and meaning.needs_other_rows(measured_data(run.workload), run.origin.working_folder):
        lost += meaning.row_keys
    changes = _keys_for(format, fields)
    if meaning.settings.get("use_rslora"):
        if known.rslora:
            changes[known.rslora] = True
        else:
            lost.append("use_rslora")
    if lost:
        raise BadInput(
            f"What {run.origin.path} learns may depend on {listed(lost)}, which autofit cannot carry into a new file "
            f"for {format.title}. Leave to= out for a copy of your file, which keeps every key. {SETTINGS_ONLY}"
        )
    return changes


def _keys_for(format: ConfigFormat, fields: dict[str, Any]) -> Changes:
    keys = {name: _key_for(format, name, value) for name, value in fields.items()}
    return {key: _tidy(fields[name]) for name, key in keys.items() if key}


def _key_for(format: ConfigFormat, field: str, value: Any) -> str | None:
    known = format.learning_keys
    if field == "warmup_steps" and 0 < value < 1:
        return known.warmup_share
    return next((key for key, name in known.fields.items() if name == field), None)


def _tidy(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
