"""What TRL logs in each pass, turned into what it would have logged for Trainer's own batches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autofit.hf.origin import trl_class_names
from autofit.hf.trl import metrics_logged_as_one_batch, token_metrics_logged_apart
from autofit.step.regrouping import Row
from autofit.step.splitting import Pass
from autofit.step.weighting import count_labels, has_labels, trainer_shifts_labels


def metrics_weighed_by_labels(trainer: Any, mode: str) -> contextlib.AbstractContextManager[Callable[[Any], None]]:
    """TRL gives each pass's metrics the same weight. With sorted rows, that would favour the short ones."""
    shifts_labels = trainer_shifts_labels(trainer)
    return metrics_logged_as_one_batch(trainer, mode, weight_of=lambda batch: int(count_labels(batch, shifts_labels)))


@contextlib.contextmanager
def metrics_as_if_not_split(trainer: Any, passes: Sequence[Pass], batch_count: int) -> Iterator[Callable[[Any], None]]:
    """Keep the logs of these passes those of the micro-batches that they stand for. Call what it yields with each."""
    if len(passes) == batch_count == 1:
        yield lambda batch: None
        return
    rows = [row for each in passes for row in each.rows]
    with _metrics_of_each_micro_batch(trainer, rows, batch_count), metrics_weighed_by_labels(trainer, "train") as note:
        yield note


def _metrics_of_each_micro_batch(
    trainer: Any, rows: Sequence[Row], batch_count: int
) -> contextlib.AbstractContextManager[None]:
    """SFTTrainer logs a mean of the micro-batches' means. Keep that while passes run these rows of several."""
    if batch_count < 2 or not rows or "SFTTrainer" not in trl_class_names(type(trainer)):
        return contextlib.nullcontext()
    labelled = []
    for row in rows:
        if row.source is None or not has_labels(row.columns):
            return contextlib.nullcontext()
        labelled.append((row.source, int(count_labels(row.columns, shifts_labels=True))))
    return token_metrics_logged_apart(trainer, labelled, batch_count)
