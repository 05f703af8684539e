"""A user's own training set-up, as it travels to a worker: a model and its arguments, or a whole trainer."""

import collections
import dataclasses
import pkgutil
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
import transformers
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from autofit.data.text_columns import ColumnScanner
from autofit.devices.ranks import is_in_a_group
from autofit.errors import BadInput
from autofit.hf.accelerator import finds_unused_weights, parallel_of, prepare_again
from autofit.hf.arguments import derive_devices_again
from autofit.hf.origin import library_of, users_classes
from autofit.hf.trainer import columns_kept_by, columns_kept_for, copyable_attributes, rebuild
from autofit.hf.trl import can_precompute_reference, reconnect_fused_head
from autofit.models.layers import base_model
from autofit.spec.knobs import KNOBS, Candidate, Choices, Value
from autofit.spec.settings import Settings
from autofit.spec.trainer_kinds import Sft, TrainerKind, kind_of_class
from autofit.spec.workload import ScriptFacts
from autofit.step.mixin import STEP_STATE
from autofit.step.users_code import own_loss_of, users_code_in, users_code_in_model, watches_micro_batches
from autofit.techniques.lisa import unwrap_optimizer
from autofit.trainers.script_outputs import Outputs

Placeholders = Callable[[TrainingArguments], dict[str, Any]]
"""A kind's `Builder.placeholders`."""

_SFT_COLUMNS = ("input_ids", "labels", "seq_lengths", "attention_mask", "completion_mask", "assistant_masks")


@dataclasses.dataclass(kw_only=True)
class Script:
    """What `tune` is given: a model, its arguments, and the keywords of a trainer that is yet to be built."""

    model: nn.Module
    args: TrainingArguments
    trainer_class: type[Trainer]
    parts: dict[str, Any]
    """The constructor's keywords, or the attributes of a trainer that is already built."""
    parallel: str | None = None
    """How the ranks of the user's job hold the model: ddp or fsdp."""
    trainer: Trainer | None = None
    """That trainer. It arrives in a worker empty, because a subclass's constructor cannot be called again."""
    datasets: dict[str, Any] = dataclasses.field(default_factory=dict)
    """In a worker: the built trainer's own, for code that reads them."""
    outputs: Outputs | None = None
    """The original model's, for one short row."""
    has_gradient_hooks: bool = False
    """Whether the original model has hooks of the user's on its weights. A copy loses them."""

    takes_callbacks: ClassVar[bool] = False
    """Whether tuning can add a callback. Arguments alone checkpoint only every n-th layer, and no tower apart."""

    @property
    def kind(self) -> TrainerKind:
        return kind_of_class(self.trainer_class)

    @property
    def has_rows_to_prepare(self) -> bool:
        """Whether the trainer's constructor has yet to tokenize, truncate and pack the rows."""
        return self.kind.prepares_rows

    @property
    def lacks_collator(self) -> bool:
        return not (self.kind.prepares_rows or self.parts.get("data_collator"))

    @property
    def is_padding_free(self) -> bool:
        """DPOConfig has that field too, but its trainer turns it off."""
        return isinstance(self.kind, Sft) and self.args.padding_free

    @property
    def other_models(self) -> list[nn.Module]:
        """A reference or a teacher."""
        return [part for part in self.parts.values() if isinstance(part, nn.Module) and part is not self.model]

    @property
    def can_precompute(self) -> bool:
        """Whether the trainer has a reference that could run once, before training."""
        return False

    @property
    def generates_itself(self) -> bool:
        """Whether the model that trains also completes the prompts."""
        return False

    @property
    def workload_fields(self) -> dict[str, Any]:
        """What only this kind of trainer says of its workload."""
        return {}

    def rows_for_trials(self, given: dict[str, Any], settings: Settings) -> dict[str, Any]:
        """Return what to sample in place of the user's train_dataset and eval_dataset."""
        return given

    @property
    def has_rows_in_steps(self) -> bool:
        """Whether those rows come as the run's steps would have them."""
        return False

    @property
    def owns_optimizer(self) -> bool:
        """Whether `optim` in the arguments would be ignored."""
        makes_its_own = self.trainer_class.create_optimizer is not Trainer.create_optimizer
        return makes_its_own or bool(self.parts.get("optimizer_cls_and_kwargs"))

    @property
    def makes_own_batches(self) -> bool:
        """Whether the user's code, and not the library's, decides how many rows a batch has."""
        return library_of(self.trainer_class.get_train_dataloader) is None

    def scanner(self, batch: int) -> ColumnScanner | None:
        """Return what samples this trainer's data sets, if their rows are not tokens that a collator pads."""
        return None

    def losses(self) -> dict[str, list[nn.Module]]:
        """Return the modules of each loss that the trainer holds apart from its model, by the data set's name."""
        return {}

    def own_knobs(self) -> dict[str, Value]:
        """Return the values of knobs that the user has set elsewhere than in the model and the arguments."""
        return {}

    def refuse_keywords(self, settings: Settings, listed: Choices) -> None:
        """Refuse what was passed to tuning, if it does not go with this trainer."""

    @property
    def columns(self) -> Collection[str] | None:
        """The columns of a row that reach the collator, or None for all."""
        return self._kept_columns() if self.args.remove_unused_columns else None

    def _kept_columns(self) -> Collection[str]:
        if isinstance(self.kind, Sft):
            return _SFT_COLUMNS
        labels = self.args.label_names or transformers.utils.find_labels(type(base_model(self.model)))
        return columns_kept_for(self.model, labels)

    def refuse_unbuildable(self) -> None:
        """Refuse a set-up from which trials could not build the user's trainer."""
        if (theirs := kind_of_class(type(self.args))) is not self.kind:
            raise BadInput(
                f"With a {type(self.args).__name__}, the trainer {theirs.why_it_must_be_built}. Build it, and "
                "call autofit.tune_trainer."
            )

    def facts(self, own: Candidate, process_batch: int, has_evaluation_set: bool) -> ScriptFacts:
        """Return what the run records of this script. `own` holds its settings as knobs."""
        args = self.args
        settled = self._settled_knobs()
        if own.compile:
            settled.add("compile")
        return ScriptFacts(
            trainer_class=self.trainer_class.__name__,
            is_built=self.trainer is not None,
            own_loss=own_loss_of(self.trainer) if self.trainer is not None else None,
            users_code=self.users_code(),
            kept_micro_batch=self._kept_micro_batch(own, process_batch),
            watches_micro_batches=self.trainer is not None and watches_micro_batches(self.trainer),
            finds_unused_weights=self.parallel == "ddp" and finds_unused_weights(args, self.model),
            other_models_bytes=sum(weight.nbytes for model in self.other_models for weight in model.parameters()),
            evaluates=has_evaluation_set or args.eval_strategy != "no" or args.do_eval,
            saves=args.save_strategy != "no",
            evaluation_batch=args.per_device_eval_batch_size,
            epochs=args.num_train_epochs,
            max_steps=args.max_steps if args.max_steps > 0 else None,
            optim=own.optim,
            fixed={knob: value for knob, value in own._asdict().items() if knob in settled},
        )

    def users_code(self) -> str | None:
        """Name a part of the training step that is the user's, or return None if it is all a library's."""
        if self.parts.get("compute_loss_func"):
            return "compute_loss_func"
        return users_code_in_model(self.model)

    def _kept_micro_batch(self, own: Candidate, process_batch: int) -> int | None:
        """Return None: arguments can split a step only through the loader."""
        return None

    def _settled_knobs(self) -> set[str]:
        settled = {name for name, knob in KNOBS.items() if not knob.is_tuned}
        if self.owns_optimizer:
            settled.add("optim")
        return settled

    def notes(self) -> list[str]:
        """Return what the user should know of how it is measured."""
        if self.args.eval_strategy != "no" and not self.parts.get("compute_metrics"):
            return ["The evaluation was measured for its loss alone. With a compute_metrics, pass it and eval_dataset."]
        return []

    def built_optimizer(self) -> torch.optim.Optimizer | None:
        return None

    def optimizer_state(self) -> list[Any]:
        """Return the values that earlier training has left in the user's optimizer."""
        optimizer = self.built_optimizer()
        if optimizer is None:
            return []
        return [value for state in optimizer.state.values() for value in state.values()]

    def datasets_in_reach(self) -> dict[str, Any]:
        """Return the data sets that some code of the user's could read. Every worker loads them."""
        return {}

    # In a worker

    def arrive(self, device: str) -> None:
        """Make the copy fit for its new process."""
        is_sharded = self.parallel == "fsdp"
        if is_sharded and not is_in_a_group():  # A worker that only looks at the model cannot shard it.
            vars(self.args).update(use_cpu=True, fsdp=None, fsdp_plugin_args=None)
        if not is_in_a_group():  # With a backend, accelerate would look for the job's group.
            self.args.ddp_backend = None
        derive_devices_again(self.args)
        for model in (self.model, *self.other_models):
            reconnect_fused_head(model)
        arguments_class = type(self.args)
        if arguments_class.__module__ == "__main__":  # A checkpoint pickles the arguments by their class's name.
            setattr(sys.modules["__main__"], arguments_class.__name__, arguments_class)
        if (peft_config := self.parts.pop("peft_config", None)) is not None:
            import peft

            self.model = peft.get_peft_model(self.model, peft_config)
        if not (is_sharded or getattr(self.model, "is_quantized", False)):  # FSDP moves each layer as it shards it.
            self.model.to(device)

    def new_trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: list[TrainerCallback], placeholders: Placeholders
    ) -> Trainer:
        given = {name: part for name, part in self.parts.items() if part is not None}
        return self.trainer_class(model=model, args=args, callbacks=callbacks, **placeholders(args) | given)

    def release_trainer(self) -> None:
        """Drop whatever still refers to the last trial's trainer."""


@dataclasses.dataclass(kw_only=True)
class BuiltScript(Script):
    """What `tune_trainer` is given: a trainer that is already built."""

    trainer: Trainer
    optimizer: tuple[type, dict[str, Any]] | None = None
    """The class and attributes of an optimizer that exists already, less its state."""

    takes_callbacks = True

    @classmethod
    def of(cls, trainer: Trainer) -> "BuiltScript":
        own: type[BuiltScript] = pkgutil.resolve_name(kind_of_class(type(trainer)).built_script)
        parts = own.parts_of(trainer)
        script = own(model=trainer.model, args=trainer.args, trainer_class=type(trainer), parts=parts, trainer=trainer)
        script.parallel = parallel_of(trainer.args)
        if (optimizer := script.built_optimizer()) is not None:
            # A scheduler patches `step` with a wrapper that holds a weak reference.
            kept = {name: value for name, value in vars(optimizer).items() if name not in ("state", "step")}
            script.optimizer = type(optimizer), kept
        return script

    @classmethod
    def parts_of(cls, trainer: Trainer) -> dict[str, Any]:
        return {name: value for name, value in copyable_attributes(trainer).items() if name not in STEP_STATE}

    @property
    def has_rows_to_prepare(self) -> bool:
        return False

    @property
    def can_precompute(self) -> bool:
        return self.kind.can_precompute_reference and can_precompute_reference(self.trainer)

    @property
    def owns_optimizer(self) -> bool:
        return self.optimizer is not None or super().owns_optimizer

    def _kept_columns(self) -> Collection[str]:
        return columns_kept_by(self.trainer)

    def refuse_unbuildable(self) -> None:
        if self.trainer.model_init is not None:
            raise BadInput(
                "model_init builds a new model for each run, which trials would not see. Pass model= instead."
            )

    def users_code(self) -> str | None:
        return users_code_in(self.trainer)

    def _kept_micro_batch(self, own: Candidate, process_batch: int) -> int | None:
        """A step of another size, which the user has asked for, is loaded whole."""
        return own.micro_batch if own.micro_batch * own.accumulation == process_batch else process_batch

    def _settled_knobs(self) -> set[str]:
        """A Trainer takes its precision when it is built."""
        return super()._settled_knobs() | {"autocast"}

    def notes(self) -> list[str]:
        return []

    def built_optimizer(self) -> torch.optim.Optimizer | None:
        return unwrap_optimizer(self.trainer.optimizer)

    def datasets_in_reach(self) -> dict[str, Any]:
        has_functions = any(isinstance(part, types.FunctionType | types.MethodType) for part in self.parts.values())
        if not (has_functions or users_classes(self.trainer_class)):
            return {}
        return {"train_dataset": self.trainer.train_dataset, "eval_dataset": self.trainer.eval_dataset}

    def new_trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: list[TrainerCallback], placeholders: Placeholders
    ) -> Trainer:
        trainer = self.trainer
        trainer.__class__ = self.trainer_class  # The last trial may have given it the step's mixin.
        rebuild(trainer, self.parts, model=model, args=args, callbacks=callbacks)
        vars(trainer).update(self.datasets, optimizer=self._fresh_optimizer())
        for other in self.other_models:
            prepare_again(trainer, other)
        return trainer

    def release_trainer(self) -> None:
        vars(self.trainer).clear()

    def _fresh_optimizer(self) -> torch.optim.Optimizer | None:
        if self.optimizer is None:
            return None
        optimizer_class, attributes = self.optimizer
        optimizer: Any = object.__new__(optimizer_class)
        groups = [group | {"lr": 0.0, "initial_lr": 0.0} for group in attributes["param_groups"]]
        vars(optimizer).update(attributes, state=collections.defaultdict(dict), param_groups=groups)
        return optimizer


def trainer_class_for(args: TrainingArguments) -> type[Trainer]:
    """Return the trainer that `tune` builds for these arguments."""
    if isinstance(kind_of_class(type(args)), Sft):
        from trl import SFTTrainer

        return SFTTrainer
    if isinstance(args, transformers.Seq2SeqTrainingArguments):
        return transformers.Seq2SeqTrainer
    return Trainer
