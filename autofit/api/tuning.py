"""`tune` and `tune_trainer`: a search over the user's own model, data and arguments."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import transformers
from torch import nn

from autofit.api.alternatives import Alternatives
from autofit.api.following import Answer, follow
from autofit.api.keywords import TRAINER_KEYS, TUNING_KEYS, takes
from autofit.api.leading import lead
from autofit.api.meeting import meeting
from autofit.errors import BadInput, explaining_a_full_disk
from autofit.hf.accelerator import parallel_of
from autofit.hf.arguments import with_fields
from autofit.records.trial import Trial
from autofit.result import Result
from autofit.trainers.script import BuiltScript, Script, trainer_class_for
from autofit.tuning.caller import Caller, cleaning_up_on_sigterm
from autofit.tuning.changing import change_tuned_trainer
from autofit.tuning.request import refuse_values_needing_trainer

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
    In a distributed job, call it on every rank.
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
    script = Script(model=model, args=args, trainer_class=trainer_class, parts=parts, parallel=parallel_of(args))
    result = _tune(script, datasets, callbacks, settings)
    best = _winner_of(result, args, holds_trainer=False)
    return with_fields(args, result._builder(best).measured_fields())


@takes(TUNING_KEYS)
def tune_trainer(trainer: transformers.Trainer, **settings: "Unpack[TuningKeywords]") -> Result:
    """Change the trainer's memory settings in place, to the fastest that fit with its own loss, data and metrics.

    In a distributed job, call it on every rank. A script that is started again reuses its saved winner.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise BadInput(f"tune_trainer takes a Trainer, not {type(trainer).__name__}. For a model, use autofit.tune.")
    datasets = {"train_dataset": trainer.train_dataset, "eval_dataset": trainer.eval_dataset}
    result = _tune(BuiltScript.of(trainer), datasets, trainer.callback_handler.callbacks, {**settings})
    best = _winner_of(result, trainer.args, holds_trainer=True)
    change_tuned_trainer(result._builder(best), best, trainer)
    return result


def _tune(script: Script, datasets: dict[str, Any], callbacks: Sequence[Any], given: dict[str, Any]) -> Result:
    """Return the same result on every rank. The first one searches, and the others lend it their devices."""
    caller = Caller(script)
    with cleaning_up_on_sigterm(), caller.left_alone(), meeting(script.args) as ranks, explaining_a_full_disk():
        if ranks.leads:
            result = lead(ranks, script, caller, datasets=datasets, callbacks=callbacks, given=given)
            ranks.send_to_all(Answer(result._run, result.folder))
            return result
        answer = follow(ranks, script, caller, given)
        return Result(answer.run, answer.folder, Alternatives(answer.run, answer.folder))


def _winner_of(result: Result, args: transformers.TrainingArguments, *, holds_trainer: bool) -> Trial:
    """Return the winner. The first rank alone warns of whatever may keep it from holding."""
    if args.process_index == 0:
        return result._usable(None, holds_trainer=holds_trainer)
    return result._confirmed(None)
