"""Which candidates are left out before any trial, and why."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from autofit.space.candidate import LISA_METHODS, Candidate
from autofit.space.estimate import computes_in_fp32, sdpa_keeps_scores
from autofit.space.host import host_problems
from autofit.workload.facts import Situation


@dataclass(frozen=True)
class Rule:
    reason: str
    breaks: Callable[[Candidate], object]
    unless_named: tuple[str, ...] = ()
    """Set when the candidate would run but is not worth a trial. Naming one of these knobs lifts the rule."""


def rules_for(situation: Situation, named: Collection[str]) -> list[Rule]:
    of_the_host = [Rule(reason, breaks) for reason, breaks in host_problems(situation)]
    if (script := situation.workload.script) is not None:
        return [*_script_rules(situation, script.fixed, named), *of_the_host]
    rules = [*_device_rules(situation), *_model_rules(situation), *_trainer_rules(situation), *_RULES_BETWEEN_KNOBS]
    rules += _parallel_rules(situation) if situation.workload.processes > 1 else ()
    return [rule for rule in rules if not any(knob in named for knob in rule.unless_named)] + of_the_host


def _precisions(candidate: Candidate) -> set[str | None]:
    return {candidate.dtype, candidate.adapter_dtype, candidate.autocast}


def _device_rules(situation: Situation) -> Iterator[Rule]:
    device = situation.device
    if device.kind == "cpu":
        yield Rule(
            "flash attention, Liger, offload and the expandable allocator need CUDA",
            lambda c: (
                c.attention == "flash_attention_2" or c.kernels == "liger" or c.offload or c.allocator == "expandable"
            ),
        )
        yield Rule("autocast=fp16 needs CUDA", lambda c: c.autocast == "fp16")
        yield Rule("paged optimizers do not page on a CPU", lambda c: c.is_paged, ("optim",))
        yield Rule("torch.compile takes minutes on a CPU", lambda c: c.compile, ("compile",))
    if device.supports_bf16:
        yield Rule(
            "fp16 gains nothing where bf16 works",
            lambda c: "fp16" in _precisions(c),
            ("dtype", "adapter_dtype", "autocast"),
        )
    else:
        yield Rule(f"{device.name} has no bf16; use fp16", lambda c: "bf16" in _precisions(c))
    if not device.has_flash_attention:
        reason = "flash_attention_2 needs the flash-attn package and an Ampere card or newer"
        yield Rule(reason, lambda c: c.attention == "flash_attention_2")
    if not device.has_liger:
        yield Rule("kernels=liger needs the liger-kernel package", lambda c: c.kernels == "liger")


def _model_rules(situation: Situation) -> Iterator[Rule]:
    model = situation.model
    yield Rule(
        "sdpa-repeat gains only with grouped keys, on a GPU in fp32 or one older than Ampere",
        lambda c: c.attention == "sdpa-repeat" and not sdpa_keeps_scores(c, situation),
        ("attention",),
    )
    for attention in sorted({"sdpa", "sdpa-repeat", "flash_attention_2"} - set(model.attention)):
        yield Rule(
            f"{model.architecture} has no attention={attention}",
            lambda c, missing=attention: c.attention == missing,  # type: ignore[misc]
        )
    if not model.can_checkpoint:
        yield Rule(f"{model.architecture} cannot checkpoint", lambda c: c.checkpointing != "none")
    if not model.can_chunk_loss:
        yield Rule(f"loss=chunked is not verified for {model.architecture}", lambda c: c.loss == "chunked")
    if model.adapter_problem:
        yield Rule(model.adapter_problem, lambda c: c.has_adapters)
    yield Rule(
        f"lisa_layers must be below the model's {len(model.layers)} layers",
        lambda c: c.lisa_layers is not None and c.lisa_layers >= len(model.layers),
    )
    if situation.device.kind == "cuda" and not situation.allow_spill:
        yield Rule(
            "paged_adamw_32bit saves nothing without allow_spill=true",
            lambda c: c.optim == "paged_adamw_32bit",
            ("optim",),
        )


def _trainer_rules(situation: Situation) -> Iterator[Rule]:
    if situation.workload.trainer == "trl":
        yield Rule("SFTTrainer brings its own chunked loss", lambda c: c.loss == "chunked")
        yield Rule("SFTTrainer has deprecated Liger", lambda c: c.kernels == "liger")
        yield Rule(
            "SFTTrainer casts QLoRA's adapters to bf16 under bf16 autocast",
            lambda c: c.method == "qlora" and c.autocast == "bf16" and c.adapter_dtype != "bf16",
        )


def _parallel_rules(situation: Situation) -> Iterator[Rule]:
    def sharded(reason: str, breaks: Callable[[Candidate], object], *unless_named: str) -> Rule:
        return Rule(reason, lambda c: c.parallel == "fsdp" and breaks(c), unless_named)

    yield Rule(
        "LISA changes which weights train, and DDP and FSDP settle that once, keeping gradients for all of them",
        lambda c: c.method in LISA_METHODS,
    )
    if situation.device.kind == "cpu":
        yield sharded("on CPUs, a stock Trainer runs DDP when asked for FSDP", lambda _: True, "parallel")
    yield sharded("FSDP leaves 4-bit weights whole on every rank", lambda c: c.method == "qlora")
    yield sharded("bitsandbytes' optimizers cannot update sharded weights", lambda c: "torch" not in c.optim)
    yield sharded("the chunked loss uses the head while FSDP has it sharded", lambda c: c.loss == "chunked")
    yield sharded("torch.compile is not measured under FSDP", lambda c: c.compile)
    yield sharded(
        "under autocast, FSDP keeps the weights that train in fp32",
        lambda c: c.autocast != "none" and c.trainable_dtype != "fp32",
    )


def _script_rules(situation: Situation, fixed: Mapping[str, object], named: Collection[str]) -> Iterator[Rule]:
    """What the user has is measured, however odd it is."""
    yield Rule(
        "the model stays as it is",
        lambda c: any(getattr(c, knob) != value for knob, value in fixed.items()),
    )
    if not situation.model.can_checkpoint:
        yield Rule(f"{situation.model.architecture} cannot checkpoint", lambda c: c.checkpointing != "none")
    if situation.device.kind == "cpu":
        yield Rule("offload needs CUDA", lambda c: c.offload)
    if "autocast" not in fixed and "autocast" not in named:
        unsafe = {"fp16"} if situation.device.supports_bf16 else {"fp16", "bf16"}
        yield Rule("this precision may not work here", lambda c: c.autocast in unsafe)


_RULES_BETWEEN_KNOBS = (
    Rule("bf16 and fp16 cannot be mixed", lambda c: {"bf16", "fp16"} <= _precisions(c)),
    Rule(
        "weights cannot train in fp16; keep them in fp32, with autocast=fp16",
        lambda c: c.trainable_dtype == "fp16",
    ),
    Rule(
        "fp16 weights without autocast=fp16 get no loss scaling",
        lambda c: c.dtype == "fp16" and c.autocast != "fp16",
        ("dtype", "autocast"),
    ),
    Rule(
        "bf16 adapters gain nothing on fp32 weights",
        lambda c: c.adapter_dtype == "bf16" and (c.dtype == "fp32" or c.upcast),
        ("adapter_dtype",),
    ),
    Rule("upcast changes nothing with dtype=fp32", lambda c: c.upcast and c.dtype == "fp32", ("upcast",)),
    Rule(
        "flash attention needs half precision",
        lambda c: c.attention == "flash_attention_2" and computes_in_fp32(c),
    ),
    Rule("Liger brings its own chunked loss", lambda c: c.kernels == "liger" and c.loss == "chunked"),
    Rule("each LISA draw would compile the model again", lambda c: c.compile and c.method in LISA_METHODS),
)
