"""Running exports as their users would, in a process of their own and under a cap that owes nothing to autofit."""

import json
import os
import runpy
import sys
from unittest import mock

import capped


def _under_cap(memory_bytes, folder, program):
    """Returns each step's rows, and the peak. An out-of-memory error is raised."""
    import transformers

    os.chdir(folder)
    cap, rows, training_step = capped.Cap(memory_bytes, "cpu"), {}, transformers.Trainer.training_step

    def counting(trainer, model, inputs, *rest, **more):
        step = trainer.state.global_step
        rows[step] = rows.get(step, 0) + len(inputs["input_ids"])
        return training_step(trainer, model, inputs, *rest, **more)

    with mock.patch.object(transformers.Trainer, "training_step", counting):
        program()
    return list(rows.values()), cap.peak()


def run_script(memory_bytes, path):
    # The cap is on what training adds to the imports, and to the pools that Arrow reserves once.
    import datasets

    import autofit.api.saved
    import autofit.trainers.supervised
    import autofit.trainers.user_run  # noqa: F401

    datasets.Dataset.from_list([{"input_ids": [1]}])[0]

    return _under_cap(memory_bytes, path.parent, lambda: runpy.run_path(str(path), run_name="__main__"))


def run_json(memory_bytes, path, model, seq):
    import transformers

    def program():
        (args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_json_file(path)
        args.max_steps = 2
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        transformers.Trainer(loaded, args, train_dataset=capped.rows(16, seq)).train()

    return _under_cap(memory_bytes, path.parent, program)


def run_trl(memory_bytes, path, command="sft"):
    """`trl sft` starts its script in a new process. Here that script runs in this one, where the cap is."""
    import datasets
    import trl.cli
    from trl import DPOTrainer, SFTTrainer  # noqa: F401

    os.environ["HF_HUB_OFFLINE"] = "1"
    datasets.config.HF_DATASETS_CACHE, datasets.config.HF_HUB_OFFLINE = path.parent / "cache", True
    warm_up = path.parent / "warm-up.jsonl"
    warm_up.write_text(json.dumps({"text": "w1"}))
    datasets.load_dataset("json", data_files=str(warm_up)).map(dict)  # Arrow reserves its pools and threads once.

    def launch(words, **_):
        with mock.patch.object(sys, "argv", words[1:]):
            runpy.run_path(words[1], run_name="__main__")

    def program():
        with mock.patch("trl.cli.commands.training.subprocess", mock.Mock(run=launch)):
            trl.cli.main([command, "--config", str(path)])

    return _under_cap(memory_bytes, path.parent, program)
