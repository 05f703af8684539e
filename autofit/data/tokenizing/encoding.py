"""From texts to tokens, in memory and time that follow the length that is kept, however long a text is."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

_CHARACTERS_A_TOKEN = 8
_MOST_CHARACTERS_A_TOKEN = 256
_SPARE_TOKENS = 1024
"""Tokens read beyond those that are kept. Only the last few of a cut text can differ from those of the whole."""
_CHARACTERS_AT_ONCE = 2**18
"""A tokenizer takes over 100 bytes for each character."""


class Text(NamedTuple):
    text: str
    adds_special: bool = True
    """False for the text of a chat template, which has written its own special tokens."""
    beyond: int = 0
    """The number of characters that follow the text, and were left off already."""


class Encoded(NamedTuple):
    ids: list[int]
    unread: int = 0
    """An estimate of the tokens in the part that was not tokenized."""
    offsets: list[tuple[int, int]] | None = None


def encode(tokenizer: Any, texts: list[Text], kept_tokens: int, with_offsets: bool = False) -> list[Encoded]:
    """Tokenize the start of each text, and twice as much again of those that did not yet give `kept_tokens`."""
    found: dict[int, Encoded] = {}
    wanted_tokens = kept_tokens + _SPARE_TOKENS
    enough_tokens = kept_tokens + _SPARE_TOKENS // 8
    characters = _CHARACTERS_A_TOKEN * wanted_tokens
    waiting = list(range(len(texts)))
    while waiting:
        is_last_round = characters >= _MOST_CHARACTERS_A_TOKEN * wanted_tokens
        for batch in _batches(texts, waiting, characters):
            encoded = tokenizer(
                [texts[at].text[:characters] for at in batch],
                add_special_tokens=texts[batch[0]].adds_special,
                return_attention_mask=False,
                return_token_type_ids=False,
                return_offsets_mapping=with_offsets,
                verbose=False,
            )
            offsets = encoded["offset_mapping"] if with_offsets else [None] * len(batch)
            for at, ids, its_offsets in zip(batch, encoded["input_ids"], offsets, strict=True):
                text = texts[at]
                if len(text.text) <= characters or len(ids) > enough_tokens or is_last_round:
                    found[at] = Encoded(ids, _unread_tokens(text, characters, len(ids)), its_offsets)
        waiting = [at for at in waiting if at not in found]
        characters *= 2
    return [found[at] for at in range(len(texts))]


def _unread_tokens(text: Text, most_characters: int, read_tokens: int) -> int:
    """Estimate the tokens in the rest of a text, at the rate of the part that was read."""
    read_characters = min(len(text.text), most_characters)
    unread_characters = len(text.text) - read_characters + text.beyond
    return math.ceil(unread_characters * read_tokens / max(read_characters, 1))


def _batches(texts: list[Text], places: list[int], most_characters: int) -> Iterator[list[int]]:
    """Yield the places in batches of a bounded size, whose texts all add special tokens or all do not."""
    for adds_special in (True, False):
        batch: list[int] = []
        characters = 0
        for at in places:
            if texts[at].adds_special != adds_special:
                continue
            batch.append(at)
            characters += min(len(texts[at].text), most_characters)
            if characters >= _CHARACTERS_AT_ONCE:
                yield batch
                batch = []
                characters = 0
        if batch:
            yield batch
