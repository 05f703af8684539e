"""What the leader of a job's tuning asks of the other ranks, and their side of it."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autofit.devices.to_host import moved_to_host
from autofit.devices.types import DeviceFacts
from autofit.records.run import Run
from autofit.runner.across_ranks import FollowingRunner
from autofit.runner.messages import Job
from autofit.runner.ranks import LEADER, Ranks
from autofit.scratch import temporary_folder
from autofit.trainers.script import Script
from autofit.tuning.caller import Caller
from autofit.tuning.request import read_tuning_keys

_PIECE_BYTES = 16 * 2**20


class AskForDevice:
    """Answered with a `DeviceNow`, for the key of a saved tuning."""


@dataclass(frozen=True)
class AskForCopy:
    """Answered with whichever of these copies of the script the rank can read, or with None to be sent one."""

    copies: list[Path]


@dataclass(frozen=True)
class Piece:
    """A part of one of the copy's files. The last piece is empty, and is answered with where the copy now is."""

    name: str
    content: bytes


class AskForRoom:
    """Answered with the rank's `Room`, once its model has left the card."""


@dataclass(frozen=True)
class Room:
    device: DeviceFacts
    memory: int | None
    """The `memory` that was given, within any cap that the rank has set on itself."""
    host: str


@dataclass(frozen=True)
class Answer:
    run: Run
    folder: Path


def share_copy(ranks: Ranks, file: Path) -> None:
    """Send the copy of the script to one rank on each disk that has none."""
    copies = [file]
    for rank in sorted(ranks.links):
        ranks.send(rank, AskForCopy(copies))
        if ranks.receive(rank):
            continue
        for part in file.parent.glob(f"{file.stem}.*"):
            with part.open("rb") as opened:
                while content := opened.read(_PIECE_BYTES):
                    ranks.send(rank, Piece(part.name, content))
        ranks.send(rank, Piece(file.name, b""))
        copies.append(ranks.receive(rank))


def follow(ranks: Ranks, script: Script, caller: Caller, given: Mapping[str, Any]) -> Answer:
    """Do as the leader asks, until it has the answer."""
    with contextlib.ExitStack() as held:
        follower = _Follower(ranks, script, caller, given, held)
        while not isinstance(message := ranks.receive(LEADER), Answer):
            follower.act_on(message)
        return message


class _Follower:
    def __init__(
        self, ranks: Ranks, script: Script, caller: Caller, given: Mapping[str, Any], held: contextlib.ExitStack
    ) -> None:
        self._ranks = ranks
        self._script = script
        self._caller = caller
        self._given = given
        self._held = held
        self._runner = held.enter_context(FollowingRunner(caller.device_setting, ranks))
        self._folder = held.enter_context(temporary_folder())
        self._copy: Path | None = None

    def act_on(self, message: object) -> None:
        match message:
            case Job():
                self._runner.take_part(replace(message, inputs=replace(message.inputs, script=self._copy)))
            case AskForDevice():
                self._ranks.send(LEADER, self._caller.device_now(self._memory()))
            case AskForCopy(copies):
                self._copy = next(filter(_is_in_own_temporary_folder, copies), None)
                self._ranks.send(LEADER, self._copy)
            case Piece(name, b""):
                self._copy = self._folder / name
                self._ranks.send(LEADER, self._copy)
            case Piece(name, content):
                with (self._folder / name).open("ab") as part:
                    part.write(content)
            case AskForRoom():
                self._ranks.send(LEADER, self._room())

    def _memory(self) -> int | None:
        """Read it only now. The leader has refused by then what every rank would."""
        settings, _ = read_tuning_keys(self._given, self._script.args.device.type)
        return settings.memory

    def _room(self) -> Room:
        self._held.enter_context(moved_to_host(self._caller.tensors()))
        device = self._runner.call("autofit.worker.serving:describe_device", self._script.args.device.type)
        return room_of(self._caller, device, self._memory())


def room_of(caller: Caller, device: DeviceFacts, memory: int | None) -> Room:
    return Room(device, caller.room(device, memory), host=os.uname().nodename)


def smallest_of(rooms: list[Room]) -> tuple[DeviceFacts, int | None]:
    """Return the leader's device with no more memory than any rank has, and the least `memory` that one was given."""
    hosts = [room.host for room in rooms]
    available = []
    for room in rooms:
        sharing_ranks = 1 if room.device.type.has_own_memory else hosts.count(room.host)
        available.append(room.device.available_bytes // sharing_ranks)
    device = replace(rooms[LEADER].device, available_bytes=min(available), ranks_on_host=max(map(hosts.count, hosts)))
    return device, min((room.memory for room in rooms if room.memory is not None), default=None)


def _is_in_own_temporary_folder(copy: Path) -> bool:
    return copy.is_relative_to(tempfile.gettempdir()) and copy.exists()
