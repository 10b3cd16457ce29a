"""Loads, stores and atomics: on global memory, through buffer descriptors, on a lane's own scratch, and on LDS."""

import operator

import numpy as np

from tests.amd.emulator.isa.registry import DecoderRegistry, match_any
from tests.amd.emulator.memory import SCRATCH_STRIDE
from tests.amd.emulator.operands import make_accessor, make_byte_accessor
from tests.amd.emulator.wave import LANE, LANES, M0, TYPES, Fault

decoders = DecoderRegistry()

_SIZES = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_CACHE_POLICIES = ("sc0", "sc1", "nt", "glc", "slc")
_ATOMICS = {
    "add": ("u", operator.add),
    "sub": ("u", operator.sub),
    "and": ("u", operator.and_),
    "or": ("u", operator.or_),
    "xor": ("u", operator.xor),
    "swap": ("u", lambda old_value, given: given),
    "smin": ("i", np.minimum),
    "smax": ("i", np.maximum),
    "umin": ("u", np.minimum),
    "umax": ("u", np.maximum),
}

# A resolver maps a wave to a memory, an address for each lane, and the mask of participating lanes.


def _make_address_reader(operand):
    """Return a reader of an address or an unsigned offset, as int64."""
    read = make_accessor(operand, "i64" if operand.count == 2 else "u32")
    return lambda wave: read(wave).astype(np.int64)


def _make_flat_resolver(instruction, space, operands):
    parts, offset = [*map(_make_address_reader, operands)], instruction.pop_int("offset")

    def resolve_addresses(wave):
        addresses = np.broadcast_to(sum(read(wave) for read in parts) + offset, LANES)
        if space == "scratch":
            return wave.scratch, LANE * SCRATCH_STRIDE + addresses, wave.active
        return wave.memory, addresses, wave.active

    return resolve_addresses


def _make_buffer_resolver(instruction, lane_offset, descriptor, scalar_offset):
    """A lane past the descriptor's size reads zero and writes nothing, which is how Triton masks."""
    instruction.pop_flag("offen")
    base, size = make_accessor(descriptor, "i64"), make_accessor(descriptor, "u32", 2)
    in_lane, in_wave, constant = (
        _make_address_reader(lane_offset),
        _make_address_reader(scalar_offset),
        instruction.pop_int("offset"),
    )

    def resolve_addresses(wave):
        offsets = np.broadcast_to((in_lane(wave) + constant) % (1 << 32), LANES)
        return wave.memory, base(wave) % (1 << 48) + in_wave(wave) + offsets, wave.active & (offsets < size(wave))

    return resolve_addresses


def _make_lds_resolver(address, offset):
    read = make_accessor(address, "u32")
    return lambda wave: (wave.lds, read(wave) + np.uint32(offset), wave.active)


def _parse_memory_operands(instruction, space, data_first):
    """Return a vector memory instruction's resolver and its data operand."""
    operands = list(instruction.operands)
    data = operands.pop(0 if data_first or space == "buffer" else 1)
    for policy in _CACHE_POLICIES:
        instruction.pop_flag(policy)
    return _make_buffer_resolver(instruction, *operands) if space == "buffer" else _make_flat_resolver(
        instruction, space, operands
    ), data


def _make_load_step(resolvers, result, size, is_signed):
    """Fills the result's registers from each resolver in turn. Bytes and shorts widen to a register."""
    registers, width = make_byte_accessor(result), max(size, 4)

    def run_step(wave):
        rows = np.zeros((LANES, len(resolvers), width), np.uint8)
        for index, resolve_addresses in enumerate(resolvers):
            memory, addresses, lanes = resolve_addresses(wave)
            rows[lanes, index, :size] = memory.load(addresses[lanes], size)
        if is_signed:
            rows[..., size:] = (rows[..., size - 1 : size] >> 7) * 0xFF
        np.copyto(registers(wave), rows.reshape(LANES, -1), where=wave.active[:, None])

    return run_step


def _make_store_step(resolvers, data, size, high_half):
    columns = slice(2, 2 + size) if high_half else slice(size)
    pairs = [
        (resolve_addresses, make_byte_accessor(operand))
        for resolve_addresses, operand in zip(resolvers, data, strict=True)
    ]

    def run_step(wave):
        for resolve_addresses, registers in pairs:
            memory, addresses, lanes = resolve_addresses(wave)
            memory.store(addresses[lanes], registers(wave)[lanes, columns])

    return run_step


@decoders("(global|flat|buffer|scratch)_load_([us]?)" + match_any(_SIZES))
def decode_load(instruction, space, signedness, size):
    resolve_addresses, result = _parse_memory_operands(instruction, space, data_first=True)
    return _make_load_step([resolve_addresses], result, _SIZES[size], signedness == "s")


@decoders("global_load_lds_(dword|dwordx4)")
def decode_load_lds(instruction, name):
    """The lanes' results are contiguous, starting at the address in m0."""
    size, offset = _SIZES[name], int(instruction.modifiers.get("offset", "0"), 0)
    resolve_addresses = _make_flat_resolver(instruction, "global", instruction.operands)

    def run_step(wave):
        memory, addresses, lanes = resolve_addresses(wave)
        start = wave.registers["su32"].item(M0) + offset
        wave.lds.store(start + LANE[lanes] * size, memory.load(addresses[lanes], size))

    return run_step


@decoders("(global|flat|buffer|scratch)_store_" + match_any(_SIZES) + "(_d16_hi)?")
def decode_store(instruction, space, size, high_half):
    resolve_addresses, data = _parse_memory_operands(instruction, space, data_first=False)
    return _make_store_step([resolve_addresses], [data], _SIZES[size], high_half)


@decoders("(global|buffer)_atomic_" + match_any([*_ATOMICS, "cmpswap"]) + "(_x2|_f32|_f64)?")
def decode_atomic(instruction, space, name, suffix):
    returns = instruction.pop_flag("sc0") or instruction.pop_flag("glc")
    result = instruction.operands.pop(0) if returns and space == "global" else None
    resolve_addresses, data = _parse_memory_operands(instruction, space, data_first=False)
    letter, combine = _ATOMICS.get(
        name, ("u", lambda old_value, given, expected: np.where(old_value == expected, given, old_value))
    )
    kind = {None: letter + "32", "_x2": letter + "64"}.get(suffix) or suffix[1:]
    given = [make_accessor(data, kind, part) for part in range(2 if name == "cmpswap" else 1)]
    old, dtype = make_accessor(result or data, kind), TYPES[kind]

    def run_step(wave):
        memory, addresses, lanes = resolve_addresses(wave)
        for lane in np.flatnonzero(lanes)[:, None]:
            old_value = memory.load(addresses[lane], dtype.itemsize).view(dtype)
            memory.store(addresses[lane], combine(old_value, *(read(wave)[lane] for read in given)).view(np.uint8))
            if returns:
                old(wave)[lane] = old_value[0]

    return run_step


@decoders(r"ds_(read|write)(2|2st64)?_([biu])(\d+)((?<=write_b8)_d16_hi|(?<=write_b16)_d16_hi)?")
def decode_lds_access(instruction, direction, pairing, signedness, bits, high_half):
    size = int(bits) // 8
    if pairing:
        offsets = [instruction.pop_int(f"offset{index}") * size * (1 if pairing == "2" else 64) for index in range(2)]
    else:
        offsets = [instruction.pop_int("offset")]
    if direction == "read":
        result, address = instruction.operands
        return _make_load_step(
            [_make_lds_resolver(address, offset) for offset in offsets], result, size, signedness == "i"
        )
    address, *data = instruction.operands
    return _make_store_step([_make_lds_resolver(address, offset) for offset in offsets], data, size, high_half)


@decoders("ds_read_b64_tr_b(8|16)")
def decode_transposed_read(instruction, bits):
    """Each 16 lanes read a matrix of 16 columns, row after row, and each lane keeps one column."""
    result, address = instruction.operands
    read, registers = (
        _make_load_step([_make_lds_resolver(address, instruction.pop_int("offset"))], result, 8, False),
        make_byte_accessor(result),
    )

    def run_step(wave):
        if not wave.active.all():
            raise Fault("unknown result, with some lanes inactive")
        read(wave)
        elements = registers(wave).view(TYPES["u" + bits])
        elements[:] = elements.copy().reshape(LANES // 16, -1, 16).transpose(0, 2, 1).reshape(LANES, -1)

    return run_step


@decoders(r"s_load_dword(?:x\d+)?")
def decode_scalar_load(instruction):
    result, base, offset = instruction.operands
    registers, start, constant = make_byte_accessor(result), _make_address_reader(base), instruction.pop_int("offset")
    distance = _make_address_reader(offset) if offset.file else lambda wave: offset.value

    def run_step(wave):
        address = start(wave) + distance(wave) + constant
        if address % 4:
            raise Fault(f"a scalar load ignores the low two bits of its address, {address.item():#x}")
        registers(wave)[:] = wave.memory.load(address, 4 * result.count)

    return run_step
