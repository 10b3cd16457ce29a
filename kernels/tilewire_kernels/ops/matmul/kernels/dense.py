"""The dense matmul kernel."""

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.ops.matmul.arguments import MatrixArgs
from tilewire_kernels.ops.matmul.kernels.common import add_bias, compute_offsets
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def matmul_dense(
    a: MatrixArgs,
    b: MatrixArgs,
    bias: MatrixArgs,
    bias_kind: tl.tensor,
    output: OutputArgs,
    out: MatrixArgs,
    inner_batch_size: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    scales: MatrixArgs,
    group_size: tl.tensor,
    DTYPE: tl.constexpr,
    ROW_BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """Compute one output tile. With ROW_BIAS the bias is the same for every row, which saves registers.

    With `scales`, `b` holds int4 weights and the output already holds the product with their float16 values. A tile is
    then recomputed in float32 only if it has a NaN column, which is how `dequantize_int4` marks out-of-range weights.
    """
    ACC_DTYPE: tl.constexpr = tl.float64 if DTYPE == "float64" else tl.float32
    row_tile_count, col_tile_count = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    tile_count = row_tile_count * col_tile_count
    matrix_index, tile_index = tl.program_id(0) // tile_count, tl.program_id(0) % tile_count
    batch = matrix_index // inner_batch_size, matrix_index % inner_batch_size
    tile_row, tile_col = tiles.swizzle_tile(tile_index, row_tile_count, col_tile_count, GROUP_M)
    row, col = tiles.get_tile_indices(tile_row, BLOCK_M), tiles.get_tile_indices(tile_col, BLOCK_N)
    if scales is not None:
        # `output.choice` and `bias_kind` both order the dtypes as input, then accumulator.
        row_offsets = compute_offsets(out, batch, tile_row * BLOCK_M + tl.arange(0, 1), col)
        first_row = add_bias(
            tl.zeros((1, BLOCK_N), ACC_DTYPE), output.base, row_offsets, (col < n)[None, :], output.choice + 1, DTYPE
        )
        if tl.sum(((first_row != first_row) & (col < n)[None, :]).to(tl.int32)) == 0:
            return

    k_index, acc = tl.arange(0, BLOCK_K), tl.zeros((BLOCK_M, BLOCK_N), ACC_DTYPE)
    a_pointers = a.base + compute_offsets(a, batch, row, k_index)
    b_pointers = b.base + compute_offsets(b, batch, k_index, col)
    for start in range(0, k, BLOCK_K):
        k_mask = k_index < k - start
        a_tile = tl.load(a_pointers, (row < m)[:, None] & k_mask[None, :], 0.0)
        b_mask = k_mask[:, None] & (col < n)[None, :]
        if scales is None:
            b_tile = tl.load(b_pointers, b_mask, 0.0)
        else:
            packed = tl.load(b.base + compute_offsets(b, batch, (start + k_index) // 2, col), b_mask).to(tl.int32)
            scale = tl.load(
                scales.base + compute_offsets(scales, batch, (start + k_index) // group_size, col), b_mask, 0.0
            )
            b_tile = ((packed >> (k_index % 2 * 4)[:, None] & 0xF) - 8) * scale.to(ACC_DTYPE)
        acc = tl.dot(a_tile.to(b_tile.dtype), b_tile, acc, input_precision="ieee", out_dtype=ACC_DTYPE)
        a_pointers += BLOCK_K * a.col_stride
        b_pointers += BLOCK_K * b.row_stride

    mask = (row < m)[:, None] & (col < n)[None, :]
    if ROW_BIAS:
        element_offsets = compute_offsets(bias, batch, tl.zeros((1,), tl.int32), col)
        acc += add_bias(
            tl.zeros((1, BLOCK_N), ACC_DTYPE), bias.base, element_offsets, (col < n)[None, :], bias_kind, DTYPE
        )
    else:
        acc = add_bias(acc, bias.base, compute_offsets(bias, batch, row, col), mask, bias_kind, DTYPE)
    epilogue.store_output(output, compute_offsets(out, batch, row, col), acc, mask)
