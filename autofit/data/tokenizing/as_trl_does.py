"""The tokens that the trainers of TRL 1.20 make of a row, for comparing with autofit's own."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from autofit.data.examples.shapes import IGNORED
from autofit.data.tokenizing.assistant import shared_length
from autofit.data.tokenizing.tokenizer import load_tokenizer
from autofit.spec.workload import Workload


class UsualReading:
    """Reads texts, conversations, and prompts with their completions, as SFTTrainer does."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._is_chat: bool | None = None

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._workload.model_copy(update={"tokenizer": None}))

    @functools.cached_property
    def _template(self) -> str | None:
        """For a template that does not mark the assistant's turns, TRL has one that does, or raises."""
        if not self._workload.assistant_only:
            return None
        from trl.chat_template_utils import get_training_chat_template

        return get_training_chat_template(self._tokenizer, require_prefix_preservation=False)

    def tokens_of(self, row: Mapping[str, Any]) -> list[list[int]] | None:
        """Return a row's ids and labels, or None if it is left out."""
        ids, labels = self._tokenized(row) if "input_ids" in row else self._example(row)
        ids, labels = ids[: self._workload.seq], labels[: self._workload.seq]
        return [ids, labels] if any(label != IGNORED for label in labels[1:]) else None

    def _tokenized(self, row: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        if self._workload.assistant_only:
            raise ValueError("assistant_only_loss is for conversations")
        ids = row["input_ids"]
        return ids, row["labels"] if "labels" in row else _masked(ids, row.get("assistant_masks"))

    def _example(self, row: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        if "prompt" not in row:
            return self._whole(row["messages"] if "messages" in row else row["text"], row)
        ids, labels = self._whole(row["prompt"] + row["completion"], row)
        start = shared_length(self._prompt(row), ids)
        return ids, [IGNORED] * start + labels[start:]

    def _prompt(self, row: Mapping[str, Any]) -> Any:
        if isinstance(row["prompt"], str):
            return self._tokenizer(row["prompt"])["input_ids"]
        return self._chat(row["prompt"], row, add_generation_prompt=True)["input_ids"]

    def _whole(self, content: Any, row: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        is_chat, assistant_only = not isinstance(content, str), self._workload.assistant_only
        if self._is_chat not in (None, is_chat) or (assistant_only and not is_chat):
            raise ValueError("the first row and the arguments decide whether all rows are conversations")
        self._is_chat = is_chat
        if is_chat:
            encoded = self._chat(content, row, return_assistant_tokens_mask=assistant_only)
            return encoded["input_ids"], _masked(encoded["input_ids"], encoded.get("assistant_masks"))
        end = self._tokenizer.eos_token
        ids = self._tokenizer(content if content.endswith(end) else content + end)["input_ids"]
        return ids, ids

    def _chat(self, messages: Any, row: Mapping[str, Any], **options: bool) -> Any:
        tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
        options = options | row.get("chat_template_kwargs", {})
        return self._tokenizer.apply_chat_template(
            messages, tools=tools or None, chat_template=self._template, return_dict=True, **options
        )


class UsualPairReading(UsualReading):
    """Reads pairs, as DPOTrainer and RewardTrainer do."""

    def tokens_of(self, row: Mapping[str, Any]) -> list[list[int]] | None:
        """Return a pair's two sequences, or None if it is left out."""
        seq = self._workload.seq
        wholes = [row["chosen"], row["rejected"]]
        if "prompt" in row:
            wholes = [row["prompt"] + answer for answer in wholes]
        sequences = [self._whole(whole, row)[0] for whole in wholes]
        if self._workload.task_type.predicts_class:  # A score is read at the end, so a long pair is not cut.
            return sequences if max(map(len, sequences)) <= seq else None
        prompt_length = len(self._prompt(row)) if "prompt" in row else shared_length(*sequences)
        return [each[:seq] for each in sequences] if prompt_length < seq else None


def _masked(ids: list[int], mask: list[int] | None) -> list[int]:
    if mask is None:
        return ids
    return [token if is_learned else IGNORED for token, is_learned in zip(ids, mask, strict=True)]
