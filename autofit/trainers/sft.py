"""TRL's SFTTrainer, for `trainer=trl`."""

from typing import Any

import datasets
from torch import nn
from transformers import Trainer, TrainingArguments

from autofit.data.cutting import last_tokens
from autofit.data.examples.shapes import IGNORED
from autofit.data.sample import Sample
from autofit.errors import BadInput
from autofit.trainers.builder import Builder, Callbacks
from autofit.trainers.random_rows import random_lists, sample_with_shorter_row, token_naming_tokenizer


class SftBuilder(Builder):
    @property
    def arguments_class(self) -> type[TrainingArguments]:
        from trl import SFTConfig

        return SFTConfig

    @property
    def trainer_class(self) -> type[Trainer]:
        from trl import SFTTrainer

        return SFTTrainer

    def trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool, **others: Any
    ) -> Trainer:
        if args.assistant_only_loss and _has_its_labels(others.get("train_dataset")):
            _refuse_unlabelled_evaluation(others.get("eval_dataset"))
            args.assistant_only_loss = False  # SFTTrainer takes it only for messages.
        return super().trainer(model, args, callbacks, weigh_labels, **others)

    def placeholders(self, args: TrainingArguments) -> dict[str, Any]:
        args.dataset_kwargs = {"skip_prepare_dataset": True}
        # These two have shaped a trial's rows by now.
        args.assistant_only_loss = False
        args.eos_token = None
        rows = datasets.Dataset.from_dict({"input_ids": [[0, 1]], "labels": [[0, 1]]})
        return {"processing_class": token_naming_tokenizer(), "train_dataset": rows}

    def full_length_sample(self, config: Any, count: int = 1) -> Sample:
        seq = self.workload.seq
        rows = random_lists(self.workload, config, count)
        for row in rows:
            del row["attention_mask"]  # Its collator reads none.
            if self.workload.packing:
                row["seq_lengths"] = [seq // 2, seq - seq // 2]
        return sample_with_shorter_row(rows, last_tokens(rows[0], seq - 1), self.workload)

    def readers_of_logits(self, trainer: Trainer) -> list[str]:
        """Leave out `compute_loss_func`, which SFTTrainer sets by itself for some of its losses."""
        return [name for name in super().readers_of_logits(trainer) if name != "compute_loss_func"]

    def field_as_built(self, trainer: Trainer, key: str) -> Any:
        value = super().field_as_built(trainer, key)
        if key == "assistant_only_loss" and not value:  # SFTTrainer refuses it for rows that came with their labels.
            return IGNORED in next(iter(trainer.train_dataset)).get("labels", ())
        return value


def _has_its_labels(rows: Any) -> bool:
    first: Any = {} if rows is None else next(iter(rows), {})
    return "input_ids" in first and any(name in first for name in ("labels", "completion_mask", "assistant_masks"))


def _refuse_unlabelled_evaluation(given: Any) -> None:
    if given is None:
        return
    sets = given.values() if isinstance(given, dict) else [given]
    if not all(map(_has_its_labels, sets)):
        raise BadInput(
            "The training rows are tokens with labels, so this eval_dataset would be evaluated on every turn. "
            "Give it labels, pass a train_dataset of messages too, or search with eval_data=."
        )
