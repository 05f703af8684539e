"""`tune` and `tune_trainer`: a search over the user's own model, data and arguments."""

import dataclasses
import inspect
import tempfile
import time
from pathlib import Path
from typing import Any, TypeVar

import transformers
from torch import nn

from autofit.api.script_data import ScriptData
from autofit.api.search import search_with
from autofit.errors import BadInput, explaining_a_full_disk
from autofit.measure.caller import held_tensors, left_alone, room_in_this_process
from autofit.measure.lab import Lab
from autofit.measure.messages import Findings, Inspection
from autofit.report.progress import Progress
from autofit.result import Result
from autofit.space.request import Request
from autofit.space.strategy import Choices
from autofit.space.tuning import fixed_knobs, read_tuning_keys, tuning_request
from autofit.training.adopting import change_trainer
from autofit.training.applying import with_fields
from autofit.training.lisa import LisaCallback
from autofit.training.parking import off_the_card
from autofit.training.refusals import refuse_unmeasurable
from autofit.training.script import Script, trainer_class_for
from autofit.training.script_workload import workload_of
from autofit.training.shipping import write_script
from autofit.workload.settings import Settings
from autofit.workload.workload import ScriptFacts

Arguments = TypeVar("Arguments", bound=transformers.TrainingArguments)
_NEEDS_A_TRAINER = ("optimizers", "model_init", "quantization_config")


def tune(model: nn.Module, args: Arguments, **keywords: Any) -> Arguments:
    """Return a copy of `args` with the fastest memory settings that fit. The model and `args` stay as they are.

    Pass the Trainer's own keywords as you will pass them to it: `train_dataset`, `eval_dataset`, `data_collator`,
    `compute_metrics` and so on. With no data, `seq` is the length of the rows. The other keywords are the search's,
    such as `memory`. The effective batch, the optimizer and the precision are kept, unless you list other values.
    """
    if not isinstance(model, nn.Module) or not isinstance(args, transformers.TrainingArguments):
        given = f"{type(model).__name__} and {type(args).__name__}"
        raise BadInput(f"tune takes a loaded model and its TrainingArguments, not {given}. For a name, use search.")
    if found := [key for key in _NEEDS_A_TRAINER if key in keywords]:
        raise BadInput(f"tune does not take {found[0]}. Build the trainer with it, and call autofit.tune_trainer.")
    trainer_class = trainer_class_for(args)
    own_keywords = inspect.signature(trainer_class.__init__).parameters
    parts = {key: keywords.pop(key) for key in list(keywords) if key in own_keywords}
    datasets = {name: parts.pop(name, None) for name in ("train_dataset", "eval_dataset")}
    callbacks = parts.pop("callbacks", None) or []
    result = _tune(
        Script(model=model, args=args, trainer_class=trainer_class, parts=parts), datasets, callbacks, keywords
    )
    return with_fields(args, result._builder(result._usable(None)).measured_fields())


def tune_trainer(trainer: transformers.Trainer, **settings: Any) -> Result:
    """Change the trainer's memory settings in place, to the fastest that fit with its own loss, data and metrics."""
    if not isinstance(trainer, transformers.Trainer):
        raise BadInput(f"tune_trainer takes a Trainer, not {type(trainer).__name__}. For a model, use autofit.tune.")
    datasets = {"train_dataset": trainer.train_dataset, "eval_dataset": trainer.eval_dataset}
    result = _tune(Script.of_trainer(trainer), datasets, trainer.callback_handler.callbacks, settings)
    best = result._usable(None)
    change_trainer(result._builder(best), best, trainer)
    return result


@explaining_a_full_disk()
def _tune(script: Script, datasets: dict[str, Any], callbacks: list[Any], given: dict[str, Any]) -> Result:
    started, args, progress = time.monotonic(), script.args, Progress()
    refuse_unmeasurable(script)
    settings, named = read_tuning_keys(given, args.device.type)
    workload = workload_of(script, settings)
    lisa = next((callback.layers for callback in callbacks if isinstance(callback, LisaCallback)), None)
    with (
        left_alone() as cap_bytes,
        tempfile.TemporaryDirectory(prefix="autofit-") as scratch,
        Lab(args.device.type) as lab,
    ):
        file = Path(scratch, "script.pt")
        data = ScriptData(script, datasets, workload, settings)
        with progress.working("copying the model for the trials"):
            tensors = write_script(script, file)
        with off_the_card([*tensors, *held_tensors(script)]):
            workload, cargo = data.finish(lab, file)
            with progress.working("looking at the model"):
                arguments = (file, workload, args.device.type, cargo.sample, lisa)
                seen: Inspection = lab.call("autofit.measure.inspection:inspect_script", *arguments)
            facts = ScriptFacts(
                trainer_class=script.trainer_class.__name__,
                evaluates=cargo.evaluation_sample is not None or args.eval_strategy != "no" or args.do_eval,
                saves=args.save_strategy != "no",
                splitting=seen.splitting,
                evaluation_batch=args.per_device_eval_batch_size,
                fixed=fixed_knobs(seen.own, script.built is not None, script.owns_optimizer),
            )
            workload = workload.model_copy(update={"script": facts})
            findings = dataclasses.replace(seen.findings, workload=workload, notes=_notes(script, seen, callbacks))
            _import_the_driver()
            room = room_in_this_process(script, findings.device, settings.memory, cap_bytes)
            request = _request(script, seen, dataclasses.replace(settings, memory=room), named, findings)
            result = search_with(lab, request, findings, cargo, started)
    progress.console.print(str(result), soft_wrap=True)
    return result


def _import_the_driver() -> None:
    """Before this process's room is measured, because what a search takes of it stays taken."""
    import numpy as np

    import autofit.driver.ledger  # noqa: F401

    np.linalg.inv(np.eye(200) @ np.eye(200))  # The buffer of numpy's BLAS.


def _request(script: Script, seen: Inspection, settings: Settings, named: Choices, findings: Findings) -> Request:
    workload = findings.workload
    settings = dataclasses.replace(settings, seq=workload.seq, effective_batch=workload.effective_batch)
    return tuning_request(
        dataclasses.replace(settings, target_seq=workload.target_seq),
        named,
        seen.own,
        workload,
        layers=len(findings.model.layers) if findings.model.can_checkpoint_single_layers else 0,
        any_layers=script.built is not None,
        checkpoints_anyway=seen.checkpoints_anyway,
    )


def _notes(script: Script, seen: Inspection, callbacks: list[Any]) -> tuple[str, ...]:
    notes = []
    if seen.splitting == "inexact":
        remedy = "" if script.built else "autofit.tune_trainer can usually correct that. "
        notes.append(
            "This model's gradient was not found to be the same however a batch is split, so the micro-batch is "
            f'searched only when you ask. {remedy}micro_batch="any" accepts the change.'
        )
    if seen.checkpoints_anyway:
        notes.append("Checkpointing is on in the model itself, where no argument can turn it off.")
    classes = [callback if isinstance(callback, type) else type(callback) for callback in callbacks]
    if own := [kind.__name__ for kind in classes if not kind.__module__.startswith(("transformers.", "autofit."))]:
        notes.append(f"Trials leave out your callbacks, so whatever memory they take is not counted: {', '.join(own)}.")
    if script.built is None and script.args.eval_strategy != "no" and not script.parts.get("compute_metrics"):
        notes.append(
            "The evaluation was measured for its loss alone. With a compute_metrics, pass it and eval_dataset."
        )
    return tuple(notes)
