"""Transfers to and from a GPU. Large ones have their own streams, so they overlap the kernels of other batches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewire.jobs.types import InlineTensor
from tilewire.wire.tensors import HostTensor
from tilewire.worker.request import SharedMemoryOwner, StageTimings, WorkerRequest
from tilewire.worker.transfers.base import PendingBatch, Transfers, wrap_buffer
from tilewire.worker.transfers.pinned_memory import PinnedMemory
from tilewire_kernels.errors import DeviceError

_MIN_OWN_STREAM_BYTES = 1 << 19
"""A smaller transfer takes less time than switching streams does."""


class _GpuPendingBatch(PendingBatch):
    def __init__(self, free_batches: list["_GpuPendingBatch"]) -> None:
        super().__init__(pinned=True)
        self._free_batches = free_batches
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        self.recorded: dict[int, torch.cuda.Event] = {}
        """Event i starts stage i, and ends the one before. A staged batch records only those around its kernels."""
        self.downloads: list[tuple[WorkerRequest, Tensor, Tensor]] = []
        """Each with its host and device memory. They keep their tensors alive until the batch completes."""

    def record_event(self, index: int, stream: torch.cuda.Stream) -> torch.cuda.Event:
        event = self.recorded[index] = self._events[index]
        event.record(stream)
        return event

    def poll_timings(self) -> StageTimings | None:
        events = self.recorded
        if not events[max(events)].query():
            return None
        upload_s, kernel_s, download_s = [
            events[i].elapsed_time(events[i + 1]) / 1e3 if i in events and i + 1 in events else 0.0 for i in range(3)
        ]
        self.timings = upload_s, kernel_s, download_s
        events.clear()
        self.downloads.clear()
        self._free_batches.append(self)
        return super().poll_timings()


class GpuTransfers(Transfers):
    batch: _GpuPendingBatch

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._compute_stream, self._upload_stream, self._download_stream = (torch.cuda.Stream(device) for _ in range(3))
        torch.cuda.set_stream(self._compute_stream)
        self._pinned: dict[SharedMemoryOwner, PinnedMemory] = {}
        self._free_batches: list[_GpuPendingBatch] = []

    def begin_batch(self) -> None:
        self.batch = self._free_batches.pop() if self._free_batches else _GpuPendingBatch(self._free_batches)
        self._downloads_resident_tensor = False

    def upload_tensors(self, request: WorkerRequest, tensors: Sequence[InlineTensor]) -> list[Tensor]:
        nbytes = sum([tensor.nbytes for tensor in tensors if not isinstance(tensor, HostTensor)])
        stream = self._upload_stream if nbytes >= _MIN_OWN_STREAM_BYTES else self._compute_stream
        self.batch.record_event(0, stream)
        torch.cuda.set_stream(stream)  # The context manager takes several times as long.
        try:
            uploaded = [self._upload_tensor(request, tensor) for tensor in tensors]
        finally:  # Even a batch that fails must not complete while the device reads its body.
            torch.cuda.set_stream(self._compute_stream)
            self._compute_stream.wait_event(self.batch.record_event(1, stream))
        for data in uploaded:
            data.record_stream(self._compute_stream)
        return uploaded

    def allocate_output(self, request: WorkerRequest, name: str) -> Tensor:
        data = torch.empty(request.locate_output(name)[2], dtype=torch.uint8, device=self._device)
        self._queue_download(request, name, data)
        return data

    def download_tensor(self, request: WorkerRequest, name: str, data: Tensor) -> None:
        self._downloads_resident_tensor = True
        self._queue_download(request, name, data)

    def start_kernels(self) -> None:
        if 1 not in self.batch.recorded:
            self.batch.record_event(1, self._compute_stream)

    def end_batch(self) -> PendingBatch:
        batch, stream = self.batch, self._compute_stream
        computed = batch.record_event(2, stream)
        if batch.downloads:
            # Later batches can write to a resident tensor, so its download stays in the order of their stream.
            nbytes = sum([data.numel() for *_, data in batch.downloads])
            if nbytes >= _MIN_OWN_STREAM_BYTES and not self._downloads_resident_tensor:
                stream = self._download_stream
                stream.wait_event(computed)
            torch.cuda.set_stream(stream)
            for request, host, device in batch.downloads:
                if not request.failure:  # Its outputs are uninitialized memory, which a region would expose.
                    host.copy_(device, non_blocking=True)
            batch.record_event(3, stream)
            torch.cuda.set_stream(self._compute_stream)
        return batch

    def check_device(self) -> None:
        try:
            torch.cuda.synchronize(self._device)
        except RuntimeError as error:
            raise DeviceError(f"its GPU had a fault ({str(error).splitlines()[0]})") from None

    def unpin_memory(self, owner: SharedMemoryOwner) -> None:
        if memory := self._pinned.pop(owner, None):
            memory.unpin_all()

    def _upload_tensor(self, request: WorkerRequest, tensor: InlineTensor) -> Tensor:
        if isinstance(tensor, HostTensor):
            # A copy from pageable memory has left the host buffer by the time it returns.
            return wrap_buffer(bytearray(tensor.data)).to(self._device, non_blocking=True)
        data = torch.empty(tensor.nbytes, dtype=torch.uint8, device=self._device)
        owner, offset = request.locate_input(tensor)
        for host, device in self._get_pinned_memory(owner).split_by_chunk(offset, data):
            device.copy_(host, non_blocking=True)
        return data

    def _queue_download(self, request: WorkerRequest, name: str, data: Tensor) -> None:
        owner, offset, _ = request.locate_output(name)
        self.batch.downloads += [
            (request, *parts) for parts in self._get_pinned_memory(owner).split_by_chunk(offset, data)
        ]

    def _get_pinned_memory(self, owner: SharedMemoryOwner) -> PinnedMemory:
        if owner not in self._pinned:
            self._pinned[owner] = PinnedMemory(owner.memory)
        return self._pinned[owner]
