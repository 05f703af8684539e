"""The ranks of the user's job while they tune. Rank 0 leads, and has a socket to each of the others, which follow.

A socket has no timeout, as a collective has, and it tells at once when the other end has died. Messages are pickled,
as in torch's own object collectives. Only a process that can read the job's store knows the token that lets it in.
"""

import contextlib
import hmac
import pickle
import secrets
import socket
import struct
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from types import TracebackType
from typing import Any, NamedTuple

from autofit.errors import AutofitError, BadInput

LEADER = 0
_GREETING = struct.Struct("32sI")
"""The token, and the rank that connects."""
_GREETING_SECONDS = 10
_QUIET_SECONDS = 30
_CALL_ON_EVERY_RANK = "Call autofit on every rank of the job, not only on the main process."


class Invitation(NamedTuple):
    """What the leader leaves in the job's store for the others."""

    host: str
    port: int
    token: str


class Failure(NamedTuple):
    rank: int
    """The rank that prints the error in full."""
    error: BaseException


class RankFailed(BaseException):
    """Another rank has failed. Like Ctrl-C, this passes by every handler that would go on with the search."""


class Ranks:
    """One rank's view of its job. A process that is in no job is the only rank, and leads."""

    def __init__(self, number: int = LEADER, count: int = 1) -> None:
        self.number = number
        self.count = count
        self.leader_host = "localhost"
        self.links: dict[int, Connection] = {}
        """The leader's to each follower, or a follower's to the leader."""
        self._failure: Failure | None = None

    @property
    def leads(self) -> bool:
        return self.number == LEADER

    @contextlib.contextmanager
    def inviting(self, host: str, patience: float) -> Iterator[Invitation]:
        """Yield an invitation to pass on, and on leaving wait so many seconds for every follower to take it."""
        has_ipv6 = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
        with socket.create_server(("", 0), family=family, dualstack_ipv6=has_ipv6, backlog=self.count) as server:
            invitation = Invitation(host, server.getsockname()[1], secrets.token_hex(16))
            yield invitation
            quiet_seconds = min(_QUIET_SECONDS, patience / 2)
            absent = self._admit_all(server, invitation.token, quiet_seconds)
            if absent:
                # By the end of the wait, their own timeout in a collective may have ended the job.
                print(f"autofit: waiting for rank {absent[0]}. {_CALL_ON_EVERY_RANK}", file=sys.stderr)
                absent = self._admit_all(server, invitation.token, patience - quiet_seconds)
            if absent:
                raise not_every_rank(absent[0], patience)

    def _admit_all(self, server: socket.socket, token: str, seconds: float) -> list[int]:
        """Return the followers that have not come after so many seconds."""
        deadline = time.monotonic() + seconds
        while absent := sorted(set(range(1, self.count)) - self.links.keys()):
            if not wait([server], deadline - time.monotonic()):
                break
            self._admit(server.accept()[0], token)
        return absent

    def _admit(self, caller: socket.socket, token: str) -> None:
        with caller, contextlib.suppress(OSError, struct.error):  # Anything else may knock on an open port.
            caller.settimeout(_GREETING_SECONDS)
            their_token, rank = _GREETING.unpack(caller.recv(_GREETING.size, socket.MSG_WAITALL))
            if hmac.compare_digest(their_token, token.encode()):
                self.links[rank] = _as_link(caller)

    def accept(self, invitation: Invitation) -> None:
        """Connect a follower to its leader."""
        try:
            with socket.create_connection((invitation.host, invitation.port)) as leader:
                leader.sendall(_GREETING.pack(invitation.token.encode(), self.number))
                self.links[LEADER] = _as_link(leader)
        except OSError as error:
            raise AutofitError(
                f"Rank {self.number} cannot reach rank 0 at {invitation.host}, port {invitation.port} "
                f"({error.strerror}). If rank 0 is still running, set MASTER_ADDR to the address of its node."
            ) from None
        self.leader_host = invitation.host

    def send(self, rank: int, message: object) -> None:
        with contextlib.suppress(OSError):  # The next `receive` says why that rank has gone.
            self.links[rank].send(message)

    def send_to_all(self, message: object) -> None:
        for rank in self.links:
            self.send(rank, message)

    def receive(self, rank: int) -> Any:
        """Wait for this rank's next message, however long it takes."""
        if self._failure:
            raise RankFailed
        try:
            message = self.links[rank].recv()
        except (EOFError, OSError, pickle.UnpicklingError):
            lost = f"Rank {rank} ended in the middle of tuning. Start the job again, and its search goes on."
            message = Failure(self.number, AutofitError(lost))
        if isinstance(message, Failure):
            self._failure = message
            raise RankFailed
        return message

    def ask_all(self, question: object) -> list[Any]:
        """Return every follower's answer."""
        self.send_to_all(question)
        return [self.receive(rank) for rank in sorted(self.links)]

    def wait(self, others: Sequence[Connection], seconds: float | None) -> tuple[list[int], list[Connection]]:
        """Wait until a rank, or one of the `others`, has a message. Return the ranks and the others that have one."""
        if self._failure:
            raise RankFailed
        ready = wait([*self.links.values(), *others], seconds)
        return [rank for rank, link in self.links.items() if link in ready], [each for each in others if each in ready]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise any rank's error on all of them, so that they take the same way through the user's script."""
        try:
            yield
        except RankFailed:
            assert self._failure is not None
            self._tell_of(self._failure)
            raise self._failure.error from None
        except BaseException as error:
            self._tell_of(Failure(self.number, error))
            raise
        finally:
            for link in self.links.values():
                link.close()

    def _tell_of(self, failure: Failure) -> None:
        error = failure.error
        is_interrupt = isinstance(error, KeyboardInterrupt)  # Ctrl-C usually reaches every rank.
        printing_rank = LEADER if is_interrupt else failure.rank
        if self.number != printing_rank:
            _print_one_line_for(error, f"autofit: rank {self.number} stops too. Rank {printing_rank} says why.")
        if not (is_interrupt or isinstance(error, AutofitError)):  # The user's own class may not unpickle.
            error = AutofitError(f"Tuning ended on rank {failure.rank} ({type(error).__name__}: {error}).")
        self.send_to_all(Failure(failure.rank, error))


def not_every_rank(absent: int, seconds: float) -> BadInput:
    return BadInput(f"Rank {absent} did not begin tuning within {seconds:.0f} s (ddp_timeout). {_CALL_ON_EVERY_RANK}")


def _as_link(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # A node that loses power closes nothing.
    return Connection(connected.detach())


def _print_one_line_for(error: BaseException, line: str) -> None:
    """If this very error ends the program, print the line in place of its traceback."""
    usual = sys.excepthook
    error_id = id(error)  # The error itself would keep its frames, and their tensors, for good.
    error_class = type(error)

    def hook(kind: type[BaseException], value: BaseException, traceback: TracebackType | None) -> None:
        if id(value) == error_id and kind is error_class:
            print(line, file=sys.stderr)
        else:
            usual(kind, value, traceback)

    sys.excepthook = hook
