"""Turns operands into functions of a wave. A scalar or a constant reads as one element, which NumPy broadcasts."""

import numpy as np

from tests.amd.emulator.wave import TYPES, pack_mask, unpack_mask


def to_unsigned(kind):
    return "u" + kind[1:]


def make_accessor(operand, kind, part=0):
    """Return a function from a wave to piece `part` of the operand, as `kind`. Registers give a writable view."""
    if operand.file is None:
        constant = _encode_constant(operand, kind)[part : part + 1]
        return lambda wave: constant
    key, index = operand.file + kind, 4 * operand.index // TYPES[kind].itemsize + part
    return lambda wave: wave.registers[key][index]


def _encode_constant(operand, kind):
    dtype = TYPES[kind]
    if isinstance(operand.value, float):
        width = dtype.itemsize if dtype.kind == "f" else max(dtype.itemsize, 4)
        return np.array([operand.value, 0], f"f{width}").view(dtype)
    bits = operand.value
    if operand.is_literal and kind == "f64":
        bits <<= 32
    elif operand.is_literal and kind == "i64":
        bits -= bits >> 31 << 32
    return np.array([bits % (1 << 64)], np.uint64).view(dtype)


def make_reader(operand, kind, part=0):
    return apply_sign_modifiers(make_accessor(operand, kind, part), operand, kind)


def apply_sign_modifiers(read, operand, kind):
    """Apply |x| and -x, which change only the top bit, whatever the type."""
    if not (operand.absolute or operand.negate):
        return read
    dtype, bits = TYPES[kind], TYPES[to_unsigned(kind)]
    top = bits.type(1 << 8 * bits.itemsize - 1)
    keep, flip = ~(top * operand.absolute), top * operand.negate
    return lambda wave: (read(wave).view(bits) & keep ^ flip).view(dtype)


def make_writer(operand, kind, part=0):
    """Return a function that writes values to the given lanes."""
    view = make_accessor(operand, kind, part)
    return lambda wave, values, lanes: np.copyto(view(wave), values, casting="unsafe", where=lanes)


def make_mask_reader(operand):
    read = make_accessor(operand, "u64")
    return lambda wave: unpack_mask(read(wave).item())


def make_mask_writer(operand):
    """Inactive lanes write a zero bit."""
    return lambda wave, lanes: wave.set_mask(operand.index, pack_mask(lanes & wave.active))


def make_byte_accessor(operand):
    """Return a function from a wave to the bytes of the operand's register range, with one row per lane."""
    columns = slice(4 * operand.index, 4 * (operand.index + operand.count))
    return lambda wave: wave.bytes[operand.file][:, columns]
