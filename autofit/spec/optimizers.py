"""Every optimizer that `optim` can name: what it needs, where it works, and whether it learns as AdamW does.

The size of its state is not here. probing/optimizers.py learns that by running it.
"""

import importlib.util
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

STOCK = "adamw_torch_fused"
UNFUSED = "adamw_torch"
EIGHT_BIT = "adamw_bnb_8bit"
SPELLINGS = {"paged_adamw": "paged_adamw_32bit", "adamw_8bit": EIGHT_BIT}

SMALLEST_PAGED = 100_000
"""bitsandbytes keeps the state of a weight with fewer elements in torch's allocator."""


class Package(NamedTuple):
    name: str
    module: str
    installing: str = ""
    """How to install it, where pip cannot."""

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


_BITSANDBYTES = Package("bitsandbytes", "bitsandbytes")
_TORCHAO = Package("torchao", "torchao")
_SCHEDULE_FREE = Package("schedulefree", "schedulefree")
_TORCHDISTX = Package("torchdistx", "torchdistx", "from github.com/pytorch/torchdistx")


@dataclass(frozen=True)
class Optimizer:
    name: str
    label: str
    algorithm: str = "AdamW"
    """Any other learns differently, and the result says so."""
    meaning: str = ""
    """What it does, for someone who meets its label for the first time."""
    is_searched: bool = False
    """Otherwise it is tried only when it is named."""

    # How it is built.
    package: Package | None = None
    factory: str = ""
    """The function, as `module:name`, that replaces `get_optimizer_cls_and_kwargs` if Trainer lacks it."""

    # How it keeps and updates its state.
    bits: int | None = None
    """The size of each entry of its state, if that is quantized."""
    is_paged: bool = False
    is_fused: bool = False
    """One kernel updates all the weights."""

    # Where it works.
    can_shard: bool = False
    """It can update the weights that FSDP has sharded."""
    can_drop_state: bool = True
    """It makes a weight's state when that first has a gradient, and can lose it again. LISA needs both."""
    can_spill: bool = True
    """All of its paged state comes through the hook that lets a trial share a few buffers."""
    steps_in_backward: bool = False
    refusal: str = ""
    """Why it cannot be named, and what to do instead. It follows "optim=NAME"."""

    @property
    def is_adamw(self) -> bool:
        return self.algorithm == "AdamW"

    @property
    def is_bitsandbytes(self) -> bool:
        return self.package == _BITSANDBYTES

    @property
    def updates_in_one_kernel(self) -> bool:
        """Whether a card updates each weight in one pass, with no temporaries. torchao compiles such a kernel."""
        return self.is_fused or self.package in (_BITSANDBYTES, _TORCHAO)

    def obstacle(self) -> str | None:
        """Return why it cannot be measured here and what to do, in words that follow "optim=NAME", or None."""
        if self.refusal:
            return self.refusal
        if self.package and not self.package.is_installed:
            how = self.package.installing or f"with `pip install {self.package.name}`"
            return f"needs the {self.package.name} package. Install it {how}"
        return None

    def option_that_resizes(self, optim_args: object) -> str | None:
        """Return the option among Trainer's `optim_args` that may change the size of the state, if there is one."""
        if self.is_searched:  # Trainer passes these none of its options.
            return None
        found = re.search(r"momentum|centered|\w*kahan\w*|\w+_dtype|block_size", str(optim_args or ""))
        return found[0] if found else None


def _of_bitsandbytes(name: str, algorithm: str, *, is_searched: bool = False) -> Optimizer:
    """Declare one of bitsandbytes' optimizers. Trainer reads from its name whether it is paged or in 8 bits."""
    optimizer = Optimizer(name, algorithm, algorithm, package=_BITSANDBYTES, is_searched=is_searched)
    if "8bit" in name:
        meaning = "its state takes a quarter of fp32's memory"
        optimizer = replace(optimizer, bits=8, label=f"8-bit {optimizer.label}", meaning=meaning)
    if "paged" in name:
        meaning = "its state can move to host memory"
        optimizer = replace(optimizer, is_paged=True, label=f"paged {optimizer.label}", meaning=meaning)
    if optimizer.is_paged and algorithm == "AdEMAMix":
        # It allocates its two momenta together, in a paged buffer that nothing can share or hand on.
        optimizer = replace(optimizer, can_drop_state=False, can_spill=False)
    return optimizer


def _schedule_free(name: str, base: str) -> Optimizer:
    """Declare a schedule-free optimizer. Its state holds part of the trained weights, so that cannot be dropped."""
    algorithm = f"schedule-free {base}"
    return Optimizer(name, algorithm, algorithm, package=_SCHEDULE_FREE, can_drop_state=False)


def _for_other_hardware(name: str, hardware: str) -> Optimizer:
    return Optimizer(
        name, name, refusal=f"is for {hardware}, and autofit measures CUDA cards and CPUs. Use optim={STOCK}"
    )


def _low_rank(name: str, algorithm: str) -> Optimizer:
    refusal = (
        "needs optim_target_modules, which is not a setting of autofit's. Set both in your own TrainingArguments, "
        "and call autofit.tune without optim="
    )
    return Optimizer(name, name, algorithm, refusal=refusal)


def _in_backward(name: str, algorithm: str) -> Optimizer:
    refusal = (
        "updates each weight during backward, so it cannot accumulate gradients, and a smaller micro-batch would "
        "change the batch. For little state, use optim=adafactor"
    )
    return Optimizer(name, name, algorithm, steps_in_backward=True, refusal=refusal)


_DECLARED = (
    Optimizer(STOCK, "fused AdamW", is_searched=True, is_fused=True, can_shard=True),
    Optimizer(UNFUSED, "AdamW", is_searched=True, can_shard=True),
    _of_bitsandbytes(EIGHT_BIT, "AdamW", is_searched=True),
    _of_bitsandbytes("paged_adamw_8bit", "AdamW", is_searched=True),
    _of_bitsandbytes("paged_adamw_32bit", "AdamW", is_searched=True),
    Optimizer("adafactor", "Adafactor", "Adafactor", meaning="it keeps only a row and a column for each matrix"),
    Optimizer(
        "muon",
        "Muon",
        "Muon",
        meaning="orthogonalized momentum for the layers' matrices, and AdamW for the rest",
        factory="autofit.techniques.muon:muon_for",
    ),
    Optimizer("sgd", "SGD", "SGD", meaning="it keeps no state", can_shard=True),
    Optimizer("adagrad", "Adagrad", "Adagrad", can_shard=True, can_drop_state=False),
    Optimizer("rmsprop", "RMSprop", "RMSprop", can_shard=True),
    _of_bitsandbytes("rmsprop_bnb", "RMSprop"),
    _of_bitsandbytes("rmsprop_bnb_32bit", "RMSprop"),
    _of_bitsandbytes("rmsprop_bnb_8bit", "RMSprop"),
    _of_bitsandbytes("lion_32bit", "Lion"),
    _of_bitsandbytes("lion_8bit", "Lion"),
    _of_bitsandbytes("paged_lion_32bit", "Lion"),
    _of_bitsandbytes("paged_lion_8bit", "Lion"),
    _of_bitsandbytes("ademamix", "AdEMAMix"),
    _of_bitsandbytes("ademamix_8bit", "AdEMAMix"),
    _of_bitsandbytes("paged_ademamix_32bit", "AdEMAMix"),
    _of_bitsandbytes("paged_ademamix_8bit", "AdEMAMix"),
    Optimizer("adamw_torch_8bit", "torchao's 8-bit AdamW", package=_TORCHAO, bits=8),
    Optimizer("adamw_torch_4bit", "torchao's 4-bit AdamW", package=_TORCHAO, bits=4),
    Optimizer("adamw_anyprecision", "AnyPrecision AdamW", package=_TORCHDISTX),
    Optimizer("stable_adamw", "StableAdamW", "StableAdamW", package=Package("torch-optimi", "optimi")),
    Optimizer(
        "grokadamw",
        "GrokAdamW",
        "GrokAdamW",
        meaning="its state stays in host memory",
        package=Package("grokadamw", "grokadamw"),
        can_drop_state=False,
    ),
    _schedule_free("schedule_free_adamw", "AdamW"),
    _schedule_free("schedule_free_radam", "RAdam"),
    _schedule_free("schedule_free_sgd", "SGD"),
    _for_other_hardware("adamw_torch_xla", "XLA devices"),
    _for_other_hardware("adamw_torch_npu_fused", "Ascend NPUs"),
    _low_rank("galore_adamw", "GaLore"),
    _low_rank("galore_adamw_8bit", "GaLore"),
    _low_rank("galore_adafactor", "GaLore"),
    _low_rank("apollo_adamw", "APOLLO"),
    _in_backward("galore_adamw_layerwise", "GaLore"),
    _in_backward("galore_adamw_8bit_layerwise", "GaLore"),
    _in_backward("galore_adafactor_layerwise", "GaLore"),
    _in_backward("apollo_adamw_layerwise", "APOLLO"),
    _in_backward("lomo", "LOMO"),
    _in_backward("adalomo", "AdaLomo"),
)
OPTIMIZERS = {optimizer.name: optimizer for optimizer in _DECLARED}
SEARCHED = tuple(optimizer.name for optimizer in _DECLARED if optimizer.is_searched)

_OF_OTHER_FRAMEWORKS = {
    **dict.fromkeys(("ao_adamw_8bit", "ao_adamw_4bit", "ao_adamw_fp8"), EIGHT_BIT),
    **dict.fromkeys(("muon", "adam_mini", "adamw_hf", "adamw_apex_fused", "galore", "apollo", "badam"), STOCK),
}
"""What a config's framework builds by itself, each with the nearest optimizer whose state is no smaller."""


def optimizer_named(name: str) -> Optimizer:
    """Return the optimizer. An undeclared one, from a newer Trainer or a saved run, counts as unlike AdamW."""
    return OPTIMIZERS.get(SPELLINGS.get(name, name)) or Optimizer(name, label=name, algorithm=name)


def names_in_trainer() -> list[str]:
    """Return the names that the installed Trainer knows. They are read from its source, since importing it is slow."""
    package = importlib.util.find_spec("transformers")
    if package is None or package.origin is None:
        return []
    try:
        source = Path(package.origin).with_name("training_args.py").read_text(encoding="utf-8")
    except OSError:
        return []
    enumeration = source.partition("\nclass OptimizerNames(")[2].partition("\n\n\n")[0]
    return re.findall(r'^    [A-Z0-9_]+ = "(\w+)"', enumeration, re.MULTILINE)


def stand_in_for(name: str) -> str | None:
    """Return what trials run in place of a config's optimizer that they cannot run, if anything can take its place."""
    if optimizer_named(name).package == _TORCHAO and not _TORCHAO.is_installed:
        return EIGHT_BIT
    return _OF_OTHER_FRAMEWORKS.get(name)
