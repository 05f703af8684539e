"""What the search and its workers say to each other. Pickled, over a socket that only they hold."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from autofit.data.sample import Sample
from autofit.devices.types import DeviceFacts
from autofit.records.run import Environment
from autofit.records.trial import Kind, Trial
from autofit.spec.facts import ModelFacts, SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload

NUMBER = struct.Struct("i")
"""The fork server answers each socket that it is sent with the worker's pid, and later with its exit status."""


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    workload: Workload
    """The workload that was probed, with the task and its lengths filled in."""
    model: ModelFacts
    device: DeviceFacts
    environment: Environment
    notes: tuple[str, ...]


class Inspection(NamedTuple):
    probed: ProbeResult
    own: Candidate
    checkpoints_anyway: bool
    """Checkpointing is on in the model itself, where no argument can turn it off."""
    positions: int = 0
    """How many positions a row of images or audio has, in the first of the model's own layers."""


@dataclass(frozen=True, kw_only=True)
class TrialInputs:
    """What trials need of the user's, beside the workload."""

    sample: Sample | None = None
    evaluation_samples: tuple[Sample, ...] = ()
    """One sample for each evaluation set."""
    script: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Membership:
    """A worker's place in a trial's own group, which has one worker from each rank of the user's job."""

    rank: int
    backend: str
    host: str = "localhost"
    port: int = 0
    """Where the first worker keeps the group's store. It takes any free port, and answers with `Listening`."""


@dataclass(frozen=True)
class Listening:
    port: int


@dataclass(frozen=True, kw_only=True)
class Job:
    context: SearchContext
    candidate: Candidate
    kind: Kind
    scratch: Path
    inputs: TrialInputs = TrialInputs()
    membership: Membership | None = None
    """Without it, a worker starts all of a trial's processes itself."""

    @property
    def ignores_memory(self) -> bool:
        """Whether it runs in a worker that does not measure memory, because measuring would slow this device."""
        return self.kind in ("retiming", "backends", "comparison") and not self.context.device.type.times_under_cap

    @property
    def times_real_steps(self) -> bool:
        """Whether it times whole steps of the data, in place of composing one from its parts."""
        return self.kind == "backends" or (self.kind == "retiming" and self.candidate.batching != "fixed")


@dataclass(frozen=True)
class Call:
    """Run a function that needs torch or transformers. It is named, so that the caller need not import it."""

    function: str
    """The function's path, as in `package.module:name`."""
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Heartbeat:
    phase: str


@dataclass(frozen=True, kw_only=True)
class Done:
    trial: Trial
    is_clean: bool
    """Whether the worker verified its reset, and may take another job."""


@dataclass(frozen=True)
class Died:
    """A rank of a group ended without an answer."""

    status: int | None
