"""The values of a JSON array, or of objects that each take several lines, read a few at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from autofit.data.examples.fields import written_number
from autofit.json_text import cause_of, strict_decoder

ROW_DECODER = strict_decoder(parse_float=written_number)
_BLOCK = 2**20
_SPACE = re.compile(r"\s*")
_LONGEST_WORD = 16
"""A fault this near to the end of what was read may be only a word, such as `false`, that is cut in two."""


class NotJson(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line = line
        self.cause = cause


class TooLong(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


class JsonValues:
    """A window on a file, which grows only to hold one value."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self.line = 1

    def next_character(self) -> str:
        """Pass over white space, and return what follows it without taking it. At the end, that is nothing."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more(_BLOCK):
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        """Take the character, if it is the next."""
        if self.next_character() != character:
            return False
        self._at += 1
        return True

    def until(self, end: str, most_characters: int) -> Iterator[tuple[int, int, Any]]:
        """Yield the line, the length and the value of each item before `end`."""
        while self.next_character() != end:
            line = self.line
            yield line, *self._value(most_characters)
            self.take(",")

    def _value(self, most_characters: int) -> tuple[int, Any]:
        while True:
            held = len(self._text) - self._at
            try:
                value, end = ROW_DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_WORD
                if may_be_cut and held > most_characters:
                    raise TooLong(self.line) from None
                if may_be_cut and self._read_more(min(max(held, _BLOCK), most_characters + 1 - held)):
                    continue
                raise NotJson(self.line + self._text.count("\n", self._at, error.pos), error.msg) from None
            except (ValueError, RecursionError) as error:
                raise NotJson(self.line, cause_of(error)) from None
            length = end - self._at
            self._move_to(end)
            return length, value

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self, characters: int) -> bool:
        if more := self._file.read(characters):
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)
