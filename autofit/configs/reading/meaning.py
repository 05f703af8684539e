"""What a config asks to be learned, for whatever trains outside a copy of that file.

The rule: each key is carried over, or is known to be harmless, or the caller is refused and sent to `export`.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from autofit.configs.common import adapters, frozen
from autofit.configs.common.learning_keys import LearningKeys, field_readers
from autofit.configs.format import ConfigFormat, Context, NamedData, Parsed
from autofit.configs.formats import format_named, read_config
from autofit.configs.text.document import Document, read_document
from autofit.configs.text.keys import Keys
from autofit.errors import BadInput
from autofit.records.run import Run
from autofit.spec.knobs import KNOBS
from autofit.spec.origin import Origin
from autofit.spec.settings import KEYS
from autofit.spec.workload import Workload

_MAPPINGS = ("accelerator_config", "gradient_accumulation_kwargs", "model_init_kwargs", "bnb_config_kwargs")
"""Keys whose inner keys are judged one by one."""
_NAMING_DATA = ("datasets", "dataset_name", "dataset_config", "dataset_train_split")
_MOST_LISTED = 8


@dataclass(frozen=True, kw_only=True)
class Meaning:
    fields: dict[str, Any]
    """The fields of the trainer's arguments, with the framework's defaults."""
    settings: dict[str, bool]
    """Changes to the workload."""
    uncarried: tuple[str, ...]
    """The keys that may change learning, and that neither a field nor a setting holds."""
    row_keys: tuple[str, ...]
    """The keys that name the file's data, or decide how its rows are made."""
    data: NamedData | None
    """The file's data, if autofit can read it as the framework would."""

    def needs_other_rows(self, measured: NamedData | None, working_folder: str) -> bool:
        """Whether the data that the search read, if any, only stands in for the rows that the file trains on."""
        if not self.row_keys:
            return False
        if measured is None or self.data is None or not self.data.is_same_as(measured, working_folder):
            return True
        return any(key not in _NAMING_DATA for key in self.row_keys)


class Carried(NamedTuple):
    workload: Workload
    """The workload with the config's settings. Its `data` is None unless those are the rows to train on."""
    fields: dict[str, Any]


def carried_over(run: Run, given: Collection[str], *, builds_rows: bool) -> Carried:
    """Return what the run's config adds to the measured settings. Raise if anything that it asks for would be lost.

    `given` names the fields that the caller sets itself. `builds_rows` is false if the caller brings its own rows.
    """
    if run.origin is None:
        return Carried(run.workload, {})
    meaning = meaning_of_run(run, "Or build your own Trainer, and call result.apply(trainer).")
    use_export = "Use `autofit export RUN`, which keeps every key, and train from that file."
    if uncarried := [key for key in meaning.uncarried if key not in given]:
        raise BadInput(
            f"What {run.origin.path} learns may depend on {listed(uncarried)}, which autofit cannot carry into "
            f"Python. {use_export} Or build your own Trainer, and call result.apply(trainer)."
        )
    workload = run.workload.model_copy(update=meaning.settings)
    if meaning.needs_other_rows(measured_data(workload), run.origin.working_folder):
        if builds_rows and workload.trains_on_its_data:
            raise BadInput(
                f"{run.origin.path} makes its own rows, with {listed(meaning.row_keys)}. The data that the search "
                f"read only stood in for them. {use_export} Or pass train_dataset=."
            )
        workload = workload.model_copy(update={"data": None})
    return Carried(workload, meaning.fields)


def meaning_of_run(run: Run, instead: str) -> Meaning:
    """Read the run's config again, since a run keeps none of its text. `instead` ends the error if it cannot be."""
    origin = run.origin
    assert origin is not None
    document = read_document(origin.path) if os.path.isfile(origin.path) else None
    if document is None or document.sha256 != origin.sha256:
        state = "is no longer there" if document is None else "has changed since the search"
        raise BadInput(
            f"This run began from {origin.path}, which {state}, so its learning rate and the like are unknown. "
            f"Put it back as it was, or search again. {instead}"
        )
    return meaning_of(format_named(origin.format, document), document, origin, run.workload)


def meaning_of(format: ConfigFormat, document: Document, origin: Origin, workload: Workload) -> Meaning:
    """Return what a file asks to be learned. The search has read it, so the user has overridden all that is refused."""
    parsed, keys = read_config(format, document, Context.of(workload), overridden=(*KNOBS, *KEYS))
    known = format.learning_keys
    fields, fields_keys = _fields(known, keys, workload)
    uncarried = [name for name, value in fields.items() if value is None]
    uncarried += _only_approximated(format, parsed, keys, origin, workload)
    row_keys = []
    for key in _keys_with_values(document.values):
        if key in keys.replaced or _is_harmless(known, keys, key):
            continue
        if re.fullmatch(known.of_rows, key):
            row_keys.append(key)
        elif key not in fields_keys and key != known.rslora and not re.fullmatch(known.measured, key):
            uncarried.append(key)

    settings = {}
    if known.rslora and keys.is_on(known.rslora):
        settings["use_rslora"] = True
    if parsed.settings.get("assistant_only") and "assistant_only" not in origin.typed:
        settings["assistant_only"] = True
    is_readable = format.reads_rows_as_autofit and parsed.data and not parsed.data.obstacle
    return Meaning(
        fields={name: value for name, value in fields.items() if value is not None},
        settings=settings,
        uncarried=tuple(dict.fromkeys(uncarried)),
        row_keys=tuple(row_keys),
        data=parsed.data if is_readable else None,
    )


def measured_data(workload: Workload) -> NamedData | None:
    data = workload.data
    return NamedData(data.source, data.subset, data.split) if data and data.source else None


def listed(keys: Collection[str]) -> str:
    names = [key[:60] if key.isprintable() else ascii(key[:60]) for key in keys]
    if len(names) > _MOST_LISTED:
        return f"{', '.join(names[:_MOST_LISTED])} and {len(names) - _MOST_LISTED} more"
    return ", ".join(names)


def _fields(known: LearningKeys, keys: Keys, workload: Workload) -> tuple[dict[str, Any], set[str]]:
    """Return the fields of the arguments, and the keys that they were read from."""
    readers = field_readers(workload)
    said: dict[str, Any] = {}
    read_keys = set()
    for key, name in known.fields.items():
        if not keys.has(key) or name not in readers:
            continue
        try:
            value = keys.get(key, readers[name])
        except BadInput:
            continue  # The framework may know the value, so the key counts as one that is not carried.
        if key == "warmup_ratio" and value >= 1:
            continue  # warmup_steps would take it for a count.
        read_keys.add(key)
        if not said.get(name):
            said[name] = value
    return known.defaults_for(workload) | said | workload.epoch_fields, read_keys


def _keys_with_values(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in mapping.items():
        if key in _MAPPINGS and isinstance(value, dict):
            yield from _keys_with_values(value, f"{prefix}{key}.")
        elif value not in (None, [], {}):
            yield f"{prefix}{key}"


def _is_harmless(known: LearningKeys, keys: Keys, key: str) -> bool:
    if re.fullmatch(known.harmless, key):
        return True
    if re.fullmatch(known.harmless_when_off, key) and keys.has(key):
        return not keys.is_on(key)
    return keys.word(key) == known.harmless_at.get(key)


def _only_approximated(
    format: ConfigFormat, parsed: Parsed, keys: Keys, origin: Origin, workload: Workload
) -> Iterator[str]:
    """Yield the keys for which the trials ran something that needs as much memory, and learns something else."""
    for knob in ("optim", "autocast"):
        if knob in origin.stand_ins:
            asked, _ = origin.stand_ins[knob]
            yield f"{knob}={asked}"
    if adapters.has_pattern_of_modules(keys) and "lora_targets" not in origin.typed:
        yield "lora_target_modules"
    if keys.has("unfrozen_parameters") and (parsed.own.has_adapters or frozen.names_rows(keys)):
        yield "unfrozen_parameters"
    if keys.has("plugins") and "plugins" not in keys.used:
        yield "plugins"
    if workload.packing and not workload.trainer_kind.prepares_rows:
        yield "packing"
    if workload.whole_logits and workload.trainer_kind.keeps_language_head:
        yield f"the value head of {format.title}"
