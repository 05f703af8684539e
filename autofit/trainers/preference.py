"""TRL's trainers for pairs, for `objective=dpo` and `objective=reward`.

On a CPU, TRL's loss reserves 32,768 logits for each token of a chunk, however small the vocabulary.
The cap counts them, and the measured peak does not.
"""

import contextlib
import copy
from typing import Any

import datasets
from torch import nn
from transformers import Trainer, TrainingArguments

from autofit.data.sample import Sample
from autofit.data.scan import sample_of
from autofit.data.tokenizing.pairs import full_pair, pair_row
from autofit.hf.trl import precomputing_skipped, taking_tokenized_pairs
from autofit.step.pair_regrouping import PairRegrouper
from autofit.step.regrouping import Regrouper
from autofit.techniques.whole_logits import building_pair_trainer
from autofit.trainers.builder import Builder, Callbacks
from autofit.trainers.random_rows import random_lists, token_naming_tokenizer


class PreferenceBuilder(Builder):
    @property
    def arguments_class(self) -> type[TrainingArguments]:
        import trl

        return getattr(trl, self.workload.trainer_kind.arguments_class)

    @property
    def trainer_class(self) -> type[Trainer]:
        import trl

        return taking_tokenized_pairs(getattr(trl, self.workload.trainer_kind.trainer_class))

    @property
    def regrouper_class(self) -> type[Regrouper]:
        return PairRegrouper

    def trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool, **others: Any
    ) -> Trainer:
        if self.candidate.has_second_model(self.workload):
            others["ref_model"] = copy.deepcopy(model)
        with self._as_the_framework_builds(model) as held:
            trainer = super().trainer(model, args, callbacks, weigh_labels, **others)
        vars(trainer)["held_tensors"] = held
        # TRL copies the adapters for the reference. New ones change nothing, so turning them off does as well.
        if "ref" in getattr(model, "peft_config", ()):
            model.delete_adapter("ref")
        return trainer

    def _as_the_framework_builds(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        """A config's framework may hold whole logits, where TRL's trainers do not."""
        if not self.workload.whole_logits:
            return contextlib.nullcontext()
        trains_whole_model_on_ranks = bool(self.candidate.parallel) and not self.candidate.has_adapters
        return building_pair_trainer(model, self.workload.task_type.predicts_class, trains_whole_model_on_ranks)

    def placeholders(self, args: TrainingArguments) -> dict[str, Any]:
        rows = datasets.Dataset.from_dict({"prompt_ids": [[1]], "chosen_ids": [[1]], "rejected_ids": [[1]]})
        return {"processing_class": token_naming_tokenizer(), "train_dataset": rows}

    def trial_trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool
    ) -> Trainer:
        with precomputing_skipped(self.trainer_class):  # The trial runs the reference's pass itself, on its own rows.
            return super().trial_trainer(model, args, callbacks, weigh_labels=False)

    def full_length_sample(self, config: Any, count: int = 1) -> Sample:
        workload = self.workload
        pairs = [full_pair(row["input_ids"], workload) for row in random_lists(workload, config, count)]
        return sample_of(pairs, workload, rows=workload.effective_batch)

    def row_of(self, ids: list[int]) -> dict[str, Any]:
        return pair_row(ids[:1], [ids[1:], ids[1:]], self.workload.task_type.predicts_class)

    def needs_padded_step(self, micro_batch: int, has_flash: bool) -> bool:
        """Every batch has a full mask already, since a pair's answers differ in length."""
        return False
