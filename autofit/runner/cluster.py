"""Runners on a Ray cluster. Each holds its devices through a placement group, and runs each trial as a task there.

Each trial loads its model anew, and each node downloads a hub model's weights for itself.
"""

import contextlib
import importlib.metadata
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from autofit.devices.types import DeviceType, expected_type
from autofit.errors import AutofitError, BadInput
from autofit.records.trial import Kind, Outcome, Trial
from autofit.runner.failures import Verdict
from autofit.runner.local import LOG_FILE, LocalRunner, failed_trial
from autofit.runner.messages import ProbeResult, TrialInputs
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload
from autofit.values import counted

CONNECT_SECONDS = 5
ANSWER_SECONDS = 30
"""How long to wait for a device to be granted, and for a node to show that it is still there."""


class _RunnerSettings(NamedTuple):
    """What a node builds its LocalRunner from."""

    device: str
    processes: int
    online: bool


@contextlib.contextmanager
def cluster_runners(settings: Settings) -> Iterator[list["RemoteRunner"]]:
    with _connection(str(settings.cluster)) as ray:
        device = expected_type(settings.device, has_cards="GPU" in ray.cluster_resources())
        resource = device.ray_resource
        _check_room(ray, resource, settings)
        groups = [ray.util.placement_group([{resource: settings.processes}]) for _ in range(settings.workers)]
        try:
            granted, _ = ray.wait([group.ready() for group in groups], num_returns=len(groups), timeout=ANSWER_SECONDS)
            if len(granted) < len(groups):
                advice = f"Use workers={len(granted)}, or wait" if granted else "Wait for them"
                raise BadInput(f"Other jobs hold the cluster's {resource}s. {advice}.")
            yield [RemoteRunner(ray, group, device, settings) for group in groups]
        finally:
            for group in groups:
                ray.util.remove_placement_group(group)


def _check_room(ray: Any, resource: str, settings: Settings) -> None:
    """Refuse more workers than the cluster has devices for. All the ranks of a worker must be on one node."""
    processes = settings.processes
    on_each_node = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
    room = sum(count // processes for count in on_each_node)
    if room >= settings.workers:
        return
    advice = f"Use workers={room}" if room else "Add a node, or lower processes"
    needs = f"{counted(processes, resource)} on one node"
    raise BadInput(f"workers={settings.workers}, but the cluster has {needs} {room} times. {advice}.")


@contextlib.contextmanager
def _connection(address: str) -> Iterator[Any]:
    try:
        import ray
    except ImportError:
        raise BadInput("cluster needs Ray. Install it with `pip install 'ray[client]'`.") from None
    if ray.is_initialized():  # The caller's own connection stays as it is.
        yield ray
        return
    try:
        if address != "auto":  # Ray itself would keep trying for minutes.
            parts = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 0), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error).split())[:200]
        raise BadInput(
            f"cluster={address} does not answer ({cause}). Start it with "
            "`ray start --head`, and give HOST:6379 on one of its nodes, or ray://HOST:10001 from elsewhere."
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()


class RemoteRunner:
    def __init__(self, ray: Any, group: Any, device: DeviceType, settings: Settings) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._ray = ray
        self._inputs = TrialInputs()
        self._settings = _RunnerSettings(device.kind, settings.processes, online=settings.trust_remote_code)
        self._options = {
            "num_cpus": 0,
            f"num_{device.ray_resource.lower()}s": settings.processes,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group),
            "max_retries": 0,  # The search runs a lost trial again, and records that it did.
        }
        self._log_file: Path | None = None
        self._task: Any = None
        self._node = self._check_release()

    def probe(self, workload: Workload, device: str | None = None) -> ProbeResult:
        return self._run("probe", workload)

    def call(self, function: str, *arguments: object) -> Any:
        return self._run("call", function, *arguments)

    def fetch_weights(self, workload: Workload) -> None:
        try:
            self._run("fetch_weights", workload)
        except BadInput as error:
            message = f"On the node {self._node}: {error}"
            if os.path.isabs(workload.location):
                message += " Put the model at that path on every node, or use weights=random."
            raise BadInput(message) from None

    def measure(self, context: SearchContext, candidate: Candidate, kind: Kind, deadline: float | None = None) -> Trial:
        seconds = None if deadline is None else deadline - time.monotonic()  # The node has a clock of its own.
        try:
            return self._run("measure", context, candidate, kind, seconds=seconds)
        except _TaskLost as lost:
            return failed_trial(candidate, kind, "load", Verdict(Outcome.CRASHED, str(lost)))

    @contextlib.contextmanager
    def working_in(self, folder: Path) -> Iterator[None]:
        self._log_file = folder / LOG_FILE
        yield

    @contextlib.contextmanager
    def with_inputs(self, inputs: TrialInputs) -> Iterator[None]:
        self._inputs = inputs
        yield

    def interrupt(self) -> None:
        """End whatever is running. It is called from another thread."""
        if self._task is not None:
            self._ray.cancel(self._task, force=True)

    def _check_release(self) -> str:
        """Refuse a node that has another release of autofit. Return the node's name."""

        def release() -> tuple[str, list[str]]:  # Sent whole, as the node may have no autofit to import it from.
            versions = [each.version for each in importlib.metadata.distributions(name="autofit-train")]
            return socket.gethostname(), versions

        ours = importlib.metadata.version("autofit-train")
        node, theirs = self._ray.get(self._submit(release))
        if ours not in theirs:
            installed = " ".join(theirs) or "nowhere"
            raise BadInput(f"The node {node} has autofit {installed}. Install autofit {ours} on it.")
        return str(node)

    def _submit(self, function: Any, *arguments: object) -> Any:
        # With max_calls=0, Ray keeps its worker after a task on a GPU too, and with it the imports.
        return self._ray.remote(max_calls=0)(function).options(**self._options).remote(*arguments)

    def _run(self, method: str, *arguments: object, seconds: float | None = None) -> Any:
        """Call a method of the node's LocalRunner, and return what it returns or raise what it raises."""
        errors = self._ray.exceptions
        try:
            # A task for a dead node would wait for a new one forever, and a new one may have another card.
            self._task = self._submit(_node_name)
            if self._ray.get(self._task, timeout=ANSWER_SECONDS) != self._node:
                raise RunnerLost
            self._task = self._submit(_in_this_nodes_runner, self._settings, self._inputs, method, arguments, seconds)
            answer, log = self._ray.get(self._task)
        except errors.GetTimeoutError:
            raise RunnerLost from None
        except errors.RayTaskError:
            raise
        except errors.RayError as error:
            raise _TaskLost(f"the Ray worker on {self._node} was lost ({type(error).__name__})") from None
        if self._log_file is not None:
            with contextlib.suppress(OSError), self._log_file.open("ab") as kept:
                kept.write(log)
        if isinstance(answer, Exception):
            raise answer
        return answer


class RunnerLost(Exception):
    """The runner's machine is gone."""


class _TaskLost(AutofitError):
    """Ray's worker died, on a node that may still be there."""


def _node_name() -> str:
    return socket.gethostname()


_RUNNERS: dict[object, LocalRunner] = {}
"""A Ray worker's runners. Between tasks each holds only its fork server, which has no part of any device."""


def _in_this_nodes_runner(
    settings: _RunnerSettings, inputs: TrialInputs, method: str, arguments: tuple[object, ...], seconds: float | None
) -> tuple[object, bytes]:
    """Run as Ray's task. Return the method's result or its error, and what the workers printed."""
    if seconds is not None:
        deadline = time.monotonic() + seconds
        arguments = (*arguments, deadline)
    key = settings, os.environ.get("CUDA_VISIBLE_DEVICES")
    if key not in _RUNNERS:
        _RUNNERS[key] = LocalRunner(settings.device, online=settings.online, cards=settings.processes)
    runner = _RUNNERS[key]
    with runner.with_inputs(inputs), runner.recording() as log:
        try:
            answer = getattr(runner, method)(*arguments)
        except (AutofitError, TimeoutError) as error:
            answer = error
    return answer, bytes(log)
