"""Loading the base model, with real or random weights, quantized or not.

Every model and configuration is built here, so here a saved run is kept from running code: see records/trust.py.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from autofit.models.experts import fused_experts
from autofit.models.layers import LINEAR_TYPES
from autofit.models.quantizer import quantizing
from autofit.records.trust import may_run_model_code, refuse_adapter, refuse_kernels
from autofit.spec.knobs import Candidate
from autofit.spec.source import BITSANDBYTES, stored_quantization, without_quantization
from autofit.spec.workload import Workload

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def build_config(workload: Workload) -> Any:
    if may_run_model_code(workload):
        return _checkpoints_config(workload)[0]
    with tempfile.TemporaryDirectory() as folder:  # transformers decodes and upgrades only what it reads from a file.
        Path(folder, "config.json").write_text(json.dumps(without_quantization(workload.config)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    refuse_kernels(workload, _as_loaded(config))
    config.name_or_path = ""
    if "tie_word_embeddings" not in workload.config and not getattr(config.get_text_config(), "tie_word_embeddings", 1):
        config.tie_word_embeddings = False  # A wrapper may tie by default, where its checkpoint has a head of its own.
    return _fit_to_task(config, workload)


def _checkpoints_config(workload: Workload) -> tuple[Any, dict[str, Any]]:
    """Return the checkpoint's own configuration, and apart from it the quantization that it states."""
    config = transformers.AutoConfig.from_pretrained(workload.location, **_hub_options(workload))
    refuse_kernels(workload, _as_loaded(config))  # It need not be the one that the run saved.
    stored = stored_quantization(config.to_dict())
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    return _fit_to_task(config, workload), stored


def _as_loaded(config: Any) -> dict[str, Any]:
    """Return a configuration's attributes and those of its parts. `to_dict` leaves out the ones that name kernels."""
    return {
        name: _as_loaded(value) if isinstance(value, transformers.PreTrainedConfig) else value
        for name, value in vars(config).items()
    }


def _fit_to_task(config: Any, workload: Workload) -> Any:
    if workload.task_type.predicts_class:
        config.num_labels, text = workload.num_labels or config.num_labels, config.get_text_config()
        if getattr(text, "pad_token_id", None) is None:  # A decoder's classifier refuses batches without one.
            end = getattr(text, "eos_token_id", None) or 0
            text.pad_token_id = end[0] if isinstance(end, list) else end
    if workload.task_type.has_target and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    return config


def build_skeleton(workload: Workload) -> nn.Module:
    """The model on the meta device: every shape, and no memory."""
    may_run_code = may_run_model_code(workload)
    with torch.device("meta"):
        return _auto_class(workload).from_config(build_config(workload), trust_remote_code=may_run_code)


def load_base_model(workload: Workload, candidate: Candidate, options: dict[str, Any], weights: str) -> nn.Module:
    refuse_kernels(workload, {"attn_implementation": candidate.attention})
    return _load_real(workload, options) if weights == "real" else _load_random(workload, options, candidate)


def _auto_class(workload: Workload) -> Any:
    return getattr(transformers, workload.auto_class)


def _hub_options(workload: Workload) -> dict[str, Any]:
    return {"revision": workload.revision, "trust_remote_code": may_run_model_code(workload)}


def _load_real(workload: Workload, options: dict[str, Any]) -> nn.Module:
    refuse_adapter(workload)
    # The catalogue lists dimensions only, so real weights always come with their own configuration.
    config, stored = _checkpoints_config(workload)
    options, undone = dict(options), None
    if stored.get("quant_method") == BITSANDBYTES:
        config.quantization_config = stored | {"bnb_4bit_compute_dtype": options["dtype"]}
        options.pop("quantization_config", None)
    elif "quantization_config" in options:
        undone = stored
    elif stored:
        config.quantization_config = stored | {"dequantize": True}
    with quantizing(workload.has_4bit_experts, undone, is_random=False):
        return _auto_class(workload).from_pretrained(
            workload.location,
            config=config,
            ignore_mismatched_sizes=workload.task_type.predicts_class,
            **_hub_options(workload),
            **options,
        )


def _load_random(workload: Workload, options: dict[str, Any], candidate: Candidate) -> nn.Module:
    """Through `from_pretrained`, as real weights are. It initialises on the device whatever the state lacks."""
    skeleton, config = build_skeleton(workload), build_config(workload)
    config = config if type(config) is type(skeleton.config) else config.get_text_config()
    # Only weights that are loaded get quantized. And under FSDP they are made on the host, where drawing is slow.
    is_loaded = candidate.method == "qlora" or candidate.parallel == "fsdp"
    state = _linear_state(skeleton, options["dtype"]) if is_loaded else {}
    shared = {tensor.data_ptr() for tensor in state.values()}
    verbosity = transformers.logging.get_verbosity()
    # The report would list every weight as missing. A quantizing load keeps it: it names OOMs.
    if candidate.method != "qlora":
        transformers.logging.set_verbosity_error()
    try:
        with quantizing(workload.has_4bit_experts, None, is_random=True):
            model = type(skeleton).from_pretrained(None, config=config, state_dict=state, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    model.name_or_path = model.config.name_or_path = ""  # Or peft looks for a model called "None" at each save.
    saved = model.state_dict().keys()
    for name, parameter in (*model.named_parameters(), *(each for each in model.named_buffers() if each[0] in saved)):
        if parameter.data_ptr() in shared and parameter.is_floating_point() and parameter.dim() > 1:
            parameter.data = parameter.data.clone()
        elif name not in state and not parameter._version and parameter.is_floating_point():
            # A few models leave some weights as whatever the memory held.
            parameter.data.normal_(std=0.02) if parameter.dim() > 1 else parameter.data.fill_("bias" not in name)
    return model


def _linear_state(skeleton: nn.Module, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The matrices are views of one buffer, so no whole model ever exists."""
    head, experts = skeleton.get_output_embeddings(), fused_experts(skeleton)
    owners = {name.rpartition(".")[0] for name in experts}
    shapes = {
        f"{path}.{name}": parameter.shape
        for path, module in skeleton.named_modules()
        if (isinstance(module, LINEAR_TYPES) and module is not head) or path in owners
        for name, parameter in module.named_parameters(recurse=False)
    }
    noise = torch.empty(max(shape.numel() for shape in shapes.values()), dtype=dtype).normal_(std=0.02)
    return {
        name: torch.zeros(shape, dtype=dtype) if name.endswith("bias") else noise[: shape.numel()].view(shape)
        for name, shape in shapes.items()
    }
