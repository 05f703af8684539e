"""The rule for a column that is not read: it is an error if it could change what is learned.

It could if it holds text, a mask or a weight that the columns which are read do not repeat. `divisions.py` has the
columns that matter because they differ between rows.

Refused, unless the columns that are read repeat it: a sentence, or anything under a name such as `context`, `choices`
or `summary`. Always refused: a `label` in words beside `text`, for a model that generates; a mask, or any list of
numbers beside `input_ids`; a row's `weight` other than 1. Ids, sources, scores, categories, times, languages and other
numbers or labels of a few words pass. The rule covers a message's other keys too, unless the chat template writes them.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from autofit.data.examples.column_names import Kind, is_a_measure, kind_of, words_of
from autofit.data.examples.fields import BadRow, Fields, decoded, is_filled, number_in
from autofit.data.examples.layouts import ANSWER_PARTS, Layout
from autofit.data.examples.turns import SPEAKERS, is_messages, role_of

_MOST_WORDS_OF_A_LABEL = 3
_MOST_WORDS_OF_A_CATEGORY = 12
_START = 400
"""The number of characters that is enough to tell text from a label."""
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")
"""Thai, Lao, Japanese and Chinese, in which a word has about two characters."""
_ENDS_A_SENTENCE = tuple(".?!:\u3002\uff01\uff1f")
_TIME = re.compile(r"[\w ,./+-]{0,32}\d:\d\d[\w ,.:/+()-]{0,24}")
_ADDRESS = re.compile(r"\w+://\S+|\S+\.(pdf|txt|html?|md|docx?|jsonl?)")
_END_MARKUP = re.compile(r"(\s|\.|<[^<>]{1,32}>|\[/?\w+\])*")
_FORMATTED = ("text", "prompt", "formatted")
_OF_A_TOKENIZER = ("token_type_ids", "special_tokens_mask", "offset_mapping", "word_ids")
_OF_LOSS = {"weight", "weights", "loss", "mask", "masked", "train", "trainable", "learn", "skip", "ignore", "label"}
_NOT_SAID = ("role", "from", "type")


class Unread:
    """Judges the other columns of one row, against the parts that are read."""

    def __init__(self, layout: Layout, parts: Fields, learns_answers: bool) -> None:
        self._layout = layout
        self._parts = parts
        self._learns_answers = learns_answers

    def matters(self, name: str, value: Any) -> bool:
        if self._layout.is_of_tokens:
            return _is_for_each_token(name, value) or _is_a_weight(name, value)
        if is_a_mark(name, value):
            return True
        kind = self._kind(name, value)
        return holds_content(name, value, kind) and not self._is_repeated(name, value, kind)

    def may_be_an_input(self, name: str, value: Any) -> bool:
        """Say whether a value is a word or two that could be a category, or could be what the row is about."""
        is_in_words = isinstance(value, str) and len(value) < _START and not any(map(str.isdigit, value))
        if self._layout.is_of_tokens or not is_in_words or self._kind(name, value) is not Kind.UNKNOWN:
            return False
        return not self._is_repeated(name, value, Kind.GIVEN)

    def _kind(self, name: str, value: Any) -> Kind:
        """Return a column's kind in this layout.

        A title only describes a text or a conversation. Beside plain text, a label in words is what a model answers.
        """
        if name == "title" and not self._layout.needed.keys().isdisjoint(("text", "messages")):
            return Kind.METADATA
        is_in_words = isinstance(value, str) and number_in(value) is None
        if name == "label" and self._layout.shape == "text" and self._learns_answers and is_in_words:
            return Kind.ANSWER
        return kind_of(name)

    def _is_repeated(self, name: str, value: Any, kind: Kind) -> bool:
        """Say whether the columns that are read hold all of this one's text, in the part where it belongs."""
        own = [text for _, text in _said(_as_list(value), is_answer=False)]
        given, answers = self._texts
        if self._layout.shape == "text":
            # An answer may lie anywhere in the passage that it is taken from. A formatted one ends the text.
            is_within = _ends if kind is Kind.ANSWER else _is_within
            return all(is_within(text, given) for text in own)
        if kind in (Kind.ANSWER, Kind.WORKING):
            return all(_is_within(text, answers) for text in own)
        if is_messages(value):
            return all(_is_within(text, f"{given}\n{answers}") for text in own)
        if all(_is_within(text, given) for text in own):
            return True
        is_formatted = isinstance(value, str) and not set(words_of(name)).isdisjoint(_FORMATTED)
        return is_formatted and bool(answers) and all(text in value for _, text in self._read)

    @functools.cached_property
    def _read(self) -> list[tuple[bool, str]]:
        return [each for part, value in self._parts.items() for each in _said(value, part in ANSWER_PARTS)]

    @functools.cached_property
    def _texts(self) -> tuple[str, str]:
        """Return all that is given, and all that is answered."""
        given = "\n".join(text for is_answer, text in self._read if not is_answer)
        return given, "\n".join(text for is_answer, text in self._read if is_answer)


def holds_content(name: str, value: Any, kind: Kind) -> bool:
    """Say whether a value is a part of an example, by its column's name or else by reading like text."""
    if kind is Kind.METADATA or not is_filled(value):
        return False
    if kind is Kind.GIVEN and isinstance(value, str) and len(value) < _START and _ADDRESS.fullmatch(value):
        return False
    if kind in (Kind.ANSWER, Kind.WORKING, Kind.GIVEN):
        return not (is_a_measure(name) and number_in(value) is not None)
    if isinstance(value, dict):
        return any(holds_content(f"{name}.{key}", each, kind_of(str(key))) for key, each in value.items())
    if isinstance(value, list | tuple):
        return any(holds_content(name, each, kind) for each in value)
    return isinstance(value, str) and reads_like_text(value, is_category=kind is Kind.CATEGORY)


def reads_like_text(value: str, is_category: bool = False) -> bool:
    """Tell a sentence from an id, a time or a label of a few words."""
    start = value[:_START].strip()
    if start.startswith(("[", "{")) and is_category:  # A table's cell holds a list of tags or of scores as text.
        return False
    words = len(start.split()) + len(_UNSPACED.findall(start)) // 2
    if words < 2 or _TIME.fullmatch(start):
        return False
    is_sentence = value.rstrip().endswith(_ENDS_A_SENTENCE)
    if is_category:
        return words > _MOST_WORDS_OF_A_CATEGORY or (is_sentence and words >= _MOST_WORDS_OF_A_LABEL)
    return words > _MOST_WORDS_OF_A_LABEL or is_sentence


def matters_in_a_message(key: str, value: Any) -> bool:
    """Apply the rule to a message's key that the chat template does not write."""
    if not is_filled(value):
        return False
    return not _OF_LOSS.isdisjoint(words_of(key)) or holds_content(key, value, kind_of(key))


def is_a_mark(name: str, value: Any) -> bool:
    """Say whether a column beside text may tell how much a row counts, or which of its turns are learned."""
    if name in ("role", "speaker") and isinstance(value, str):  # Each row is one turn.
        return role_of(value) in SPEAKERS
    is_list = isinstance(value, list | tuple) or (isinstance(value, str) and value.startswith("["))
    if is_list:
        return not (_OF_LOSS - {"label"}).isdisjoint(words_of(name))
    return _is_a_weight(name, value) or (name.endswith("mask") and number_in(value) != 1)


def _is_a_weight(name: str, value: Any) -> bool:
    return name.endswith(("weight", "loss_scale", "loss_mask")) and number_in(value) not in (None, 1)


def _is_for_each_token(name: str, value: Any) -> bool:
    """Say whether a column beside tokens is a mask, or more tokens. Text there is what they were made from."""
    if name in _OF_A_TOKENIZER or words_of(name)[-1:] == ["embedding"]:
        return False
    value = _as_list(value)
    if not (isinstance(value, list | tuple) and len(value) > 1 and isinstance(value[0], int | float)):
        return False
    return name != "position_ids" or list(value) != list(range(len(value)))


def _as_list(value: Any) -> Any:
    """Return the list that a table's cell holds as text, or else the value as it is."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        with contextlib.suppress(BadRow):
            return decoded(value, "a list")
    return value


def _said(value: Any, is_answer: bool) -> Iterator[tuple[bool, str]]:
    """Yield each text within a value, and whether it is an answer. A message is one if it is the assistant's."""
    if isinstance(value, str) and is_messages(value):
        value = decoded(value, "a conversation")
    if isinstance(value, dict):
        if speaker := value.get("role") or value.get("from"):
            is_answer = role_of(str(speaker)) == "assistant"
        value = [each for key, each in value.items() if key not in _NOT_SAID]
    if isinstance(value, list | tuple):
        yield from itertools.chain.from_iterable(_said(each, is_answer) for each in value)
    elif value is not None and (text := str(value).strip()):
        yield is_answer, text


def _is_within(text: str, whole: str) -> bool:
    """Say whether `whole` has the text. A short one must stand alone: the answer 4 is not within 14."""
    if len(text) > 16:
        return text in whole
    return re.search(rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])", whole) is not None


def _ends(text: str, whole: str) -> bool:
    """Say whether nothing but white space, a full stop or markup follows the text in `whole`."""
    _, found, rest = whole.rpartition(text)
    return bool(found and _END_MARKUP.fullmatch(rest[:_START]))
