"""From examples to rows of tokens, truncated to the workload's lengths."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from autofit.data.examples.fields import BadRow, Fields, is_filled
from autofit.data.examples.layouts import Layout
from autofit.data.examples.reading import RowReader
from autofit.data.examples.shapes import IGNORED, Example, example_of, set_apart
from autofit.data.examples.tally import Tally
from autofit.data.examples.turns import Messages, Surroundings, has_an_answer, is_unlearned, lacks_its_question
from autofit.data.files.lines import Records
from autofit.data.sample import Size
from autofit.data.sizes import size_of
from autofit.data.tokenizing.assistant import Span, labels_within, learned_spans, shared_length
from autofit.data.tokenizing.chat import QUOTED, Chat, rewritten
from autofit.data.tokenizing.chunks import Chunk, chunks
from autofit.data.tokenizing.encoding import Encoded, Text, encode
from autofit.data.tokenizing.tokenizer import load_tokenizer, tokenizer_name
from autofit.errors import BadInput
from autofit.spec.workload import Workload

MASKED_EVERY = 7
"""About the 15% of tokens that a masked language model predicts."""
_SPARE_TURNS = 1024
"""Each turn has a token at least, so those after `seq` and these need not be written."""
_NO_TARGET = "has no target. task=seq2seq needs a prompt and a completion, as text"

Row = dict[str, Any]


class Prepared(NamedTuple):
    """A row that is ready for the tokenizer."""

    texts: list[Text]
    example: Example
    spans: Iterator[Span] | None = None
    """The parts of the last text that are learned, if not all of it is."""
    parts: list[Encoded] | None = None
    """The prompt and the answers of a pair that came as tokens."""


_NOT_CHOSEN = Prepared([], Example(""))


class Tokenizing:
    """Turns records into rows of tokens, and counts in `tally` what it truncates and leaves out."""

    def __init__(self, workload: Workload, reader: RowReader, tokenizer: Any) -> None:
        self._workload = workload
        self._task = workload.task_type
        self._given = tokenizer
        self.tokenizer_in_use: Any = None
        """The tokenizer, once a row has needed one."""
        self._vocabulary = workload.vocabulary
        self.reader = reader
        self.tally = Tally()

    @property
    def shape(self) -> str:
        return self.tally.shape

    @functools.cached_property
    def _tokenizer(self) -> Any:
        self.tokenizer_in_use = load_tokenizer(self._workload) if self._given is None else self._given
        return self.tokenizer_in_use

    @functools.cached_property
    def _end(self) -> str:
        return self._tokenizer.eos_token or ""

    @functools.cached_property
    def _chat(self) -> Chat:
        return Chat(self._tokenizer, tokenizer_name(self._workload))

    def rows(self, records: Records) -> Iterator[Row]:
        for chunk in chunks(records):
            rows = self.rows_of(chunk)
            self.tally.divisions.check(self.reader.layouts)
            yield from filter(None, rows)

    def rows_of(self, chunk: Chunk) -> list[Row | None]:
        """Return a row for each record, and None where it is left out or has nothing to learn."""
        prepared: list[Prepared] = []
        rows: list[Row | None] = []
        place = ""
        try:
            for place, record in chunk:
                read = self.reader.read(record, place, self.tally)
                prepared.append(self._prepare(*read) if read else _NOT_CHOSEN)
            encoded = iter(self._encode(chunk, prepared))
            for (place, _), each in zip(chunk, prepared, strict=True):  # noqa: B007
                parts = list(itertools.islice(encoded, len(each.texts)))
                rows.append(None if each is _NOT_CHOSEN else self._finish(each, parts))
        except BadRow as problem:
            raise BadInput(f"{place} {problem}.") from None
        except RecursionError:
            raise BadInput(f"{place} is nested too deeply.") from None
        return rows

    def needs_tokenizer(self, row: object, place: str) -> bool:
        """Read one row's columns, which takes no tokenizer, and say whether they hold text."""
        try:
            read = self.reader.read(row, place, Tally())
        except BadRow as problem:
            raise BadInput(f"{place} {problem}.") from None
        except RecursionError:
            raise BadInput(f"{place} is nested too deeply.") from None
        if read is None:
            return False
        layout, _ = read
        return not layout.is_of_tokens

    def size_of(self, row: Row) -> Size:
        """Return a row's size. Most rows are ids and labels alone, and skip the slower general rule."""
        if len(row) > 2:
            return size_of(row, self._task.has_target)
        length = len(row["input_ids"])
        return Size(length, length, len(row["labels"]) if self._task.has_target else 0)

    def _encode(self, chunk: Chunk, prepared: list[Prepared]) -> list[Encoded]:
        texts = [text for each in prepared for text in each.texts]
        if not texts:
            return []
        self.tally.used_tokenizer += 1
        kept = max(self._workload.seq, self._workload.target_seq or 0)
        try:
            return encode(self._tokenizer, texts, kept, with_offsets=any(each.spans for each in prepared))
        except (TypeError, UnicodeError):
            for (place, _), each in zip(chunk, prepared, strict=True):
                if any(text != text.encode(errors="replace").decode() for text, *_ in each.texts):
                    raise BadInput(f"{place} has half of a character, such as a lone \\ud83d. Remove it.") from None
            raise

    def _prepare(self, layout: Layout, parts: Fields) -> Prepared:
        """Return no text, one, or two: a source and its target, or a prompt alone and with its completion."""
        example = example_of(layout, parts)
        task = self._task
        whole = example.whole
        completion = example.completion
        if self._workload.assistant_only and (example.ids or whole):
            _check_has_turns(example, parts)
        if isinstance(whole, list) and whole:
            if task.has_target:
                raise BadRow(_NO_TARGET)
            return self._prepare_chat(whole, example)
        if isinstance(completion, list):  # An answer in messages, with no prompt.
            return self._prepare_chat([], example) if completion else Prepared([], example)
        whole = whole or ""
        text = f"{whole}{completion or ''}"
        lacks_answer = task.has_labels_in_text and completion is not None and not completion.strip()
        if example.ids or lacks_answer or not text.strip():
            return Prepared([], example)
        if task.has_target:
            if completion is None:
                raise BadRow(_NO_TARGET)
            return Prepared([Text(str(whole)), Text(completion)], example)
        if completion is None:
            return Prepared([self._ended(text) if task.is_causal else Text(text)], example)
        prompt = str(whole) if layout.runs_on else set_apart(str(whole), completion)
        if not task.is_causal:
            return Prepared([Text(prompt + completion)], example)
        return Prepared([Text(prompt), self._ended(prompt + completion)], example)

    def _ended(self, text: str) -> Text:
        return Text(text if text.endswith(self._end) else text + self._end)

    def _prepare_chat(self, prompt: Messages, example: Example) -> Prepared:
        completion: Any = example.completion
        whole = prompt + (completion or [])
        learned = whole if completion is None else completion
        self._check_turns(whole)
        if self._task.is_causal and (lacks_its_question(whole) or not has_an_answer(learned)):
            return Prepared([], example)

        most_turns = self._workload.seq + _SPARE_TURNS
        (opening, messages), surroundings = self._keeping_all(
            prompt[:most_turns], [whole[:most_turns]], example.surroundings
        )
        text = self._chat.text(messages, surroundings)
        beyond = sum(len(turn["content"]) for turn in whole[most_turns:])
        texts = [Text(text, adds_special=False, beyond=beyond)]
        if completion is not None:
            texts.insert(0, self._opening(opening, surroundings))

        assistant_only = self._workload.assistant_only
        has_weights = self._task.is_causal and any(map(is_unlearned, learned))
        if not (assistant_only or has_weights):
            return Prepared(texts, example)
        if not self._tokenizer.is_fast:
            need = "assistant_only=true" if assistant_only else "A turn with a weight of 0"
            raise BadInput(f"{need} needs a tokenizer with a tokenizer.json. Name one with tokenizer=.")
        return Prepared(texts, example, learned_spans(self._chat, messages, surroundings, text, assistant_only))

    def _check_turns(self, messages: Messages) -> None:
        self._chat.check_roles(messages)
        self.reader.check_messages(messages, self._chat.template, self.tally)

    def _opening(self, prompt: Messages, surroundings: Surroundings) -> Text:
        text = self._chat.text(prompt, surroundings, opens_reply=True) if prompt else ""
        return Text(text, adds_special=False)

    def _keeping_all(
        self, prompt: Messages, wholes: list[Messages], surroundings: Surroundings
    ) -> tuple[list[Messages], Surroundings]:
        """Return the prompt and each conversation that starts with it, in a form that the template writes whole."""
        parts = frozenset().union(*(self._chat.rewrites_for(whole, surroundings) for whole in wholes))
        self.tally.rewritten |= parts - {QUOTED}
        prompt, rewritten_surroundings = rewritten(prompt, surroundings, parts)
        wholes = [rewritten(whole, surroundings, parts)[0] for whole in wholes]
        return [prompt, *wholes], rewritten_surroundings

    def _finish(self, prepared: Prepared, parts: list[Encoded]) -> Row | None:
        """Return the row that the encoded texts make, or None if it has nothing to learn."""
        example = prepared.example
        seq = self._workload.seq
        ids, labels = self._ids_and_labels(example, parts)
        if prepared.spans:
            labels = labels_within(prepared.spans, labels[:seq], parts[-1].offsets or [])
        self._check_vocabulary(ids, labels)
        # A source and a target are separate. Otherwise the last text holds the one before it.
        counted = parts if self._task.has_target else parts[-1:]
        row = self._truncated(ids, labels, unread=sum(part.unread for part in counted))
        if row and example.mask:
            row["attention_mask"] = example.mask[:seq]
        return row

    def _ids_and_labels(self, example: Example, parts: list[Encoded]) -> tuple[list[int], list[int]]:
        has_target = self._task.has_target
        if example.ids:
            if example.labels is None:
                if has_target:
                    raise BadRow("needs labels")
                return example.ids, example.ids
            if not has_target and len(example.labels) != len(example.ids):
                raise BadRow("needs labels as long as its input_ids")
            return example.ids, example.labels
        if not parts:
            return [], []
        if len(parts) == 1 or has_target:
            return parts[0].ids, parts[-1].ids
        prompt, whole = parts
        shared = shared_length(prompt.ids, whole.ids)  # Tokens can merge across the end of the prompt.
        return whole.ids, [IGNORED] * shared + whole.ids[shared:]

    def _check_vocabulary(self, ids: list[int], labels: list[int]) -> None:
        if not (ids and self._vocabulary):
            return
        lowest = min(ids)
        highest = max(ids)
        if labels and labels is not ids:
            highest = max(highest, max(labels))
        if lowest < 0 or highest >= self._vocabulary:
            raise BadRow(
                f"has the token {lowest if lowest < 0 else highest}, and the model's vocabulary ends at "
                f"{self._vocabulary - 1}. Use the model's own tokenizer"
            )

    def _truncated(self, ids: list[int], labels: list[int], unread: int) -> Row | None:
        workload = self._workload
        task = self._task
        most_labels = workload.target_seq or workload.seq
        lost = max(len(ids) - workload.seq, 0)
        if task.has_target:
            lost += max(len(labels) - most_labels, 0)
        self.tally.note_lost(lost, unread)
        ids = ids[: workload.seq]
        labels = labels[:most_labels]
        predicted = labels[1:] if task.is_causal else labels  # Nothing comes before a causal model's first token.
        if not ids or max(predicted, default=IGNORED) == IGNORED:
            self.tally.unlabelled_rows += 1
            return None
        if task.predicts_class:  # Which class it is changes neither memory nor time.
            return {"input_ids": ids, "labels": 0.0 if workload.num_labels == 1 else 0}
        if task.masks_tokens and IGNORED not in labels:
            labels = [IGNORED if index % MASKED_EVERY else token for index, token in enumerate(labels)]
        return {"input_ids": ids, "labels": labels}


def _check_has_turns(example: Example, parts: Fields) -> None:
    is_masked = any(map(is_filled, [parts.get("labels"), *parts.get("mask", {}).values()]))
    if example.shape == "text" or (example.ids and not is_masked):
        raise BadRow(
            f"is {'tokens with no labels' if example.ids else 'plain text'}, so assistant_only=true cannot tell what "
            "the assistant says. Give the rows as messages, or leave assistant_only out"
        )
