"""What the trials run in place of a value that autofit lacks, or that cannot run here."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from autofit.configs.format import FLASH, ConfigFormat, Context, Precision
from autofit.configs.reading.limits import nearest_precision
from autofit.configs.text.keys import FLASH_LIKE
from autofit.devices.types import DeviceFacts
from autofit.spec.facts import ModelFacts
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.knob import Value
from autofit.spec.optimizers import STOCK, stand_in_for
from autofit.spec.workload import Workload

_MORE = "It needs at least as much memory."
_ALIKE = "It needs about as much memory, and may need less."


class StandIn(NamedTuple):
    knob: str
    value: Value
    why: str
    """The note for the user. {asked} stands for the file's value, and {instead} for a clause on the stand-in."""
    is_kept: bool = True
    """Whether an export keeps the file's own value. It does not where that cannot run on this device."""

    def note(self, asked: Value) -> str:
        return self.why.format(asked=asked, instead=f"{self.knob}={str(self.value).lower()} stands in.")


def stand_ins_for(
    own: Candidate, workload: Workload, model: ModelFacts, device: DeviceFacts, parallel: str | None
) -> Iterator[StandIn]:
    yield from _attention(own, workload, model, device)
    if own.kernels == "liger" and not ("liger-kernel" in device.packages and device.type.supports("triton")):
        why = "The file asks for Liger, which autofit cannot use here, so {instead} " + _MORE
        yield StandIn("kernels", "stock", why, is_kept=device.type.supports("triton"))
    is_sharded = parallel == "fsdp"
    yield from _optimizer(own, is_sharded)
    if own.loss == "chunked" and (is_sharded or not model.can_chunk_loss):
        where = "under FSDP" if is_sharded else "for this model"
        yield StandIn("loss", "standard", f"autofit has no low-memory loss {where}, so {{instead}} {_MORE}")
    if own.autocast == "float16":
        why = "autofit does not train fp16 weights with no loss scaling, so {instead} Its tensors are no smaller."
        yield StandIn("autocast", "bf16", why)
    if own.compile and is_sharded:
        yield StandIn("compile", False, "torch.compile is not measured under FSDP, so {instead} " + _ALIKE)


def parallel_stand_in(methods: Collection[Value], workload: Workload, device: DeviceFacts) -> StandIn | None:
    """Return DDP in place of a file's FSDP, or None if FSDP can be measured."""
    kind = workload.trainer_kind
    if ("parallel", "fsdp") in kind.ruled_out():
        return _unsharded(f"a model that trains on {kind.row_noun}s")
    if "qlora" in methods:
        return _unsharded("quantized weights")
    if not device.type.supports("fsdp"):
        return StandIn("parallel", "ddp", "On CPUs, Trainer runs DDP when asked for FSDP, so {instead}")
    return None


def _unsharded(what: str) -> StandIn:
    why = (
        f"autofit cannot shard {what}, so {{instead}} Each rank then holds the whole model. "
        "FSDP needs less, and may fit where no trial does."
    )
    return StandIn("parallel", "ddp", why)


def with_stand_ins(own: Candidate, knobs: dict[str, Value], format: ConfigFormat, context: Context) -> Candidate:
    """Return the candidate with these knobs. Its precision follows, where the framework or FSDP ties it to them."""
    changed = own.with_knobs(**knobs)
    may_change_precision = "attention" in knobs or "autocast" in knobs or context.is_sharded
    if own.method not in format.methods or not may_change_precision:
        return changed
    options = format.precisions(changed.method, changed.attention, context)
    alike = [option for option in options if option.autocast == changed.autocast]
    if not alike:
        return changed
    wanted = Precision.of(own)
    if own.dtype == own.autocast:
        wanted = wanted._replace(dtype=changed.autocast)
    return changed.with_knobs(**nearest_precision(alike, wanted)._asdict())


def _optimizer(own: Candidate, is_sharded: bool) -> Iterator[StandIn]:
    optimizer = own.optimizer
    other = stand_in_for(own.optim)
    if is_sharded and (other or (optimizer.is_adamw and not optimizer.can_shard)):
        yield StandIn("optim", STOCK, "autofit cannot shard {asked}, so {instead} " + _MORE)
    elif other:
        cause = "autofit does not run {asked} as the framework does"
        if optimizer.package:
            cause = f"{{asked}} needs {optimizer.package.name}, which is not installed"
        yield StandIn("optim", other, cause + ", so {instead} Its state is at least as large, and its step may differ.")


def _attention(own: Candidate, workload: Workload, model: ModelFacts, device: DeviceFacts) -> Iterator[StandIn]:
    plain = "sdpa" if "sdpa" in model.attention else "eager"
    # Packed rows get keys and values repeated for each head: from axolotl's kernel or, on an older card, for the mask.
    repeats = device.has_flash or (own.attention == "sdpa" and not device.fuses_grouped_attention(in_fp32=False))
    if workload.packs_without_mask and repeats and "sdpa-repeat" in model.attention:
        plain = "sdpa-repeat"
    can_flash = device.has_flash and FLASH in model.attention
    has_flash = can_flash and "flash-attn" in device.packages
    if own.attention == FLASH and not has_flash:
        why = "The file asks for flash attention, which cannot run here, so {instead} " + _MORE
        yield StandIn("attention", plain, why, is_kept=can_flash)
    elif FLASH_LIKE.fullmatch(own.attention):
        uses_flash = has_flash and not own.computes_in_fp32
        why = "autofit does not run {asked}, so {instead} " + (_ALIKE if uses_flash else _MORE)
        yield StandIn("attention", FLASH if uses_flash else plain, why)
    elif own.attention == "sdpa" and plain == "sdpa-repeat":
        yield StandIn("attention", plain, "axolotl repeats the keys of packed rows, so {instead} " + _ALIKE)
    elif own.attention == "sdpa" and plain == "eager":
        yield StandIn("attention", plain, "This model has no sdpa, so {instead}", is_kept=False)
