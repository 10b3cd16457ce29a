"""The host's memory, which is a CPU worker's device memory."""

import ctypes
import os
import resource
import time
from pathlib import Path

_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")
_WORKER_MEMORY_FRACTION = 0.8
"""For all workers together. The rest is for the HTTP processes and their arenas."""
_TRIM_INTERVAL_S = 10


def read_host_memory_bytes() -> int:
    """Return the machine's memory, or the container's limit if that is lower."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CGROUP_LIMIT_PATH.read_text().strip() if _CGROUP_LIMIT_PATH.exists() else "max"
    return physical_bytes if limit == "max" else min(physical_bytes, int(limit))


def limit_process_memory(worker_count: int) -> None:
    """Make an oversized allocation fail. Linux would grant it, and the OOM killer would later end the worker."""
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limit = mapped_bytes + int(read_host_memory_bytes() * _WORKER_MEMORY_FRACTION) // worker_count
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if soft_limit == resource.RLIM_INFINITY or limit < soft_limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))


def trim_heap_periodically() -> None:
    """Tensors of mixed sizes fragment glibc's heap, and only `malloc_trim` returns the free pages inside it."""
    while True:
        time.sleep(_TRIM_INTERVAL_S)
        ctypes.CDLL(None).malloc_trim(0)
