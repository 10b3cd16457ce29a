"""Dtype conversions on the GPU. `runtime/cpu_epilogue.py` implements the same cast table in PyTorch.

Float8 and bool are stored as bytes and converted with bit operations, because hardware float8 formats and overflow
behavior differ between architectures (gfx942 has a different exponent bias, sm_80 has no e4m3). Only Hopper's e4m3
conversion instruction matches the cast table.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def get_storage_type(dtype: str) -> tl.dtype:
    """Return the Triton element type used to load and store `dtype`."""
    return tl.uint8 if dtype == "bool" or dtype.startswith("float8") else getattr(tl, dtype)


@triton.constexpr_function
def count_dtypes(dtypes: str) -> int:
    return len(dtypes.split())


@triton.constexpr_function
def select_dtype(dtypes: str, index: int) -> str:
    return dtypes.split()[index]


@triton.jit
def decode_values(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert `stored` elements losslessly: floats narrower than 32 bits become float32, other types are unchanged."""
    if DTYPE == "float8_e5m2":
        value = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "float8_e4m3fn":
        # Reinterpreting the fields as float32 scales the value by 2^-120, subnormals included. NaN decodes to 480.
        float32_bits = (stored.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x780FFFFF
        value = float32_bits.to(tl.float32, bitcast=True) * 2.0**120
        value = tl.where(tl.abs(value) == 480.0, float("nan"), value)
    elif DTYPE == "bfloat16":
        value = (stored.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float16":
        value = stored.to(tl.float32)
    elif DTYPE == "bool":
        value = (stored != 0).to(tl.uint8)
    else:
        value = stored
    return value


@triton.jit
def encode_values(value: tl.tensor, DTYPE: tl.constexpr, NATIVE_E4M3: tl.constexpr = False) -> tl.tensor:
    """Cast an integer, float32 or float64 `value` to the storage type of DTYPE."""
    STORAGE_TYPE: tl.constexpr = get_storage_type(DTYPE)
    if DTYPE == "bool":
        stored = (value != 0).to(STORAGE_TYPE)
    elif DTYPE == "float8_e4m3fn" and NATIVE_E4M3:
        stored = value.to(tl.float32).to(tl.float8e4nv).to(STORAGE_TYPE, bitcast=True)
    elif DTYPE == "float8_e4m3fn":
        stored = _encode_float8(value.to(tl.float32), MANTISSA_BITS=3, EXPONENT_BIAS=7, MAX_VALUE=448.0)
    elif DTYPE == "float8_e5m2":
        stored = _encode_float8(value.to(tl.float32), MANTISSA_BITS=2, EXPONENT_BIAS=15, MAX_VALUE=65536.0)
    elif DTYPE == "float16" or DTYPE == "bfloat16":
        # Adding 0.0 stops the compiler from folding int -> float32 -> half into one cast, which can round differently.
        stored = (value.to(tl.float32) + 0.0 if value.dtype.is_int() else value.to(tl.float32)).to(STORAGE_TYPE)
    elif STORAGE_TYPE.is_int() and value.dtype.is_floating():
        stored = _saturate_to_integer(value, STORAGE_TYPE)
    else:
        stored = value.to(STORAGE_TYPE)
    return stored


@triton.jit
def _encode_float8(
    value: tl.tensor, MANTISSA_BITS: tl.constexpr, EXPONENT_BIAS: tl.constexpr, MAX_VALUE: tl.constexpr
) -> tl.tensor:
    """Round a float32 to nearest, ties to even. Magnitudes are clamped to MAX_VALUE, which encodes infinity in e5m2."""
    DROPPED_BITS: tl.constexpr = 23 - MANTISSA_BITS
    MIN_NORMAL_BITS: tl.constexpr = (128 - EXPONENT_BIAS) << 23
    magnitude = tl.minimum(tl.abs(value), MAX_VALUE)
    exponent_bits = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, MIN_NORMAL_BITS)
    # Magic-number rounding: the ULP of the float `magic_bits` equals the ULP of the float8 result, so adding
    # `magnitude` rounds it and leaves its size in ULPs in the low byte. That byte is preloaded with the float8 encoding
    # of the power of two `exponent_bits`, minus the ULPs that the implicit leading bit contributes.
    magic_bits = (
        exponent_bits + (exponent_bits >> DROPPED_BITS) + ((DROPPED_BITS << 23) - (MIN_NORMAL_BITS >> DROPPED_BITS))
    )
    code = (magic_bits.to(tl.float32, bitcast=True) + magnitude).to(tl.int32, bitcast=True)
    return (tl.where(value != value, 0x7F, code) | ((value.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def _saturate_to_integer(value: tl.tensor, INTEGER_TYPE: tl.constexpr) -> tl.tensor:
    """Round toward zero, clamp to the range of INTEGER_TYPE, and convert NaN to 0."""
    MIN_VALUE: tl.constexpr = INTEGER_TYPE.get_int_min_value()
    MAX_VALUE: tl.constexpr = INTEGER_TYPE.get_int_max_value()
    # MAX_VALUE + 1 and MIN_VALUE are powers of two or zero, so they are exactly representable as floats.
    overflows = value >= (MAX_VALUE + 1.0)
    clamped = tl.where(overflows | (value != value), 0.0, tl.maximum(value, MIN_VALUE + 0.0))
    return tl.where(overflows, tl.full((), MAX_VALUE, INTEGER_TYPE), clamped.to(INTEGER_TYPE))
