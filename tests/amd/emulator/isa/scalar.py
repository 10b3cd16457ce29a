"""The scalar unit, on Python's integers. Most of its instructions also set the condition code, SCC."""

import operator

from tests.amd.emulator.isa.registry import DecoderRegistry, match_any, sign_extend
from tests.amd.emulator.operands import make_accessor, to_unsigned
from tests.amd.emulator.wave import EXEC

decoders = DecoderRegistry()

_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
_SETS_SCC = _LOGIC | {"not": operator.invert, "abs": abs, "bcnt1_i32": int.bit_count}
"""These set SCC if the result is nonzero."""
_KEEPS_SCC = {
    "mov": lambda a: a,
    "mul": operator.mul,
    "mul_hi": lambda a, b: a * b >> 32,
    "brev": lambda a: int(f"{a:032b}"[::-1], 2),
    "ff1_i32": lambda a: (a & -a).bit_length() - 1,
    "sext_i32": lambda a: a,
    "pack_ll_b32": lambda a, b: a & 0xFFFF | b << 16,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {"lg": operator.ne}
_INTEGER = r"_([biu]\d+)"


def _make_scalar_reader(operand, kind):
    # A 64-bit instruction's shift count or bit position is a single register.
    read = make_accessor(operand, kind.replace("64", "32") if operand.count == 1 else kind)
    return lambda wave: read(wave).item()


def _make_step(instruction, kind, function, sources=None):
    """`function` takes SCC and the sources, and returns the result and the new SCC."""
    result, *rest = instruction.operands
    readers = [_make_scalar_reader(operand, kind) for operand in sources or rest]
    view, modulus = make_accessor(result, f"u{32 * result.count}"), 1 << 32 * result.count

    def run_step(wave):
        value, wave.scc = function(wave.scc, *[read(wave) for read in readers])
        view(wave)[0] = value % modulus

    return run_step


def _make_nonzero_scc_step(instruction, kind, function):
    modulus = 1 << int(kind[1:])
    return _make_step(instruction, kind, lambda scc, *sources: (value := function(*sources), value % modulus != 0))


@decoders("s_" + match_any(_SETS_SCC) + _INTEGER)
def decode_scc_setting(instruction, name, kind):
    return _make_nonzero_scc_step(instruction, kind, _SETS_SCC[name])


@decoders("s_" + match_any(_KEEPS_SCC) + r"_([biu](?:8|16|32)|(?<!brev_)b64)")
def decode_scc_preserving(instruction, name, kind):
    return _make_step(instruction, kind, lambda scc, *sources: (_KEEPS_SCC[name](*sources), scc))


@decoders("s_pack_([lh])h_b32_b16")
def decode_pack_high(instruction, first):
    return _make_step(
        instruction, "u32", lambda scc, a, b: ((a >> 16 if first == "h" else a & 0xFFFF) | b >> 16 << 16, scc)
    )


@decoders("s_(lshl|lshr|ashr)" + _INTEGER)
def decode_shift(instruction, name, kind):
    move, width = operator.lshift if name == "lshl" else operator.rshift, int(kind[1:])
    return _make_nonzero_scc_step(instruction, kind, lambda a, count: move(a, count % width))


@decoders("s_bfe" + _INTEGER)
def decode_bit_field(instruction, kind):
    def extract_field(a, field_spec):
        shifted, width = a >> field_spec % int(kind[1:]), field_spec >> 16 & 0x7F
        return sign_extend(shifted, width) if kind[0] == "i" else shifted % (1 << width)

    return _make_nonzero_scc_step(instruction, kind, extract_field)


@decoders("s_bfm_(b32|b64)")
def decode_bit_mask(instruction, kind):
    size = int(kind[1:])
    return _make_step(instruction, kind, lambda scc, width, offset: ((1 << width % size) - 1 << offset % size, scc))


@decoders("s_flbit_i32(?:_([bi]32|[bi]64))?")
def decode_leading_bits(instruction, kind):
    kind = kind or "i32"

    def count_bits(scc, a):
        length = (~a if a < 0 else a).bit_length()
        return int(kind[1:]) - length if length else -1, scc

    return _make_step(instruction, kind, count_bits)


@decoders(r"s_(add|addc|sub|subb|lshl\d_add)_([iu]32)")
def decode_add(instruction, name, kind):
    """SCC is the carry or borrow of unsigned numbers, and the overflow of signed ones."""
    direction, carries = -1 if name.startswith("sub") else 1, name in ("addc", "subb")
    scale = 1 << int(name[4]) if name.startswith("lshl") else 1

    def compute_sum(scc, a, b):
        exact = a * scale + direction * (b + (carries and scc))
        return exact, exact != (sign_extend(exact, 32) if kind == "i32" else exact % (1 << 32))

    return _make_step(instruction, kind, compute_sum)


@decoders("s_(min|max)_([iu]32)")
def decode_min_max(instruction, name, kind):
    first_wins = operator.lt if name == "min" else operator.ge
    return _make_step(instruction, kind, lambda scc, a, b: (a if first_wins(a, b) else b, first_wins(a, b)))


@decoders("s_cselect" + _INTEGER)
def decode_select(instruction, kind):
    return _make_step(instruction, kind, lambda scc, a, b: (a if scc else b, scc))


@decoders("s_bitset([01])" + _INTEGER)
def decode_set_bit(instruction, bit, kind):
    def assign_bit(scc, value, position):
        position %= int(kind[1:])
        return value & ~(1 << position) | int(bit) << position, scc

    return _make_step(instruction, kind, assign_bit, instruction.operands)


@decoders("s_(mov|add|mul)k_i32")
def decode_immediate(instruction, name):
    result, constant = instruction.operands
    operands = [result, *[result] * (name != "mov"), constant._replace(value=sign_extend(constant.value, 16))]
    return (decode_add if name == "add" else decode_scc_preserving)(
        instruction._replace(operands=operands), name, "i32"
    )


@decoders("s_" + match_any(_LOGIC) + "_saveexec_b64")
def decode_save_exec(instruction, name):
    saved, read = instruction.operands[0], _make_scalar_reader(instruction.operands[1], "u64")

    def run_step(wave):
        before = wave.get_mask(EXEC)
        after = _LOGIC[name](read(wave), before) % (1 << 64)
        wave.set_mask(saved.index, before)
        wave.set_mask(EXEC, after)
        wave.scc = after != 0

    return run_step


def _make_compare_step(operands, kind, predicate):
    first, second = (_make_scalar_reader(operand, kind) for operand in operands)

    def run_step(wave):
        wave.scc = predicate(first(wave), second(wave))

    return run_step


@decoders("s_cmp(k?)_" + match_any(_COMPARISONS) + _INTEGER)
def decode_compare(instruction, short_constant, name, kind):
    a, b = instruction.operands
    if short_constant and kind == "i32":
        b = b._replace(value=sign_extend(b.value, 16))
    return _make_compare_step([a, b], kind, _COMPARISONS[name])


@decoders("s_bitcmp([01])" + _INTEGER)
def decode_compare_bit(instruction, bit, kind):
    return _make_compare_step(
        instruction.operands, to_unsigned(kind), lambda a, position: a >> position % int(kind[1:]) & 1 == int(bit)
    )
