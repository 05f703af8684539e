"""Trials inside the user's job. Each rank forks a worker for its own device, and those workers form a group.

So a trial has the job's own cards, nodes and links. The leader's runner takes the group for one worker, and each
follower passes its worker's messages on.
"""

import contextlib
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from autofit.runner.local import LocalRunner
from autofit.runner.messages import Died, Job, Listening, Membership
from autofit.runner.processes import EXIT_SECONDS, IMPORT_SECONDS, Worker, WorkerLost
from autofit.runner.ranks import LEADER, RankFailed, Ranks


class EndTrial:
    """From the leader: kill your worker."""


@dataclass(frozen=True)
class TrialEnded:
    """From a follower, once its worker's memory is free."""

    log: bytes


class LeadingRunner(LocalRunner):
    def __init__(self, device: str, ranks: Ranks, backend: str) -> None:
        super().__init__(device)
        self._ranks = ranks
        self._backend = backend

    def _fork(self) -> Worker:
        return _Group(super()._fork(), self._ranks, self._backend, keep_log=self._append_to_log)

    def _append_to_log(self, printed: bytes) -> None:
        with self._log_file.open("ab") as log:
            log.write(printed)

    def _needs_own_worker(self, job: Job) -> bool:
        return job.context.workload.processes == self._ranks.count or super()._needs_own_worker(job)


class _Group(Worker):
    """The leader's worker, and the followers' too in a trial on all ranks. Any wait for it notices a rank's failure."""

    def __init__(self, own: Worker, ranks: Ranks, backend: str, keep_log: Callable[[bytes], None]) -> None:
        super().__init__(own.pid, own.connection, own.server)
        self._ranks = ranks
        self._backend = backend
        self._keep_log = keep_log
        self._has_followers = False

    def send(self, message: object) -> None:
        if not (isinstance(message, Job) and message.context.workload.processes == self._ranks.count):
            super().send(message)
            return
        membership = Membership(rank=LEADER, backend=self._backend)
        super().send(replace(message, membership=membership))
        listening: Listening = self.receive(IMPORT_SECONDS)
        self._has_followers = True
        self._ranks.send_to_all(replace(message, membership=replace(membership, port=listening.port)))

    def has_spoken_within(self, seconds: float) -> bool:
        return any(self._ranks.wait([self.connection], seconds))

    def receive(self, patience: float) -> Any:
        ranks, own = self._ranks.wait([self.connection], max(patience, 0))
        if ranks:
            return self._ranks.receive(ranks[0])
        if own:
            return super().receive(0)
        raise TimeoutError

    def end(self) -> int | None:
        if self._has_followers:
            self._ranks.send_to_all(EndTrial())
        status = super().end()
        if self._has_followers:
            with contextlib.suppress(RankFailed):  # This also runs while an error unwinds. The next wait raises it.
                self._collect_logs()
        return status

    def _collect_logs(self) -> None:
        """Read each follower's messages up to the trial's last, so that none is taken for the next trial's."""
        running = set(self._ranks.links)
        deadline = time.monotonic() + 2 * EXIT_SECONDS
        while running and (ready := self._ranks.wait([], deadline - time.monotonic())[0]):
            message = self._ranks.receive(ready[0])
            if isinstance(message, TrialEnded):
                self._keep_log(message.log)
                running.remove(ready[0])


class FollowingRunner(LocalRunner):
    def __init__(self, device: str, ranks: Ranks) -> None:
        super().__init__(device)
        self._ranks = ranks

    def take_part(self, job: Job) -> None:
        """Run this rank's part of a trial, until the leader ends it."""
        assert job.membership is not None
        membership = replace(job.membership, rank=self._ranks.number, host=self._ranks.leader_host)
        scratch = job.scratch
        if not scratch.is_dir():  # The leader's disk is not shared with this node.
            scratch = self._scratch
            scratch.mkdir(exist_ok=True)
        with self.recording() as log:
            try:
                worker = self._fresh_worker()
                worker.send(replace(job, membership=membership, scratch=scratch))
                self._pass_on_messages(worker)
            except WorkerLost:
                self._ranks.send(LEADER, Died(self._retire_worker()))
            self._ranks.receive(LEADER)  # EndTrial.
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._ranks.send(LEADER, TrialEnded(bytes(log)))

    def _pass_on_messages(self, worker: Worker) -> None:
        """Return when the leader has something to say."""
        while not self._ranks.wait([worker.connection], None)[0]:
            self._ranks.send(LEADER, worker.receive(0))
