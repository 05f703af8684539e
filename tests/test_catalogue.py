from copy import deepcopy

import pytest
from transformers import AutoConfig

from autofit.probing.probe import probe_model
from autofit.spec.source import catalogue, find_model
from autofit.spec.workload import Workload

PUBLISHED_PARAMETERS = {
    "gemma-2-2b": 2_614_341_888,
    "led-large-16384": 459_801_600,
    "llama-2-7b": 6_738_415_616,
    "llama-2-13b": 13_015_864_320,
    "llama-2-70b": 68_976_648_192,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.2-1b": 1_235_814_400,
    "llama-3.2-3b": 3_212_749_824,
    "mistral-7b-v0.1": 7_241_732_096,
    "mistral-7b-v0.3": 7_248_023_552,
    "mistral-7b": 7_248_023_552,
    "mixtral-8x7b": 46_702_792_704,
    "phi-3-mini": 3_821_079_552,
    "qwen2.5-0.5b": 494_032_768,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-8b": 8_190_735_360,
    "smollm2-135m": 134_515_008,
    "smollm2-1.7b": 1_711_376_384,
    "tinyllama-1.1b": 1_100_048_384,
}
# Counts of the whole checkpoint, with its towers, as public listings give them.
# Gemma 4's files hold a few tensors that are not parameters of the built model.
WITHIN_HALF_A_PERCENT = {
    "falcon-h1-0.5b": 521_411_104,
    "gemma-3-1b": 999_885_952,
    "gemma-3-4b": 4_300_079_472,
    "gemma-3-12b": 12_187_325_040,
    "gemma-3-27b": 27_432_406_640,
    "gemma-4-e2b": 5_123_178_051,
    "gemma-4-e4b": 7_941_100_832,
    "gemma-4-26b-a4b": 25_805_936_206,
    "gemma-4-31b": 31_273_088_876,
    "granite-4.0-h-tiny": 6_939_037_248,
    "llama-3.3-70b": 70_553_706_496,
    "llama-4-scout": 108_641_793_536,
    "ministral-3-3b": 3_849_090_048,
    "ministral-3-8b": 8_918_026_240,
    "mistral-small-3.1-24b": 24_011_361_280,
}
# These files also hold a layer for multi-token prediction, which transformers does not build.
WITHIN_THREE_PERCENT = {
    "qwen3.5-4b": 9_319_828_096 // 2,  # Bytes of bf16.
    "qwen3.5-9b": 9_653_104_368,
    "qwen3.6-27b": 27_781_427_952,
    "qwen3.6-35b-a3b": 35_951_822_704,
}
# The size in the name, which is rounded.
WITHIN_SIX_PERCENT = {
    "gpt-oss-20b": 20e9,
    "gpt-oss-120b": 120e9,
    "lfm2-1.2b": 1.2e9,
    "mamba-2.8b": 2.8e9,
    "nemotron-3-nano-30b-a3b": 30e9,
    "qwen3-0.6b": 0.6e9,
    "qwen3-1.7b": 1.7e9,
    "qwen3-4b": 4e9,
    "qwen3-14b": 14e9,
    "qwen3-32b": 32e9,
    "qwen3-30b-a3b": 30e9,
    "qwen3-next-80b-a3b": 80e9,
}
ROUGH_PARAMETERS = {
    name: pytest.approx(count, rel=tolerance)
    for tolerance, counts in [(0.005, WITHIN_HALF_A_PERCENT), (0.03, WITHIN_THREE_PERCENT), (0.06, WITHIN_SIX_PERCENT)]
    for name, count in counts.items()
}


def config_of(name):
    return AutoConfig.for_model(**deepcopy(catalogue()[name]["config"]))


def test_every_entry_has_a_published_size():
    assert sorted(catalogue()) == sorted([*PUBLISHED_PARAMETERS, *ROUGH_PARAMETERS])


@pytest.mark.parametrize("name", PUBLISHED_PARAMETERS)
@pytest.mark.slow
def test_each_entry_builds_a_model_of_the_published_size(name):
    _, facts, _ = probe_model(Workload(model=name, seq=1024, config=catalogue()[name]["config"]))
    assert facts.parameters == PUBLISHED_PARAMETERS[name]
    assert facts.adapter_problem is None


@pytest.mark.parametrize("name", ROUGH_PARAMETERS)
@pytest.mark.slow
def test_each_other_entry_builds_a_model_near_the_published_size(name):
    _, facts, _ = probe_model(Workload(model=name, seq=8192, config=catalogue()[name]["config"]))
    assert facts.parameters == ROUGH_PARAMETERS[name]
    assert facts.adapter_problem is None


def test_a_hub_id_that_the_catalogue_knows_needs_no_network(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = find_model("mistralai/mixtral-8x7b-v0.1", None)
    assert (source.location, source.config["num_local_experts"]) == ("mistralai/Mixtral-8x7B-v0.1", 8)


@pytest.mark.parametrize(
    ("name", "full_attention"),
    [
        ("gemma-3-1b", range(5, 26, 6)),
        ("gemma-3-27b", range(5, 62, 6)),
        ("gemma-4-e2b", range(4, 35, 5)),
        ("gemma-4-e4b", range(5, 42, 6)),
        ("gemma-4-31b", range(5, 60, 6)),
        ("gpt-oss-20b", range(1, 24, 2)),
        ("lfm2-1.2b", [2, 5, 8, 10, 12, 14]),
        ("qwen3-next-80b-a3b", range(3, 48, 4)),
        ("qwen3.5-9b", range(3, 32, 4)),
        ("qwen3.6-35b-a3b", range(3, 40, 4)),
    ],
)
def test_full_attention_is_in_the_published_layers(name, full_attention):
    """Most entries leave the pattern to transformers, and a wrong window would not show in the size."""
    kinds = config_of(name).get_text_config().layer_types
    assert [layer for layer, kind in enumerate(kinds) if kind == "full_attention"] == list(full_attention)
