"""Dequantizes int4 weights to memory for a dense matmul, which is faster for many rows and accepts any layout."""

import triton
import triton.language as tl

from tilewire_kernels.device import tiles
from tilewire_kernels.ops.matmul.arguments import MatrixArgs
from tilewire_kernels.planning.arguments import FastDivmod


@triton.jit
def dequantize_int4(
    b: MatrixArgs,
    scales: MatrixArgs,
    weights: tl.tensor,
    n: tl.tensor,
    packed_k: tl.tensor,
    group_size: FastDivmod,
    BLOCK_K_PACKED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each row of `b` holds two rows of `weights`, the low nibble first.

    A weight that overflows or underflows float16 is stored as NaN. That makes its whole column of the product NaN,
    which the int4 variant of `matmul_dense` then recomputes in float32.
    """
    col_tile_count = tl.cdiv(n, BLOCK_N)
    packed_row = tiles.get_tile_indices(tl.program_id(0) // col_tile_count, BLOCK_K_PACKED)[:, None]
    col = tiles.get_tile_indices(tl.program_id(0) % col_tile_count, BLOCK_N)[None, :]
    mask = (packed_row < packed_k) & (col < n)
    packed = tl.load(b.base + packed_row * b.row_stride + col * b.col_stride, mask).to(tl.int32)
    for nibble in tl.static_range(2):
        k_index = 2 * packed_row + nibble
        scale = tl.load(
            scales.base + tiles.fast_divmod(k_index, group_size)[0] * scales.row_stride + col * scales.col_stride, mask
        )
        weight = ((packed >> 4 * nibble & 0xF) - 8) * scale
        if weights.dtype.element_ty == tl.float16:
            weight = tl.where(tl.abs(weight.to(tl.float16) - weight) > tl.abs(weight) * 2.0**-11, float("nan"), weight)
        tl.store(weights + k_index.to(tl.int64) * n + col, weight, mask)
