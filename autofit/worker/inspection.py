"""Looking at a user's own model and trainer in a worker: its sizes, and its settings as knobs."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator
from pathlib import Path

import cloudpickle

from autofit.data.sample import Kept
from autofit.devices.opening import open_device
from autofit.errors import AutofitError, BadInput
from autofit.hf.arguments import checkpointing_options, checkpoints
from autofit.hf.checkpointing import own_checkpointing_options
from autofit.models.layers import base_model, find_tower_layers
from autofit.models.mixers import notes_on_kernels
from autofit.probing.dimensions import measure_model, with_adapters
from autofit.runner.failures import read_error
from autofit.runner.messages import Inspection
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
    """`lisa` is the number of layers that the user's LisaCallback draws, and `media` the row with the most of those."""
    device = open_device(kind)
    facts = device.describe()
    with _reported(kind, "Loading the model"):
        script = read_script(file, kind, compares=True)
    model = measure_model(base_model(script.model), workload, quantized_weights(script.model))
    if getattr(script.model, "peft_config", None):
        model = with_adapters(model, script.model, "")
    model = dataclasses.replace(
        model,
        can_chunk_loss=model.can_chunk_loss and not script.args.label_smoothing_factor,  # That reads the logits.
        has_plain_lora=bool(plain_lora_layers(script.model)),
    )
    own = _own_candidate(script, len(model.layers), lisa)
    builder = OwnBuilder(workload=workload, candidate=own, device=kind, layers=len(model.layers), copied_script=script)
    with _reported(kind, "Building the trainer"):
        args = builder.arguments(output_dir=str(file.parent / "inspection"))
        trainer = builder.trial_trainer(script.model, args, [], False)
    with _reported(kind, "Running the model on its largest row"):
        positions = positions_in(trainer, media.row) if media else {}
    counts = (positions.pop(layer, 0) for layer in find_tower_layers(script.model))
    towers = (
        dataclasses.replace(each, positions=n, span=n) for each, n in zip(model.tower_layers, counts, strict=True)
    )
    model = dataclasses.replace(model, tower_layers=tuple(towers))
    if script.has_rows_to_prepare and script.kind.casts_adapters:  # Its constructor has only now run.
        own = own.with_knobs(adapter_dtype=_own_candidate(script, len(model.layers), lisa).adapter_dtype)
    found = probe_result(device, facts, workload, model, notes_on_kernels(base_model(script.model)))
    return Inspection(found, own, own_checkpointing_options(script.model) is not None, sum(positions.values()))


def prepare_for_sft(file: Path, kind: str, pickled: bytes) -> bytes:
    """The sets as SFTTrainer tokenizes, truncates and packs them, and its collator unless that is the user's."""
    with _reported(kind, "SFTTrainer's preparation of the data"):
        script = read_script(file, kind)
        datasets = cloudpickle.loads(pickled)
        vars(script.args).update(output_dir=str(file.parent / "inspection"), report_to=[], push_to_hub=False)
        trainer = script.trainer_class(model=script.model, args=script.args, **script.parts, **datasets)
    collator = None if script.parts.get("data_collator") else trainer.data_collator
    return bytes(cloudpickle.dumps(({name: getattr(trainer, name) for name in datasets}, collator)))


@contextlib.contextmanager
def _reported(kind: str, doing: str) -> Iterator[None]:
    try:
        yield
    except AutofitError:
        raise
    except Exception as error:
        traceback.print_exc()
        outcome, reason, _ = read_error(error, kind)
        raise (AutofitError if outcome == "oom" else BadInput)(f"{doing} failed in a worker: {reason}") from None


def _own_candidate(script: Script, layers: int, lisa: int | None) -> Candidate:
    args, model = script.args, script.model
    loaded = knobs_of(model)
    for knob in (knob for knob in KNOBS.values() if (knob.needs_trainer or not knob.is_tuned) and not knob.is_for):
        for option in knob.options:
            if any(getattr(args, key) for key, is_on in option.arguments.items() if is_on):
                loaded[knob.name] = option.value
    if lisa:
        loaded["method"] = {"full": "lisa", "lora": "lisa-lora"}.get(loaded["method"], loaded["method"])
    candidate = Candidate(
        micro_batch=args.per_device_train_batch_size,
        accumulation=args.gradient_accumulation_steps,
        optim=installed_optimizer(script.parts) or args.optim.value,
        autocast=args.mixed_precision.replace("no", "none"),
        lisa_layers=lisa,
        **loaded,
    )
    options = checkpointing_options(args) if checkpoints(args) else own_checkpointing_options(model)
    if options is None:
        return candidate
    return candidate.with_knobs(**checkpointing_from_options(options, layers))
