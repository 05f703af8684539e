"""Python that trains the winner as it is pasted."""

import os
import shlex
from pathlib import Path

from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.records.trust import is_trusted, needs_trust
from autofit.report.terminal.text import paragraph
from autofit.safe_text import printable
from autofit.spec.knobs.parallel import ACCELERATE_FILE, launch_command
from autofit.spec.source import holds_weights


def paste_text(run: Run, trial: Trial, folder: Path) -> str:
    """Return Python that trains as it is. The measured fields are spelt out, and the builder adds what they cannot say.

    A value from the run is written as a literal, or into a comment that it cannot leave.
    """
    workload = run.workload
    trust = ", trust_remote_code=True" if is_trusted(workload) else ""
    loading = f"autofit.load({str(folder.absolute())!r}{trust})"
    if workload.script:
        return f"# To skip the trials next time, with your trainer or your arguments:\n{loading}.apply(trainer)"
    if not trial.confirmed:
        return "# There is code to paste once a winner is confirmed."
    exporting = _command("autofit", "export", folder)
    if run.origin and run.origin.uncarried != ():  # A trainer that is built here would learn otherwise than the file.
        return f"# Have your config back, tuned:\n{exporting}"

    lines = ["import autofit", ""]
    if needs_trust(workload):
        lines.append("# This model runs its own code. Once you have read it, pass trust_remote_code.")
    lines += [f"result = {loading}", *_training(run, trial)]
    lines.append("# Or, with a model and a Trainer of your own: result.apply(trainer)")
    if run.origin:
        lines += ["# Or have your config back, tuned:", exporting]
    if run.launch:
        lines.append("# Start the job with either of:")
        lines.append(f"#   {launch_command(workload.processes)}")
        lines.append(_command("accelerate", "launch", "--config_file", folder / ACCELERATE_FILE, "train.py"))
    return "\n".join(lines)


def _training(run: Run, trial: Trial) -> list[str]:
    """Return the lines that build the trainer and train."""
    candidate, workload = trial.candidate, run.workload
    layers = max(run.layers, candidate.checkpointed(0))
    needs = [f"{candidate.dtype} weights", *candidate.beyond_arguments(workload, layers)]
    if trial.plan:
        needs.append("dynamic batching, which regroups the fixed split below")
    lines = [paragraph(f"This builds what was measured, with: {'; '.join(needs)}.", "# ")]
    if run.origin:
        lines.append("# The learning rate, the schedule and the seed are read from your config.")

    lines.append("trainer = result.trainer(")
    if not workload.trains_on_its_data or (run.origin and run.origin.needs_rows):
        columns = "prompt, chosen and rejected" if workload.has_pairs else "input_ids and labels"
        lines.append(f"    train_dataset=dataset,  # Yours: {columns}, of up to {workload.seq} tokens.")
    lines.append("    output_dir='trained',")
    if os.path.isabs(workload.location) and workload.weights == "random" and not holds_weights(workload.location):
        lines.append("    weights='random',  # None were found. To fine-tune, add them, and remove this.")
    fields = candidate.arguments(workload, layers, renamed=run.environment.has_renamed_checkpointing)
    fields |= trial.batch_fields()
    if trial.run_seconds and not run.origin:  # A config has its own.
        fields["num_train_epochs"] = workload.run_epochs
    lines += [f"    {key}={value!r}," for key, value in fields.items()]
    return [*lines, ")", "trainer.train()"]


def _command(*words: object) -> str:
    """Return a shell command as a comment of one line."""
    return "#   " + printable(shlex.join(map(str, words))).replace("\n", "?")
