"""The verdict on a trial that raised an error, or whose worker died."""

import signal
from typing import NamedTuple

from autofit.devices import out_of_memory
from autofit.devices.out_of_memory import OutOfMemory
from autofit.devices.types import DEVICE_TYPES
from autofit.errors import KnobHadNoEffect
from autofit.records.trial import Outcome
from autofit.safe_text import without_secrets

HOST_RAN_OUT = "the host, not the card, ran out of memory"
"""The start of such a trial's reason. Its outcome is a crash, so that nothing learns from it what the card holds."""

_CONVERSION = "automatic conversion of the weights"
"""A quantizing load reports every error this way, and logs the real one."""
_LONGEST_REASON = 400


class EvaluationDoesNotFit(Exception):
    """Evaluation runs out of memory at every batch size."""


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str
    spoils_worker: bool = True


def read_error(error: BaseException, device: str, log: str = "") -> Verdict:
    """Judge a trial by the error that it raised. `log` is what the worker printed during the trial."""
    if found := out_of_memory.find_in_error(error):
        return _verdict_on(found, device)
    if _CONVERSION in str(error) and (found := out_of_memory.find_in_text(log)):
        return _verdict_on(found, device)._replace(spoils_worker=True)
    if isinstance(error, EvaluationDoesNotFit):
        return Verdict(Outcome.OOM, without_secrets(str(error)), spoils_worker=False)
    if isinstance(error, KnobHadNoEffect):
        return Verdict(Outcome.UNSUPPORTED, without_secrets(str(error)), spoils_worker=False)

    reason = _shorten(out_of_memory.in_words(error))
    if out_of_memory.is_ambiguous(reason):
        reason += " (a full card can cause this, and so can a bug; it is not counted as out of memory)"
    if isinstance(error, NotImplementedError | ImportError) and not out_of_memory.is_sticky(reason):
        return Verdict(Outcome.UNSUPPORTED, reason)
    return Verdict(Outcome.CRASHED, reason)


def read_death(status: int | None, device: str, log: str) -> Verdict:
    """Judge a trial whose worker ended without an answer. `status` is its exit status, or minus the signal."""
    if status == -signal.SIGKILL:
        return Verdict(Outcome.CRASHED, "the worker was killed, by someone or by the host running out of memory")

    last_lines = log.strip().splitlines()[-3:]
    # An uncaught C++ error, such as one in NCCL's watchdog, is followed by a long stack.
    _, aborted, cause = log.rpartition("terminate called after throwing")
    if found := out_of_memory.find_in_text(cause if aborted else "\n".join(last_lines)):
        return _verdict_on(found, device)._replace(spoils_worker=True)

    if status is not None and status < 0:
        return Verdict(Outcome.CRASHED, f"the worker died: {signal.strsignal(-status)}")
    reason = "the worker was lost" if status is None else f"the worker exited with status {status}"
    if last_lines:
        reason += f": {_shorten(last_lines[-1])}"
    return Verdict(Outcome.CRASHED, reason)


def _verdict_on(found: OutOfMemory, device: str) -> Verdict:
    if not found.counts_against(DEVICE_TYPES[device]):
        return Verdict(Outcome.CRASHED, f"{HOST_RAN_OUT}: {_shorten(found.message)}")
    # The host's allocator begins with the C++ assertion that failed, which tells the user nothing.
    start = max(found.message.find("DefaultCPU"), 0)
    return Verdict(Outcome.OOM, _shorten(found.message[start:]), spoils_worker=found.spoils_process)


def _shorten(text: str) -> str:
    line = without_secrets(" ".join(text.split()))  # Before the cut, which could hide that it is one.
    if len(line) <= _LONGEST_REASON:
        return line
    return f"{line[: _LONGEST_REASON - 3]}..."
