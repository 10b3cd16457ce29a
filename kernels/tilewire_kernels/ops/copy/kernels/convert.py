"""The epilogue of the copy kernels that may cast."""

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue
from tilewire_kernels.device.casts import count_dtypes, decode_values, get_storage_type, select_dtype
from tilewire_kernels.ops.copy import arguments
from tilewire_kernels.ops.copy.arguments import SourceArgs
from tilewire_kernels.planning.arguments import OutputArgs

_COPY_BITS = tl.constexpr(arguments.COPY_BITS)


@triton.jit
def store_converted(
    x: SourceArgs, out: OutputArgs, offsets: tl.tensor, stored: tl.tensor, mask: tl.tensor, start: tl.tensor = 0
) -> None:
    """Decode the elements `stored`, loaded from `x`, and write them with `epilogue.store_output`."""
    if count_dtypes(x.dtypes) == 1:
        epilogue.store_output(out, offsets, decode_values(stored, select_dtype(x.dtypes, 0)), mask, start)
    elif x.choice == _COPY_BITS:
        tl.store(out.base.to(tl.pointer_type(stored.dtype)) + start + offsets, stored, mask)
    else:
        # The store is inside each branch, or the compiler would evaluate every branch and select one result.
        for dtype_index in tl.static_range(count_dtypes(x.dtypes)):
            if x.choice == dtype_index:
                epilogue.store_output(
                    out, offsets, _decode_bits(stored, select_dtype(x.dtypes, dtype_index)), mask, start
                )


@triton.jit
def _decode_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return decode_values(bits.to(get_storage_type(DTYPE), bitcast=True), DTYPE)
