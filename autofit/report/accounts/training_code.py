"""The code that a search ends with, which trains the winner as it is pasted."""

from pathlib import Path

from autofit import shell_text
from autofit.python_text import comment
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.records.trust import needs_trust
from autofit.records.winner_code import NO_WEIGHTS_FOUND, lacks_weights, training_code
from autofit.report.document import Code, Paragraph, Section
from autofit.spec.knobs.parallel import ACCELERATE_FILE, launch_command


def code_section(run: Run, trial: Trial, folder: Path) -> Section:
    if run.best and not run.workload.owner.can_be_rebuilt:
        return [Paragraph("Leave the line in your script: its next start reuses this winner.")]
    if not trial.confirmed:
        return [Paragraph("There is code to paste once a winner is confirmed.")]
    if run.origin and run.origin.uncarried:
        # A trainer that is built here would learn otherwise than the config says.
        lines = [comment("Have your config back, tuned:"), _export_comment(folder)]
    else:
        lines = ["import autofit", ""]
        if needs_trust(run.workload):
            lines.append(comment("This model runs its own code. Once you have read it, pass trust_remote_code."))
        lines.append(_training(run, trial, folder))
        lines += _other_ways(run, folder)
    return [Code(title="Train with it", source="\n".join(lines))]


def _training(run: Run, trial: Trial, folder: Path) -> str:
    """Return the statements that train. They spell out the measured fields, and name what the builder adds."""
    candidate = trial.candidate
    workload = run.workload
    layers = max(run.layers, candidate.checkpointed(0))

    additions = [f"{candidate.dtype} weights", *candidate.beyond_arguments(workload, layers)]
    if trial.plan:
        additions.append("dynamic batching, which regroups the micro-batches below")
    comments = [f"This builds what was measured, with: {'; '.join(additions)}."]
    if run.origin:
        comments.append("The learning rate, the schedule and the seed are read from your config.")

    fields = candidate.arguments(workload, layers, renamed=run.environment.has_renamed_checkpointing)
    fields |= trial.batch_fields()
    if workload.trainer_kind.generates:  # The builder makes it a whole group.
        fields.pop("per_device_eval_batch_size", None)
    if trial.run_seconds and not run.origin:  # A config has its own.
        fields["num_train_epochs"] = workload.run_epochs

    config_needs_rows = run.origin is not None and bool(run.origin.needs_rows)
    is_random = workload.weights == "random" and lacks_weights(workload)
    return training_code(
        workload,
        folder,
        comments=comments,
        needs_dataset=config_needs_rows or not workload.trains_on_its_data,
        why_random_weights=NO_WEIGHTS_FOUND if is_random else None,
        fields=fields,
    )


def _other_ways(run: Run, folder: Path) -> list[str]:
    """Return the comments under the code: other ways to use the winner, and how to start several processes."""
    lines = [comment("Or, with a model and a Trainer of your own: result.apply(trainer)")]
    if run.origin:
        lines += [comment("Or have your config back, tuned:"), _export_comment(folder)]
    if run.launch:
        accelerate = shell_text.command("accelerate", "launch", "--config_file", folder / ACCELERATE_FILE, "train.py")
        lines.append(comment("Start the job with either of:"))
        lines += [_command_comment(launch_command(run.workload.processes)), _command_comment(accelerate)]
    return lines


def _export_comment(folder: Path) -> str:
    return _command_comment(shell_text.command("autofit", "export", folder))


def _command_comment(command: str) -> str:
    return comment(f"  {command}")
