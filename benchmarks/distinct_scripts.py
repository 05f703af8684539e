"""A user's training script for each case of distinct_tokens.py, in stock transformers, peft and TRL."""

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from unittest import mock

import peft
import tokenizers
import torch
import transformers
from distinct_cases import Case
from distinct_rows import IGNORED, TOKENS, Row
from whole_steps import QUIET
from work_floor import Floor, Tokens, count_tokens

import autofit

RANK, CLASSES = 16, 3
_PAD, _END = 0, 2
Step = list[list[Row]]
"""Micro-batches of rows."""


class Setting(NamedTuple):
    kind: str
    """A kind of peer, or `autofit`."""
    micro_batch: int
    checkpointed: int = 0
    """How many layers, from the bottom."""
    precomputes: bool = False
    run: str | None = None
    """The folder of the search whose winner is applied."""


class Meter(Protocol):
    def running(self) -> contextlib.AbstractContextManager[None]: ...


class Stopwatch:
    def __init__(self, device: str) -> None:
        self._device = device
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        began = self._now()
        yield
        self.seconds += self._now() - began

    def _now(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


class ClassWeightedTrainer(transformers.Trainer):
    """Its mean is over the weights of the batch's labels, so no split of the batch has the same gradient."""

    def compute_loss(self, model: Any, inputs: dict, return_outputs: bool = False, num_items_in_batch: Any = None):
        labels = inputs["labels"]
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        if labels.dim() == 2:  # Each position predicts the next token.
            labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        logits = outputs.logits.flatten(0, -2).float()
        weights = torch.linspace(1, 4, logits.shape[-1], device=logits.device)
        loss = torch.nn.functional.cross_entropy(logits, labels.flatten(), weight=weights)
        return (loss, outputs) if return_outputs else loss


class _CheckpointOnly(transformers.TrainerCallback):
    def __init__(self, layers: int) -> None:
        self._layers = layers

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        layers = [each for each in model.modules() if isinstance(each, transformers.GradientCheckpointingLayer)]
        for layer in layers[self._layers :]:
            layer.gradient_checkpointing = False


class _MeterTheStep(transformers.TrainerCallback):
    """From before the rows are fetched until the optimizer has stepped."""

    def __init__(self, meter: Meter, stack: contextlib.ExitStack) -> None:
        self._meter, self._stack = meter, stack

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._stack.enter_context(self._meter.running())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._stack.close()


@functools.cache
def _tokenizer() -> Any:
    """Reads a number as that id, so that DPOTrainer can tokenize pairs itself."""
    vocabulary = {"<pad>": _PAD, "<unk>": 1, "</s>": _END} | {str(token): token for token in range(3, TOKENS.stop)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>")


class Script:
    """Keeps models and their optimizers between steps. Each step has a new Trainer: two cannot live in one process."""

    def __init__(self, case: Case, config: dict[str, Any], device: str, folder: Path, context: Any = None) -> None:
        """`context` is that of a search for this case."""
        self.context = context
        self.case, self.device, self._folder = case, device, folder
        self._config = config | {"pad_token_id": _PAD, "eos_token_id": _END, "use_cache": False}
        self.layers: int = config["num_hidden_layers"]
        self._models: dict[object, torch.nn.Module] = {}
        self._optimizers: dict[object, torch.optim.Optimizer] = {}

    def toy(self) -> "Script":
        """Return this script with a model that takes next to no memory."""
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 1024}
        sizes |= {"model_type": self._config["model_type"], "num_attention_heads": 2, "num_key_value_heads": 1}
        return Script(self.case, sizes, self.device, self._folder)

    def tune(self, rows: list[Row], **settings: object) -> autofit.Result:
        """Tune the script as it is first written: the whole batch at once, with nothing checkpointed."""
        trainer = self._trainer(self._model(), Setting("autofit", self.case.batch), rows, num_train_epochs=1)
        return autofit.tune_trainer(trainer, **settings)

    def take(self, setting: Setting, step: Step, meter: Meter) -> None:
        """Take one optimizer step. The meter runs for it, and for any precomputing of its rows' reference."""
        # Checkpointing and autofit leave their marks on a model, so neither shares one with the plain settings.
        key = setting.run or bool(setting.checkpointed)
        if key not in self._models:
            self._models[key] = self._model()
        rows = [row for batch in step for row in batch]
        # The weights stay as they are, or DPOTrainer would take trained adapters for a reference of their own.
        fields = {"max_steps": 1, "learning_rate": 0.0, "train_sampling_strategy": "sequential"}
        with self._precomputing_metered(meter) as precomputed:
            trainer = self._trainer(self._models[key], setting, rows, gradient_accumulation_steps=len(step), **fields)
            if setting.run:
                autofit.load(setting.run).apply(trainer)
        if getattr(trainer.args, "precompute_ref_log_probs", False) and not precomputed:
            raise RuntimeError("The reference was precomputed where no meter saw it, so it would not be paid for.")
        if setting.kind == "batch_rebalance":  # Its micro-batches differ in size.
            loader = torch.utils.data.DataLoader(step, batch_size=None, collate_fn=trainer.data_collator)
            trainer.get_train_dataloader = lambda: loader
        trainer.optimizer = self._optimizers.get(key)
        with contextlib.ExitStack() as stack:
            trainer.add_callback(_MeterTheStep(meter, stack))
            trainer.train()
        self._optimizers[key] = trainer.optimizer.optimizer
        if not setting.run:  # Or each Trainer would wrap it in one more autocast.
            trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)

    def train_winner(self, setting: Setting, steps: list[Step]) -> bool:
        """Take these steps in one run, as a user would. Return whether none of them ran out of memory."""
        rows = [row for step in steps for batch in step for row in batch]
        trainer = self._trainer(self._model(), setting, rows, num_train_epochs=1, train_sampling_strategy="sequential")
        autofit.load(setting.run).apply(trainer)
        trainer.train()
        return "oom_recoveries" not in trainer.state.log_history[-1]

    def tokens(self, step: Step) -> Tokens:
        rows = [row for batch in step for row in batch]
        if self.case.loss == "dpo":
            rows = [_half_of(pair, side) for pair in rows for side in ("chosen", "rejected")]
        tokens = count_tokens(rows)
        if self.case.has_own_loss:  # It could read any token.
            return tokens._replace(read=tokens.distinct)
        return tokens

    def floor(self, step: Step) -> int:
        case, config = self.case, transformers.AutoConfig.for_model(**self._config)
        floor = Floor(
            config=config,
            outputs=CLASSES if case.loss == "classes" else config.vocab_size,
            rank=RANK if case.method == "lora" else None,
            trained_layers=case.top_layers or self.layers,
            head_trains=case.method == "full" or case.loss == "classes",
        )
        tokens = self.tokens(step)
        if case.loss == "dpo":
            return floor.of_a_gradient(tokens) + floor.of_a_reference(tokens)
        return floor.of_a_gradient(tokens)

    def _model(self) -> torch.nn.Module:
        case, config = self.case, transformers.AutoConfig.for_model(**self._config)
        auto, task = transformers.AutoModelForCausalLM, "CAUSAL_LM"
        if case.loss == "classes":
            auto, task = transformers.AutoModelForSequenceClassification, "SEQ_CLS"
            config.num_labels = CLASSES
        dtype = torch.bfloat16 if self.device == "cuda" and case.method == "lora" else torch.float32
        transformers.set_seed(0)
        with torch.device(self.device):
            model = auto.from_config(config, dtype=dtype, attn_implementation="sdpa")
        if case.method == "full":
            return model
        lowest = self.layers - (case.top_layers or self.layers)
        adapters = peft.LoraConfig(
            r=RANK,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
            layers_to_transform=list(range(lowest, self.layers)) if lowest else None,
            task_type=task,
        )
        return peft.get_peft_model(model, adapters)

    def _trainer(self, model: Any, setting: Setting, rows: list[Row], **fields: object) -> transformers.Trainer:
        fields |= QUIET | {
            "output_dir": str(self._folder / "output"),
            "per_device_train_batch_size": setting.micro_batch,
            "gradient_checkpointing": bool(setting.checkpointed),
            "optim": "adamw_torch_fused",
            "use_cpu": self.device == "cpu",
            "bf16": self.device == "cuda",
        }
        if self.case.loss == "dpo":
            trainer = _dpo_trainer(model, rows, precompute_ref_log_probs=setting.precomputes, **fields)
        else:
            collator = transformers.DataCollatorForSeq2Seq(_tokenizer())
            if setting.kind == "padding_free":
                collator = transformers.DataCollatorWithFlattening()
            if self.case.loss == "classes":
                collator = transformers.DataCollatorWithPadding(_tokenizer())
                rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"][-1] % CLASSES} for row in rows]
            trainer_class = ClassWeightedTrainer if self.case.has_own_loss else transformers.Trainer
            trainer = trainer_class(model, transformers.TrainingArguments(**fields), collator, rows)
        if 0 < setting.checkpointed < self.layers:
            trainer.add_callback(_CheckpointOnly(setting.checkpointed))
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    @contextlib.contextmanager
    def _precomputing_metered(self, meter: Meter) -> Iterator[list[object]]:
        """Yield a list that gets an item whenever DPOTrainer precomputes. A run of one epoch pays for all of that."""
        calls: list[object] = []
        if self.case.loss != "dpo":
            yield calls
            return

        def metered_loop(iterable: Iterable, **_: object) -> Iterator:
            calls.append(iterable)
            with meter.running():
                yield from iterable

        # Its progress bar spans the passes, and not the fixed cost of a cache file, which a real run pays only once.
        with mock.patch("trl.trainer.dpo_trainer.tqdm", metered_loop):
            yield calls


def _dpo_trainer(model: Any, pairs: list[Row], **fields: object) -> transformers.Trainer:
    import datasets
    import trl

    texts = [{part: "".join(f"{token} " for token in ids) for part, ids in pair.items()} for pair in pairs]
    args = trl.DPOConfig(max_length=None, **fields)
    return trl.DPOTrainer(
        model, args=args, train_dataset=datasets.Dataset.from_list(texts), processing_class=_tokenizer()
    )


def _half_of(pair: Row, side: str) -> Row:
    answer = [*pair[side], _END]
    return {"input_ids": pair["prompt"] + answer, "labels": [IGNORED] * len(pair["prompt"]) + answer}
