"""Every setting that is not a knob: how it is read, its default, and its line in `--help`."""

from dataclasses import dataclass, field, fields
from typing import Any

from autofit.workload import values
from autofit.workload.gpus import Gpu, read_gpus
from autofit.workload.values import Reader, Share

MAX_TOKENS = 2**22
MAX_BATCH = 2**16
MAX_DEVICES = 1024
ASSUMED_BATCH = 32
TASKS = ("causal-lm", "seq2seq", "classification", "masked-lm")


def _key(read: Reader, summary: str, default: object = None) -> Any:
    return field(default=default, metadata={"read": read, "summary": summary})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked for. None stands for a default that depends on the model or the device."""

    model: str = _key(values.text, "catalogue name, hub id, or a folder with a config.json")
    revision: str | None = _key(values.text, "branch, tag or commit of a hub model")
    trust_remote_code: bool = _key(values.boolean, "run the model's own code (false)", False)
    seq: int = _key(values.whole_number(2, MAX_TOKENS, 2048), "tokens in a sequence, 8192 or 8k; data is cut to it")
    target_seq: int | None = _key(values.whole_number(1, MAX_TOKENS, 256), "target tokens, for seq2seq (as seq)")
    effective_batch: int | None = _key(values.whole_number(1, MAX_BATCH, 32), "sequences per step; also batch (32)")
    task: str | None = _key(values.one_of(*TASKS), "causal-lm, seq2seq, classification, masked-lm")
    num_labels: int | None = _key(values.whole_number(1, 10**6, 2), "classes, for classification")
    data: object = _key(values.data_source, "a file, a folder or a hub id (full-length random rows)")
    eval_data: object = _key(values.data_source, "the same, for the evaluation")
    subset: str | None = _key(values.text, "of a hub data set")
    split: str | None = _key(values.text, "of the data (train)")
    trainer: str = _key(values.one_of("transformers", "trl"), "transformers, or trl for SFTTrainer", "transformers")
    packing: bool = _key(values.boolean, "trl: several rows to a sequence (false)", False)
    padding_free: bool = _key(values.boolean, "trl: a batch's rows end to end (false)", False)
    from_config: str | None = _key(values.text, "an axolotl, LLaMA-Factory, TRL or transformers file")
    lora_r: int = _key(values.whole_number(1, 4096, 16), "adapter rank (16)", 16)
    lora_alpha: float = _key(values.number_below(10**5, 32), "adapter scale (32)", 32)
    lora_dropout: float = _key(values.number_below(1, 0.05), "adapter dropout (0)", 0.0)
    lora_targets: tuple[str, ...] = _key(values.names, "module names (all-linear)", ("all-linear",))
    modules_to_save: tuple[str, ...] = _key(values.names, "modules trained in full beside adapters", ())
    lisa_interval: int = _key(values.whole_number(1, 10**6, 20), "steps between LISA's draws (20)", 20)

    device: str = _key(values.device_name, "auto, cuda, cuda:N, cpu", "auto")
    gpu: tuple[Gpu, ...] = _key(read_gpus, "for plan: cards such as rtx-4090,h100 (common ones)", ())
    memory: int | None = _key(values.size, "24GiB, 24GB, 600MiB (what is free now)")
    headroom: Share | int = _key(values.share_or_size, "memory kept unused: a share or a size (5%)", Share(0.05))
    processes: int = _key(values.whole_number(1, MAX_DEVICES, 2), "devices that the training runs on (1)", 1)
    allow_spill: bool = _key(values.boolean, "leave paged state out of the budget (false)", False)

    strategy: str = _key(values.text, "auto, full, lisa, lora, qlora, or a YAML file", "auto")
    prefer: str = _key(values.one_of("speed", "quality"), "speed, or quality: least change to learning", "speed")
    sampler: str = _key(values.one_of("guided", "grid", "tpe"), "guided, grid, tpe", "guided")
    time: float | None = _key(values.duration, "limit on the search: 90s, none (5m on a GPU)")
    trials: int | None = _key(values.whole_number(1, 10**6, 12), "limit on the number of screens")
    frontier_trials: int = _key(values.whole_number(0, 1000, 6), "extra screens below the budget (0)", 0)
    weights: str = _key(values.one_of("auto", "real", "random"), "auto (real if on disk), real, random", "auto")
    out: str | None = _key(values.text, "the run's folder; the same command resumes it")
    workers: int = _key(values.whole_number(1, MAX_DEVICES, 2), "trials side by side, on devices of their own (1)", 1)
    cluster: str | None = _key(values.text, "a Ray address: HOST:6379, ray://HOST:10001, auto")
    seed: int = _key(values.whole_number(0, 2**32 - 1, 0), "for random weights, data and tpe (0)", 0)

    pads_rows: bool = False
    """Not a key: a config's framework decides it."""

    def budget_within(self, memory_bytes: int) -> int:
        """Memory less headroom."""
        if isinstance(self.headroom, Share):
            return int(memory_bytes * (1 - self.headroom.fraction))
        if self.headroom >= memory_bytes:
            given = values.format_bytes(self.headroom).replace(" ", "")
            values.refuse("headroom", given, f"leaves nothing of {values.format_bytes(memory_bytes)}. Try headroom=5%.")
        return memory_bytes - self.headroom


READERS: dict[str, Reader] = {key.name: key.metadata["read"] for key in fields(Settings) if key.metadata}
SUMMARIES: dict[str, str] = {key.name: key.metadata["summary"] for key in fields(Settings) if key.metadata}
