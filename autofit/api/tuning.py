"""`tune` and `tune_trainer`: a search over the user's own model, data and arguments."""

import dataclasses
import functools
import inspect
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import transformers
from torch import nn

from autofit.api.keywords import TRAINER_KEYS, TUNING_KEYS, takes
from autofit.api.requests import check_run_size
from autofit.api.script_data import ScriptData
from autofit.api.search import search_with
from autofit.devices.prices import only_price
from autofit.devices.to_host import moved_to_host
from autofit.errors import BadInput, explaining_a_full_disk
from autofit.hf.arguments import with_fields
from autofit.hf.origin import library_of
from autofit.models.layers import has_frozen_bottom
from autofit.report.terminal.progress import Progress
from autofit.result import Result
from autofit.runner.local import LocalRunner
from autofit.runner.messages import Inspection, TrialInputs
from autofit.spec.knobs import Choices
from autofit.spec.knobs.request import Request
from autofit.spec.settings import Settings
from autofit.techniques.lisa import LisaCallback
from autofit.trainers.script import BuiltScript, Script, trainer_class_for
from autofit.trainers.script_file import write_script
from autofit.tuning.caller import held_tensors, left_alone, room_in_this_process
from autofit.tuning.changing import change_tuned_trainer
from autofit.tuning.refusals import refuse_unmeasurable
from autofit.tuning.request import read_tuning_keys, refuse_values_needing_trainer, tuning_request
from autofit.tuning.step_rows import other_rows
from autofit.tuning.workload import workload_of

if TYPE_CHECKING:
    from autofit.api.keyword_types import TuneKeywords, TuningKeywords

Arguments = TypeVar("Arguments", bound=transformers.TrainingArguments)
_NEEDS_A_TRAINER = ("optimizers", "model_init", "quantization_config")


@takes((*TRAINER_KEYS, *TUNING_KEYS))
def tune(model: nn.Module, args: Arguments, **keywords: "Unpack[TuneKeywords]") -> Arguments:
    """Return a copy of `args` with the fastest memory settings that fit. The model and `args` stay as they are.

    Pass the Trainer's own keywords as you will pass them to it: `train_dataset`, `eval_dataset`, `data_collator`,
    `compute_metrics` and so on. With no data, `seq` is the length of the rows. The other keywords are the search's,
    such as `memory`. The effective batch, the optimizer and the precision are kept, unless you list other values.
    """
    if not isinstance(model, nn.Module) or not isinstance(args, transformers.TrainingArguments):
        given = f"{type(model).__name__} and {type(args).__name__}"
        raise BadInput(f"tune takes a loaded model and its TrainingArguments, not {given}. For a name, use search.")
    for key in _NEEDS_A_TRAINER:
        if key in keywords:
            raise BadInput(f"tune does not take {key}. Build the trainer with it, and call autofit.tune_trainer.")
    trainer_class = trainer_class_for(args)
    own_keywords = inspect.signature(trainer_class.__init__).parameters
    parts: dict[str, Any] = {key: value for key, value in keywords.items() if key in own_keywords}
    settings = {key: value for key, value in keywords.items() if key not in own_keywords}
    datasets = {name: parts.pop(name, None) for name in ("train_dataset", "eval_dataset")}
    callbacks = parts.pop("callbacks", None) or []
    refuse_values_needing_trainer(settings)
    script = Script(model=model, args=args, trainer_class=trainer_class, parts=parts)
    result = _tune(script, datasets, callbacks, settings)
    best = result._usable(None, holds_trainer=False)
    return with_fields(args, result._builder(best).measured_fields())


@takes(TUNING_KEYS)
def tune_trainer(trainer: transformers.Trainer, **settings: "Unpack[TuningKeywords]") -> Result:
    """Change the trainer's memory settings in place, to the fastest that fit with its own loss, data and metrics."""
    if not isinstance(trainer, transformers.Trainer):
        raise BadInput(f"tune_trainer takes a Trainer, not {type(trainer).__name__}. For a model, use autofit.tune.")
    datasets = {"train_dataset": trainer.train_dataset, "eval_dataset": trainer.eval_dataset}
    result = _tune(BuiltScript.of(trainer), datasets, trainer.callback_handler.callbacks, {**settings})
    best = result._usable(None, holds_trainer=True)
    change_tuned_trainer(result._builder(best), best, trainer)
    return result


@explaining_a_full_disk()
def _tune(script: Script, datasets: dict[str, Any], callbacks: list[Any], given: dict[str, Any]) -> Result:
    """Copy the script for the workers, have one of them inspect it, and search while the model is off the card."""
    started = time.monotonic()
    args = script.args
    progress = Progress()
    refuse_unmeasurable(script)
    settings, named = read_tuning_keys(given, args.device.type)
    only_price(settings.price)  # Refuses a list of prices.
    if datasets["train_dataset"] is None and args.max_steps <= 0:
        check_run_size(settings)
    workload = workload_of(script, settings)
    with (
        left_alone() as cap_bytes,
        tempfile.TemporaryDirectory(prefix="autofit-") as scratch,
        LocalRunner(args.device.type) as runner,
    ):
        file = Path(scratch, "script.pt")
        data = ScriptData(script, datasets, workload, settings)
        with progress.working("copying the model for the trials"):
            tensors = write_script(script, file, data.short_batch())
        with moved_to_host([*tensors, *held_tensors(script)]):
            seen, inputs = _inspect(runner, script, file, data=data, callbacks=callbacks)
            room = room_in_this_process(script, seen.probed.device, settings.memory, cap_bytes)
            request = _request(script, seen, settings.changed(memory=room), named)
            changed_rows = None
            if request.own:
                changed_rows = functools.partial(other_rows, args, datasets["train_dataset"])
            result = search_with(runner, request, seen.probed, inputs=inputs, started=started, other_rows=changed_rows)
    progress.console.print(str(result), soft_wrap=True)
    return result


def _inspect(
    runner: LocalRunner, script: Script, file: Path, *, data: ScriptData, callbacks: list[Any]
) -> tuple[Inspection, TrialInputs]:
    """Have a worker look at the copy in `file`. Return what it saw, with the workload complete, and the samples."""
    workload, inputs = data.finish(runner, file)
    lisa = next((callback.layers for callback in callbacks if isinstance(callback, LisaCallback)), None)
    with Progress().working("looking at the model"):
        arguments = (file, workload, script.args.device.type, lisa, data.fullest_of_media())
        seen: Inspection = runner.call("autofit.worker.inspection:inspect_script", *arguments)
    if resized := data.in_positions(seen.positions):
        workload, inputs = resized
    facts = script.facts(seen.own, workload.effective_batch, has_evaluation_set=bool(inputs.evaluation_samples))
    workload = workload.model_copy(update={"script": facts})
    probed = dataclasses.replace(seen.probed, workload=workload, notes=_notes(script, seen, callbacks))
    return seen._replace(probed=probed), inputs


def _request(script: Script, seen: Inspection, settings: Settings, named: Choices) -> Request:
    probed = seen.probed
    workload = probed.workload
    towers = probed.model.tower_layers
    has_trained_tower = probed.model.tower_trains and any(each.positions for each in towers)
    return tuning_request(
        settings.changed(seq=workload.seq, target_seq=workload.target_seq, effective_batch=workload.effective_batch),
        named,
        seen.own,
        workload,
        layers=len(probed.model.layers) if probed.model.can_checkpoint_single_layers else 0,
        any_layers=script.takes_callbacks,
        checkpoints_anyway=seen.checkpoints_anyway,
        tower_layers=len(towers) if script.takes_callbacks and has_trained_tower else 0,
        can_precompute=script.can_precompute,
        has_frozen_bottom=has_frozen_bottom(script.model),
    )


def _notes(script: Script, seen: Inspection, callbacks: list[Any]) -> tuple[str, ...]:
    notes = [*seen.probed.notes]
    if seen.checkpoints_anyway:
        notes.append("Checkpointing is on in the model itself, where no argument can turn it off.")
    classes = [callback if isinstance(callback, type) else type(callback) for callback in callbacks]
    # Some of TRL's take memory too, to generate or to keep a copy of the weights.
    if own := [kind.__name__ for kind in classes if library_of(kind) in (None, "trl")]:
        notes.append(f"Trials leave out your callbacks, so whatever memory they take is not counted: {', '.join(own)}.")
    notes += script.notes()
    return tuple(notes)
