"""The memory that an HTTP process shares with the workers: one partition for request bodies, and one for responses.

It is a sparse memfd, so it has no name, needs no /dev/shm, and is freed when its processes exit. Blocks are allocated
from the lowest address, so only as many pages are touched as the peak load needed.
"""

import asyncio
import ctypes
import mmap
import os
from bisect import bisect_left

from tilewire.settings import Limits
from tilewire_kernels.specs.operation import Layouts

ALIGNMENT = 64
PINNED_CHUNK_BYTES = 32 << 20
"""A GPU worker page-locks the arena in chunks of this size, on first use."""
_PADDING_BYTES = 1 << 20  # For alignment padding, so that a response exactly at the limit fits.
_MFD_CLOEXEC = 1

ABANDONED, STARTED = 0, 1
"""Offsets of two flags in a response block. The HTTP process sets the first, and the worker the second."""


def round_up(nbytes: int, multiple: int = ALIGNMENT) -> int:
    return nbytes + -nbytes % multiple


def compute_output_offsets(outputs: Layouts) -> tuple[dict[str, int], int]:
    """Return the offset of each output in a response block, and the size of the block."""
    offsets, end = {}, ALIGNMENT
    for name, layout in outputs.items():
        offsets[name] = end
        end += round_up(layout.nbytes)
    return offsets, end


def _compute_partition_sizes(limits: Limits) -> tuple[int, int]:
    bodies, responses = (
        max(limits.max_queued_bytes, limit) for limit in (limits.max_body_bytes, limits.max_output_bytes)
    )
    return bodies + 2 * ALIGNMENT, responses + _PADDING_BYTES


def create_memory_file(label: str) -> int:
    """Return its descriptor. Portable Python builds are linked against an old glibc, and lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def create_arena(limits: Limits) -> int:
    descriptor = create_memory_file("tilewire-arena")
    os.ftruncate(descriptor, sum(round_up(size, PINNED_CHUNK_BYTES) for size in _compute_partition_sizes(limits)))
    return descriptor


class ArenaBlock:
    """A reference-counted range of the arena."""

    __slots__ = ("_allocator", "_ref_count", "size", "start")

    def __init__(self, allocator: "FirstFitAllocator", start: int, size: int) -> None:
        self._allocator = allocator
        self._ref_count = 1
        self.start = start
        self.size = size

    def retain(self) -> "ArenaBlock":
        self._ref_count += 1
        return self

    def release(self) -> None:
        self._ref_count -= 1
        if not self._ref_count:
            self._allocator.free(self.start, self.size)


class FirstFitAllocator:
    def __init__(self, start: int, size: int) -> None:
        self.used = 0
        self._free_ranges = [[start, start + round_up(size)]]
        self._waiter_lock = asyncio.Lock()  # Held by the first waiter. The others acquire it in FIFO order.
        self._was_freed = asyncio.Event()

    def allocate(self, nbytes: int) -> ArenaBlock | None:
        size = nbytes + -nbytes % ALIGNMENT or ALIGNMENT
        for index, free_range in enumerate(self._free_ranges):
            start, end = free_range
            if start + size <= end:
                free_range[0] += size
                if start + size == end:
                    del self._free_ranges[index]
                self.used += size
                return ArenaBlock(self, start, size)
        return None

    def allocate_fifo(self, nbytes: int) -> ArenaBlock | None:
        """Like `allocate`, but fails while there are waiters, so that small blocks cannot starve a large one."""
        return None if self._waiter_lock.locked() else self.allocate(nbytes)

    async def allocate_when_free(self, nbytes: int) -> ArenaBlock:
        async with self._waiter_lock:
            while not (block := self.allocate(nbytes)):
                self._was_freed.clear()
                await self._was_freed.wait()
        return block

    def free(self, start: int, size: int) -> None:
        free, end = self._free_ranges, start + size
        self.used -= size
        index = bisect_left(free, [start])
        if index < len(free) and free[index][0] == end:
            end = free.pop(index)[1]
        if index and free[index - 1][1] == start:
            free[index - 1][1] = end
        else:
            free.insert(index, [start, end])
        self._was_freed.set()


class Arena:
    """A body is allocated immediately or rejected. A response waits for its block, and holds no other meanwhile."""

    def __init__(self, descriptor: int, limits: Limits) -> None:
        self.memory = memoryview(mmap.mmap(descriptor, 0))
        bodies, responses = _compute_partition_sizes(limits)
        self.bodies = FirstFitAllocator(0, bodies)
        self.responses = FirstFitAllocator(round_up(bodies, PINNED_CHUNK_BYTES), responses)
