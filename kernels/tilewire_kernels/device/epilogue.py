"""The epilogue of every kernel: cast to the output dtype, mask out-of-bounds elements, and store or accumulate.

Row- and column-major output differ only in the offsets that a kernel passes.
"""

import triton
import triton.language as tl

from tilewire_kernels.device.casts import count_dtypes, decode_values, encode_values, get_storage_type, select_dtype
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def store_output(
    output: OutputArgs, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, start: tl.tensor = 0
) -> None:
    """Write integer, float32 or float64 `values` at `start + offsets`, in elements of the destination.

    Passing the scalar `start` separately lets `offsets` stay 32-bit, which halves their register use.
    """
    for dtype_index in tl.static_range(count_dtypes(output.dtypes)):
        if output.choice == dtype_index:
            _store_as(output, start, offsets, values, mask, select_dtype(output.dtypes, dtype_index))


@triton.jit
def _store_as(
    output: OutputArgs, start: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr
) -> None:
    pointers = output.base.to(tl.pointer_type(get_storage_type(DTYPE))) + start + offsets
    if output.add:
        old_values = decode_values(tl.load(pointers, mask), DTYPE)
        tl.store(pointers, encode_values(_add_values(old_values, values), DTYPE), mask)
    else:
        tl.store(pointers, encode_values(values, DTYPE, output.native_e4m3), mask)


@triton.jit
def _add_values(old_values: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Add in the type that `specs.dtypes.get_accumulator_dtype` returns."""
    if old_values.dtype.is_int() and values.dtype.is_int():
        total = old_values.to(tl.int64) + values.to(tl.int64)
    elif old_values.dtype.is_fp32() and values.dtype.is_fp32():
        total = old_values + values
    elif old_values.dtype.is_int64():
        total = _add_float_to_int64(old_values, values.to(tl.float64))
    else:
        total = old_values.to(tl.float64) + values.to(tl.float64)
    return total


@triton.jit
def _add_float_to_int64(old_values: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Add in float64, or in saturating int64 arithmetic from 2^53 up, where float64 would drop integer bits."""
    old_floats = old_values.to(tl.float64)
    is_large = (tl.abs(old_floats) + tl.abs(values) >= 2.0**53) & (tl.abs(values) < 2.0**63)
    base = tl.where(is_large, old_values, 0)
    increment = encode_values(tl.where(is_large, values, old_floats + values), "int64")
    total = base + increment
    overflows = ((base ^ total) & (increment ^ total)) < 0
    return tl.where(overflows, (base >> 63) ^ 0x7FFFFFFFFFFFFFFF, total)  # The limit with the sign of `base`.
