"""From examples to rows of tokens, truncated to the workload's lengths."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from autofit.data.assistant import Span, labels_within, learned_spans, shared_length
from autofit.data.chat import QUOTED, REASONING, Chat, rewritten
from autofit.data.chunks import Chunk, chunks
from autofit.data.encoding import Encoded, Text, encode
from autofit.data.fields import BadRow, Fields, fields_of, is_filled
from autofit.data.lines import Records
from autofit.data.sample import Size
from autofit.data.shapes import IGNORED, Example, shape_of
from autofit.data.sizes import size_of
from autofit.data.tally import Tally
from autofit.data.tokenizer import load_tokenizer, tokenizer_name
from autofit.data.turns import Messages, Surroundings, is_unlearned
from autofit.errors import BadInput
from autofit.workload.workload import Workload

MASKED_EVERY = 7
"""About the 15% of tokens that a masked language model predicts."""
_SPARE_TURNS = 1024
"""Each turn has a token at least, so those after `seq` and these need not be written."""

Row = dict[str, Any]


class Prepared(NamedTuple):
    texts: list[Text]
    example: Example
    spans: Iterator[Span] | None = None
    """The parts of the last text that are learned, if not all of it is."""
    parts: list[Encoded] | None = None
    """Of a pair that came as tokens."""


class Tokenizing:
    """Counts what it truncates and leaves out, as it goes."""

    def __init__(self, workload: Workload, tokenizer: Any = None) -> None:
        self._workload, self._task, self._given = workload, workload.task_type, tokenizer
        self.tokenizer_in_use: Any = None
        """None until a row has needed one."""
        self._vocabulary = workload.vocabulary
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
            yield from filter(None, self.rows_of(chunk))

    def rows_of(self, chunk: Chunk) -> list[Row | None]:
        """One for each record, and None where it has nothing to learn."""
        prepared, rows, place = [], [], ""
        try:
            for place, record in chunk:
                prepared.append(self._prepare(fields_of(record, place, self._workload.has_pairs)))
            encoded = iter(self._encode(chunk, prepared))
            for (place, _), each in zip(chunk, prepared, strict=True):  # noqa: B007
                rows.append(self._finish(each, list(itertools.islice(encoded, len(each.texts)))))
        except BadRow as problem:
            raise BadInput(f"{place} {problem}.") from None
        except RecursionError:
            raise BadInput(f"{place} is nested too deeply.") from None
        return rows

    def size_of(self, row: Row) -> Size:
        """Most rows are ids and labels alone, and a million of them should not wait for the general rule."""
        if len(row) > 2:
            return size_of(row, self._task.has_target)
        length = len(row["input_ids"])
        return Size(length, length, len(row["labels"]) if self._task.has_target else 0)

    def _encode(self, chunk: Chunk, prepared: list[Prepared]) -> list[Encoded]:
        if not (texts := [text for each in prepared for text in each.texts]):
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

    def _prepare(self, fields: Fields) -> Prepared:
        """One text, or two: a source and its target, or a prompt alone and with its completion."""
        shape = shape_of(fields)
        example = shape.read(fields)
        self.tally.note_row(example.shape, fields, shape.needed, shape.optional)
        whole, completion, task = example.whole, example.completion, self._task
        if not (example.ids or completion or (whole and not (isinstance(whole, str) and whole.isspace()))):
            return Prepared([], example)
        if task.is_causal and example.shape != "text" and not example.ids:
            _check_is_wanted(example, fields)
        if self._workload.assistant_only:
            _check_has_turns(example, fields)
        if example.ids:
            return Prepared([], example)
        if task.has_target:
            if not isinstance(whole, str) or not isinstance(completion, str):
                raise BadRow("has no target. task=seq2seq needs a prompt and a completion, as text")
            return Prepared([Text(whole), Text(completion)], example)
        if isinstance(whole, list):
            return self._prepare_chat(whole, example)
        text = whole + str(completion or "")
        if not task.is_causal:
            return Prepared([Text(text)], example)
        return Prepared([*([] if completion is None else [Text(whole)]), self._ended(text)], example)

    def _ended(self, text: str) -> Text:
        return Text(text if text.endswith(self._end) else text + self._end)

    def _prepare_chat(self, prompt: Messages, example: Example) -> Prepared:
        completion: Any = example.completion
        whole, most = prompt + (completion or []), self._workload.seq + _SPARE_TURNS
        beyond = sum(len(turn["content"]) for turn in whole[most:])
        (opening, messages), surroundings = self._keeping_all(prompt[:most], [whole[:most]], example.surroundings)
        text = self._chat.text(messages, surroundings)
        texts = [] if completion is None else [self._opening(opening, surroundings)]
        assistant_only, spans = self._workload.assistant_only, None
        has_weights = any(map(is_unlearned, whole if completion is None else completion))
        if assistant_only or (has_weights and self._task.is_causal):
            if not self._tokenizer.is_fast:
                need = "assistant_only=true" if assistant_only else "A turn with a weight of 0"
                raise BadInput(f"{need} needs a tokenizer with a tokenizer.json. Name one with tokenizer=.")
            spans = learned_spans(self._chat, messages, surroundings, text, assistant_only)
        return Prepared([*texts, Text(text, False, beyond)], example, spans)

    def _opening(self, prompt: Messages, surroundings: Surroundings) -> Text:
        return Text(self._chat.text(prompt, surroundings, opens_reply=True) if prompt else "", False)

    def _keeping_all(
        self, prompt: Messages, wholes: list[Messages], surroundings: Surroundings
    ) -> tuple[list[Messages], Surroundings]:
        """The prompt and each conversation that starts with it, in a form of which the template drops nothing."""
        parts = frozenset().union(*(self._chat.rewrites_for(whole, surroundings) for whole in wholes))
        self.tally.rewritten |= parts - {QUOTED, REASONING}
        self.tally.unread_columns |= parts & {REASONING}
        each = [rewritten(messages, surroundings, parts) for messages in (prompt, *wholes)]
        return [messages for messages, _ in each], each[0][1]

    def _finish(self, prepared: Prepared, parts: list[Encoded]) -> Row | None:
        example, is_seq2seq = prepared.example, self._task.has_target
        if example.ids:
            ids, labels = example.ids, example.ids if example.labels is None else example.labels
            if (is_seq2seq and example.labels is None) or (not is_seq2seq and len(labels) != len(ids)):
                raise BadRow(f"needs labels{'' if is_seq2seq else ' as long as its input_ids'}")
        elif not parts:
            ids, labels = [], []
        elif len(parts) == 1 or is_seq2seq:
            ids, labels = parts[0].ids, parts[-1].ids
        else:
            ids = parts[1].ids
            shared = shared_length(parts[0].ids, ids)  # Tokens can merge across the end of the prompt.
            labels = [IGNORED] * shared + ids[shared:]
        if prepared.spans:
            labels = labels_within(prepared.spans, labels[: self._workload.seq], parts[-1].offsets or [])
        self._check_vocabulary(ids, labels)
        row = self._truncated(ids, labels, sum(part.unread for part in (parts if is_seq2seq else parts[-1:])))
        return row | {"attention_mask": example.mask[: self._workload.seq]} if row and example.mask else row

    def _check_vocabulary(self, ids: list[int], labels: list[int]) -> None:
        if ids and self._vocabulary:
            wrong = min(ids) if min(ids) < 0 else max(ids) if labels is ids else max(max(ids), max(labels, default=0))
            if not 0 <= wrong < self._vocabulary:
                raise BadRow(
                    f"has the token {wrong}, and the model's vocabulary ends at {self._vocabulary - 1}. "
                    "Use the model's own tokenizer"
                )

    def _truncated(self, ids: list[int], labels: list[int], unread: int) -> Row | None:
        workload, task = self._workload, self._task
        most_labels = workload.target_seq or workload.seq
        lost = max(len(ids) - workload.seq, 0) + (max(len(labels) - most_labels, 0) if task.has_target else 0)
        self.tally.note_lost(lost, unread)
        ids, labels = ids[: workload.seq], labels[:most_labels]
        if not ids or max(labels[task.is_causal :], default=IGNORED) == IGNORED:
            self.tally.unlabelled_rows += 1
            return None
        if task.predicts_class:  # Which class it is changes neither memory nor time.
            return {"input_ids": ids, "labels": 0.0 if workload.num_labels == 1 else 0}
        if task.masks_tokens and IGNORED not in labels:
            labels = [IGNORED if index % MASKED_EVERY else token for index, token in enumerate(labels)]
        return {"input_ids": ids, "labels": labels}


def needs_tokenizer(row: object, place: str, pairs: bool) -> bool:
    try:
        fields = fields_of(row, place, pairs)
        return not is_filled(fields.get("chosen_ids")) if pairs else shape_of(fields).needed != ("input_ids",)
    except BadRow as problem:
        raise BadInput(f"{place} {problem}.") from None


def _check_has_turns(example: Example, fields: Fields) -> None:
    is_masked = any(is_filled(fields.get(name)) for name in ("labels", "completion_mask", "assistant_masks"))
    if example.shape == "text" or (example.ids and not is_masked):
        raise BadRow(
            f"is {'tokens with no labels' if example.ids else 'plain text'}, so assistant_only=true cannot tell what "
            "the assistant says. Give the rows as messages, or leave assistant_only out"
        )


def _check_is_wanted(example: Example, fields: Fields) -> None:
    """KTO's rows look like any others, but those marked false are answers to avoid."""
    for name in ("kto_tag",) if example.shape == "alpaca" else ("kto_tag", "label"):
        if (value := fields.get(name)) is False or value in ("False", "false", "FALSE"):
            raise BadRow(
                f"has false for {name}, which in KTO data marks an answer to avoid, and it would be learned. "
                f"Filter those rows out, or remove {name} if it means something else"
            )
