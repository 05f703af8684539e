"""The builder for `trainer=trl`: the same model and knobs, in TRL's SFTTrainer."""

import dataclasses
from typing import Any

import tokenizers
import transformers
from torch import nn
from transformers import Trainer, TrainingArguments

from autofit.errors import BadInput
from autofit.trainers.builder import Builder, Callbacks


@dataclasses.dataclass(frozen=True, kw_only=True)
class SftBuilder(Builder):
    @property
    def arguments_class(self) -> type[TrainingArguments]:
        from trl import SFTConfig

        return SFTConfig

    @property
    def trainer_class(self) -> type[Trainer]:
        from trl import SFTTrainer

        return SFTTrainer

    def measured_fields(self) -> dict[str, Any]:
        return super().measured_fields() | self.workload.sft_fields

    def trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool, **others: Any
    ) -> Trainer:
        if args.assistant_only_loss and has_its_labels(others.get("train_dataset")):
            sets = others.get("eval_dataset")
            if sets is not None and not all(map(has_its_labels, sets.values() if isinstance(sets, dict) else [sets])):
                raise BadInput(
                    "The training rows are tokens with labels, so this eval_dataset would be evaluated on every turn. "
                    "Give it labels, pass a train_dataset of messages too, or search with eval_data=."
                )
            args.assistant_only_loss = False  # SFTTrainer takes it only for messages.
        return super().trainer(model, args, callbacks, weigh_labels, **others)

    def trial_trainer(self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh: bool) -> Trainer:
        keywords = {"processing_class": token_naming_tokenizer(), **skipping_preparation(args)}
        return self.trainer(model, args, callbacks, weigh, **keywords)


def has_its_labels(rows: Any) -> bool:
    first: Any = {} if rows is None else next(iter(rows), {})
    return "input_ids" in first and any(name in first for name in ("labels", "completion_mask", "assistant_masks"))


def token_naming_tokenizer() -> transformers.PreTrainedTokenizerBase:
    """For rows that are tokens already, SFTTrainer needs a tokenizer only to name a padding token."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1}, unk_token="<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def skipping_preparation(args: TrainingArguments) -> dict[str, Any]:
    """Lets SFTTrainer be built at once, for a trial that gives it prepared rows afterwards."""
    import datasets

    args.dataset_kwargs = {"skip_prepare_dataset": True}
    # These have shaped the rows by now.
    args.assistant_only_loss, args.eos_token = False, None
    return {"train_dataset": datasets.Dataset.from_dict({"input_ids": [[0, 1]], "labels": [[0, 1]]})}
