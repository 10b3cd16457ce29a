"""How modifiers change what a vector instruction reads and writes: parts of registers, other lanes, and clamping."""

import numpy as np

from tests.amd.emulator.isa.lanes import make_dpp_reader
from tests.amd.emulator.operands import apply_sign_modifiers, make_accessor, make_reader, make_writer, to_unsigned
from tests.amd.emulator.wave import LANES, TYPES, Fault

_PART_BITS = {"BYTE": 8, "WORD": 16}


def make_source_readers(instruction, operands, kinds, halves=(0, 0, 0)):
    """Return a reader for each operand, of the byte or word that SDWA or op_sel names."""
    readers = []
    for position, (operand, kind) in enumerate(zip(operands, kinds, strict=True)):
        selection = instruction.modifiers.pop(f"src{position}_sel", "DWORD")
        whole = selection == "DWORD"
        readers.append(
            make_reader(operand, kind, halves[position]) if whole else _make_sdwa_reader(operand, kind, selection)
        )
    return readers


def _make_sdwa_reader(operand, kind, selection):
    size, index = selection.split("_")
    read = make_accessor(operand, f"{'i' if operand.sign_extend else 'u'}{_PART_BITS[size]}", int(index))
    return apply_sign_modifiers(
        lambda wave: read(wave).astype(TYPES[to_unsigned(kind)]).view(TYPES[kind]), operand, kind
    )


def make_result_writer(instruction, kind, half=None):
    """Return a writer for the first operand. A narrow result zeroes the rest of its register, unless `half` is set."""
    operand, dtype = instruction.operands[0], TYPES[kind]
    size, _, index = instruction.modifiers.pop("dst_sel", "DWORD").partition("_")
    unused = instruction.modifiers.pop("dst_unused", "UNUSED_PAD")
    if unused == "UNUSED_SEXT":
        raise Fault("unknown modifier dst_unused:UNUSED_SEXT")
    if half is not None or (size == "DWORD" and dtype.itemsize >= 4):
        return make_writer(operand, kind, half or 0)
    whole, part = make_writer(operand, "u32"), make_writer(operand, f"u{_PART_BITS.get(size, 16)}", int(index or 0))

    def write_result(wave, values, lanes):
        bits = values.astype(dtype).view(TYPES[to_unsigned(kind)])
        if unused == "UNUSED_PAD" or size == "DWORD":
            whole(wave, 0, lanes)
        part(wave, bits, lanes)

    return write_result


def apply_clamp(function, kind):
    """Clamp floats to [0, 1], with NaN as 0, and integers to their type's range."""
    dtype = TYPES[kind]
    if dtype.kind == "f":
        return lambda *values: np.nan_to_num(function(*values), nan=0).clip(0, 1)
    limits = np.iinfo(dtype)
    return lambda *values: function(*(value.astype(np.int64) for value in values)).clip(limits.min, limits.max)


def make_lanewise_step(instruction, function, readers, kind, half=None):
    """Return the step that writes `function` of the sources to the active lanes."""
    write = make_result_writer(instruction, kind, half)
    if instruction.pop_flag("clamp"):
        function = apply_clamp(function, kind)
    if "row_mask" not in instruction.modifiers:
        return lambda wave: write(wave, function(*[read(wave) for read in readers]), wave.active)
    fetch = make_dpp_reader(instruction)

    def run_step(wave):
        first, *rest = (read(wave) for read in readers)
        moved, lanes = fetch(np.broadcast_to(first, LANES), wave.active)
        write(wave, function(moved, *rest), lanes)

    return run_step
