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
    """Refuse unfrozen_parameters beside adapters, unless it can match nothing.

    axolotl matches once peft has put `base_model.` before every name, and a match may thaw any weight.
    """
    patterns = keys.get("unfrozen_parameters", values.names)
    if all(re.fullmatch(r"\^?(model|lm_head)\.[^|]*", pattern) for pattern in patterns):
        keys.notes.append(
            "Beside adapters every name begins with base_model, so unfrozen_parameters matches none, and axolotl "
            "would train nothing. The trials train the adapters, and an export takes that key out."
        )
    else:
        keys.refuse_unless("unfrozen_parameters", "a choice among adapters and frozen weights", f"method={method}")


def from_axolotl(pattern: str) -> str:
    """Translate one of axolotl's patterns, which match from the start, and whose dot is literal except in `.+`.

    A range of rows is dropped, since it costs as much as the whole weight.
    """
    with_rows = _ROWS.fullmatch(pattern)
    body = re.sub(r"\.(?!\+)", r"\\.", with_rows[1] if with_rows else pattern)
    return f"^(?:{body})"


def to_axolotl(pattern: str) -> str:
    """Return a pattern that matches the same names in axolotl."""

    def translated(found: re.Match[str]) -> str:
        # axolotl escapes the dots itself, in a set too.
        return {r"\.": "[.]", ".": r"\S"}.get(found[0]) or found[0].replace(r"\.", ".")

    return r"\S*(?:" + re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]|\.", translated, pattern) + ")"


def read_llama_factory(keys: Keys, context: Context, prefix: str = "") -> tuple[str, ...]:
    """Return patterns for what LLaMA-Factory's freezing trains. They name no layer until the model is known."""
    count = keys.get(f"{prefix}freeze_trainable_layers", _signed_count, 2)
    modules = keys.get(f"{prefix}freeze_trainable_modules", values.names, ("all",))
    extra = keys.get(f"{prefix}freeze_extra_modules", values.names, ())
    numbers = "|".join(map(str, _trained_layers(keys, count, context)))
    patterns = []
    if numbers:
        for module in modules:
            name = "" if module == "all" else re.escape(module)
            patterns.append(rf"\.({numbers})\.{name}")
    return (*patterns, *map(re.escape, extra))


def _trained_layers(keys: Keys, count: int, context: Context) -> range:
    """Return the last `count` layers, the first for a negative count, or for LLaMA Pro that many, spaced out."""
    config = context.text_config
    layers = int(config.get("num_hidden_layers") or config.get("num_layers") or config.get("n_layer") or 0)
    if keys.flag("use_llama_pro") and layers:
        if count <= 0 or layers % count:
            where = keys.where("freeze_trainable_layers")
            raise BadInput(f"{where}: for LLaMA Pro, freeze_trainable_layers must divide the model's {layers} layers.")
        stride = layers // count
        return range(stride - 1, layers, stride)
    if count > 0:
        return range(max(layers - count, 0), layers)
    return range(min(-count, layers))


def _signed_count(key: str, given: object) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,4}", str(given)):
        values.refuse(key, given, f"is not a number of layers. Try {key}=2.")
    return int(str(given))
