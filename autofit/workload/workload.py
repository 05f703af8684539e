"""What is trained. A saved run holds one, and it is all that the builder needs beside a candidate."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from autofit.errors import BadInput
from autofit.workload.lengths import DataFacts
from autofit.workload.settings import ASSUMED_BATCH, Settings
from autofit.workload.source import catalogue, find_model


class ScriptFacts(BaseModel):
    """Of a run that tuned the user's own model and arguments."""

    model_config = ConfigDict(frozen=True, extra="allow")

    trainer_class: str
    evaluates: bool = False
    saves: bool = False
    splitting: str = "exact"
    """Whether the micro-batch leaves the gradient as it is: exact, corrected (by tune_trainer), or inexact."""
    evaluation_batch: int = 8
    fixed: dict[str, Any] = {}
    """The knobs that tuning cannot change."""


class Workload(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    model: str
    """As the user named it."""
    location: str = ""
    """The hub id or absolute folder that holds the real weights."""
    revision: str | None = None
    trust_remote_code: bool = False
    weights: str = "random"
    """What the trials loaded: real or random."""
    task: str | None = None
    """None until a worker has looked at the model."""
    num_labels: int | None = None
    seq: int
    target_seq: int | None = None
    effective_batch: int = ASSUMED_BATCH
    processes: int = 1
    lora_r: int = 16
    lora_alpha: float = 32
    lora_dropout: float = 0.0
    lora_targets: tuple[str, ...] = ("all-linear",)
    modules_to_save: tuple[str, ...] = ()
    lisa_interval: int = 20
    seed: int = 0
    trainer: str = "transformers"
    packing: bool = False
    padding_free: bool = False
    pads_rows: bool = False
    """The framework pads even a row that is alone in its batch, as axolotl and LLaMA-Factory do."""
    data: DataFacts | None = None
    eval_data: DataFacts | None = None
    script: ScriptFacts | None = None
    config: dict[str, Any] = {}
    """The model's config.json."""

    @property
    def has_uniform_layers(self) -> bool:
        return self.task != "seq2seq" and not self.config.get("is_encoder_decoder")

    @property
    def saved_dtype(self) -> str | None:
        """What `from_pretrained` loads unless told otherwise. Unknown for a catalogue entry."""
        is_catalogued = self.model.lower() in catalogue()
        return self.config.get("dtype") or self.config.get("torch_dtype") or (None if is_catalogued else "float32")

    @property
    def process_batch(self) -> int:
        """One process's rows in a step."""
        return self.effective_batch // self.processes

    @property
    def tokens_per_step(self) -> int:
        """Less the padding."""
        if self.data:
            return round(self.effective_batch * self.data.tokens_per_row)
        return self.effective_batch * (self.seq + (self.target_seq or 0))

    @property
    def trains_on_its_data(self) -> bool:
        """Whether `result.trainer()` can read the data again. A scan makes up the labels of other tasks."""
        return bool(self.data and self.data.source and self.task in ("causal-lm", "seq2seq") and not self.script)

    @property
    def sft_fields(self) -> dict[str, Any]:
        """Of TRL's SFTConfig."""
        return {"max_length": self.seq, "packing": self.packing, "padding_free": self.padding_free}

    def needs_mask(self, micro_batch: int) -> bool:
        """Rows of unequal length do, in one batch. So does a row that a framework has padded or packed."""
        return micro_batch > 1 or self.pads_rows or (self.packing and self.trainer != "trl")

    def typical_share(self, micro_batch: int) -> float:
        """A typical batch's positions, padding included, over those of full-length rows."""
        positions = self.data.padded_per_row.get(micro_batch) if self.data else None
        return positions / (self.seq + (self.target_seq or 0)) if positions else 1.0

    def of_one_process(self) -> "Workload":
        """On full-length rows, as it is traced."""
        return self.model_copy(update={"effective_batch": self.process_batch, "processes": 1, "data": None})

    def at_its_longest(self) -> "Workload":
        """With the lengths of the data's longest rows, in place of the limits that they were truncated to."""
        if self.data is None:
            return self
        if self.data.judged_at:
            return self.model_copy(update={"seq": self.data.judged_at})
        targets = self.data.targets.longest if self.data.targets else self.target_seq
        longest = self.seq if self.data.is_packed else self.data.inputs.longest
        return self.model_copy(update={"seq": max(longest, 2), "target_seq": targets})


def resolve_workload(settings: Settings) -> Workload:
    """Find the model's configuration, and decide between real and random weights. Loads no weights."""
    source = find_model(settings.model, settings.revision)
    if settings.weights == "real" and source.is_folder and not source.weights_on_disk:
        raise BadInput(f"weights=real, but {source.location} holds no weights. Add them, or use weights=random.")
    real = settings.weights == "real" or (settings.weights == "auto" and source.weights_on_disk)
    given = {key: value for key, value in vars(settings).items() if key in Workload.model_fields and value is not None}
    given |= {"data": None, "eval_data": None}  # Until they have been scanned.
    given |= {"location": source.location, "config": source.config, "weights": "real" if real else "random"}
    return Workload(**given)
