"""The workload that a user's own model and arguments describe."""

import json

from torch import nn

from autofit.models.layers import base_model, find_towers
from autofit.spec.keys import MAX_TOKENS
from autofit.spec.settings import Settings
from autofit.spec.tasks import TASKS, Task
from autofit.spec.workload import Workload
from autofit.trainers.script import Script


def workload_of(script: Script, settings: Settings) -> Workload:
    """Where there is data, its scan brings the lengths down to those of the longest rows."""
    model, args = base_model(script.model), script.args
    config = getattr(model, "config", None)
    name = getattr(config, "name_or_path", "")
    task, seq = settings.task or _task(model), settings.seq or getattr(args, "max_length", None) or MAX_TOKENS
    task_type, own_batch = TASKS.get(task or "", Task()), args.train_batch_size * args.gradient_accumulation_steps
    return Workload(
        model=name or type(model).__name__,
        location=name,
        weights="real",
        task=task,
        num_labels=getattr(config, "num_labels", None) if task_type.predicts_class else None,
        seq=seq,
        target_seq=(settings.target_seq or seq) if task_type.has_target else None,
        effective_batch=settings.effective_batch if "effective_batch" in settings.model_fields_set else own_batch,
        columns=settings.columns,
        seed=settings.seed,
        rows=settings.rows,
        epochs=settings.epochs,
        has_towers=bool(find_towers(model)),
        quantize_experts=False,  # The model is loaded already, and tuning quantizes nothing.
        load_in_8bit=getattr(model, "is_loaded_in_8bit", False),
        objective=script.kind.objective,
        trainer=script.kind.trainer,
        packing=getattr(args, "packing", False),
        padding_free=script.is_padding_free,
        config=json.loads(config.to_json_string(use_diff=False)) if hasattr(config, "to_json_string") else {},  # type: ignore[union-attr]
    )


def _task(model: nn.Module) -> str | None:
    for kind in type(model).__mro__:
        if task := next((task for task, each in TASKS.items() if kind.__name__.endswith(each.head)), None):
            return task
    if hasattr(model, "can_generate") and model.can_generate():
        return "seq2seq" if model.config.is_encoder_decoder else "causal-lm"
    return None
