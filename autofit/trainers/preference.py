"""The builder for `objective=dpo` and `objective=reward`: the same model and knobs, in TRL's trainer for pairs."""

import contextlib
import copy
import dataclasses
from typing import Any

from torch import nn
from transformers import Trainer, TrainingArguments

from autofit.hf.trl import precomputing_skipped, taking_tokenized_pairs
from autofit.techniques.whole_logits import building_pair_trainer
from autofit.trainers.builder import Builder, Callbacks
from autofit.trainers.sft import token_naming_tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairBuilder(Builder):
    @property
    def arguments_class(self) -> type[TrainingArguments]:
        import trl

        return getattr(trl, f"{self.workload.objective_type.trl_name}Config")

    @property
    def trainer_class(self) -> type[Trainer]:
        import trl

        return taking_tokenized_pairs(getattr(trl, f"{self.workload.objective_type.trl_name}Trainer"))

    def measured_fields(self) -> dict[str, Any]:
        return super().measured_fields() | self.workload.trl_fields

    def trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool, **others: Any
    ) -> Trainer:
        if self.candidate.has_second_model(self.workload):
            others["ref_model"] = copy.deepcopy(model)
        kind = self.workload.task_type.predicts_class, bool(self.candidate.parallel) and not self.candidate.has_adapters
        with building_pair_trainer(model, *kind) if self.workload.whole_logits else contextlib.nullcontext() as held:
            trainer = super().trainer(model, args, callbacks, weigh_labels, **others)
        vars(trainer)["held_tensors"] = held
        # TRL copies the adapters for the reference. New ones change nothing, so turning them off does as well.
        if "ref" in getattr(model, "peft_config", ()):
            model.delete_adapter("ref")
        return trainer

    def trial_trainer(self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh: bool) -> Trainer:
        import datasets

        rows = datasets.Dataset.from_dict({"prompt_ids": [[1]], "chosen_ids": [[1]], "rejected_ids": [[1]]})
        with precomputing_skipped(self.trainer_class):  # The trial runs the reference's pass itself, on its own rows.
            tokenizer = token_naming_tokenizer()
            return self.trainer(model, args, callbacks, False, processing_class=tokenizer, train_dataset=rows)
