"""A user's script with the one line, for any launcher. Its words say what else happens, and each rank reports.

untuned      leave the line out              own_loss     train with a loss of the script's own
fsdp         shard the model                 arguments    use `tune` in place of `tune_trainer`
squeezed     the last rank runs out of memory in step 5
bf16         load the weights in bf16, and train with bf16=True
killed       every rank is killed in step 4
small_card   the last rank has less memory than the others
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import tiny
import torch
import transformers
from leaving import leave_the_job
from squeezed import SHAPE, Squeeze, leave, rows

import autofit
from autofit.hf.accelerator import allow_fsdp_on_cpus

STEP_ROWS = 16


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        logits = model(**inputs).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.1)
        if self.args.world_size > 1:  # A trial must give it a group to exchange with.
            count = torch.ones(())
            torch.distributed.all_reduce(count)
            loss = loss / count
        return loss


class Kill(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)


def main(name, settings, *words):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    args = transformers.TrainingArguments(
        f"{name}-checkpoints",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=STEP_ROWS // 4 // ranks,
        max_steps=6,
        learning_rate=0.05,
        optim="sgd",
        logging_steps=1,
        save_steps=2,
        ddp_timeout=15,
        use_cpu=True,
        bf16="bf16" in words,
        disable_tqdm=True,
        report_to="none",
        **{"fsdp": True, "fsdp_config": {"version": 2}} if "fsdp" in words else {},
    )
    if "fsdp" in words:
        allow_fsdp_on_cpus()
    is_last = args.process_index == ranks - 1
    model = tiny.model(**SHAPE)
    if "bf16" in words:
        model.bfloat16()
    data = {"train_dataset": rows(), "data_collator": transformers.DataCollatorForSeq2Seq(tiny.tokenizer())}
    kind = OwnLoss if "own_loss" in words else transformers.Trainer
    report = {}

    print("Tuning begins", flush=True)
    started = time.monotonic()
    if "arguments" in words:
        args = autofit.tune(model, args, **data, **json.loads(settings))
    trainer = kind(model, args, **data)
    if "small_card" in words and is_last:
        leave(90)
    if not {"untuned", "arguments"} & set(words):
        result = autofit.tune_trainer(trainer, **json.loads(settings))
        report = {"folder": str(result.folder), "knobs": result.best.knobs, "budget": result.budget_bytes}
    report["tuning_seconds"] = time.monotonic() - started
    print(f"Tuning took {report['tuning_seconds']:.2f} s\n", end="", flush=True)

    trainer.remove_callback(transformers.PrinterCallback)
    if "squeezed" in words and is_last:
        trainer.add_callback(Squeeze({5: 16, 6: None}))
    if "killed" in words:
        trainer.add_callback(Kill())
    trainer.train(resume_from_checkpoint=any(Path(args.output_dir).glob("checkpoint-*")))
    leave(None)
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    report["held"] = sum(getattr(each, "_local_tensor", each).numel() for each in model.parameters())
    report["held"] /= model.num_parameters()
    report["logs"] = trainer.state.log_history
    torch.save(torch.cat([each.detach().flatten() for each in whole]), f"{name}-{args.process_index}.pt")
    Path(f"{name}-{args.process_index}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
    leave_the_job()
