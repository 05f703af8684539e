"""What the machine has left for this process: memory within every limit that binds it, and disk."""

import os
import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_FILES = {"cgroup2": ("memory.max", "anon"), "cgroup": ("memory.limit_in_bytes", "total_rss")}
"""For each version: the file with the limit, and the line of memory.stat with what cannot be reclaimed."""


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *_room_in_rlimits(), *room_in_cgroups()])


def _room_in_rlimits() -> Iterator[int]:
    """`ulimit -d` and `ulimit -v`."""
    held = psutil.Process().memory_info()
    for limit, used in ((resource.RLIMIT_DATA, held.data), (resource.RLIMIT_AS, held.vms)):
        if (soft := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            yield max(soft - used, 0)


def room_in_cgroups(process: Path = Path("/proc/self")) -> Iterator[int]:
    """A scheduler limits the job's group, which is an ancestor of the process's own."""
    lines = (line.split(":", 2) for line in (process / "cgroup").read_text().splitlines())
    groups = {"cgroup" if names else "cgroup2": path for _, names, path in lines if not names or "memory" in names}
    for line in (process / "mountinfo").read_text().splitlines():
        (root, mount), kind = line.split()[3:5], line.partition(" - ")[2].split()[0]
        if kind not in groups:
            continue
        limit_file, field = _CGROUP_FILES[kind]
        own = Path(os.path.relpath(groups[kind], root))
        for group in (Path(mount, part) for part in (own, *own.parents)):
            if (group / limit_file).exists() and (limit := (group / limit_file).read_text().strip()).isdigit():
                statistics = group / "memory.stat"  # gVisor has none.
                usage = dict(map(str.split, statistics.read_text().splitlines())) if statistics.exists() else {}
                yield max(int(limit) - int(usage.get(field) or psutil.Process().memory_info().rss), 0)


def free_disk_bytes(folder: Path | None) -> int:
    """On the disk where the folder is or will be. None stands for the temporary folder."""
    path = (folder or Path(tempfile.gettempdir())).absolute()
    return shutil.disk_usage(next(each for each in (path, *path.parents) if os.path.exists(each))).free
