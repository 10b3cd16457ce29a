"""Runs gfx90a, gfx942 and gfx950 binaries on the CPU, one wave at a time, with NumPy across its 64 lanes.

binary.py        A code object, as LLVM disassembles it and as its own metadata describes it.
launch.py        Arguments, grid and barriers.
wave.py          Registers. memory.py: bounds-checked memory.
syntax.py        The assembly parser. operands.py: operand reads and writes.
isa/             The instructions, by family, after AMD's CDNA instruction set reference.

An unknown instruction or modifier, an out-of-bounds access and an infinite loop each raise `Fault`. Registers and LDS
start as NaN. Time is not modeled, so neither are races, wait counts or hazards between instructions.
"""
