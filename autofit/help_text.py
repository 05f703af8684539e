"""The keys of `search` and `plan`, by subject, as `--help` lists them."""

import textwrap

from autofit.spec.knobs import KNOBS
from autofit.spec.settings import KEYS

_WIDTH = 80
_COMMON = ("model", "seq", "effective_batch", "strategy", "data", "memory", "from_config", "out")
_SUBJECTS = {
    "cards and cost": ("device", "gpu", "processes", "price", "rows", "epochs", "calibration", "headroom"),
    "data": ("eval_data", "subset", "split", "columns", "tokenizer", "assistant_only", "packing", "padding_free"),
    "what trains": ("objective", "task", "trainer", "target_seq", "num_labels", "images", "image_size"),
    "adapters": ("lora_r", "lora_alpha", "lora_dropout", "lora_targets", "modules_to_save", "use_dora"),
    "the search": ("time", "trials", "prefer", "sampler", "frontier_trials", "workers", "cluster", "seed"),
}
_KNOBS_HEADING = "knobs; one value pins a knob, and a comma list is searched"


def short_help() -> str:
    """Explain the common keys, and name the others."""
    sections = [f"common keys, with defaults in brackets; model and seq are required:\n{_table(_COMMON)}"]
    for subject, names in _groups().items():
        sections.append(
            f"{subject}:\n" + textwrap.fill(" ".join(names), _WIDTH, initial_indent="  ", subsequent_indent="  ")
        )
    return "\n\n".join([sections[0], "\n".join(sections[1:]), "`--help --verbose` explains every key."])


def whole_help() -> str:
    groups = {"common keys; model and seq are required": _COMMON, **_groups()}
    return "\n\n".join(f"{subject}:\n{_table(names)}" for subject, names in groups.items())


def _groups() -> dict[str, tuple[str, ...]]:
    placed = {name for names in (_COMMON, *_SUBJECTS.values()) for name in names}
    others = tuple(name for name in KEYS if name not in placed)
    return {**_SUBJECTS, "other settings": others, _KNOBS_HEADING: tuple(KNOBS)}


def _table(names: tuple[str, ...]) -> str:
    column = max(map(len, names)) + 2
    rows = (f"  {name:<{column}}{_summary(name)}" for name in names)
    return "\n".join(textwrap.fill(row, _WIDTH, subsequent_indent=" " * (column + 2)) for row in rows)


def _summary(name: str) -> str:
    if name in KEYS:
        return KEYS[name].summary
    knob = KNOBS[name]
    searched = ", ".join(map(str, knob.searched)).lower()
    return f"{knob.__doc__} ({searched})" if searched else str(knob.__doc__)
