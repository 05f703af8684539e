"""Loading the base model, with real or random weights, quantized or not.

Every model and configuration is built here, so here a saved run is kept from running code: see records/trust.py.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from autofit.hf.quantizers import FindExperts, quantizing
from autofit.models.experts import fused_experts
from autofit.models.layers import LINEAR_TYPES
from autofit.records.trust import may_run_model_code, refuse_adapter, refuse_kernels
from autofit.spec.knobs import Candidate
from autofit.spec.source import BITSANDBYTES, stored_quantization, without_quantization
from autofit.spec.workload import Workload

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def build_config(workload: Workload) -> Any:
    if may_run_model_code(workload):
        config, _ = _checkpoints_config(workload)
        return config
    with tempfile.TemporaryDirectory() as folder:  # transformers decodes and upgrades only what it reads from a file.
        Path(folder, "config.json").write_text(json.dumps(without_quantization(workload.config)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    refuse_kernels(workload, _as_loaded(config))
    config.name_or_path = ""
    is_text_model_tied = getattr(config.get_text_config(), "tie_word_embeddings", True)
    if "tie_word_embeddings" not in workload.config and not is_text_model_tied:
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
        config.num_labels = workload.num_labels or config.num_labels
        text = config.get_text_config()
        if getattr(text, "pad_token_id", None) is None:  # A decoder's classifier refuses batches without one.
            end = getattr(text, "eos_token_id", None) or 0
            text.pad_token_id = end[0] if isinstance(end, list) else end
    if workload.task_type.has_target and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    return config


def build_skeleton(workload: Workload) -> nn.Module:
    """Build the model on the meta device, where it has every shape and takes no memory."""
    may_run_code = may_run_model_code(workload)
    with torch.device("meta"):
        return _auto_class(workload).from_config(build_config(workload), trust_remote_code=may_run_code)


def load_base_model(workload: Workload, candidate: Candidate, options: dict[str, Any], weights: str) -> nn.Module:
    refuse_kernels(workload, {"attn_implementation": candidate.attention})
    if weights == "real":
        return _load_real(workload, options)
    return _load_random(workload, options, candidate)


def _auto_class(workload: Workload) -> Any:
    return getattr(transformers, workload.auto_class)


def _hub_options(workload: Workload) -> dict[str, Any]:
    return {"revision": workload.revision, "trust_remote_code": may_run_model_code(workload)}


def _experts_to_quantize(workload: Workload) -> FindExperts | None:
    return fused_experts if workload.has_4bit_experts else None


def _load_real(workload: Workload, options: dict[str, Any]) -> nn.Module:
    refuse_adapter(workload)
    # The catalogue lists dimensions only, so real weights always come with their own configuration.
    config, stored = _checkpoints_config(workload)
    options = dict(options)
    to_undo = None
    if stored.get("quant_method") == BITSANDBYTES:  # It is loaded as it is stored.
        config.quantization_config = stored | {"bnb_4bit_compute_dtype": options["dtype"]}
        options.pop("quantization_config", None)
    elif "quantization_config" in options:  # Each tensor is unpacked, and quantized again.
        to_undo = stored
    elif stored:
        config.quantization_config = stored | {"dequantize": True}
    with quantizing(find_experts=_experts_to_quantize(workload), stored=to_undo, is_random=False):
        return _auto_class(workload).from_pretrained(
            workload.location,
            config=config,
            ignore_mismatched_sizes=workload.task_type.predicts_class,
            **_hub_options(workload),
            **options,
        )


def _load_random(workload: Workload, options: dict[str, Any], candidate: Candidate) -> nn.Module:
    """Load through `from_pretrained`, as real weights are. It initialises on the device whatever the state lacks."""
    skeleton = build_skeleton(workload)
    config = build_config(workload)
    if type(config) is not type(skeleton.config):  # The auto class took a multimodal model's language model alone.
        config = config.get_text_config()
    # Only weights that are loaded get quantized. And under FSDP they are made on the host, where drawing is slow.
    is_quantized = candidate.method == "qlora"
    state = _linear_state(skeleton, options["dtype"]) if is_quantized or candidate.parallel == "fsdp" else {}
    shared_addresses = {tensor.data_ptr() for tensor in state.values()}
    # The load's report would list every weight as missing. A quantizing load keeps it, because it names OOMs.
    with (
        contextlib.nullcontext() if is_quantized else _logging_only_errors(),
        quantizing(find_experts=_experts_to_quantize(workload), stored=None, is_random=True),
    ):
        model = type(skeleton).from_pretrained(None, config=config, state_dict=state, **options)
    # Otherwise peft looks for a model called "None" at each save.
    model.name_or_path = ""
    model.config.name_or_path = ""

    for name, weight in _saved_floats(model):
        if weight.data_ptr() in shared_addresses and weight.dim() > 1:
            weight.data = weight.data.clone()
        elif name not in state and weight._version == 0:  # A few models leave some as whatever the memory held.
            _initialise(name, weight)
    return model


@contextlib.contextmanager
def _logging_only_errors() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _saved_floats(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return the floating-point parameters and buffers that a checkpoint would hold, with their names."""
    saved = set(model.state_dict())
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in saved]
    return [(name, tensor) for name, tensor in (*model.named_parameters(), *buffers) if tensor.is_floating_point()]


def _initialise(name: str, weight: torch.Tensor) -> None:
    if weight.dim() > 1:
        weight.data.normal_(std=0.02)
    elif "bias" in name:
        weight.data.fill_(0)
    else:
        weight.data.fill_(1)


def _linear_state(skeleton: nn.Module, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Draw the weights of the linear modules and the experts, as views of one buffer, so that no whole model exists."""
    head = skeleton.get_output_embeddings()
    paths_of_experts = {name.rpartition(".")[0] for name in fused_experts(skeleton)}
    shapes = {}
    for path, module in skeleton.named_modules():
        if (isinstance(module, LINEAR_TYPES) and module is not head) or path in paths_of_experts:
            for name, parameter in module.named_parameters(recurse=False):
                shapes[f"{path}.{name}"] = parameter.shape
    noise = torch.empty(max(shape.numel() for shape in shapes.values()), dtype=dtype).normal_(std=0.02)
    return {
        name: torch.zeros(shape, dtype=dtype) if name.endswith("bias") else noise[: shape.numel()].view(shape)
        for name, shape in shapes.items()
    }
