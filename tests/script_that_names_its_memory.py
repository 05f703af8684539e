"""A user's script that trains its embeddings: `python script_that_names_its_memory.py`. It prints what tuning left.

Each case runs in a fork, so that the libraries' imports are paid once, and those of tuning in each.
"""

import json
import os
import resource

import capped
import psutil
import tiny
import transformers

import autofit

MEMORY = 220 * tiny.MIB


def run(case):
    process = psutil.Process()
    cap = capped.Cap(MEMORY, "cpu")
    limit = resource.getrlimit(resource.RLIMIT_DATA)
    if case == "capped afterwards":
        resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    fields = capped.QUIET | {"per_device_train_batch_size": 16, "max_steps": 3, "use_cpu": True}
    args = transformers.TrainingArguments("out", **fields)
    model = tiny.model(vocab_size=16000, hidden_size=256)
    trainer = transformers.Trainer(model, args, train_dataset=tiny.token_rows([64] * 48))
    before = process.memory_info().data
    autofit.tune_trainer(trainer, memory=MEMORY, trials=3)
    left_bytes = process.memory_info().data - before
    resource.setrlimit(resource.RLIMIT_DATA, limit)
    cap.reset_peak()
    steps = trainer.train().global_step
    return {"left_bytes": left_bytes, "steps": steps, "recoveries": trainer.recovery.recoveries}


for case in ("capped before", "capped afterwards"):
    if os.fork() == 0:
        print("RESULT", json.dumps(run(case)), flush=True)
        os._exit(0)
    os.wait()
