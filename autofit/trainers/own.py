"""A user's own model and trainer, for `tune` and `tune_trainer`.

Their trainer is also of some kind. Its rows and batches are that kind's, so those come from the kind's own builder.
"""

import copy
import dataclasses
import pkgutil
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers import Trainer, TrainingArguments

from autofit.data.sample import Sample
from autofit.hf.accelerator import has_autocast_wrapper, renew_accelerator
from autofit.hf.arguments import set_fields, with_fields
from autofit.hf.trainer import evaluate_in_order, reread_batch_sizes
from autofit.records.trial import Trial
from autofit.spec.knobs import KNOBS
from autofit.step.mixin import install_label_weighting
from autofit.step.regrouping import Regrouper
from autofit.step.users_code import own_loss_of
from autofit.techniques import APPLIERS
from autofit.techniques.applier import Applier, Call
from autofit.techniques.lisa import LisaCallback
from autofit.trainers import model_checks
from autofit.trainers.builder import WINNERS_CALLBACKS, Builder, Callbacks, KeptSplit, TrialModel
from autofit.trainers.script import Script
from autofit.trainers.script_file import datasets_of, read_script
from autofit.trainers.trainer_checks import check_use_of_logits, refuse_own_optimizer

_KNOBS_LEFT_ALONE = [knob for knob in KNOBS.values() if knob.needs_trainer or not knob.is_tuned]
_FIELDS_LEFT_ALONE = {key for knob in _KNOBS_LEFT_ALONE for option in knob.options for key in option.arguments}
_NO_SIDE_EFFECTS = {
    "report_to": [],
    "push_to_hub": False,
    "eval_strategy": transformers.IntervalStrategy.NO,
    "eval_on_start": False,
    "max_steps": -1,
    "lr_scheduler_type": transformers.SchedulerType.CONSTANT,
    "lr_scheduler_kwargs": {},
    "save_total_limit": None,
    "enable_jit_checkpoint": False,
    "save_on_each_node": False,  # Each of a trial's workers is the first on its device.
    "skip_memory_metrics": True,  # Its tracker would reset the peak.
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
    "dataloader_drop_last": False,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnBuilder(Builder):
    """What tuning did not search, it leaves as the user has it."""

    copied_script: Script | None = None
    """A worker's copy of the user's objects. In the user's process, they are passed to `apply` instead."""

    uncounted_fields = ()

    @property
    def _script(self) -> Script:
        assert self.copied_script is not None, "only a worker builds the user's trainer anew"
        return self.copied_script

    @property
    def _stock(self) -> Builder:
        """The builder of the kind that the user's trainer is, or derives from."""
        builder_class: type[Builder] = pkgutil.resolve_name(self.workload.trainer_kind.builder)
        return builder_class(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Builder)})

    # The model and the trainer

    def set_up(self, model: nn.Module) -> None:
        if not self.workload.owner.can_carry(KNOBS["loss"]):  # Bare arguments cannot change a model.
            return
        for applier in APPLIERS:
            if applier.sets_up_tuning:
                applier.set_up(self, model)

    @property
    def arguments_class(self) -> type[TrainingArguments]:
        return type(self._script.args)

    @property
    def trainer_class(self) -> type[Trainer]:
        return self._script.trainer_class

    @property
    def regrouper_class(self) -> type[Regrouper]:
        return self._stock.regrouper_class

    def install_step(self, trainer: Trainer) -> None:
        self._stock.install_step(trainer)

    def measured_fields(self) -> dict[str, Any]:
        left_alone = set(_FIELDS_LEFT_ALONE)
        if not self.evaluation:
            left_alone.add("per_device_eval_batch_size")
        return {name: value for name, value in self.candidate_fields().items() if name not in left_alone}

    def arguments(self, **others: Any) -> TrainingArguments:
        args = with_fields(self._script.args, self.measured_fields())
        vars(args).update(others | _NO_SIDE_EFFECTS)
        args.seed = self._script.args.seed
        args.weight_decay = self._script.args.weight_decay
        args.accelerator_config = copy.deepcopy(args.accelerator_config)
        return args

    # Trials

    def import_ahead(self, script_file: Path | None) -> None:
        assert script_file is not None
        datasets_of(script_file)

    def load_for_trials(self, script_file: Path | None) -> TrialModel:
        assert script_file is not None
        script = read_script(script_file, self.device)
        builder = dataclasses.replace(self, copied_script=script)
        return TrialModel(builder, script.model)

    def needs_label_weighting(self, model: nn.Module) -> bool:
        return self.workload.owner.weighs_by_labels

    def trial_trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool
    ) -> Trainer:
        self._allow_sharding()
        trainer = self._script.new_trainer(model, args, list(callbacks), self._stock.placeholders)
        if weigh_labels and self.kept_split is None:
            install_label_weighting(trainer)
        self.equip(trainer)
        self._stock.adapt_to_trials(trainer)
        evaluate_in_order(trainer)
        return trainer

    def release_trainer(self) -> None:
        self._script.release_trainer()

    def full_length_sample(self, config: Any, count: int = 1) -> Sample:
        return self._stock.full_length_sample(config, count)

    def needs_padded_step(self, micro_batch: int, has_flash: bool) -> bool:
        return self._stock.needs_padded_step(micro_batch, has_flash)

    def evaluation_batch(self) -> int | None:
        return self.workload.owner.evaluation_batch

    def check_loss(self, loss: float) -> None:
        """Accept any: a user's own batch may have no label, and so no mean."""

    def audited_appliers(self) -> list[Applier]:
        return [applier for applier in APPLIERS if applier.checks_tuning]

    def verify(self, trainer: Trainer, calls: list[Call]) -> None:
        """Leave out the strict checks. A user's code may freeze, autocast and run further passes by itself."""
        for applier in self.audited_appliers():
            applier.verify(self, trainer, calls)

    # `result.apply`

    def refuse_unmeasured_fields(self, args: TrainingArguments) -> None:
        """Accept any: a script was measured with all of its own fields."""

    def check_model(self, trainer: Trainer, trial: Trial) -> None:
        if problems := model_checks.loading_differences(self, trial, trainer):
            raise model_checks.refusal(problems, "Tune it again.")

    def check_trainer(self, trainer: Trainer) -> None:
        if self.candidate.optim != self.workload.owner.optim:  # One that the trainer has already would stay.
            refuse_own_optimizer(self, trainer)
        if self.candidate.loss == "chunked" and (own_loss := own_loss_of(trainer)):
            check_use_of_logits(self, [own_loss])

    def split_to_keep(self, trainer: Trainer, trial: Trial) -> KeptSplit | None:
        """A trainer with another effective batch gets the split that was tuned, or else loads each step whole."""
        owner = self.workload.owner
        batch = self.workload.process_batch
        rows = trainer.args.per_device_train_batch_size
        if rows * trainer.args.gradient_accumulation_steps != batch:
            rows = owner.kept_micro_batch or batch
        return KeptSplit(rows, batch // rows, owner.weighs_by_labels)

    def give_settings(self, trainer: Trainer, trial: Trial) -> None:
        as_built = _read_by_the_accelerator(trainer.args)
        set_fields(trainer.args, self.measured_fields())
        reread_batch_sizes(trainer)
        if as_built != _read_by_the_accelerator(trainer.args) or has_autocast_wrapper(trainer.model):
            renew_accelerator(trainer)
        self.set_up(trainer.model)

        has_lisa = any(isinstance(callback, LisaCallback) for callback in trainer.callback_handler.callbacks)
        for replaced in WINNERS_CALLBACKS:
            trainer.pop_callback(replaced)
        for callback in self.callbacks():
            if not (has_lisa and isinstance(callback, LisaCallback)):  # The user keeps their own draws.
                trainer.add_callback(callback)


def _read_by_the_accelerator(args: TrainingArguments) -> tuple[object, ...]:
    syncs_each_batch = (args.accelerator_config.gradient_accumulation_kwargs or {}).get("sync_each_batch")
    return args.mixed_precision, args.torch_compile_backend, args.ddp_find_unused_parameters, syncs_each_batch
