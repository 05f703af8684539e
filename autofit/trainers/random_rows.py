"""Full-length rows of random tokens, shaped for the task, and batches of rows that differ in length."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import default_data_collator

from autofit.data.examples.shapes import IGNORED
from autofit.data.sample import Sample, Size, keep
from autofit.data.scan import sample_of
from autofit.data.tokenizing.tokens import MASKED_EVERY
from autofit.spec.workload import Workload


class RandomRows(torch.utils.data.Dataset):
    def __init__(self, workload: Workload, config: Any, rows: int) -> None:
        self._workload = workload
        self._config = config.get_text_config()
        self._rows = rows
        self.padded = False
        """When set, each row ends in padding, which makes attention use a full mask."""

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        workload = self._workload
        config = self._config
        generator = torch.Generator().manual_seed(workload.seed + index)

        def tokens(length: int) -> torch.Tensor:
            # The upper half of the vocabulary, less its end: special tokens sit at either edge.
            return torch.randint(config.vocab_size // 2, config.vocab_size * 7 // 8, (length,), generator=generator)

        ids = tokens(workload.seq)
        mask = torch.ones(workload.seq, dtype=torch.long)
        if self.padded:
            mask[-1] = 0
        if workload.task_type.has_target:
            labels = tokens(workload.target_seq or workload.seq)
        elif workload.task_type.predicts_class:
            labels = self._class_label(index)
            if getattr(config, "is_encoder_decoder", False):  # These classify from the end token.
                ids[-1] = config.eos_token_id
        elif workload.task_type.masks_tokens:
            labels = ids.masked_fill(torch.arange(workload.seq) % MASKED_EVERY != 0, IGNORED)
        else:
            labels = ids.clone()
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    def _class_label(self, index: int) -> torch.Tensor:
        classes = self._config.num_labels
        if getattr(self._config, "problem_type", None) == "multi_label_classification":
            return torch.eye(classes)[index % classes]
        if classes == 1:  # A regression.
            return torch.tensor(float(index % 2))
        return torch.tensor(index % classes)


def random_lists(workload: Workload, config: Any, count: int) -> list[dict[str, Any]]:
    """Return full-length random rows as plain lists, which any collator takes."""
    made = RandomRows(workload, config, count)
    return [{name: values.tolist() for name, values in made[index].items()} for index in range(count)]


def sample_with_shorter_row(rows: list[dict[str, Any]], shorter: dict[str, Any], workload: Workload) -> Sample:
    """Return a sample of full-length rows. `shorter` lacks one token, so a batch that holds it needs a mask."""
    sample = sample_of(rows, workload, rows=workload.effective_batch)
    size = Size(length=workload.seq, tokens=workload.seq - 1, target=workload.target_seq or 0)
    return replace(sample, shortest=keep(size, shorter))


def token_naming_tokenizer() -> transformers.PreTrainedTokenizerBase:
    """Return a tokenizer that only names a padding token: all that TRL needs for rows that are tokens already."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1}, unk_token="<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


@dataclass(frozen=True)
class PadToLongest:
    """A collator that needs no tokenizer."""

    pad_token_id: int

    @classmethod
    def of(cls, config: Any) -> "PadToLongest":
        token = getattr(config.get_text_config(), "pad_token_id", None) or 0
        return cls(max(token, 0))  # Some configs have -1.

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        rows = [{"attention_mask": [1] * len(row["input_ids"]), **row} for row in rows]
        padded = {}
        for name, first in rows[0].items():
            if np.ndim(first) == 1 and name not in ("label", "label_ids"):  # The default collator renames these.
                sequences = [torch.as_tensor(row[name]) for row in rows]
                padded[name] = pad_sequence(sequences, batch_first=True, padding_value=self._filler(name))
        rest = [{name: value for name, value in row.items() if name not in padded} for row in rows]
        return padded | default_data_collator(rest)

    def _filler(self, column: str) -> int:
        return {"input_ids": self.pad_token_id, "labels": IGNORED}.get(column, 0)
