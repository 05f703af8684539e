"""A winner as a Python script. It calls the builder that the trials called, so it can say every candidate."""

import os
import textwrap
from pathlib import Path

from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.records.trust import is_trusted, needs_trust
from autofit.spec.knobs import KNOBS
from autofit.spec.source import holds_weights
from autofit.spec.workload import Workload
from autofit.values import format_setting

REHEARSAL_STEPS = 3

_SCRIPT = '''\
"""Trains with the settings that autofit measured:

{knobs}
{reentrant}"""

{imports}

result = autofit.load({folder!r}{trust})
{rows}
trainer = result.trainer(
    weights={weights!r},
{rehearsal}    # Other TrainingArguments go here too.
    output_dir="trained",
{learning_rate})
trainer.train()
trainer.save_model()
'''
_ROWS = """

def random_row():
    ids = random.choices(range({low}, {high}), k={seq}){ending}
    return {{{columns}}}


# Put your own tokenized rows here, of up to {seq} tokens, and take out max_steps.
print("No data is given, so this is a rehearsal on random tokens.")
dataset = datasets.Dataset.from_list([random_row() for _ in range({count})])
"""


def script_for(run: Run, winner: Trial, folder: Path) -> tuple[str, list[str]]:
    """Return the script, and remarks on it. The only text of the user's in it is the folder, as a literal."""
    workload = run.workload
    has_data = workload.trains_on_its_data
    lacks_weights = os.path.isabs(workload.location) and not holds_weights(workload.location)
    weights = "random" if lacks_weights or (workload.weights == "random" and not has_data) else "real"
    knobs = {knob: KNOBS[knob].read(knob, value) for knob, value in winner.knobs.items() if knob in KNOBS}
    mode = winner.candidate.checkpointing
    rate = "1e-6" if workload.objective_type.has_reference else "5e-5"
    text = _SCRIPT.format(
        knobs=textwrap.fill(" ".join(format_setting(*pair) for pair in knobs.items()), 100, break_on_hyphens=False),
        reentrant="" if mode == "none" else f"\nIt checkpoints with use_reentrant={mode == 'reentrant'}.\n",
        imports="import autofit" if has_data else "import random\n\nimport datasets\n\nimport autofit",
        folder=str(folder.absolute()),
        trust=", trust_remote_code=True" if is_trusted(workload) else "",
        rows="# It reads the data that the search read." if has_data else _random_rows(workload),
        weights=weights,
        learning_rate="" if run.origin else f"    learning_rate={rate},\n",  # A config has its own.
        rehearsal="" if has_data else f"    train_dataset=dataset,\n    max_steps={REHEARSAL_STEPS},\n",
    )
    remarks = ["The script reads the run's folder, so keep that in place."]
    if not has_data:
        remarks.append(f"It has no data yet, and takes {REHEARSAL_STEPS} steps on random tokens.")
    if weights == "random":
        remarks.append('It starts from random weights, as the trials did. To fine-tune, set weights="real".')
    if run.origin:
        remarks.append("It reads the learning rate and the like from your config, so keep that in place too.")
    if needs_trust(workload):
        remarks.append("This model runs its own code. Once you have read it, export with trust_remote_code=true.")
    return text, remarks


def _random_rows(workload: Workload) -> str:
    config = workload.config.get("text_config") or workload.config
    # The middle of the vocabulary: special tokens sit at either edge.
    vocabulary = workload.vocabulary or 256
    low, high = vocabulary // 2, vocabulary * 7 // 8
    labels, ending = "ids", ""
    if workload.task_type.has_target:
        labels = f"random.choices(range({low}, {high}), k={workload.target_seq or workload.seq})"
    elif workload.task_type.predicts_class:
        is_multiple = config.get("problem_type") == "multi_label_classification"
        labels = f"[0.0] * {workload.num_labels}" if is_multiple else "0.0" if workload.num_labels == 1 else "0"
        if config.get("is_encoder_decoder"):  # These classify from the end token.
            end_token = config.get("eos_token_id")
            ending = f"\n    ids[-1] = {end_token if isinstance(end_token, int) else 2}"
    columns = f'"input_ids": ids, "attention_mask": [1] * len(ids), "labels": {labels}'
    if workload.task_type.predicts_class and workload.has_pairs:
        columns = '"chosen_ids": ids, "rejected_ids": ids[::-1]'
    elif workload.has_pairs:
        columns = '"prompt_ids": ids[:1], "chosen_ids": ids[1:], "rejected_ids": ids[:0:-1]'
    count = workload.effective_batch
    return _ROWS.format(low=low, high=high, seq=workload.seq, columns=columns, ending=ending, count=count)
