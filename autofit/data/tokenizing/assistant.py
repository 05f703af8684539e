"""Where the assistant's turns lie in a conversation's text, each with the token that ends it."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from autofit.data.examples.fields import BadRow
from autofit.data.examples.shapes import IGNORED
from autofit.data.examples.turns import Messages, Surroundings, is_unlearned
from autofit.data.tokenizing.chat import Chat

Span = tuple[int, int]
_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")
_REPLIES_WRITTEN_IN_FULL = 4


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the length of the start that two sequences have in common."""
    shortest = min(len(one), len(other))
    if one[:shortest] == other[:shortest]:
        return shortest
    return bisect.bisect(range(1, shortest + 1), False, key=lambda length: one[:length] != other[:length])


def learned_spans(
    chat: Chat, messages: Messages, surroundings: Surroundings, text: str, assistant_only: bool
) -> Iterator[Span]:
    """Yield the parts of the text that are learned, in order. Each is found only once it is asked for."""
    spans = _assistant_spans(chat, messages, surroundings, text)
    if not any(map(is_unlearned, messages)):
        yield from spans
        return
    # Only the assistant's turns can be found, so all that lies between two of them is learned, or none of it.
    end = 0
    learns_between = not assistant_only
    for turn in messages:
        if turn["role"] != "assistant":
            if is_unlearned(turn):
                learns_between = False
            continue
        span = next(spans)
        if learns_between and end < span[0]:
            yield end, span[0]
        if not is_unlearned(turn):
            yield span
        end = span[1]
        learns_between = not assistant_only
    if learns_between:
        yield end, len(text)


def _assistant_spans(chat: Chat, messages: Messages, surroundings: Surroundings, text: str) -> Iterator[Span]:
    template = chat.tokenizer.get_chat_template(None, surroundings.tools)
    if _MARKER.search(template):
        from transformers.utils.chat_template_utils import render_jinja_template

        options = chat.tokenizer.special_tokens_map | surroundings.options
        _, (spans,) = render_jinja_template(
            [messages], surroundings.tools, chat_template=template, return_assistant_tokens_mask=True, **options
        )
        if any(map(is_unlearned, messages)):
            spans = _one_for_each_turn(spans, messages, text)
        yield from spans
        return
    replies = [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
    end = 0
    for count, at in enumerate(replies):
        span = None
        if count >= _REPLIES_WRITTEN_IN_FULL:
            span = _span_in_an_excerpt(chat, messages, surroundings, text, end, (replies[0], replies[count - 1], at))
        span = span or _span(chat, messages, surroundings, text, at, end)
        if span is None:
            raise BadRow(
                "has a turn of the assistant that cannot be found in its text: the chat template has no "
                "{% generation %} markers, and changes earlier turns as the conversation goes on. "
                "Name a tokenizer= whose template has the markers, or leave out assistant_only and any weights"
            )
        end = span[1]
        yield span


def _span(chat: Chat, messages: Messages, surroundings: Surroundings, text: str, at: int, earliest: int) -> Span | None:
    """Find one turn by writing the conversation up to it, and then with it."""
    if at:
        start = _start(chat, messages[:at], surroundings, text, earliest)
    else:
        start = text.find(messages[0]["content"].strip())
    end = len(text) if at + 1 == len(messages) else _end(chat, messages[: at + 1], surroundings, text, start)
    is_found = 0 <= start <= end and _is_in_place(text, (start, end), messages, at)
    return (start, end) if is_found else None


def _span_in_an_excerpt(
    chat: Chat, messages: Messages, surroundings: Surroundings, text: str, known_end: int, replies: tuple[int, int, int]
) -> Span | None:
    """Find a turn without writing all the turns before it, which takes time in the square of their number.

    `replies` holds the places of the first reply, of the one that ends at `known_end`, and of the one to find.
    The excerpt lacks all between the first two. Return None unless the template writes the rest as in the whole text.
    """
    first, previous, at = replies
    excerpt = messages[:first] + messages[previous : at + 2]
    if at + 2 < len(messages) and excerpt[-1]["role"] != "user":
        # Some templates write a turn in another way once the user has spoken again.
        excerpt += itertools.islice((turn for turn in reversed(messages[at + 2 :]) if turn["role"] == "user"), 1)
    try:
        short_text = chat.text(excerpt, surroundings)
        known = _span(chat, excerpt, surroundings, short_text, first, 0)
        span = known and _span(chat, excerpt, surroundings, short_text, first + at - previous, known[1])
    except BadRow:
        return None
    if not (known and span and text.startswith(short_text[known[1] : span[1]], known_end)):
        return None
    shift = known_end - known[1]
    return span[0] + shift, span[1] + shift


def _one_for_each_turn(spans: list[Span], messages: Messages, text: str) -> list[Span]:
    """Return one span for each reply, as weights need. A template may mark a turn in several pieces."""
    joined: list[Span] = []
    for start, end in spans:
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], end
        elif start < end:
            joined.append((start, end))
    places = [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
    for found in (spans, joined):
        if len(found) != len(places):
            continue
        if all(_is_in_place(text, span, messages, at) for span, at in zip(found, places, strict=True)):
            return found
    raise BadRow(
        "has a turn with a weight of 0, and the chat template's {% generation %} markers do not tell its turns "
        "apart. Name another tokenizer=, or remove the weights"
    )


def _start(chat: Chat, before: Messages, surroundings: Surroundings, text: str, earliest: int) -> int:
    """Return where a reply starts, after what the model is given when it is to reply. Return -1 if it is not found."""
    opening = chat.text(before, surroundings, opens_reply=True)
    if text.startswith(opening):
        return len(opening)
    # Some write reasoning only in the latest turns, and open a reply with a start of it that earlier ones lack.
    header = opening[shared_length(opening, chat.text(before, surroundings)) :]
    first_line = re.search(r"\s*\S.*\n?", header.partition("<think>")[0])
    if first_line is None:
        return -1
    stem = first_line[0]
    found = text.find(stem, earliest)
    if found < 0:
        return -1
    return found + len(header if text.startswith(header, found) else stem)


def _end(chat: Chat, so_far: Messages, surroundings: Surroundings, text: str, start: int) -> int:
    """Return where the last turn of `so_far` ends in the whole text, or -1 if it is not found."""
    closed = chat.text(so_far, surroundings)
    if text.startswith(closed):
        return len(closed)
    # A last turn is written in a way of its own, so this one ends with the first special token after its words.
    special = re.compile(rf"(?:{_special_tokens(chat.tokenizer)})\s*")
    if "tool_calls" in so_far[-1]:
        return _end_of_calls(closed, text, start, special)
    last_words = so_far[-1]["content"].rpartition("</think>")[2].strip()
    found = text.find(last_words, start)
    if found < 0:
        return -1
    ending = special.search(text, found + len(last_words))
    return ending.end() if ending else -1


def _end_of_calls(closed: str, text: str, start: int, special: re.Pattern[str]) -> int:
    """Find the token that closes a turn of calls, which may hold other special tokens. `closed` ends with it."""
    closing_tokens = re.search(f"(?:{special.pattern})+$", closed[-256:])
    first_token = special.match(closing_tokens[0]) if closing_tokens else None
    if first_token is None:
        return -1
    found = text.find(first_token[0], start)
    if found < 0:
        return -1
    ending = special.match(text, found)
    return ending.end() if ending else -1


@functools.lru_cache(maxsize=1)
def _special_tokens(tokenizer: Any) -> str:
    tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _is_in_place(text: str, span: Span, messages: Messages, at: int) -> bool:
    """Say whether the span has the turn's last words, with those of the turns around it on either side."""

    def has_turn(index: int, start: int, end: int) -> bool:
        # Only a word is sought, since a template may trim the rest or escape it as JSON.
        words = re.findall("[A-Za-z0-9]+", messages[index]["content"][-64:]) if 0 <= index < len(messages) else []
        find = text.rfind if index < at else text.find  # From the span outwards, where it is near.
        return not words or words[-1] == "think" or find(words[-1], start, end) >= 0

    return has_turn(at - 1, 0, span[0]) and has_turn(at, *span) and has_turn(at + 1, span[1], len(text))


def labels_within(spans: Iterator[Span], labels: list[int], offsets: list[Span]) -> list[int]:
    """Keep the label of each token that overlaps a span, as transformers does, and ignore the others."""
    kept = []
    span = next(spans, None)
    for label, (start, end) in zip(labels, offsets, strict=False):
        while span and start >= span[1]:
            span = next(spans, None)
        kept.append(label if span and end > span[0] else IGNORED)
    return kept
