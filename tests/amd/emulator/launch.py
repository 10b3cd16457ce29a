"""Runs a kernel over a grid: blocks one after another, and a block's waves in turn from barrier to barrier."""

import itertools

import numpy as np

from tests.amd.emulator.memory import Memory
from tests.amd.emulator.wave import LANE, LANES, POISON, Fault, Wave

LDS_LIMITS = {"gfx90a": 64 << 10, "gfx942": 64 << 10, "gfx950": 160 << 10}
MAX_STEPS = 5_000_000
"""A wave that runs this many instructions is assumed to be in an infinite loop."""
_USER_REGISTERS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
    "flat_scratch_init": 2,
    "private_segment_size": 1,
    "kernarg_preload_length": 1,
}
"""The user SGPRs that a kernel may request, in order, with the register count of each."""


def launch_kernel(kernel, grid, thread_count, shared_bytes, read_argument, readable, writable):
    """`read_argument(index, size)` gives an argument's bytes. The kernel may access only the given ranges."""
    lds_bytes = shared_bytes + kernel.descriptor["group_segment_fixed_size"]
    if lds_bytes > LDS_LIMITS[kernel.arch] or thread_count > kernel.max_threads or thread_count % LANES:
        raise Fault(f"{kernel.name} cannot run with {thread_count} threads and {lds_bytes} bytes of LDS")
    segment = _build_argument_segment(kernel, grid, thread_count, read_argument)
    address = segment.ctypes.data
    memory = Memory.from_host_ranges([*readable, range(address, address + len(segment))], writable)
    with np.errstate(all="ignore"):
        for z, y, x in itertools.product(*map(range, reversed(grid))):
            lds = Memory.allocate_lds(lds_bytes)
            waves = [
                _start_wave(kernel, memory, lds, address, (x, y, z), first) for first in range(0, thread_count, LANES)
            ]
            while waves:
                waves = [wave for wave in waves if not _run_to_barrier(kernel, wave).ended]


def _build_argument_segment(kernel, grid, thread_count, read_argument):
    """Lay the arguments out as the runtime does: by the offsets and sizes in the kernel's metadata."""
    hidden = {"hidden_grid_dims": 3}
    for axis, blocks, size in zip("xyz", grid, (thread_count, 1, 1), strict=True):
        hidden |= {f"hidden_block_count_{axis}": blocks, f"hidden_group_size_{axis}": size}
    segment = np.full(-(-kernel.descriptor["kernarg_size"] // 16) * 16, POISON, np.uint8)
    for index, (offset, size, kind) in enumerate(kernel.arguments):
        value = hidden.get(kind, 0).to_bytes(size, "little") if "hidden" in kind else read_argument(index, size)
        segment[offset : offset + size] = list(value)
    return segment


def _start_wave(kernel, memory, lds, arguments_address, block, first_thread):
    descriptor = kernel.descriptor
    wave = Wave(memory, lds, Memory.allocate_scratch(descriptor["private_segment_fixed_size"]))
    # The code begins by loading its preloaded arguments itself, for firmware that does not.
    wave.pc = next(iter(kernel.lines))
    register = 0
    for name, count in _USER_REGISTERS.items():
        if name == "kernarg_segment_ptr":
            wave.set_mask(register, arguments_address)
        register += count * descriptor.get(f"user_sgpr_{name}", 0)
    for axis, index in zip("xyz", block, strict=True):
        if descriptor.get(f"system_sgpr_workgroup_id_{axis}"):
            wave.registers["su32"][register] = index
            register += 1
    wave.registers["vu32"][0] = first_thread + LANE
    return wave


def _run_to_barrier(kernel, wave):
    """Run a wave until its next barrier or its end."""
    lines = kernel.lines
    try:
        while wave.steps < MAX_STEPS:
            wave.steps += 1
            text, step, wave.pc = lines[wave.pc]
            if step(wave):
                return wave
        raise Fault(f"no end after {MAX_STEPS} instructions")
    except Fault as fault:
        raise Fault(f"{fault}, in {kernel.name}: {text}") from None
