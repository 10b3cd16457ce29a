"""Instructions that move values between lanes."""

import re

import numpy as np

from tests.amd.emulator.isa.registry import DecoderRegistry
from tests.amd.emulator.operands import make_accessor, make_writer
from tests.amd.emulator.wave import LANE, LANES, Fault

decoders = DecoderRegistry()

_ROW = LANE & ~15


def _index_in_row(indices):
    return np.where((indices >= 0) & (indices < 16), _ROW + indices, -1)


def _parse_quad_permutation(choices):
    return LANE & ~3 | np.array([int(choice) for choice in re.findall(r"\d", choices)])[LANE & 3]


_PATTERNS = {
    "quad_perm": _parse_quad_permutation,
    "row_shl": lambda count: _index_in_row(LANE % 16 + int(count)),
    "row_shr": lambda count: _index_in_row(LANE % 16 - int(count)),
    "row_ror": lambda count: _index_in_row((LANE - int(count)) % 16),
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_bcast": lambda lane: _ROW - 1 if lane == "15" else np.where(LANE > 31, 31, -1),
    "row_newbcast": lambda lane: _ROW + int(lane),
    "wave_shr": lambda _: LANE - 1,
}
"""For each DPP modifier, the lane that each lane reads, or -1 for none."""


def make_dpp_reader(instruction):
    """Return a function from the first source and the active lanes, to the moved source and the lanes that write."""
    name = next((name for name in _PATTERNS if name in instruction.modifiers), None)
    if name is None:
        raise Fault(f"unknown modifier {', '.join(instruction.modifiers)}")
    source_lanes = _PATTERNS[name](instruction.modifiers.pop(name))
    enabled = instruction.pop_int("row_mask") >> LANE // 16 & instruction.pop_int("bank_mask") >> LANE % 16 // 4 & 1 > 0
    missing_is_zero = instruction.pop_flag("bound_ctrl")

    def read_lanes(values, active):
        found = (source_lanes >= 0) & active[source_lanes]
        return np.where(found, values[source_lanes], 0), active & enabled & (found | missing_is_zero)

    return read_lanes


def _make_gather_step(result, data, source_lanes):
    """Each lane takes `data` from the lane that `source_lanes` gives, or zero if that one is inactive."""
    read, write = make_accessor(data, "u32"), make_writer(result, "u32")

    def run_step(wave):
        lanes = source_lanes(wave)
        write(wave, np.where(wave.active[lanes], read(wave)[lanes], 0), wave.active)

    return run_step


@decoders("ds_bpermute_b32")
def decode_bpermute(instruction):
    result, address, data = instruction.operands
    read, offset = make_accessor(address, "u32"), instruction.pop_int("offset")
    return _make_gather_step(result, data, lambda wave: (read(wave) + offset) // 4 % LANES)


@decoders("ds_swizzle_b32")
def decode_swizzle(instruction):
    match re.findall(r"\w+", instruction.modifiers.pop("offset")):
        case ["swizzle", "SWAP", distance]:
            source_lanes = LANE ^ int(distance)
        case ["swizzle", "REVERSE", size]:
            source_lanes = LANE ^ int(size) - 1
        case ["swizzle", "BROADCAST", size, lane]:
            source_lanes = LANE & -int(size) | int(lane)
        case ["swizzle", "QUAD_PERM", *choices]:
            source_lanes = _parse_quad_permutation("".join(choices))
        case ["swizzle", "BITMASK_PERM", rule]:
            # A letter for each bit of the lane's number: set to 0, set to 1, preserve or invert.
            kept, flipped = (int("".join(str(int(letter in some)) for letter in rule), 2) for some in ("pi", "1i"))
            source_lanes = LANE & (32 | kept) ^ flipped
        case other:
            raise Fault(f"unknown modifier {other}")
    return _make_gather_step(*instruction.operands, lambda wave: source_lanes)


@decoders("v_permlane(16|32)_swap_b32")
def decode_permlane_swap(instruction, size):
    """Swap the first operand's odd groups of `size` lanes with the second operand's even groups."""
    first, second = (make_accessor(operand, "u32") for operand in instruction.operands)
    odd = LANE[LANE & int(size) > 0]
    even = odd - int(size)

    def run_step(wave):
        if not wave.active.all():
            raise Fault("unknown result, with some lanes inactive")
        a, b = first(wave), second(wave)
        a[odd], b[even] = b[even], a[odd]

    return run_step


@decoders("v_read(first)?lane_b32")
def decode_read_lane(instruction, first):
    result, data, *lane = (make_accessor(operand, "u32") for operand in instruction.operands)

    def run_step(wave):
        result(wave)[0] = data(wave)[wave.active.argmax() if first else lane[0](wave).item() % LANES]

    return run_step


@decoders("v_writelane_b32")
def decode_write_lane(instruction):
    result, data, lane = (make_accessor(operand, "u32") for operand in instruction.operands)

    def run_step(wave):
        result(wave)[lane(wave).item() % LANES] = data(wave).item()

    return run_step


@decoders("v_mbcnt_(lo|hi)_u32_b32")
def decode_mbcnt(instruction, half):
    result, mask, addend = instruction.operands
    lower = ((np.uint64(1) << LANE.astype(np.uint64)) - 1 >> 32 * (half == "hi")).astype(np.uint32)
    bits, start, write = make_accessor(mask, "u32"), make_accessor(addend, "u32"), make_writer(result, "u32")
    return lambda wave: write(wave, np.bitwise_count(bits(wave) & lower) + start(wave), wave.active)
