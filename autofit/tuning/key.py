"""The key of a tuning: all that decides its answer, as digests. It needs no worker, and holds no secret.

A value that the user's code reads and that is new at every start, such as the time, brings a search each time.
"""

import dataclasses
import enum
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from autofit.hf.accelerator import launcher_settings, unprepared
from autofit.hf.checkpointing import own_checkpointing_options
from autofit.hf.models import experts_implementation
from autofit.hf.origin import is_library_code, users_classes
from autofit.models.hooks import users_hooks
from autofit.models.layers import base_model
from autofit.models.patching import unpatched
from autofit.records.run import TuningKey
from autofit.spec.knobs import Choices
from autofit.spec.libraries import installed_versions
from autofit.spec.settings import Settings
from autofit.step.users_code import watch_micro_batches
from autofit.techniques import knobs_of
from autofit.techniques.lisa import lisa_layers_in
from autofit.trainers.script import Script
from autofit.tuning.caller import DeviceNow
from autofit.tuning.digest import Names, digest, digest_of, names_in
from autofit.tuning.loss_key import loss_parts

_IDLE_ARGUMENTS = (
    *("output_dir", "run_name", "project", "trackio", "report_to", "hub_", "push_to_hub", "resume_from_checkpoint"),
    *("logging_", "log_", "disable_tqdm", "local_rank", "ddp_timeout", "save_steps", "save_total_limit", "eval_steps"),
    *("learning_rate", "lr_scheduler", "warmup_", "seed", "data_seed", "dataloader_", "dataset_num_proc"),
    *("ignore_data_skip", "restore_callback_states", "overwrite_output_dir"),
)
"""Arguments that begin so change no trial. Many differ between two starts of a job, or two runs of a sweep."""
_CHANGING_A_STEPS_ROWS = ("dataloader_drop_last", "dataloader_num_workers")
_METHODS_OUTSIDE_TRIALS = ("__init__", "train", "log", "log_metrics", "evaluate", "predict")
_PARTS_IN_TRIALS = (
    *("data_collator", "compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics", "label_smoother"),
    *("formatting_func", "optimizer_cls_and_kwargs", "peft_config", "label_names"),
)
_SETTINGS_OF_THE_TRIALS = ("seq", "target_seq", "effective_batch", "task", "columns", "allow_spill", "seed")


def code_parts(script: Script, callbacks: Sequence[Any]) -> dict[str, str]:
    """Digest the model, the arguments and the user's code. Call it before any of that code has run for tuning."""
    parts = _argument_parts(script) | _trainer_parts(script, callbacks)
    # A saved winner is checked again only if its step ran such code, so any that is new must bring a search.
    parts["whose code the step runs"] = digest(script.users_code())
    parts |= loss_parts(script)
    for number, model in enumerate((script.model, *script.other_models)):
        with unprepared(model), unpatched(model):  # By an earlier result, or by training.
            parts |= _model_parts(model) if number == 0 else {f"other model {number}": digest(_model_parts(model))}
    return parts


def tuning_key(
    parts: Mapping[str, str], script: Script, settings: Settings, named: Choices, devices: Sequence[DeviceNow]
) -> TuningKey:
    """Return the whole key. `parts` are those of the code and of the data, and `devices` has each rank's."""
    versions = installed_versions(script.kind.libraries)
    given = {name: getattr(settings, name) for name in _SETTINGS_OF_THE_TRIALS if name in settings.model_fields_set}
    others = {
        "the devices": digest(sorted(device.description for device in devices)),
        "the budget": digest((settings.memory, settings.headroom)),
        **{f"{name}=": digest(value) for name, value in {**given, **named}.items()},
        **{f"the version of {name}": version for name, version in versions.items()},
    }
    return TuningKey(
        parts={**parts, **others},
        search=digest((settings.steering(), settings.price)),
        room_bytes=min(device.room_bytes for device in devices),
    )


def _argument_parts(script: Script) -> dict[str, str]:
    args = script.args
    parts = {
        "the launcher's settings": digest((script.parallel, launcher_settings())),
        "the mixed precision": args.mixed_precision,  # `accelerate launch` sets it with no field changed.
    }
    for field in dataclasses.fields(args):
        if field.name.startswith(_IDLE_ARGUMENTS) and field.name not in _CHANGING_A_STEPS_ROWS:
            continue
        value = getattr(args, field.name, None)
        if value != field.default:
            parts[f"args.{field.name}"] = digest_of(_as_plain(value))
    return parts


def _as_plain(value: Any) -> Any:
    if isinstance(value, GenerationConfig):  # Its private attributes hold a hash that differs in each process.
        return {name: each for name, each in vars(value).items() if not name.startswith("_")}
    if dataclasses.is_dataclass(value):
        return vars(value)
    return value.value if isinstance(value, enum.Enum) else value


def _model_parts(model: nn.Module) -> dict[str, str]:
    config: Any = getattr(base_model(model), "config", None)
    weights = list(model.named_parameters())
    shape = (
        config.to_json_string(use_diff=False) if hasattr(config, "to_json_string") else None,
        [getattr(base_model(model), name, None) for name in ("accepts_loss_kwargs", "loss_type")],
        experts_implementation(config),
        digest_of(_as_plain(getattr(model, "generation_config", None))),  # An evaluation may generate.
        [(name, type(module).__name__, module.extra_repr()) for name, module in model.named_modules()],
        [(name, weight.shape, weight.dtype) for name, weight in weights],
        [_adapter_settings(each) for each in getattr(model, "peft_config", {}).values()],
        knobs_of(model),
        own_checkpointing_options(model),
    )
    trained = [name for name, weight in weights if weight.requires_grad]
    return {"the model": digest(shape), "what trains": digest(trained), "your code in the model": _code_in(model)}


def _adapter_settings(config: Any) -> str:
    return digest_of(vars(config))


def _code_in(model: nn.Module) -> str:
    """Digest the user's modules, the functions that they have set on a module, and their hooks."""
    code: list[object] = []
    for module in model.modules():
        if not is_library_code(module.forward):
            code += [module, module.forward]
        code += [each for each in vars(module).values() if inspect.isroutine(each) and not is_library_code(each)]
        if loss_function := getattr(type(module), "loss_function", None):
            code.append(getattr(loss_function, "fget", loss_function))
    return digest([digest_of(each) for each in (*code, *users_hooks(model))])


def _trainer_parts(script: Script, callbacks: Sequence[Any]) -> dict[str, str]:
    methods = _methods_in_trials(script)
    names = names_in(methods.values())
    parts = {name: digest_of(method) for name, method in methods.items()}
    parts["the trainer's class"] = digest(
        (script.trainer_class.__name__, script.kind.trainer_class, script.takes_callbacks)
    )
    parts["the optimizer"] = digest(_optimizer_of(script))
    parts["the callbacks"] = digest((lisa_layers_in(callbacks), watch_micro_batches(callbacks)))
    for name, value in script.parts.items():
        # Such as `model_accepts_loss_kwargs`, which decides how a step's micro-batches are weighed.
        is_switch = isinstance(value, bool) and not name.startswith("_")
        is_read = name in _PARTS_IN_TRIALS or name in names or inspect.isroutine(value)
        if is_switch or (is_read and value is not None):
            parts[f"trainer.{name}"] = _part_digest(value, names)
    if tokenizer := script.parts.get("processing_class"):
        parts["the tokenizer"] = digest(_tokenizer_of(tokenizer))
    return parts


def _part_digest(value: Any, names: Names) -> str:
    return _adapter_settings(value) if hasattr(value, "peft_type") else digest_of(value, names)


def _methods_in_trials(script: Script) -> dict[str, object]:
    """Return the methods and constants of the user's trainer classes, by their full names."""
    members = {}
    for kind in users_classes(script.trainer_class):
        for name, member in vars(kind).items():
            if not (name.startswith("__") or name in _METHODS_OUTSIDE_TRIALS or "save" in name):
                members[f"{kind.__name__}.{name}"] = getattr(member, "fget", getattr(member, "__func__", member))
    return members


def _optimizer_of(script: Script) -> object:
    optimizer: torch.optim.Optimizer | None = script.built_optimizer()
    if optimizer is None:
        return None
    groups = []
    for group in optimizer.param_groups:
        settings = {name: value for name, value in group.items() if name not in ("params", "lr", "initial_lr")}
        groups.append((len(group["params"]), digest_of(settings)))
    return digest_of(type(optimizer)), groups


def _tokenizer_of(processor: Any) -> object:
    tokenizer = getattr(processor, "tokenizer", processor)
    settings = ("name_or_path", "vocab_size", "padding_side", "pad_token_id", "eos_token_id", "chat_template")
    return type(processor).__name__, [getattr(tokenizer, name, None) for name in settings]
