"""Python that trains the winner as it is pasted."""

import os
import shlex
from pathlib import Path

from autofit.knobs.parallel import ACCELERATE_FILE
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.words import paragraph
from autofit.workload.source import holds_weights


def paste_text(run: Run, trial: Trial, folder: Path) -> str:
    """Python that trains as it is. The measured fields are spelt out, and the builder adds what they cannot say."""
    candidate, workload = trial.candidate, run.workload
    loading = f"autofit.load({str(folder.absolute())!r})"
    if workload.script:
        return f"# To skip the trials next time, with your trainer or your arguments:\n{loading}.apply(trainer)"
    if not trial.confirmed:
        return "# There is code to paste once a winner is confirmed."
    layers = max(run.layers, candidate.checkpointed(0))
    fields = candidate.arguments(workload, layers, renamed=run.environment.has_renamed_checkpointing)
    fields |= trial.batch_fields() | ({"num_train_epochs": workload.run_epochs} if trial.run_seconds else {})
    if os.path.isabs(workload.location) and workload.weights == "random" and not holds_weights(workload.location):
        fields = {"weights": "random"} | fields
    columns = "prompt, chosen and rejected" if workload.has_pairs else "input_ids and labels"
    rows = f"    train_dataset=dataset,  # Yours: {columns}, of up to {workload.seq} tokens."
    needs = [f"{candidate.dtype} weights", *candidate.beyond_arguments(workload, layers)]
    needs += ["planned steps, which regroup the fixed split below"] * bool(trial.plan)
    lines = ["import autofit", "", f"result = {loading}"]
    lines.append(paragraph(f"This builds what was measured, with: {'; '.join(needs)}.", "# "))
    lines += ["trainer = result.trainer(", *[rows] * (not workload.trains_on_its_data), "    output_dir='trained',"]
    remarks = {"weights": "  # None were found. To fine-tune, add them, and remove this."}
    lines += [*(f"    {key}={value!r},{remarks.get(key, '')}" for key, value in fields.items()), ")", "trainer.train()"]
    lines.append("# Or, with a model and a Trainer of your own: result.apply(trainer)")
    if run.origin:
        lines += ["# Or have your config back, tuned:", f"#   autofit export {_for_a_shell(folder)}"]
    if run.launch:
        lines += ["# Start the job with either of:", f"#   {run.launch.command}"]
        lines += [f"#   accelerate launch --config_file {_for_a_shell(folder / ACCELERATE_FILE)} train.py"]
    return "\n".join(lines)


def _for_a_shell(path: Path) -> str:
    """On one line, as it stands in a comment."""
    return shlex.quote(str(path)).replace("\n", "?")
