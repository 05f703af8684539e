"""What every framework's config has in common: how it is read, what it can say, and how it says it."""

import abc
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from autofit.configs.common.learning_keys import LearningKeys
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.devices.types import CUDA, DeviceType
from autofit.records.trust import is_trusted, may_keep_trust
from autofit.spec.keys import WorkloadSettings
from autofit.spec.knobs import KNOBS, Candidate, Choices
from autofit.spec.knobs.checkpointing import checkpoint_stride
from autofit.spec.lengths import DataFacts
from autofit.spec.trainer_kinds import TrainerKind, kind_for
from autofit.spec.workload import Workload

TORCH_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
LORA_SETTINGS = ("lora_r", "lora_alpha", "lora_dropout", "lora_targets", "modules_to_save", "use_dora")
FLASH = "flash_attention_2"
ALL_LINEAR = ("all-linear",)
LIGER_MODELS = (
    *("llama", "mistral", "mixtral", "gemma", "gemma2", "gemma3", "gemma3_text", "glm4", "granite", "olmo2", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5"),
)
"""The model types to which both axolotl and LLaMA-Factory give Liger's fused loss. For others they only warn."""

LOADERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}
TOKENS_FILE = "data-00000-of-00001.arrow"
"""The file that holds the rows, in a folder that the `datasets` library has saved."""

Groups = dict[str, Changes]
"""The keys that say each of autofit's settings and knobs."""


def loader_of(source: str) -> str | None:
    """Return the name by which the `datasets` library reads this file. None for a folder or a hub id."""
    if not os.path.isabs(source):
        return None
    return LOADERS.get(Path(source.lower().removesuffix(".gz")).suffix)


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a file's meaning depends on. The defaults serve until the model and the device are known."""

    config: dict[str, Any] = field(default_factory=dict)
    saved_dtype: str = "bf16"
    layers: int = 0
    has_uniform_layers: bool = True
    supports_bf16: bool = True
    has_renamed_checkpointing: bool = False
    device: DeviceType = CUDA
    processes: int = 1
    objective: str | None = None
    """The objective that the user named, or that was read. None leaves it to the file."""
    is_sharded: bool = False
    quantizes_experts: bool = False
    kept: Choices = field(default_factory=dict)
    """Values that the file has, or that stand in for those. It can say them by staying as it is."""
    limits: Choices = field(default_factory=dict)
    """The only values that a knob can have beside the file's other keys."""

    @classmethod
    def of(cls, workload: Workload, **rest: Any) -> "Context":
        # Every model of the catalogue is published in half precision.
        saved = KNOBS["dtype"].read("the model's dtype", workload.saved_dtype or "bf16")
        return cls(
            config=workload.config,
            saved_dtype=saved,
            has_uniform_layers=workload.has_uniform_layers,
            processes=workload.processes,
            objective=workload.objective,
            quantizes_experts=workload.quantize_experts,
            **rest,
        )

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config

    @property
    def has_experts(self) -> bool:
        counts = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
        return any(map(self.text_config.get, counts))

    @property
    def implied_kind(self) -> TrainerKind:
        """The kind of trainer that the objective implies, whatever the framework. For sft, it is the stock Trainer."""
        return kind_for(self.objective or "sft")

    def has_knob(self, name: str) -> bool:
        return KNOBS[name].exists(WorkloadSettings(objective=self.objective or "sft", processes=self.processes))

    def has_liger_loss(self, model_types: Collection[str] = LIGER_MODELS) -> bool:
        return not self.config or self.config.get("model_type") in model_types

    def loaded_as_saved(self, autocast: str) -> str:
        """Return the dtype of weights that load as they were saved.

        Weights of one half precision, under autocast to the other, are measured as that other.
        """
        return autocast if self.saved_dtype != "fp32" and autocast != "none" else self.saved_dtype


def learns_every_turn(workload: Workload) -> bool:
    """Whether the search read conversations, and learned the user's turns as well as the assistant's."""
    is_chat = workload.data is not None and workload.data.shape in ("messages", "sharegpt")
    return is_chat and not workload.assistant_only


class Precision(NamedTuple):
    """Knobs that a framework ties together."""

    autocast: str
    dtype: str
    adapter_dtype: str | None = None
    upcast: bool | None = None

    @classmethod
    def of(cls, candidate: Candidate) -> "Precision":
        return cls(*(getattr(candidate, knob) for knob in cls._fields))

    def sharded(self) -> "Precision":
        """Return the precision under FSDP. With autocast, accelerate turns the weights that train to fp32."""
        if self.autocast == "none":
            return self
        return self._replace(adapter_dtype="fp32") if self.adapter_dtype else self._replace(dtype="fp32")

    def knobs(self) -> dict[str, Any]:
        return {knob: value for knob, value in self._asdict().items() if value is not None}


class NamedData(NamedTuple):
    source: str
    subset: str | None = None
    split: str | None = None
    obstacle: str | None = None
    """Why autofit cannot make the rows that the framework would."""

    def is_same_as(self, measured: "NamedData", working_folder: str) -> bool:
        """Whether a search read this data. It makes a path absolute, where a file's starts from `working_folder`."""
        path = os.path.abspath(os.path.join(working_folder, os.path.expanduser(self.source)))
        is_same_part = (measured.subset, measured.split or "train") == (self.subset, self.split or "train")
        return measured.source in (self.source, path) and is_same_part


@dataclass(kw_only=True)
class Parsed:
    """What a file says, in autofit's terms."""

    settings: dict[str, Any]
    own: Candidate
    """The candidate that the file itself describes."""
    data: NamedData | None = None
    eval_batch: int | None = None
    """The batch for evaluation, or None if the file evaluates nothing."""
    row_multiple: int = 1
    """The framework pads rows to a multiple of this."""
    fills_rows: bool = False
    """Whether the framework pads every row to the full length."""
    kept: list[str] = field(default_factory=list)
    """Knobs that other keys of the file rely on, so they are searched only when named."""
    limits: Choices = field(default_factory=dict)
    """The only values that a knob can have beside the file's other keys."""
    keeps_split: str | None = None
    """Why another micro-batch would change what is learned, if it would."""
    unclear: list[str] = field(default_factory=list)
    """Settings that an export writes out, because the framework would not read them from this file as autofit did."""
    fsdp_notes: list[str] = field(default_factory=list)
    """Notes that hold while the file keeps its FSDP."""
    low_memory_loss: str | None = None
    """The name of the framework's own low-memory loss, for which loss=chunked stands."""
    notes: list[str] = field(default_factory=list)

    def loss_notes(self, candidate: Candidate) -> list[str]:
        if not (self.low_memory_loss and candidate.loss == "chunked"):
            return []
        return [
            f"loss=chunked stands in for {self.low_memory_loss}. Neither holds all the logits; their chunks differ, "
            "so it may need a little less memory, or more."
        ]


class ObjectiveKeys:
    """What one format reads and writes for one objective, beside the keys that all its files have.

    The defaults add nothing, as for most supervised training. A format lists its own in `objectives`.
    """

    switches: ClassVar[Changes] = {}
    """The keys that turn a file to this objective. None takes a key out."""
    is_judged_at_full_length: ClassVar[bool] = False
    """Whether the data is read only for its speed, because the framework's template may make its rows longer."""

    def finish_reading(self, parsed: Parsed, keys: Keys) -> None:
        """Add what this objective's keys say to what was read of the others."""

    def write(self, candidate: Candidate) -> Groups:
        """Return this objective's keys. Those under `objective` go only into a new file."""
        return {}

    def write_workload(self, workload: Workload) -> Groups:
        """Return the keys of the settings that only this objective has."""
        return {}


class ConfigFormat(abc.ABC):
    """One framework's config: how it is read, what it can say, and how it is written."""

    name: ClassVar[str]
    title: ClassVar[str]
    trainer: ClassVar[str] = "transformers"
    """The `trainer` setting that measures its supervised training."""
    task: ClassVar[str | None] = "causal-lm"
    objectives: ClassVar[Mapping[str, ObjectiveKeys]] = {"sft": ObjectiveKeys()}
    model_key: ClassVar[str] = "model_name_or_path"
    revision_keys: ClassVar[tuple[str, ...]] = ("model_revision",)
    data_keys: ClassVar[str] = ""
    eval_batch_key: ClassVar[str] = "per_device_eval_batch_size"
    precompute_batch_key: ClassVar[str | None] = None
    """The key for the batch at which a reference is precomputed. Without it, that is the micro-batch."""
    reads_rows_as_autofit: ClassVar[bool] = False
    """Whether it makes the same tokens as autofit of data in the standard columns."""
    has_use_cpu: ClassVar[bool] = True
    has_ddp_keys: ClassVar[bool] = True
    has_checkpoint_stride: ClassVar[bool] = False
    row_multiple: ClassVar[int] = 1
    """The framework always pads rows to a multiple of this."""
    pads_rows: ClassVar[bool] = False
    """Whether it pads even a row that is alone in its batch, and packs rows for the stock Trainer."""
    fsdp_needs_switch: ClassVar[bool] = True
    methods: ClassVar[tuple[str, ...]] = ("full", "lora", "qlora")
    writes: ClassVar[tuple[str, ...]] = (
        *("method", "lisa_layers", "micro_batch", "accumulation", "checkpointing", "checkpoint_layers", "optim"),
        *("double_quant", "attention", "parallel", "compile", *Precision._fields),
    )
    """The knobs that it has keys for, or that follow from those. Any other is held at its stock value."""
    own_loop: ClassVar[str] = (
        "builds on it, with its own patches and versions, and multiplies the batch by the number of GPUs."
    )
    why_not_lisa: ClassVar[str] = ""
    launching: ClassVar[str] = ""
    """How it comes to run on several processes, where that is not by torchrun."""
    processes_key: ClassVar[str | None] = None
    """The key for the number of processes. Without it, the framework starts one for each GPU."""
    learning_keys: ClassVar[LearningKeys]
    unmodelled: ClassVar[str]
    """A pattern of the keys that change memory, and are not measured."""
    irrelevant: ClassVar[str]
    """A pattern of the keys that do not change memory."""

    @abc.abstractmethod
    def read(self, keys: Keys, context: Context) -> Parsed: ...

    @abc.abstractmethod
    def own_precisions(self, method: str, attention: str, context: Context) -> list[Precision]: ...

    @abc.abstractmethod
    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        """Return the keys that say each setting. `keys` is the file so far, whose choice among synonyms is kept."""

    def objective_keys(self, workload: Workload) -> ObjectiveKeys:
        return self.objectives[workload.objective]

    def trainer_kind(self, context: Context) -> TrainerKind:
        """Return the kind of trainer that measures this format's files, for the context's objective."""
        return kind_for(context.objective or "sft", self.trainer)

    def has_trainer_of(self, workload: Workload, context: Context) -> bool:
        """Say whether this format's files are measured in the kind of trainer that the workload has."""
        return self.trainer_kind(context) is workload.trainer_kind

    def reads_objective(self, objective: str) -> bool:
        return objective in self.objectives

    def trainer_and_task(self, context: Context) -> dict[str, str | None]:
        """Return the `trainer` and `task` settings that measure its files. None leaves the task open."""
        kind = self.trainer_kind(context)
        return {"trainer": kind.trainer, "task": kind.task or self.task}

    def trainer_settings(self, workload: Workload) -> dict[str, Any]:
        """Return the settings that a search without a file needs, to run in this framework's trainer."""
        return {}

    def default_fsdp_version(self, keys: Keys) -> int:
        """Return the version of FSDP for a file that names none."""
        return 2

    def precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        options = self.own_precisions(method, attention, context)
        return list(dict.fromkeys(each.sharded() if context.is_sharded else each for each in options))

    def allocator(self, context: Context) -> str:
        """Return the allocator that the framework's launcher chooses."""
        return "default"

    def limits(self, context: Context) -> Choices:
        """Return the values that it can say, for the knobs of which it cannot say all."""
        kind = context.implied_kind
        limits: Choices = {"method": self.methods}
        for name, knob in KNOBS.items():
            if name not in self.writes and context.has_knob(name):
                limits[name] = (knob.stock,)
        if "compile" in self.writes:
            limits["compile"] = (False, True)
        limits["attention"] = ("sdpa", FLASH, "eager")  # No framework has sdpa-repeat, which autofit adds.
        limits["checkpoint_layers"] = (0, *self._partial_depths(context), "all")
        # A winner that fits the default allocator fits expandable segments, which leave fewer gaps.
        limits["allocator"] = ("default", self.allocator(context))
        has_low_memory_loss = "loss" in self.writes and context.has_liger_loss() and kind.uses_model_loss
        limits["loss"] = ("standard", "chunked") if has_low_memory_loss else ("standard",)
        if kind.has_reference or kind.generates:  # A pass without a graph fails on offloaded checkpoints.
            limits["offload"] = (False,)

        for name, allowed in limits.items():
            limits[name] = tuple(dict.fromkeys((*allowed, *context.kept.get(name, ()))))
        return limits | {name: allowed for name, allowed in context.limits.items() if context.has_knob(name)}

    def _partial_depths(self, context: Context) -> list[int]:
        """Return the numbers of checkpointed layers, short of all, that every nth layer comes to."""
        if not self.has_checkpoint_stride:
            return []
        layers = context.layers
        return [
            depth
            for depth in range(1, layers)
            if math.ceil(layers / checkpoint_stride(depth, layers, context.has_uniform_layers)) == depth
        ]

    def limits_under(self, methods: Collection[object], context: Context) -> Choices:
        """Return more limits, which hold only where one of these methods may win."""
        return {}

    def cannot_say(
        self, workload: Workload, methods: Collection[object], context: Context, own: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the workload's settings that it has no keys for, each with the nearest value that it has.

        `own` are the settings of the file.
        """
        nearest: dict[str, Any] = {}
        if "qlora" in methods and workload.quantize_experts and context.has_experts:
            nearest["quantize_experts"] = False
        if "full" in methods and workload.unfrozen_parameters not in ((), own.get("unfrozen_parameters")):
            nearest["unfrozen_parameters"] = ()
        return nearest

    def differences(self, workload: Workload, candidate: Candidate, context: Context) -> list[str]:
        """Return notes on how the framework's loop differs from the one that was measured."""
        notes = [f"These figures are for {workload.trainer_kind.title}. {self.title} {self.own_loop}"]
        if self.allocator(context) == "expandable":
            in_trials = "So do the trials." if candidate.allocator == "expandable" else "The trials did not."
            notes.append(
                f"{self.title} turns on expandable segments, unless you set the allocator yourself. {in_trials}"
            )
        if "vision_config" in context.config:
            notes.append(
                f"The model also reads images. The trials train its language model alone; {self.title} needs more "
                "if it puts adapters on the towers, or gives them a dummy image."
            )
        return notes

    def reads_as(self, name: str, value: Any) -> Any:
        """Return what a setting comes back as, once it has been written."""
        return value

    def formatting_note(self) -> str:
        return f"The trials read the data as autofit formats it. Rows that {self.title} makes longer may not fit."

    def model_groups(self, workload: Workload, keys: Keys) -> Groups:
        trust: Changes = {}
        if is_trusted(workload):
            trust = {"trust_remote_code": True}
        elif keys.is_on("trust_remote_code") and not may_keep_trust(workload):
            trust = {"trust_remote_code": False}  # A saved run says which file is copied, and gives no trust.
        return {
            "model": {self.model_key: workload.location},
            "revision": {keys.first(*self.revision_keys): workload.revision},
            "trust_remote_code": trust,
        }

    def source_keys(self, data: DataFacts, keys: Keys) -> Changes | None:
        """Return the keys that name data in the standard columns, or None if it would read them in its own way."""
        return None

    def token_keys(self, folder: Path, keys: Keys) -> Changes | None:
        """Return the keys that train on saved tokens and labels as they are, or None if it has none."""
        return None

    def masking_keys(self, workload: Workload, keys: Keys, has_own_rows: bool) -> Changes | None:
        """Return the keys that say which turns of a conversation are learned, or None if it cannot say that.

        A file that `has_own_rows` keeps its own choice, unless the search had assistant_only.
        """
        return None if workload.assistant_only else {}

    def new_file_keys(self, workload: Workload, device: DeviceType) -> Changes:
        """Return what a new file needs beside the measured settings."""
        return {"output_dir": "trained", **device.trainer_arguments}

    def carried_over(self, own: Candidate, method: str) -> Precision:
        """Return what the file's precision keys come to under another method."""
        return Precision.of(own)

    def is_only_a_bound(self, precision: Precision) -> bool:
        """Whether the framework would train in another precision, which needs no more memory than this one."""
        return False

    def left_to_the_script(self, keys: Keys) -> tuple[str, ...]:
        """Return the settings and knobs that the user's own script decides, since the file does not."""
        return ()
