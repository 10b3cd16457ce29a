"""The interface of the CPU and GPU transfers.

A batch of small requests is staged: the host packs all inputs into one buffer, and copies the outputs out of it. The
tensors of a large request are transferred directly from the arena and back.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewire.jobs.types import InlineTensor
from tilewire.worker.request import SharedMemoryOwner, StageTimings, WorkerRequest

STAGING_BYTES = 4 << 20


class PendingBatch:
    """A batch that the device has been given. Instances are reused, so that their addresses repeat."""

    def __init__(self, *, pinned: bool) -> None:
        self.staging_tensor = torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=pinned)
        self.staging: memoryview = self.staging_tensor.numpy().data
        self.staged_outputs: list[tuple[memoryview, int]] = []
        """The destination of each output, and its offset in `staging`."""
        self.timings: StageTimings = (0.0, 0.0, 0.0)

    def poll_timings(self) -> StageTimings | None:
        """Return None until the device is done with the batch and its arena blocks. The outputs are then complete."""
        while self.staged_outputs:
            destination, offset = self.staged_outputs.pop()
            destination[:] = self.staging[offset : offset + len(destination)]
        return self.timings


class Transfers(ABC):
    """The loop calls `begin_batch` and `end_batch` around each batch. All tensors here are flat uint8."""

    batch: PendingBatch
    """The current one."""

    @abstractmethod
    def begin_batch(self) -> None: ...

    @abstractmethod
    def upload_tensors(self, request: WorkerRequest, tensors: Sequence[InlineTensor]) -> list[Tensor]:
        """Return the tensors in device memory that is valid for this batch only."""

    @abstractmethod
    def allocate_output(self, request: WorkerRequest, name: str) -> Tensor:
        """Return the device memory in which to compute one of the request's reserved outputs."""

    @abstractmethod
    def download_tensor(self, request: WorkerRequest, name: str, data: Tensor) -> None:
        """Respond with an existing tensor, as it is when this batch ends."""

    @abstractmethod
    def start_kernels(self) -> None:
        """Mark the end of the upload stage."""

    @abstractmethod
    def end_batch(self) -> PendingBatch: ...

    def check_device(self) -> None:  # noqa: B027
        """Raise `DeviceError` if the device can run no more work."""

    def unpin_memory(self, owner: SharedMemoryOwner) -> None:  # noqa: B027
        """Call when an HTTP process has exited or a region is unregistered."""


def wrap_buffer(buffer: memoryview | bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8) if buffer else torch.empty(0, dtype=torch.uint8)
