"""Counts resident memory against `--max-resident-bytes`."""

import torch
from torch import Tensor

from tilewire.errors import OutOfMemory
from tilewire.jobs.state import ResourceKind
from tilewire.settings import Limits
from tilewire.worker.host_memory import read_host_memory_bytes
from tilewire.worker.state.undo_log import UndoLog

_RESIDENT_FRACTION_OF_GPU = 0.8
_RESIDENT_FRACTION_OF_HOST = 0.5
"""The rest is for requests and their intermediates."""


class MemoryQuota:
    def __init__(self, device: torch.device, limits: Limits, worker_count: int, undo_log: UndoLog) -> None:
        self.device = device
        self.undo_log = undo_log
        if device.type == "cpu":
            self.device_bytes, fraction = read_host_memory_bytes() // worker_count, _RESIDENT_FRACTION_OF_HOST
        else:
            workers_per_gpu = -(-worker_count // torch.cuda.device_count())
            self.device_bytes = torch.cuda.get_device_properties(device).total_memory // workers_per_gpu
            fraction = _RESIDENT_FRACTION_OF_GPU
        self.limit = int(limits.max_resident_bytes or self.device_bytes * fraction)
        self._hint = limits.model_copy(update={"max_resident_bytes": self.limit}).format_limit_hint(
            "max_resident_bytes"
        )
        self.used_bytes: dict[ResourceKind, int] = {"tensor": 0, "cache": 0}

    def add_usage(self, kind: ResourceKind, nbytes: int) -> None:
        """Raise `OutOfMemory` if that would exceed the limit. `nbytes` is negative for memory that is released."""
        if nbytes > (free_bytes := self.limit - sum(self.used_bytes.values())):
            raise OutOfMemory(
                f"the {kind} needs {nbytes} more bytes, and {free_bytes} are free; "
                f"delete resident state that is no longer needed; {self._hint}"
            )
        self.undo_log.record_undo(self.used_bytes.__setitem__, kind, self.used_bytes[kind])
        self.used_bytes[kind] += nbytes

    def allocate_bytes(self, nbytes: int) -> Tensor:
        """Return uninitialized memory, for which the caller has already called `add_usage`."""
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def check_free_memory(self, working_bytes: int) -> None:
        """Linux overcommits, so a larger allocation would succeed, and the OOM killer would then end the worker."""
        if working_bytes > (free_bytes := self.device_bytes - sum(self.used_bytes.values())):
            raise OutOfMemory(f"the request needs {working_bytes} bytes of memory, and at most {free_bytes} are free")
