"""The card catalogue, and cards that the user describes."""

import pytest

from autofit.devices.gpus import gpu_catalogue
from autofit.devices.types import DeviceFacts
from autofit.errors import BadInput
from autofit.predict.cards import gpu_like
from autofit.spec.knobs.request import read_request

GIB = 2**30
ON_THE_BOX = {"t4": 16, "v100": 16, "rtx-3060": 12, "rtx-3090": 24, "rtx-4090": 24, "l40s": 48}
ON_THE_BOX |= {"a100-40gb": 40, "a100-80gb": 80, "h100": 80, "h100-pcie": 80, "h200": 141}
ON_THE_BOX |= {"a10": 24, "l4": 24, "rtx-5090": 32, "rtx-pro-6000": 96, "b200": 180}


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


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("rtx-5090", "5090,RTX5090,NVIDIA GeForce RTX 5090"),
        ("rtx-pro-6000", "RTX PRO 6000,pro6000,rtxpro6000,RTX 6000 Pro,rtx-6000-blackwell,RTX PRO 6000 Blackwell"),
        ("rtx-pro-6000", "NVIDIA RTX PRO 6000 Blackwell Workstation Edition:host=2"),
        ("l4", "L4,NVIDIA L4"),
        ("a10", "A10,NVIDIA A10"),
        ("b200", "NVIDIA B200,B200 SXM,HGX B200"),
    ],
)
def test_each_spelling_of_a_card_finds_that_card(name, spellings):
    assert [gpu.name for gpu in cards(spellings)] == [name]


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("NVIDIA A10G", "different card from the a10"),
        ("L40", "different card from the l4 and the l40s"),
        ("GB200", "different card from the b200"),
        ("6000", "Several cards"),
        ("rtx-6000", "Several cards"),
        ("RTX A6000", "Several cards"),
        ("RTX 6000 Ada Generation", "Several cards"),
        ("RTX PRO 6000 Blackwell Max-Q Workstation Edition", "600 W"),
        ("RTX PRO 6000 Blackwell Server Edition", "600 W"),
    ],
)
def test_a_card_with_a_similar_name_is_not_taken_for_a_typo(typed, reason):
    with pytest.raises(BadInput, match=reason) as refusal:
        cards(typed)
    assert "Did you mean" not in str(refusal.value)


def test_a_card_with_a_similar_name_can_be_described():
    (own,) = cards("a10g:memory=22GiB:bandwidth=600:tflops=70")
    assert (own.name, own.half_flops, own.source) == ("a10g", 70e12, "described by the user")


def test_the_cards_run_from_the_least_memory_to_the_most():
    memory = [gpu.memory_bytes for gpu in gpu_catalogue().values()]
    assert memory == sorted(memory)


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
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA A10G", "NVIDIA A10G"),
        ("NVIDIA RTX 6000 Ada Generation", "NVIDIA RTX 6000 Ada Generation"),
        ("NVIDIA GeForce RTX 3060 Ti", "NVIDIA GeForce RTX 3060 Ti"),
    ],
)
def test_this_machines_card_is_found_by_the_name_that_cuda_reports(reported, name):
    device = DeviceFacts(kind="cuda", name=reported, available_bytes=7 * GIB, fp32_flops=1e13, half_flops=1e14)
    assert (gpu_like(device).name, gpu_like(device).memory_bytes) == (name, 7 * GIB)
