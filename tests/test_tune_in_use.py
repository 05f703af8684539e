"""Tuning as users meet it: in a script that runs out of memory, and in a notebook on a real model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow


def results_of(name, folder):
    script = Path(__file__).with_name(name)
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True)
    return [json.loads(line.partition("RESULT")[2]) for line in done.stdout.splitlines() if "RESULT" in line], done


def test_tuning_leaves_only_its_imports_behind_so_a_script_trains_in_the_memory_that_it_names(tmp_path):
    reports, done = results_of("script_that_names_its_memory.py", tmp_path)
    assert [(report["steps"], report["recoveries"]) for report in reports] == [(3, 0)] * 2, done.stderr
    # The imports take 20 MiB. A thread's stack would add 8, and the buffer of numpy's BLAS 32.
    assert all(report["left_bytes"] < 26 * 2**20 for report in reports), reports


def test_three_scripts_that_run_out_of_memory_finish_with_the_one_line(tmp_path):
    lines, done = results_of("script_that_runs_out.py", tmp_path)
    runs = {(case, is_tuned): report for case, is_tuned, report in lines}
    assert len(runs) == 6, done.stderr
    for case, steps_before, steps in (("first step", 0, 1), ("late long row", 2, 3), ("evaluation", 2, 2)):
        assert (runs[case, False]["ran_out"], runs[case, False]["steps"]) == (True, steps_before)
        assert runs[case, True] == {"ran_out": False, "steps": steps, "rows": [16] * steps}, done.stderr


CELLS = [
    """
import autofit, datasets, peft, torch, transformers, trl
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
sums = [(f"What is {n} and {n}?", f"It is {2 * n}." + " Truly." * (n % 4)) for n in range(12)]
chats = datasets.Dataset.from_list(
    [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in sums]
)
class Counting(trl.SFTTrainer):
    def compute_loss(self, *arguments, **keywords):
        self.batches = getattr(self, "batches", 0) + 1
        return super().compute_loss(*arguments, **keywords)
args = trl.SFTConfig("out", per_device_train_batch_size=2, max_steps=3, use_cpu=True, bf16=False, learning_rate=3e-3)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
trainer = Counting(model, args, train_dataset=chats, peft_config=peft.LoraConfig(target_modules="all-linear"))
""",
    "result = autofit.tune_trainer(trainer, trials=1, batching='fixed')",
    """
assert result.best.confirmed and not hasattr(trainer, "batches")
before = trainer.evaluate(chats.select([0, 1]))["eval_loss"]
trainer.train()
assert trainer.evaluate(chats.select([0, 1]))["eval_loss"] < before < 7, "random weights would start near 11"
""",
]


@pytest.mark.hub
@pytest.mark.notebook
def test_a_trainer_class_from_a_notebook_is_tuned_on_a_real_chat_model(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert "Winner  " in "".join(output.get("text", "") for output in notebook.cells[1].outputs)
