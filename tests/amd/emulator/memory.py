"""Memory that checks every access against the ranges it was given."""

import ctypes

import numpy as np

from tests.amd.emulator.wave import LANES, POISON, Fault

SCRATCH_STRIDE = 1 << 14


class Memory:
    def __init__(self, name, content, origin, readable, writable):
        """`content` holds the bytes from address `origin` on; `readable` and `writable` are lists of address ranges."""
        self.name, self._content, self._origin = name, content, origin
        self._readable, self._writable = _make_bounds(readable + writable), _make_bounds(writable)

    @classmethod
    def allocate_lds(cls, size):
        return cls("LDS", np.full(size, POISON, np.uint8), 0, [], [range(size)])

    @classmethod
    def allocate_scratch(cls, size):
        """Allocate a wave's register spill memory, with `size` bytes per lane."""
        starts = range(0, LANES * SCRATCH_STRIDE if size else 0, SCRATCH_STRIDE)
        content = np.full(starts.stop, POISON, np.uint8)
        return cls("scratch", content, 0, [], [range(start, start + size) for start in starts])

    @classmethod
    def from_host_ranges(cls, readable, writable):
        """Use address ranges of this process's memory as the GPU's global memory."""
        start = min(span.start for span in readable + writable if span)
        stop = max(span.stop for span in readable + writable if span)
        content = np.frombuffer((ctypes.c_uint8 * (stop - start)).from_address(start), np.uint8)
        return cls("global memory", content, start, readable, writable)

    def load(self, addresses, size):
        """Return a row of `size` bytes for each address."""
        return self._content[self._check_access(addresses, size, self._readable, "read")]

    def store(self, addresses, rows):
        self._content[self._check_access(addresses, rows.shape[1], self._writable, "write")] = rows

    def _check_access(self, addresses, size, bounds, action):
        first = addresses.astype(np.int64)[:, None]
        in_bounds = ((first >= bounds[0]) & (first <= bounds[1] - size)).any(axis=1)
        if not in_bounds.all():
            spans = ", ".join(f"{start:#x} to {stop:#x}" for start, stop in bounds.T) or "nothing"
            address = int(addresses[~in_bounds][0])
            raise Fault(f"out of bounds: {action} of {size} bytes at {address:#x} in {self.name}; allowed: {spans}")
        return first - self._origin + np.arange(size)


def _make_bounds(spans):
    return np.array([[span.start for span in spans], [span.stop for span in spans]], np.int64)
