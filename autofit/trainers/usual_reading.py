"""Whether a framework that is pointed at a run's data makes the rows that the search made.

autofit reads more than the frameworks do: a system column, a turn's weight, columns under other names. The measure
here is TRL's reading: the `datasets` library's rows, in its standard columns, through the model's own tokenizer.
"""

import functools
import itertools
import json
import os
import tempfile
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import datasets

from autofit.data.examples.shapes import IGNORED
from autofit.data.files.sources import open_data
from autofit.data.row_shapes import tokenizing_for
from autofit.data.tokenizing.assistant import shared_length
from autofit.data.tokenizing.tokenizer import load_tokenizer
from autofit.quiet import quiet_libraries
from autofit.spec.lengths import DataFacts
from autofit.spec.workload import Workload

_FILE_READERS = {
    "json": datasets.Dataset.from_json,
    "csv": datasets.Dataset.from_csv,
    "parquet": datasets.Dataset.from_parquet,
    "text": datasets.Dataset.from_text,
}
_ROWS_OF_AN_OUTLINE = 3
_LONGEST_MARK = 10
"""A text up to this length may be a role, a split's name or a mark for no value, and so change how a row is read."""


@quiet_libraries()
def is_read_as_usual(workload: Workload, loader: str | None) -> bool:
    """Look at every row, and compare the tokens and labels of the first few of each outline.

    `loader` is the one that the `datasets` library would be given for a single file.
    """
    data = workload.data
    assert data is not None and data.source is not None
    records = open_data("data", data.source, data.subset, data.split, columns=workload.columns).records
    if not os.path.isabs(data.source):  # A hub set comes through the same library either way.
        sample = itertools.islice(records, data.rows if data.is_sampled else None)
        return _all_alike(workload, ((record, record[1]) for record in sample))
    with tempfile.TemporaryDirectory() as cache:
        try:
            theirs = _loaded(data, loader, cache)
        except Exception:  # Each of its readers has errors of its own.
            return False
        return _all_alike(workload, itertools.zip_longest(records, theirs))


def _loaded(data: DataFacts, loader: str | None, cache: str) -> Any:
    if os.path.isdir(str(data.source)):
        return datasets.load_dataset(data.source, data.subset, split=data.split or "train", cache_dir=cache)
    return _FILE_READERS[loader or ""](data.source, cache_dir=cache)


def _all_alike(workload: Workload, pairs: Iterable[tuple[Any, Any]]) -> bool:
    assert workload.data is not None
    ours, usual, unread = tokenizing_for(workload), _UsualReading(workload), workload.data.unread_columns
    compared: dict[int, int] = {}
    for record, their_row in pairs:
        if record is None or their_row is None:
            return False
        outline = hash((_outline(record[1], unread), _outline(their_row, unread)))
        compared[outline] = compared.get(outline, 0) + 1
        if compared[outline] > _ROWS_OF_AN_OUTLINE:
            continue
        searched = _comparable(ours.rows_of([record])[0])
        try:
            if usual.tokens_of(their_row) != searched:
                return False
        except Exception:  # The framework would fail on this row too.
            return False
    return True


def _outline(value: Any, unread: Collection[str] = ()) -> Hashable:
    """Return what two rows share if they are read in the same way: all but their long texts and large numbers."""
    if isinstance(value, Mapping):
        return frozenset((name, _outline(each)) for name, each in value.items() if name not in unread)
    if isinstance(value, list):
        return frozenset(map(_outline, value)), _outline(value[-1]) if value else None
    if isinstance(value, str) and len(value.strip()) <= _LONGEST_MARK:
        return value.strip()
    return value if isinstance(value, int | float) and value in (0, 1) else type(value).__name__


def _comparable(row: Mapping[str, Any] | None) -> list[list[int]] | None:
    if row is None:
        return None
    if "chosen_ids" in row:
        return [row.get("prompt_ids", []) + row[name] for name in ("chosen_ids", "rejected_ids")]
    return [row["input_ids"], row["labels"]]


class _UsualReading:
    """As the trainers of TRL 1.20 prepare a data set."""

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
        """Return a row's ids and labels, or a pair's two sequences. None if it is left out."""
        if self._workload.trainer_kind.row_format == "pairs":
            return self._pair(row)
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

    def _pair(self, row: Mapping[str, Any]) -> list[list[int]] | None:
        seq, answers = self._workload.seq, (row["chosen"], row["rejected"])
        wholes = [row["prompt"] + answer if "prompt" in row else answer for answer in answers]
        sequences = [self._whole(whole, row)[0] for whole in wholes]
        if self._workload.objective == "reward":
            return sequences if max(map(len, sequences)) <= seq else None
        prompt_length = len(self._prompt(row)) if "prompt" in row else shared_length(*sequences)
        return [each[:seq] for each in sequences] if prompt_length < seq else None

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


def _masked(ids: list[int], mask: list[int] | None) -> list[int]:
    if mask is None:
        return ids
    return [token if is_learned else IGNORED for token, is_learned in zip(ids, mask, strict=True)]
