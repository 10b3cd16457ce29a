"""Index arithmetic that maps a program to its tile and its elements."""

import triton
import triton.language as tl

from tilewire_kernels.planning.arguments import FastDivmod


@triton.jit
def get_tile_indices(tile_index: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Return the element indices of tile `tile_index` along one dimension."""
    return tile_index * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)


@triton.jit
def swizzle_tile(
    tile_index: tl.tensor, row_tile_count: tl.tensor, col_tile_count: tl.tensor, GROUP_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's row and column in grouped order (GROUP_SIZE rows, column by column), for L2 cache reuse."""
    first_row = tile_index // (GROUP_SIZE * col_tile_count) * GROUP_SIZE
    group_rows = tl.minimum(row_tile_count - first_row, GROUP_SIZE)
    index_in_group = tile_index - first_row * col_tile_count
    return first_row + index_in_group % group_rows, index_in_group // group_rows


@triton.jit
def fast_divmod(index: tl.tensor, divisor: FastDivmod) -> tuple[tl.tensor, tl.tensor]:
    """Return the quotient and remainder of a non-negative int32. `//` takes about 20 instructions on a GPU."""
    unsigned = index.to(tl.uint32, bitcast=True)
    high_product = tl.umulhi(unsigned, divisor.magic.to(tl.uint32, bitcast=True))
    quotient = ((high_product + unsigned) >> divisor.shift.to(tl.uint32, bitcast=True)).to(tl.int32, bitcast=True)
    return quotient, index - quotient * divisor.value


@triton.jit
def compute_offsets(
    index: tl.tensor, rank: tl.tensor, sizes: tl.tuple, strides: tl.tuple, other_strides: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """Convert a flat `index` over `rank` dimensions, listed innermost first, to element offsets in two tensors.

    `sizes` holds FastDivmod values and may omit the outermost dimension. The offsets have the strides' integer type.
    """
    offset, other_offset = index * strides[0], index * other_strides[0]
    for axis in tl.static_range(1, len(strides)):
        if axis < rank:
            # Subtracting the inner dimension's size * stride from this stride avoids computing the remainder.
            size = sizes[axis - 1]
            index = fast_divmod(index, size)[0]
            offset += index * (strides[axis] - size.value * strides[axis - 1])
            other_offset += index * (other_strides[axis] - size.value * other_strides[axis - 1])
    return offset, other_offset
