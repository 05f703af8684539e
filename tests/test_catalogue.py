import pytest

from autofit.training.probe import probe_model
from autofit.workload.source import catalogue
from autofit.workload.workload import Workload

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


@pytest.mark.parametrize("name", catalogue())
@pytest.mark.slow
def test_each_entry_builds_a_model_of_the_published_size(name):
    _, facts, _ = probe_model(Workload(model=name, seq=1024, config=catalogue()[name]["config"]))
    assert facts.parameters == PUBLISHED_PARAMETERS[name]
    assert facts.adapter_problem is None
