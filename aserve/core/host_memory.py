"""How much more memory this process can take."""

import psutil

from aserve.core.cgroups import memory_room


def free_host_memory() -> int:
    return int(min(psutil.virtual_memory().available, memory_room()))
