"""Page-locks shared memory, so that a GPU's DMA engines can access it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tilewire.pool.arena import PINNED_CHUNK_BYTES

_HOST_REGISTER_PORTABLE = 1


class PinnedMemory:
    """Each chunk is pinned at its first use, because pinning commits the pages and takes time."""

    def __init__(self, memory: memoryview) -> None:
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self._pinned_offsets: set[int] = set()

    def unpin_all(self) -> None:
        torch.cuda.synchronize()
        while self._pinned_offsets:
            torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr() + self._pinned_offsets.pop())

    def split_by_chunk(self, offset: int, device_bytes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pin a range, and yield matching host and device parts. Each lies in one registration, as the driver needs."""
        start, end = offset, offset + device_bytes.numel()
        while start < end:
            chunk_offset = start - start % PINNED_CHUNK_BYTES
            if chunk_offset not in self._pinned_offsets:
                chunk = self._bytes[chunk_offset : chunk_offset + PINNED_CHUNK_BYTES]
                status = torch.cuda.cudart().cudaHostRegister(chunk.data_ptr(), len(chunk), _HOST_REGISTER_PORTABLE)
                torch.cuda.check_error(status)
                self._pinned_offsets.add(chunk_offset)
            stop = min(chunk_offset + PINNED_CHUNK_BYTES, end)
            is_whole = start == offset and stop == end
            yield self._bytes[start:stop], device_bytes if is_whole else device_bytes[start - offset : stop - offset]
            start = stop
