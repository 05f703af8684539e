import signal

import device_contract
import pytest

from autofit.measure.failures import KnobHadNoEffect, read_death, read_error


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
