"""axolotl's plugins for a loss that never holds all the logits: Cut Cross-Entropy, and Liger's fused one."""

from autofit import values
from autofit.configs.format import LIGER_MODELS, Context
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys

_CUT = "CutCrossEntropyPlugin"
_LIGER = "LigerPlugin"
_FUSED = "liger_fused_linear_cross_entropy"
_PATCHED_BY_AXOLOTL = ("jamba", "deepseek_v2", "qwen3_5_moe", "granitemoe", "glm4_moe_lite")
_LIGER_KERNELS = ("rope", "rms_norm", "rms_norm_gated", "layer_norm", "swiglu", "glu_activation", "cross_entropy")
_HOLD_THE_LOGITS = ("liger_cross_entropy", "chunked_cross_entropy")
"""Each of these keys rules the plugins' losses out. axolotl's chunked loss chunks only the cast to fp32."""


def read_loss(keys: Keys, context: Context) -> str | None:
    """Return the name of the low-memory loss that the file turns on, if any."""
    plugins = _plugins(keys)
    if set(plugins) <= {_CUT, _LIGER}:
        keys.used.add("plugins")
    kernels = [name for name in _LIGER_KERNELS if _LIGER in plugins and keys.flag(f"liger_{name}")]
    if kernels:
        keys.notes.append(
            f"The stock kernels stand in for Liger's {', '.join(kernels)}. They need at least as much memory."
        )
    if not context.implied_kind.uses_model_loss:
        return None
    if _CUT in plugins and keys.flag("cut_cross_entropy", True):
        return "Cut Cross-Entropy"
    if _LIGER in plugins and keys.flag(_FUSED):
        if context.has_liger_loss((*LIGER_MODELS, *_PATCHED_BY_AXOLOTL)):
            return "Liger's fused loss"
        keys.notes.append("axolotl may pass over Liger's loss for this model, so the standard loss is measured.")
    return None


def has_another_loss(keys: Keys) -> bool:
    return any(map(keys.is_on, (*_HOLD_THE_LOGITS, "use_dft", "use_eaft")))


def write_loss(loss: str, keys: Keys) -> Changes:
    """Return the keys for a loss.

    A chunked one is Liger's: that comes with axolotl, and unlike Cut Cross-Entropy it skips no small gradients.
    """
    plugins = _plugins(keys)
    changes: Changes = {}
    if loss == "standard":
        if _CUT in plugins:
            changes["cut_cross_entropy"] = False
        return changes | keys.present({_FUSED: False})
    if _LIGER not in plugins:
        listed = values.names("plugins", keys.peek("plugins")) if plugins else ()
        changes["plugins"] = [*listed, f"axolotl.integrations.liger.{_LIGER}"]
    changes[_FUSED] = True
    return changes | keys.present(dict.fromkeys(_HOLD_THE_LOGITS, False))


def _plugins(keys: Keys) -> list[str]:
    """Return the plugins' class names. The key does not count as used until all of them are known."""
    names = keys.get("plugins", values.names, ())
    keys.used.discard("plugins")
    return [name.rpartition(".")[2] for name in names]
