"""The card catalogue, and cards that the user describes."""

import pytest

from autofit.devices.gpus import gpu_catalogue
from autofit.devices.types import DeviceFacts
from autofit.errors import BadInput
from autofit.knobs.request import read_request
from autofit.predict.cards import gpu_like

GIB = 2**30
ON_THE_BOX = {"t4": 16, "v100": 16, "rtx-3060": 12, "rtx-3090": 24, "rtx-4090": 24, "l40s": 48}
ON_THE_BOX |= {"a100-40gb": 40, "a100-80gb": 80, "h100": 80, "h100-pcie": 80, "h200": 141}


def cards(value):
    return read_request({"model": "mistral-7b", "seq": 8, "gpu": value}).settings.gpu


def test_every_card_offers_a_little_less_than_its_box_says_and_names_its_source():
    assert set(gpu_catalogue()) == set(ON_THE_BOX)
    for name, gpu in gpu_catalogue().items():
        assert 0.9 * ON_THE_BOX[name] < gpu.memory_bytes / GIB < ON_THE_BOX[name]
        assert gpu.supports_bf16 == (name not in ("t4", "v100"))
        assert gpu.source


@pytest.mark.parametrize("typed", ["RTX 4090,H100", ["NVIDIA GeForce RTX 4090", "h100-sxm"], "4090, h100,rtx4090"])
def test_cards_are_read_as_people_write_them(typed):
    assert [gpu.name for gpu in cards(typed)] == ["rtx-4090", "h100"]


def test_a_card_outside_the_catalogue_is_described_by_its_figures():
    own, known = cards("a40:memory=44GiB:bandwidth=696:tflops=149.7:bf16=false,t4")
    assert (own.memory_bytes, own.bytes_per_second, own.half_flops) == (44 * GIB, 696e9, 149.7e12)
    assert not own.supports_bf16 and known == gpu_catalogue()["t4"]


def test_a_known_card_keeps_the_figures_that_are_not_given():
    (large,) = cards("v100:memory=31GiB:host=2")
    assert large.host_slowness == 2
    assert (large.memory_bytes, large.bytes_per_second, large.supports_bf16) == (31 * GIB, 900e9, False)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("rtx-4009", "Did you mean gpu=rtx-4090?"),
        ("mi300x", "memory=24GiB:bandwidth=900"),
        ("mine:memory=24GiB", "needs memory, bandwidth"),
        ("mine:memory=24:bandwidth=1:tflops=1", "needs a full unit"),
        ("mine:memory=24GiB:bandwidth=0:tflops=1", "too small"),
        ("mine:speed=3", "has no figure `speed`"),
        ("<b>:memory=24GiB", "needs a name"),
        ("t4,t4:memory=8GiB", "two different cards"),
        ("", "has no value"),
    ],
)
def test_a_bad_card_says_what_to_type(typed, advice):
    with pytest.raises(BadInput) as refusal:
        cards(typed)
    assert advice in str(refusal.value)


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA GeForce RTX 3060 Ti", "NVIDIA GeForce RTX 3060 Ti"),
    ],
)
def test_this_machines_card_is_found_by_the_name_that_cuda_reports(reported, name):
    device = DeviceFacts(kind="cuda", name=reported, available_bytes=7 * GIB, fp32_flops=1e13, half_flops=1e14)
    assert (gpu_like(device).name, gpu_like(device).memory_bytes) == (name, 7 * GIB)
