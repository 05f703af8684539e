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
"""The most values in a file, with every alias counted at its full size."""

KeyPath = tuple[str, ...]
_NULLS = ("", "~", "null", "Null", "NULL")
_SECRET_KEY_AND_VALUE = re.compile(
    r"""((?:token|password|secret|api_key)["']?\s*:\s*)("[^"]*"|[^\s,}]+)""", re.IGNORECASE
)


class Place(NamedTuple):
    """Where a key and its value lie in the text."""

    key_start: int
    start: int
    end: int
    anchor: str | None = None
    is_block: bool = False
    """Whether it is a list or a mapping that is written on lines of its own."""


@dataclass(kw_only=True)
class Document:
    name: str
    text: str
    """The file's text, secrets and all. It is for an export to copy, and is never saved or shown."""
    is_json: bool
    values: dict[str, Any] = field(default_factory=dict)
    """Text, None, lists and dicts. A number or a yes stays text, for the reader of its key to judge.

    The passwords and tokens of URLs are hidden here, where they come in, so nothing that is made of a value has them.
    """
    places: dict[KeyPath, Place] = field(default_factory=dict)
    """The place of each key that is written out, and not merged in. The empty path is the whole mapping."""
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
        """Return a key's place. One inside the first of two repeated mappings has none, since the second counts."""
        place = self.places.get(path)
        parent = self.places.get(path[:-1])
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


class _Anchored(NamedTuple):
    """The value under an anchor, and what each alias of it adds to the document."""

    value: Any
    size: int
    height: int


class _YamlParser:
    """Builds values from YAML's events, which keep places and spellings, and let a limit stop the parser at once."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._anchors: dict[str, _Anchored] = {}
        self._count = 0
        self._deepest = 0
        self._end = 0
        """Where the latest value ends in the text."""

    def root(self) -> Any:
        name = self._document.name
        try:
            self._events: Iterator[Any] = yaml.parse(self._document.text, Loader=yaml.SafeLoader)
            first: Any = next((event for event in self._events if isinstance(event, yaml.NodeEvent)), None)
            values = self._value(first, (), first.start_mark.index, depth=0) if first else None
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
        """Read the value that an event begins. `path` is None inside lists and merges, whose places nothing needs."""
        start = event.start_mark.index
        count_before = self._count
        deepest_before = self._deepest
        if isinstance(event, yaml.AliasEvent):
            anchor = None
            value = self._aliased(event, key_start, depth)
        else:
            anchor = event.anchor
            self._count_in(event, size=1, depth=depth)
            value = self._written_out(event, path, key_start, depth)
        if anchor:
            self._anchors[anchor] = _Anchored(value, size=self._count - count_before, height=self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        if path is not None:
            is_block = isinstance(event, yaml.CollectionStartEvent) and not event.flow_style
            self._document.places[path] = Place(key_start, start, self._end, anchor, is_block)
        return value

    def _count_in(self, event: Any, size: int, depth: int) -> None:
        """Note a value's size, depth and end, and refuse a document that grows beyond the limits."""
        self._count += size
        self._deepest = depth
        self._end = event.end_mark.index
        if self._deepest > MAX_DEPTH:
            raise _too_deep(self._where(event))
        if self._count > MAX_VALUES:
            raise BadInput(f"{self._where(event)}: over {MAX_VALUES:,} values, with aliases expanded. Shorten it.")

    def _aliased(self, event: Any, key_start: int, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise BadInput(f"{self._where(event)}: *{event.anchor} has no finished &{event.anchor} before it.")
        anchored = self._anchors[event.anchor]
        self._count_in(event, size=anchored.size, depth=depth + anchored.height)
        self._document.aliases.append(Place(key_start, event.start_mark.index, self._end, event.anchor))
        return anchored.value

    def _written_out(self, event: Any, path: KeyPath | None, key_start: int, depth: int) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            is_quoted = event.style is not None
            is_null = event.value == "" or (event.value in _NULLS and not is_quoted)
            return None if is_null else without_secrets(event.value)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._value(item, None, key_start, depth + 1) for item in self._members(event)]
        return self._mapping(event, path, depth + 1)

    def _members(self, opening: Any) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event
        if opening.flow_style and event.end_mark:
            self._end = event.end_mark.index

    def _mapping(self, opening: Any, path: KeyPath | None, depth: int) -> dict[str, Any]:
        """Read a mapping. The last of a repeated key counts, as it does for axolotl and TRL."""
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._members(opening):
            key = str(self._value(event, None, 0, depth))
            inner = None if path is None or key == "<<" else (*path, key)
            value = self._value(next(self._events), inner, event.start_mark.index, depth)
            if key != "<<":
                own[key] = value
                continue
            sources = value if isinstance(value, list) else [value]
            for source in sources:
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
        name = self._document.name
        text = self._document.text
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
        """Record the place of the value at `start`, and of every key within it. Return where it ends."""
        text = self._document.text
        _, end = self._decode(text, start)
        self._document.places[path] = Place(key_start, start, end)
        if text[start] != "{":
            return end
        index = self._skip(start + 1)
        while index < end - 1:
            key, after_key = self._decode(text, index)
            after_value = self._locate((*path, key), key_start=index, start=self._skip(after_key))
            index = self._skip(after_value)
        return end
