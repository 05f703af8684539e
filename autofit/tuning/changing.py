"""`result.apply(trainer)`: giving all of a winner, in place, to a Trainer that the user has built."""

from collections.abc import Iterator

import torch
import transformers
from torch import nn

from autofit.data.examples.shapes import IGNORED
from autofit.errors import BadInput
from autofit.hf.accelerator import has_autocast_wrapper, renew_accelerator
from autofit.hf.arguments import set_fields
from autofit.hf.attention import can_switch_attention
from autofit.hf.origin import library_of
from autofit.hf.trainer import reread_batch_sizes
from autofit.models.adapters import lora_options, wrap_in_lora
from autofit.models.experts import fused_experts
from autofit.models.layers import base_model, layers_as_counted
from autofit.models.weights import DTYPES, build_skeleton
from autofit.records.trial import Trial
from autofit.spec.objectives import objective_of
from autofit.spec.source import stored_quantization
from autofit.step.mixin import install_label_weighting
from autofit.step.users_code import own_loss_of
from autofit.techniques import knobs_of
from autofit.techniques.checkpointing import CheckpointLayers
from autofit.techniques.lisa import LisaCallback
from autofit.techniques.method import freeze
from autofit.techniques.quantization import quantization_options, skipped_modules
from autofit.techniques.tower import CheckpointTowerLayers
from autofit.trainers.builder import Builder
from autofit.trainers.label_count import skips_first_label
from autofit.trainers.reference import models_of
from autofit.trainers.user_run import MORE_WEIGHTS, check_own_arguments, check_use_of_logits, equip_users_trainer
from autofit.tuning.own_batch import refuse_another_batch, refuse_another_split
from autofit.tuning.refusals import refuse_other_objectives
from autofit.tuning.script import Script


def apply_to_trainer(builder: Builder, trial: Trial, trainer: transformers.Trainer) -> None:
    """Every refusal comes before the first change."""
    refuse_other_objectives(type(trainer), trainer.args)
    check_own_arguments(builder, trainer.args)
    refuse_another_batch(builder.workload, trainer.args)
    _check_model(builder, trial, trainer)
    if builder.workload.script is None:
        _check_trainer(builder, trainer)
    elif builder.candidate.loss == "chunked" and (own := own_loss_of(trainer)):
        check_use_of_logits(builder, [own])
    refuse_another_split(builder, trainer.args, trainer)
    change_trainer(builder, trial, trainer)


def change_trainer(builder: Builder, trial: Trial, trainer: transformers.Trainer) -> None:
    is_search, before = builder.workload.script is None, trainer.args.gradient_accumulation_steps
    as_built = _read_when_built(trainer.args)
    set_fields(trainer.args, builder.measured_fields())
    reread_batch_sizes(trainer)
    if is_search or as_built != _read_when_built(trainer.args) or has_autocast_wrapper(trainer.model):
        renew_accelerator(trainer)
    builder.set_up(trainer.model)

    callbacks = builder.callbacks()
    has_lisa = any(isinstance(callback, LisaCallback) for callback in trainer.callback_handler.callbacks)
    for replaced in (CheckpointLayers, CheckpointTowerLayers, *[LisaCallback] * is_search):
        trainer.pop_callback(replaced)
    for callback in callbacks:
        if is_search or not (has_lisa and isinstance(callback, LisaCallback)):  # A tuned script keeps its own draws.
            trainer.add_callback(callback)

    if trial.corrects_accumulation and is_search and not trainer.compute_loss_func:
        install_label_weighting(trainer, skips_first_label(trainer.model, builder.workload))
    elif (
        trial.corrects_accumulation
        and not is_search
        and (trial.plan or trial.candidate.accumulation not in (1, before))
    ):
        install_label_weighting(trainer)
    equip_users_trainer(builder, trainer)


def _check_model(builder: Builder, trial: Trial, trainer: transformers.Trainer) -> None:
    candidate, workload, model, found = builder.candidate, builder.workload, trainer.model, knobs_of(trainer.model)
    wanted = {knob: getattr(candidate, knob) for knob in found if knob != "upcast"}
    wanted["method"] = {"lisa": "full", "lisa-lora": "lora"}.get(candidate.method, candidate.method)
    wanted["dtype"] = "fp32" if candidate.upcast else candidate.dtype
    wanted["attention"] = candidate.attention if workload.script else found["attention"]  # A search's is set below.
    problems = [f"{knob}={found[knob]}, not {value}" for knob, value in wanted.items() if found[knob] != value]
    if not problems and trial.breakdown and candidate.parallel != "fsdp":
        has_reference = workload.objective_type.has_reference
        weights = (models_of(trainer) if has_reference else model).parameters()
        share = sum(parameter.nbytes for parameter in weights) / trial.breakdown.weights_bytes
        problems += [f"{share:.2f} times the weights{', with its reference' * has_reference}"] * (share > MORE_WEIGHTS)
    problems += () if problems or workload.script else _differences(builder, model)
    if problems:
        advice = "Tune it again." if workload.script else f"Use result.model(){_loading_code(builder)}"
        raise BadInput(f"This model is not the one that was measured: it has {'; '.join(problems)}. {advice}")


def _differences(builder: Builder, model: nn.Module) -> Iterator[str]:
    """Those that change memory, and that the knobs of a loaded model do not show."""
    workload, candidate, base = builder.workload, builder.candidate, base_model(model)
    if (attention := knobs_of(model)["attention"]) != candidate.attention and not can_switch_attention(base):
        yield f"attention={attention}, which it cannot change to {candidate.attention} once it is loaded"
    for key, value in quantization_options(builder).items() if candidate.method == "qlora" else ():
        if (own := str(getattr(base.config.quantization_config, key)).removeprefix("torch.")) != str(value):
            yield f"{key}={own}, not {value}"
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA" or config.use_dora != workload.use_dora:
            yield f"adapters other than {'DoRA' if workload.use_dora else 'plain LoRA'}"
        elif config.lora_dropout and not workload.lora_dropout:  # It keeps a copy of every adapter's input.
            yield f"lora_dropout={config.lora_dropout}, not 0"
    if candidate.has_adapters or workload.unfrozen_parameters:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            prepare = wrap_in_lora if candidate.has_adapters else freeze
            measured = dict(prepare(build_skeleton(workload), workload).named_parameters())
        trained = ((name, weight.numel()) for name, weight in model.named_parameters() if weight.requires_grad)
        sizes = {name: weight.numel() for name, weight in measured.items() if weight.requires_grad}
        if more := [name for name, size in trained if size > MORE_WEIGHTS * sizes.get(name, 0)]:
            yield f"more or larger {'adapters' if candidate.has_adapters else 'trainable weights'}, such as {more[0]}"


def _loading_code(builder: Builder) -> str:
    """The end of a sentence, with the same in stock transformers and peft where they can say it."""

    def keywords(options: dict[str, object]) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in options.items() if value)

    workload, candidate = builder.workload, builder.candidate
    skeleton, is_quantized = build_skeleton(workload), candidate.method == "qlora"
    has_4bit_experts = is_quantized and workload.has_4bit_experts and fused_experts(skeleton)
    if (
        has_4bit_experts
        or workload.unfrozen_parameters
        or (stored_quantization(workload.config) and not workload.stored_bits)
    ):
        return "."
    options = f"{workload.location!r}, dtype={str(DTYPES[candidate.dtype]).removeprefix('torch.')!r}"
    if is_quantized and not workload.stored_bits:
        fields = quantization_options(builder) | {"llm_int8_skip_modules": skipped_modules(skeleton, workload)}
        options += f", quantization_config=transformers.BitsAndBytesConfig({keywords(fields)})"
    lines = [f"model = transformers.{workload.auto_class}.from_pretrained({options})"]
    if candidate.upcast:
        lines.append("model = peft.prepare_model_for_kbit_training(model, False)")
    if candidate.has_adapters:
        lines.append(
            f"model = peft.get_peft_model(model, peft.LoraConfig({keywords(lora_options(skeleton, workload))}))"
        )
    if candidate.adapter_dtype not in (None, "fp32"):
        lines.append("for p in filter(lambda p: p.requires_grad, model.parameters()):")
        lines.append(f"    p.data = p.data.to({DTYPES[candidate.trainable_dtype]})")
    return ", or:" + "".join(f"\n  {line}" for line in lines)


def _check_trainer(builder: Builder, trainer: transformers.Trainer) -> None:
    if trainer.model_init is not None or Script.of_trainer(trainer).owns_optimizer:
        raise BadInput(
            "This trainer has its own model_init or optimizer, or has trained already, and the search measured "
            f"optim={builder.candidate.optim} on a new one. Build it without, or use autofit.tune_trainer."
        )
    if (builder.candidate.parallel == "fsdp") != trainer.is_fsdp_enabled:
        raise BadInput(
            "A Trainer takes FSDP when it is built. Build it with result.training_arguments(), or use result.trainer()."
        )
    owner = next(kind for kind in type(trainer).__mro__ if "compute_loss" in vars(kind))
    uses = {
        "compute_metrics": trainer.compute_metrics,
        "compute_loss_func": trainer.compute_loss_func and objective_of(type(trainer)) != "sft",
        f"{owner.__name__}.compute_loss": library_of(owner) is None,
    }
    check_use_of_logits(builder, [name for name, is_used in uses.items() if is_used])
    if len(layers := layers_as_counted(trainer.model, builder.layers)) != builder.layers:
        raise BadInput(f"This model has {len(layers)} layers, and the one that was measured {builder.layers}.")
    for key, value in builder.workload.trl_fields.items():
        own = getattr(trainer.args, key)
        if key == "assistant_only_loss" and not own:  # SFTTrainer refuses it for rows that came with their labels.
            own = IGNORED in next(iter(trainer.train_dataset)).get("labels", ())
        if own != value and not (key == "max_length" and own and own < value):  # Its rows are prepared by now.
            raise BadInput(f"This trainer was built with {key}={own}. Build it with the measured {key}={value}.")


def _read_when_built(args: transformers.TrainingArguments) -> tuple[object, ...]:
    return args.mixed_precision, args.torch_compile_backend, args.ddp_find_unused_parameters
