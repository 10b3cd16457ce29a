"""A matmul fused with a maximum over each segment of rows."""

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.ops.matmul.arguments import MatrixArgs
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def matmul_segment_max(
    a: MatrixArgs,
    b: MatrixArgs,
    segments: tl.tensor,
    output: OutputArgs,
    segment_count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    padded_n: tl.tensor,
    k: tl.tensor,
    SEGMENTS_PER_PROGRAM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Process SEGMENTS_PER_PROGRAM segments for one column tile. Rounding is monotonic, so it follows the maximum."""
    col_tile_count = tl.cdiv(padded_n, BLOCK_N)
    first_segment, col = (
        tl.program_id(0) // col_tile_count * SEGMENTS_PER_PROGRAM,
        tiles.get_tile_indices(tl.program_id(0) % col_tile_count, BLOCK_N),
    )
    row, k_index = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)
    b_tile = tl.load(
        b.base + k_index[:, None] * b.row_stride + col[None, :], (k_index < k)[:, None] & (col < padded_n), 0.0
    )
    for segment in range(first_segment, tl.minimum(first_segment + SEGMENTS_PER_PROGRAM, segment_count)):
        running_max = tl.full((BLOCK_M, BLOCK_N), -float("inf"), tl.float32)
        stop = _load_clamped_offset(segments + segment + 1, m)
        for start in range(_load_clamped_offset(segments + segment, m), stop, BLOCK_M):
            mask = row < stop - start
            a_tile = tl.load(a.base + start * a.row_stride + (row * a.row_stride + k_index), mask & (k_index < k), 0.0)
            running_max = _maximum_with_nan(running_max, tl.where(mask, tl.dot(a_tile, b_tile), -float("inf")))
        epilogue.store_output(
            output, col + segment * n.to(tl.int64), tl.reduce(running_max, 0, _maximum_with_nan), col < n
        )


@triton.jit
def _load_clamped_offset(pointer: tl.tensor, m: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer), 0), m).to(tl.int32)


@triton.jit
def _maximum_with_nan(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, tl.PropagateNan.ALL)
