"""The Python that trains a run's winner. A search prints it, and `export to=script` puts it in a file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from autofit.python_text import Expression, Keyword, call, long_call, wrapped_comment
from autofit.records.trust import is_trusted
from autofit.spec.source import holds_weights
from autofit.spec.workload import Workload

NO_WEIGHTS_FOUND = "None were found. To fine-tune, add them, and remove this."


def load_call(workload: Workload, folder: Path) -> str:
    """Return the call that opens the run. It trusts the model's code only if this process's own caller did."""
    if is_trusted(workload):
        return call("autofit.load", folder.absolute(), trust_remote_code=True)
    return call("autofit.load", folder.absolute())


def lacks_weights(workload: Workload) -> bool:
    """Return whether the model is a local folder that holds no weights."""
    return os.path.isabs(workload.location) and not holds_weights(workload.location)


def training_code(
    workload: Workload,
    folder: Path,
    *,
    comments: Sequence[str],
    needs_dataset: bool,
    why_random_weights: str | None,
    fields: Mapping[str, object],
) -> str:
    """Return the statements that open the run, build the winner's trainer and train.

    The code above them imports autofit and, with `needs_dataset`, defines `dataset`. For GRPO it defines `reward`.
    `fields` are TrainingArguments to spell out. The weights are the real ones, unless a reason is given.
    """
    keywords = []
    longest = workload.seq
    if workload.trainer_kind.generates:
        keywords.append(
            Keyword("reward_funcs", Expression("reward"), "Yours: it returns a number for each completion.")
        )
        longest = workload.at_its_longest().seq - (workload.target_seq or 0)
    if needs_dataset:
        remark = f"Yours: {workload.trainer_kind.dataset_columns}, of up to {longest} tokens."
        keywords.append(Keyword("train_dataset", Expression("dataset"), remark))
    keywords.append(Keyword("output_dir", "trained"))
    if why_random_weights:
        keywords.append(Keyword("weights", "random", why_random_weights))
    keywords += [Keyword(name, value) for name, value in fields.items()]
    lines = [
        f"result = {load_call(workload, folder)}",
        *map(wrapped_comment, comments),
        f"trainer = {long_call('result.trainer', keywords)}",
        "trainer.train()",
    ]
    return "\n".join(lines)
