"""A YAML or JSON file as values that keep their spelling, and the place of each in the text."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from autofit.errors import BadInput
from autofit.safe_text import HIDDEN, without_secrets

MAX_BYTES = 128 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000
"""With every alias counted at its full size."""

KeyPath = tuple[str, ...]
_NULLS = ("", "~", "null", "Null", "NULL")
_SECRET_KEY_AND_VALUE = re.compile(
    r"""((?:token|password|secret|api_key)["']?\s*:\s*)("[^"]*"|[^\s,}]+)""", re.IGNORECASE
)


class Place(NamedTuple):
    key_start: int
    start: int
    end: int
    anchor: str | None = None
    is_block: bool = False
    """A list or mapping that is written on lines of its own."""


@dataclass(kw_only=True)
class Document:
    name: str
    text: str
    """As it is in the file, secrets and all. It is for an export to copy, and is never saved or shown."""
    is_json: bool
    values: dict[str, Any] = field(default_factory=dict)
    """Text, None, lists and dicts. A number or a yes stays text, for the reader of its key to judge.

    The passwords and tokens of URLs are hidden here, where they come in, so nothing that is made of a value has them.
    """
    places: dict[KeyPath, Place] = field(default_factory=dict)
    """Of the keys that are written out, and not merged in. The empty path is the whole mapping."""
    aliases: list[Place] = field(default_factory=list)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def at(self, path: KeyPath) -> Any:
        value: Any = self.values
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def place(self, path: KeyPath) -> Place | None:
        """A key inside the first of two repeated mappings has no place: the second counts."""
        place, parent = self.places.get(path), self.places.get(path[:-1])
        return place if place and parent and parent.start <= place.start <= parent.end else None

    def where(self, path: KeyPath) -> str:
        place = self.place(path) or self.place(path[:1])
        return f"{self.name}, line {self.line_at(place.key_start)}" if place else self.name

    def line_at(self, index: int) -> int:
        return self.text.count("\n", 0, index) + 1


def read_document(name: str) -> Document:
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{name} cannot be read ({error.strerror}). Name a YAML or JSON training config.") from None
    if len(content) > MAX_BYTES:
        raise BadInput(f"{name} is over {MAX_BYTES // 1024} KiB, so it is not a training config.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    return parse(name, text, is_json=name.lower().endswith(".json"))


def parse(name: str, text: str, *, is_json: bool) -> Document:
    document = Document(name=name, text=text, is_json=is_json)
    values = _JsonParser(document).root() if is_json else _YamlParser(document).root()
    if not isinstance(values, dict) or not values:
        raise BadInput(f"{name} holds no settings. A training config has a `key: value` for each.")
    document.values = values
    return document


def line_to_show(line: str) -> str:
    """Return a line of a config's text with its secrets hidden. A file on one line has every key in any diff."""
    line = without_secrets(line.replace("\\/", "/"))  # JSON may escape a slash.
    return _SECRET_KEY_AND_VALUE.sub(rf"\1{HIDDEN}", line)


def _too_deep(where: str) -> BadInput:
    return BadInput(f"{where}: nested over {MAX_DEPTH} levels deep, so it is not a training config.")


class _YamlParser:
    """From events, not objects: they keep places and spellings, and a limit stops the parser at once."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._count = self._end = self._deepest = 0

    def root(self) -> Any:
        name = self._document.name
        try:
            self._events: Iterator[Any] = yaml.parse(self._document.text, Loader=yaml.SafeLoader)
            first: Any = next((event for event in self._events if isinstance(event, yaml.NodeEvent)), None)
            values = first and self._value(first, (), first.start_mark.index, 0)
            for event in self._events:
                if isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                    raise BadInput(f"{self._where(event)}: a second document begins. Keep one.")
        except yaml.MarkedYAMLError as error:
            line, begun = (mark.line + 1 if mark else None for mark in (error.problem_mark, error.context_mark))
            since = f" ({error.context}, from line {begun})" if begun and begun != line else ""
            raise BadInput(f"{name}, line {line}: not valid YAML: {error.problem}{since}.") from None
        except yaml.reader.ReaderError as error:
            line = self._document.line_at(error.position)
            raise BadInput(f"{name}, line {line}: a control character. Save the file as UTF-8 text.") from None
        return values

    def _where(self, event: Any) -> str:
        return f"{self._document.name}, line {event.start_mark.line + 1}"

    def _value(self, event: Any, path: KeyPath | None, key_start: int, depth: int) -> Any:
        """`path` is None inside lists and merges, whose places nothing needs."""
        start, is_alias = event.start_mark.index, isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor not in self._anchors:
            raise BadInput(f"{self._where(event)}: *{event.anchor} has no finished &{event.anchor} before it.")
        value, size, height = self._anchors[event.anchor] if is_alias else (None, 1, 0)
        count_before, deepest_before = self._count, self._deepest
        self._count, self._deepest, self._end = self._count + size, depth + height, event.end_mark.index
        if self._deepest > MAX_DEPTH:
            raise _too_deep(self._where(event))
        if self._count > MAX_VALUES:
            raise BadInput(f"{self._where(event)}: over {MAX_VALUES:,} values, with aliases expanded. Shorten it.")
        if is_alias:
            self._document.aliases.append(Place(key_start, start, self._end, event.anchor))
        elif isinstance(event, yaml.ScalarEvent):
            value = None if event.value in (_NULLS if event.style is None else ("",)) else without_secrets(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, None, key_start, depth + 1) for item in self._members(event)]
        else:
            value = self._mapping(event, path, depth + 1)
        anchor = None if is_alias else event.anchor
        if anchor:
            self._anchors[anchor] = value, self._count - count_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        if path is not None:
            is_block = isinstance(event, yaml.CollectionStartEvent) and not event.flow_style
            self._document.places[path] = Place(key_start, start, self._end, anchor, is_block)
        return value

    def _members(self, opening: Any) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event
        if opening.flow_style and event.end_mark:
            self._end = event.end_mark.index

    def _mapping(self, opening: Any, path: KeyPath | None, depth: int) -> dict[str, Any]:
        """The last of a repeated key counts, as it does for axolotl and TRL."""
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._members(opening):
            key = str(self._value(event, None, 0, depth))
            inner = None if path is None or key == "<<" else (*path, key)
            value = self._value(next(self._events), inner, event.start_mark.index, depth)
            if key != "<<":
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise BadInput(f"{self._where(event)}: `<<` merges a mapping, as in `<<: *defaults`.")
                merged = source | merged
        return merged | own


class _JsonParser:
    _GAP = re.compile(r"[\s,:]*")

    def __init__(self, document: Document) -> None:
        self._document = document
        self._decode = json.JSONDecoder(parse_int=str).raw_decode

    def root(self) -> Any:
        name, text = self._document.name, self._document.text
        try:
            values = self._as_text(json.loads(text, parse_int=str, parse_float=str, parse_constant=str), 0)
        except json.JSONDecodeError as error:
            raise BadInput(f"{name}, line {error.lineno}: not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise _too_deep(name) from None
        self._locate((), self._skip(0), self._skip(0))
        return values

    def _as_text(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _too_deep(self._document.name)
        if isinstance(value, dict):
            return {key: self._as_text(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item, depth + 1) for item in value]
        if isinstance(value, bool):
            return str(value).lower()
        return without_secrets(value) if value else None

    def _skip(self, index: int) -> int:
        return self._GAP.match(self._document.text, index).end()  # type: ignore[union-attr]

    def _locate(self, path: KeyPath, key_start: int, start: int) -> int:
        text = self._document.text
        end = self._decode(text, start)[1]
        self._document.places[path] = Place(key_start, start, end)
        index = self._skip(start + 1) if text[start] == "{" else end
        while index < end - 1:
            key, after_key = self._decode(text, index)
            index = self._skip(self._locate((*path, key), index, self._skip(after_key)))
        return end
