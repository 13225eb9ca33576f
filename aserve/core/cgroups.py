"""The limits of this process's control group, which a container or a batch system sets."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
# The limit, what is in use, and the prefix of the statistics that include subgroups: v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cpu_quota() -> float:
    """In cores. Infinite if there is none."""
    cores = math.inf
    for group in _groups("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                cores = min(cores, quota / period if quota > 0 else math.inf)
    return cores


def memory_room() -> float:
    """What all of the group's processes together may still take. Cached files count as free."""
    room = math.inf
    for group in _groups("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                left = int((group / limit).read_text()) - int((group / usage).read_text())
                statistics = (group / "memory.stat").read_text()
                files = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", statistics, re.MULTILINE)
                room = min(room, max(left + sum(map(int, files)), 0))
    return room


@cache
def _groups(controller: str) -> list[Path]:
    return [folder for folder in _candidates(controller) if folder.is_dir()]


def _candidates(controller: str) -> Iterator[Path]:
    """This process's group and those above it. A container may see its own as the topmost."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_MOUNT / controllers / each for each in (own, *own.parents))
