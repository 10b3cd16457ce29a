"""The state of one wave."""

from functools import lru_cache

import numpy as np

LANES = 64
LANE = np.arange(LANES)
POISON = 0xFF
"""Fills uninitialized memory. It reads as NaN in any float type, and is out of bounds as an address."""
TYPES = {
    f"{letter}{bits}": np.dtype(f"{numpy_kind}{bits // 8}")
    for letter, numpy_kind in {"b": "u", "u": "u", "i": "i", "f": "f"}.items()
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
"""The dtype of each mnemonic type suffix."""
VCC, M0, EXEC = 106, 124, 126
FIRST_ACCUMULATOR = 256


class Fault(Exception):
    """The kernel did something invalid, or something that the emulator does not implement."""


class Wave:
    def __init__(self, memory, lds, scratch):
        self.memory, self.lds, self.scratch = memory, lds, scratch
        # A row for each lane, so that adjacent registers read as one wider value.
        self.bytes = {
            "v": np.full((LANES, 4 * 2 * FIRST_ACCUMULATOR), POISON, np.uint8),
            "s": np.full((1, 4 * (EXEC + 2)), POISON, np.uint8),
        }
        self.registers = {
            file + kind: rows.view(dtype).T for file, rows in self.bytes.items() for kind, dtype in TYPES.items()
        }
        """`registers["vf32"][7]` is v7 in every lane, and `registers["su64"][2]` is s[4:5]."""
        self.pc = 0
        self.steps = 0
        self.scc = False
        self.ended = False

    def get_mask(self, register):
        return self.registers["su64"].item(register // 2)

    def set_mask(self, register, bits):
        self.registers["su64"][register // 2] = bits

    @property
    def active(self):
        return unpack_mask(self.get_mask(EXEC))


@lru_cache(1024)
def unpack_mask(bits):
    """Convert a 64-bit mask to one bool per lane."""
    return np.unpackbits(np.array([bits], np.uint64).view(np.uint8), bitorder="little").view(bool)


def pack_mask(lanes):
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")
