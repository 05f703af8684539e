"""For the GPU check: a user's script, with its model on the card, rows of mixed length, and one line of tuning."""

from pathlib import Path
from unittest import mock

import capped
import tiny


def tuned(workload, device, memory_bytes: int, scratch: Path, is_sft: bool) -> dict:
    """Trainer with LoRA and a metric over whole logits, or SFTTrainer with QLoRA."""
    import datasets
    import torch
    import transformers

    import autofit
    from autofit.runner.local import LocalRunner
    from autofit.spec.knobs.candidate import Candidate
    from autofit.trainers.supervised import SupervisedBuilder

    cap, on_cuda, seq = capped.Cap(memory_bytes, device.kind, device.context_bytes), device.kind == "cuda", workload.seq
    knobs = {"method": "qlora", "double_quant": True} if is_sft else {"method": "lora"}
    candidate = Candidate(**knobs, adapter_dtype="fp32", dtype="bf16" if on_cuda else "fp32")
    model = SupervisedBuilder(workload=workload, candidate=candidate, device=device.kind, layers=0).model("random")
    lengths = [seq if row == 50 else seq // 32 + row * 7 % (seq // 8) for row in range(64)]
    rows = datasets.Dataset.from_list(tiny.token_rows(lengths))
    fields = capped.QUIET | {"per_device_train_batch_size": 32, "num_train_epochs": 1, "eval_strategy": "epoch"}
    fields |= {"output_dir": str(scratch / "out"), "bf16": on_cuda, "use_cpu": not on_cuda, "save_strategy": "epoch"}
    if is_sft:
        import trl

        args = trl.SFTConfig(**fields, max_length=seq, gradient_checkpointing=False)
        trainer = trl.SFTTrainer(model, args, None, rows, rows, tiny.tokenizer())
    else:
        args, collator = transformers.TrainingArguments(**fields), transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
        trainer = transformers.Trainer(
            model, args, collator, rows, rows.select(range(20)), compute_metrics=lambda _: {}
        )

    def checksums() -> list[float]:
        return [float(parameter.detach().sum(dtype=torch.float32)) for parameter in model.parameters()]

    allocated, measure, before = [], LocalRunner.measure, checksums()

    def watched(*arguments: object) -> object:
        allocated.append(torch.cuda.memory_allocated() if on_cuda else 0)
        return measure(*arguments)

    with mock.patch.object(LocalRunner, "measure", watched):
        result = autofit.tune_trainer(trainer, trials=4 if on_cuda else 2, out=scratch / "tuned")
    return {
        "weights_are_as_before": checksums() == before,
        "allocated_during_trials": max(allocated),
        "before_fitted": result.trials[0].fits,
        "trials": [trial.model_dump(mode="json", exclude_defaults=True) for trial in result.trials],
        "after": {name: value for name, value in cap.train(lambda: trainer).items() if name != "active"},
    }
