"""transformers' own Trainer, on labelled rows of any task."""

from typing import Any

import transformers
from torch import nn
from transformers import Trainer, TrainingArguments

from autofit.data.sample import Sample
from autofit.trainers.builder import Builder, Callbacks
from autofit.trainers.label_count import ignores_label_count
from autofit.trainers.random_rows import PadToLongest, random_lists, sample_with_shorter_row


class SupervisedBuilder(Builder):
    has_own_collator = False

    @property
    def arguments_class(self) -> type[TrainingArguments]:
        return getattr(transformers, self.workload.task_type.arguments_class)

    @property
    def trainer_class(self) -> type[Trainer]:
        return getattr(transformers, self.workload.task_type.trainer_class)

    def needs_label_weighting(self, model: nn.Module) -> bool:
        return ignores_label_count(model, self.workload)

    def trial_trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool
    ) -> Trainer:
        rows_differ = self.workload.data or self.workload.eval_data
        collator = PadToLongest.of(model.config) if rows_differ else None
        return self.trainer(model, args, callbacks, weigh_labels, data_collator=collator)

    def full_length_sample(self, config: Any, count: int = 1) -> Sample:
        rows = random_lists(self.workload, config, count)
        padded = rows[0] | {"attention_mask": [1] * (self.workload.seq - 1) + [0]}
        return sample_with_shorter_row(rows, padded, self.workload)
