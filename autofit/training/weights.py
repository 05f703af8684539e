"""Loading the base model, with real or random weights, quantized or not."""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from autofit.knobs import Candidate
from autofit.training.layers import LINEAR_TYPES, find_layers
from autofit.workload.workload import Workload

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def build_config(workload: Workload) -> Any:
    if workload.trust_remote_code:
        config = transformers.AutoConfig.from_pretrained(workload.location, **_hub_options(workload))
    else:
        config = transformers.CONFIG_MAPPING[workload.config["model_type"]].from_dict(copy.deepcopy(workload.config))
    return _fit_to_task(config, workload)


def _fit_to_task(config: Any, workload: Workload) -> Any:
    if workload.task_type.predicts_class:
        config.num_labels = workload.num_labels or config.num_labels
        if getattr(config, "pad_token_id", None) is None:  # A decoder's classifier refuses batches without one.
            end = getattr(config, "eos_token_id", None) or 0
            config.pad_token_id = end[0] if isinstance(end, list) else end
    if workload.task_type.has_target and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    return config


def build_skeleton(workload: Workload) -> nn.Module:
    """The model on the meta device: every shape, and no memory."""
    with torch.device("meta"):
        return _auto_class(workload).from_config(build_config(workload), trust_remote_code=workload.trust_remote_code)


def load_base_model(workload: Workload, candidate: Candidate, options: dict[str, Any], weights: str) -> nn.Module:
    return _load_real(workload, options) if weights == "real" else _load_random(workload, options, candidate)


def _auto_class(workload: Workload) -> Any:
    return getattr(transformers, workload.task_type.auto_class)


def _hub_options(workload: Workload) -> dict[str, Any]:
    return {"revision": workload.revision, "trust_remote_code": workload.trust_remote_code}


def _load_real(workload: Workload, options: dict[str, Any]) -> nn.Module:
    # The catalogue lists dimensions only, so real weights always come with their own configuration.
    config = _fit_to_task(
        transformers.AutoConfig.from_pretrained(workload.location, **_hub_options(workload)), workload
    )
    return _auto_class(workload).from_pretrained(
        workload.location,
        config=config,
        ignore_mismatched_sizes=workload.task_type.predicts_class,
        **_hub_options(workload),
        **options,
    )


def _load_random(workload: Workload, options: dict[str, Any], candidate: Candidate) -> nn.Module:
    """Through `from_pretrained`, as real weights are. It initialises on the device whatever the state lacks."""
    skeleton = build_skeleton(workload)
    # Only weights that are loaded get quantized. And under FSDP they are made on the host, where drawing is slow.
    is_loaded = candidate.method == "qlora" or candidate.parallel == "fsdp"
    state = _linear_state(skeleton, options["dtype"]) if is_loaded else {}
    shared = {tensor.data_ptr() for tensor in state.values()}
    verbosity = transformers.logging.get_verbosity()
    if (
        candidate.method != "qlora"
    ):  # The report would list every weight as missing. A quantizing load keeps it: it names OOMs.
        transformers.logging.set_verbosity_error()
    try:
        model = type(skeleton).from_pretrained(None, config=build_config(workload), state_dict=state, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    model.name_or_path = model.config.name_or_path = ""  # Or peft looks for a model called "None" at each save.
    for parameter in model.parameters():
        if parameter.data_ptr() in shared and parameter.is_floating_point() and parameter.dim() > 1:
            parameter.data = parameter.data.clone()
    return model


def _linear_state(skeleton: nn.Module, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """These are views of one buffer, so no whole model ever exists."""
    head = skeleton.get_output_embeddings()
    linears = {
        name: module
        for name, module in skeleton.named_modules()
        if isinstance(module, LINEAR_TYPES) and module is not head
    }
    noise = torch.empty(max(module.weight.numel() for module in linears.values()), dtype=dtype).normal_(std=0.02)
    state = {}
    for name, module in linears.items():
        state[f"{name}.weight"] = noise[: module.weight.numel()].view(module.weight.shape)
        if module.bias is not None:
            state[f"{name}.bias"] = torch.zeros(module.bias.shape, dtype=dtype)
    return state


def fused_expert_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Experts stored as one tensor. They are not linear modules, so bitsandbytes leaves them unquantized."""
    return [
        parameter
        for layer in find_layers(model)
        for name, parameter in layer.named_parameters()
        if parameter.dim() == 3
        and "expert" in name + type(layer.get_submodule(name.rpartition(".")[0])).__name__.lower()
    ]
