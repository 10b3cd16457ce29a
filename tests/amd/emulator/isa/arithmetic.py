"""The vector unit's operations, as functions of arrays that already have the instruction's types."""

import operator
from functools import reduce

import numpy as np
from ml_dtypes import bfloat16

_WIDER = {2: np.float64, 4: np.float64, 8: np.longdouble}


def _view_bits(a):
    return a.view(f"u{a.itemsize}")


def _mask_shift_count(count, a):
    return count.astype(a.dtype) & 8 * a.itemsize - 1


def fma(a, b, c):
    return (a.astype(_WIDER[a.itemsize]) * b + c).astype(a.dtype)


def maximum(a, b):
    """A NaN operand is ignored, and +0 is greater than -0."""
    return np.where(a == b, (_view_bits(a) & _view_bits(b)).view(a.dtype), np.fmax(a, b))


def minimum(a, b):
    return np.where(a == b, (_view_bits(a) | _view_bits(b)).view(a.dtype), np.fmin(a, b))


def _propagate_nan(choose):
    return lambda a, b, c: np.where((a != a) | (b != b) | (c != c), np.nan, choose(choose(a, b), c))


def _compute_median(a, b, c):
    middle = maximum(minimum(a, b), minimum(maximum(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), minimum(minimum(a, b), c), middle)


def _make_approximate(function):
    """The hardware is within one ulp, and in float32 it flushes subnormal inputs and results to zero."""

    def flush_subnormals(a):
        return np.where(np.abs(a) < np.finfo(np.float32).tiny, np.copysign(0, a), a) if a.itemsize == 4 else a

    return lambda a: flush_subnormals(function(flush_subnormals(a).astype(np.float64)).astype(a.dtype))


def _extract_bit_field(a, offset, width):
    width = width & 31
    return np.where(width == 0, 0, a >> (offset & 31) << 32 - width >> 32 - width)


def _permute_bytes(a, b, selectors):
    """Each byte picks one of the eight in (a, b), the sign of an odd one, 0 or 0xFF."""
    a, b, selectors = (np.ascontiguousarray(x)[:, None].view(np.uint8) for x in np.broadcast_arrays(a, b, selectors))
    pool = np.hstack([b, a])
    pool = np.hstack([pool, (pool[:, 1::2] >> 7) * 0xFF, np.tile(np.uint8([0, 0xFF]), (len(pool), 1))])
    return np.take_along_axis(pool, np.minimum(selectors, 13), axis=1).view(np.uint32)[:, 0]


def _count_leading_zeros(a):
    return np.where(a == 0, -1, 32 - np.frexp(a.astype(np.float64))[1])


def _extract_low24(a):
    return (a << 8 >> 8).astype(np.int64)


def _pack_halves(low, high):
    return _view_bits(low).astype(np.uint32) | _view_bits(high).astype(np.uint32) << 16


def _truncate_to_half(a):
    nearest = a.astype(np.float16)
    return np.where(np.abs(nearest) > np.abs(a), np.nextafter(nearest, np.float16(0)), nearest)


def convert_dtype(a, dtype):
    """Floats round to nearest even. To an integer they truncate and saturate, and NaN gives 0."""
    if dtype.kind != "f":
        a = np.nan_to_num(a.astype(np.float64), nan=0).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return a.astype(dtype)


def classify_float(a):
    """Return the bit for a float's class: signaling NaN, quiet NaN, then from -inf up to +inf."""
    info, size = np.finfo(a.dtype), np.abs(a)
    rank = (size > 0).astype(int) + (size >= info.tiny) + np.isinf(a)
    quiet = (_view_bits(a) >> info.nmant - 1 & 1).astype(int)
    return 1 << np.where(np.isnan(a), quiet, np.where(np.signbit(a), 5 - rank, 6 + rank))


UNIFORM = {
    "mov": lambda a: a,
    "accvgpr_read": lambda a: a,
    "accvgpr_write": lambda a: a,
    "accvgpr_mov": lambda a: a,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "xnor": lambda a, b: ~(a ^ b),
    "or3": lambda a, b, c: a | b | c,
    "and_or": lambda a, b, c: a & b | c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "bfi": lambda a, b, c: a & b | ~a & c,
    "bfe": _extract_bit_field,
    "bfm": lambda width, offset: (1 << (width & 31)) - 1 << (offset & 31),
    "bfrev": lambda a: sum((a >> bit & 1) << 31 - bit for bit in range(32)),
    "perm": _permute_bytes,
    "alignbit": lambda a, b, count: (a.astype(np.uint64) << 32 | b) >> (count & 31),
    "alignbyte": lambda a, b, count: (a.astype(np.uint64) << 32 | b) >> 8 * (count & 3),
    "ffbh": lambda a: _count_leading_zeros(np.where(a < 0, ~a, a)),
    "ffbl": lambda a: np.where(a == 0, -1, 31 - _count_leading_zeros(a & -a)),
    "lshlrev": lambda count, a: a << _mask_shift_count(count, a),
    "lshrrev": lambda count, a: a >> _mask_shift_count(count, a),
    "ashrrev": lambda count, a: a >> _mask_shift_count(count, a),
    "lshl_or": lambda a, count, c: a << _mask_shift_count(count, a) | c,
    "lshl_add": lambda a, count, c: (a << _mask_shift_count(count, a)) + c,
    "add_lshl": lambda a, b, count: a + b << _mask_shift_count(count, a),
    "add": operator.add,
    "add3": lambda a, b, c: a + b + c,
    "sub": operator.sub,
    "subrev": lambda a, b: b - a,
    "mul": operator.mul,
    "mul_lo": operator.mul,
    "mul_hi": lambda a, b: a.astype(f"{a.dtype.kind}8") * b >> 32,
    "mad": lambda a, b, c: a * b + c,
    "mad_legacy": lambda a, b, c: a * b + c,
    "fma": fma,
    "fmac": fma,
    "fmamk": fma,
    "fmaak": fma,
    "min": minimum,
    "max": maximum,
    "min3": lambda *three: reduce(minimum, three),
    "max3": lambda *three: reduce(maximum, three),
    "minimum3": _propagate_nan(minimum),
    "maximum3": _propagate_nan(maximum),
    "med3": _compute_median,
    "trunc": np.trunc,
    "floor": np.floor,
    "ceil": np.ceil,
    "rndne": np.rint,
    "frexp_mant": lambda a: np.frexp(a)[0],
    "exp": _make_approximate(np.exp2),
    "log": _make_approximate(np.log2),
    "sqrt": _make_approximate(np.sqrt),
    "rsq": _make_approximate(lambda a: 1 / np.sqrt(a)),
    "rcp": _make_approximate(np.reciprocal),
    "rcp_iflag": _make_approximate(np.reciprocal),
    # Division is a fixed sequence that ends with the IEEE quotient, so only its last instruction need be exact.
    "div_fmas": fma,
    "div_fixup": lambda estimate, denominator, numerator: numerator / denominator,
}
"""By mnemonic without its type, which all the sources and the result have."""

MIXED = {
    "ldexp_f32": ("f32", "f32 i32", np.ldexp),
    "ldexp_f64": ("f64", "f64 i32", np.ldexp),
    "frexp_exp_i32_f32": ("i32", "f32", lambda a: np.frexp(a)[1]),
    "frexp_exp_i32_f64": ("i32", "f64", lambda a: np.frexp(a)[1]),
    "lshlrev_b64": ("u64", "u32 u64", UNIFORM["lshlrev"]),
    "lshrrev_b64": ("u64", "u32 u64", UNIFORM["lshrrev"]),
    "ashrrev_i64": ("i64", "u32 i64", UNIFORM["ashrrev"]),
    "lshl_add_u64": ("u64", "u64 u32 u64", lambda a, count, c: (a << (count & 7)) + c),
    "mul_u32_u24": ("u32", "u32 u32", lambda a, b: _extract_low24(a) * _extract_low24(b)),
    "mul_i32_i24": ("i32", "i32 i32", lambda a, b: _extract_low24(a) * _extract_low24(b)),
    "mul_hi_u32_u24": ("u32", "u32 u32", lambda a, b: _extract_low24(a) * _extract_low24(b) >> 32),
    "mul_hi_i32_i24": ("i32", "i32 i32", lambda a, b: _extract_low24(a) * _extract_low24(b) >> 32),
    "mad_u32_u24": ("u32", "u32 u32 u32", lambda a, b, c: _extract_low24(a) * _extract_low24(b) + c),
    "mad_i32_i24": ("i32", "i32 i32 i32", lambda a, b, c: _extract_low24(a) * _extract_low24(b) + c),
    "bcnt_u32_b32": ("u32", "u32 u32", lambda a, b: np.bitwise_count(a) + b),
    "pack_b32_f16": ("u32", "f16 f16", _pack_halves),
    "cvt_pk_f16_f32": ("u32", "f32 f32", lambda a, b: _pack_halves(a.astype(np.float16), b.astype(np.float16))),
    "cvt_pk_bf16_f32": ("u32", "f32 f32", lambda a, b: _pack_halves(a.astype(bfloat16), b.astype(bfloat16))),
    "cvt_f32_bf16": ("f32", "u16", lambda a: a.view(bfloat16)),
    "cvt_pkrtz_f16_f32": ("u32", "f32 f32", lambda a, b: _pack_halves(_truncate_to_half(a), _truncate_to_half(b))),
} | {f"cvt_f32_ubyte{byte}": ("f32", "u32", lambda a, byte=byte: a >> 8 * byte & 0xFF) for byte in range(4)}
"""By whole mnemonic: the result's type, the sources' types, and the function."""

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}
COMPARISONS |= {
    f"n{name}": lambda a, b, name=name: ~COMPARISONS[name](a, b) for name in ("eq", "lt", "le", "gt", "ge", "lg")
}
