"""From texts to tokens, in memory and time that follow the length that is kept, however long a text is."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

_CHARACTERS_A_TOKEN, _MOST_CHARACTERS_A_TOKEN = 8, 256
_SPARE_TOKENS = 1024
"""Beyond those that are kept. Only the last few of a text that was cut can differ from those of the whole."""
_CHARACTERS_AT_ONCE = 2**18
"""A tokenizer takes over 100 bytes for each."""


class Text(NamedTuple):
    text: str
    adds_special: bool = True
    """A chat template has written its own special tokens."""
    beyond: int = 0
    """Characters that follow it, and were left off already."""


class Encoded(NamedTuple):
    ids: list[int]
    unread: int = 0
    """An estimate of the tokens in the part that was not tokenized."""
    offsets: list[tuple[int, int]] | None = None


def encode(tokenizer: Any, texts: list[Text], kept_tokens: int, with_offsets: bool = False) -> list[Encoded]:
    found: dict[int, Encoded] = {}
    enough = kept_tokens + _SPARE_TOKENS
    waiting, characters = list(range(len(texts))), _CHARACTERS_A_TOKEN * enough
    while waiting:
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
                rest = max(len(texts[at].text) - characters, 0)
                is_done = len(ids) > kept_tokens + _SPARE_TOKENS // 8 or characters >= _MOST_CHARACTERS_A_TOKEN * enough
                if not rest or is_done:
                    unread = (rest + texts[at].beyond) * len(ids) / max(len(texts[at].text) - rest, 1)
                    found[at] = Encoded(ids, math.ceil(unread), its_offsets)
        waiting, characters = [at for at in waiting if at not in found], 2 * characters
    return [found[at] for at in range(len(texts))]


def _batches(texts: list[Text], places: list[int], most_characters: int) -> Iterator[list[int]]:
    for adds_special in (True, False):
        batch: list[int] = []
        characters = 0
        for at in places:
            if texts[at].adds_special == adds_special:
                batch.append(at)
                if (characters := characters + min(len(texts[at].text), most_characters)) >= _CHARACTERS_AT_ONCE:
                    yield batch
                    batch, characters = [], 0
        if batch:
            yield batch
