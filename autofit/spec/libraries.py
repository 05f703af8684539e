"""The libraries whose versions a measurement holds for."""

import importlib.metadata
import platform
from collections.abc import Iterable

from autofit.spec.knobs import KNOBS

_OF_KNOBS = [option.package for knob in KNOBS.values() for option in knob.options if option.package]
_LIBRARIES = ("autofit-train", "torch", "transformers", "accelerate", "peft", "bitsandbytes", *_OF_KNOBS)


def installed_versions(others: Iterable[str] = ()) -> dict[str, str]:
    """Return the version of Python, and of each library that is installed. `others` are a kind of trainer's."""
    versions = {"python": platform.python_version()}
    for library in (*_LIBRARIES, *others):
        for installed in importlib.metadata.distributions(name=library):
            versions.setdefault(library, installed.version)
    return versions
