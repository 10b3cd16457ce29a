"""The tiled matrix transpose."""

import triton
import triton.language as tl

from tilewire_kernels.device import tiles
from tilewire_kernels.ops.copy.arguments import OffsetCalculator, SourceArgs, TransposeAxis
from tilewire_kernels.ops.copy.kernels import convert
from tilewire_kernels.ops.copy.kernels.offsets import compute_copy_offsets
from tilewire_kernels.planning.arguments import FastDivmod, OutputArgs


@triton.jit
def copy_transpose(
    x: SourceArgs,
    out: OutputArgs,
    batch: OffsetCalculator,
    rows: TransposeAxis,
    cols: TransposeAxis,
    tiles_per_matrix: FastDivmod,
    VECTOR_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """Copy NUM_STAGES tiles of matrices whose columns are contiguous in `x` and whose rows are contiguous in `out`.

    The load and the store need different register layouts, so the compiler converts the tile through shared memory.
    If NUM_STAGES > 1, it also prefetches the following tiles into shared memory asynchronously.
    """
    # With one element per access, the mask and offset arithmetic would cost more than the access itself.
    HAS_UNMASKED_PATH: tl.constexpr = NUM_STAGES == 1 and VECTOR_SIZE == 1
    is_single_stride = rows.outer_gap == 0 and cols.outer_gap == 0
    for stage in tl.range(NUM_STAGES, num_stages=NUM_STAGES):
        matrix_index, tile_index = tiles.fast_divmod(tl.program_id(0) * NUM_STAGES + stage, tiles_per_matrix)
        tile_row, tile_col = tiles.swizzle_tile(
            tile_index, tl.cdiv(rows.total, BLOCK_M), tl.cdiv(cols.total, BLOCK_N), GROUP_M
        )
        x_offset, out_offset = compute_copy_offsets(batch, matrix_index, VECTOR_SIZE, VECTOR_SIZE)
        row, col = (
            tiles.get_tile_indices(tile_row, BLOCK_M)[:, None],
            tiles.get_tile_indices(tile_col, BLOCK_N)[None, :],
        )
        if (
            HAS_UNMASKED_PATH
            and is_single_stride
            and (tile_row + 1) * BLOCK_M <= rows.total
            and (tile_col + 1) * BLOCK_N <= cols.total
        ):
            values = tl.load(x.base + x_offset + (row * rows.stride + col))
            convert.store_converted(x, out, col * cols.stride + row, values, None, out_offset)
        else:
            mask = (matrix_index < batch.total) & (row < rows.total) & (col < cols.total)
            values = tl.load(x.base + x_offset + (_compute_axis_offset(rows, row) * VECTOR_SIZE + col), mask)
            convert.store_converted(
                x, out, _compute_axis_offset(cols, col) * VECTOR_SIZE + row, values, mask, out_offset
            )


@triton.jit
def _compute_axis_offset(axis: TransposeAxis, index: tl.tensor) -> tl.tensor:
    return index * axis.stride + tiles.fast_divmod(index, axis.inner_size)[0] * axis.outer_gap
