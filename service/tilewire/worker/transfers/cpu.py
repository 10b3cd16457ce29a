"""Transfers for the CPU, whose kernels read and write the arena directly."""

from collections.abc import Sequence
from time import perf_counter

import torch
from torch import Tensor

from tilewire.jobs.types import InlineTensor
from tilewire.wire.tensors import HostTensor
from tilewire.worker.request import WorkerRequest
from tilewire.worker.transfers.base import PendingBatch, Transfers, wrap_buffer


class CpuTransfers(Transfers):
    def __init__(self) -> None:
        self.batch = PendingBatch(pinned=False)
        self._downloads: list[tuple[WorkerRequest, str, Tensor]] = []

    def begin_batch(self) -> None:
        self._began_at = self._uploaded_at = perf_counter()

    def upload_tensors(self, request: WorkerRequest, tensors: Sequence[InlineTensor]) -> list[Tensor]:
        """Only a misaligned tensor, or one decoded from JSON, is copied."""
        uploaded = []
        for tensor in tensors:
            data = request.get_input_bytes(tensor)
            needs_copy = isinstance(tensor, HostTensor) or request.locate_input(tensor)[1] % tensor.dtype.itemsize
            uploaded.append(wrap_buffer(bytearray(data) if needs_copy else data))
        return uploaded

    def allocate_output(self, request: WorkerRequest, name: str) -> Tensor:
        destination = request.get_output_bytes(name)
        if request.regions and request.regions.needs_staging(name):
            self.download_tensor(request, name, data := torch.empty(len(destination), dtype=torch.uint8))
            return data
        return wrap_buffer(destination)

    def download_tensor(self, request: WorkerRequest, name: str, data: Tensor) -> None:
        self._downloads.append((request, name, data))

    def start_kernels(self) -> None:
        self._uploaded_at = perf_counter()

    def end_batch(self) -> PendingBatch:
        computed_at = perf_counter()
        while self._downloads:
            request, name, data = self._downloads.pop()
            if not request.failure:
                wrap_buffer(request.get_output_bytes(name)).copy_(data)
        upload_s, kernel_s = self._uploaded_at - self._began_at, computed_at - self._uploaded_at
        self.batch.timings = upload_s, kernel_s, perf_counter() - computed_at
        return self.batch
