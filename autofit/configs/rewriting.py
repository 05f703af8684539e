"""A run's winner as a framework's file. What is written is read back, and must be what was measured."""

import os
from typing import Any

from autofit.configs.dialect import CHECKPOINTING, LORA_SETTINGS, Context, Dialect, Precision, Reading
from autofit.configs.dialects import read_config
from autofit.configs.document import Document
from autofit.configs.editing import Changes, edited, new_document
from autofit.configs.keys import Keys
from autofit.configs.narrowing import depths, limits_of
from autofit.errors import BadInput
from autofit.knobs import KNOBS
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.values import format_setting
from autofit.workload.settings import KEYS

EVERYTHING = (*KNOBS, *KEYS)
_PASSES = 3
"""One key can change what another means, as the method does to the precision."""
_SAID_WHEN_OFF = ("bf16", "gradient_checkpointing", "activation_checkpointing", "disable_gradient_checkpointing")
_ON_BY_DEFAULT = ("double_quantization", "peft_autocast_adapter_dtype", "pad_to_sequence_len", "tf32")


class CannotSay(Exception):
    """Holds the measured settings that the format has no keys for."""


def context_of(run: Run) -> Context:
    version = run.environment.versions.get("transformers", "0.0").split(".")[:2]
    return Context.of(
        run.workload,
        layers=run.layers,
        supports_bf16=run.origin.supports_bf16 if run.origin else True,
        has_renamed_checkpointing=tuple(int(part) if part.isdigit() else 0 for part in version) >= (5, 23),
    )


def as_new_file(dialect: Dialect, run: Run, winner: Trial, *, is_json: bool) -> Document:
    context, candidate = context_of(run), winner.candidate
    _check_limits(dialect, run, winner, is_own_file=run.origin is not None and run.origin.format == dialect.name)
    nothing = Keys(Document(name="", text="", is_json=is_json))
    changes: Changes = {}
    for group in dialect.write(run.workload, candidate, nothing, context).values():
        changes |= {key: value for key, value in group.items() if _is_worth_saying(key, value)}
    changes |= dict(KNOBS["parallel"].arguments(candidate, run.workload, 0)) if candidate.parallel else {}
    changes |= {dialect.eval_batch_key: _eval_batch(winner)} | dialect.starter(run.workload, run.environment.device)
    return _checked(dialect, new_document("the export", changes, is_json=is_json), run, winner)


def as_copy_of(document: Document, dialect: Dialect, run: Run, winner: Trial) -> Document:
    context = context_of(run)
    _check_limits(dialect, run, winner, is_own_file=True)
    for _ in range(_PASSES):
        reading, keys = read_config(dialect, document, context, EVERYTHING)
        # The reentrant mode is always written out: its default has changed between releases.
        names = {*_differing(reading, run, winner), *reading.unclear, *CHECKPOINTING}
        names |= set() if _names_the_data(reading, run) else {"data"}
        names |= {"trust_remote_code"}
        changes: Changes = {}
        for group, its_keys in dialect.write(run.workload, winner.candidate, keys, context).items():
            is_off_anyway = (
                group == CHECKPOINTING and reading.own.checkpointing == "none" == winner.knobs["checkpointing"]
            )
            changes |= its_keys if names.intersection(group) and not is_off_anyway else {}
        document = edited(document, changes)
    if (read_config(dialect, document, context, EVERYTHING)[0].eval_batch or 0) > _eval_batch(winner):
        document = edited(document, {dialect.eval_batch_key: _eval_batch(winner)})
    return _checked(
        dialect,
        edited(
            document,
            (dict(KNOBS["parallel"].arguments(winner.candidate, run.workload, 0)) if winner.candidate.parallel else {}),
        ),
        run,
        winner,
    )


def _is_worth_saying(key: str, value: Any) -> bool:
    is_off = value is None or value is False
    return not is_off or key in (*_SAID_WHEN_OFF, *_ON_BY_DEFAULT) or "." in key or "reentrant" in key


def _eval_batch(winner: Trial) -> int:
    return winner.evaluation.batch if winner.evaluation else winner.candidate.micro_batch


def _check_limits(dialect: Dialect, run: Run, winner: Trial, is_own_file: bool) -> None:
    workload, candidate, context = run.workload, winner.candidate, context_of(run)
    if dialect.task not in (None, workload.task):
        raise BadInput(
            f"{dialect.title} trains causal language models, and this is task={workload.task}. Use to=script."
        )
    limits = limits_of(dialect) | {"checkpoint_layers": depths(dialect, context), "parallel": ("ddp",)}
    wrong = {knob: value for knob, value in winner.knobs.items() if value not in limits.get(knob, (value,))}
    if workload.trainer != dialect.trainer:
        wrong["trainer"] = workload.trainer
    precision, kind = Precision.of(candidate), (candidate.method, candidate.attention)
    is_sayable = precision in dialect.precisions(*kind, context)
    if "method" not in wrong and (not is_sayable or (dialect.is_only_a_bound(*kind, precision) and not is_own_file)):
        wrong |= {knob: value for knob, value in precision._asdict().items() if value is not None}
    if wrong:
        raise CannotSay(" ".join(format_setting(*pair) for pair in wrong.items()))


def _checked(dialect: Dialect, document: Document, run: Run, winner: Trial) -> Document:
    reading, keys = read_config(dialect, document, context_of(run), EVERYTHING)
    elsewhere = dialect.left_to_the_script(keys)
    if wrong := {name: value for name, value in _differing(reading, run, winner).items() if name not in elsewhere}:
        raise CannotSay(" ".join(format_setting(*pair) for pair in wrong.items()))
    return document


def _differing(reading: Reading, run: Run, winner: Trial) -> dict[str, Any]:
    """The measured value of each setting and knob for which the file has another."""
    workload, candidate = run.workload, winner.candidate
    names = ("revision", "seq", "target_seq", "packing", "padding_free", *LORA_SETTINGS * candidate.has_adapters)
    measured = {name: getattr(workload, name) for name in names} | candidate._asdict()
    said = {"packing": False, "padding_free": False} | reading.settings | reading.own._asdict()
    del measured["parallel"]  # DDP comes from the launcher.
    if said["model"] not in (workload.model, workload.location):
        measured["model"] = workload.location
    if "device" in said:
        measured["device"] = run.environment.device
    return {name: value for name, value in measured.items() if said.get(name) != value}


def _names_the_data(reading: Reading, run: Run) -> bool:
    if run.workload.data is None or reading.data is None:
        return run.workload.data is None
    named, measured = reading.data, run.workload.data
    start = run.origin.working_folder if run.origin else ""
    path = os.path.abspath(os.path.join(start, os.path.expanduser(named.source)))
    return measured.source in (named.source, path) and (measured.subset, measured.split) == (named.subset, named.split)
