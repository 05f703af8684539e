"""Turns a candidate into a model, arguments, callbacks and a Trainer."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import accelerate
import torch
import transformers
from torch import nn

from autofit.records.trial import Evaluation
from autofit.space.arguments import argument_fields, checkpointed_layers, parallel_fields
from autofit.space.candidate import Candidate
from autofit.training.accumulation import install_label_weighting, skips_first_label
from autofit.training.adapters import add_adapters
from autofit.training.attention import implementation
from autofit.training.checkpointing import CheckpointLayers
from autofit.training.chunked_loss import use_chunked_loss
from autofit.training.data import PadToLongest
from autofit.training.layers import base_model
from autofit.training.lisa import LisaCallback
from autofit.training.weights import load_base_model
from autofit.workload.workload import Workload

HAS_RENAMED_CHECKPOINTING = any(
    field.name == "activation_checkpointing" for field in dataclasses.fields(transformers.TrainingArguments)
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Builder:
    workload: Workload
    candidate: Candidate
    device: str
    """cpu or cuda."""
    layers: int
    evaluation: Evaluation | None = None

    def model(self, weights: str) -> nn.Module:
        model = self.load(weights)
        self.set_up(model)
        return model

    def load(self, weights: str) -> nn.Module:
        """The slow part of `model`, which candidates with the same `loading` can share."""
        self._set_allocator()
        # FSDP moves each layer to the card as it shards it, so the whole model never has to fit there.
        is_on_card = self.device == "cuda" and self.candidate.parallel != "fsdp"
        card = os.environ.get("LOCAL_RANK", 0) if self.candidate.parallel else 0
        model = load_base_model(self.workload, self.candidate, f"cuda:{card}" if is_on_card else "cpu", weights)
        return add_adapters(model, self.workload, self.candidate) if self.candidate.has_adapters else model

    def set_up(self, model: nn.Module) -> None:
        """What can still be done to a model that is loaded."""
        self._set_allocator()
        base = base_model(model)
        if base.config._attn_implementation != (attention := implementation(self.candidate.attention)):
            base.set_attn_implementation(attention)
        for module in base.modules():  # Trainer turns it on where the arguments ask, and never off.
            if vars(module).get("gradient_checkpointing"):
                module.gradient_checkpointing = False
        self.set_loss(model)

    def set_loss(self, model: nn.Module) -> None:
        if self.candidate.loss == "chunked":
            use_chunked_loss(base_model(model))

    def _set_allocator(self) -> None:
        if self.candidate.allocator == "expandable":
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")

    def measured_fields(self) -> dict[str, Any]:
        uniform = self.workload.has_uniform_layers
        fields = argument_fields(self.candidate, self.layers, uniform, renamed=HAS_RENAMED_CHECKPOINTING)
        fields |= parallel_fields(self.candidate, self.workload.task)
        fields |= self.evaluation.fields() if self.evaluation else {}
        return fields | ({"use_cpu": True} if self.device == "cpu" else {})

    @property
    def arguments_class(self) -> type[transformers.TrainingArguments]:
        is_seq2seq = self.workload.task == "seq2seq"
        return transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments

    @property
    def trainer_class(self) -> type[transformers.Trainer]:
        return transformers.Seq2SeqTrainer if self.workload.task == "seq2seq" else transformers.Trainer

    def arguments(self, **others: Any) -> transformers.TrainingArguments:
        pinning = {"dataloader_pin_memory": False} if self.device == "cpu" else {}
        return self.arguments_class(**pinning | self.measured_fields() | others)

    def checkpointed_layers(self) -> list[int]:
        count = self.candidate.checkpointed(self.layers)
        return checkpointed_layers(count, self.layers, self.workload.has_uniform_layers)

    def callbacks(self, lisa_class: type[LisaCallback] = LisaCallback) -> list[transformers.TrainerCallback]:
        callbacks: list[transformers.TrainerCallback] = []
        if isinstance(self.candidate.checkpoint_layers, int):
            callbacks.append(CheckpointLayers(self.checkpointed_layers()))
        if self.candidate.lisa_layers:
            callbacks.append(lisa_class(self.candidate.lisa_layers, self.workload.lisa_interval))
        return callbacks

    def trainer(
        self,
        model: nn.Module,
        args: transformers.TrainingArguments,
        callbacks: Sequence[transformers.TrainerCallback],
        *,
        weigh_labels: bool,
        **others: Any,
    ) -> transformers.Trainer:
        shifts_labels = weigh_labels and skips_first_label(model, self.workload)
        if self.candidate.parallel == "fsdp" and self.device == "cpu":
            # accelerate turns FSDP on only in a group of accelerators, although torch shards on CPUs as well.
            accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
        trainer = self.trainer_class(model=model, args=args, callbacks=list(callbacks), **others)
        if weigh_labels:
            install_label_weighting(trainer, shifts_labels)
        return trainer

    def trial_trainer(
        self,
        model: nn.Module,
        args: transformers.TrainingArguments,
        callbacks: Sequence[transformers.TrainerCallback],
        weigh_labels: bool,
    ) -> transformers.Trainer:
        """With no data yet: a trial supplies its own rows."""
        has_data = self.workload.data or self.workload.eval_data
        collator = PadToLongest.of(model.config) if has_data else None
        return self.trainer(model, args, callbacks, weigh_labels=weigh_labels, data_collator=collator)
