"""Partly frozen models: each framework's way to name what trains, as patterns for `re.search`."""

import re

from autofit import values
from autofit.configs.format import Context
from autofit.configs.text.keys import Keys
from autofit.errors import BadInput

_ROWS = re.compile(r"(.+)\[\d*(:\d*)?\]")


def read_axolotl(keys: Keys) -> tuple[str, ...]:
    def read(key: str, given: object) -> tuple[str, ...]:
        return values.patterns(key, [from_axolotl(pattern) for pattern in values.names(key, given)])

    return tuple(keys.get("unfrozen_parameters", read, ()))


def names_rows(keys: Keys) -> bool:
    """Whether axolotl would train only some rows of a weight, where the trials train all of it."""
    return any(_ROWS.fullmatch(pattern) for pattern in keys.get("unfrozen_parameters", values.names, ()))


def check_beside_adapters(keys: Keys, method: str) -> None:
    """axolotl matches once peft has put `base_model.` before every name. A match may thaw any weight."""
    patterns = keys.get("unfrozen_parameters", values.names)
    if all(re.fullmatch(r"\^?(model|lm_head)\.[^|]*", pattern) for pattern in patterns):
        keys.notes.append(
            "Beside adapters every name begins with base_model, so unfrozen_parameters matches none, and axolotl "
            "would train nothing. The trials train the adapters, and an export takes that key out."
        )
    else:
        keys.refuse_unless("unfrozen_parameters", "a choice among adapters and frozen weights", f"method={method}")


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


def read_llama_factory(keys: Keys, context: Context, prefix: str = "") -> tuple[str, ...]:
    """The last n layers, the first for a negative n, or LLaMA Pro's n, spaced out. Empty until the model is known."""
    config = context.text_config
    layers = next((int(config[key]) for key in ("num_hidden_layers", "num_layers", "n_layer") if config.get(key)), 0)
    count = keys.get(f"{prefix}freeze_trainable_layers", _signed_count, 2)
    modules = keys.get(f"{prefix}freeze_trainable_modules", values.names, ("all",))
    extra = keys.get(f"{prefix}freeze_extra_modules", values.names, ())
    chosen = range(max(layers - count, 0), layers) if count > 0 else range(min(-count, layers))
    if keys.flag("use_llama_pro") and layers:
        if count <= 0 or layers % count:
            where = keys.where("freeze_trainable_layers")
            raise BadInput(f"{where}: for LLaMA Pro, freeze_trainable_layers must divide the model's {layers} layers.")
        chosen = range(layers // count - 1, layers, layers // count)
    trained = "|".join(map(str, chosen))
    inside = (rf"\.({trained})\.{re.escape(module) * (module != 'all')}" for module in modules if trained)
    return (*inside, *map(re.escape, extra))


def _signed_count(key: str, given: object) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,4}", str(given)):
        values.refuse(key, given, f"is not a number of layers. Try {key}=2.")
    return int(str(given))
