"""Turns a candidate into a model, arguments, callbacks and a Trainer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import transformers
from torch import nn
from transformers import Trainer, TrainingArguments

from autofit.devices.types import DEVICE_TYPES, DeviceType
from autofit.hf.accelerator import allow_fsdp_on_cpus
from autofit.hf.arguments import HAS_RENAMED_CHECKPOINTING
from autofit.models.weights import load_base_model
from autofit.records.trial import Evaluation
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.checkpointing import checkpointed_layers
from autofit.spec.workload import Workload
from autofit.step.dynamic_batching import DynamicBatcher
from autofit.step.mixin import install_dynamic_batcher, install_label_weighting, with_step_mixin
from autofit.techniques import APPLIERS
from autofit.trainers.label_count import skips_first_label
from autofit.trainers.random_rows import PadToLongest

Callbacks = Sequence[transformers.TrainerCallback]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Builder:
    workload: Workload
    candidate: Candidate
    device: str
    """cpu or cuda."""
    layers: int
    evaluation: Evaluation | None = None
    precompute_batch: int | None = None
    dynamic_batching: DynamicBatching | None = None

    @property
    def device_type(self) -> DeviceType:
        return DEVICE_TYPES[self.device]

    def model(self, weights: str) -> nn.Module:
        model = self.load(weights)
        self.set_up(model)
        return model

    def load(self, weights: str) -> nn.Module:
        """The slow part of `model`, which candidates with the same `loading` can share."""
        options = {key: value for applier in APPLIERS for key, value in applier.before_loading(self).items()}
        return self.after_loading(load_base_model(self.workload, self.candidate, options, weights))

    def after_loading(self, model: nn.Module) -> nn.Module:
        for applier in APPLIERS:
            model = applier.after_loading(self, model)
        return model

    def set_up(self, model: nn.Module) -> None:
        for applier in APPLIERS:
            applier.set_up(self, model)

    def measured_fields(self) -> dict[str, Any]:
        fields = self.candidate.arguments(self.workload, self.layers, renamed=HAS_RENAMED_CHECKPOINTING)
        fields |= self.evaluation.fields() if self.evaluation else {}
        fields |= {"precompute_ref_batch_size": self.precompute_batch} if self.precompute_batch else {}
        return fields | dict(self.device_type.trainer_arguments)

    @property
    def arguments_class(self) -> type[TrainingArguments]:
        return getattr(transformers, self.workload.task_type.arguments_class)

    @property
    def trainer_class(self) -> type[Trainer]:
        return getattr(transformers, self.workload.task_type.trainer_class)

    def arguments(self, **others: Any) -> TrainingArguments:
        pinning = {} if self.device_type.has_own_memory else {"dataloader_pin_memory": False}
        return self.arguments_class(**pinning | self.measured_fields() | others)

    def checkpointed_layers(self) -> list[int]:
        count = self.candidate.checkpointed(self.layers)
        return checkpointed_layers(count, self.layers, self.workload.has_uniform_layers)

    def callbacks(self) -> list[transformers.TrainerCallback]:
        return [callback for applier in APPLIERS for callback in applier.callbacks(self)]

    def trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool, **others: Any
    ) -> Trainer:
        shifts_labels = weigh_labels and skips_first_label(model, self.workload)
        if self.candidate.parallel == "fsdp" and not self.device_type.supports("fsdp"):
            allow_fsdp_on_cpus()
        trainer = self.trainer_class(model=model, args=args, callbacks=list(callbacks), **others)
        if weigh_labels:
            install_label_weighting(trainer, shifts_labels)
        self.equip(trainer)
        return trainer

    def equip(self, trainer: Trainer) -> None:
        """Give a trainer that is built, which may be the user's own, the candidate's step."""
        if self.workload.objective_type.has_reference:
            with_step_mixin(trainer).keeps_checkpointing = True
        batcher = None
        if self.dynamic_batching and self.candidate.batching != "fixed":
            batcher = DynamicBatcher(self.dynamic_batching, self.candidate, self.workload, trainer, self.layers)
        install_dynamic_batcher(trainer, batcher)

    def trial_trainer(self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh: bool) -> Trainer:
        """With no data yet: a trial supplies its own rows."""
        collator = PadToLongest.of(model.config) if self.workload.data or self.workload.eval_data else None
        return self.trainer(model, args, callbacks, weigh, data_collator=collator)
