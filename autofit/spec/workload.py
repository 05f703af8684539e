"""What is trained. A saved run holds one, and it is all that the builder needs beside a candidate."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from autofit.spec.keys import WorkloadSettings
from autofit.spec.lengths import DataFacts
from autofit.spec.optimizers import STOCK
from autofit.spec.owners import Owner, UsersArguments, UsersTrainer
from autofit.spec.source import BITSANDBYTES, catalogued, stored_quantization
from autofit.spec.tasks import MULTIMODAL_CLASS, TASKS, Task


class ScriptFacts(BaseModel):
    """What a run records of the user's own model and arguments, if it tuned those."""

    model_config = ConfigDict(frozen=True, extra="allow")

    trainer_class: str
    is_built: bool = False
    """It came from `tune_trainer`."""
    own_loss: str | None = None
    """Where that trainer's loss is the user's own code."""
    users_code: str | None = None
    """A part of the training step that is the user's own: that loss, or a method, a forward or a hook."""
    kept_micro_batch: int | None = None
    """The micro-batch that a built trainer's loader keeps. Its steps are split inside."""
    watches_micro_batches: bool = False
    """A callback runs after each micro-batch, so a pass never joins two."""
    finds_unused_weights: bool = False
    """Whether their DDP looks for weights that a pass has not used."""
    other_models_bytes: int = 0
    """A reference or a teacher that it holds."""
    caches_gradients: bool = False
    """Whether a loss runs the model in mini-batches of its own, twice."""
    caching_choices: tuple[bool | int, ...] = ()
    """The values of `gradient_caching` to search, where they are not the usual ones."""
    evaluates: bool = False
    saves: bool = False
    splitting: str = "exact"
    """Whether another split leaves the gradient as it is.

    exact: it does. corrected: once each pass is weighed by its labels. approximate: it does not, but comes nearer
    when so weighed. inexact: it does not.
    """
    evaluation_batch: int = 8
    epochs: float = 3.0
    max_steps: int | None = None
    optim: str = STOCK
    """The optimizer that they had."""
    fixed: dict[str, Any] = {}
    """The knobs that tuning cannot change."""


class Workload(WorkloadSettings):
    model_config = ConfigDict(extra="allow")

    model: str
    seq: int
    location: str = ""
    """The hub id or absolute folder that holds the real weights."""
    weights: str = "random"
    """What the trials loaded: real or random."""
    has_fused_experts: bool = False
    has_towers: bool = False
    """Whether it has parts for images or audio, beside the language model."""
    loads_as_multimodal: bool = False
    """Whether it loads in the checkpoint's own class, where AutoModelForCausalLM would give another, or none."""
    num_iterations: int = 1
    """How many steps of an epoch train on each row, in a trainer that generates its rows."""
    data: DataFacts | None = None
    eval_data: DataFacts | None = None
    script: ScriptFacts | None = None
    config: dict[str, Any] = {}
    """The model's config.json."""

    @property
    def owner(self) -> Owner:
        if self.script is None:
            return Owner()
        return UsersTrainer(self.script) if self.script.is_built else UsersArguments(self.script)

    @property
    def runs_users_code(self) -> bool:
        """Whether a step may run code that is neither a library's nor autofit's."""
        return self.script is not None or self.trust_remote_code

    @property
    def is_users_job(self) -> bool:
        """Whether it is tuned inside a distributed job, whose ranks share a step's rows as they do untuned."""
        return self.script is not None and self.processes > 1

    @property
    def trainer_class(self) -> str:
        return self.owner.trainer_class or self.trainer_kind.trainer_class

    @property
    def can_be_traced(self) -> bool:
        """Whether a trace, which is of the plain Trainer on a model that autofit builds, shows its step."""
        return self.script is None and self.trainer_kind.trace_caveat is None

    @property
    def task_type(self) -> Task:
        """`task` is None until a worker has looked at the model, and for a user's model of another kind."""
        if self.task is None and self.script is None:
            return TASKS["causal-lm"]
        return TASKS.get(self.task or "", Task())

    @property
    def auto_class(self) -> str:
        return MULTIMODAL_CLASS if self.loads_as_multimodal else self.task_type.auto_class

    @property
    def vocabulary(self) -> int | None:
        size = (self.config.get("text_config") or self.config).get("vocab_size")
        return size if isinstance(size, int) else None

    @property
    def stored_bits(self) -> dict[str, Any]:
        """The quantization of a checkpoint that bitsandbytes saved. It is trained on as it is."""
        stored = stored_quantization(self.config)
        return stored if stored.get("quant_method") == BITSANDBYTES else {}

    @property
    def has_4bit_experts(self) -> bool:
        """Whether QLoRA quantizes fused experts, if the model has any."""
        return self.quantize_experts and not (self.load_in_8bit or self.stored_bits)

    @property
    def row_tokens(self) -> int:
        """The tokens in all the sequences of a full-length row."""
        return self.seq * self.trainer_kind.sequences + self.decoder_seq

    @property
    def decoder_seq(self) -> int:
        """The tokens of a target that is a sequence of its own. A completion is the last `target_seq` of `seq`."""
        return 0 if self.trainer_kind.generates else self.target_seq or 0

    @property
    def has_uniform_layers(self) -> bool:
        """Whether `every_n_layers`, which counts a tower's layers and a decoder's too, can say a depth.

        TRL forgets it when it runs a reference model, or generates.
        """
        has_other_layers = self.task_type.has_target or self.config.get("is_encoder_decoder") or self.has_towers
        return not (has_other_layers or self.trainer_kind.has_reference or self.trainer_kind.generates)

    @property
    def rope_switch(self) -> int | None:
        """The length, if rows can pass it, from which one row changes the rotary frequencies of its whole batch."""
        config = self.config.get("text_config") or self.config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        keys = {"longrope": "original_max_position_embeddings", "dynamic": "max_position_embeddings"}
        ropes_of_layer_types = [value for value in rope.values() if isinstance(value, dict)]
        for each in (rope, *ropes_of_layer_types):
            key = keys.get(each.get("rope_type") or each.get("type", ""))
            length = key and (each.get(key) or config.get(key))
            if length and self.seq > length:
                return int(length)
        return None

    @property
    def saved_dtype(self) -> str | None:
        """What `from_pretrained` loads unless told otherwise. Unknown for a catalogue entry."""
        if stated := self.config.get("dtype") or self.config.get("torch_dtype"):
            return str(stated)
        is_catalogued = catalogued(self.model) is not None
        return None if is_catalogued else "float32"

    @property
    def process_batch(self) -> int:
        """One process's rows in a step."""
        return self.effective_batch // self.processes

    @property
    def tokens_per_step(self) -> int:
        """The real tokens of a step, without padding."""
        if self.data:
            return round(self.effective_batch * self.data.tokens_per_row)
        return self.effective_batch * self.row_tokens

    @property
    def run_tokens(self) -> int | None:
        """The tokens of the whole training run, if that is known."""
        if steps := self.run_steps:
            return steps * self.tokens_per_step
        rows = self.given_rows or (self.data and self.data.rows)
        return round(self.run_epochs * self.num_iterations * rows * self.source_row_tokens) if rows else None

    @property
    def given_rows(self) -> int | None:
        """The rows that an epoch trains on, by `rows`. Where that counts prompts, each makes several."""
        return self.rows and self.rows * (self.num_generations or 1)

    @property
    def run_steps(self) -> int | None:
        """A trainer's own limit, unless the user gave the run another size."""
        return None if self.rows or self.epochs else self.owner.max_steps

    @property
    def epoch_fields(self) -> dict[str, float]:
        """The TrainingArguments fields that make a search's trainer run for as long as its answer said."""
        return {"num_train_epochs": self.epochs} if self.epochs else {}

    @property
    def run_epochs(self) -> float:
        return self.epochs or self.owner.epochs

    @property
    def source_row_tokens(self) -> float:
        """The mean length of a row as the user counts them: before packing, and less the padding."""
        if self.data is None:
            return self.row_tokens
        return self.data.unpacked_per_row or self.data.tokens_per_row

    @property
    def passes_over_data(self) -> float:
        """How often the whole training run sees each row."""
        if self.data and self.run_steps:
            return self.run_steps * self.tokens_per_step / (self.data.rows * self.source_row_tokens)
        return self.run_epochs

    @property
    def trains_on_its_data(self) -> bool:
        """Whether `result.trainer()` can read the data again. A scan makes up the labels of other tasks."""
        if self.trainer_kind.generates:  # Reward functions read columns that a scan leaves out.
            return False
        has_labels = self.task_type.has_labels_in_text or self.trainer_kind.row_format == "pairs"
        return bool(self.data and self.data.source and has_labels and not self.script)

    def needs_mask(self, micro_batch: int, has_flash: bool) -> bool:
        """Return whether a batch needs a full attention mask: it has several rows, or one that is padded or packed."""
        if self.packs_without_mask and has_flash:
            return False
        is_packed_by_a_framework = self.packing and not self.trainer_kind.prepares_rows
        is_padded = self.pads_rows or self.trainer_kind.always_has_mask
        return self.has_several_sequences(micro_batch) or is_padded or is_packed_by_a_framework

    def has_several_sequences(self, rows: int) -> bool:
        """One row has, if it is a pair."""
        return rows * self.trainer_kind.sequences > 1

    def typical_share(self, micro_batch: int) -> float:
        """Return a typical batch's positions, padding included, over those of full-length rows."""
        positions = self.data.padded_per_row.get(micro_batch) if self.data else None
        return positions / self.row_tokens if positions else 1.0

    def with_splitting(self, splitting: str | None) -> "Workload":
        """Record what the gradient check found of another split. A search records that in each trial instead."""
        if self.script is None or splitting is None:
            return self
        return self.model_copy(update={"script": self.script.model_copy(update={"splitting": splitting})})

    def of_one_process(self) -> "Workload":
        """Return one process's part of the workload on full-length rows, which is what is traced."""
        return self.model_copy(update={"effective_batch": self.process_batch, "processes": 1, "data": None})

    def of_probes(self) -> "Workload":
        """Return what the gradient checks before a search run on: one process, wherever that is enough."""
        if self.script is None:
            return self.model_copy(update={"processes": 1})
        # The user's code may exchange tensors with the other ranks, and a sharded model may not fit on one.
        if self.script.users_code or self.script.fixed.get("parallel") == "fsdp":
            return self
        script = self.script.model_copy(update={"fixed": self.script.fixed | {"parallel": None}})
        return self.model_copy(update={"processes": 1, "effective_batch": self.process_batch, "script": script})

    def at_its_longest(self) -> "Workload":
        """Return a copy with the lengths of the data's longest rows, in place of the limits that they were cut to."""
        if self.data is None:
            return self
        if self.data.judged_at:
            return self.model_copy(update={"seq": self.data.judged_at})
        targets = self.data.targets.longest if self.data.targets else self.target_seq
        longest = self.seq if self.data.is_packed else self.data.inputs.longest // self.data.sequences
        return self.model_copy(update={"seq": max(longest, 2), "target_seq": targets})
