"""Partly frozen models: each framework's way to name what trains, as patterns for `re.search`."""

import re

from autofit import values
from autofit.configs.format import Context
from autofit.configs.keys import Keys

_ROWS = re.compile(r"(.+)\[\d*(:\d*)?\]")


def read_axolotl(keys: Keys) -> tuple[str, ...]:
    def read(key: str, given: object) -> tuple[str, ...]:
        return values.patterns(key, [from_axolotl(pattern) for pattern in values.names(key, given)])

    return tuple(keys.get("unfrozen_parameters", read, ()))


def from_axolotl(pattern: str) -> str:
    """It matches from the start, and its dot is literal but in `.+`. A range of rows costs as much as the whole."""
    with_rows = _ROWS.fullmatch(pattern)
    body = re.sub(r"\.(?!\+)", r"\\.", with_rows[1] if with_rows else pattern)
    return f"^(?:{body})"


def to_axolotl(pattern: str) -> str:
    """One that matches the same names there."""

    def translated(found: re.Match[str]) -> str:
        # axolotl escapes the dots itself, in a set too.
        return {r"\.": "[.]", ".": r"\S"}.get(found[0]) or found[0].replace(r"\.", ".")

    return r"\S*(?:" + re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]|\.", translated, pattern) + ")"


def read_llama_factory(keys: Keys, context: Context) -> tuple[str, ...]:
    """The last n layers, or the first for a negative n. Empty until the model is known."""
    config = context.text_config
    layers = next((int(config[key]) for key in ("num_hidden_layers", "num_layers", "n_layer") if config.get(key)), 0)
    count = keys.get("freeze_trainable_layers", _signed_count, 2)
    modules = keys.get("freeze_trainable_modules", values.names, ("all",))
    extra = keys.get("freeze_extra_modules", values.names, ())
    trained = "|".join(map(str, range(max(layers - count, 0), layers) if count > 0 else range(min(-count, layers))))
    inside = (rf"\.({trained})\.{re.escape(module) * (module != 'all')}" for module in modules if trained)
    return (*inside, *map(re.escape, extra))


def _signed_count(key: str, given: object) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,4}", str(given)):
        values.refuse(key, given, f"is not a number of layers. Try {key}=2.")
    return int(str(given))
