"""Looking at a user's own model and trainer in a worker: its sizes, and its settings as knobs."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
from transformers import TrainingArguments

from autofit.data.sample import Kept
from autofit.devices.opening import open_device
from autofit.errors import AutofitError, BadInput
from autofit.hf.arguments import checkpointing_options, checkpoints
from autofit.hf.checkpointing import own_checkpointing_options
from autofit.models.layers import base_model, find_tower_layers
from autofit.models.mixers import notes_on_kernels
from autofit.probing.dimensions import measure_model, with_adapters
from autofit.records.trial import Outcome
from autofit.runner.failures import read_error
from autofit.runner.messages import Inspection
from autofit.spec.facts import ModelFacts
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.knobs.checkpointing import checkpointing_from_options
from autofit.spec.workload import Workload
from autofit.techniques import knobs_of
from autofit.techniques.lean_lora import plain_lora_layers
from autofit.techniques.optimizer import installed_optimizer
from autofit.techniques.quantization import quantized_weights
from autofit.trainers.own import OwnBuilder
from autofit.trainers.script import Script
from autofit.trainers.script_file import read_script
from autofit.worker.positions import positions_in
from autofit.worker.serving import probe_result


def inspect_script(file: Path, workload: Workload, kind: str, lisa: int | None, media: Kept | None) -> Inspection:
    """Describe the device and the user's model, and read their settings as knobs.

    `lisa` is the number of layers that their LisaCallback draws. `media` is their row with the most images or audio.
    """
    device = open_device(kind)
    device_facts = device.describe()
    with _reported(kind, "Loading the model"):
        script = read_script(file, kind, compares=True)
    model = _model_facts(script, workload)
    layers = len(model.layers)
    own = _own_candidate(script, layers, lisa)

    alone = own.with_knobs(parallel=None)
    builder = OwnBuilder(workload=workload, candidate=alone, device=kind, layers=layers, copied_script=script)
    with _reported(kind, "Building the trainer"):
        args = builder.arguments(output_dir=str(file.parent / "inspection"))
        trainer = builder.trial_trainer(script.model, args, callbacks=[], weigh_labels=False)
    with _reported(kind, "Running the model on its largest row"):
        positions = positions_in(trainer, media.row) if media else {}
    tower_positions = [positions.pop(layer, 0) for layer in find_tower_layers(script.model)]
    model = _with_tower_positions(model, tower_positions)
    if script.has_rows_to_prepare and script.kind.casts_adapters:  # Its constructor has only now run.
        own = own.with_knobs(adapter_dtype=_own_candidate(script, layers, lisa).adapter_dtype)

    notes = notes_on_kernels(base_model(script.model))
    return Inspection(
        probed=probe_result(device, device_facts, workload, model, notes),
        own=own,
        checkpoints_anyway=own_checkpointing_options(script.model) is not None,
        positions=sum(positions.values()),  # Only the model's own first layer is left in it.
    )


def _model_facts(script: Script, workload: Workload) -> ModelFacts:
    model = measure_model(base_model(script.model), workload, quantized_weights(script.model))
    if getattr(script.model, "peft_config", None):
        model = with_adapters(model, script.model, "")
    return dataclasses.replace(
        model,
        can_chunk_loss=model.can_chunk_loss and not script.args.label_smoothing_factor,  # That reads the logits.
        has_plain_lora=bool(plain_lora_layers(script.model)),
        has_gradient_hooks=script.has_gradient_hooks,
    )


def _with_tower_positions(model: ModelFacts, positions: list[int]) -> ModelFacts:
    tower_layers = tuple(
        dataclasses.replace(layer, positions=count, span=count)
        for layer, count in zip(model.tower_layers, positions, strict=True)
    )
    return dataclasses.replace(model, tower_layers=tower_layers)


def prepare_for_sft(file: Path, kind: str, pickled: bytes) -> bytes:
    """Return, pickled, the sets as SFTTrainer prepares them, and its collator unless that is the user's."""
    with _reported(kind, "SFTTrainer's preparation of the data"):
        script = read_script(file, kind)
        datasets = cloudpickle.loads(pickled)
        vars(script.args).update(output_dir=str(file.parent / "inspection"), report_to=[], push_to_hub=False)
        trainer = script.trainer_class(model=script.model, args=script.args, **script.parts, **datasets)
    collator = None if script.parts.get("data_collator") else trainer.data_collator
    prepared = {name: getattr(trainer, name) for name in datasets}
    return bytes(cloudpickle.dumps((prepared, collator)))


@contextlib.contextmanager
def _reported(kind: str, doing: str) -> Iterator[None]:
    """Turn any error into one of autofit's, which says what the worker was doing."""
    try:
        yield
    except AutofitError:
        raise
    except Exception as error:
        traceback.print_exc()
        verdict = read_error(error, kind)
        error_class = AutofitError if verdict.outcome is Outcome.OOM else BadInput
        raise error_class(f"{doing} failed in a worker: {verdict.reason}") from None


def _own_candidate(script: Script, layers: int, lisa: int | None) -> Candidate:
    """Return the user's own settings as a candidate."""
    args = script.args
    model = script.model
    loaded: dict[str, Any] = knobs_of(model) | _knobs_turned_on(args) | script.own_knobs()
    if lisa:
        loaded["method"] = {"full": "lisa", "lora": "lisa-lora"}.get(loaded["method"], loaded["method"])
    candidate = Candidate(
        micro_batch=args.per_device_train_batch_size,
        accumulation=args.gradient_accumulation_steps,
        optim=installed_optimizer(script.parts) or args.optim.value,
        autocast="none" if args.mixed_precision == "no" else args.mixed_precision,
        lisa_layers=lisa,
        parallel=script.parallel,
        **loaded,
    )
    options = checkpointing_options(args) if checkpoints(args) else own_checkpointing_options(model)
    if options is None:
        return candidate
    return candidate.with_knobs(**checkpointing_from_options(options, layers))


def _knobs_turned_on(args: TrainingArguments) -> dict[str, Any]:
    """Return the values that flags in the arguments select, for the knobs whose flags tuning leaves alone."""
    values = {}
    for knob in KNOBS.values():
        is_left_alone = knob.needs_trainer or not knob.is_tuned
        if not is_left_alone or knob.is_for:
            continue
        for option in knob.options:
            flags = [key for key, is_on in option.arguments.items() if is_on]
            if any(getattr(args, flag) for flag in flags):
                values[knob.name] = option.value
    return values
