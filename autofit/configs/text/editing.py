"""Changing values in a config's text, and nothing else in it: comments, order and line ends stay."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import yaml

from autofit.configs.text.document import Document, KeyPath, Place, parse
from autofit.errors import BadInput
from autofit.values import boolean

Changes = dict[str, Any]
"""The new value of each key. A nested key has a dot, as in `gradient_checkpointing_kwargs.use_reentrant`."""


def new_document(name: str, changes: Changes, *, is_json: bool) -> Document:
    values: dict[str, Any] = {}
    for key, value in changes.items():
        *outer, last = key.split(".")
        inner = values
        for part in outer:
            inner = inner.setdefault(part, {})
        inner[last] = value
    if is_json:
        text = json.dumps(values, indent=2) + "\n"
    else:
        text = "".join(f"{key}: {_yaml(value)}\n" for key, value in values.items())
    return parse(name, text, is_json=is_json)


def edited(document: Document, changes: Changes) -> Document:
    """Return the document with these changes. Each is read back, and must have changed nothing else."""
    for key, value in changes.items():
        path = tuple(key.split("."))
        if _says(document.at(path), value):
            continue
        try:
            after = parse(document.name, _with_value(document, path, value), is_json=document.is_json)
        except BadInput:
            after = document
        if not _says(after.at(path), value) or _without(after.values, path) != _without(document.values, path):
            raise BadInput(
                f"{document.where(path)}: {key} cannot be changed without changing another key. "
                "Write it out with no anchor, and export again."
            )
        document = after
    return document


def _says(written: Any, value: Any) -> bool:
    """Say whether a value of the document, which is all text, means this typed value."""
    if isinstance(value, list):
        return isinstance(written, list) and len(written) == len(value) and all(map(_says, written, value))
    if isinstance(value, dict):
        is_alike = isinstance(written, dict) and written.keys() == value.keys()
        return is_alike and all(_says(written[key], value[key]) for key in value)
    try:
        if isinstance(value, bool):
            return boolean("", written) == value
        if isinstance(value, int | float):
            return float(written) == value
        return bool(written == value)
    except (TypeError, ValueError):
        return False


def _without(values: Any, path: KeyPath) -> dict[str, Any]:
    """Return a copy of a mapping that lacks the key at this path."""
    others = dict(values or {})
    inner = others.pop(path[0], None)
    if len(path) > 1:
        others[path[0]] = _without(inner, path[1:])
    return others


def _with_value(document: Document, path: KeyPath, value: Any) -> str:
    render = json.dumps if document.is_json else _yaml
    if place := document.place(path):
        return _replaced(document, place, render(value))
    sibling_paths = [other for other in document.places if other and other[:-1] == path[:-1]]
    siblings = list(filter(None, map(document.place, sibling_paths)))
    if siblings or len(path) == 1:
        return _added(document, path, siblings, f"{render(path[-1])}: {render(value)}")
    # The mapping is absent, empty or an alias, so it is written whole.
    inherited = {key: _typed(item) for key, item in (document.at(path[:-1]) or {}).items()}
    return _with_value(document, path[:-1], inherited | {path[-1]: value})


def _typed(written: Any) -> Any:
    return yaml.safe_load(written) if isinstance(written, str) and written.isalnum() else written


def _replaced(document: Document, place: Place, new: str) -> str:
    text = document.text
    start = text.index(":", place.key_start) + 1 if place.is_block else place.start
    end = len(text[: place.end].rstrip()) if place.end > start else place.end
    # Other keys keep the old value: its anchor moves to the first of them.
    heir = next((each for each in document.aliases if each.anchor == place.anchor and each.start >= end), None)
    if heir:
        text = text[: heir.start] + text[start:end] + text[heir.end :]
    if text[start - 1] == ":" and not document.is_json:
        new = f" {new}"
    return text[:start] + new + text[end:]


def _added(document: Document, path: KeyPath, siblings: list[Place], entry: str) -> str:
    """Return the text with an entry after the last of its siblings, laid out as that one is."""
    text = document.text
    parent = document.places[path[:-1]]
    newline = "\r\n" if "\r\n" in text else "\n"
    last = max(siblings, key=lambda place: place.start, default=parent)
    before_key = text[: last.key_start]
    gap = before_key[len(before_key.rstrip()) :]
    if not parent.is_block:
        return f"{text[: last.end]},{gap or ' '}{entry}{text[last.end :]}"
    indent = before_key.rpartition("\n")[2]
    line_end = text.find("\n", parent.end - 1) + 1 or len(text)
    head = text[:line_end]
    if not head.endswith("\n"):
        head += newline
    return head + indent + entry + newline + text[line_end:]


def _yaml(value: Any) -> str:
    """Write a value on one line. Text is quoted unless every YAML reader takes it for that text."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    is_plain = not isinstance(value, str) or re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII)
    dumped = yaml.safe_dump(value, default_style=None if is_plain else '"', width=math.inf, allow_unicode=True)
    return dumped.partition("\n")[0]
