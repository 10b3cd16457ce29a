"""A job that a worker has received, and the location of its body and response in an arena."""

import mmap
import os
import pickle
from functools import lru_cache
from typing import Any

from tilewire.errors import ServiceError
from tilewire.jobs.types import InlineTensor, Job, RegionTensorRef, Space, load_job
from tilewire.metrics.kernel_metrics import KernelCost
from tilewire.pool.arena import ABANDONED, ALIGNMENT, STARTED, compute_output_offsets
from tilewire.pool.channel import Channel
from tilewire.pool.messages import JobMessage, ResponseBufferTooSmall
from tilewire.wire.tensors import BodyTensorRef, HostTensor
from tilewire.worker.shared_memory.binding import SharedMemoryBinding
from tilewire.worker.shared_memory.region import Region
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts


class HttpProcessConnection:
    def __init__(self, channel: Channel, arena_descriptor: int) -> None:
        self.channel = channel
        self.memory = memoryview(mmap.mmap(arena_descriptor, 0))
        self.is_connected = True
        os.close(arena_descriptor)


SharedMemoryOwner = HttpProcessConnection | Region
"""Has `memory` that another process maps too."""
SavedResponse = tuple[bytes | None, Any, bytes]
"""(pickled_outputs, metadata, the bytes of the output tensors)."""
StageTimings = tuple[float, float, float]
"""Seconds of upload, kernel and download."""


class WorkerRequest:
    metadata: Any = None
    """The part of the response that is not tensors."""
    failure: ServiceError | ResponseBufferTooSmall | None = None
    """Set this to fail one request of a batch. An exception fails all of them."""
    cost: KernelCost | None = None
    """For the metrics."""
    regions: SharedMemoryBinding | None = None
    _pickled_outputs: bytes | None = None
    _output_ranges: dict[str, tuple[int, int]]
    """The offset in the response block, and the size, of each output."""
    response_bytes = ALIGNMENT
    """The size of the used part of the response block. Its first `ALIGNMENT` bytes hold the flags."""

    def __init__(self, peer: HttpProcessConnection, message: JobMessage) -> None:
        self.peer = peer
        self._message_id, self.request_id, pickled_job, owner, space_name, self._body_offset = message[:6]
        self._response_offset, self._response_capacity, self.write_identity, self.arrived_at = message[6:]
        self.space = Space(owner, space_name)
        self.job: Job = load_job(pickled_job)

    def mark_started(self) -> bool:
        """Return False if the client has left. Each process sets its flag and then reads the other's, so one knows."""
        memory = self.peer.memory
        if memory[self._response_offset + ABANDONED] or not self.peer.is_connected:
            return False
        memory[self._response_offset + STARTED] = 1
        return not memory[self._response_offset + ABANDONED]

    def reserve_outputs(self, outputs: Layouts) -> None:
        """Declare the response's dense tensors. Call it before changing state: it raises `ResponseBufferTooSmall`."""
        if self.regions:
            outputs = self.regions.redirect_outputs(outputs)
        self._output_ranges, nbytes, self._pickled_outputs = _lay_out_response(*outputs.items())
        self._reserve_response(nbytes)

    def locate_input(self, tensor: BodyTensorRef | RegionTensorRef) -> tuple[SharedMemoryOwner, int]:
        """Return the memory that holds an input, and its offset."""
        if isinstance(tensor, BodyTensorRef):
            return self.peer, self._body_offset + tensor.offset
        assert self.regions
        return self.regions.locate_bytes(tensor.region, tensor.offset)

    def locate_output(self, name: str) -> tuple[SharedMemoryOwner, int, int]:
        """Return the memory that a reserved output goes to, its offset and its size."""
        if self.regions and name in self.regions.outputs:
            return *self.regions.locate_output(name), self.regions.outputs[name].nbytes
        offset, nbytes = self._output_ranges[name]
        return self.peer, self._response_offset + offset, nbytes

    def get_input_bytes(self, tensor: InlineTensor) -> memoryview:
        if isinstance(tensor, HostTensor):
            return memoryview(tensor.data)
        owner, offset = self.locate_input(tensor)
        return owner.memory[offset : offset + tensor.nbytes]

    def get_output_bytes(self, name: str) -> memoryview:
        owner, offset, nbytes = self.locate_output(name)
        return owner.memory[offset : offset + nbytes]

    def send_response(self, timings: StageTimings = (0.0, 0.0, 0.0)) -> None:
        if self.peer.is_connected:
            outputs = self._pickled_outputs if self.job.stateful else None
            self.peer.channel.send((self._message_id, self.failure or outputs, self.metadata, *timings))

    def save_response(self) -> SavedResponse:
        return self._pickled_outputs, self.metadata, bytes(self._get_response_data())

    def restore_response(self, response: SavedResponse) -> None:
        self._pickled_outputs, self.metadata, data = response
        self._reserve_response(ALIGNMENT + len(data))
        self._get_response_data()[:] = data

    def _reserve_response(self, nbytes: int) -> None:
        if nbytes > self._response_capacity:
            raise ResponseBufferTooSmall(nbytes)
        self.response_bytes = nbytes

    def _get_response_data(self) -> memoryview:
        return self.peer.memory[self._response_offset + ALIGNMENT : self._response_offset + self.response_bytes]


@lru_cache(1024)
def _lay_out_response(*outputs: tuple[str, Layout]) -> tuple[dict[str, tuple[int, int]], int, bytes]:
    offsets, nbytes = compute_output_offsets(dict(outputs))
    return {name: (offsets[name], layout.nbytes) for name, layout in outputs}, nbytes, pickle.dumps(dict(outputs))
