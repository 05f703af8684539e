"""What the user says of a workload: how each key is read, its default, and its line in `--help`."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from autofit import values
from autofit.spec.columns import read_columns
from autofit.spec.source import read_tokenizer
from autofit.spec.tasks import TASKS
from autofit.spec.trainer_kinds import TrainerKind, kind_for, read_objective

MAX_TOKENS = 2**22
MAX_BATCH = 2**16
MAX_DEVICES = 1024


class Key(NamedTuple):
    read: values.Reader
    summary: str


def key(read: values.Reader, summary: str, default: object = None) -> Any:
    """Declare a field that the user can set, with its line in `--help`."""
    field: Any = Field(default)
    field.metadata.append(Key(read, summary))
    return field


class WorkloadSettings(BaseModel):
    """What the user says of a workload. None stands for a default that depends on the model."""

    model_config = ConfigDict(frozen=True)

    model: str = key(values.text, "catalogue name, hub id, or a folder with a config.json", "")
    revision: str | None = key(values.text, "branch, tag or commit of a hub model")
    trust_remote_code: bool = key(values.boolean, "run the model's own code (false)", False)
    seq: int = key(
        values.whole_number(2, MAX_TOKENS, 2048), "sequence length: 8192, 8k, 2k,8k or max; data is cut to it", 0
    )
    target_seq: int | None = key(
        values.whole_number(1, MAX_TOKENS, 256), "target tokens (as seq); grpo: longest completion"
    )
    effective_batch: int = key(values.whole_number(1, MAX_BATCH, 32), "sequences per step; also batch (32)", 32)
    task: str | None = key(values.one_of(*TASKS), "causal-lm, seq2seq, classification, masked-lm")
    objective: str = key(read_objective, "sft; dpo or reward, on pairs; grpo, on prompts (sft)", "sft")
    tokenizer: str | None = key(read_tokenizer, "a folder or a hub id, for data (the model's own)")
    columns: tuple[str, ...] = key(read_columns, "of the data: prompt:question,completion:answer,ignore:notes", ())
    assistant_only: bool = key(values.boolean, "learn only the assistant's turns (false)", False)
    images: int | None = key(values.whole_number(1, 1024, 1), "for plan: images in a row, within seq (none)")
    image_size: tuple[int, int] | None = key(values.image_size, "for plan: pixels, as 896 or 1024x768 (the model's)")
    num_labels: int | None = key(values.whole_number(1, 10**6, 2), "classes, for classification")
    trainer: str = key(values.one_of("transformers", "trl"), "transformers, or trl for SFTTrainer", "transformers")
    packing: bool = key(values.boolean, "trl: several rows to a sequence (false)", False)
    padding_free: bool = key(values.boolean, "trl: a batch's rows end to end (false)", False)
    lora_r: int = key(values.whole_number(1, 4096, 16), "adapter rank (16)", 16)
    lora_alpha: float = key(values.number_below(10**5, 32), "adapter scale (32)", 32)
    lora_dropout: float = key(values.number_below(1, 0.05), "adapter dropout (0)", 0.0)
    lora_targets: tuple[str, ...] = key(values.names, "module names (all-linear)", ("all-linear",))
    modules_to_save: tuple[str, ...] = key(values.names, "modules trained in full beside adapters", ())
    use_dora: bool = key(values.boolean, "DoRA: adapters learn a magnitude too (false)", False)
    load_in_8bit: bool = key(values.boolean, "QLoRA on 8-bit weights, in place of 4-bit ones (false)", False)
    quantize_experts: bool = key(values.boolean, "QLoRA: quantize fused experts too (true)", True)
    unfrozen_parameters: tuple[str, ...] = key(
        values.patterns, "method=full: patterns of the names that train (all)", ()
    )
    lisa_interval: int = key(values.whole_number(1, 10**6, 20), "steps between LISA's draws (20)", 20)
    rows: int | None = key(values.row_count, "rows in an epoch, for the run's time: 50k (the data's)")
    epochs: float | None = key(values.positive_number(10**4, 3), "for the run's time (1, or your trainer's)")
    processes: int = key(values.whole_number(1, MAX_DEVICES, 2), "devices to train on; plan compares 1,2,4 (1)", 1)
    seed: int = key(values.whole_number(0, 2**32 - 1, 0), "for random weights, data and tpe (0)", 0)
    num_generations: int | None = key(values.whole_number(2, MAX_BATCH, 8), "grpo: completions of each prompt (8)")
    generation_batch_size: int | None = key(
        values.whole_number(2, MAX_BATCH, 64), "grpo: completions made for several steps (as batch)"
    )
    beta: float | None = key(values.number_below(10**3, 0.04), "grpo: above 0, a reference scores too (0)")
    pads_rows: bool = False
    """A config's framework pads even a row that is alone in its batch, as axolotl and LLaMA-Factory do."""
    packs_without_mask: bool = False
    """A config's framework tells packed rows apart by their positions, as axolotl does on a GPU."""
    adapts_experts: bool = True
    """Whether all-linear reaches fused experts, as peft's does for some models. A framework's own list does not."""
    targets_leaves: bool = False
    """Whether peft gets the linear maps' last names, as in axolotl. They may match experts, whatever the dropout."""
    whole_logits: bool = False
    """A config's framework holds more logits than the trials' trainer would. See techniques/whole_logits.py."""
    keeps_dropout: bool = False
    """A config's trainer for pairs leaves dropout on, where TRL's turn it off."""
    upcasts_trained: bool = False
    """Whether `modules_to_save` train under autocast in fp32, as in LLaMA-Factory."""
    use_rslora: bool = False
    """A config scales its adapters by the square root of their rank."""

    @property
    def trainer_kind(self) -> TrainerKind:
        return kind_for(self.objective, self.trainer)

    @property
    def has_reference(self) -> bool:
        """Whether a frozen model scores each row too: always in some trainers, and in GRPO's with a KL penalty."""
        return self.trainer_kind.has_reference or bool(self.beta)

    @property
    def completions_made_together(self) -> int:
        """The completions that one process generates before it trains on any of them."""
        return (self.generation_batch_size or self.effective_batch) // self.processes
