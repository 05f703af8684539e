"""The smallest config of each framework, and requests made from files as a search makes them."""

import dataclasses
from pathlib import Path

from autofit.api.requests import on_this_machine, request_from
from autofit.devices.types import DeviceFacts
from autofit.workload.facts import LayerFacts, ModelFacts

AXOLOTL = "base_model: tiny-llama\n"
LLAMA_FACTORY = "model_name_or_path: tiny-llama\ndo_train: true\ntemplate: default\n"
TRL = "model_name_or_path: tiny-llama\n"

CPU = DeviceFacts(kind="cpu", name="a CPU", available_bytes=2**32, fp32_flops=1, half_flops=1)
T4 = dataclasses.replace(CPU, kind="cuda", name="T4", supports_bf16=False)
A100 = dataclasses.replace(CPU, kind="cuda", name="A100", packages=frozenset({"flash-attn"}))
_LAYER = LayerFacts(**{field.name: 0 for field in dataclasses.fields(LayerFacts)})
_SIZES = {"parameters": 1, "embedding_parameters": 1, "hidden": 64, "heads": 4, "logits_width": 320}
_ATTENTION = ("sdpa", "sdpa-repeat", "flash_attention_2", "eager")
_MODEL = ModelFacts(
    architecture="LlamaForCausalLM", layers=(_LAYER,) * 6, attention=_ATTENTION, can_chunk_loss=True, **_SIZES
)


def write(text, name="train.yaml"):
    Path(name).write_bytes(text.encode())
    return name


def request_for(text, name="train.yaml", device=A100, **given):
    return on_this_machine(request_from({"from_config": write(text, name), **given}), _MODEL, device)
