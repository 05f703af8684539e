"""Telling a library's code, whose behaviour autofit knows, from the user's own."""

_KNOWN_LIBRARIES = ("transformers", "trl", "autofit")


def library_of(code: object) -> str | None:
    """Return "transformers", "trl" or "autofit" for a class, function or object that it defines, and else None."""
    package, dot, _ = str(getattr(code, "__module__", "")).partition(".")
    if dot and package in _KNOWN_LIBRARIES:
        return package
    return None


def users_classes(kind: type) -> list[type]:
    """Return those among a class and its bases that the user wrote, the most derived first."""
    return [base for base in kind.__mro__ if base is not object and library_of(base) is None]


def trl_class_names(kind: type) -> list[str]:
    """Name TRL's public classes among a class and its bases, the most derived first."""
    shared_bases = ("_BaseTrainer", "_BaseConfig", "BaseTrainer", "BaseConfig")
    return [base.__name__ for base in kind.__mro__ if library_of(base) == "trl" and base.__name__ not in shared_bases]
