"""A winner as a Python script. It calls the builder that the trials called, so it can say every candidate."""

import os
import textwrap
from pathlib import Path

from autofit.knobs import KNOBS
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.values import format_setting
from autofit.workload.source import holds_weights
from autofit.workload.workload import Workload

REHEARSAL_STEPS = 3

_SCRIPT = '''\
"""Trains with the settings that autofit measured:

{knobs}
{reentrant}"""

{imports}

result = autofit.load({folder!r})
{rows}
trainer = result.trainer(
    weights={weights!r},
{rehearsal}    # Other TrainingArguments go here too.
    output_dir="trained",
    learning_rate={learning_rate},
)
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
    """The script, and remarks on it. The only text of the user's in it is the folder, as a literal."""
    workload = run.workload
    has_data = workload.trains_on_its_data
    lacks_weights = os.path.isabs(workload.location) and not holds_weights(workload.location)
    weights = "random" if lacks_weights or (workload.weights == "random" and not has_data) else "real"
    knobs = {knob: KNOBS[knob].read(knob, value) for knob, value in winner.knobs.items() if knob in KNOBS}
    mode = knobs["checkpointing"]
    text = _SCRIPT.format(
        knobs=textwrap.fill(" ".join(format_setting(*pair) for pair in knobs.items()), 100, break_on_hyphens=False),
        reentrant="" if mode == "none" else f"\nIt checkpoints with use_reentrant={mode == 'reentrant'}.\n",
        imports="import autofit" if has_data else "import random\n\nimport datasets\n\nimport autofit",
        folder=str(folder.absolute()),
        rows="# It reads the data that the search read." if has_data else _random_rows(workload),
        weights=weights,
        learning_rate="1e-6" if workload.objective_type.has_reference else "5e-5",
        rehearsal="" if has_data else f"    train_dataset=dataset,\n    max_steps={REHEARSAL_STEPS},\n",
    )
    remarks = ["The script reads the run's folder, so keep that in place."]
    remarks += [f"It has no data yet, and takes {REHEARSAL_STEPS} steps on random tokens."] * (not has_data)
    remarks += ['It starts from random weights, as the trials did. To fine-tune, set weights="real".'] * (
        weights == "random"
    )
    remarks += ["Of your config it has the measured settings alone. Bring your learning rate."] * bool(run.origin)
    if run.origin and workload.has_pairs:
        trl_name = workload.objective_type.trl_name
        remarks.append(f"It trains with the default loss of TRL's {trl_name}Trainer, whichever loss your config has.")
    if workload.trust_remote_code:
        remarks.append("Where the model's own code has not run before, add trust_remote_code=True to autofit.load.")
    return text, remarks


def _random_rows(workload: Workload) -> str:
    config = workload.config.get("text_config", workload.config)
    # The middle of the vocabulary: special tokens sit at either edge.
    vocabulary = int(config.get("vocab_size", 256))
    low, high = vocabulary // 2, vocabulary * 7 // 8
    labels, ending = "ids", ""
    if workload.task_type.has_target:
        labels = f"random.choices(range({low}, {high}), k={workload.target_seq or workload.seq})"
    elif workload.task_type.predicts_class:
        is_multiple = config.get("problem_type") == "multi_label_classification"
        labels = f"[0.0] * {workload.num_labels}" if is_multiple else "0.0" if workload.num_labels == 1 else "0"
        if config.get("is_encoder_decoder"):  # These classify from the end token.
            ending = f"\n    ids[-1] = {int(config.get('eos_token_id', 2))}"
    columns = f'"input_ids": ids, "attention_mask": [1] * len(ids), "labels": {labels}'
    if workload.task_type.predicts_class and workload.has_pairs:
        columns = '"chosen_ids": ids, "rejected_ids": ids[::-1]'
    elif workload.has_pairs:
        columns = '"prompt_ids": ids[:1], "chosen_ids": ids[1:], "rejected_ids": ids[:0:-1]'
    count = workload.effective_batch
    return _ROWS.format(low=low, high=high, seq=workload.seq, columns=columns, ending=ending, count=count)
