"""A user's own training set-up, as it travels to a worker, and the builder that makes trials of it."""

import collections
import copy
import dataclasses
import sys
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn
from transformers import Trainer, TrainingArguments

from autofit.hf.accelerator import prepare_again
from autofit.hf.arguments import derive_devices_again, with_fields
from autofit.hf.trainer import columns_kept_by, columns_kept_for, copyable_attributes, evaluate_in_order, rebuild
from autofit.hf.trl import can_precompute_reference
from autofit.models.layers import base_model
from autofit.spec.objectives import objective_of
from autofit.step.mixin import install_label_weighting
from autofit.techniques.lisa import unwrap_optimizer
from autofit.trainers.builder import Callbacks
from autofit.trainers.builders import TuningBuilder
from autofit.trainers.sft import skipping_preparation, token_naming_tokenizer
from autofit.tuning.likeness import Outputs

_STEP_STATE = ("dynamic_batcher", "_step_batches", "_batches_seen")
"""The attributes of the step's mixin that a trial's Trainer makes for itself."""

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
    "skip_memory_metrics": True,  # Its tracker would reset the peak.
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
    "dataloader_drop_last": False,
}


@dataclasses.dataclass(kw_only=True)
class Script:
    model: nn.Module
    args: TrainingArguments
    trainer_class: type[Trainer]
    parts: dict[str, Any]
    """The constructor's keywords, or the attributes of a trainer that is already built."""
    built: Trainer | None = None
    """That trainer. It arrives empty, because a subclass's constructor cannot be called again."""
    optimizer: tuple[type, dict[str, Any]] | None = None
    """The class and attributes of an optimizer that exists already, less its state."""
    datasets: dict[str, Any] = dataclasses.field(default_factory=dict)
    """In a worker: the built trainer's own, for code that reads them."""
    outputs: Outputs | None = None
    """The original model's, for one short row."""

    @classmethod
    def of_trainer(cls, trainer: Trainer) -> "Script":
        parts = {name: value for name, value in copyable_attributes(trainer).items() if name not in _STEP_STATE}
        script = cls(model=trainer.model, args=trainer.args, trainer_class=type(trainer), parts=parts, built=trainer)
        if (optimizer := unwrap_optimizer(trainer.optimizer)) is not None:
            # A scheduler patches `step` with a wrapper that holds a weak reference.
            kept = {name: value for name, value in vars(optimizer).items() if name not in ("state", "step")}
            script.optimizer = type(optimizer), kept
        return script

    @property
    def is_sft(self) -> bool:
        return objective_of(self.trainer_class) == "sft"

    @property
    def other_models(self) -> list[nn.Module]:
        """A reference or a teacher."""
        return [part for part in self.parts.values() if isinstance(part, nn.Module) and part is not self.model]

    @property
    def can_precompute(self) -> bool:
        """Whether it is a DPOTrainer whose reference could run once, before training."""
        if self.built is None or objective_of(self.trainer_class) != "dpo":
            return False
        return can_precompute_reference(self.built)

    @property
    def owns_optimizer(self) -> bool:
        """Whether `optim` in the arguments would be ignored."""
        makes_its_own = self.trainer_class.create_optimizer is not Trainer.create_optimizer
        return bool(self.optimizer or self.parts.get("optimizer_cls_and_kwargs") or makes_its_own)

    @property
    def columns(self) -> Collection[str] | None:
        """Those of a row that reach the collator. None is for all."""
        if not self.args.remove_unused_columns:
            return None
        if self.is_sft and self.built is None:
            return "input_ids", "labels", "seq_lengths", "attention_mask", "completion_mask", "assistant_masks"
        if self.built is not None:
            return columns_kept_by(self.built)
        labels = self.args.label_names or transformers.utils.find_labels(type(base_model(self.model)))
        return columns_kept_for(self.model, labels)

    def arrive(self, device: str) -> None:
        """In the worker, once."""
        derive_devices_again(self.args)
        kind = type(self.args)
        if kind.__module__ == "__main__":  # A checkpoint pickles the arguments by their class's name.
            setattr(sys.modules["__main__"], kind.__name__, kind)
        if (peft_config := self.parts.pop("peft_config", None)) is not None:
            import peft

            self.model = peft.get_peft_model(self.model, peft_config)
        if not getattr(self.model, "is_quantized", False):
            self.model.to(device)

    def reset(self) -> None:
        if self.built is not None:
            vars(self.built).clear()

    def fresh_optimizer(self) -> torch.optim.Optimizer | None:
        if self.optimizer is None:
            return None
        kind, attributes = self.optimizer
        optimizer: Any = object.__new__(kind)
        groups = [group | {"lr": 0.0, "initial_lr": 0.0} for group in attributes["param_groups"]]
        vars(optimizer).update(attributes, state=collections.defaultdict(dict), param_groups=groups)
        return optimizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScriptBuilder(TuningBuilder):
    script: Script

    def arguments(self, **others: Any) -> TrainingArguments:
        args = with_fields(self.script.args, self.measured_fields())
        vars(args).update(others | _NO_SIDE_EFFECTS, seed=self.script.args.seed)
        args.accelerator_config = copy.deepcopy(args.accelerator_config)
        return args

    def trial_trainer(self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh: bool) -> Trainer:
        script, own = self.script, {"model": model, "args": args, "callbacks": list(callbacks)}
        if script.built is None:
            if script.is_sft:
                own |= skipping_preparation(args)
                own["processing_class"] = script.parts.get("processing_class") or token_naming_tokenizer()
            trainer = script.trainer_class(**script.parts | own)
        else:
            trainer = script.built
            trainer.__class__ = script.trainer_class
            rebuild(trainer, script.parts, **own)
            vars(trainer).update(script.datasets, optimizer=script.fresh_optimizer())
            for other in script.other_models:
                prepare_again(trainer, other)
            if weigh:
                install_label_weighting(trainer)
        self.equip(trainer)
        evaluate_in_order(trainer)
        return trainer


def trainer_class_for(args: TrainingArguments) -> type[Trainer]:
    if objective_of(type(args)) == "sft":
        from trl import SFTTrainer

        return SFTTrainer
    is_seq2seq = isinstance(args, transformers.Seq2SeqTrainingArguments)
    return transformers.Seq2SeqTrainer if is_seq2seq else Trainer
