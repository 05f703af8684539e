import errno
import platform
import signal
import subprocess
import sys
import weakref
from types import SimpleNamespace

import device_contract
import pynvml
import pytest
import tiny
import torch

import autofit
from autofit.devices import choosing, nvml
from autofit.devices.cuda import Cuda
from autofit.devices.out_of_memory import unless_out_of_memory
from autofit.devices.types import CPU, CUDA, DeviceFacts
from autofit.errors import KnobHadNoEffect
from autofit.runner.failures import read_death, read_error
from autofit.runner.processes import worker_environment
from autofit.searching.machine import memory_for
from autofit.spec.settings import Settings

GIB = 2**30


@pytest.mark.parametrize("check", device_contract.CHECKS, ids=lambda check: check.__name__)
def test_the_cpu_keeps_the_device_contract(check, elsewhere):
    assert elsewhere(check, "cpu") is None


@pytest.mark.parametrize(
    ("message", "outcome", "spoils_worker"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB.", "oom", False),
        ("CUDA error: out of memory\nCUDA kernel errors might be reported later", "oom", True),
        ("CUDA driver error: out of memory", "oom", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "oom", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "oom", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "oom", True),
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":830', "oom", True),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", "crashed", True),
        ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.", "crashed", True),
        ("CUDA error: device-side assert triggered", "crashed", True),
        ("CUDA error: an illegal memory access was encountered", "crashed", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", "crashed", True),
        ("the tokenizer ran out of memory tokens", "crashed", True),
    ],
)
def test_each_sign_on_a_card_is_read_as_what_it_is(message, outcome, spoils_worker):
    verdict = read_error(RuntimeError(message), "cuda")
    assert (verdict.outcome, verdict.spoils_worker) == (outcome, spoils_worker)
    assert message.splitlines()[0] in verdict.reason


def test_an_oom_is_found_under_the_error_that_wraps_it():
    wrapped = ValueError("could not load")
    wrapped.__cause__ = MemoryError()
    assert read_error(wrapped, "cpu").outcome == "oom"


def test_a_failed_weight_conversion_is_an_oom_only_if_the_log_says_so():
    error = RuntimeError("We encountered some issues during automatic conversion of the weights.")
    assert read_error(error, "cpu", log="DefaultCPUAllocator: can't allocate memory").outcome == "oom"
    assert read_error(error, "cpu", log="size mismatch").outcome == "crashed"


def test_a_knob_without_effect_is_unsupported():
    assert read_error(KnobHadNoEffect("no"), "cpu").outcome == "unsupported"


@pytest.mark.parametrize(
    ("status", "device", "log", "outcome"),
    [
        (1, "cuda", "Error out of memory at line 380 in file pythonInterface.cpp", "oom"),
        (1, "cuda", "Error invalid argument at line 380 in file pythonInterface.cpp", "crashed"),
        (1, "cpu", "libgomp: Thread creation failed: Resource temporarily unavailable", "oom"),
        (-signal.SIGKILL, "cpu", "std::bad_alloc", "crashed"),
        (-signal.SIGSEGV, "cpu", "", "crashed"),
    ],
)
def test_a_dead_worker_ran_out_only_if_its_last_words_say_so(status, device, log, outcome):
    assert read_death(status, device, log).outcome == outcome


def accelerator_error(code):
    error = torch.AcceleratorError("worded anew")
    error.error_code = code
    return error


@pytest.mark.parametrize(
    ("error", "device", "outcome", "spoils_worker"),
    [
        (torch.OutOfMemoryError("worded anew"), "cuda", "oom", False),
        (torch.OutOfMemoryError("DefaultCPUAllocator: can't allocate memory"), "cuda", "crashed", True),
        (accelerator_error(2), "cuda", "oom", True),  # cudaErrorMemoryAllocation
        (accelerator_error(700), "cuda", "crashed", True),  # cudaErrorIllegalAddress
        (type("OutOfMemoryError", (RuntimeError,), {})("of another library"), "cuda", "crashed", True),
        (MemoryError(), "cpu", "oom", True),
        (MemoryError(), "cuda", "crashed", True),
        (OSError(errno.ENOMEM, "in another language"), "cpu", "oom", True),
    ],
)
def test_an_oom_is_known_by_its_class_whatever_it_says(error, device, outcome, spoils_worker):
    verdict = read_error(error, device)
    assert (verdict.outcome, verdict.spoils_worker) == (outcome, spoils_worker)


def test_an_attempt_that_runs_out_holds_no_tensor_when_the_next_begins():
    held = []

    def attempt():
        activations = torch.ones(8)
        held.append(weakref.ref(activations))
        torch.empty(2**60, dtype=torch.uint8)

    assert unless_out_of_memory(attempt, CPU) is None
    assert held[0]() is None
    assert unless_out_of_memory(lambda: "fitted", CPU) == "fitted"


@pytest.mark.parametrize(
    ("error", "device", "can_retry"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), CUDA, False),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), CUDA, True),  # The process cannot go on.
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), CUDA, True),  # It was not the card.
        (ValueError("a bug"), CPU, True),
    ],
)
def test_an_error_that_a_smaller_attempt_cannot_follow_is_raised(error, device, can_retry):
    def attempt():
        raise error

    with pytest.raises(type(error)):
        unless_out_of_memory(attempt, device, can_retry=can_retry)


@pytest.fixture
def four_cards(monkeypatch):
    """Doubles of the driver and of CUDA's list. Call it with CUDA_VISIBLE_DEVICES, and the cards that CUDA lists."""
    board = [("GPU-a", "A100", 10), ("GPU-b", "L40", 40), ("GPU-c", "A100", 70), ("GPU-d", "A100", 30)]

    def memory(card, version=None):
        reserved = 0 if version == pynvml.nvmlMemory_v2 else GIB
        return SimpleNamespace(free=card[2] * GIB, used=(80 - card[2]) * GIB + reserved)

    def name_of(pid):
        if pid != 7:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return "python"

    processes = [SimpleNamespace(pid=7, usedGpuMemory=300 * 2**20), SimpleNamespace(pid=8, usedGpuMemory=None)]
    driver = {"Init": lambda: None, "Shutdown": lambda: None, "SystemGetProcessName": name_of}
    driver |= {"DeviceGetCount": board.__len__, "DeviceGetHandleByIndex": board.__getitem__}
    driver |= {"DeviceGetUUID": lambda card: card[0], "DeviceGetName": lambda card: card[1]}
    driver |= {"DeviceGetMemoryInfo": memory, "DeviceGetComputeRunningProcesses": lambda _: processes}
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)

    def show(variable, letters):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if variable is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
        monkeypatch.setattr(choosing, "_visible_uuids", lambda: [f"GPU-{letter}" for letter in letters])

    return show


def test_what_others_hold_leaves_out_the_drivers_reserve_and_names_whom_it_can(four_cards):
    card = nvml.read_cards()["GPU-c"]
    assert (card.used_bytes, card.processes) == (10 * GIB, "python (pid 7, 300 MiB), a process (pid 8)")


@pytest.mark.parametrize(
    ("variable", "letters", "device", "processes", "each_worker_sees", "is_said"),
    [
        (None, "acdb", "auto", 1, ["1"], True),  # CUDA lists the fastest first, and the driver by their slots.
        ("3,0,2", "bad", "auto", 1, ["3"], True),
        ("GPU-a, GPU-d", "ad", "auto", 1, ["GPU-d"], True),
        (None, "acdb", "auto", 2, ["1,2"], True),
        (None, "acdb", "auto", 2, ["1,2", "0,3"], True),
        (None, "acdb", "auto", 1, ["1", "2", "0"], True),
        (None, "acdb", "auto", 4, ["0,1,2,3"], False),
        ("2", "d", "auto", 1, ["2"], False),
        ("", "", "auto", 1, [""], False),
        ("MIG-x,MIG-y", "xy", "auto", 1, ["MIG-x"], False),
        (None, "acdb", "cuda", 1, ["0"], False),
        ("3,0,2", "bad", "cuda:1", 1, ["0", "2"], True),
    ],
)
def test_workers_get_the_freest_cards_and_the_user_is_told_what_to_set(
    four_cards, variable, letters, device, processes, each_worker_sees, is_said
):
    four_cards(variable, letters)
    chosen, notes = choosing.choose_cards(device, processes, len(each_worker_sees))
    for number, expected in enumerate(each_worker_sees):
        own = range(number * processes, (number + 1) * processes)
        assert worker_environment(chosen, own, None, online=False)["CUDA_VISIBLE_DEVICES"] == expected
    assert [note.split()[-1] for note in notes] == [f"CUDA_VISIBLE_DEVICES={each_worker_sees[0]}"] * is_said


@pytest.mark.slow
def test_the_chosen_card_is_in_the_opening_lines_and_the_result(four_cards, tmp_path, capsys):
    four_cards("90,91", "ac")  # No machine has these, so the trials themselves run on the CPU.
    result = autofit.search(tiny.folder(tmp_path), seq=32, batch=1, out=tmp_path / "run", **tiny.ONE_CANDIDATE)
    opening = capsys.readouterr().err.partition("Budget")[0]
    assert "took cuda:1 (A100), which has the most free memory" in opening
    assert "CUDA_VISIBLE_DEVICES=91" in opening and "CUDA_VISIBLE_DEVICES=91" in str(result)


def test_rocm_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(autofit.AutofitError, match=r"ROCm.*device=cpu"):
        Cuda()


def test_spilling_is_refused_on_wsl2_alone(monkeypatch):
    card = DeviceFacts(kind="cuda", name="card", available_bytes=GIB, fp32_flops=1, half_flops=1)
    spilling = Settings(allow_spill=True)
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-45-generic")
    assert memory_for(spilling, card) == GIB
    monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    assert memory_for(Settings(), card) == GIB
    with pytest.raises(autofit.AutofitError, match=r"WSL2.*Leave allow_spill out"):
        memory_for(spilling, card)


@pytest.mark.slow
def test_a_process_with_no_room_to_ask_has_no_free_memory():
    code = """
import os, resource, psutil, torch
from autofit.devices.own_process import free_bytes
cpu = torch.device("cpu")
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**22, resource.RLIM_INFINITY))
assert free_bytes(cpu) > 2**21
held = [None] * 10_000
try:
    for index in range(len(held)):
        held[index] = bytes(16_384)
except MemoryError:
    os._exit(0 if free_bytes(cpu) < 2**18 else 2)
os._exit(3)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
