"""Telling a library's code, whose behaviour autofit knows, from the user's own."""

import functools
import inspect
import sys

_KNOWN_LIBRARIES = ("transformers", "trl", "sentence_transformers", "autofit")
_LIBRARIES_BELOW_THEM = (
    *("torch", "peft", "accelerate", "bitsandbytes", "kernels", "liger_kernel", "timm", "torchao", "huggingface_hub"),
    *("builtins", "contextlib", "functools", "typing_extensions"),
)


def library_of(code: object) -> str | None:
    """Name the trainers' library, or autofit, that defines a class, a function or an object, or else return None."""
    package, dot, _ = str(getattr(code, "__module__", "")).partition(".")
    if dot and package in _KNOWN_LIBRARIES:
        return package
    return None


def is_library_code(function: object) -> bool:
    """Whether a function, and each one that it wraps, was written in a library that a stock training step runs."""
    while function is not None:
        if isinstance(function, functools.partial):
            function = function.func
            continue
        # Not `__module__` first, which a wrapper copies from the function that it wraps.
        module = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        if module.partition(".")[0] not in (*_KNOWN_LIBRARIES, *_LIBRARIES_BELOW_THEM):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def package_of(code: object) -> str:
    """Return the top-level package that a module, a function, a class or an object's class belongs to."""
    if inspect.ismodule(code):
        module = code.__name__
    elif inspect.isfunction(code):
        module = code.__globals__.get("__name__", "")
    else:
        module = (code if inspect.isclass(code) else type(code)).__module__
    return str(module).partition(".")[0]


def is_known_package(package: str) -> bool:
    """Return whether it is Python's own, or a library that a stock training step runs."""
    return package in (*_KNOWN_LIBRARIES, *_LIBRARIES_BELOW_THEM) or package in sys.stdlib_module_names


def users_classes(kind: type) -> list[type]:
    """Return those among a class and its bases that the user wrote, the most derived first."""
    return [base for base in kind.__mro__ if base is not object and library_of(base) is None]


def library_class_names(kind: type, library: str) -> list[str]:
    """Name a library's classes among a class and its bases, the most derived first."""
    return [base.__name__ for base in kind.__mro__ if library_of(base) == library]


def trl_class_names(kind: type) -> list[str]:
    """Name TRL's public classes among a class and its bases, the most derived first."""
    shared_bases = ("_BaseTrainer", "_BaseConfig", "BaseTrainer", "BaseConfig")
    return [base.__name__ for base in kind.__mro__ if library_of(base) == "trl" and base.__name__ not in shared_bases]
