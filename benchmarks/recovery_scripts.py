"""A user's training script for each run of recovery.py, in stock transformers, peft and TRL. It sets no cap."""

import random
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import peft
import tiny
import torch
import transformers
from capped import QUIET
from recovery_cases import BATCH, WORKLOADS, Run

import autofit

LONGEST = {"cpu": 96, "cuda": 2048}
"""The tokens of the longest row that tuning sees."""
SHAPE = {"hidden_size": 32, "intermediate_size": 768, "num_hidden_layers": 3, "vocab_size": 1024, "head_dim": 16}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 8192, "use_cache": False}
"""Narrow, with a wide MLP, so that a step takes much memory for its arithmetic."""
_LENGTH_SHARES = (1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6)
_TIMES_LONGER = 3
_EVALUATION_BATCH, _EVALUATION_ROWS = 32, 40
_CLASSES = 3
_LEARNING = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 0.01, "max_grad_norm": 1000}
"""Clipping, or a small epsilon, would hide a gradient of the wrong size. The latter also magnifies rounding."""


class WeighsClasses(transformers.Trainer):
    """Its mean is over the weights of the batch's labels, so no split of the batch has the same gradient."""

    def compute_loss(self, model: Any, inputs: dict, return_outputs: bool = False, num_items_in_batch: Any = None):
        labels = torch.nn.functional.pad(inputs.pop("labels")[:, 1:], (0, 1), value=-100)
        outputs = model(**inputs)
        weights = torch.linspace(1, 4, outputs.logits.shape[-1], device=labels.device)
        loss = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), weight=weights)
        return (loss, outputs) if return_outputs else loss


class DropsTokens(transformers.Trainer):
    """Its step draws random numbers and writes to its batch, so a repeat must begin as the first attempt did."""

    def training_step(self, model: Any, inputs: dict, num_items_in_batch: Any = None) -> torch.Tensor:
        ids = inputs["input_ids"]
        ids.masked_fill_(torch.rand(ids.shape, device=ids.device) < 0.1, 3)
        return super().training_step(model, inputs, num_items_in_batch)


class _Thaw(transformers.TrainerCallback):
    """Only the top layer and what follows it train, until this step."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._frozen: list[torch.nn.Parameter] = []

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        layers = [each for each in model.modules() if isinstance(each, transformers.GradientCheckpointingLayer)]
        first_of_the_top = next(layers[-1].parameters())
        for weight in model.parameters():
            if weight is first_of_the_top:
                break
            if weight.requires_grad:
                self._frozen.append(weight.requires_grad_(False))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step + 1 == self._step:
            for weight in self._frozen:
                weight.requires_grad_(True)


class KeptPredictions:
    """A `compute_metrics` that keeps what it is given, in its order."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []

    def __call__(self, prediction: transformers.EvalPrediction) -> dict[str, float]:
        for outputs in (prediction.predictions, prediction.label_ids):
            self.arrays += outputs if isinstance(outputs, tuple) else [outputs]
        return {}


def _a_few_logits(logits: Any, labels: torch.Tensor | None) -> torch.Tensor:
    """Keep the collected predictions small. They are zero at padding, where the logits mean nothing."""
    if isinstance(logits, tuple):
        logits = logits[0]
    if logits.ndim == 3 and labels.shape == logits.shape[:2]:
        return logits[..., :2] * (labels != -100).unsqueeze(-1)
    return logits[..., :2].clone()


def save_base_model(folder: Path) -> None:
    """Save what QLoRA loads, and what a search for two ranks reads."""
    tiny.model(**SHAPE).save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")


def texts_of(run: Run, device: str, batches: int, longer_batch: int | None = None) -> list[dict[str, str]]:
    """Every batch has the same lengths, in an order of its own, so that peaks hold from one run to another."""
    workload = WORKLOADS[run.workload]
    draw = random.Random(f"{run.seed}:{batches}")
    has_pairs = workload.trainer in ("dpo", "reward")

    def words(count: int) -> str:
        return "".join(f"w{draw.randrange(300)} " for _ in range(count))

    rows = []
    for batch in range(batches):
        longest = LONGEST[device] * (_TIMES_LONGER if batch == longer_batch else 1)
        if has_pairs:
            longest //= 2
        preamble = words(longest // 3)
        for share in draw.sample(_LENGTH_SHARES, BATCH):
            prompt = preamble if workload.knobs.get("share_prefixes") else words(longest // 3)
            rest = int(share * longest) - longest // 3 - 1
            if has_pairs:
                rows.append({"prompt": prompt, "chosen": words(rest), "rejected": words(rest * 2 // 3)})
            else:
                rows.append({"prompt": prompt, "completion": words(rest)})
    return rows


def build(run: Run, device: str, folder: Path, **fields: object) -> transformers.Trainer:
    """Return the untuned script, with the run's surprise in its rows, callbacks or evaluation."""
    workload = WORKLOADS[run.workload]
    usual = {"output_dir": str(folder / "output"), "use_cpu": device == "cpu", "seed": run.seed, "max_steps": run.steps}
    usual |= {"logging_strategy": "steps", "logging_steps": 1, "train_sampling_strategy": "sequential"}
    usual |= {"per_device_train_batch_size": workload.micro_batch, "gradient_checkpointing": False, "bf16": False}
    usual["gradient_accumulation_steps"] = BATCH // workload.micro_batch

    longer_batch = run.step - 1 if run.surprise == "longer rows" else None
    texts = {"train_dataset": texts_of(run, device, run.steps * workload.processes, longer_batch)}
    if run.surprise == "large evaluation":
        texts["eval_dataset"] = texts_of(run, device, _EVALUATION_ROWS // BATCH)
        usual["per_device_eval_batch_size"] = _EVALUATION_BATCH

    trainer = _trainer(workload.trainer, _model(run, device, folder), texts, QUIET | _LEARNING | usual | fields)
    trainer.remove_callback(transformers.PrinterCallback)
    if workload.method == "lisa":
        trainer.add_callback(autofit.LisaCallback(layers=2, interval=1))
    if run.surprise == "layers thaw":
        trainer.add_callback(_Thaw(run.step))
    if run.surprise == "large evaluation":
        trainer.compute_metrics = KeptPredictions()
        trainer.preprocess_logits_for_metrics = _a_few_logits
        trainer.add_callback(_EvaluateAfter(run.step))
    return trainer


class _EvaluateAfter(transformers.TrainerCallback):
    def __init__(self, step: int) -> None:
        self._step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate = state.global_step == self._step


def _model(run: Run, device: str, folder: Path) -> torch.nn.Module:
    workload = WORKLOADS[run.workload]
    transformers.set_seed(run.seed)
    if workload.trainer in ("classifier", "reward"):
        model_type, labels = ("bert", _CLASSES) if workload.trainer == "classifier" else ("llama", 1)
        config = transformers.AutoConfig.for_model(**tiny.config(model_type, **SHAPE), num_labels=labels)
        return transformers.AutoModelForSequenceClassification.from_config(config)
    if workload.method == "qlora":
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "base", quantization_config=four_bits, device_map={"": device}
        )
        for module in model.modules():  # On some CPUs, bitsandbytes cannot train again after an evaluation.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**tiny.config(**SHAPE)))
    if workload.method in ("lora", "qlora"):
        return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    return model


def _trainer(kind: str, model: Any, texts: dict[str, list[dict]], fields: dict[str, Any]) -> transformers.Trainer:
    tokenizer = tiny.tokenizer()
    if kind in ("sft", "dpo", "reward"):
        import datasets
        import trl

        prefix = {"sft": "SFT", "dpo": "DPO", "reward": "Reward"}[kind]
        args = getattr(trl, f"{prefix}Config")(max_length=None, **fields)
        data = {name: datasets.Dataset.from_list(rows) for name, rows in texts.items()}
        return getattr(trl, f"{prefix}Trainer")(model, args=args, processing_class=tokenizer, **data)

    def tokenized(row: dict[str, str]) -> dict[str, Any]:
        ids = tokenizer(row["prompt"] + row["completion"])["input_ids"]
        return {"input_ids": ids, "labels": ids[0] % _CLASSES if kind == "classifier" else ids}

    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    if kind == "classifier":
        collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer_class = {"own-loss": WeighsClasses, "own-step": DropsTokens}.get(kind, transformers.Trainer)
    data = {name: list(map(tokenized, rows)) for name, rows in texts.items()}
    return trainer_class(model, transformers.TrainingArguments(**fields), collator, **data)
