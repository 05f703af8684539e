"""A config's keys as a reader takes them: each value checked, each error with its line, each key accounted for."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from autofit import values
from autofit.configs.text.document import Document
from autofit.configs.text.editing import Changes
from autofit.errors import BadInput, nearest
from autofit.spec.keys import MAX_BATCH
from autofit.spec.knobs import KNOBS
from autofit.spec.optimizers import stand_in_for
from autofit.spec.settings import KEYS

FLASH_LIKE = re.compile(
    r"xformers|sage|varlen|flex_attention|flash_attention_(3|4|torch)|kernels-community/[\w-]*(flash|sage)[\w@:.-]*"
)
"""Attention that autofit lacks, and that keeps no scores."""

_OFF = ("false", "no", "off", "0", "0.0", "none")
_SPLIT = "a model that is split over devices"
_COUNT = values.whole_number(1, MAX_BATCH, 4)


class Keys:
    """Reads a document's keys, and records what became of each. A nested key is named with a dot.

    `overridden` holds autofit's keys whose value in the file will not be used.
    """

    def __init__(self, document: Document, overridden: Collection[str] = ()) -> None:
        self.document = document
        self.overridden = overridden
        self.used: set[str] = set()
        self.unreadable: set[str] = set()
        """The keys in `overridden` for which the file has a value that autofit cannot measure."""
        self.replaced: Changes = {}
        """The keys that would be refused but for `overridden`, with the values that turn them off."""
        self.notes: list[str] = []

    def peek(self, key: str) -> Any:
        """Return a key's value as it is written. Unlike `get`, this does not count the key as used."""
        return self.document.at(tuple(key.split(".")))

    def has(self, key: str) -> bool:
        return self.peek(key) not in (None, [], {})

    def is_left_empty(self, key: str) -> bool:
        return key in self.document.values and not self.has(key)

    def is_on(self, key: str) -> bool:
        return self.has(key) and str(self.peek(key)).strip().lower() not in _OFF

    def first(self, *keys: str) -> str:
        """Return the first of these synonyms that the file has, or else the first of all."""
        return next(filter(self.has, keys), keys[0])

    def present(self, changes: Changes) -> Changes:
        """Return only the changes whose keys the file has."""
        return {key: value for key, value in changes.items() if self.has(key)}

    def get(self, key: str, read: values.Reader | None = None, default: Any = None) -> Any:
        if not self.has(key):
            return default
        self.used.add(key.partition(".")[0])
        try:
            return read(key, self.peek(key)) if read else self.peek(key)
        except BadInput as error:
            advice = str(error).replace(f"{key}=", f"{key}: ")
            raise BadInput(f"{self.where(key)}: {advice}") from None

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, values.boolean, default))

    def any_flag(self, *keys: str) -> bool:
        """Say whether any of these flags is on. All are read, so that each is checked and counts as used."""
        flags = [self.flag(key) for key in keys]
        return any(flags)

    def count(self, key: str, default: int) -> int:
        return int(self.get(key, _COUNT, default))

    def word(self, key: str, default: str = "") -> str:
        return str(self.get(key, default=default)).strip().lower()

    def setting(self, key: str, name: str, default: Any = None) -> Any:
        """Read a key's value as autofit's setting `name`. A wrong one gives None if that setting is overridden."""
        try:
            return self.get(key, KEYS[name].read, default)
        except BadInput:
            if name not in self.overridden:
                raise
            return None

    def knob(self, key: str, name: str, default: Any, spellings: Mapping[str, str] | None = None) -> Any:
        """Read a key's value as autofit's knob `name`. `spellings` goes from the framework's words to autofit's."""
        word = self.word(key)
        if not word:
            return default
        word = (spellings or {}).get(word, word)
        if (name == "optim" and stand_in_for(word)) or (name == "attention" and FLASH_LIKE.fullmatch(word)):
            return word  # Its stand-in depends on the machine.
        try:
            value = KNOBS[name].read(key, word)
        except BadInput:
            known = [str(option.value) for option in KNOBS[name].options if not option.needs_trainer]
            close = nearest(word, known)
            why = f"is not known, though {close} is" if close else f"is not among {', '.join(known)}"
            self.cannot_measure(key, name, f"{word[:80]} {why}", default)
            return word
        if obstacle := KNOBS[name].obstacle(value):
            self.cannot_measure(key, name, f"{value} {obstacle}", default)
        if value == "sdpa-repeat":
            self.cannot_measure(key, name, "sdpa-repeat is autofit's own, and no framework loads it", default)
        return value

    def modules(self, key: str, name: str, default: tuple[str, ...] | None) -> Any:
        found = self.setting(key, name, default)
        if found and not all(re.fullmatch(r"[\w.-]+", module) for module in found):
            self.cannot_measure(key, name, "it is a pattern, and autofit takes names", "q_proj,v_proj")
        return found

    def cannot_measure(self, key: str, name: str, why: str, example: object) -> None:
        if name not in self.overridden:
            raise BadInput(
                f"{self.where(key)}: autofit cannot measure this {key}: {why}. "
                f"To measure another in its place, add {name}={example}."
            )
        self.unreadable.add(name)

    def refuse(self, key: str, what: str) -> NoReturn:
        raise BadInput(
            f"{self.where(key)}: {key} asks for {what}, which autofit does not model, so nothing was measured. "
            "Use a config without it."
        )

    def refuse_unless(self, key: str, what: str, setting: str, off: object = None) -> None:
        """Refuse a key, unless the user has overridden the setting that takes its place.

        `setting` is an example of that on the command line. `off` is the value that then turns the key off.
        """
        name = setting.partition("=")[0]
        if name not in self.overridden:
            if setting == "parallel=ddp":
                setting = "processes=1, or processes=N with parallel=ddp"
            raise BadInput(
                f"{self.where(key)}: {key} asks for {what}, which autofit does not model, so nothing was measured. "
                f"To measure without it, add {setting}."
            )
        self.unreadable.add(name)
        self.used.add(key.partition(".")[0])
        is_a_switch = str(self.peek(key)).lower() in ("true", "yes", "on")
        self.replaced[key] = False if off is None and is_a_switch else off

    def refuse_any(self, kinds: Mapping[str, str | tuple[str, str]]) -> None:
        """Refuse each key that is on and matches a pattern of `kinds`.

        A pattern's value is what such keys ask for, with the setting that can take their place if there is one.
        """
        for pattern, what in kinds.items():
            for key in self.document.values:
                if re.fullmatch(pattern, key) and self.is_on(key):
                    if isinstance(what, str):
                        self.refuse(key, what)
                    self.refuse_unless(key, *what)

    def refuse_degrees(self, pattern: str) -> None:
        """Refuse the keys that split a model over devices. One may hold a mapping of degrees, and 1 splits nothing."""
        for key, value in self.document.values.items():
            if not re.fullmatch(pattern, key):
                continue
            self.used.add(key)
            if isinstance(value, dict):
                degrees = [f"{key}.{name}" for name in value if name.endswith("size")]
                if any(self.count(degree, 1) > 1 for degree in degrees) or (value and not degrees):
                    self.refuse_unless(key, _SPLIT, "parallel=ddp")
            elif self.is_on(key) and not key.endswith(("size", "degree")):
                self.refuse_unless(key, _SPLIT, "parallel=ddp")
            elif self.is_on(key) and self.count(key, 1) > 1:
                self.refuse_unless(key, _SPLIT, "parallel=ddp", off=1)

    def where(self, key: str) -> str:
        return self.document.where(tuple(key.split(".")))


def padded(seq: int | None, multiple: int) -> int | None:
    """Round a length up to a multiple."""
    if seq is None:
        return None
    return math.ceil(seq / multiple) * multiple
