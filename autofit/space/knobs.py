"""Each knob, declared once: its values, where it applies, and what it changes about learning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from autofit.space.candidate import LISA_METHODS, Candidate, Value
from autofit.workload import values
from autofit.workload.settings import MAX_BATCH
from autofit.workload.source import MAX_LAYERS
from autofit.workload.values import Reader

METHODS = ("full", "lisa", "lora", "lisa-lora", "qlora")
"""From the least change to learning to the most."""
ANY = "any"
"""Every value that the workload allows, for the micro-batch and the number of checkpointed layers."""

_DTYPE_SPELLINGS = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_OFF = {"off": "none", "false": "none", "no": "none"}


class Effect(NamedTuple):
    """A change to learning. Knob values without one are exact: they leave the gradients as they are."""

    kind: str
    """method or numerics."""
    words: str
    counts: bool = True
    """Whether it counts against the candidate in a ranking. Computing in bf16 does not."""


@dataclass(frozen=True, kw_only=True)
class Knob:
    name: str
    read: Reader
    summary: str
    applies: Callable[[Candidate], bool] = lambda _: True
    effect: Callable[[Candidate], Effect | None] = lambda _: None
    is_extra: bool = False
    """Tried last and on the leader alone, because it needs a worker of its own or a long warm-up."""

    def read_all(self, key: str, given: object) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(self.read(key, item) for item in values.items(key, given)))


def _choice(name: str, *choices: str, spellings: dict[str, str] | None = None, **rest: object) -> Knob:
    read = values.one_of(*choices, spellings=spellings)
    return Knob(name=name, read=read, summary=", ".join(choices), **rest)  # type: ignore[arg-type]


def _count_or(words: tuple[str, ...], count: Reader) -> Reader:
    def read(key: str, value: object) -> Value:
        word = str(value).strip().lower()
        return word if word in words else count(key, value)

    return read


def _method_effect(candidate: Candidate) -> Effect | None:
    words = {
        "lisa": f"LISA trains the embeddings, the head and {candidate.lisa_layers} layers at a time",
        "lora": "LoRA trains adapters on frozen weights",
        "lisa-lora": f"LoRA adapters train in {candidate.lisa_layers} layers at a time",
        "qlora": "QLoRA trains adapters on frozen 4-bit weights",
    }.get(candidate.method)
    return Effect("method", words) if words else None


def _dtype_effect(candidate: Candidate) -> Effect | None:
    if candidate.dtype == "fp32":
        return None
    if candidate.has_adapters:
        return Effect("numerics", f"frozen weights compute in {candidate.dtype}", counts=False)
    return Effect("numerics", f"weights train in {candidate.dtype}, with no fp32 copy")


def _numerics(when: Callable[[Candidate], object], words: str) -> Callable[[Candidate], Effect | None]:
    return lambda candidate: Effect("numerics", words) if when(candidate) else None


def _autocast_effect(candidate: Candidate) -> Effect | None:
    if candidate.autocast == "none":
        return None
    return Effect("numerics", f"{candidate.autocast} autocast", counts=candidate.autocast != "bf16")


def _checkpoints(candidate: Candidate) -> bool:
    return candidate.checkpointing != "none"


def _is_qlora(candidate: Candidate) -> bool:
    return candidate.method == "qlora"


_BATCH_PART = _count_or((ANY,), values.whole_number(1, MAX_BATCH, 4))

_DECLARED = (
    _choice("method", *METHODS, effect=_method_effect),
    Knob(name="micro_batch", read=_BATCH_PART, summary="divisors of the batch"),
    Knob(name="accumulation", read=_BATCH_PART, summary="divisors of the batch; fixes micro_batch"),
    _choice("checkpointing", "none", "reentrant", "non-reentrant", spellings=_OFF),
    Knob(
        name="checkpoint_layers",
        read=_count_or((ANY, "all"), values.whole_number(0, MAX_LAYERS, 8)),
        summary="all, or how many layers",
        applies=_checkpoints,
    ),
    _choice(
        "optim",
        *("adamw_torch_fused", "adamw_torch", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
        spellings={"paged_adamw": "paged_adamw_32bit", "adamw_8bit": "adamw_bnb_8bit"},
        effect=_numerics(lambda candidate: candidate.has_8bit_state, "8-bit optimizer state"),
    ),
    _choice("dtype", "fp32", "bf16", "fp16", spellings=_DTYPE_SPELLINGS, effect=_dtype_effect),
    _choice(
        "adapter_dtype",
        *("fp32", "bf16", "fp16"),
        spellings=_DTYPE_SPELLINGS,
        applies=lambda candidate: candidate.has_adapters,
        effect=_numerics(lambda candidate: candidate.adapter_dtype != "fp32", "adapters train in half precision"),
    ),
    _choice("autocast", "none", "bf16", "fp16", spellings=_DTYPE_SPELLINGS | _OFF, effect=_autocast_effect),
    Knob(
        name="lisa_layers",
        read=values.whole_number(1, MAX_LAYERS, 2),
        summary="how many layers LISA trains at a time",
        applies=lambda candidate: candidate.method in LISA_METHODS,
    ),
    Knob(name="upcast", read=values.boolean, summary="QLoRA: peft's fp32 preparation", applies=_is_qlora),
    Knob(
        name="double_quant",
        read=values.boolean,
        summary="QLoRA: nested quantization",
        applies=_is_qlora,
        effect=_numerics(lambda candidate: candidate.double_quant, "nested quantization"),
    ),
    _choice("attention", "sdpa", "sdpa-repeat", "eager", "flash_attention_2", spellings={"flash": "flash_attention_2"}),
    _choice("loss", "standard", "chunked"),
    _choice("parallel", "ddp", "fsdp", spellings={"fsdp2": "fsdp"}),
    _choice("kernels", "stock", "liger", is_extra=True),
    Knob(name="compile", read=values.boolean, summary="torch.compile", is_extra=True),
    Knob(
        name="offload", read=values.boolean, summary="checkpoints in host memory", applies=_checkpoints, is_extra=True
    ),
    _choice("allocator", "default", "expandable", is_extra=True),
)

KNOBS = {knob.name: knob for knob in _DECLARED}
SIZE_KNOBS = ("micro_batch", "accumulation", "checkpoint_layers")
RECIPE_KNOBS = tuple(name for name in KNOBS if name not in SIZE_KNOBS)
EXTRA_KNOBS = tuple(name for name, knob in KNOBS.items() if knob.is_extra)
