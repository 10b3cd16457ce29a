"""The vector unit's instructions that work within each lane."""

import operator
from functools import reduce
from itertools import product

import numpy as np

from tests.amd.emulator.isa.arithmetic import COMPARISONS, MIXED, UNIFORM, classify_float, convert_dtype, fma
from tests.amd.emulator.isa.encodings import apply_clamp, make_lanewise_step, make_source_readers
from tests.amd.emulator.isa.registry import DecoderRegistry, match_any
from tests.amd.emulator.operands import make_mask_reader, make_mask_writer, make_reader, make_writer
from tests.amd.emulator.wave import TYPES

decoders = DecoderRegistry()

_TYPE = "_" + match_any(TYPES)
_KEEPS_OTHER_HALF = {"fma", "mad", "min3", "max3", "med3", "div_fixup"}
"""Their 16-bit forms preserve the other half of the destination register. Older instructions zero it."""


@decoders("v_" + match_any(MIXED))
def decode_mixed_types(instruction, name):
    kind, source_kinds, function = MIXED[name]
    readers = make_source_readers(
        instruction, instruction.operands[1:], source_kinds.split(), instruction.pop_flags("op_sel")
    )
    return make_lanewise_step(instruction, function, readers, kind)


@decoders("v_" + match_any(UNIFORM) + _TYPE)
def decode_uniform_type(instruction, name, kind):
    result, *operands = instruction.operands
    operands += [result] * (name == "fmac")
    halves = instruction.pop_flags("op_sel")
    half = halves[len(operands)] if name in _KEEPS_OTHER_HALF and kind.endswith("16") else None
    readers = make_source_readers(instruction, operands, [kind] * len(operands), halves)
    return make_lanewise_step(instruction, UNIFORM[name], readers, kind, half)


@decoders("v_cvt" + _TYPE + _TYPE)
def decode_conversion(instruction, kind, source_kind):
    readers = make_source_readers(instruction, instruction.operands[1:], [source_kind])
    return make_lanewise_step(instruction, lambda a: convert_dtype(a, TYPES[kind]), readers, kind)


@decoders("v_bitop3_(b16|b32)")
def decode_bitop3(instruction, kind):
    table = instruction.pop_int("bitop3")
    rows = [bits for row, bits in enumerate(product((False, True), repeat=3)) if table >> row & 1]

    def apply_truth_table(a, b, c):
        return reduce(operator.or_, ((a if x else ~a) & (b if y else ~b) & (c if z else ~c) for x, y, z in rows))

    halves = instruction.pop_flags("op_sel")
    readers = make_source_readers(instruction, instruction.operands[1:], [kind] * 3, halves)
    return make_lanewise_step(instruction, apply_truth_table, readers, kind, halves[3] if kind == "b16" else None)


@decoders("v_cndmask_b32")
def decode_select(instruction):
    _, *choices, mask = instruction.operands
    readers = [*make_source_readers(instruction, choices, ["u32"] * 2), make_mask_reader(mask)]
    return make_lanewise_step(instruction, lambda a, b, chosen: np.where(chosen, b, a), readers, "u32")


@decoders("v_cmp_" + match_any([*COMPARISONS, "class"]) + _TYPE)
def decode_compare(instruction, name, kind):
    mask, *operands = instruction.operands
    first, second = make_source_readers(instruction, operands, [kind, "u32" if name == "class" else kind])
    predicate, write = (
        COMPARISONS.get(name, lambda a, classes: classify_float(a) & classes != 0),
        make_mask_writer(mask),
    )
    return lambda wave: write(wave, predicate(first(wave), second(wave)))


def _make_carry_out_step(instruction, kind, function, readers):
    """For instructions whose second operand takes a bit from each lane. `function` returns values and bits."""
    write, write_mask = make_writer(instruction.operands[0], kind), make_mask_writer(instruction.operands[1])

    def run_step(wave):
        values, bits = function(*[read(wave) for read in readers])
        write(wave, values, wave.active)
        write_mask(wave, bits)

    return run_step


@decoders("v_(add|sub)[cb]?(rev)?_co_u32")
def decode_add_with_carry(instruction, name, swapped):
    def compute_sum(a, b, carry=0):
        a, b = (x.astype(np.int64) for x in ((b, a) if swapped else (a, b)))
        exact = a + b + carry if name == "add" else a - b - carry
        return exact, exact >> 32 != 0

    readers = make_source_readers(instruction, instruction.operands[2:4], ["u32"] * 2)
    return _make_carry_out_step(
        instruction, "u32", compute_sum, [*readers, *map(make_mask_reader, instruction.operands[4:])]
    )


@decoders("v_mad_([iu])64_[iu]32")
def decode_wide_multiply_add(instruction, letter):
    def compute_sum(a, b, c):
        product = a.astype(c.dtype) * b
        values = product + c
        if letter == "u":
            return values, values < c
        return values, np.where((product < 0) == (c < 0), c < 0, values < 0)

    readers = make_source_readers(instruction, instruction.operands[2:], [letter + bits for bits in ("32", "32", "64")])
    return _make_carry_out_step(instruction, letter + "64", compute_sum, readers)


@decoders("v_div_scale_(f32|f64)")
def decode_div_scale(instruction, kind):
    """Scales nothing: see div_fixup."""
    return _make_carry_out_step(instruction, kind, lambda a: (a, False), [make_reader(instruction.operands[2], kind)])


@decoders("v_pk_mov_b32")
def decode_packed_move(instruction):
    halves = instruction.pop_flags("op_sel")
    instruction.pop_flags("op_sel_hi")
    readers = [
        make_reader(operand, "u32", half) for operand, half in zip(instruction.operands[1:], halves, strict=False)
    ]
    return _make_packed_step(instruction, "u32", lambda a: a.copy(), [[read] for read in readers])


@decoders("v_pk_" + match_any(UNIFORM) + _TYPE)
def decode_packed(instruction, name, kind):
    result, *operands = instruction.operands
    operands += [result] * (name == "fmac")
    readers = []
    for selection, negation, default in (("op_sel", "neg_lo", 0), ("op_sel_hi", "neg_hi", 1)):
        choices = zip(
            operands, instruction.pop_flags(selection, default), instruction.pop_flags(negation), strict=False
        )
        readers.append([make_reader(operand._replace(negate=negate), kind, half) for operand, half, negate in choices])
    function = apply_clamp(UNIFORM[name], kind) if instruction.pop_flag("clamp") else UNIFORM[name]
    return _make_packed_step(instruction, kind, function, readers)


def _make_packed_step(instruction, kind, function, readers):
    writers = [make_writer(instruction.operands[0], kind, half) for half in range(2)]

    def run_step(wave):
        halves = [function(*[read(wave) for read in group]) for group in readers]
        for write, values in zip(writers, halves, strict=True):
            write(wave, values, wave.active)

    return run_step


@decoders("v_fma_mix(_f32|lo_f16|hi_f16)")
def decode_fma_mix(instruction, form):
    """op_sel_hi says which sources are float16, and op_sel in which half each lies."""
    choices = zip(
        instruction.operands[1:], instruction.pop_flags("op_sel_hi"), instruction.pop_flags("op_sel"), strict=False
    )
    readers = [
        make_reader(operand, "f16", half) if narrow else make_reader(operand, "f32")
        for operand, narrow, half in choices
    ]

    def compute_fma(*values):
        return fma(*(value.astype(np.float32) for value in values))

    return make_lanewise_step(instruction, compute_fma, readers, form[-3:], int(form == "hi_f16"))


@decoders("v_dot2(c?)_f32_f16")
def decode_dot2(instruction, accumulates):
    result, a, b, *addend = instruction.operands
    readers = [make_reader(operand, "f16", half) for half in range(2) for operand in (a, b)]
    readers.append(make_reader(result if accumulates else addend[0], "f32"))
    return make_lanewise_step(
        instruction, lambda a, b, c, d, e: np.float64(a) * b + np.float64(c) * d + e, readers, "f32"
    )
