"""The workload that a user's own model and arguments describe."""

import json
from typing import Any

from torch import nn

from autofit.models.layers import base_model, find_towers
from autofit.spec.keys import MAX_TOKENS
from autofit.spec.settings import Settings
from autofit.spec.tasks import TASKS, Task
from autofit.spec.workload import Workload
from autofit.trainers.script import Script


def workload_of(script: Script, settings: Settings) -> Workload:
    """Describe the user's run. Where there is data, its scan later brings the lengths down to the longest rows'."""
    model = base_model(script.model)
    args = script.args
    config: Any = getattr(model, "config", None)
    name = getattr(config, "name_or_path", "")
    task = settings.task or _task(model)
    task_type = TASKS.get(task or "", Task())
    seq = settings.seq or getattr(args, "max_length", None) or MAX_TOKENS
    own_batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    workload = Workload(
        model=name or type(model).__name__,
        location=name,
        weights="real",
        task=task,
        num_labels=getattr(config, "num_labels", None) if task_type.predicts_class else None,
        seq=seq,
        target_seq=(settings.target_seq or seq) if task_type.has_target else None,
        effective_batch=settings.effective_batch if "effective_batch" in settings.model_fields_set else own_batch,
        processes=args.world_size,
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
        config=json.loads(config.to_json_string(use_diff=False)) if hasattr(config, "to_json_string") else {},
    )
    return workload.model_copy(update=script.workload_fields)


def _task(model: nn.Module) -> str | None:
    """Tell the task from the name of the model's class or of a base, or else from whether the model generates."""
    for model_class in type(model).__mro__:
        for name, task in TASKS.items():
            if model_class.__name__.endswith(task.head):
                return name
    if hasattr(model, "can_generate") and model.can_generate():
        return "seq2seq" if model.config.is_encoder_decoder else "causal-lm"
    return None
