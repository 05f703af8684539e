"""What the machine has left for this process: memory within every limit that binds it, and disk."""

import os
import platform
import re
import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_FILES = {"cgroup2": ("memory.max", "anon"), "cgroup": ("memory.limit_in_bytes", "total_rss")}
"""Each version's file with the limit, and the line of memory.stat with what cannot be reclaimed."""


def processor_name() -> str:
    model = re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *_room_in_rlimits(), *room_in_cgroups()])


def _room_in_rlimits() -> Iterator[int]:
    """Yield the room under `ulimit -d` and under `ulimit -v`, where they are set."""
    held = psutil.Process().memory_info()
    for limit, used in ((resource.RLIMIT_DATA, held.data), (resource.RLIMIT_AS, held.vms)):
        soft, _ = resource.getrlimit(limit)
        if soft != resource.RLIM_INFINITY:
            yield max(soft - used, 0)


def room_in_cgroups(process: Path = Path("/proc/self")) -> Iterator[int]:
    """Yield the room in the process's cgroup and in each above it: a scheduler limits the group of the whole job."""
    own_groups = _own_cgroups(process)
    for line in (process / "mountinfo").read_text().splitlines():
        root, mount_point = line.split()[3:5]
        file_system = line.partition(" - ")[2].split()[0]
        if file_system not in own_groups:
            continue
        own = Path(os.path.relpath(own_groups[file_system], root))
        for group in (own, *own.parents):
            room = _room_in_cgroup(Path(mount_point, group), file_system)
            if room is not None:
                yield room


def _own_cgroups(process: Path) -> dict[str, str]:
    """Return the path of the group that limits the process's memory, for each version of cgroups."""
    paths = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = path
        elif "memory" in controllers:
            paths["cgroup"] = path
    return paths


def _room_in_cgroup(group: Path, version: str) -> int | None:
    """Return None if the group has no limit."""
    limit_file, usage_field = _CGROUP_FILES[version]
    if not (group / limit_file).exists():
        return None
    limit = (group / limit_file).read_text().strip()
    if not limit.isdigit():
        return None
    usage: dict[str, str] = {}
    statistics = group / "memory.stat"
    if statistics.exists():  # gVisor has none.
        usage = dict(line.split() for line in statistics.read_text().splitlines())
    used = int(usage.get(usage_field) or psutil.Process().memory_info().rss)
    return max(int(limit) - used, 0)


def free_disk_bytes(folder: Path | None) -> int:
    """Return the room on the disk where the folder is or will be. None stands for the temporary folder."""
    path = (folder or Path(tempfile.gettempdir())).absolute()
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    return shutil.disk_usage(existing).free
