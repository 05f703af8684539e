"""What every framework's config has in common: how it is read, what it can say, and how it says it."""

import abc
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from autofit.configs.editing import Changes
from autofit.configs.keys import Keys
from autofit.knobs import KNOBS, Candidate, Value
from autofit.workload.workload import Workload

TORCH_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
LORA_SETTINGS = ("lora_r", "lora_alpha", "lora_dropout", "lora_targets", "modules_to_save")
CHECKPOINTING = ("checkpointing", "checkpoint_layers", "offload")
ALL_LINEAR = ("all-linear",)

Groups = dict[tuple[str, ...], Changes]
"""From autofit's settings and knobs to the keys that say them."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a file's meaning depends on. The defaults serve until the model and the device are known."""

    config: dict[str, Any] = field(default_factory=dict)
    saved_dtype: str = "bf16"
    layers: int = 0
    has_uniform_layers: bool = True
    supports_bf16: bool = True
    has_renamed_checkpointing: bool = False

    @classmethod
    def of(cls, workload: Workload, **rest: Any) -> "Context":
        # Every model of the catalogue is published in half precision.
        saved = KNOBS["dtype"].read("the model's dtype", workload.saved_dtype or "bf16")
        return cls(config=workload.config, saved_dtype=saved, has_uniform_layers=workload.has_uniform_layers, **rest)

    @property
    def has_experts(self) -> bool:
        return any(self.config.get(key) for key in ("num_local_experts", "num_experts", "n_routed_experts"))

    def loaded_as_saved(self, autocast: str) -> str:
        """Weights of one half precision under autocast to the other are measured as that other."""
        return autocast if self.saved_dtype != "fp32" and autocast != "none" else self.saved_dtype


class Precision(NamedTuple):
    """Knobs that a framework ties together."""

    autocast: str
    dtype: str
    adapter_dtype: str | None = None
    upcast: bool | None = None

    @classmethod
    def of(cls, candidate: Candidate) -> "Precision":
        return cls(*(getattr(candidate, knob) for knob in cls._fields))


class NamedData(NamedTuple):
    source: str
    subset: str | None = None
    split: str | None = None
    obstacle: str | None = None
    """Why autofit cannot make the rows that the framework would."""


@dataclass(kw_only=True)
class Reading:
    settings: dict[str, Any]
    own: Candidate
    data: NamedData | None = None
    eval_batch: int | None = None
    """None when the file evaluates nothing."""
    row_multiple: int = 1
    """The framework pads rows to a multiple of this."""
    fills_rows: bool = False
    """It pads every row to the full length."""
    kept: tuple[str, ...] = ()
    """Knobs that other keys of the file rely on, so they are searched only when named."""
    unclear: tuple[str, ...] = ()
    """Settings that an export writes out, because the framework would not read them from this file as autofit did."""
    notes: tuple[str, ...] = ()


class Dialect(abc.ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    trainer: ClassVar[str] = "transformers"
    task: ClassVar[str | None] = "causal-lm"
    eval_batch_key: ClassVar[str] = "per_device_eval_batch_size"
    has_checkpoint_stride: ClassVar[bool] = False
    row_multiple: ClassVar[int] = 1
    """Every file of it has rows padded to a multiple of this."""
    limits: ClassVar[dict[str, tuple[Value, ...]]] = {
        "method": ("full", "lora", "qlora"),
        "loss": ("standard",),
        "kernels": ("stock",),
        "offload": (False,),
        "allocator": ("default",),
    }
    """The values that it can say, for the knobs of which it cannot say all."""
    unmodelled: ClassVar[str]
    irrelevant: ClassVar[str]
    """Patterns of the keys that change memory and are not measured, and of those that do not change it."""

    @abc.abstractmethod
    def read(self, keys: Keys, context: Context) -> Reading: ...

    @abc.abstractmethod
    def precisions(self, method: str, attention: str, context: Context) -> list[Precision]: ...

    @abc.abstractmethod
    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        """`keys` is the file so far, whose own choice among synonyms is kept."""

    @abc.abstractmethod
    def differences(self, workload: Workload, candidate: Candidate, context: Context) -> list[str]:
        """How the framework's loop differs from the one that was measured."""

    def starter(self, workload: Workload, device: str) -> Changes:
        """What a new file needs beside the measured settings."""
        return {"output_dir": "trained"} | ({"use_cpu": True} if device == "cpu" else {})

    def carried_over(self, own: Candidate, method: str) -> Precision:
        """What the file's precision keys come to under another method."""
        return Precision.of(own)

    def is_only_a_bound(self, method: str, attention: str, precision: Precision) -> bool:
        """Whether the framework would train in another precision, which needs no more memory than this one."""
        return False

    def left_to_the_script(self, keys: Keys) -> tuple[str, ...]:
        return ()


def checkpointing_knobs(is_on: bool, is_reentrant: bool) -> dict[str, Any]:
    mode = "reentrant" if is_reentrant else "non-reentrant"
    return {"checkpointing": mode, "checkpoint_layers": "all", "offload": False} if is_on else {}


def adapter_groups(workload: Workload, candidate: Candidate, names: dict[str, str], **targets: Any) -> Groups:
    """`names` are the framework's for autofit's settings, and `targets` the keys that name the adapted modules."""
    if not candidate.has_adapters:
        return {}
    alpha = int(workload.lora_alpha) if float(workload.lora_alpha).is_integer() else workload.lora_alpha
    values = {"lora_r": workload.lora_r, "lora_alpha": alpha, "lora_dropout": workload.lora_dropout}
    groups: Groups = {(setting,): {names.get(setting, setting): value} for setting, value in values.items()}
    saved = {names["modules_to_save"]: list(workload.modules_to_save) or None}
    return groups | {("lora_targets",): targets, ("modules_to_save",): saved}


def padded(seq: int | None, multiple: int) -> int | None:
    return seq and -(-seq // multiple) * multiple


def experts_note(title: str, workload: Workload, candidate: Candidate, context: Context) -> list[str]:
    if not (context.has_experts and candidate.has_adapters and workload.lora_targets == ALL_LINEAR):
        return []
    return [f"{title} adapts linear modules, and not fused experts. The trials adapt both, which needs more memory."]
