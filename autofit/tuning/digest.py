"""A digest of the user's code and of what it reads, which is the same in every process that has the same code.

It follows the bytecode, so comments and line numbers do not count. Of a module or an object it takes only the
attributes that the code names, so a run's name or a path beside them does not count either. Nor does one in a dict of
settings. It cannot see everything, such as a file that the code reads, or a tensor's values.
"""

import enum
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from autofit.hf.origin import is_known_package, package_of

Names = frozenset[str]

_PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, np.generic, range, type(...))
_MOST_ITEMS = 1000
"""A larger container is taken for data, and only its length counts."""
_DEEPEST = 40


def digest(text: object) -> str:
    return hashlib.sha256(repr(text).encode()).hexdigest()[:12]


def digest_of(value: object, names: Names = frozenset()) -> str:
    """Digest a function, a class or an object. `names` are the attributes that the code around it reads."""
    return digest(_Reader(package_of(value)).read(value, names, depth=0))


def names_in(functions: Iterable[object]) -> Names:
    """Return the globals and the attributes that these functions name."""
    codes = [function.__code__ for function in map(_function_in, functions) if inspect.isfunction(function)]
    return frozenset(name for code in codes for name in _names_in_code(code))


def _names_in_code(code: types.CodeType) -> set[str]:
    """A string counts too, since `getattr` takes one."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    return names.union(*(_names_in_code(each) for each in code.co_consts if inspect.iscode(each)))


def _function_in(member: object) -> object:
    """Return the function in a property, a bound method, or a static or class method."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, types.MethodType | staticmethod | classmethod):
        return member.__func__
    return member


class _Reader:
    """Turns a value into nested lists of plain values."""

    def __init__(self, own_package: str) -> None:
        """`own_package` is where the first value comes from. It is followed even if it is installed."""
        self._own_package = own_package
        self._seen: dict[tuple[int, Names], object] = {}
        """The values are kept, so that no other takes the id of one."""

    def read(self, value: object, names: Names, depth: int) -> object:
        try:
            return self._read(value, names, depth)
        except Exception:  # A proxy or a lazy object may refuse to be looked at, and that must not end the tuning.
            return type(value).__name__

    def _read(self, value: object, names: Names, depth: int) -> object:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, torch.Tensor | np.ndarray):
            return repr((value.shape, value.dtype))
        if depth > _DEEPEST or (id(value), names) in self._seen:
            return type(value).__name__
        self._seen[id(value), names] = value
        return [
            self._name_of(value),
            *(self.read(part, reading, depth + 1) for part, reading in self._parts(value, names)),
        ]

    def _name_of(self, value: object) -> str:
        if inspect.ismodule(value):
            return value.__name__
        return value.__qualname__ if inspect.isclass(value) or inspect.isfunction(value) else type(value).__name__

    def _parts(self, value: object, names: Names) -> list[tuple[object, Names]]:
        """Return what a value consists of, each part with the names by which it is read."""
        if inspect.isfunction(value):
            return self._parts_of_function(value)
        if inspect.isclass(value):
            return [(method, frozenset()) for method in self._members_of(value)]
        parts: Iterable[object]
        if isinstance(value, dict):
            parts = _entries_of(value, names)
        elif isinstance(value, list | tuple | set | frozenset):
            parts = _items_of(value)
        elif inspect.iscode(value):
            parts = (value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, functools.partial):
            names = names_in([value.func])
            parts = (value.func, value.args, *value.keywords.items())
        elif inspect.ismethod(value):
            names = names_in([value])
            parts = (value.__func__, value.__self__)
        elif inspect.ismodule(value):
            parts = _named(vars(value), names) if self._is_users(value) else ()
        else:
            return self._parts_of_object(value, names)
        return [(part, names) for part in parts]

    def _parts_of_function(self, function: types.FunctionType) -> list[tuple[object, Names]]:
        if not self._is_users(function):  # A library's decorator may wrap a function of the user's.
            return [(getattr(function, "__wrapped__", None), frozenset())]
        names = names_in([function])
        parts = [function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).items()]
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            is_set = cell != types.CellType()
            if is_set and variable != "__class__":  # `super()` names the class, which the caller has seen to.
                parts.append(cell.cell_contents)
        return [(part, names) for part in (*parts, *_named(function.__globals__, names))]

    def _parts_of_object(self, value: object, names: Names) -> list[tuple[object, Names]]:
        names |= names_in(self._members_of(type(value)))
        attributes = _attributes_of(value, names)
        counted = names
        if callable(value) and not self._is_users(value):  # A library's collator or loss is what its settings say.
            settings = [name for name, each in attributes.items() if isinstance(each, _PLAIN) and name[0] != "_"]
            counted = names.union(settings, ["__wrapped__"])
        return [(part, names) for part in (type(value), *_named(attributes, counted))]

    def _members_of(self, kind: type) -> list[object]:
        """Return the methods and constants that the user has written for a class. A constructor has run already."""
        members = []
        for base in filter(self._is_users, kind.__mro__):
            for name, member in sorted(vars(base).items()):
                function = _function_in(member)
                is_method = inspect.isfunction(function) and name != "__init__"
                if is_method or (isinstance(member, _PLAIN) and not name.startswith("__")):
                    members.append(function)
        return members

    def _is_users(self, value: object) -> bool:
        package = package_of(value)
        if is_known_package(package):
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._own_package or not ("site-packages" in file or "dist-packages" in file)


def _attributes_of(value: object, names: Names) -> dict[str, object]:
    """Return what an object holds, without running any property. Of a mapping, take the entries with these names."""
    attributes = dict(getattr(value, "__dict__", {}))
    for name in names:
        is_slot = inspect.ismemberdescriptor(getattr(type(value), name, None))
        if is_slot and hasattr(value, name):
            attributes[name] = getattr(value, name)
    if isinstance(value, torch.nn.Module):
        attributes.update(value.named_children())
    if isinstance(value, Mapping):  # Such as Hydra's config.
        attributes.update({name: value[name] for name in names if name in value})
    return attributes


def _entries_of(mapping: dict[object, object], names: Names) -> list[object]:
    """Return a dict's keys and values. If the code picks entries by name, leave out the text in the others."""
    entries = dict.items(mapping)  # Not a subclass's: transformers' lazy tables would import every model.
    if len(entries) > _MOST_ITEMS:
        return [len(entries)]
    is_read_by_name = any(key in names for key, _ in entries)
    parts: list[object] = []
    for key, value in entries:
        is_unread_text = is_read_by_name and key not in names and isinstance(value, str)
        if not is_unread_text:
            parts += [key, value]
    return parts


def _items_of(container: list[object] | tuple[object, ...] | set[object] | frozenset[object]) -> list[object]:
    if len(container) > _MOST_ITEMS:
        return [len(container)]
    if isinstance(container, set | frozenset):  # Their order changes from one process to the next.
        return sorted(container, key=repr)
    return list(container)


def _named(attributes: Mapping[str, object], names: Names) -> list[object]:
    return [each for name in sorted(names & attributes.keys()) for each in (name, attributes[name])]
