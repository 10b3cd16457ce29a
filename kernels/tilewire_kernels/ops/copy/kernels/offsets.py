"""Evaluates an `OffsetCalculator`."""

import triton
import triton.language as tl

from tilewire_kernels.device import tiles
from tilewire_kernels.ops.copy.arguments import OffsetCalculator


@triton.jit
def compute_copy_offsets(
    calculator: OffsetCalculator, index: tl.tensor, X_VECTOR_SIZE: tl.constexpr, OUT_VECTOR_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the source and destination offsets of `index`. The multiplications prove alignment to the compiler."""
    if calculator.out_strides is None:
        x_offset, out_offset = (
            tiles.compute_offsets(index, calculator.rank, calculator.sizes, calculator.x_strides, calculator.x_strides)[
                0
            ],
            index,
        )
    else:
        x_offset, out_offset = tiles.compute_offsets(
            index, calculator.rank, calculator.sizes, calculator.x_strides, calculator.out_strides
        )
    return x_offset * X_VECTOR_SIZE, out_offset * OUT_VECTOR_SIZE
